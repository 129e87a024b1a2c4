"""The ceilings that the user or the Snakefile sets on growth and learning."""

from dataclasses import dataclass

from ...model.job import FAR_ATTEMPT, Declared, JobSpec
from .evidence import MEMORY, Advice, Resource


@dataclass(frozen=True, slots=True)
class Ceiling:
    amount: int
    source: str

    def hold(self, wish: Advice, had: int, unit: str) -> Advice:
        """The wish, cut to this ceiling, but never to less than the job already `had`."""
        if wish.size <= (limit := max(self.amount, had)):
            return wish
        return Advice(limit, f"{self.source} limits it to {self.amount} {unit}")


def lowest_ceiling(
    job: JobSpec, declared: Declared, resource: Resource, of_run: tuple[Ceiling, ...]
) -> Ceiling | None:
    own = declared.oom.max_mem_mb if resource is MEMORY else None
    ceilings = (own and Ceiling(own, "oom_max_mem_mb"), *of_run, _plateau(job, declared, resource))
    return min((each for each in ceilings if each), key=lambda each: each.amount, default=None)


def _plateau(job: JobSpec, declared: Declared, resource: Resource) -> Ceiling | None:
    """The level at which a Snakefile's value stops rising with `attempt`, if it does."""
    for attempt in (max(FAR_ATTEMPT, job.retries), max(1, job.retries)):
        values = [job.at(each) for each in (1, attempt, attempt + 1)]
        if all(values):
            first, late, later = (resource.of(each.request) or 0 for each in values if each)
            level = max(late, resource.of(declared.request) or 0)
            return Ceiling(level, "the Snakefile") if 0 < first < late == later else None
    return None
