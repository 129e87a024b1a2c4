"""One record as one line of JSON, and back."""

import json
from dataclasses import asdict

import msgspec

from ...model.attempts import AttemptRecord

VERSION = 1
# What reading JSON of the wrong shape can raise.
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_NUMBERS = (int, float)
_LARGEST = 1e15  # no size or time comes near it, so a larger number is damage


def encode(record: AttemptRecord) -> bytes:
    """One line. The fields before `run_id` come first so that it can be indexed without parsing."""
    fields = asdict(record)
    job = fields.pop("job")
    fields["log_tail"] = ""  # more people may read the history than the rule's log
    head = {"v": VERSION, "rule": job["rule"], "code": job["code"], "outcome": record.outcome}
    return json.dumps(head | {"run_id": record.run_id} | job | fields).encode() + b"\n"


def decode(line: bytes) -> AttemptRecord | None:
    """Parse a line; None if it is damaged or of another version. Unknown fields are ignored."""
    try:
        fields = {name: value for name, value in json.loads(line).items() if value is not None}
        sane = [abs(value) < _LARGEST for value in fields.values() if type(value) in _NUMBERS]
        if fields["v"] != VERSION or not all(sane):
            return None
        return msgspec.convert(fields | {"job": fields}, AttemptRecord, strict=False)
    except (*DAMAGE, msgspec.ValidationError):
        return None
