"""Printing for people. Whatever passes through here is text, never a terminal's command."""

import os
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ..reporting.text import escape_controls

Style = Literal["bold", "dim", "red", "green", "yellow"]
_SGR = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}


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
