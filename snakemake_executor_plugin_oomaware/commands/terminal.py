"""What every command shares: its declaration, exit codes, printing, and replacing a file.

Control characters in what is printed are escaped, so that no text can steer the terminal.
"""

import argparse
import itertools
import os
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Literal, TypeAlias

from ..jobstep.spool import owner_only
from ..model.text import escape_controls

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

Style = Literal["bold", "dim", "red", "green", "yellow"]
_SGR = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}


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


@dataclass(frozen=True, slots=True)
class Styled:
    """Text that is coloured where colour is welcome."""

    text: str
    style: Style


def is_interactive() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def say(*parts: str | Styled) -> None:
    """Print one line to stdout."""
    print("".join(map(_render, parts)))


def note(message: str) -> None:
    """Print one line to stderr, after what stdout has so far, in case both go to one file."""
    with suppress(OSError):  # the last flush, in `main`, deals with that
        sys.stdout.flush()
    print(escape_controls(message), file=sys.stderr)


def warn(message: str) -> None:
    note(f"oomaware: warning: {message}")


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str | Styled]], *, left: Collection[int] = (0,)
) -> None:
    """Print a table. The columns numbered in `left` are aligned left, the rest right."""
    import tabulate

    tabulate.MIN_PADDING = 0  # or each column is two wider than its heading
    cells = [[_render(cell) for cell in row] for row in rows]
    align = ["left" if column in left else "right" for column in range(len(headers))]
    colalign = align if cells else None
    print(tabulate.tabulate(cells, headers, disable_numparse=True, colalign=colalign))


def clear() -> None:
    """Start a fresh screen, or just a fresh paragraph in a pipe."""
    print("\x1b[H\x1b[2J" if is_interactive() else "\n", end="")


def _render(part: str | Styled) -> str:
    if isinstance(part, str):
        return escape_controls(part)
    if os.environ.get("NO_COLOR") or not is_interactive():
        return escape_controls(part.text)
    return f"\x1b[{_SGR[part.style]}m{escape_controls(part.text)}\x1b[0m"


def overwrite(path: Path, data: bytes, *, label: str) -> Path:
    """Write in place, which keeps links, owner and mode. Return the backup, LABEL.NAME.bak."""
    with path.open("r+b") as file:
        backup = _back_up(path, file.read(), label)
        file.seek(0)
        file.write(data)
        file.truncate()
    return backup


def _back_up(path: Path, data: bytes, label: str) -> Path:
    names = (f"{label}{'' if n == 1 else f'-{n}'}.{path.name}.bak" for n in itertools.count(1))
    backup = next(free for free in map(path.with_name, names) if not os.path.lexists(free))
    # With the original's mode but another group or ACL, it could have more readers.
    with open(backup, "xb", opener=owner_only) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return backup
