"""Choose and read the records that a run learns from, within a budget.

Each rule's successes, kills, timeouts and failures get an equal share, newest first. A busy rule
crowds out neither a rare rule nor its own rare kills, however far back they lie.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path

from ...model.attempts import AttemptRecord, Cause
from .files import read_lines_at, record_files
from .forgetting import remembered
from .index import FILE_SPAN, Kind, Places
from .lines import decode

RECORD_BUDGET = 20_000
VERSIONS_PER_RULE = 10  # of its code; projects that share a folder may share a rule's name

_USED_FOR_SIZING = (Cause.SUCCESS, Cause.OOM, Cause.TIMEOUT, Cause.FAILED)


def recall(folder: Path, budget: int = RECORD_BUDGET) -> Iterator[tuple[AttemptRecord, bool]]:
    """At most `budget` records, oldest first, each with whether it is typical of its rule.

    A record is typical if all of its rule's successes, kills and timeouts from then on were read
    too. Older ones would skew the share of kills.
    """
    paths = record_files(folder)
    kinds = _worth_reading(remembered(folder, paths))
    chosen: list[int] = []
    whole_since: defaultdict[tuple[str, str], int] = defaultdict(int)
    for kind, share in _shares(kinds, budget):
        places = kinds[kind]
        chosen += places[-share:]
        if share < len(places) and kind.outcome != Cause.FAILED:
            version = kind.rule, kind.code
            whole_since[version] = max(whole_since[version], places[-share])
    for place, record in _read(paths, sorted(chosen)):
        yield record, place >= whole_since[record.job.rule, record.job.code]


def read_remembered(folder: Path, run_ids: Iterable[str]) -> Iterator[AttemptRecord]:
    """All records of these runs that are not forgotten, oldest first."""
    paths, wanted = record_files(folder), set(run_ids)
    places = sorted(chain.from_iterable(remembered(folder, paths).values()))
    return (record for _, record in _read(paths, places) if record.run_id in wanted)


def _worth_reading(kinds: Mapping[Kind, Places]) -> dict[Kind, Places]:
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


def _shares(kinds: Mapping[Kind, Places], budget: int) -> Iterator[tuple[Kind, int]]:
    """Split the budget evenly; what a small kind leaves over goes to the larger ones."""
    smallest_first = sorted(list(kinds)[:budget], key=lambda kind: len(kinds[kind]))
    for done, kind in enumerate(smallest_first):
        share = min(len(kinds[kind]), budget // (len(smallest_first) - done))
        budget -= share
        yield kind, share


def _read(paths: Sequence[Path], ascending: Iterable[int]) -> Iterator[tuple[int, AttemptRecord]]:
    for number, group in groupby(ascending, key=lambda place: place // FILE_SPAN):
        places = list(group)
        lines = read_lines_at(paths[number], (place % FILE_SPAN for place in places))
        for place, line in zip(places, lines, strict=False):
            if record := decode(line):
                yield place, record
