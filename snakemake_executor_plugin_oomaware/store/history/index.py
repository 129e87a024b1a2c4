"""Where each kind of line lies, found without parsing the lines.

Parsing a million lines takes many seconds. Sorting them by their head, the few bytes that give
version, rule, code and outcome, takes a fraction of one.
"""

import json
from array import array
from collections import defaultdict
from collections.abc import MutableSequence, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .files import read_lines
from .lines import DAMAGE, VERSION, decode

# A place is one integer, so that a million take 8 MB: file number x FILE_SPAN + offset.
FILE_SPAN = 1 << 40

Places = MutableSequence[int]


class Kind(NamedTuple):
    rule: str
    code: str
    outcome: str


def index(paths: Sequence[Path]) -> dict[Kind, Places]:
    """The file and offset of every line, by rule, code and outcome, oldest first."""
    by_kind: defaultdict[Kind, Places] = defaultdict(partial(array, "Q"))
    by_head: dict[bytes, Places] = {}
    for number, path in enumerate(paths):
        place = number * FILE_SPAN
        for line in read_lines(path):
            head = line.partition(b'"run_id"')[0]  # three times as fast as find and a slice
            if (places := by_head.get(head)) is not None:
                places.append(place)
            elif kind := _kind_in_head(head):
                by_head[head] = by_kind[kind]
                by_kind[kind].append(place)
            elif record := decode(line):  # another tool has put the fields in another order
                by_kind[Kind(record.job.rule, record.job.code, record.outcome)].append(place)
            place += len(line)
    return by_kind


def _kind_in_head(head: bytes) -> Kind | None:
    try:
        data = json.loads(head.rstrip(b", ") + b"}")
    except DAMAGE:
        return None
    match data:
        case {"rule": str(rule), "code": str(code), "outcome": str(outcome), **rest}:
            return Kind(rule, code, outcome) if rest == {"v": VERSION} else None
    return None
