"""`oomaware suggest`: a `set-resources:` block for the profile."""

import argparse
from pathlib import Path

from ..model.text import run_names
from . import project, terminal
from .terminal import Exit, Subparsers, add_command


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "suggest",
        run,
        summary="print sizes to paste into the profile",
        description="Print the memory, runtime and threads with which the recorded jobs would have "
        "finished at the first try, and the saving to expect. Memory is an expression of "
        "input size where that fits better than a constant.",
        example="oomaware suggest\noomaware suggest --run 20260310",
    )
    parser.add_argument("--run", dest="run_id", metavar="ID", help="this run instead of all")
    project.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ..sizing.suggestions import profile_block, suggest

    here = project.Project.of(args)
    records = here.records([here.find_run(args.run_id)]) if args.run_id else here.remembered()
    if not records and here.latest_records():
        terminal.note("All history has been forgotten. Run the workflow again first.")
        return Exit.NO
    if not records:
        return here.say_no_history()
    run_ids = list(dict.fromkeys(record.run_id for record in records))
    terminal.say(f"# Suggested by oomaware from {run_names(run_ids)}.")
    terminal.say("# No `attempt` is needed: the executor grows what runs out.")
    terminal.say(f"# Paste this into {_workflow_profile(here.origin)}, or into the profile")
    terminal.say("# that you name with --workflow-profile. Merge it with any such blocks there.")
    terminal.say("# A block there replaces the whole block of that name in the site's --profile,")
    terminal.say("# so copy the entries of that one too.")
    print(profile_block(suggest(records)))
    return Exit.OK


def _workflow_profile(directory: Path) -> Path:
    """The file that Snakemake reads by itself. It prefers one whose name has its version."""
    for folder in ("profiles/default", "workflow/profiles/default"):
        if (directory / folder).is_dir():
            versioned = sorted(path.name for path in (directory / folder).glob("config.v*+.yaml"))
            return Path(folder, versioned[-1] if versioned else "config.yaml")
    return Path("profiles/default/config.yaml")
