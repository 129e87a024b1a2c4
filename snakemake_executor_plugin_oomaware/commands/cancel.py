"""`oomaware cancel`: end a directory's controllers and all of its runs' jobs."""

import argparse
import shlex
from pathlib import Path

from ..errors import UsageError
from ..store import chains, starts
from ..units import counted
from . import project, terminal
from .terminal import Exit, Subparsers, add_command


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "cancel",
        run,
        summary="end a run: its controller and all of its jobs",
        description="End the controller that `oomaware submit` started, and cancel all jobs of "
        "the directory's runs, also of a run that died. Finished outputs stay.",
        example="oomaware cancel\noomaware cancel -d /scratch/project",
    )
    project.add_directory(parser)


def run(args: argparse.Namespace) -> int:
    from ..engine.cancelling import cancel

    folder = project.named_folder(args)
    workdir, others = _choose_workdir(folder)
    done = cancel(workdir, terminal.note)
    for other in others:
        terminal.note(f"Another run that was started here goes on. To end it: {_command(other)}")
    if not (done.controller or done.snakemakes or done.jobs):
        terminal.note(f"You have nothing to cancel in {workdir}. {project.IF_ELSEWHERE}")
        return Exit.NO
    terminal.say(f"Cancelled {'the controller and ' * done.controller}{counted(done.jobs, 'job')}.")
    if done.jobs:
        terminal.say("Unfinished outputs stay marked incomplete: resume with --rerun-incomplete.")
    if done.snakemakes:
        terminal.say("Snakemake submits no more, and ends when its local rules have.")
    return Exit.OK


def _choose_workdir(folder: Path) -> tuple[Path, list[Path]]:
    """Where to cancel, and the other busy folders. One command never ends two workflows."""
    busy = starts.busy_workdirs(folder)
    if submitted := chains.unfinished(folder):  # cancelling follows these to where they work
        theirs = {folder, *(chain.workdir.resolve() for chain in submitted)}
        return folder, [each for each in busy if each not in theirs]
    if not busy:  # an earlier `cancel` may have failed half way
        latest = next((start.workdir for start in reversed(starts.starts(folder))), folder)
        return (folder if starts.busy_workdirs(latest) else latest), []
    if folder in busy:
        return folder, [each for each in busy if each != folder]
    if len(busy) > 1:
        raise UsageError(
            f"The runs that were started here work in {len(busy)} folders, so nothing was "
            f"cancelled. Choose: {'; '.join(map(_command, busy))}"
        )
    return busy[0], []


def _command(workdir: Path) -> str:
    return f"oomaware cancel -d {shlex.quote(str(workdir))}"
