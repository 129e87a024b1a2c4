"""The files through which the executor and its jobs talk, and the folder that holds them.

A Ticket is an attempt's permit to run. The job claims it by renaming it and the executor
withdraws it by deleting it. Only one of the two can succeed, so a withdrawn attempt is known
never to have started and never to start, whatever SLURM has or has not told us.

A job may touch its outputs only while its claimed Ticket exists. The executor removes that file
when it cancels the job.
"""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from . import nfs

FORMAT = 2  # 0.1.0 wrote none, which is 1. Raise it when an older reader would go wrong.
MAX_FILE_MB = 64
EXIT_OOM = 87  # the companion's own exit code, so the cause survives a full disk
RUN_MARK = "oomaware: starting on node"  # opens each run's part of a requeued job's log
SHARED = 0o644  # the mode of a file without secrets: the umask decides who may read it
Warn = Callable[[str], None]

_LARGEST = 1e11  # more than any size in MB, process id or time in seconds


class Ticket(NamedTuple):
    """All that a job needs to run one attempt."""

    command: list[str]  # empty if the allocation only runs the Tickets that are added to its list
    workdir: str
    launch: dict[str, Any]  # opaque here; the command reads it
    mem_mb: int | None = None
    mem_per: str = "node"
    use_srun: bool = True
    ignore_oom: bool = False
    outputs: tuple[str, ...] = ()  # files to remove if the job is aborted
    log_dir: str = ""
    directories: tuple[str, ...] = ()  # likewise, the outputs that are flagged `directory()`
    written: tuple[str, ...] = ()  # the job waits while one of these is open for writing
    logs: tuple[str, ...] = ()  # likewise, but only for a short time
    runtime: int | None = None  # its own time limit, in minutes
    expected_s: float | None = None
    pack: bool = False  # says that `command` is empty. Format 2 has it, so it is still written
    acts_on_own_job: bool = False  # its command may cancel or requeue its own SLURM job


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
    request_mb: int | None = None  # the Ticket's `mem_mb`, or more if the site has raised it
    started: float = 0.0
    heard: float = 0.0
    used_mb: float | None = None
    peak_mb: float | None = None
    cpu_s: float | None = None
    child: int = 0
    starved: bool = False  # it had to read a mapped file again and again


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
    timed_out: bool = False  # the companion, not SLURM, ended it at its time limit
    node_oom: bool = False  # `oom` is a kill by the node's OOM killer, far below the job's limit
    startup_s: float | None = None  # until the rule's command began, if it did
    loading: bool = False  # it ended while the Snakefile was being loaded
    log_tail: str = ""  # the ends of rule logs that only the node can see
    start_error: str = ""  # why the companion could not start the command
    sizes: dict[str, int] | None = None  # of the files that a success has made, by path
    check_steps: bool = False  # the rule made steps, in which only SLURM may have seen a kill
    node_failure: str = ""  # srun's message, if SLURM took a node from the job. Then `terminated`
    idle_s: float | None = None  # of a pack: how long it had no attempt to run

    @property
    def clean(self) -> bool:
        return self.exit_code == 0 and not self.terminated

    @property
    def job_exit_code(self) -> int:
        return self.exit_code or int(self.terminated)


class Notes(NamedTuple):
    """What the command has told the companion with `add_note`: each name's values, in order."""

    pid: tuple[int, ...] = ()
    loading: tuple[bool, ...] = ()
    markers: tuple[dict[str, int], ...] = ()
    rule_started: tuple[float, ...] = ()
    rule_exit_code: tuple[int, ...] = ()
    log_tail: tuple[str, ...] = ()
    terminated: tuple[bool, ...] = ()
    succeeded: tuple[bool, ...] = ()
    peak_mb: tuple[float, ...] = ()
    cpu_s: tuple[float, ...] = ()


_Message = TypeVar("_Message", Ticket, Pulse, Verdict)


class Spool:
    """One run's folder. An attempt is named by a token that is unique within it.

    A reader gives None for a file that is missing. If it is there but of no use, the reader
    also passes the reason to `warn`.
    """

    def __init__(self, folder: str, warn: Warn = lambda _: None) -> None:
        self.folder = folder
        self._warn = warn

    def create(self) -> None:
        os.makedirs(self.folder, mode=0o755, exist_ok=True)  # no one else may plant a Ticket
        for name in ("tickets", "running", "verdicts"):
            os.makedirs(self._path(name), mode=0o755, exist_ok=True)

    def issue(self, token: str, ticket: Ticket) -> None:
        self._write(self._path("tickets", token), ticket._asdict())

    def ticket(self, token: str) -> Ticket | None:
        """The Ticket, if it is still unclaimed."""
        return _read(Ticket, self._path("tickets", token), self._warn)

    def unclaimed(self) -> set[str]:
        return self._list("tickets")

    def withdraw(self, token: str) -> bool:
        """True if the attempt had not started. Then it never will."""
        return remove(self._path("tickets", token))

    def claim(self, token: str, slurm_id: str) -> Ticket | None:
        """Take the Ticket for this job. A requeued job finds its own claim again."""
        nfs.reopen(self._path("tickets"))
        with suppress(FileNotFoundError):
            os.rename(self._path("tickets", token), self.claim_path(token, slurm_id))
        return self.claimed(token, slurm_id)

    def claimed(self, token: str, slurm_id: str) -> Ticket | None:
        return _read(Ticket, self.claim_path(token, slurm_id), self._warn)

    def release(self, token: str, slurm_id: str) -> None:
        """End the claim, so that SLURM could rerun the job only as a no-op."""
        nfs.reopen(self._path("running"))
        remove(self.claim_path(token, slurm_id))

    def claim_path(self, token: str, slurm_id: str) -> str:
        return self._path("running", f"{token}.{slurm_id}.ticket")

    def add_to_pack(self, pack: str, tokens: Iterable[str]) -> None:
        # In quotes and on a fresh line, so that a torn write can't spell another token.
        text = "".join(f"\n{json.dumps(token)}\n" for token in tokens)
        path = self._pack_path(pack)
        self._remake_folder_of(path)
        with open(path, "a", encoding="utf-8", opener=owner_only) as file:
            file.write(text)

    def pack_members(self, pack: str) -> list[str]:
        return self.pack_members_after(pack, 0)[0]

    def pack_members_after(self, pack: str, offset: int) -> tuple[list[str], int]:
        """The tokens listed after the byte `offset`, and the offset to give next time."""
        values, offset = _read_lines(self._pack_path(pack), offset)
        return [each for each in values if isinstance(each, str) and _is_name(each)], offset

    def notes_path(self, token: str) -> str:
        return self._path("running", f"{token}.notes")

    def write_pulse(self, token: str, pulse: Pulse) -> None:
        self._write(self._path("running", f"{token}.pulse"), pulse._asdict(), SHARED)

    def pulse(self, token: str) -> Pulse | None:
        return _read(Pulse, self._path("running", f"{token}.pulse"), self._warn)

    def write_verdict(self, token: str, verdict: Verdict) -> None:
        fields = {**verdict._asdict(), "pulse": verdict.pulse._asdict()}
        self._write(self._path("verdicts", f"{token}.{verdict.pulse.restart}"), fields)

    def verdicts(self) -> set[tuple[str, int]]:
        """The token and restart count of each Verdict present, from one listing."""
        names = (name.partition(".") for name in self._list("verdicts"))
        return {(token, int(restart)) for token, _, restart in names if restart.isdecimal()}

    def verdict(self, token: str, restart: int) -> Verdict | None:
        return _read(Verdict, self._path("verdicts", f"{token}.{restart}"), self._warn)

    def discard(self, token: str, slurm_id: str, restarts: int) -> None:
        """Remove every file of an attempt that has its outcome."""
        self.withdraw(token)
        self.release(token, slurm_id)
        remove(self.notes_path(token))
        remove(self._path("running", f"{token}.pulse"))
        remove(self._pack_path(token))
        for restart in range(restarts + 1):
            remove(self._path("verdicts", f"{token}.{restart}"))

    def _write(self, path: str, fields: dict[str, Any], mode: int = 0o600) -> None:
        self._remake_folder_of(path)
        write_json(path, {"format": FORMAT, **fields}, mode)

    def _remake_folder_of(self, path: str) -> None:
        if not os.path.isdir(os.path.dirname(path)):
            self.create()

    def _pack_path(self, pack: str) -> str:
        return self._path("running", f"{pack}.members")

    def _path(self, *names: str) -> str:
        return os.path.join(self.folder, *names)

    def _list(self, name: str) -> set[str]:
        try:
            return set(os.listdir(self._path(name)))
        except OSError:
            return set()


def read_ticket(path: str) -> Ticket | None:
    """Read the Ticket at this path. If it is damaged, say why in the job's log and return None."""
    return _read(Ticket, path, say)


def is_claimed(claim_path: str) -> bool:
    """Whether the job's claim still exists. Unlike `stat`, `open` gets past NFS's cache."""
    try:
        os.close(os.open(claim_path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def say(message: str, log: int = 2) -> None:
    """Write a line to the job's log."""
    with suppress(OSError):
        os.write(log, f"oomaware: {message}\n".encode(errors="replace"))


def add_note(path: str, **note: object) -> None:
    """Leave a fact for the companion. A note that can't be written is not worth a failure."""
    try:
        with open(path, "a", encoding="utf-8", opener=owner_only) as file:
            file.write(json.dumps(note) + "\n")
    except OSError:
        pass


def read_notes(path: str) -> Notes:
    found: dict[str, list[Any]] = {name: [] for name in Notes._fields}
    for note in _read_lines(path)[0]:
        for name, value in note.items() if isinstance(note, dict) else ():
            with suppress(KeyError, ValueError):
                found[name] += decode(Notes.__annotations__[name], [value])
    return Notes(*map(tuple, found.values()))


def write_json(path: str, fields: dict[str, Any], mode: int = 0o600) -> None:
    """Write the whole file or none of it."""
    draft = f"{path}.{os.getpid()}.tmp"
    try:
        with open(
            draft, "w", encoding="utf-8", opener=lambda p, how: os.open(p, how, mode)
        ) as file:
            file.write(json.dumps(fields))
        os.replace(draft, path)
    except OSError:
        remove(draft)
        raise


def remove(path: str) -> bool:
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


def owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _read(kind: type[_Message], path: str, warn: Warn) -> _Message | None:
    if not (os.path.lexists(path) or nfs.exists(path)):  # only an absence needs a second look
        return None
    try:
        fields = _load(path)
        if (stored := decode(int, fields.get("format", 1))) > FORMAT:
            raise ValueError(
                f"a newer release of oomaware wrote it (format {stored}; this one reads up to "
                f"{FORMAT}). Use the same release on the submit host and the nodes"
            )
        message: _Message = decode(kind, fields)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        warn(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.")
        return None
    return message


def _load(path: str) -> dict[str, Any]:
    text = _read_bytes(path)
    if len(text) > MAX_FILE_MB << 20:
        raise ValueError(f"it is larger than {MAX_FILE_MB} MB")
    if not isinstance(fields := _parse(text), dict):
        raise ValueError("it is not a JSON object")
    return fields


def _read_lines(path: str, offset: int = 0) -> tuple[list[object], int]:
    """The values of the whole lines after `offset`, and where they end. A torn line gives None."""
    try:
        text = _read_bytes(path, offset)
    except OSError:
        return [], offset
    end = text.rfind(b"\n") + 1
    return [_parse(line) for line in text[:end].splitlines() if line], offset + end


def _read_bytes(path: str, offset: int = 0) -> bytes:
    """At most one byte more than MAX_FILE_MB. It does not block if `path` is a pipe."""
    with open(path, "rb", opener=without_blocking) as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(offset)
        return file.read(max(0, min(size - offset, (MAX_FILE_MB << 20) + 1)))


def _parse(text: bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_name(token: str) -> bool:
    return token.isprintable() and "/" not in token


def decode(kind: Any, value: object) -> Any:
    """`value` as a `kind`, or ValueError. A NamedTuple comes from an object, less unknown keys."""
    origin, items = get_origin(kind), get_args(kind)
    if origin is UnionType:  # always `X | None`
        return None if value is None and NoneType in items else decode(items[0], value)
    if origin in (list, tuple) and isinstance(value, list):
        kinds = items if origin is tuple and ... not in items else items[:1] * len(value)
        return origin(decode(*pair) for pair in zip(kinds, value, strict=True))
    if hasattr(kind, "_fields") and isinstance(value, dict):
        return _named_tuple(kind, value)
    if kind in (int, float):
        if isinstance(value, int | kind) and not isinstance(value, bool) and _in_range(value):
            return value
    elif type(value) is (origin or kind):
        return value
    raise ValueError(f"unexpected value {value!r:.40}")


def _in_range(number: float) -> bool:
    return 0 <= number < _LARGEST


def _named_tuple(kind: Any, stored: dict[str, object]) -> Any:
    fields = {}
    for name, field_kind in kind.__annotations__.items():
        if name in stored:
            try:
                fields[name] = decode(field_kind, stored[name])
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        elif name not in kind._field_defaults:
            raise ValueError(f"{name} is missing")
    return kind(**fields)
