"""What the jobs of one `oomaware submit` have come to, so that each controller goes on from there.

A line of the file is an output that was made (for a job without any, its name), or a Setback.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..jobstep import nfs
from ..jobstep.spool import owner_only
from ..model.attempts import AttemptRecord
from .journal import JournalEntry, decode


@dataclass(frozen=True, slots=True)
class Setback:
    """An attempt that did not succeed. That of a local rule has no entry and no record."""

    keys: tuple[str, ...]  # its outputs, or its name
    attempt: int
    entry: JournalEntry | None = None
    record: AttemptRecord | None = None


_Event: Any = str | Setback


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path, self.name = path, path.parent.name
        self.made: dict[str, int] = {}  # each with its place in the order of events
        self.failures: dict[str, Setback] = {}  # the latest, unless a success has followed
        self._count = 0
        nfs.reopen(str(path.parent))
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    self._apply(decode(line, _Event))

    def succeeded(self, keys: Iterable[str]) -> None:
        self._add(list(keys))

    def failed(self, setback: Setback) -> None:
        self._add([setback])

    def _add(self, events: list[str] | list[Setback]) -> None:
        """The leading line end cuts off a line that a crash left torn."""
        lines = (json.dumps(each if isinstance(each, str) else asdict(each)) for each in events)
        with suppress(OSError), open(self._path, "a", encoding="utf-8", opener=owner_only) as file:
            file.write("".join(f"\n{line}" for line in lines))
        for event in events:
            self._apply(event)

    def _apply(self, event: str | Setback) -> None:
        self._count += 1
        if isinstance(event, str):
            self.made[event] = self._count
            self.failures.pop(event, None)
        else:
            for key in event.keys:
                self.made.pop(key, None)
                self.failures[key] = event
