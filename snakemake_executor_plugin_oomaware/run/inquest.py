"""Gathering the evidence on an ended attempt, for policy to judge and history to keep."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..model import Cause, Outcome, Record
from ..policy.diagnosis import Evidence, diagnose
from ..policy.tool_errors import Signs, reconsider
from ..slurm.messages import parse_messages
from ..tracking.attempt import Ending
from . import logs

_MOST_LOGS = 20
_MOST_OUTPUTS = 20


@dataclass(frozen=True, slots=True)
class RuleClues:
    """What only the workflow knows, and so is missing for a job that no run owns."""

    signs: Signs = field(default_factory=Signs)
    logs: Iterable[str] = ()
    commands: Callable[[], Iterable[str]] = tuple


def outcome_of(ending: Ending, clues: RuleClues) -> Outcome:
    if ending.refusal:
        return Outcome(Cause.FAILED, ending.refusal)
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
            *(verdict, status, messages),
            requeued=ending.requeued,
            aborted=attempt.aborted,
            ignore_oom=entry.ignore_oom,
            unstarted=ending.unstarted,
        )
    )
    if outcome.cause != Cause.FAILED:
        return outcome
    exit_codes = verdict.rule_exit_codes if verdict else ()
    return reconsider(outcome, clues.signs, exit_codes, text, clues.commands())


def record_of(ending: Ending, outcome: Outcome) -> Record:
    entry, pulse, status = ending.attempt.entry, ending.pulse, ending.status
    request = entry.request
    granted = (pulse and pulse.mem_mb) or (status and status.mem_mb) or request.node_mem_mb
    wall_s = status.elapsed_s if status else None
    if pulse and (ending.verdict or not wall_s):
        wall_s = pulse.heard - pulse.started
    return Record(
        run_id=ending.attempt.journal.run_id,
        job=entry.job,
        attempt=entry.attempt,
        outcome=outcome.cause,
        evidence=outcome.evidence,
        asked_mb=entry.asked_mb,
        mem_mb=granted,
        reason=entry.reason,
        runtime=request.runtime or (status.runtime if status else None),
        cpus=pulse.cpus if pulse else request.node_cpus,
        nodes=pulse.nodes if pulse else request.nodes or 1,
        # Without a Verdict the last Pulse is some time before the end, and so proves too little.
        peak_mb=pulse.peak_mb
        if pulse and (ending.verdict or outcome.cause != Cause.SUCCESS)
        else None,
        cpu_s=pulse.cpu_s if pulse else None,
        wall_s=wall_s,
        queue_s=max(0.0, pulse.started - entry.submitted) if pulse else None,
        submitted=entry.submitted,
        ended=pulse.heard if pulse and ending.verdict else time.time(),
        slurm_id=entry.slurm_id,
        node=(pulse and pulse.node) or (status and status.nodes) or "",
        partition=(pulse and pulse.partition)
        or (status and status.partition)
        or request.partition
        or "",
        log=entry.log,
        outputs=entry.outputs[:_MOST_OUTPUTS],
        curve=tuple((at, mb) for at, mb in ending.verdict.curve)
        if ending.verdict and outcome.cause == Cause.OOM
        else (),
    )


def _read(slurm_log: str, rule_logs: Iterable[str]) -> str:
    own = [logs.tail(path) for path in list(rule_logs)[:_MOST_LOGS]]
    return "\n".join([logs.latest_run(logs.tail(slurm_log)), *own])
