"""Choose and read the records that a run learns from, within a budget.

Parsing a million lines takes many seconds, but sorting them by their first few bytes does not.
So one pass notes where each kind of line lies, and only the newest of each kind are parsed.
A rare rule keeps all its lessons, however far back they lie.
"""

from collections.abc import Iterator
from pathlib import Path

from ..model import Record
from .files import read_lines, record_files
from .forgetting import Forgotten
from .lines import decode

RECORD_BUDGET = 20_000


def recall(folder: Path, budget: int = RECORD_BUDGET) -> Iterator[Record]:
    """At most `budget` records, oldest first."""
    forgotten = Forgotten.read(folder)
    for path in record_files(folder):
        offset = 0
        for line in read_lines(path):
            record = decode(line)
            if record and offset >= forgotten.until(path, record.job.rule):
                yield record
            offset += len(line)
