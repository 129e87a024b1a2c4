"""Finding the jobs of Snakemake's DAG that wait for failed ones."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..model.advice import LOCAL_RULE
from ..model.attempts import LOCAL, AttemptRecord, Cause, Identity
from ..model.blocked import Blocked
from .job_view import rule_of
from .private import Feature
from .rules import members_of

BLOCKING = Feature(
    "saying what a failure kept from running",
    {
        "DAG": "depending finished",
        "Scheduler": "failed",
        "snakemake.settings.types:ExecutionSettings": "keep_going",
    },
)


def failed_jobs(workflow: Any) -> Collection[Any]:
    """The jobs and groups that Snakemake has given up, local ones included."""
    return getattr(workflow.scheduler, "failed", ())


def blocked_by(
    workflow: Any, run_id: str, submitted: Mapping[str, Any], *, ran_its_course: bool
) -> Blocked:
    """What waits for failed local jobs, and for these failed `submitted` ones, given by name.

    Only if the run `ran_its_course` is it known which other jobs a failure has cost their turn.
    """
    if not BLOCKING.is_available(workflow):
        return Blocked()
    dag = workflow.dag
    local = {job: _local_failure(job, run_id) for job in failed_jobs(workflow) if job.is_local}
    failed = {**submitted, **{str(record.job): job for job, record in local.items()}}
    roots = {member for job in failed.values() for member in members_of(job)}
    behind = _with_dependents(dag, roots)
    bystanders: Counter[str] = Counter()
    if ran_its_course and not workflow.execution_settings.keep_going:
        left = (job for job in dag.needrun_jobs() if job not in behind and not job.rule.norun)
        bystanders.update(sorted(job.rule.name for job in left))
    number = {job: str(place) for place, job in enumerate(behind)}
    return Blocked(
        failed={name: tuple(map(number.__getitem__, members_of(j))) for name, j in failed.items()},
        needed_by={number[job]: tuple(number[each] for each in behind[job]) for job in behind},
        rules={number[j]: j.rule.name for j in behind if j not in roots and not j.rule.norun},
        checkpoints=tuple(number[job] for job in behind if job.is_checkpoint),
        bystanders=dict(bystanders),
        local=tuple(sorted(local.values(), key=lambda record: str(record.job))),
    )


def _local_failure(job: Any, run_id: str) -> AttemptRecord:
    members = members_of(job)
    wildcards = {name: str(value) for each in members for name, value in each.wildcards.items()}
    return AttemptRecord(
        *(run_id, Identity(rule_of(job), wildcards), job.attempt, Cause.FAILED, LOCAL_RULE),
        ended=time.time(),
        outputs=tuple(str(path) for each in members for path in each.output),
        gave_up=True,
        rule_logs=tuple(str(path) for each in members for path in each.log),
        launch=LOCAL,
    )


def _with_dependents(dag: Any, jobs: Iterable[Any]) -> dict[Any, list[Any]]:
    """These jobs and all that wait for them, each with the jobs that wait for it directly."""
    found: dict[Any, list[Any]] = {}
    stack = list(jobs)
    while stack:
        if (job := stack.pop()) not in found:
            needing = dag.depending.get(job, ())
            found[job] = [each for each in needing if dag.needrun(each) and not dag.finished(each)]
            stack += found[job]
    return found
