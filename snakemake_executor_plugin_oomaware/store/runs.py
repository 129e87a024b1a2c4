"""Run records: which runs a working directory has seen, and which of their jobs are still out.

Each run has a folder with `run.json`, `progress.json` and the spool, which holds its journal.
"""

import os
import secrets
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ..jobstep import nfs
from ..jobstep.spool import Warn, write_json
from ..model.attempts import LiveJob
from .journal import LONGEST_TEXT, Journal, decode_json

_RUN_FORMAT = 1
SILENT_AFTER_S = 300.0  # a live run writes its progress every minute
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Run:
    """One start of Snakemake with this executor, as `run.json` records it."""

    run_id: str
    started: float = 0.0
    ended: float | None = None
    host: str = ""
    pid: int = 0
    history_dir: str = ""
    folder: str = ""  # the working directory; "" in records of 0.1.0
    inode: str = ""  # of that folder, by which it is known after a move or on another mount
    command: tuple[str, ...] = ()  # kept while there may be something to resume
    cwd: str = ""  # where that was typed


@dataclass(frozen=True, slots=True)
class Progress:
    """A run's counts of jobs, as `progress.json` holds them for `oomaware status`."""

    done: int = 0
    total: int = 0
    failed: int = 0
    reasons: Mapping[str, int] = field(default_factory=dict)  # how many jobs pend for each
    written: float = 0.0


def _ignore(_: str) -> None:
    pass


# Where a run's files are.


def state_dir(workdir: Path) -> Path:
    return workdir / ".snakemake" / "oomaware"


def run_dir(state: Path, run_id: str) -> Path:
    return state / "runs" / run_id


def history_for(setting: Path | None, base: Path, state: Path) -> Path:
    """Where a run with this --oomaware-history-dir keeps its history."""
    return base / (setting or state / "history")


def new_run_id() -> str:
    """An id that sorts by time, in any time zone."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


# Writing.


def begin(
    state: Path, run_id: str, history: Path, command: Sequence[str] = (), cwd: str = ""
) -> Run:
    """Record the start of a run. A history below `state` is named relative to it."""
    place = history.relative_to(state) if history.is_relative_to(state) else history
    run_dir(state, run_id).mkdir(mode=0o755, parents=True)
    workdir = state.parent.parent
    run = Run(
        *(run_id, time.time(), None, socket.gethostname(), os.getpid(), str(place)),
        folder=str(workdir.absolute()),
        inode=str(workdir.stat().st_ino),
        command=tuple(command),
        cwd=cwd,
    )
    _write_run(state, run)
    Journal(run_dir(state, run_id)).create()
    return run


def write_progress(state: Path, run_id: str, progress: Progress) -> None:
    with suppress(OSError):
        write_json(str(run_dir(state, run_id) / "progress.json"), asdict(progress))


def end(state: Path, run: Run) -> None:
    """Record the end of a run. Its command is kept only if it has jobs left to resume."""
    resumable = bool(Journal(run_dir(state, run.run_id)).open_entries())
    with suppress(OSError):
        _write_run(state, replace(run, ended=time.time(), command=run.command if resumable else ()))


def ask_to_cancel(state: Path, run_id: str) -> None:
    """Tell the run's Snakemake, on whichever host it is, to cancel its jobs and send no more."""
    (run_dir(state, run_id) / "cancelled").touch()


def _write_run(state: Path, run: Run) -> None:
    write_json(str(run_dir(state, run.run_id) / "run.json"), {"format": _RUN_FORMAT, **asdict(run)})


# Reading.


def runs(state: Path, warn: Warn = _ignore) -> list[Run]:
    """The recorded runs, oldest first."""
    found = (_read_run(path.parent, warn) for path in _in_each_run(state, "run.json"))
    return sorted(found, key=lambda run: (run.started, run.run_id))


def history_dir(state: Path, warn: Warn = _ignore) -> Path:
    """Where the latest run kept its history."""
    kept = (run.history_dir for run in reversed(runs(state, warn)))
    return state / next((folder for folder in kept if folder and "\0" not in folder), "history")


def journals(state: Path, warn: Warn = _ignore, *, copied: bool = False) -> list[Journal]:
    """The journals of this folder's runs or, with `copied`, of those that were copied here."""
    found = []
    for spool in _in_each_run(state, "spool"):
        journal, run = Journal(spool.parent, warn), _read_run(spool.parent, warn)
        if not run.folder:  # 0.1.0 recorded none, but its logs lie in that folder by default
            folders = (
                entry.log_dir.rpartition("/.snakemake/")[0] for entry in journal.open_entries()
            )
            run = replace(run, folder=next(folders, ""))
        if is_copied(run, state) == copied:
            found.append(journal)
    return found


def live_jobs(state: Path, warn: Warn = _ignore) -> list[LiveJob]:
    """The attempts of all of this folder's runs that are submitted and have no result yet."""
    live = []
    for journal in journals(state, warn):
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
                runtime=entry.request.runtime,
            )
            if pulse:
                job = replace(job, node=pulse.node, used_mb=pulse.used_mb, peak_mb=pulse.peak_mb)
                job = replace(job, elapsed_s=time.time() - pulse.started, heard=pulse.heard)
            live.append(job)
    return live


def progress(state: Path, run_id: str, warn: Warn = _ignore) -> Progress | None:
    return read_record(run_dir(state, run_id) / "progress.json", Progress, warn)


def is_over(run: Run) -> bool:
    """Whether the run has certainly ended. Only on its own host can a dead run be recognised."""
    if run.ended is not None:
        return True
    return (
        run.host == socket.gethostname() and run.pid > 0 and not Path(f"/proc/{run.pid}").exists()
    )


def is_cancelled(state: Path, run_id: str) -> bool:
    return nfs.exists(run_dir(state, run_id) / "cancelled")


def is_copied(run: Run, state: Path) -> bool:
    """Whether the run took place in another folder, of which this one is a copy."""
    workdir = state.parent.parent
    if run.folder and os.path.isdir(run_dir(state_dir(Path(run.folder)), run.run_id)):
        return not workdir.samefile(run.folder)
    return run.inode not in ("", str(workdir.stat().st_ino))


def read_record(path: Path, kind: type[_T], warn: Warn = _ignore) -> _T | None:
    """Read a JSON file into a `kind`; None if it is missing or damaged."""
    nfs.reopen(str(path.parent))
    try:
        with path.open("rb") as file:
            return decode_json(file.read(LONGEST_TEXT + 1), kind)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        warn(f"{path} can't be read ({error}). Going on without it.")
        return None


def _read_run(folder: Path, warn: Warn) -> Run:
    run = read_record(folder / "run.json", Run, warn) or Run("")
    return replace(run, run_id=folder.name)


def _in_each_run(state: Path, name: str) -> list[Path]:
    nfs.renew([str(state / "runs")])
    return sorted(filter(nfs.exists, (folder / name for folder in state.glob("runs/*"))))
