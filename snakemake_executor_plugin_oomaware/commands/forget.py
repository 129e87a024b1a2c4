"""`oomaware forget`: stop sizing jobs from what was recorded so far."""

import argparse

from ..errors import UsageError
from ..store import history
from ..units import counted
from . import project, terminal
from .terminal import Exit, Subparsers, add_command


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "forget",
        run,
        summary="drop what was learned about a rule, or about all",
        description="Let later runs start from the Snakefile's sizes again. Reports keep their "
        "data. In a shared history this holds for every project that uses it.",
        example="oomaware forget align",
    )
    parser.add_argument(
        "rule", nargs="?", metavar="RULE", help="with the groups it is in (default: every rule)"
    )
    project.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    here = project.Project.of(args)
    if not history.run_ids(here.history):
        return here.say_no_history()
    try:
        count = history.forget(here.history, args.rule)
    except OSError as error:
        raise UsageError(f"Can't write to {here.history}: {error.strerror}.") from error
    which = "any rule" if args.rule is None else f"rule '{args.rule}'"
    if not count:
        terminal.note(f"Nothing is remembered of {which}. `oomaware report --all` lists the rules.")
        return Exit.NO
    whose = "" if args.rule is None else f" of {which}"
    terminal.say(f"Forgot {counted(count, 'attempt')}{whose} in {here.history}.")
    return Exit.OK
