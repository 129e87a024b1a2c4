"""What a set of jobs of one rule says about the next one."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import StatisticsError, correlation, fmean, linear_regression
from typing import Self

from ...units import counted
from .evidence import MUCH, TIME, Advice, Bounds, Resource, input_ratio

WITNESSES = 2  # one job that runs out may be an outlier; two make a pattern
ENOUGH_TIMES = 3  # times vary more than peaks: a lowered limit doubles for each one short of this

KILL_WEIGHT = 4  # a kill costs this many runs at the largest need: its own, the retry, the wait
KILL_OVERHEAD_MB = 1000  # so that a kill is not cheap just because the job is small

# Headroom for memory is the largest of these. The first jobs to end tend to be the small ones,
# so it starts wide and narrows as the number of peaks, n, grows.
EARLY_HEADROOM = 0.25  # x the need / n
SPREAD_HEADROOM = 3  # x the distance from the median to the need / sqrt(n)

FEWEST_JOBS = 5
LEAST_CORRELATION = 0.7


@dataclass(frozen=True, slots=True)
class Trend:
    """A least-squares line, as a multiple of the average need. The default is flat."""

    slope: float = 0.0
    intercept: float = 1.0
    least: float = 1.0  # the line is not followed below the smallest need seen

    @classmethod
    def of(cls, measured: Sequence[Bounds], fewest: int = FEWEST_JOBS) -> Self:
        """Flat unless the peaks clearly rise with the input."""
        inputs = [bounds.input_mb for bounds in measured if bounds.input_mb is not None]
        if len(inputs) < max(fewest, len(measured)):
            return cls()
        needs = [bounds.need for bounds in measured]
        with suppress(StatisticsError):  # all inputs or all peaks are equal
            if correlation(inputs, needs) >= LEAST_CORRELATION:
                line, mean = linear_regression(inputs, needs), fmean(needs)
                return cls(line.slope / mean, line.intercept / mean, min(needs) / mean)
        return cls()

    def scale(self, input_mb: float | None) -> float:
        if input_mb is None:
            return 1.0
        return max(self.intercept + self.slope * input_mb, self.least)


@dataclass(frozen=True, slots=True)
class Siblings:
    """A summary from which any number of jobs can be sized, each in constant time.

    Needs are stated for the average input; `trend` scales them to a job's own.
    """

    resource: Resource
    count: int
    measured: int
    covered: int  # how many of them `level` would have been enough for
    level: float  # the largest need that is worth providing for in every job
    median: float  # of the covered jobs
    guessed: bool  # the level comes from a job that has not passed yet
    runner_up: float  # the second largest need
    proven: int  # the largest size at which a covered job passed
    needs: Sequence[float]  # for each job, ascending
    outgrown: Sequence[int]  # for each job, ascending
    trend: Trend
    inputs: tuple[float, float] | tuple[None, None]  # the smallest and the largest

    @classmethod
    def of(
        cls, resource: Resource, ended: Sequence[Bounds], step: int, running: Sequence[Bounds] = ()
    ) -> Self:
        """Sum up one or more jobs. One that only ran out is taken to need `step` times more."""
        measured = [bounds for bounds in ended if bounds.is_measured]
        trend = Trend.of(measured)
        ranked = sorted(
            (need / trend.scale(bounds.input_mb), bounds.enough)
            for need, bounds in zip(_needs(ended, step), ended, strict=True)
        )
        # A running job counts only once it has used more than most others needed.
        usual = ranked[len(ranked) // 2][0]
        ahead = [each for each in running if each.at_least / trend.scale(each.input_mb) > usual]
        ranked = sorted(ranked + [(b.at_least / trend.scale(b.input_mb), 0) for b in ahead])
        needs = [need for need, _ in ranked]
        covered = len(needs) if resource is TIME else _worth_covering(needs)
        inputs = [bounds.input_mb for bounds in ended if bounds.input_mb is not None]
        return cls(
            resource=resource,
            count=len(needs),
            measured=len(measured),
            covered=covered,
            level=needs[covered - 1],
            median=needs[(covered - 1) // 2],
            guessed=not ranked[covered - 1][1],
            runner_up=needs[-2:][0],
            proven=max(enough for _, enough in ranked[:covered]),
            needs=needs,
            outgrown=sorted(bounds.outgrown for bounds in (*ended, *ahead)),
            trend=trend,
            inputs=(min(inputs), max(inputs)) if inputs else (None, None),
        )

    def need(self, input_mb: float | None) -> float:
        return self.level * self.trend.scale(input_mb)

    def beyond(self, input_mb: float | None) -> float:
        """How many times larger this input is than the largest seen; 1 if the trend covers it."""
        return 1.0 if self.trend.slope else max(input_ratio(input_mb, self.inputs[1]), 1.0)

    def risk(self, size: int, failed: int, input_mb: float | None) -> float:
        """Of the jobs that needed more than `failed`, the share that needed more than `size`."""
        scale = self.trend.scale(input_mb)
        dying, alike = (self.count - bisect_right(self.needs, x / scale) for x in (size, failed))
        return dying / max(alike, 1)

    def above(self, size: int, input_mb: float | None) -> Advice | None:
        """A larger size, if these jobs show that `size` will fail."""
        outgrew, need = self.count - bisect_left(self.outgrown, size), self.need(input_mb)
        if outgrew < WITNESSES or need <= size or input_ratio(self.inputs[0], input_mb) > MUCH:
            return None
        # More than any job was given would let a tool that fills its memory climb for ever.
        most = max(math.ceil(need), self.proven) if self.guessed else self.proven
        short_of_outlier = self.resource.rounded(2 * self.runner_up * self.trend.scale(input_mb))
        larger = min(self._with_headroom(need), most, short_of_outlier)
        jobs = f"{outgrew} of {counted(self.count, 'recent job')}"
        reason = f"{jobs} needed more than {size} {self.resource.unit}"
        if not self.guessed:
            reason += f"; {self._coverage(need)}"
        return Advice(larger, reason) if larger > size else None

    def enough(self, input_mb: float | None) -> Advice | None:
        """A size that should do, if any of these jobs was measured."""
        if not self.measured or (self.trend.slope and input_mb is None):
            return None
        need, larger = self.need(input_mb), self.beyond(input_mb)
        size = self._with_headroom(need * larger)
        if self.resource is TIME:
            size *= 2 ** max(ENOUGH_TIMES - self.measured, 0)
        note = f", and this input is {larger - 1:.0%} larger" if larger > 1.01 else ""
        return Advice(size, self._coverage(need) + note)

    def _with_headroom(self, need: float) -> int:
        if self.resource is TIME:
            return TIME.padded(need)
        peaks = max(self.measured, 1)
        early = EARLY_HEADROOM * need / peaks
        spread = SPREAD_HEADROOM * need * (1 - self.median / self.level) / math.sqrt(peaks)
        return self.resource.rounded(need + max(early, spread, self.resource.grain))

    def _coverage(self, need: float) -> str:
        jobs = f"{self.covered} of {counted(self.count, 'recent job')}"
        scaled = ", scaled to this job's input" if self.trend.slope else ""
        return f"{jobs} fit in {math.ceil(need)} {self.resource.unit}{scaled}"


def _needs(jobs: Sequence[Bounds], step: int) -> list[float]:
    """Each job's need. If it only ran out: `step` times that size, or a need seen in between."""
    largest = max(bounds.need for bounds in jobs)

    def guess(too_little: int) -> float:
        return min(largest, step * too_little) if largest > too_little else step * too_little

    return [bounds.need or guess(bounds.too_little) for bounds in jobs]


def _worth_covering(ascending: Sequence[float]) -> int:
    """How many needs to cover: the rest cost less as kills than as memory for every job."""
    kill = KILL_WEIGHT * (ascending[-1] + KILL_OVERHEAD_MB) / len(ascending)
    costs = [need - kill * rank for rank, need in enumerate(ascending)]
    return costs.index(min(costs)) + 1
