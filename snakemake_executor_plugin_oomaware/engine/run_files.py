"""A run's record, journal, history and job logs, opened at its start and closed at its end."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from socket import gethostname

from ..errors import UsageError
from ..model.blocked import Blocked
from ..settings import ExecutorSettings
from ..store import runs, starts
from ..store.history import History, read_records
from ..store.journal import Journal
from ..store.log_layout import LogLayout
from ..store.logs import Logs

_CHANGED_PROGRESS_S = 2.0  # between two writes of the progress
_UNCHANGED_PROGRESS_S = 60.0
_BLOCKED_S = 10.0  # between two walks through the DAG


class RunFiles:
    def __init__(
        self,
        run_id: str,
        workdir: Path,
        base: Path,
        settings: ExecutorSettings,
        warn: Callable[[str], None],
        cwd: str = "",
    ) -> None:
        """Record the start of a run. Relative paths in `settings` start at `base`.

        `cwd` is where the user started it.
        """
        self._state, self._base, self._settings = runs.state_dir(workdir), base, settings
        self._warn = warn
        self.history_dir = runs.history_for(settings.history_dir, base, self._state)
        self.earlier = runs.journals(self._state, warn)
        _check_owners(self.earlier)
        others = runs.runs(self._state, warn) if self.earlier else []
        self.dead = {run.run_id for run in others if runs.is_over(run)}
        self.elsewhere = {run.run_id for run in others if run.host != gethostname()} - self.dead
        self._progress = runs.Progress()
        self.blocked, self._next_blocked = Blocked(), 0.0
        try:
            self.run = runs.begin(self._state, run_id, self.history_dir, sys.argv, cwd)
        except OSError as error:
            raise UsageError(
                f"Can't write to {self._state}: {error.strerror}. Jobs get their orders and "
                "report there, so it must be a writable folder that the nodes can see."
            ) from error
        starts.leave_signpost(Path(cwd or base), starts.Start(self.run.started, run_id, workdir))
        folder = runs.run_dir(self._state, self.run.run_id)
        self.journal = Journal(folder, warn)
        self.history = History(self.history_dir, self.run.run_id, warn)
        self.logs = Logs(
            LogLayout.parse(settings.logdir, base)
            if settings.logdir
            else LogLayout(workdir / ".snakemake" / "slurm_logs"),
            folder,
            settings.keep_successful_logs,
            settings.delete_logfiles_older_than,
        )

    @property
    def is_cancelled(self) -> bool:
        """Whether `oomaware cancel` has told this run to stop."""
        return runs.is_cancelled(self._state, self.run.run_id)

    def close(self) -> None:
        """Record the end of the run, and remove finished journals and old logs."""
        runs.end(self._state, self.run)
        for journal in (self.journal, *(j for j in self.earlier if j.run_id in self.dead)):
            journal.remove_if_done()
        ours = (run for run in runs.runs(self._state) if not runs.is_copied(run, self._state))
        self.logs.delete_old(runs.run_dir(self._state, run.run_id) for run in ours)
        # SLURM fails a job whose log folder is gone, so no other run may have a job out.
        if self.logs.root.is_relative_to(self._state.parent.parent) and not runs.journals(
            self._state
        ):
            self.logs.remove_empty_folders()

    def note_progress(self, progress: runs.Progress, *, final: bool = False) -> None:
        """Write the progress, if it is due. `oomaware status` also takes it as a sign of life."""
        waited_s = progress.written - self._progress.written
        changed = replace(progress, written=self._progress.written) != self._progress
        if final or waited_s >= (_CHANGED_PROGRESS_S if changed else _UNCHANGED_PROGRESS_S):
            self._progress = progress
            runs.write_progress(self._state, self.run.run_id, progress)

    def note_blocked(self, failed: int, find: Callable[[], Blocked], *, final: bool) -> None:
        """Write what this many failed jobs keep from running, if it is due."""
        news = failed != len(self.blocked.failed) and time.monotonic() >= self._next_blocked
        if failed and (final or news):
            self.blocked, self._next_blocked = find(), time.monotonic() + _BLOCKED_S
            runs.write_blocked(self._state, self.run.run_id, self.blocked)

    def write_efficiency_report(self) -> Path | None:
        from ..reports.export import write_efficiency_report

        run_id, threshold = self.run.run_id, self._settings.efficiency_threshold
        folder = self._base / (self._settings.efficiency_report_path or "")
        records = list(read_records(self.history_dir, run_id))
        try:
            path, remarks = write_efficiency_report(records, folder, run_id, threshold)
        except OSError as error:
            self._warn(f"The efficiency report can't be written: {error}")
            return None
        for remark in remarks:
            self._warn(remark)
        return path


def _check_owners(journals: list[Journal]) -> None:
    """Refuse to run while another user's run, whose journal we can't read, may have jobs out."""
    for journal in journals:
        foreign = journal.path.exists() and journal.path.stat().st_uid != os.getuid()
        if foreign and not os.access(journal.path, os.R_OK) and journal.open_entries():
            raise UsageError(
                f"Run {journal.run_id} of another user may still have jobs in this folder, and we "
                "can't tell what they make. Wait for its end, or have that user run `oomaware "
                f"cancel`. If its jobs are gone, delete {journal.path.parent}."
            )
