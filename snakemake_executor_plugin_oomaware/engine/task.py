"""One Snakemake job, across its attempts."""

from dataclasses import dataclass

from ..adapter.job import JobView
from ..policy.sizing.planner import Plan


@dataclass(eq=False, slots=True)
class Task:
    """It is the dispatcher's from its hand-over until Snakemake is told of its end."""

    view: JobView
    plan: Plan
    retry: Plan | None = None  # for when Snakemake hands the job back
    good_log: str | None = None  # set by a success that Snakemake has yet to accept
