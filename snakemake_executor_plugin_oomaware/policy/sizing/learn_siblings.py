"""What a set of jobs of one rule says about the next one."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ...model.attempts import Advice
from ...units import counted
from .learn_job import MUCH, JobBounds, input_ratio
from .learn_trend import Trend

WITNESSES = 2  # one job that runs out may be an outlier; two make a pattern

KILL_WEIGHT = 4  # a kill costs this many runs at the largest need: its own, the retry, the wait
KILL_OVERHEAD_MB = 1000  # so that a kill is not cheap just because the job is small

# Headroom is the largest of these. The first jobs to end tend to be the small ones, so it
# starts wide and narrows as the number of peaks, n, grows.
EARLY_HEADROOM = 0.25  # x the need / n
SPREAD_HEADROOM = 3  # x the distance from the median to the need / sqrt(n)
LEAST_HEADROOM_MB = 50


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
    def of(cls, lessons: Sequence[JobBounds], step: int) -> Self:
        """Sum up one or more lessons. A job yet to pass is taken to need `step` times more."""
        measured = [lesson for lesson in lessons if lesson.measured]
        trend = Trend.of(measured)
        needs = _needs(lessons, step)
        ranked = sorted(
            (need / trend.scale(lesson.input_mb), lesson.passed_mb)
            for need, lesson in zip(needs, lessons, strict=True)
        )
        covered = _worth_covering([need for need, _ in ranked])
        level_mb, passed_mb = ranked[covered - 1]
        inputs = [lesson.input_mb for lesson in lessons if lesson.input_mb is not None]
        return cls(
            count=len(lessons),
            measured=len(measured),
            covered=covered,
            level_mb=level_mb,
            median_mb=ranked[(covered - 1) // 2][0],
            guessed=not passed_mb,
            runner_up_mb=ranked[-2:][0][0],
            proven_mb=max(passed for _, passed in ranked[:covered]),
            too_small=sorted(lesson.too_small_mb for lesson in lessons),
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
        short_of_an_outlier = rounded(2 * self._at(self.runner_up_mb, input_mb))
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
        return rounded(need_mb + max(early, spread, LEAST_HEADROOM_MB))

    def _coverage(self, need_mb: float) -> str:
        jobs = f"{self.covered} of {counted(self.count, 'recent job')}"
        scaled = ", scaled to this job's input" if self.trend.slope else ""
        return f"{jobs} fit in {math.ceil(need_mb)} MB{scaled}"


def rounded(size_mb: float, coarseness: float = 0.04) -> int:
    """Round up to a step of 50, 100, 200, 500... MB, so that alike jobs ask for the same."""
    most = max(size_mb * coarseness, 50)
    decade: int = 10 ** math.floor(math.log10(most))
    step = next(n * decade for n in (5, 2, 1) if n * decade <= most or n == 1)
    return step * math.ceil(size_mb / step)


def _needs(lessons: Sequence[JobBounds], step: int) -> list[float]:
    """Each job's need. One yet to pass is guessed: like those that did, or else a step up."""
    largest = max(lesson.need_mb for lesson in lessons)

    def guess(failed_mb: int) -> float:
        return min(largest, step * failed_mb) if largest > failed_mb else step * failed_mb

    return [lesson.need_mb or guess(lesson.failed_mb) for lesson in lessons]


def _worth_covering(ascending: Sequence[float]) -> int:
    """How many needs to cover: the rest cost less as kills than as memory for every job."""
    kill = KILL_WEIGHT * (ascending[-1] + KILL_OVERHEAD_MB) / len(ascending)
    costs = [need - kill * rank for rank, need in enumerate(ascending)]
    return costs.index(min(costs)) + 1
