"""Size a job from its siblings and from earlier runs."""

import math

from ..model import Advice, Cause, Identity, Record


class Learner:
    """What ended attempts have taught, and the sizes that follow from it."""

    def __init__(self) -> None:
        self._killed: dict[tuple[str, str], dict[str, int]] = {}
        self._peak: dict[tuple[str, str], float] = {}

    def observe(self, record: Record) -> None:
        rule = (record.job.rule, record.job.code)
        if record.outcome is Cause.OOM and record.mem_mb:
            self._killed.setdefault(rule, {})[str(record.job)] = record.mem_mb
        elif record.outcome is Cause.SUCCESS and record.peak_mb:
            self._peak[rule] = max(record.peak_mb, self._peak.get(rule, 0))

    def first(self, job: Identity, asked_mb: int | None, *, lower: bool) -> Advice | None:
        """The size for a first attempt, or None to leave it as written."""
        killed = self._killed.get((job.rule, job.code), {})
        size = killed.get(str(job)) or (max(killed.values()) if len(killed) > 1 else 0)
        if size and size >= (asked_mb or 0):
            return Advice(2 * size, f"{job.rule} ran out of memory at {size} MB")
        peak = self._peak.get((job.rule, job.code))
        if lower and peak:
            return Advice(math.ceil(1.1 * peak), f"{job.rule} peaked at {peak:.0f} MB")
        return None

    def retry(
        self, job: Identity, asked_mb: int | None, failed_mb: int, planned_mb: int, *, lower: bool
    ) -> Advice | None:
        """The size after an OOM at `failed_mb`, or None to ask for `planned_mb`."""
        return None
