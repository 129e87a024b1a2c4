"""What every command shares: how it is declared, and its exit codes."""

import argparse
import textwrap
from collections.abc import Callable
from enum import IntEnum
from typing import TypeAlias

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


class Exit(IntEnum):
    """Exit codes, as `grep` has them."""

    OK = 0
    NO = 1  # the command ran, and the answer is no: nothing found, or a check failed
    USAGE = 2


def add_command(
    subparsers: Subparsers,
    name: str,
    run: Callable[[argparse.Namespace], int],
    *,
    summary: str,
    description: str,
    example: str,
    snakemake_options: bool = False,
) -> argparse.ArgumentParser:
    """Add a command. `summary` is its line in `oomaware --help`; `example` may have several.

    With `snakemake_options`, all that follows `--` becomes `args.snakemake`.
    """
    parser = subparsers.add_parser(
        name,
        help=summary,
        description=textwrap.fill(description, 78),
        epilog="example:\n" + textwrap.indent(example, "  "),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run, snakemake_options=snakemake_options)
    return parser
