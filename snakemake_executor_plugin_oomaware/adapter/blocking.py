"""Finding the jobs of Snakemake's DAG that wait for failed ones."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ..model.blocked import Blocked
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


def blocked_by(workflow: Any, failed: Mapping[str, Any], *, ran_its_course: bool) -> Blocked:
    """What waits for the `failed` jobs and groups, which are given by name.

    Only if the run `ran_its_course` is it known which other jobs a failure has cost their turn.
    """
    if not BLOCKING.is_available(workflow):
        return Blocked()
    dag = workflow.dag
    roots = {member for job in failed.values() for member in members_of(job)}
    behind = _with_dependents(dag, roots)
    bystanders: Counter[str] = Counter()
    if ran_its_course and not workflow.execution_settings.keep_going:
        local_too = (member for job in workflow.scheduler.failed for member in members_of(job))
        lost = _with_dependents(dag, [*roots, *local_too])
        left = (job for job in dag.needrun_jobs() if job not in lost and not job.rule.norun)
        bystanders.update(sorted(job.rule.name for job in left))
    number = {job: str(place) for place, job in enumerate(behind)}
    return Blocked(
        failed={name: tuple(map(number.__getitem__, members_of(j))) for name, j in failed.items()},
        needed_by={number[job]: tuple(number[each] for each in behind[job]) for job in behind},
        rules={number[j]: j.rule.name for j in behind if j not in roots and not j.rule.norun},
        checkpoints=tuple(number[job] for job in behind if job.is_checkpoint),
        bystanders=dict(bystanders),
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
