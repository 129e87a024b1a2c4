"""Run records: which runs a working directory has seen, and which of their jobs are still out.

Each run has a folder with `run.json`, `progress.json` and the spool, which holds its journal.
The umask decides who may see how a run is going. Its command line is for its owner alone.
"""

import calendar
import os
import pwd
import secrets
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ..jobstep import nfs
from ..jobstep.spool import SHARED, Warn, write_json
from ..model.attempts import LiveJob
from ..model.blocked import Blocked
from .journal import LONGEST_TEXT, UNKNOWN_JOB, Journal, decode_json, shared_copy

_RUN_FORMAT = 1
_TIME_IN_ID = "%Y%m%d-%H%M%S"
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
    return f"{time.strftime(_TIME_IN_ID, time.gmtime())}-{secrets.token_hex(3)}"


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
        write_json(str(run_dir(state, run_id) / "progress.json"), asdict(progress), SHARED)


def write_blocked(state: Path, run_id: str, blocked: Blocked) -> None:
    with suppress(OSError):
        write_json(str(run_dir(state, run_id) / "blocked.json"), asdict(blocked), SHARED)


def end(state: Path, run: Run) -> None:
    """Record the end of a run. Its command is kept only if it has jobs left to resume."""
    resumable = bool(Journal(run_dir(state, run.run_id)).open_entries())
    with suppress(OSError):
        _write_run(state, replace(run, ended=time.time(), command=run.command if resumable else ()))


def ask_to_cancel(state: Path, run_id: str) -> None:
    """Tell the run's Snakemake, on whichever host it is, to cancel its jobs and send no more."""
    (run_dir(state, run_id) / "cancelled").touch()


def write_private(path: Path, fields: dict[str, object], **instead: object) -> None:
    """Write a file for its owner, and a shared copy with other values `instead` of its secrets."""
    write_json(str(shared_copy(path)), fields | instead, SHARED)
    write_json(str(path), fields)


def _write_run(state: Path, run: Run) -> None:
    fields = {"format": _RUN_FORMAT, **asdict(run)}
    write_private(run_dir(state, run.run_id) / "run.json", fields, command=())


# Reading.


def runs(state: Path, warn: Warn = _ignore) -> list[Run]:
    """The recorded runs, oldest first."""
    found = (_read_run(folder, warn) for folder in _runs_with(state, "run.json"))
    return sorted(found, key=lambda run: (run.started, run.run_id))


def history_dir(state: Path, warn: Warn = _ignore) -> Path:
    """Where the latest run kept its history."""
    kept = (run.history_dir for run in reversed(runs(state, warn)))
    return state / next((folder for folder in kept if folder and "\0" not in folder), "history")


def journals(state: Path, warn: Warn = _ignore, *, copied: bool = False) -> list[Journal]:
    """The journals of this folder's runs or, with `copied`, of those that were copied here."""
    found = []
    for folder in filter(_is_open, _runs_with(state, "spool")):
        journal, run = Journal(folder, warn), _read_run(folder, warn)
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
    for journal in map(Journal.for_onlookers, journals(state, warn)):
        ended, claims = journal.spool.verdicts(), journal.claims()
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
                unknown=not pulse and (entry.token in claims or entry.job == UNKNOWN_JOB),
            )
            if pulse:
                job = replace(job, node=pulse.node, used_mb=pulse.used_mb, peak_mb=pulse.peak_mb)
                job = replace(job, elapsed_s=time.time() - pulse.started, heard=pulse.heard)
            live.append(job)
    return live


def progress(state: Path, run_id: str, warn: Warn = _ignore) -> Progress | None:
    return read_record(run_dir(state, run_id) / "progress.json", Progress, warn)


def blocked(state: Path, run_ids: Sequence[str]) -> Blocked:
    """What failures kept from running, as the last of a chain's runs that had any has seen it."""
    each = (read_record(run_dir(state, run) / "blocked.json", Blocked) for run in reversed(run_ids))
    return next(filter(None, each), Blocked())


def is_over(run: Run) -> bool:
    """Whether the run has certainly ended. Only on its own host can a dead run be recognised."""
    if run.ended is not None:
        return True
    if run.host != socket.gethostname() or run.pid <= 0:
        return False
    try:
        with suppress(PermissionError):  # another user's process, which /proc may hide
            os.kill(run.pid, 0)
    except (ProcessLookupError, OverflowError):
        return True
    return False


def is_at_work(state: Path, run: Run) -> bool:
    """Whether its Snakemake is alive, as far as can be told. On another host it must be heard."""
    if is_over(run) or not run.host:
        return False
    heard = max(run.started, (progress(state, run.run_id) or Progress()).written)
    return run.host == socket.gethostname() or time.time() - heard < SILENT_AFTER_S


def other_owner(path: Path) -> str:
    """The name of the user who owns a file; "" if it is ours to change, or out of sight."""
    try:
        uid = path.stat().st_uid
    except OSError:
        return ""
    if uid == os.getuid() or os.access(path, os.W_OK):  # some mounts show one owner for all
        return ""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def is_cancelled(state: Path, run_id: str) -> bool:
    return nfs.exists(run_dir(state, run_id) / "cancelled")


def is_copied(run: Run, state: Path) -> bool:
    """Whether the run took place in another folder, of which this one is a copy."""
    workdir = state.parent.parent
    if run.folder and os.path.isdir(run_dir(state_dir(Path(run.folder)), run.run_id)):
        return not workdir.samefile(run.folder)
    return run.inode not in ("", str(workdir.stat().st_ino))


def read_record(path: Path, kind: type[_T], warn: Warn = _ignore) -> _T | None:
    """Read a JSON file into a `kind`; None if it is missing or damaged.

    Of a file that is private to another user, the shared copy is read, if there is one.
    """
    nfs.reopen(str(path.parent))
    if foreign := not os.access(path, os.R_OK) and other_owner(path.parent):
        path = shared_copy(path)
    try:
        with path.open("rb") as file:
            return decode_json(file.read(LONGEST_TEXT + 1), kind)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        if not foreign:
            warn(f"{path} can't be read ({error}). Going on without it.")
        return None


def _read_run(folder: Path, warn: Warn) -> Run:
    """If its record can't be read, a run has no host, and only its id tells when it started."""
    if run := read_record(folder / "run.json", Run, warn):
        return replace(run, run_id=folder.name)
    with suppress(ValueError):
        started = time.strptime("-".join(folder.name.split("-")[:2]), _TIME_IN_ID)
        return Run(folder.name, calendar.timegm(started))
    return Run(folder.name)


def _runs_with(state: Path, name: str) -> list[Path]:
    """The folders of the runs that have this file, or that are closed to us and so may have it."""
    nfs.renew([str(state / "runs")])
    folders = filter(os.path.isdir, state.glob("runs/*"))
    return sorted(each for each in folders if nfs.exists(each / name) or not _is_open(each))


def _is_open(folder: Path) -> bool:
    return os.access(folder, os.X_OK)
