"""Digests of Python values that are the same in every process, also of the user's functions."""

import hashlib
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import CodeType
from typing import Any, NamedTuple

_WORD = re.compile(r"[\w./-]+|\S")
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_FORMAT_FIELD = re.compile(r"\{(\w+)")


class Fingerprint(NamedTuple):
    ordered: str
    unordered: str  # blind to the order of lists and dicts, and of the words in a text


class _Pair(NamedTuple):
    name: object
    value: object


def fingerprint(
    value: object, ignore: str = "", unpack: Callable[[Any], object] = lambda _: None
) -> Fingerprint:
    """`ignore` is cut out of texts. `unpack` may give a value that stands for an object.

    Each object is read once and nothing recurses, so YAML's aliases and deep nesting are cheap.
    """
    seen: dict[int, Fingerprint] = {}
    kept = []  # an object's id is its own only while it lives
    stack: list[tuple[object, list[Any] | None]] = [(value, None)]
    while stack:
        item, parts = stack.pop()
        if parts is not None:
            seen[id(item)] = _combine(item, [seen[id(part)] for part in parts])
        elif id(item) not in seen:
            kept.append(item)
            parts = _parts(item, unpack)
            seen[id(item)] = _leaf(item, ignore) if parts is None else Fingerprint("cycle", "cycle")
            if parts is not None:
                stack += [(item, parts), *((part, None) for part in parts)]
    return seen[id(value)]


def names_in(code: CodeType) -> Iterator[str]:
    """The names that the code may look up, also through a text that `shell()` formats."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str):
            yield from _FORMAT_FIELD.findall(constant)


def short_hash(*words: str) -> str:
    return hashlib.sha256("\0".join(words).encode(errors="backslashreplace")).hexdigest()[:16]


def _parts(item: object, unpack: Callable[[Any], object]) -> list[Any] | None:
    match item:
        case str() | int() | float() | None:
            return None
        case list() | tuple() | set() | frozenset():
            return list(item)
        case Mapping():
            return [_Pair(*pair) for pair in item.items()]
        case CodeType():
            return [_Pair(item.co_code.hex(), _Pair(item.co_consts, item.co_names))]
    with suppress(Exception):  # an object of the user's may answer anything with an error
        return None if (stand_in := unpack(item)) is None else [stand_in]
    return None


def _leaf(item: object, ignore: str) -> Fingerprint:
    if isinstance(item, str):
        kind, text = "text", str(item).replace(ignore, "")
    else:
        kind, text = "object", _ADDRESS.sub("", repr(item)).replace(ignore, "")
        if not isinstance(item, int | float | PurePath | None):
            with suppress(Exception):  # `repr` shows only some rows of a table
                kind = hashlib.sha256(pickle.dumps(item)).hexdigest()
    return Fingerprint(short_hash(kind, text), short_hash(kind, *sorted(_WORD.findall(text))))


def _combine(item: object, parts: list[Fingerprint]) -> Fingerprint:
    ordered, unordered = [part.ordered for part in parts], [part.unordered for part in parts]
    if isinstance(item, _Pair):
        return Fingerprint(short_hash("pair", *ordered), short_hash("pair", *unordered))
    if isinstance(item, set | frozenset):
        ordered.sort()
    return Fingerprint(short_hash("list", *ordered), short_hash("list", *sorted(unordered)))
