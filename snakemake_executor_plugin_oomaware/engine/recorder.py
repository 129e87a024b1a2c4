"""What the run does with each end besides acting on it: judge it, learn from it, and store it."""

from collections.abc import Callable
from dataclasses import replace

from ..config.options import Config
from ..model.attempts import AttemptRecord, Cause, Diagnosis
from ..model.job import OomMatchers
from ..policy.sizing.planner import Planner
from ..store.journal import JournalEntry
from ..tracking import evidence
from ..tracking.events import EndEvent
from .clusters import ClusterCache
from .job import ActiveJob
from .messages import Messages
from .run_files import RunFiles


class Recorder:
    def __init__(
        self,
        config: Config,
        files: RunFiles,
        clusters: ClusterCache,
        planner: Planner,
        messages: Messages,
        clock: Callable[[], float],
    ) -> None:
        self._config, self._files, self._clusters = config, files, clusters
        self._planner, self._messages, self._clock = planner, messages, clock

    def diagnose(self, end: EndEvent, job: ActiveJob | None) -> Diagnosis:
        own = job.plan.declared.oom.matchers if job and job.plan else OomMatchers()
        matchers = replace(own, patterns=own.patterns or self._config.oom_patterns)
        return evidence.diagnosis_of(end, job.spec if job else None, matchers)

    def learn(self, end: EndEvent, entry: JournalEntry, diagnosis: Diagnosis) -> AttemptRecord:
        """Make an ended attempt's record and show it to sizing. The caller then stores it."""
        run_id = end.attempt.allocation.journal.run_id
        record = evidence.with_measurements(self._record(run_id, entry, diagnosis), end)
        self._planner.observe(record)
        if end.pulse:
            self._clusters.accepted(entry.request)
        if record.outcome == Cause.NODE_FAIL:
            self._clusters.avoid((end.status and end.status.nodes) or record.node)
        return record

    def store(self, record: AttemptRecord, *, keep_log: bool = True) -> None:
        """Add the record to history. With `keep_log`, its SLURM log stays until it is old."""
        if record.log_tail:
            path = self._files.logs.save_tail(record.log_tail)
            record = replace(record, log_tail="", log_tail_file=path)
        self._files.history.append(record)
        if keep_log:
            self._files.logs.keep(record.log)
        self._messages.ended(record)

    def gave_up(self, entry: JournalEntry, why: str, next_step: str = "") -> None:
        """Record that a job failed for good, for a reason other than how an attempt ended."""
        record = self._record(self._files.run.run_id, entry, Diagnosis(Cause.FAILED, why))
        self.store(replace(record, next_step=next_step, gave_up=True))

    def _record(self, run_id: str, entry: JournalEntry, diagnosis: Diagnosis) -> AttemptRecord:
        record = evidence.record_of(run_id, entry, diagnosis, self._clock())
        return replace(record, project=self._files.run.folder)
