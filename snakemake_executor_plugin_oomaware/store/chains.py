"""The files of `oomaware submit`: a chain of controller jobs that run one workflow in turn.

Each chain has a folder, which the commands, the controllers and their Snakemakes all use. Its
ledger says what the jobs have come to, so that each controller goes on from there.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ..jobstep import nfs
from ..jobstep.spool import SHARED, owner_only, write_json
from ..model.attempts import AttemptRecord
from . import runs
from .journal import JournalEntry, decode_json


@dataclass(frozen=True, slots=True)
class Order:
    """The options and folders with which the user called `oomaware submit`."""

    snakemake: tuple[str, ...]
    sbatch: tuple[str, ...]
    cwd: str
    directory: str  # Snakemake's, before any `workdir:`
    mail: str | None = None  # "": to SLURM's default address


@dataclass(frozen=True, slots=True)
class Controller:
    """The record of one controller job, written from the moment it starts."""

    slurm_id: str
    host: str
    pid: int = 0  # of its Snakemake
    progress: str = ""  # the chain's, when it started
    idle: int = 0  # how many controllers in a row before it made no progress
    handed_over: bool = False  # rather than crashed


@dataclass(frozen=True, slots=True)
class Setback:
    """An attempt that did not succeed. That of a local rule has no entry and no record."""

    keys: tuple[str, ...]  # its outputs, or its name
    attempt: int
    entry: JournalEntry | None = None
    record: AttemptRecord | None = None


_LedgerEvent: Any = str | Setback  # a string is an output or a job that was made


class Ledger:
    """A file of what a chain's jobs have made and how they have failed, in order."""

    def __init__(self, path: Path) -> None:
        self._path, self.name = path, path.parent.name
        self.made: dict[str, int] = {}  # each output or job name, with its event's number
        self.failures: dict[str, Setback] = {}  # the latest, unless a success has followed
        self._count = 0
        nfs.reopen(str(path.parent))
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    self._apply(decode_json(line, _LedgerEvent))

    def succeeded(self, keys: Iterable[str]) -> None:
        self._add(list(keys))

    def failed(self, setback: Setback) -> None:
        self._add([setback])

    def _add(self, events: list[str] | list[Setback]) -> None:
        """Append events, each after a line break, which ends a line that a crash left torn."""
        lines = (json.dumps(each if isinstance(each, str) else asdict(each)) for each in events)
        with suppress(OSError), open(self._path, "a", encoding="utf-8", opener=owner_only) as file:
            file.write("".join(f"\n{line}" for line in lines))
        for event in events:
            self._apply(event)

    def _apply(self, event: str | Setback) -> None:
        self._count += 1
        if isinstance(event, str):
            self.made[event] = self._count
            self.failures.pop(event, None)
        else:
            for key in event.keys:
                self.made.pop(key, None)
                self.failures[key] = event


@dataclass(frozen=True, slots=True)
class Chain:
    """The folder of one `oomaware submit`, and the facts that its controllers keep there."""

    folder: Path
    order: Order

    @classmethod
    def create(cls, order: Order) -> Self:
        folder = _chains_dir(Path(order.directory)) / runs.new_run_id()
        folder.mkdir(mode=0o755, parents=True)
        runs.write_private(folder / "order.json", asdict(order), snakemake=(), sbatch=(), mail=None)
        chain = cls(folder, order)
        chain.log.touch(0o600)  # Snakemake prints its command line, and failed jobs' commands
        return chain

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        nfs.renew([str(folder)])
        order = runs.read_record(folder / "order.json", Order)
        return cls(folder, order) if order else None

    @property
    def job_name(self) -> str:
        """The SLURM job name of all its controllers, and of no other job."""
        return f"oomaware.{self.folder.name}"

    @property
    def log(self) -> Path:
        return self.folder / "controller.log"

    @property
    def began(self) -> float:
        return (self.folder / "order.json").stat().st_mtime

    @property
    def workdir(self) -> Path:
        return Path(self._noted("workdir") or self.order.directory)

    def work_in(self, workdir: Path) -> None:
        """Record the folder of a Snakefile's `workdir:`, and link to the chain from there."""
        self._note("workdir", str(workdir))
        _chains_dir(workdir).mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (_chains_dir(workdir) / self.folder.name).symlink_to(self.folder)

    @property
    def has_ended(self) -> bool:
        return nfs.exists(self.folder / "ended.json")

    @property
    def why_ended(self) -> str:
        return self._noted("ended")

    @property
    def must_stop(self) -> bool:
        return self.has_ended or nfs.exists(self.folder / "stop")

    def stop(self) -> None:
        """Tell its controllers to stop, also one that SLURM can't be asked to cancel."""
        (self.folder / "stop").touch()

    def end(self, why: str) -> None:
        self._note("ended", why)

    def claim(self, number: int) -> bool:
        """Take a controller's number. False if it is taken, as after a requeue or a lost reply."""
        try:
            (self.folder / f"{number}.claim").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def is_claimed(self, number: int) -> bool:
        return nfs.exists(self.folder / f"{number}.claim")

    def controller(self, number: int) -> Controller | None:
        return runs.read_record(self.folder / f"{number}.json", Controller)

    def record(self, number: int, controller: Controller) -> None:
        self._write(str(number), asdict(controller))

    def ledger(self) -> Ledger:
        return Ledger(self.folder / "finished")

    def is_unedited(self, sources: str) -> bool:
        """Whether the workflow's digest, `sources`, is the one that the first call recorded."""
        if not self._noted("sources"):
            write_json(str(self.folder / "sources.json"), {"sources": sources})  # not shared
        return self._noted("sources") == sources

    def note_handler(self, name: str) -> None:
        """Record that the Snakefile's `onstart`, `onsuccess` or `onerror` has run."""
        self._note(name, "ran")

    def handler_ran(self, name: str) -> bool:
        return bool(self._noted(name))

    def note_jobs_left(self, count: int) -> None:
        self._note("left", str(count))

    @property
    def progress(self) -> str:
        """A text that changes whenever a job is done, even between two controllers."""
        made, left = len(self.ledger().made), self._noted("left")
        return f"{made} files made, {left} jobs left" if made or left else ""

    @property
    def lock_mark(self) -> str:
        """A line that the chain's Snakemakes add to their lock files."""
        return f"locked by {self.job_name}"

    def release(self) -> None:
        """Remove the locks of its Snakemakes, which must be dead, and mark their runs as ended."""
        nfs.renew([str(locks := self.workdir / ".snakemake" / "locks")])
        for lock in locks.glob("*.lock"):
            with suppress(OSError), lock.open("rb") as file:
                if file.readline().strip() == self.lock_mark.encode():
                    lock.unlink()
        state = runs.state_dir(self.workdir)
        for run in self.own(runs.runs(state)):
            if run.ended is None:
                runs.end(state, run)

    def own(self, candidates: Iterable[runs.Run]) -> list[runs.Run]:
        """Those of the runs that this chain's controllers started."""
        found = (runs.read_record(path, Controller) for path in self.folder.glob("[0-9]*.json"))
        ours = {(controller.host, controller.pid) for controller in found if controller}
        return [run for run in candidates if (run.host, run.pid) in ours]

    def _write(self, name: str, fields: dict[str, Any]) -> None:
        write_json(str(self.folder / f"{name}.json"), fields, SHARED)

    def _note(self, name: str, text: str) -> None:
        self._write(name, {name: text})

    def _noted(self, name: str) -> str:
        return (runs.read_record(self.folder / f"{name}.json", dict[str, str]) or {}).get(name, "")


def unfinished(directory: Path) -> list[Chain]:
    """The user's own chains in this directory that have not ended."""
    found = (chain for chain in started_in(directory) if not chain.has_ended)
    return [chain for chain in found if chain.folder.stat().st_uid == os.getuid()]


def started_in(directory: Path) -> list[Chain]:
    """The chains of this directory, oldest first, without those that were copied here."""
    nfs.renew([str(_chains_dir(directory))])
    found = (Chain.open(folder) for folder in sorted(_chains_dir(directory).glob("*")))
    return [
        chain
        for chain in found
        if chain
        and (
            _is_same_folder(directory, chain.order.directory)
            or _is_same_folder(directory, chain.workdir)
        )
    ]


def _chains_dir(directory: Path) -> Path:
    return runs.state_dir(directory) / "controllers"


def _is_same_folder(directory: Path, other: Path | str) -> bool:
    return os.path.exists(other) and directory.samefile(other)
