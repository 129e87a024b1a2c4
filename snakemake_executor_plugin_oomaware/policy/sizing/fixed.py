"""The fixed sizes that would have carried a rule's recorded jobs through at the first try."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from statistics import fmean

from ...model.attempts import AttemptRecord
from .evidence import MEMORY, STEP, Bounds, Resource, crashed
from .siblings import Trend

_FEWEST_JOBS = 3  # to fit a line; few will do, as the line is lifted above them all
_LEAST_INPUT_SPREAD = 1.5
_LEAST_GAIN = 0.1  # of a line over a constant
_SHORTEST_S = 60  # a shorter job's CPU time is mostly its start
_CPU_MARGIN = 1.25


@dataclass(frozen=True, slots=True)
class Line:
    """`base + slope * input size`, but at least `least` and at most `most`."""

    base: int
    slope: float = 0.0
    least: int = 0
    most: int | None = None

    def at(self, input_mb: float | None) -> int:
        size = max(self.least, int(self.base + self.slope * (input_mb or 0)))
        return min(size, self.most or size)


def bounds_of(attempts: Sequence[AttemptRecord], resource: Resource, launch: str) -> Bounds:
    """One job's bounds over all runs.

    A plain failure counts as a lack of memory if the job next passed with more.
    """
    each = [Bounds.of(record, resource) for record in attempts]
    for number, record in enumerate(attempts):
        if resource is MEMORY and crashed(record):
            later = (other.enough for other in each[number:] if other.enough)
            if 0 < (record.mem_mb or 0) < next(later, 0):
                each[number] = replace(each[number], too_little=record.mem_mb or 0, by_tool=True)
    return reduce(Bounds.then, each).with_overhead(resource.overhead(launch))


def size_for(bounds: Bounds, resource: Resource) -> int:
    """The size to give this job, or 0 if that is unknown.

    It is never more than the job passed with, which may be a ceiling or a size that the tool fills.
    """
    if bounds.measured > bounds.enough > 0:  # the limit is not enforced
        return resource.padded(bounds.measured)
    if bounds.enough:
        size = min(resource.padded(max(bounds.need, bounds.at_least)), bounds.enough)
        return size if size > bounds.too_little else bounds.enough
    if bounds.too_little:
        return bounds.too_little if bounds.doubtful else STEP * bounds.too_little
    return resource.padded(bounds.at_least) if bounds.at_least else 0


def covering(jobs: Sequence[Bounds], sizes: Sequence[int], most: int | None) -> Line:
    """The cheaper of a constant and the learner's trend, each lifted to give every job its size."""
    constant = Line(min(max(sizes), most or max(sizes)))
    measured = [bounds for bounds in jobs if bounds.is_measured]
    trend, inputs = Trend.of(measured, _FEWEST_JOBS), [bounds.input_mb or 0 for bounds in jobs]
    if not trend.slope or max(inputs) < _LEAST_INPUT_SPREAD * min(inputs):
        return constant
    # The trend is relative to the average need, and so holds for sizes per CPU too.
    usual = fmean(size for bounds, size in zip(jobs, sizes, strict=True) if bounds.is_measured)
    slope = float(f"{trend.slope * usual:.3g}")
    base = 1 + math.ceil(max(size - slope * mb for mb, size in zip(inputs, sizes, strict=True)))
    line = Line(base, slope, min(sizes), most)
    return line if fmean(map(line.at, inputs)) < (1 - _LEAST_GAIN) * constant.base else constant


def fewer_threads(successes: Sequence[AttemptRecord]) -> int | None:
    """The CPUs that the busiest job kept busy, plus a margin, if that halves the threads."""
    timed = [r for r in successes if r.cpu_s is not None and (r.wall_s or 0) >= _SHORTEST_S]
    if not timed or not all(r.threads and r.nodes == 1 for r in timed):
        return None
    busiest = max((r.cpu_s or 0) / (r.wall_s or 1) for r in timed)
    threads = max(1, math.ceil(round(_CPU_MARGIN * busiest, 1)))
    return threads if 2 * threads <= (timed[-1].threads or 0) else None
