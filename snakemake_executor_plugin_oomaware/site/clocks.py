"""Time limits in SLURM's notation that get garbled on their way through a profile.

YAML reads a bare `12:00:00` as 43200, and Snakemake `2-00` as 2. Both would be minutes.
"""

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from ..errors import UsageError
from ..units import parse_minutes

_CLOCK = re.compile(r"[1-9]\d*(?::[0-5]?\d){1,3}")
_DAYS_AND_HOURS = re.compile(r"[1-9]\d?-(00?|[1-9]\d?)")  # those that are Python too


def bare_clocks(text: str) -> Iterator[tuple[int, str]]:
    """The line and the text of each value that YAML takes for a number in base 60."""
    for token in yaml.scan(text) if _CLOCK.search(text) else ():
        if isinstance(token, yaml.ScalarToken) and token.plain and _CLOCK.fullmatch(token.value):
            yield token.start_mark.line + 1, token.value


def check_file(path: Path, limits: Container[str], *, is_profile: bool) -> None:
    """Raise UsageError if a clock in the file has become one of these time limits."""
    with suppress(OSError, UnicodeError, yaml.YAMLError):
        for line, clock in bare_clocks(path.read_text(encoding="utf-8") if path.is_file() else ""):
            # Outside a profile, 1:30 may well be a ratio.
            if str(yaml.safe_load(clock)) in limits and (is_profile or clock.count(":") > 1):
                raise UsageError(f"{path}, line {line}: {complaint(clock)}.")


def complaint(clock: str) -> str:
    number = yaml.safe_load(clock)
    return (
        f"YAML reads {clock} as the number {number}, so jobs would ask for {number} minutes. "
        f"Write {_with_units(clock)}"
    )


def subtraction(text: str) -> str:
    """A complaint if the text is days and hours, which Snakemake evaluates; otherwise empty."""
    if not _DAYS_AND_HOURS.fullmatch(text):
        return ""
    return f"Snakemake reads {text} as a subtraction. Write {parse_minutes(text) // 60}h"


def _with_units(clock: str) -> str:
    parts = [int(part) for part in clock.split(":")]
    days = parts.pop(0) if len(parts) > 3 else 0
    first, second, *seconds = parts
    minutes = 60 * (24 * days + first) + second + any(seconds)
    as_hours = f"{minutes}m" if minutes % 60 else f"{minutes // 60}h"
    return as_hours if seconds else f"{as_hours} or {first + bool(second)}m, whichever is meant"
