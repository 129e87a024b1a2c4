"""The fixed sizes that would have carried a rule's recorded jobs through at the first try."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ..model.attempts import Cause
from ..model.request import MEMORY_FLOOR_MB
from .jobs import Job
from .summary import gb_hours

MEMORY_MARGIN = 1.15
RUNTIME_MARGIN = 1.5
GUESS_FACTOR = 2  # for a job that was killed and never finished

# A line replaces a constant only where the data leave little doubt and it is worth the bother.
_FEWEST_INPUT_SIZES = 3
_LEAST_INPUT_SPREAD = 1.5
_LEAST_CORRELATION = 0.8
_LEAST_GAIN = 0.1

_Need = tuple[float | None, float]  # input size and memory


@dataclass(frozen=True, slots=True)
class Size:
    """`max(least, base + slope * input size)`, in MB. Without a slope it is the constant `base`."""

    base: int
    slope: float = 0.0
    least: int = MEMORY_FLOOR_MB

    def at(self, input_mb: float | None) -> int:
        return max(self.least, int(self.base + self.slope * (input_mb or 0)))

    @property
    def value(self) -> int | str:
        """As a profile takes it."""
        if not self.slope:
            return self.base
        offset = f" {'-' if self.base < 0 else '+'} {abs(self.base)}" if self.base else ""
        line = f"int({self.slope:g} * input.size_mb{offset})"
        return line if self.base >= self.least else f"max({self.least}, {line})"


def memory_size(jobs: Sequence[Job]) -> Size | None:
    """The cheaper of a constant and a line, each of which covers every job. None without data."""
    needs = [(job.identity.input_mb, mb) for job in jobs if (mb := memory_need(job))]
    if not needs:
        return None
    bounds = [*needs, *_lower_bounds(jobs)]
    highest = max(mb for _, mb in bounds)
    # A grant that worked is left unrounded: it may be a ceiling.
    worked = [job.success.mem_mb or 0 for job in jobs if job.success]
    constant = Size(min(mb for mb in (_round_up(highest), *worked) if mb >= highest))
    points = [(input_mb, mb) for input_mb, mb in needs if input_mb is not None]
    line = _covering_line(points, bounds) if len(points) == len(needs) else None
    if line and cost(jobs, line) < (1 - _LEAST_GAIN) * cost(jobs, constant):
        return line
    return constant


def memory_need(job: Job) -> float | None:
    killed_at = [r.mem_mb or r.peak_mb or 0 for r in job.attempts if r.outcome is Cause.OOM]
    used, granted = (job.success.peak_mb, job.success.mem_mb) if job.success else (None, None)
    need = _need(max(killed_at, default=0), used, granted, MEMORY_MARGIN)
    return max(need, MEMORY_FLOOR_MB) if need else None


def runtime_size(jobs: Sequence[Job]) -> int | None:
    """Minutes that cover every job. None unless one ran out of time."""
    if not any(map(_timed_out_at, jobs)):
        return None
    return math.ceil(max(map(_runtime_need, jobs)))


def cost(jobs: Sequence[Job], size: Size) -> float:
    """The GB-hours of the jobs that finished, had each run once with this size."""
    return sum(gb_hours(job.success, size.at(job.identity.input_mb)) for job in jobs if job.success)


def _need(too_little: float, used: float | None, granted: float | None, margin: float) -> float:
    """What to give a job, from the most that killed it and from its success. 0 if unknown."""
    enough = granted if granted and granted > too_little else None
    if used is None:
        return (enough or GUESS_FACTOR * too_little) if too_little else 0
    need = margin * max(used, too_little)
    # Asking for no more than has worked keeps within the ceilings, and keeps a tool that
    # fills whatever it is given from being given more each time.
    return min(need, enough) if enough and used <= enough else need


def _lower_bounds(jobs: Sequence[Job]) -> list[_Need]:
    """An attempt that something else cut short can raise a size, but is no ground for one."""
    return [
        (record.job.input_mb, _need(0, record.peak_mb, record.mem_mb, MEMORY_MARGIN))
        for job in jobs
        for record in job.setbacks
        if record.outcome is not Cause.OOM and record.peak_mb
    ]


def _timed_out_at(job: Job) -> float:
    timeouts = (r for r in job.attempts if r.outcome is Cause.TIMEOUT)
    return max((r.runtime or (r.wall_s or 0) / 60 for r in timeouts), default=0)


def _runtime_need(job: Job) -> float:
    wall_s, granted = (job.success.wall_s, job.success.runtime) if job.success else (None, None)
    return _need(_timed_out_at(job), wall_s and wall_s / 60, granted, RUNTIME_MARGIN)


def _covering_line(points: Sequence[tuple[float, float]], bounds: Sequence[_Need]) -> Size | None:
    """The least-squares line through (input, need), lifted until no bound lies above it."""
    inputs, needs = zip(*points, strict=True)
    if (
        len(set(inputs)) < _FEWEST_INPUT_SIZES
        or max(inputs) < _LEAST_INPUT_SPREAD * min(inputs)
        or len(set(needs)) < 2
        or statistics.correlation(inputs, needs) < _LEAST_CORRELATION
    ):
        return None
    slope = float(f"{statistics.linear_regression(inputs, needs).slope:.3g}")
    base = _round_up(max(math.ceil(mb) - slope * (input_mb or 0) for input_mb, mb in bounds))
    # Below the inputs that were seen, a steep line would promise more than is known.
    least = MEMORY_FLOOR_MB if base >= MEMORY_FLOOR_MB else _round_up(min(needs))
    return Size(base, slope, least)


def _round_up(mb: float) -> int:
    return 10 * math.ceil(mb / 10)
