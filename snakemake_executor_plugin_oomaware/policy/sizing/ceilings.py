"""What growth and learning are held to: the user's ceilings, and sizes that the site refused."""

import re
from contextlib import suppress
from dataclasses import dataclass

from ...model.job import FAR_ATTEMPT, Declared, JobSpec
from ...units import parse_size
from .evidence import MEMORY, Advice, Resource

_LEAST_STEP = 1.05  # a smaller step up is not worth an attempt
_SIZE = re.compile(r"\b\d{1,9}(?:\.\d{1,3})? ?(?:[MGT]i?B?)?\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Ceiling:
    amount: int
    source: str

    def hold(self, wish: Advice, had: int, unit: str) -> Advice:
        """A ceiling stops growth. It never takes away what the job already had."""
        if wish.size <= (limit := max(self.amount, had)):
            return wish
        return Advice(limit, f"{self.source} limits it to {self.amount} {unit}")


@dataclass(frozen=True, slots=True)
class SiteCap:
    """A limit that only the site's refusals show. It lies between these two sizes."""

    accepted: int
    refused: int

    def best_above(self, size: int) -> int | None:
        """The next size to try; None if there is no room left."""
        best = self.accepted if self.accepted > size else (size + self.refused) // 2
        return best if best >= _LEAST_STEP * size and best > size else None


def lowest_ceiling(
    job: JobSpec, declared: Declared, resource: Resource, of_run: tuple[Ceiling, ...]
) -> Ceiling | None:
    own = declared.oom.max_mem_mb if resource is MEMORY else None
    ceilings = (own and Ceiling(own, "oom_max_mem_mb"), *of_run, _plateau(job, declared, resource))
    return min((each for each in ceilings if each), key=lambda each: each.amount, default=None)


def size_named(words: str, above: int, below: int) -> int | None:
    """The largest size in this range that a refusal mentions, which is most likely the limit."""
    sizes = []
    for text in _SIZE.findall(words):
        with suppress(ValueError):
            sizes.append(parse_size(text))
    return max((size for size in sizes if above < size < below), default=None)


def _plateau(job: JobSpec, declared: Declared, resource: Resource) -> Ceiling | None:
    """A value that rises with `attempt` and then levels off is its author's ceiling."""
    for attempt in (max(FAR_ATTEMPT, job.retries), max(1, job.retries)):
        values = [job.at(each) for each in (1, attempt, attempt + 1)]
        if all(values):
            first, late, later = (resource.of(each.request) or 0 for each in values if each)
            level = max(late, resource.of(declared.request) or 0)
            return Ceiling(level, "the Snakefile") if 0 < first < late == later else None
    return None
