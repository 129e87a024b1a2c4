"""Sentences about jobs: how one ended and what comes next, its new size, and which are left."""

from collections.abc import Iterable

from ..model.attempts import AttemptRecord, Cause
from ..model.job import JobSpec
from ..policy.sizing.planner import Plan, Stop
from ..tracking.attempt import Attempt

_MOST_NAMED = 5
_DEFAULT = "the site's default"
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
    if record.loading:
        extent = f"{extent or ''}, while the Snakefile was still loading"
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
    asked, request = plan.declared.request, plan.request
    changes = [
        f"{new} {unit} instead of {f'{old} {unit}' if old else _DEFAULT}"
        for old, new, unit in (
            (asked.node_mem_mb, request.node_mem_mb, "MB"),
            (asked.runtime, request.runtime, "min"),
        )
        if new and new != old
    ]
    asking = f"asking for {' and '.join(changes)}: " if changes else ""
    return f"Rule {rule}: {asking}{plan.reason}."


def after_refusal(job: JobSpec, words: str, advice: str, doubt: str) -> str:
    """What to do after sbatch refused a job with `words`.

    `advice` comes from sizing, and `doubt` names the limit that we think the job broke.
    """
    sentences = [advice, doubt and f"Note that {doubt}."]
    if job.group:
        sentences.append("The request is the sum of the group's members that run side by side.")
    if not (advice or doubt) and "mem" in words.lower():
        sentences.append("If the site wants memory in another form, see --oomaware-memory-as.")
    return " ".join(filter(None, sentences))


def name_some(ids: list[str]) -> str:
    more = f" and {len(ids) - _MOST_NAMED} more" if len(ids) > _MOST_NAMED else ""
    return ", ".join(ids[:_MOST_NAMED]) + more


def ids_of(attempts: Iterable[Attempt]) -> list[str]:
    return sorted({a.entry.slurm_id or a.entry.name or "?" for a in attempts})


def name_attempts(attempts: Iterable[Attempt]) -> str:
    return name_some(ids_of(attempts))


def still_running(ids: list[str]) -> str:
    return (
        f"SLURM job {name_some(ids)} may still be running. The next run in this folder takes over "
        "what it needs, and `oomaware cancel` ends them all."
    )
