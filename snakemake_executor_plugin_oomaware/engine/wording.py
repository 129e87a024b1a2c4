"""The sentences about a job's end: what happened, how we know, and what comes next."""

from ..model.attempts import AttemptRecord, Cause
from ..policy.sizing.planner import Plan, Stop

_WHAT_HAPPENED = {
    Cause.OOM: "ran out of memory",
    Cause.TIMEOUT: "reached its time limit",
    Cause.PREEMPTED: "was preempted",
    Cause.NODE_FAIL: "lost its node",
    Cause.CANCELLED: "was cancelled",
    Cause.GPU_OOM: "ran out of GPU memory, which more host memory would not mend",
    Cause.FAILED: "failed",
    Cause.LOST: "is lost",
}


def failure(record: AttemptRecord) -> str:
    if not record.slurm_id and record.outcome == Cause.FAILED:
        refused = f"Rule {record.job} could not be submitted: {record.evidence}."
        return f"{refused} {record.next_step}".strip()
    extent = {
        Cause.OOM: record.mem_mb and f" at {record.mem_mb} MB",
        Cause.TIMEOUT: record.runtime and f" of {record.runtime} min",
    }.get(record.outcome)
    what = f"{_WHAT_HAPPENED[record.outcome]}{extent or ''}"
    sentences = [
        f"Rule {record.job}, SLURM job {record.slurm_id}, {what}: {record.evidence}.",
        record.hint,
        record.next_step,
        f"Log: {record.log}",
    ]
    return " ".join(filter(None, sentences))


def next_step(last: Plan, step: Plan | Stop, cause: Cause, retries: int) -> str:
    if isinstance(step, Stop):
        return step.reason
    request, before = step.request, last.request
    changes = []
    if request.node_mem_mb and (cause == Cause.OOM or request.node_mem_mb != before.node_mem_mb):
        changes.append(f"{request.node_mem_mb} MB")
    if request.runtime and request.runtime != before.runtime:
        changes.append(f"{request.runtime} min")
    how = f" with {' and '.join(changes)}" if changes else ""
    why = f" ({step.reason})" if changes and step.reason else ""
    if step.attempt == last.attempt:
        return f"Resubmitting it{how}{why}; this uses no retry."
    return f"Retrying{how}{why}, attempt {step.attempt} of {retries + 1}."


def resized(rule: str, plan: Plan) -> str:
    asked, granted = plan.declared.request.node_mem_mb, plan.request.node_mem_mb
    if asked == granted:
        return f"Rule {rule}: {plan.reason}."
    written = f"{asked} MB" if asked else "the site's default"
    return f"Rule {rule}: asking for {granted} MB instead of {written}: {plan.reason}."
