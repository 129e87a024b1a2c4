"""`oomaware suggest`: a `set-resources:` block for the profile."""

import argparse
import sys

from ..history.recall import recall
from ..model import Record
from ..reporting.text import run_names
from . import project, terminal
from .arguments import Exit, Subparsers, add_command


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "suggest",
        run,
        summary="print sizes to paste into the profile",
        description="Print a set-resources block under which the recorded jobs would have "
        "finished at the first try, with the saving to expect. Memory is an expression of "
        "input size where that fits better than a constant.",
        example="oomaware suggest\noomaware suggest >> profiles/default/config.yaml",
    )
    parser.add_argument("--run", dest="run_id", metavar="ID", help="this run instead of all")
    project.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ..reporting.suggestions import profile_block, suggest

    here = project.Project.of(args)
    records = here.records([here.find_run(args.run_id)]) if args.run_id else _remembered(here)
    if not records:
        return here.say_no_history()
    run_ids = list(dict.fromkeys(record.run_id for record in records))
    terminal.say(f"# Suggested by oomaware from {run_names(run_ids)}.")
    terminal.say("# No `attempt` is needed: the oomaware executor grows whatever runs out.")
    print(profile_block(suggest(records)))
    return Exit.OK


def _remembered(here: project.Project) -> list[Record]:
    """This project's records, without those that `oomaware forget` has set aside."""
    ours = set(here.run_ids())
    return [record for record in recall(here.history, sys.maxsize) if record.run_id in ours]
