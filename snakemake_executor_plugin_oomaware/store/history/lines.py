"""One record as one line of JSON, and back."""

import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from ...model.attempts import AttemptRecord, Cause, Identity

VERSION = 1
# What reading JSON of the wrong shape can raise.
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_LARGEST = 1e15  # no size or time comes near it, so a larger number is damage


def encode(record: AttemptRecord) -> bytes:
    """What precedes `run_id` is the line's head, by which start-up sorts it without parsing."""
    job = record.job
    head = {"v": VERSION, "rule": job.rule, "code": job.code, "outcome": record.outcome.value}
    which = {"run_id": record.run_id, "wildcards": dict(job.wildcards), "input_mb": job.input_mb}
    rest = {name: getattr(record, name) for name in _READERS}
    return json.dumps(head | which | rest, default=str).encode() + b"\n"


def decode(line: bytes) -> AttemptRecord | None:
    """None for a line that is damaged or of another version. Unknown fields are ignored."""
    try:
        data = json.loads(line.decode())
        return _record(data) if data["v"] == VERSION else None
    except DAMAGE:
        return None


def _record(data: dict[str, Any]) -> AttemptRecord:
    input_mb = data.get("input_mb")
    job = Identity(
        rule=_text(data["rule"]),
        wildcards={name: str(value) for name, value in data.get("wildcards", {}).items()},
        code=_text(data.get("code", "")),
        input_mb=None if input_mb is None else _number(input_mb),
    )
    rest = {
        name: read(value)
        for name, read in _READERS.items()
        if (value := data.get(name)) is not None
    }
    return AttemptRecord(
        run_id=_text(data["run_id"]), job=job, outcome=Cause(data["outcome"]), **rest
    )


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("not text")
    return value


def _number(value: float) -> float:
    if not -_LARGEST < value < _LARGEST:
        raise ValueError("out of range")
    return value


def _whole(value: float) -> int:
    return int(_number(value))


def _texts(values: list[object]) -> tuple[str, ...]:
    return tuple(map(_text, values))


def _points(values: list[list[float]]) -> tuple[tuple[float, float], ...]:
    return tuple((_number(seconds), _number(mb)) for seconds, mb in values)


_READER_OF_TYPE: dict[object, Callable[[Any], Any]] = {
    str: _text,
    int: _whole,
    int | None: _whole,
    float: _number,
    float | None: _number,
    tuple[str, ...]: _texts,
    tuple[tuple[float, float], ...]: _points,
}
_READERS = {
    field.name: _READER_OF_TYPE[field.type]
    for field in fields(AttemptRecord)
    if field.name not in ("run_id", "job", "outcome")
}
