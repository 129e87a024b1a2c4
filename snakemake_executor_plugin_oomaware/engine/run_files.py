"""A run's record, journal, history and job logs, opened at its start and closed at its end."""

from collections.abc import Callable
from pathlib import Path

from ..errors import UsageError
from ..settings import ExecutorSettings
from ..store import runs
from ..store.history import History, read_records
from ..store.logs import Logs


class RunFiles:
    def __init__(
        self,
        run_id: str,
        workdir: Path,
        base: Path,
        settings: ExecutorSettings,
        warn: Callable[[str], None],
    ) -> None:
        """Relative paths in `settings` start at `base`."""
        self._state, self._base, self._settings = runs.state_dir(workdir), base, settings
        self._warn = warn
        self._history_dir = base / (settings.history_dir or self._state / "history")
        self.earlier = runs.journals(self._state)
        over = filter(runs.is_over, runs.runs(self._state) if self.earlier else ())
        self.dead = {run.run_id for run in over}
        try:
            self.run = runs.begin(self._state, run_id, self._history_dir)
        except OSError as error:
            raise UsageError(
                f"Can't write to {self._state}: {error.strerror}. Jobs get their orders and "
                "report there, so it must be a writable folder that the nodes can see."
            ) from error
        folder = runs.run_dir(self._state, self.run.run_id)
        self.journal = runs.Journal(folder, warn)
        self.history = History(self._history_dir, self.run.run_id, warn)
        self.logs = Logs(
            base / (settings.logdir or workdir / ".snakemake" / "slurm_logs"),
            folder,
            settings.keep_successful_logs,
            settings.delete_logfiles_older_than,
        )

    def close(self) -> None:
        runs.end(self._state, self.run)
        for journal in (self.journal, *(j for j in self.earlier if j.run_id in self.dead)):
            journal.remove_if_done()
        self.logs.sweep()

    def write_efficiency_report(self) -> Path | None:
        from ..reporting.efficiency import write_efficiency_report

        run_id, threshold = self.run.run_id, self._settings.efficiency_threshold
        folder = self._base / (self._settings.efficiency_report_path or "")
        records = list(read_records(self._history_dir, run_id))
        try:
            path, remarks = write_efficiency_report(records, folder, run_id, threshold)
        except OSError as error:
            self._warn(f"The efficiency report can't be written: {error}")
            return None
        for remark in remarks:
            self._warn(remark)
        return path
