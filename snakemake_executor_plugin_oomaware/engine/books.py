"""A run's papers: its record, journal and history, opened at its start and closed at its end."""

from collections.abc import Callable
from pathlib import Path

from ..errors import UsageError
from ..store import runs
from ..store.history import History, read_records
from ..tracking.inheritance import Inheritance


class Books:
    def __init__(self, state: Path, history_dir: Path, warn: Callable[[str], None]) -> None:
        self._history_dir, self._warn = history_dir, warn
        self.run_id = runs.new_run_id()
        self._state, self._run = self._begin(state)
        self.folder = runs.run_dir(self._state, self.run_id)
        self.journal = runs.Journal(self.folder, warn)
        self.history = History(history_dir, self.run_id, warn)
        self.inheritance = Inheritance(self._state, self.journal)

    def close(self) -> None:
        runs.end(self._state, self._run)
        self.journal.remove_if_done()
        self.inheritance.tidy()

    def write_efficiency_report(self, folder: Path, threshold: float) -> Path | None:
        from ..reporting.efficiency import write_efficiency_report

        records = list(read_records(self._history_dir, self.run_id))
        try:
            path, remarks = write_efficiency_report(records, folder, self.run_id, threshold)
        except OSError as error:
            self._warn(f"The efficiency report can't be written: {error}")
            return None
        for remark in remarks:
            self._warn(remark)
        return path

    def _begin(self, state: Path) -> tuple[Path, runs.Run]:
        """Jobs can do without history but not without a spool, so that has a second place."""
        spare = state.with_name(f"{state.name}-spare")
        try:
            return state, runs.begin(state, self.run_id, self._history_dir)
        except OSError as error:
            self._warn(f"Can't write to {state} ({error.strerror}); this run uses {spare}.")
        try:
            return spare, runs.begin(spare, self.run_id, self._history_dir)
        except OSError as error:
            raise UsageError(f"Can't write to {spare} either: {error.strerror}.") from error
