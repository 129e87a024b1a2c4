"""Gathering the evidence on an ended attempt, for policy to judge and history to keep."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ..jobstep.spool import Pulse, Verdict
from ..model.attempts import AttemptRecord, Cause, Diagnosis, SlurmStatus
from ..model.job import OomMatchers
from ..policy.diagnosis import Evidence, diagnose
from ..policy.tool_errors import refine
from ..slurm.messages import parse_messages
from ..store import logs
from ..tracking.attempt import Ending

_MOST_LOGS = 20
_MOST_OUTPUTS = 20


@dataclass(frozen=True, slots=True)
class RuleClues:
    """What only the workflow knows, and so is missing for a job that no run owns."""

    matchers: OomMatchers = field(default_factory=OomMatchers)
    logs: Iterable[str] = ()
    commands: Callable[[], Iterable[str]] = tuple


def outcome_of(ending: Ending, clues: RuleClues) -> Diagnosis:
    if ending.refusal:
        return Diagnosis(Cause.FAILED, ending.refusal)
    attempt, verdict, status = ending.attempt, ending.verdict, ending.status
    entry = attempt.entry
    # A cgroup leaves SLURM nothing to add to a conclusive Verdict, and a job that was requeued
    # and did not start again has only an earlier run's words in its logs.
    told = verdict is not None and verdict.conclusive and verdict.enforced
    stale = ending.pulse is None and attempt.restart > ending.requeued
    text = "" if told or stale else _read(entry.log, clues.logs if ending.pulse else ())
    raw_id = (ending.pulse and ending.pulse.raw_id) or (status and status.raw_id) or ""
    messages = parse_messages(text, {entry.slurm_id, raw_id})
    outcome = diagnose(
        Evidence(
            verdict=verdict,
            status=status,
            messages=messages,
            requeued=ending.requeued,
            aborted=attempt.aborted,
            ignore_oom=entry.ignore_oom,
            unstarted=ending.unstarted,
        )
    )
    if outcome.cause != Cause.FAILED:
        return outcome
    exit_codes = verdict.rule_exit_codes if verdict else ()
    return refine(outcome, clues.matchers, exit_codes, text, clues.commands())


def record_of(ending: Ending, outcome: Diagnosis) -> AttemptRecord:
    """The job's own word counts first, then SLURM's, then what we asked for."""
    entry, request = ending.attempt.entry, ending.attempt.entry.request
    status = ending.status or SlurmStatus(entry.slurm_id, state="")
    record = AttemptRecord(
        run_id=ending.attempt.journal.run_id,
        job=entry.job,
        attempt=entry.attempt,
        outcome=outcome.cause,
        evidence=outcome.evidence,
        asked_mb=entry.asked_mb,
        mem_mb=status.mem_mb or request.node_mem_mb,
        reason=entry.reason,
        runtime=request.runtime or status.runtime,
        cpus=request.node_cpus,
        nodes=request.nodes or 1,
        wall_s=status.elapsed_s,
        submitted=entry.submitted,
        ended=time.time(),
        slurm_id=entry.slurm_id,
        node=status.nodes,
        partition=status.partition or request.partition or "",
        log=entry.log,
        outputs=entry.outputs[:_MOST_OUTPUTS],
    )
    if ending.pulse:
        record = _with_pulse(record, ending.pulse)
    return _with_verdict(record, ending.verdict) if ending.verdict else record


def _with_pulse(record: AttemptRecord, pulse: Pulse) -> AttemptRecord:
    """A Pulse is from some time before the end, so its peak does not show what a success needed."""
    return replace(
        record,
        mem_mb=pulse.mem_mb or record.mem_mb,
        cpus=pulse.cpus,
        nodes=pulse.nodes,
        peak_mb=None if record.outcome == Cause.SUCCESS else pulse.peak_mb,
        cpu_s=pulse.cpu_s,
        wall_s=record.wall_s or pulse.heard - pulse.started,
        queue_s=max(0.0, pulse.started - record.submitted),
        node=pulse.node or record.node,
        partition=pulse.partition or record.partition,
    )


def _with_verdict(record: AttemptRecord, verdict: Verdict) -> AttemptRecord:
    last = verdict.pulse
    curve = verdict.curve if record.outcome == Cause.OOM else ()
    return replace(
        record,
        peak_mb=last.peak_mb,
        wall_s=last.heard - last.started,
        ended=last.heard,
        curve=tuple((at, mb) for at, mb in curve),
    )


def _read(slurm_log: str, rule_logs: Iterable[str]) -> str:
    own = [logs.tail(path) for path in list(rule_logs)[:_MOST_LOGS]]
    return "\n".join([logs.latest_run(logs.tail(slurm_log)), *own])
