"""Time limits that YAML garbles: it reads a bare `12:00:00` as 43200, which would be minutes."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

_CLOCK = re.compile(r"[1-9]\d*(?::[0-5]?\d){1,2}")


def garbled(path: Path, *, is_profile: bool) -> Iterator[tuple[int, str]]:
    """The number that each such clock in the file becomes, and what to tell its author."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        text = path.read_text(encoding="utf-8") if path.is_file() else ""
        for token in yaml.scan(text) if _CLOCK.search(text) else ():
            clock = token.value if isinstance(token, yaml.ScalarToken) and token.plain else ""
            # Outside a profile, 1:30 may well be a ratio.
            if _CLOCK.fullmatch(clock) and (is_profile or clock.count(":") == 2):
                number, where = yaml.safe_load(clock), f"{path}, line {token.start_mark.line + 1}"
                effect = f"as the number {number}, so jobs would ask for {number} minutes"
                yield number, f"{where}: YAML reads {clock} {effect}. Write {_with_units(clock)}."


def _with_units(clock: str) -> str:
    first, second, *seconds = map(int, clock.split(":"))
    minutes = 60 * first + second + any(seconds)
    as_hours = f"{minutes}m" if minutes % 60 else f"{minutes // 60}h"
    return as_hours if seconds else f"{as_hours} or {first + bool(second)}m, whichever is meant"
