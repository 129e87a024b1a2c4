"""`oomaware cancel`: end a directory's controllers and all of its runs' jobs."""

import argparse

from ..errors import UsageError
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
    from ..engine.controller import cancel

    if not args.directory.is_dir():
        raise UsageError(f"{args.directory} is not a directory.")
    done = cancel(args.directory.absolute(), terminal.note)
    if not (done.controller or done.snakemakes or done.jobs):
        terminal.note(f"Nothing to cancel in {args.directory.absolute()}.")
        return Exit.NO
    terminal.say(f"Cancelled {'the controller and ' * done.controller}{counted(done.jobs, 'job')}.")
    if done.jobs:
        terminal.say("Unfinished outputs stay marked incomplete: resume with --rerun-incomplete.")
    if done.snakemakes:
        terminal.say("Snakemake submits no more, and ends when its local rules have.")
    return Exit.OK
