"""From stored JSON to a dataclass, saving what can be saved of a damaged one."""

import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

import msgspec

LONGEST_TEXT = 16 << 20  # bytes, of one file or one line of a journal
_LARGEST_NUMBER = 1e11  # no size or time comes near it
_T = TypeVar("_T")

Complain = Callable[[str], None]


def loads(text: bytes) -> dict[str, Any]:
    """Raises ValueError. A number that nothing could compute with is left as text."""
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"it is larger than {LONGEST_TEXT >> 20} MB")
    try:
        stored = json.loads(text, parse_float=_bounded, parse_int=_bounded, parse_constant=str)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(stored, dict):
        raise ValueError("it is not a JSON object")
    return stored


def convert(stored: dict[str, Any], kind: type[_T], complain: Complain, **fallbacks: Any) -> _T:
    """Unknown fields are ignored, and a wrongly typed one gets its fallback or default."""
    try:
        return msgspec.convert(stored, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        complain(str(error))
    values = dict(fallbacks)
    for field in fields(kind):  # type: ignore[arg-type]
        try:
            values[field.name] = msgspec.convert(stored[field.name], field.type)
        except (KeyError, msgspec.ValidationError, UnicodeError):
            continue
    return kind(**values)


def _bounded(text: str) -> float | str:
    if not abs(float(text)) < _LARGEST_NUMBER:
        return text
    return int(text) if text.lstrip("-").isdecimal() else float(text)
