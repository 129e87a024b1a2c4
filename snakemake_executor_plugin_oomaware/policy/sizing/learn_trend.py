"""How the memory of a rule's jobs rises with their input."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import StatisticsError, correlation, fmean, linear_regression
from typing import Self

from .learn_job import JobBounds

FEWEST_JOBS = 5
LEAST_CORRELATION = 0.7


@dataclass(frozen=True, slots=True)
class Trend:
    """A least-squares line, as a multiple of the average need. The default is flat."""

    slope: float = 0.0
    intercept: float = 1.0
    least: float = 1.0  # the line is not followed below the smallest need seen

    @classmethod
    def of(cls, measured: Sequence[JobBounds]) -> Self:
        """Flat unless the peaks clearly rise with the input."""
        inputs = [lesson.input_mb for lesson in measured if lesson.input_mb is not None]
        if len(inputs) < max(FEWEST_JOBS, len(measured)):
            return cls()
        needs = [lesson.need_mb for lesson in measured]
        with suppress(StatisticsError):  # all inputs or all peaks are equal
            if correlation(inputs, needs) >= LEAST_CORRELATION:
                line, mean = linear_regression(inputs, needs), fmean(needs)
                return cls(line.slope / mean, line.intercept / mean, min(needs) / mean)
        return cls()

    def scale(self, input_mb: float | None) -> float:
        if input_mb is None:
            return 1.0
        return max(self.intercept + self.slope * input_mb, self.least)
