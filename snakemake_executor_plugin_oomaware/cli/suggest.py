"""`oomaware suggest`: a `set-resources:` block for the profile."""

import argparse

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
        example="oomaware suggest\noomaware suggest --run 20260310",
    )
    parser.add_argument("--run", dest="run_id", metavar="ID", help="this run instead of all")
    project.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ..reporting.suggestions import profile_block, suggest

    here = project.Project.of(args)
    records = here.records([here.find_run(args.run_id)]) if args.run_id else here.remembered()
    if not records and here.latest_records():
        terminal.note("All history has been forgotten. Run the workflow again first.")
        return Exit.NO
    if not records:
        return here.say_no_history()
    run_ids = list(dict.fromkeys(record.run_id for record in records))
    terminal.say(f"# Suggested by oomaware from {run_names(run_ids)}.")
    terminal.say("# No `attempt` is needed: given `retries`, the executor grows what runs out.")
    print(profile_block(suggest(records)))
    return Exit.OK
