"""An attempt's end: reading its files, storing its record, and waiting until its outputs show."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ..jobstep import nfs
from ..model.advice import NO_LOG
from ..model.attempts import AttemptRecord, Cause, Diagnosis, SlurmStatus
from ..model.job import JobSpec, OomMatchers
from ..site.oom_patterns import refine
from ..sizing.planner import Planner
from ..slurm.answers import State, parse_messages, split_id
from ..store import logs
from ..store.journal import JournalEntry
from ..store.packs import PackRecord, write_pack
from .causes import Evidence, diagnose
from .config import ClusterCache, Config
from .messages import Messages
from .run_files import RunFiles
from .states import ActiveJob, Allocation, Attempt, AttemptState, EndEvent

_MOST_FILES = 20  # of a job's logs and outputs
_LOG_TAIL_KEPT = 4000  # characters
_NFS_CACHE_S = 65.0  # how long this host may see a stale size or absence

_Sizes = dict[str, int | None]  # by path; None where the job has told no size


class Recorder:
    """Turns an attempt's end into a record, for sizing and for history."""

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
        return diagnosis_of(end, job.spec if job else None, matchers)

    def learn(self, end: EndEvent, entry: JournalEntry, diagnosis: Diagnosis) -> AttemptRecord:
        """Make an ended attempt's record and show it to sizing. The caller then stores it."""
        run_id = end.attempt.allocation.journal.run_id
        record = with_measurements(self._record(run_id, entry, diagnosis), end)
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

    def stopped(self, attempt: Attempt) -> None:
        self.store(replace(stopped_record(attempt, self._clock()), project=self._files.run.folder))

    def gave_up(self, entry: JournalEntry, why: str, next_step: str = "") -> None:
        """Record that a job failed for good, for a reason other than how an attempt ended."""
        record = self._record(self._files.run.run_id, entry, Diagnosis(Cause.FAILED, why))
        self.store(replace(record, next_step=next_step, gave_up=True))

    def vacated(self, allocation: Allocation) -> None:
        """Deal with an ended allocation's own log, and record how long a pack was idle."""
        files, verdict = self._files, allocation.final_verdict
        (files.logs.succeeded if verdict and verdict.clean else files.logs.keep)(allocation.log)
        if verdict and verdict.idle_s is not None:
            pulse = verdict.pulse
            record = PackRecord(
                *(allocation.journal.run_id, pulse.slurm_id, pulse.mem_mb, pulse.cpus),
                held_s=pulse.heard - pulse.started,
                idle_s=verdict.idle_s,
                ended=pulse.heard,
            )
            write_pack(files.history_dir, files.run.run_id, record)

    def _record(self, run_id: str, entry: JournalEntry, diagnosis: Diagnosis) -> AttemptRecord:
        record = record_of(run_id, entry, diagnosis, self._clock())
        return replace(record, project=self._files.run.folder)


def is_requeued_in_vain(allocation: Allocation, status: SlurmStatus) -> bool:
    """Whether SLURM has requeued a job whose work had ended and given up its Ticket."""
    if not status.restarts or any(
        attempt.entry.cancelled or attempt.state is AttemptState.CANCELLING
        for attempt in allocation.attempts
    ):
        return False
    pulse = allocation.final_verdict.pulse if allocation.final_verdict else allocation.last_pulse()
    if (pulse.restart if pulse else allocation.job.restart) >= status.restarts:
        return False
    return not (allocation.spool.ticket(allocation.token) or allocation.claimant())


def stood_aside(status: SlurmStatus | None) -> bool:
    """Whether an unstarted task did nothing on purpose, since it had got its whole array's id."""
    if status is None or status.state != State.COMPLETED:
        return False
    array, task = split_id(status.slurm_id)
    return bool(task) and status.raw_id == array


def requeued_run(attempt: Attempt) -> EndEvent:
    """Gather what is known of the run that SLURM has just requeued."""
    spool, restart = attempt.allocation.spool, attempt.allocation.job.restart
    verdict = spool.verdict(attempt.entry.token, restart)
    pulse = verdict.pulse if verdict else spool.pulse(attempt.entry.token)
    return EndEvent(
        attempt, verdict, pulse if pulse and pulse.restart == restart else None, requeued=True
    )


def last_run(attempt: Attempt) -> EndEvent:
    """Gather what is known of an attempt whose allocation has ended. Withdraw it if unstarted."""
    allocation, token = attempt.allocation, attempt.entry.token
    spool, restart = allocation.spool, allocation.job.restart
    status = allocation.status
    if spool.withdraw(token):
        # A user's scancel means the waiting jobs too. After any other end, they go on elsewhere.
        cancelled = status and status.state == State.CANCELLED and not allocation.cancelled
        return EndEvent(attempt, status=status, unstarted=True, void=not cancelled)
    verdict = attempt.verdict()
    bystander = allocation.cancelled and attempt.state is AttemptState.SUBMITTED
    if bystander and not (verdict and verdict.conclusive):
        return EndEvent(attempt, void=True)  # we cancelled its allocation for the sake of another
    pulse = verdict.pulse if verdict else spool.pulse(token)
    if pulse and pulse.restart < restart:
        # A job that SLURM requeued when its work had already ended reruns as a no-op.
        earlier = spool.verdict(token, pulse.restart)
        if earlier and not earlier.terminated:
            return EndEvent(attempt, earlier, earlier.pulse)
        pulse = None
    return EndEvent(attempt, verdict, pulse, status)


def lacks_a_verdict(allocation: Allocation) -> bool:
    """Whether an attempt that the allocation has started has yet to report its end."""
    return not all(attempt.verdict() for attempt in allocation.occupants())


def diagnosis_of(end: EndEvent, job: JobSpec | None, matchers: OomMatchers) -> Diagnosis:
    """Name the cause of an attempt's end. `job` is None for one that this run has not adopted."""
    if end.refusal:
        return Diagnosis(Cause.FAILED, end.refusal)
    attempt, verdict, status = end.attempt, end.verdict, end.status
    if attempt.cancelled_for:
        if verdict and verdict.oom:  # the companion was ending it too, and knows more than SLURM
            return diagnose(Evidence(verdict._replace(terminated=False), status))
        return attempt.cancelled_for
    entry = attempt.entry
    text = "\n".join(logs.latest_run(logs.tail(path)) for path in _logs_to_search(end))
    raw_id = (end.pulse and end.pulse.raw_id) or (status and status.raw_id) or ""
    evidence = Evidence(
        verdict=verdict,
        status=status,
        messages=parse_messages(text, {entry.slurm_id, raw_id}),
        requeued=end.requeued,
        reported=end.pulse is not None,
        ignore_oom=entry.ignore_oom,
        unstarted=end.unstarted,
        packed=bool(entry.pack),
    )
    diagnosis = diagnose(evidence)
    if diagnosis.cause != Cause.FAILED:
        return diagnosis
    log, staged = attempt.allocation.log, attempt.allocation.staged_log
    if end.unstarted and status and status.state == "FAILED" and log and not nfs.exists(log):
        return Diagnosis(Cause.FAILED, f"{NO_LOG} in {os.path.dirname(staged or log)}")
    rule_logs = job.logs[:_MOST_FILES] if job and end.pulse else ()
    text = "\n".join([text, verdict.log_tail if verdict else "", *map(logs.tail, rule_logs)])
    exit_codes = verdict.rule_exit_codes if verdict else ()
    return refine(diagnosis, matchers, exit_codes, text, job.commands if job else ())


def _logs_to_search(end: EndEvent) -> list[str]:
    entry, verdict = end.attempt.entry, end.verdict
    if end.pulse is None and end.attempt.allocation.job.restart > end.requeued:
        return []  # it was requeued and did not start again, so they are about an earlier run
    if not (verdict and verdict.conclusive):
        return list(dict.fromkeys([entry.log, end.attempt.allocation.log]))
    # The allocation's log may tell of a later job by now. With a cgroup, SLURM has nothing to add.
    return [] if verdict.enforced and (verdict.clean or verdict.oom) else [entry.log]


def record_of(run_id: str, entry: JournalEntry, diagnosis: Diagnosis, now: float) -> AttemptRecord:
    """An attempt's record without measurements, which `with_measurements` adds if it ran."""
    request = entry.request
    return AttemptRecord(
        run_id=run_id,
        job=entry.job,
        attempt=entry.attempt,
        outcome=diagnosis.cause,
        evidence=diagnosis.evidence,
        hint=diagnosis.hint,
        by_tool=diagnosis.by_tool,
        launch=entry.launch,
        launch_reason=entry.launch_reason,
        packed=bool(entry.pack),
        threads=request.threads,
        asked_mb=entry.asked_mb,
        mem_mb=request.node_mem_mb,
        reason=entry.reason,
        sizing=entry.sizing,
        runtime=request.runtime,
        cpus=request.node_cpus,
        nodes=request.nodes or 1,
        submitted=entry.submitted or now,
        ended=now,
        slurm_id=entry.slurm_id,
        partition=request.partition or "",
        log=entry.log,
        outputs=entry.outputs[:_MOST_FILES],
        rule_logs=entry.rule_logs[:_MOST_FILES],
    )


def stopped_record(attempt: Attempt, now: float) -> AttemptRecord:
    """The record of an attempt that was cancelled with its run, as of its last Pulse."""
    allocation, entry = attempt.allocation, attempt.entry
    stopped = Diagnosis(Cause.CANCELLED, "the run was stopped")
    record = record_of(allocation.journal.run_id, entry, stopped, now)
    return with_measurements(record, EndEvent(attempt, pulse=allocation.spool.pulse(entry.token)))


def with_measurements(record: AttemptRecord, end: EndEvent) -> AttemptRecord:
    """Add what the attempt had and used: as the job reported it, or else as SLURM did."""
    status, pulse = end.status or SlurmStatus("", ""), end.pulse
    record = replace(
        record,
        mem_mb=status.mem_mb or record.mem_mb,
        cpus=status.cpus or record.cpus,
        runtime=record.runtime or (None if record.packed else status.runtime),
        wall_s=None if record.packed else status.elapsed_s,
        node=status.nodes,
        partition=status.partition or record.partition,
    )
    if pulse is None:
        return record
    # Without a Verdict, the Pulse is from some time before the end. It shows only a lower bound.
    last = end.verdict is not None
    if verdict := end.verdict:
        failed = record.outcome != Cause.SUCCESS
        record = replace(
            record,
            startup_s=verdict.startup_s,
            loading=failed and verdict.loading,
            log_tail=verdict.log_tail[-_LOG_TAIL_KEPT:] if failed else "",
            curve=verdict.curve if record.outcome == Cause.OOM else (),
        )
    return replace(
        record,
        mem_mb=pulse.mem_mb or record.mem_mb,
        cpus=pulse.cpus,
        nodes=pulse.nodes,
        peak_mb=pulse.peak_mb if last or record.outcome != Cause.SUCCESS else None,
        starved=pulse.starved,
        cpu_s=pulse.cpu_s,
        wall_s=(not last and record.wall_s) or pulse.heard - pulse.started,
        queue_s=max(0.0, pulse.started - record.submitted),
        ended=pulse.heard if last else record.ended,
        node=pulse.node or record.node,
        partition=pulse.partition or record.partition,
    )


class OutputWait:
    def __init__(self, latency_wait: float) -> None:
        self._patience = max(_NFS_CACHE_S, latency_wait)
        self._waiting: dict[ActiveJob, tuple[_Sizes, float]] = {}

    def add(self, job: ActiveJob, sizes: Mapping[str, int], now: float) -> None:
        """Wait for the job's outputs to show, with the `sizes` that its Verdict gives."""
        nfs.renew(job.spec.logs)
        awaited = {path: sizes.get(str(Path(path).absolute())) for path in job.spec.awaited_outputs}
        self._waiting[job] = (awaited, now + self._patience)

    def step(self, now: float) -> list[ActiveJob]:
        """Return the jobs whose outputs all show, or that have waited long enough."""
        ready = []
        for job, (awaited, deadline) in list(self._waiting.items()):
            nfs.renew(awaited)
            seen = nfs.sizes(awaited)
            for path, size in list(awaited.items()):
                if os.path.lexists(path) and size in (None, seen.get(path)):
                    del awaited[path]
            if not awaited or now >= deadline:
                del self._waiting[job]
                ready.append(job)
        return ready
