"""From parsed JSON to typed values. A job can't use msgspec: it has only the standard library."""

from types import NoneType, UnionType
from typing import Any, get_args, get_origin

_LARGEST = 1e11  # more than any size in MB, process id or time in seconds


def decode(kind: Any, value: object) -> Any:
    """`value` as a `kind`, or ValueError. A NamedTuple comes from an object, less unknown keys."""
    origin, items = get_origin(kind), get_args(kind)
    if origin is UnionType:  # always `X | None`
        return None if value is None and NoneType in items else decode(items[0], value)
    if origin in (list, tuple) and isinstance(value, list):
        kinds = items if origin is tuple and ... not in items else items[:1] * len(value)
        return origin(decode(*pair) for pair in zip(kinds, value, strict=True))
    if hasattr(kind, "_fields") and isinstance(value, dict):
        return _named_tuple(kind, value)
    if kind in (int, float):
        if isinstance(value, int | kind) and not isinstance(value, bool) and _in_range(value):
            return value
    elif type(value) is (origin or kind):
        return value
    raise ValueError(f"unexpected value {value!r:.40}")


def _in_range(number: float) -> bool:
    return 0 <= number < _LARGEST


def _named_tuple(kind: Any, stored: dict[str, object]) -> Any:
    fields = {}
    for name, field_kind in kind.__annotations__.items():
        if name in stored:
            try:
                fields[name] = decode(field_kind, stored[name])
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        elif name not in kind._field_defaults:
            raise ValueError(f"{name} is missing")
    return kind(**fields)
