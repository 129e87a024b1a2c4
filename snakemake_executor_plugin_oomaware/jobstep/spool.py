"""The files through which the executor and its jobs talk, and the folder that holds them.

A Ticket is an attempt's permit to run. The job claims it by renaming it and the executor
withdraws it by deleting it. Only one of the two can succeed, so a withdrawn attempt is known
never to have started and never to start, whatever SLURM has or has not told us.
"""

import json
import os
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

EXIT_OOM = 87  # the companion's own exit code, so the cause survives a full disk
RUN_MARK = "oomaware: starting on node"  # opens each run's part of a requeued job's log


class Ticket(NamedTuple):
    """All that a job needs to run one attempt."""

    command: list[str]
    workdir: str
    launch: dict[str, Any]  # opaque here; the Snakemake in the job reads it
    mem_mb: int | None = None
    mem_per: str = "node"
    use_srun: bool = True
    ignore_oom: bool = False
    outputs: tuple[str, ...] = ()  # removed if the job is aborted
    log_dir: str = ""
    directories: tuple[str, ...] = ()  # likewise; outputs that are flagged `directory()`
    written: tuple[str, ...] = ()  # outputs and logs, whose writers the job waits for
    runtime: int | None = None  # the job's own limit, in minutes
    expected_s: float | None = None  # in a pack
    pack: bool = False


class Pulse(NamedTuple):
    """A running job's latest report."""

    slurm_id: str
    raw_id: str = ""  # an array task's own number, by which SLURM's messages name it
    restart: int = 0
    node: str = ""
    partition: str = ""
    nodes: int = 1
    cpus: int = 1
    mem_mb: int | None = None  # granted on this node
    request_mb: int | None = None  # the Ticket's `mem_mb`, or what it was raised to in the queue
    started: float = 0.0
    heard: float = 0.0
    used_mb: float | None = None
    peak_mb: float | None = None
    cpu_s: float | None = None
    child: int = 0
    revision: int = 0  # of the Ticket that it runs by


class Verdict(NamedTuple):
    """What the companion saw, written once the job's processes are gone."""

    pulse: Pulse
    exit_code: int
    oom: str = ""  # the evidence, if the job ran out of memory
    terminated: bool = False  # it was sent SIGTERM
    conclusive: bool = False  # SLURM can know nothing that would change the outcome
    kernel_quiet: bool = False  # the kernel killed nothing on any of the job's nodes
    enforced: bool = False  # a cgroup limited its memory
    rule_exit_codes: tuple[int, ...] = ()
    curve: tuple[tuple[float, float], ...] = ()
    timed_out: bool = False  # in a pack, at its own limit
    node_oom: bool = False  # the node's own OOM killer struck, far below the job's limit
    startup_s: float | None = None  # until the rule's command began
    loading: bool = False  # it ended while the Snakefile was still loading
    log_tail: str = ""  # the ends of rule logs that only the node can see

    @property
    def clean(self) -> bool:
        return self.exit_code == 0 and not self.terminated


_Message = TypeVar("_Message", Ticket, Pulse, Verdict)


class Spool:
    """One run's folder. An attempt is named by a token that is unique within it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def create(self) -> None:
        for name in ("tickets", "running", "verdicts"):
            os.makedirs(self._path(name), mode=0o755, exist_ok=True)

    def issue(self, token: str, ticket: Ticket) -> None:
        write_json(self._path("tickets", token), ticket._asdict())

    def revise(self, token: str, number: int, ticket: Ticket) -> None:
        """Offer a Ticket for another size, before SLURM is asked to resize the job."""
        write_json(self._path("tickets", f"{token}.{number}"), ticket._asdict())

    def add_to_pack(self, pack: str, tokens: list[str]) -> None:
        with open(self._path("running", f"{pack}.pack"), "a", opener=owner_only) as file:
            file.write("".join(f"{token}\n" for token in tokens))

    def pack_members(self, pack: str) -> list[str]:
        with suppress(OSError), open(self._path("running", f"{pack}.pack")) as file:
            return file.read().split("\n")[:-1]
        return []

    def unclaimed(self) -> set[str]:
        return self._list("tickets")

    def withdraw(self, token: str) -> bool:
        """True if the attempt had not started. Then it never will."""
        return remove(self._path("tickets", token))

    def claim(self, token: str, slurm_id: str) -> Ticket | None:
        """Take the Ticket for this job. A requeued job finds its own claim again."""
        claimed = self.claim_path(token, slurm_id)
        with suppress(FileNotFoundError):
            os.rename(self._path("tickets", token), claimed)
        return read_ticket(claimed)

    def release(self, token: str, slurm_id: str) -> None:
        """End the claim, so that SLURM could rerun the job only as a no-op."""
        remove(self.claim_path(token, slurm_id))

    def claim_path(self, token: str, slurm_id: str) -> str:
        return self._path("running", f"{token}.{slurm_id}.ticket")

    def notes_path(self, token: str) -> str:
        return self._path("running", f"{token}.notes")

    def write_pulse(self, token: str, pulse: Pulse) -> None:
        write_json(self._path("running", f"{token}.pulse"), pulse._asdict())

    def pulse(self, token: str) -> Pulse | None:
        return _decode(Pulse, read_json(self._path("running", f"{token}.pulse")))

    def write_verdict(self, token: str, verdict: Verdict) -> None:
        fields = {**verdict._asdict(), "pulse": verdict.pulse._asdict()}
        write_json(self._path("verdicts", f"{token}.{verdict.pulse.restart}"), fields)

    def verdicts(self) -> set[tuple[str, int]]:
        """The token and restart count of each Verdict present, from one listing."""
        names = (name.partition(".") for name in self._list("verdicts"))
        return {(token, int(restart)) for token, _, restart in names if restart.isdecimal()}

    def verdict(self, token: str, restart: int) -> Verdict | None:
        fields = read_json(self._path("verdicts", f"{token}.{restart}"))
        pulse = _decode(Pulse, fields.get("pulse"))
        return _decode(Verdict, {**fields, "pulse": pulse}) if pulse else None

    def discard(self, token: str, slurm_id: str, restarts: int) -> None:
        """Remove every file of an attempt that has its outcome."""
        self.withdraw(token)
        self.release(token, slurm_id)
        remove(self.notes_path(token))
        remove(self._path("running", f"{token}.pulse"))
        for restart in range(restarts + 1):
            remove(self._path("verdicts", f"{token}.{restart}"))

    def _path(self, *names: str) -> str:
        return os.path.join(self.folder, *names)

    def _list(self, name: str) -> set[str]:
        try:
            return set(os.listdir(self._path(name)))
        except OSError:
            return set()


def read_ticket(path: str) -> Ticket | None:
    return _decode(Ticket, read_json(path))


def add_note(path: str, **note: object) -> None:
    """Leave a fact for the companion. A note that can't be written is not worth a failure."""
    try:
        with open(path, "a", encoding="utf-8", opener=owner_only) as file:
            file.write(json.dumps(note) + "\n")
    except OSError:
        pass


def read_notes(path: str, name: str) -> list[Any]:
    """Every value that was noted under this name."""
    values = []
    with suppress(OSError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):  # torn, or about something else
                values.append(json.loads(line)[name])
    return values


def write_json(path: str, fields: dict[str, Any]) -> None:
    """Write the whole file or none of it."""
    draft = f"{path}.{os.getpid()}.tmp"
    try:
        with open(draft, "w", encoding="utf-8", opener=owner_only) as file:
            file.write(json.dumps(fields))
        os.replace(draft, path)
    except OSError:
        remove(draft)
        raise


def read_json(path: str) -> dict[str, Any]:
    """The file's object; empty if it is missing or damaged."""
    try:
        with open(path, encoding="utf-8") as file:
            fields = json.load(file)
    except (OSError, ValueError):
        return {}
    return fields if isinstance(fields, dict) else {}


def remove(path: str) -> bool:
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


def owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _decode(kind: type[_Message], fields: object) -> _Message | None:
    if not isinstance(fields, dict):
        return None
    try:
        return kind(**{name: value for name, value in fields.items() if name in kind._fields})
    except TypeError:
        return None
