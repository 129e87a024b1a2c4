"""Run records: which runs a working directory has seen, and which of their jobs are still out.

Each run has a folder with `run.json`, the spool that its jobs use, and a journal. The journal
gets a line before each attempt goes to sbatch, one when its id is known and one at its end, so
that another process can show the run, or take over its jobs after a crash.
"""

import json
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ..jobstep.spool import Spool, owner_only, read_json, write_json
from ..model.attempts import Identity, LiveJob, Sizing
from ..model.request import Request

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Run:
    run_id: str
    started: float = 0.0
    ended: float | None = None
    host: str = ""
    pid: int = 0
    history_dir: str = ""


@dataclass(frozen=True, slots=True)
class JournalEntry:
    """One attempt in a journal."""

    token: str
    job: Identity
    attempt: int
    request: Request
    asked_mb: int | None = None
    reason: str = ""
    sizing: Sizing | None = None  # None in entries of 0.1.0
    # By output file, or by name for a job without any: a digest of the job's definition.
    definitions: Mapping[str, str] = field(default_factory=dict)
    newest_input: float = 0.0
    outputs: tuple[str, ...] = ()
    rule_logs: tuple[str, ...] = ()
    ignore_oom: bool = False
    log_dir: str = ""
    staged_log: str = ""
    name: str = ""
    task: int | None = None  # its index, if it went out in a job array
    submitted: float = 0.0
    slurm_id: str = ""
    cluster: str | None = None
    cancelled: bool = False  # by its own run, which did not wait for it to be gone

    @property
    def log(self) -> str:
        return f"{self.log_dir}/{self.slurm_id}.log" if self.slurm_id else ""


@dataclass(frozen=True, slots=True)
class _Event:
    """One line of a journal."""

    open: JournalEntry | None = None
    id: tuple[str, str, str | None] | None = None  # token, SLURM id, cluster
    close: str = ""


def state_dir(workdir: Path) -> Path:
    return workdir / ".snakemake" / "oomaware"


def run_dir(state: Path, run_id: str) -> Path:
    return state / "runs" / run_id


def new_run_id() -> str:
    """Sorts by time, in any time zone."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


def runs(state: Path) -> list[Run]:
    """Oldest first."""
    stored = (read_json(str(path)) for path in state.glob("runs/*/run.json"))
    found = (msgspec.convert(run, Run) for run in stored if "run_id" in run)
    return sorted(found, key=lambda run: (run.started, run.run_id))


def history_dir(state: Path) -> Path:
    """Where the latest run kept its history."""
    return state / next((run.history_dir for run in reversed(runs(state))), "history")


def live_jobs(state: Path) -> list[LiveJob]:
    live = []
    for journal in journals(state):
        ended = journal.spool.verdicts()
        for entry in journal.open_entries():
            pulse = journal.spool.pulse(entry.token)
            if entry.cancelled or (entry.token, pulse.restart if pulse else 0) in ended:
                continue
            job = LiveJob(
                run_id=journal.run_id,
                job=entry.job,
                attempt=entry.attempt,
                slurm_id=entry.slurm_id,
                mem_mb=(pulse and pulse.mem_mb) or entry.request.node_mem_mb,
                submitted=entry.submitted,
            )
            if pulse:
                job = replace(job, node=pulse.node, used_mb=pulse.used_mb, peak_mb=pulse.peak_mb)
                job = replace(job, elapsed_s=time.time() - pulse.started, heard=pulse.heard)
            live.append(job)
    return live


class Journal:
    """A run's attempts. Only a run that may still have jobs out has one."""

    def __init__(self, folder: Path, warn: Callable[[str], None] = lambda _: None) -> None:
        self.run_id = folder.name
        self.spool = Spool(str(folder / "spool"))
        self._path = folder / "spool" / "journal.jsonl"
        self._warn = warn

    def opened(self, entries: list[JournalEntry]) -> None:
        """Add the entries, or replace earlier ones with the same tokens."""
        self._append([{"open": asdict(entry)} for entry in entries])

    def identified(self, entries: list[JournalEntry]) -> None:
        self._append([{"id": [e.token, e.slurm_id, e.cluster]} for e in entries])

    def closed(self, token: str) -> None:
        self._append([{"close": token}])

    def open_entries(self) -> list[JournalEntry]:
        entries: dict[str, JournalEntry] = {}
        for line in self._lines():
            with suppress(ValueError, msgspec.ValidationError):
                _replay(msgspec.convert(json.loads(line), _Event), entries)
        return list(entries.values())

    def remove_if_done(self) -> None:
        if not self.open_entries():
            shutil.rmtree(self.spool.folder, ignore_errors=True)

    def _lines(self) -> Iterator[bytes]:
        with suppress(OSError), self._path.open("rb") as file:
            yield from file

    def _append(self, events: list[dict[str, Any]]) -> None:
        # The leading line end cuts off a line that a crash left torn.
        text = "".join(f"\n{json.dumps(event)}" for event in events)
        try:
            with open(self._path, "a", encoding="utf-8", opener=owner_only) as file:
                file.write(text)
        except OSError as error:
            self._warn(
                f"Can't write {self._path} ({error.strerror}). The run goes on, but if it is "
                "killed, the next one may not find its jobs."
            )


def journals(state: Path) -> list[Journal]:
    return [Journal(spool.parent) for spool in sorted(state.glob("runs/*/spool"))]


def begin(state: Path, run_id: str, history: Path) -> Run:
    """Record the start of a run. A history below `state` is named relative to it."""
    place = history.relative_to(state) if history.is_relative_to(state) else history
    run = Run(run_id, time.time(), None, socket.gethostname(), os.getpid(), str(place))
    run_dir(state, run_id).mkdir(mode=0o755, parents=True)
    spool = Journal(run_dir(state, run_id)).spool
    os.mkdir(spool.folder, mode=0o755)  # whatever the umask, no one else may plant a Ticket
    spool.create()
    _store(state, run)
    return run


def end(state: Path, run: Run) -> None:
    with suppress(OSError):
        _store(state, replace(run, ended=time.time()))


def is_over(run: Run) -> bool:
    """True only where that is certain: a run on another host may just be quiet."""
    if run.ended is not None:
        return True
    return run.host == socket.gethostname() and not Path(f"/proc/{run.pid}").exists()


def _store(state: Path, run: Run) -> None:
    write_json(str(run_dir(state, run.run_id) / "run.json"), {"format": FORMAT, **asdict(run)})


def _replay(event: _Event, entries: dict[str, JournalEntry]) -> None:
    if event.open:
        entries[event.open.token] = event.open
    elif event.id and event.id[0] in entries:
        token, slurm_id, cluster = event.id
        entries[token] = replace(entries[token], slurm_id=slurm_id, cluster=cluster)
    else:
        entries.pop(event.close, None)
