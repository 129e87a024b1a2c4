"""Jobs that an earlier run in this folder left behind, because it was killed.

Snakemake's locks keep two live runs from wanting the same output. So an open attempt that makes
an output we want is an orphan, wherever its run was and whether or not that run could say so.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

from ..store import runs
from ..store.runs import Journal, JournalEntry
from .attempt import Attempt


class Inheritance:
    def __init__(self, state: Path, own: Journal) -> None:
        self._journals = [each for each in runs.journals(state) if each.run_id != own.run_id]
        self._over = (
            {run.run_id for run in runs.runs(state) if runs.is_over(run)}
            if self._journals
            else set()
        )
        self._untaken = [
            Attempt(entry, journal)
            for journal in self._journals
            for entry in journal.open_entries()
        ]
        self._by_output: dict[str, list[Attempt]] = {}
        for attempt in self._untaken:
            for output in attempt.entry.definitions:
                # No lock covers a job without output, so its run may be alive.
                if output in attempt.entry.outputs or attempt.journal.run_id in self._over:
                    self._by_output.setdefault(output, []).append(attempt)

    def __bool__(self) -> bool:
        return bool(self._by_output)

    def of_dead_runs(self) -> list[Attempt]:
        return [attempt for attempt in self._untaken if attempt.journal.run_id in self._over]

    def making(self, outputs: Collection[str]) -> list[Attempt]:
        found = (attempt for output in outputs for attempt in self._by_output.get(output, ()))
        return list(dict.fromkeys(found))

    def tidy(self) -> None:
        for journal in self._journals:
            if journal.run_id in self._over:
                journal.remove_if_done()


def does_the_same(
    entry: JournalEntry, definitions: Mapping[str, str], inputs: Mapping[str, float]
) -> bool:
    """Whether the old attempt does all that the new job would. It may be a group that does more."""
    outside = (mtime for path, mtime in inputs.items() if path not in entry.definitions)
    return (
        not entry.cancelled
        and definitions.items() <= entry.definitions.items()
        and max(outside, default=0.0) <= entry.newest_input
    )
