"""What a set of jobs of one rule says about the next one."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import StatisticsError, correlation, fmean, linear_regression
from typing import Self

from ...model.attempts import Advice
from ...units import counted
from .evidence import MEMORY, MUCH, Bounds, input_ratio

WITNESSES = 2  # one job that runs out may be an outlier; two make a pattern

KILL_WEIGHT = 4  # a kill costs this many runs at the largest need: its own, the retry, the wait
KILL_OVERHEAD_MB = 1000  # so that a kill is not cheap just because the job is small

# Headroom is the largest of these. The first jobs to end tend to be the small ones, so it
# starts wide and narrows as the number of peaks, n, grows.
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

    count: int
    measured: int
    covered: int  # how many of them `level_mb` would have been enough for
    level_mb: float
    median_mb: float  # of the covered jobs
    guessed: bool  # the level comes from a job that has not passed yet
    runner_up_mb: float  # the second largest need
    proven_mb: int  # the largest size at which a covered job passed
    too_small: Sequence[int]  # for each job, ascending
    trend: Trend
    inputs: tuple[float, float] | tuple[None, None]  # the smallest and the largest

    @classmethod
    def of(cls, jobs: Sequence[Bounds], step: int) -> Self:
        """Sum up one or more jobs. A job yet to pass is taken to need `step` times more."""
        measured = [bounds for bounds in jobs if bounds.is_measured]
        trend = Trend.of(measured)
        needs = _needs(jobs, step)
        ranked = sorted(
            (need / trend.scale(bounds.input_mb), bounds.enough)
            for need, bounds in zip(needs, jobs, strict=True)
        )
        covered = _worth_covering([need for need, _ in ranked])
        level_mb, passed_mb = ranked[covered - 1]
        inputs = [bounds.input_mb for bounds in jobs if bounds.input_mb is not None]
        return cls(
            count=len(jobs),
            measured=len(measured),
            covered=covered,
            level_mb=level_mb,
            median_mb=ranked[(covered - 1) // 2][0],
            guessed=not passed_mb,
            runner_up_mb=ranked[-2:][0][0],
            proven_mb=max(passed for _, passed in ranked[:covered]),
            too_small=sorted(bounds.outgrown for bounds in jobs),
            trend=trend,
            inputs=(min(inputs), max(inputs)) if inputs else (None, None),
        )

    def above(self, size_mb: int, input_mb: float | None) -> Advice | None:
        """A larger size, if these jobs show that `size_mb` will fail."""
        outgrew = self.count - bisect_left(self.too_small, size_mb)
        need = self._at(self.level_mb, input_mb)
        if outgrew < WITNESSES or need <= size_mb:
            return None
        if input_ratio(self.inputs[0], input_mb) > MUCH:
            return None
        # More than any job was given would let a tool that fills its memory climb for ever.
        most = math.ceil(need) if self.guessed else self.proven_mb
        short_of_an_outlier = MEMORY.rounded(2 * self._at(self.runner_up_mb, input_mb))
        size = min(self._with_headroom(need), most, short_of_an_outlier)
        reason = f"{outgrew} of {counted(self.count, 'recent job')} needed more than {size_mb} MB"
        if not self.guessed:
            reason += f"; {self._coverage(need)}"
        return Advice(size, reason) if size > size_mb else None

    def enough(self, input_mb: float | None) -> Advice | None:
        """A size that should do, if these jobs were measured on input of this size."""
        larger = input_ratio(input_mb, self.inputs[1])
        if not self.measured or larger > MUCH or (self.trend.slope and input_mb is None):
            return None
        need = self._at(self.level_mb, input_mb)
        reason = self._coverage(need)
        if larger > 1 and not self.trend.slope:
            need *= larger
            reason += f", and this input is {larger - 1:.0%} larger" if larger > 1.01 else ""
        return Advice(self._with_headroom(need), reason)

    def _at(self, need_mb: float, input_mb: float | None) -> float:
        return need_mb * self.trend.scale(input_mb)

    def _with_headroom(self, need_mb: float) -> int:
        peaks = max(self.measured, 1)
        early = EARLY_HEADROOM * need_mb / peaks
        spread = SPREAD_HEADROOM * need_mb * (1 - self.median_mb / self.level_mb) / math.sqrt(peaks)
        return MEMORY.rounded(need_mb + max(early, spread, MEMORY.grain))

    def _coverage(self, need_mb: float) -> str:
        jobs = f"{self.covered} of {counted(self.count, 'recent job')}"
        scaled = ", scaled to this job's input" if self.trend.slope else ""
        return f"{jobs} fit in {math.ceil(need_mb)} MB{scaled}"


def _needs(jobs: Sequence[Bounds], step: int) -> list[float]:
    """Each job's need. One yet to pass is guessed: like those that did, or else a step up."""
    largest = max(bounds.need for bounds in jobs)

    def guess(failed_mb: int) -> float:
        return min(largest, step * failed_mb) if largest > failed_mb else step * failed_mb

    return [bounds.need or guess(bounds.too_little) for bounds in jobs]


def _worth_covering(ascending: Sequence[float]) -> int:
    """How many needs to cover: the rest cost less as kills than as memory for every job."""
    kill = KILL_WEIGHT * (ascending[-1] + KILL_OVERHEAD_MB) / len(ascending)
    costs = [need - kill * rank for rank, need in enumerate(ascending)]
    return costs.index(min(costs)) + 1
