"""What the attempts of one job have shown about the memory it needs."""

import math
from dataclasses import dataclass

from ...model.attempts import AttemptRecord, Cause

MUCH = 2.0  # an input this many times larger or smaller makes a different job


@dataclass(frozen=True, slots=True)
class JobBounds:
    """One job's bounds: it needs more than `failed_mb`; unless it is 0, `passed_mb` will do."""

    asked_mb: int | None  # the Snakefile's value for its first attempt
    input_mb: float | None
    failed_mb: int = 0
    passed_mb: int = 0
    peak_mb: float = 0.0  # the highest of its successes; 0 if none was measured
    kills: int = 0  # in a row, since it last passed

    @property
    def measured(self) -> bool:
        """A peak below a size that failed has missed a spike, and is no measure."""
        return bool(self.passed_mb) and self.peak_mb > self.failed_mb

    @property
    def need_mb(self) -> float:
        """The least that is known to be enough; 0 while it has not passed."""
        return min(self.peak_mb, self.passed_mb) if self.measured else self.passed_mb

    @property
    def stretched_mb(self) -> int:
        """The most it gets for headroom alone. Passing there leaves `passed_mb` where it is."""
        return self.passed_mb + self.passed_mb // 10

    @property
    def was_raised(self) -> bool:
        return self.passed_mb > (self.asked_mb or 0)

    @property
    def too_small_mb(self) -> int:
        """The most that is known not to be enough.

        A peak within the Snakefile's value is no such proof: many tools take what they are given.
        """
        if self.measured and self.need_mb > (self.asked_mb or 0):
            return math.ceil(self.need_mb) - 1
        return self.failed_mb


def learn(before: JobBounds | None, record: AttemptRecord) -> JobBounds | None:
    """The job's lesson after one more attempt; None if the attempt says nothing about memory."""
    size = record.mem_mb or record.asked_mb or math.ceil(record.peak_mb or 0)
    # A tool may fail in its own way when `fit` gave it less than its author did.
    starved = record.outcome is Cause.FAILED and size < (record.asked_mb or 0)
    if size <= 0 or not (starved or record.outcome in (Cause.SUCCESS, Cause.OOM)):
        return None
    input_mb = record.job.input_mb
    if before is None or not 1 / MUCH <= input_ratio(input_mb, before.input_mb) <= MUCH:
        before = JobBounds(record.asked_mb, input_mb)
    asked_mb = record.asked_mb if record.attempt <= 1 else before.asked_mb
    if record.outcome is Cause.SUCCESS:
        failed_mb = before.failed_mb if before.failed_mb < size else 0
        passed_mb = before.passed_mb if before.passed_mb < size <= before.stretched_mb else size
        peak_mb = max(before.peak_mb, record.peak_mb or 0)
        return JobBounds(asked_mb, input_mb, failed_mb, passed_mb, peak_mb)
    passed_mb = before.passed_mb if before.passed_mb > size else 0
    failed_mb = max(before.failed_mb, size)
    return JobBounds(asked_mb, input_mb, failed_mb, passed_mb, before.peak_mb, before.kills + 1)


def input_ratio(new_mb: float | None, old_mb: float | None) -> float:
    """How many times larger an input is. Inputs far below 1 MB are all alike; so are unknown."""
    if new_mb is None or old_mb is None:
        return 1.0
    return (max(new_mb, 0) + 1) / (max(old_mb, 0) + 1)
