"""Forgetting: a mark says how much of each file no longer counts for a rule.

No record file is rewritten, so a running writer loses nothing and reports keep their data. A mark
holds offsets, not a time, so the clocks of different hosts need not agree.
"""

import json
import secrets
import time
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from .files import files_in, record_files
from .index import FILE_SPAN, Kind, Places, index
from .lines import DAMAGE, VERSION

_SUFFIX = ".forget"

_Offsets = dict[int, int]  # by file number: the lines that start below this are forgotten


def forget(folder: Path, rule: str | None) -> int:
    """Keep what is recorded so far about a rule, or about all, out of sizing.

    Returns the number of attempts newly forgotten. Raises OSError if the folder is read-only.
    """
    paths = record_files(folder)
    count = 0
    offsets: _Offsets = defaultdict(int)
    for kind, places in remembered(folder, paths).items():
        if rule in _names_for(kind.rule):
            count += len(places)
            for place in places:
                number, offset = divmod(place, FILE_SPAN)
                offsets[number] = max(offset + 1, offsets[number])
    if count:
        _write_mark(folder, rule, {paths[number].name: at for number, at in offsets.items()})
    return count


def remembered(folder: Path, paths: Sequence[Path]) -> dict[Kind, Places]:
    """The index of these files, without the records that `forget` has hidden."""
    marks = _read_marks(folder, paths)
    kinds = {}
    for kind, places in index(paths).items():
        for name in marks.keys() & _names_for(kind.rule):
            places = _without(places, marks[name])
        if places:
            kinds[kind] = places
    return kinds


def _names_for(rule: str) -> set[str | None]:
    """The arguments of `forget` that cover this rule or group."""
    return {None, rule, *rule.split("+")}


def _without(places: Places, forgotten: _Offsets) -> Places:
    kept, start = array("Q"), 0
    while start < len(places):
        number = places[start] // FILE_SPAN
        end = bisect_left(places, (number + 1) * FILE_SPAN, start)
        cut = number * FILE_SPAN + forgotten.get(number, 0)
        if places[end - 1] >= cut:
            kept.extend(places[bisect_left(places, cut, start, end) : end])
        start = end
    return kept


def _read_marks(folder: Path, paths: Sequence[Path]) -> dict[str | None, _Offsets]:
    numbers = {path.name: number for number, path in enumerate(paths)}
    marks: dict[str | None, _Offsets] = {}
    for path in files_in(folder, _SUFFIX):
        with suppress(OSError, *DAMAGE):
            mark = json.loads(path.read_bytes())
            offsets = marks.setdefault(mark["rule"], defaultdict(int))
            for name in numbers.keys() & mark["below"].keys():
                offsets[numbers[name]] = max(int(mark["below"][name]), offsets[numbers[name]])
    return marks


def _write_mark(folder: Path, rule: str | None, below: Mapping[str, int]) -> None:
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    draft = folder / f"{stamp}-{secrets.token_hex(3)}.tmp"
    draft.write_text(json.dumps({"v": VERSION, "rule": rule, "below": below}) + "\n")
    draft.replace(draft.with_suffix(_SUFFIX))
