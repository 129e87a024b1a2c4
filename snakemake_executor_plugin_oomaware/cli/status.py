"""`oomaware status`: the live jobs, from the files that they and the run write."""

import argparse
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..model.attempts import LiveJob
from ..reporting.text import MISSING, duration, megabytes, moment, percent, shorten
from ..store import runs
from . import project, terminal
from .arguments import Exit, Subparsers, add_command
from .terminal import Styled

_REFRESH_S = 2
_SILENT_AFTER_S = 120  # allows for a shared file system's caches
_LINES_BESIDES_JOBS = 8
_HEADERS = ("job", "SLURM id", "attempt", "granted", "in use", "of limit", "peak", "time", "state")


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "status",
        run,
        summary="show live jobs, the closest to its memory limit first",
        description="Show each live job with its attempt, its grant and the memory in use, the "
        "closest to its limit first. It reads files only and asks SLURM nothing.",
        example="oomaware status --watch",
    )
    parser.add_argument(
        "--watch", action="store_true", help=f"refresh every {_REFRESH_S} seconds, until Ctrl-C"
    )
    project.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    state = project.Project.of(args).state
    if args.watch:
        _watch(state)
    return _show(state, limit=None)


def _watch(state: Path) -> NoReturn:
    while True:
        terminal.clear()
        rows = max(1, shutil.get_terminal_size().lines - _LINES_BESIDES_JOBS)
        _show(state, limit=rows if terminal.is_interactive() else None)
        print(end="", flush=True)
        time.sleep(_REFRESH_S)


def _show(state: Path, limit: int | None) -> Exit:
    known, jobs = runs.runs(state), runs.live_jobs(state)
    if not known and not jobs:
        terminal.note(f"No history of a run in {state}. {project.HOW_TO_START}")
        return Exit.NO
    if jobs:
        _print_jobs(jobs, limit)
        _warn_of_orphans(known, jobs)
    elif runs.is_over(latest := known[-1]):
        how = f"ended {moment(latest.ended)}" if latest.ended else "was stopped"
        terminal.say(f"No live jobs. Run {latest.run_id} {how}; see `oomaware report`.")
    else:
        terminal.say(f"No live jobs at the moment in run {latest.run_id}.")
    return Exit.OK


def _print_jobs(jobs: Sequence[LiveJob], limit: int | None) -> None:
    now = time.time()
    ranked = sorted(jobs, key=lambda job: (not job.node, -(_fullness(job) or 0), job.submitted))
    running = sum(bool(job.node) for job in jobs)
    terminal.say(Styled(f"{running} running, {len(jobs) - running} pending", "bold"))
    terminal.say()
    terminal.table(_HEADERS, [_row(job, now) for job in ranked[:limit]], left=(0, 8))
    if limit and len(jobs) > limit:
        terminal.say(f"... and {len(jobs) - limit} more")


def _warn_of_orphans(known: Sequence[runs.Run], jobs: Sequence[LiveJob]) -> None:
    over = {run.run_id for run in known if runs.is_over(run)}
    for run_id in sorted(over & {job.run_id for job in jobs}):
        terminal.say(Styled(f"Run {run_id} is over, so its jobs may be gone.", "yellow"))


def _fullness(job: LiveJob) -> float | None:
    return job.used_mb / job.mem_mb if job.used_mb is not None and job.mem_mb else None


def _row(job: LiveJob, now: float) -> list[str | Styled]:
    return [
        shorten(str(job.job), 60),
        job.slurm_id or MISSING,
        str(job.attempt),
        megabytes(job.mem_mb),
        megabytes(job.used_mb),
        _gauge(_fullness(job)),
        megabytes(job.peak_mb),
        duration(job.elapsed_s if job.node else now - job.submitted),
        _state(job, now),
    ]


def _gauge(fullness: float | None) -> str | Styled:
    if fullness is None or fullness < 0.75:
        return percent(fullness)
    return Styled(percent(fullness), "red" if fullness >= 0.9 else "yellow")


def _state(job: LiveJob, now: float) -> str | Styled:
    if not job.node:
        return "pending"
    if job.heard and now - job.heard > _SILENT_AFTER_S:
        return Styled(f"on {job.node}, silent for {duration(now - job.heard)}", "yellow")
    return f"on {job.node}"
