"""Gathering the evidence on an ended attempt, for policy to judge and history to keep."""

from dataclasses import replace

from ..model.attempts import AttemptRecord, Cause, Diagnosis, SlurmStatus
from ..model.job import JobSpec, OomMatchers
from ..policy.diagnosis import Evidence, diagnose
from ..policy.tool_errors import refine
from ..slurm.messages import parse_messages
from ..store import logs
from ..store.journal import JournalEntry
from .events import EndEvent

_MOST_FILES = 20  # of a job's logs and outputs
_LOG_TAIL_KEPT = 4000  # characters


def diagnosis_of(end: EndEvent, job: JobSpec | None, matchers: OomMatchers) -> Diagnosis:
    """Name the cause of an attempt's end. `job` is None for one that this run has not adopted."""
    if end.refusal:
        return Diagnosis(Cause.FAILED, end.refusal)
    attempt, verdict, status = end.attempt, end.verdict, end.status
    if attempt.cancelled_for and not (verdict and verdict.oom):
        return attempt.cancelled_for
    entry = attempt.entry
    text = "\n".join(logs.latest_run(logs.tail(path)) for path in _logs_to_search(end))
    raw_id = (end.pulse and end.pulse.raw_id) or (status and status.raw_id) or ""
    evidence = Evidence(
        verdict=verdict,
        status=None if attempt.cancelled_for else status,
        messages=parse_messages(text, {entry.slurm_id, raw_id}),
        requeued=end.requeued,
        reported=end.pulse is not None,
        ignore_oom=entry.ignore_oom,
        unstarted=end.unstarted,
        packed=bool(entry.pack),
    )
    diagnosis = attempt.cancelled_for or diagnose(evidence)
    if diagnosis.cause != Cause.FAILED:
        return diagnosis
    rule_logs = job.logs[:_MOST_FILES] if job and end.pulse else ()
    text = "\n".join([text, verdict.log_tail if verdict else "", *map(logs.tail, rule_logs)])
    exit_codes = verdict.rule_exit_codes if verdict else ()
    return refine(diagnosis, matchers, exit_codes, text, job.commands if job else ())


def _logs_to_search(end: EndEvent) -> list[str]:
    entry, verdict = end.attempt.entry, end.verdict
    if end.pulse is None and end.attempt.allocation.job.restart > end.requeued:
        return []  # it was requeued and did not start again, so they are about an earlier run
    if not (verdict and verdict.conclusive):
        return list(dict.fromkeys([entry.log, entry.slurm_log]))
    # A pack's log may tell of a later job by now, and with a cgroup SLURM has nothing to add.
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
        cpu_s=pulse.cpu_s,
        wall_s=(not last and record.wall_s) or pulse.heard - pulse.started,
        queue_s=max(0.0, pulse.started - record.submitted),
        ended=pulse.heard if last else record.ended,
        node=pulse.node or record.node,
        partition=pulse.partition or record.partition,
    )
