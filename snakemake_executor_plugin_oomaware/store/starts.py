"""Which runs were started in a folder, and where each of them works.

A run's records lie in its working directory. If `workdir:` or --directory makes that another
folder than the one where the command was typed, the run leaves a signpost in that one.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from ..jobstep import nfs
from ..jobstep.spool import SHARED, write_json
from . import chains, runs


class Start(NamedTuple):
    """One run, or one `oomaware submit`."""

    time: float
    name: str  # the id of the run or the chain
    workdir: Path


@dataclass(frozen=True, slots=True)
class _Signpost:
    time: float
    workdir: str  # relative if it lies below the signpost's folder, and so moves with that
    inode: str  # of the signpost's folder, which tells it from a copy


def leave_signpost(folder: Path, start: Start) -> None:
    """Point from `folder` to the working directory. A read-only folder goes without."""
    folder, workdir = folder.resolve(), start.workdir.resolve()
    if folder == workdir:
        return
    way = workdir.relative_to(folder) if workdir.is_relative_to(folder) else workdir
    with suppress(OSError):
        signpost = _Signpost(start.time, str(way), str(folder.stat().st_ino))
        _signposts(folder).mkdir(parents=True, exist_ok=True)
        write_json(str(_signposts(folder) / f"{start.name}.json"), asdict(signpost), SHARED)


def starts(folder: Path) -> list[Start]:
    """What works in this folder or was started in it, oldest first."""
    here = (Start(run.started, run.run_id, folder) for run in runs.runs(runs.state_dir(folder)))
    return sorted([*here, *_elsewhere(folder)])


def busy_workdirs(folder: Path) -> list[Path]:
    """The working directories in which one of the folder's `starts` may still be going on."""
    names: dict[Path, set[str]] = {}
    for start in starts(folder):
        names.setdefault(start.workdir, set()).add(start.name)
    return [workdir for workdir in names if not names[workdir].isdisjoint(_unfinished(workdir))]


def _elsewhere(folder: Path) -> Iterator[Start]:
    nfs.renew([str(_signposts(folder))])
    found = [Start(c.began, c.folder.name, c.workdir) for c in chains.started_in(folder)]
    for path in _signposts(folder).glob("*.json"):
        post = runs.read_record(path, _Signpost)
        if post and (not os.path.isabs(post.workdir) or post.inode == str(folder.stat().st_ino)):
            found.append(Start(post.time, path.stem, folder / post.workdir))
    for start in found:
        if os.path.isdir(start.workdir) and not folder.samefile(start.workdir):
            yield start._replace(workdir=start.workdir.resolve())


def _unfinished(workdir: Path) -> Iterator[str]:
    state = runs.state_dir(workdir)
    yield from (chain.folder.name for chain in chains.started_in(workdir) if not chain.has_ended)
    for run in runs.runs(state):
        if runs.is_at_work(state, run) and not runs.is_copied(run, state):
            yield run.run_id
    yield from (job.run_id for job in runs.live_jobs(state))


def _signposts(folder: Path) -> Path:
    return runs.state_dir(folder) / "elsewhere"
