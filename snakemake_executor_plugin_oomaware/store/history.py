"""Every ended attempt, kept as JSON Lines. docs/formats.md describes the format.

`RUN.jsonl` is written by the run RUN. What a later run records on RUN's behalf goes to
`RUN.LATER.jsonl`. So each file has one writer, and no file is ever rewritten. `forget` writes a
mark, which says up to which offset each file is forgotten. So hosts' clocks need not agree.

Parsing a million lines takes many seconds. So a run first sorts them by their head, the few bytes
that give version, rule, code and outcome, and then parses an equal share of each kind.
"""

import json
import os
import secrets
import time
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..model.attempts import AttemptRecord, Cause

_LINE_VERSION = 1
_RECORDS_SUFFIX = ".jsonl"
_MARK_SUFFIX = ".forget"

_RECORD_BUDGET = 20_000  # the most records that a run parses
VERSIONS_PER_RULE = 10  # of its code; projects that share a folder may share a rule's name
_USED_FOR_SIZING = (Cause.SUCCESS, Cause.OOM, Cause.TIMEOUT, Cause.FAILED)

# What reading JSON of the wrong shape can raise.
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_NUMBER_TYPES = (int, float)
_LARGEST_VALUE = 1e15  # no size or time comes near it, so a larger number is damage
_LONGEST_RECORD = 1 << 22  # a damaged file may hold gigabytes without a line break

# A line's place is file number x _FILE_SPAN + offset: one integer, so a million take 8 MB.
_FILE_SPAN = 1 << 40
_Places = MutableSequence[int]
_Offsets = dict[int, int]  # by file number: the lines that start below this are forgotten


class _RecordKind(NamedTuple):
    """What the head of a line says, by which lines are sorted without parsing them."""

    rule: str
    code: str
    outcome: str


class History:
    """Appends this run's records, and reads what other runs taught."""

    def __init__(self, folder: Path, run_id: str, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._run_id = run_id
        self._warn = warn
        self._warned = False

    def append(self, record: AttemptRecord) -> None:
        """Write one line. The file is closed each time, which shows it to other NFS clients."""
        path = self._folder / _file_name(record.run_id, self._run_id)
        try:
            self._write(path, encode_record(record))
        except (OSError, ValueError, TypeError) as error:
            self._warn_once(error)

    def recall(self) -> Iterator[tuple[AttemptRecord, bool]]:
        """The records to learn from, oldest first, each with whether it is typical of its rule."""
        return recall(self._folder)

    def _write(self, path: Path, line: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with path.open("ab+") as file:
            size = file.tell()
            torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if torn else line)

    def _warn_once(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            self._warn(
                f"Can't write history to {self._folder}: {error}. The workflow goes on, but later "
                "runs won't learn from it. Choose another folder with --oomaware-history-dir."
            )


def encode_record(record: AttemptRecord) -> bytes:
    """A record as one line. It starts with its head, which is all that comes before `run_id`."""
    fields = asdict(record)
    job = fields.pop("job")
    fields["log_tail"] = ""  # more people may read the history than the rule's log
    head = {"v": _LINE_VERSION, "rule": job["rule"], "code": job["code"], "outcome": record.outcome}
    return json.dumps(head | {"run_id": record.run_id} | job | fields).encode() + b"\n"


def decode_record(line: bytes) -> AttemptRecord | None:
    """Parse a line; None if it is damaged or of another version. Unknown fields are ignored."""
    try:
        fields = {name: value for name, value in json.loads(line).items() if value is not None}
        sane = [
            abs(value) < _LARGEST_VALUE for value in fields.values() if type(value) in _NUMBER_TYPES
        ]
        if fields["v"] != _LINE_VERSION or not all(sane):
            return None
        return msgspec.convert(fields | {"job": fields}, AttemptRecord, strict=False)
    except (*_DAMAGE, msgspec.ValidationError):
        return None


# Reading whole runs, for reports.


def files_by_run(folder: Path) -> dict[str, list[Path]]:
    """The files of each run that has records, oldest run first."""
    runs: dict[str, list[Path]] = {}
    for path in _record_files(folder):
        runs.setdefault(path.name.partition(".")[0], []).append(path)
    return runs


def run_ids(folder: Path) -> list[str]:
    return list(files_by_run(folder))


def read_records(folder: Path, run_id: str | None = None) -> Iterator[AttemptRecord]:
    """The records of one run or of all."""
    return read_files(files_by_run(folder).get(run_id, []) if run_id else _record_files(folder))


def read_files(paths: Iterable[Path]) -> Iterator[AttemptRecord]:
    """The records in these files, in order, without the damaged ones."""
    for path in paths:
        yield from filter(None, map(decode_record, _read_lines(path)))


def read_remembered(folder: Path, run_ids: Iterable[str]) -> Iterator[AttemptRecord]:
    """All records of these runs that are not forgotten, oldest first."""
    paths, wanted = _record_files(folder), set(run_ids)
    places = sorted(chain.from_iterable(_remembered(folder, paths).values()))
    return (record for _, record in _records_at(paths, places) if record.run_id in wanted)


# Reading a sample, for sizing.


def recall(folder: Path, budget: int = _RECORD_BUDGET) -> Iterator[tuple[AttemptRecord, bool]]:
    """At most `budget` records, oldest first, each with whether it is typical of its rule.

    A record is typical if all of its rule's successes, kills and timeouts from then on were read
    too. Older ones would skew the share of kills.
    """
    paths = _record_files(folder)
    kinds = _worth_reading(_remembered(folder, paths))
    chosen: list[int] = []
    complete_since: defaultdict[tuple[str, str], int] = defaultdict(int)
    for kind, share in _shares(kinds, budget):
        places = kinds[kind]
        chosen += places[-share:]
        if share < len(places) and kind.outcome != Cause.FAILED:
            version = kind.rule, kind.code
            complete_since[version] = max(complete_since[version], places[-share])
    for place, record in _records_at(paths, sorted(chosen)):
        yield record, place >= complete_since[record.job.rule, record.job.code]


def _worth_reading(kinds: Mapping[_RecordKind, _Places]) -> dict[_RecordKind, _Places]:
    """The kinds of record that can size jobs, for each rule's latest versions, newest first."""
    codes: defaultdict[str, set[str]] = defaultdict(set)
    worth = {}
    for kind in sorted(kinds, key=lambda kind: kinds[kind][-1], reverse=True):
        seen = codes[kind.rule]
        if kind.outcome in _USED_FOR_SIZING and (
            kind.code in seen or len(seen) < VERSIONS_PER_RULE
        ):
            seen.add(kind.code)
            worth[kind] = kinds[kind]
    return worth


def _shares(kinds: Mapping[_RecordKind, _Places], budget: int) -> Iterator[tuple[_RecordKind, int]]:
    """How many records to read of each kind: equal shares, and larger ones where some are left."""
    smallest_first = sorted(list(kinds)[:budget], key=lambda kind: len(kinds[kind]))
    for done, kind in enumerate(smallest_first):
        share = min(len(kinds[kind]), budget // (len(smallest_first) - done))
        budget -= share
        yield kind, share


# Forgetting.


def forget(folder: Path, rule: str | None) -> int:
    """Keep what is recorded so far about a rule, or about all, out of sizing.

    Returns the number of attempts newly forgotten. Raises OSError if the folder is read-only.
    """
    paths = _record_files(folder)
    count = 0
    offsets: _Offsets = defaultdict(int)
    for kind, places in _remembered(folder, paths).items():
        if rule in _names_for(kind.rule):
            count += len(places)
            for place in places:
                number, offset = divmod(place, _FILE_SPAN)
                offsets[number] = max(offset + 1, offsets[number])
    if count:
        _write_mark(folder, rule, {paths[number].name: at for number, at in offsets.items()})
    return count


def _remembered(folder: Path, paths: Sequence[Path]) -> dict[_RecordKind, _Places]:
    """The index of these files, without the records that `forget` has hidden."""
    marks = _read_marks(folder, paths)
    kinds = {}
    for kind, places in _index(paths).items():
        for name in marks.keys() & _names_for(kind.rule):
            places = _without_forgotten(places, marks[name])
        if places:
            kinds[kind] = places
    return kinds


def _names_for(rule: str) -> set[str | None]:
    """The arguments of `forget` that cover this rule or group."""
    return {None, rule, *rule.split("+")}


def _without_forgotten(places: _Places, forgotten: _Offsets) -> _Places:
    kept, start = array("Q"), 0
    while start < len(places):
        number = places[start] // _FILE_SPAN
        end = bisect_left(places, (number + 1) * _FILE_SPAN, start)
        cut = number * _FILE_SPAN + forgotten.get(number, 0)
        if places[end - 1] >= cut:
            kept.extend(places[bisect_left(places, cut, start, end) : end])
        start = end
    return kept


def _read_marks(folder: Path, paths: Sequence[Path]) -> dict[str | None, _Offsets]:
    """How far each file is forgotten, by rule. None stands for all rules."""
    numbers = {path.name: number for number, path in enumerate(paths)}
    marks: dict[str | None, _Offsets] = {}
    for path in _files_in(folder, _MARK_SUFFIX):
        with suppress(OSError, *_DAMAGE):
            mark = json.loads(path.read_bytes())
            offsets = marks.setdefault(mark["rule"], defaultdict(int))
            for name in numbers.keys() & mark["below"].keys():
                offsets[numbers[name]] = max(int(mark["below"][name]), offsets[numbers[name]])
    return marks


def _write_mark(folder: Path, rule: str | None, below: Mapping[str, int]) -> None:
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    draft = folder / f"{stamp}-{secrets.token_hex(3)}.tmp"
    draft.write_text(json.dumps({"v": _LINE_VERSION, "rule": rule, "below": below}) + "\n")
    draft.replace(draft.with_suffix(_MARK_SUFFIX))


# Files and their lines.


def _index(paths: Sequence[Path]) -> dict[_RecordKind, _Places]:
    """The place of every line, by rule, code and outcome, oldest first."""
    by_kind: defaultdict[_RecordKind, _Places] = defaultdict(partial(array, "Q"))
    by_head: dict[bytes, _Places] = {}
    for number, path in enumerate(paths):
        place = number * _FILE_SPAN
        for line in _read_lines(path):
            head = line.partition(b'"run_id"')[0]  # three times as fast as find and a slice
            if (places := by_head.get(head)) is not None:
                places.append(place)
            elif kind := _kind_in_head(head):
                by_head[head] = by_kind[kind]
                by_kind[kind].append(place)
            elif record := decode_record(line):  # another tool has put the fields in another order
                by_kind[_RecordKind(record.job.rule, record.job.code, record.outcome)].append(place)
            place += len(line)
    return by_kind


def _kind_in_head(head: bytes) -> _RecordKind | None:
    try:
        data = json.loads(head.rstrip(b", ") + b"}")
    except _DAMAGE:
        return None
    match data:
        case {"rule": str(rule), "code": str(code), "outcome": str(outcome), **rest}:
            return _RecordKind(rule, code, outcome) if rest == {"v": _LINE_VERSION} else None
    return None


def _records_at(
    paths: Sequence[Path], ascending: Iterable[int]
) -> Iterator[tuple[int, AttemptRecord]]:
    for number, group in groupby(ascending, key=lambda place: place // _FILE_SPAN):
        places = list(group)
        lines = _read_lines_at(paths[number], (place % _FILE_SPAN for place in places))
        for place, line in zip(places, lines, strict=False):
            if record := decode_record(line):
                yield place, record


def _file_name(run_id: str, writer: str) -> str:
    """The file in which the run `writer` records attempts of the run `run_id`."""
    return (
        f"{run_id}{_RECORDS_SUFFIX}" if run_id == writer else f"{run_id}.{writer}{_RECORDS_SUFFIX}"
    )


def _record_files(folder: Path) -> list[Path]:
    """The folder's files of records, oldest first."""
    return sorted(_files_in(folder, _RECORDS_SUFFIX), key=lambda path: path.name.split(".")[:-1])


def _files_in(folder: Path, suffix: str) -> list[Path]:
    """The plain, visible files with this suffix; none if the folder can't be listed."""
    try:
        with os.scandir(folder) as entries:
            names = [e.name for e in entries if e.name.endswith(suffix) and e.is_file()]
    except OSError:
        return []
    return [folder / name for name in names if not name.startswith(".")]


def _read_lines(path: Path) -> Iterator[bytes]:
    """The lines of a file, as far as it can be read."""
    with suppress(OSError), path.open("rb", buffering=1 << 16) as file:
        yield from iter(partial(file.readline, _LONGEST_RECORD), b"")


def _read_lines_at(path: Path, offsets: Iterable[int]) -> Iterator[bytes]:
    """The lines that start at these offsets, as far as the file can be read."""
    with suppress(OSError), path.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            yield file.readline(_LONGEST_RECORD)
