"""`oomaware submit`: run the controlling Snakemake as a chain of small SLURM jobs."""

import argparse
import os
from collections.abc import Sequence

from ..errors import UsageError
from ..slurm.sbatch import parse_options, which_of
from ..store.chains import Order
from ..units import parse_minutes
from . import terminal
from .terminal import Exit, Subparsers, add_command

# sbatch options that the user can't give a controller, each with the reason.
_RESERVED_OPTIONS = {
    "--job-name": "controllers are found by name",
    "--output": "the log is in .snakemake/oomaware/controllers",
    "--error": "the log is in .snakemake/oomaware/controllers",
    "--open-mode": "all controllers share one log",
    "--chdir": "give Snakemake --directory instead",
    "--clusters": "the controller runs on this cluster",
    "--mail-type": "use --mail, which sends one mail for the whole workflow",
    "--requeue": "a successor takes over instead",
    "--export": "Snakemake needs your environment",
    **dict.fromkeys(["--array", "--wrap", "--wait", "--quiet", "--test-only"], "it is one job"),
}


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "submit",
        run,
        summary="run a workflow from a SLURM job, so that you can log out",
        description="Run Snakemake as a small SLURM job, and return. Before its time limit, or "
        "after preemption, a successor takes over and adopts the running jobs. Other options "
        "before `--` go to sbatch (default: --mem=2000); those after it go to Snakemake.",
        example="oomaware submit --time 2d --mail -- --profile cluster\n"
        "oomaware submit --partition long --mem 8G -- --jobs 100",
        snakemake_options=True,
    )
    parser.usage = "%(prog)s [--time TIME] [--mail [ADDRESS]] [sbatch options] -- SNAKEMAKE_OPTIONS"
    parser.set_defaults(sbatch_options=[])
    parser.add_argument(
        "-t",
        "--time",
        help="each controller's time limit, as in 12h or 2-00:00:00 (default: the partition's)",
    )
    parser.add_argument(
        "--mail",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="have SLURM send one mail when the whole workflow has ended",
    )


def run(args: argparse.Namespace) -> int:
    from ..adapter.controlled import check_options
    from ..engine.controller import submit

    sbatch = _sbatch_options(args.sbatch_options, args.time)
    directory = str(check_options(args.snakemake))
    order = Order(tuple(args.snakemake), sbatch, os.getcwd(), directory, args.mail)
    started = submit(order, terminal.warn)
    if not isinstance(started, tuple):
        terminal.note(f"SLURM does not take the controller job: {started.words}.")
        return Exit.NO
    chain, slurm_id = started
    terminal.say(f"Submitted the controller as SLURM job {slurm_id}.")
    terminal.say(f"Its log: {chain.log}")
    terminal.say("`oomaware status` shows how it is going, and `oomaware cancel` ends it.")
    return Exit.OK


def _sbatch_options(words: Sequence[str], time: str | None) -> tuple[str, ...]:
    try:
        for flag, _, _ in parse_options(words):
            if owned := which_of(_RESERVED_OPTIONS, flag):
                raise UsageError(f"The controller can't have {owned}: {_RESERVED_OPTIONS[owned]}.")
    except ValueError as error:
        raise UsageError(f"{error}. Snakemake's options go after `--`.") from None
    try:
        return (*words, f"--time={parse_minutes(time)}") if time else tuple(words)
    except ValueError as error:
        raise UsageError(f"Bad --time {time!r}: {error}.") from None
