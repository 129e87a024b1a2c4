"""When a waiting job is worth submitting again at another size, which costs it its turn."""

from dataclasses import dataclass

from ...model.attempts import AttemptRecord, Cause
from .evidence import MEMORY, Resource

RISK_WORTH_A_TURN = 0.1  # far below a half: a kill costs the turn too, and a run and a retry
_MEMORY_SAVING = 1.5  # old size over new size
_LEAST_SAVING_MB = 500
_TIME_SAVING = 4  # a shorter limit frees nothing; it only makes backfill more likely

_MORE_RESULTS = 1.5
_HIGHER_PEAK = 1.02


def is_large_saving(resource: Resource, old: int, new: int) -> bool:
    if resource is MEMORY:
        return old >= _MEMORY_SAVING * new and old - new >= _LEAST_SAVING_MB
    return old >= _TIME_SAVING * new


@dataclass(slots=True)
class ReviewSchedule:
    """Says when to look at one rule's waiting jobs again: ever more rarely, as results come in."""

    results: int = 0
    results_at_last_review: int = 0
    highest_mb: float = 0.0

    def is_due_after(self, record: AttemptRecord) -> bool:
        """Count this result. True if it ran out or set a new peak, or if the count grew by half."""
        self.results += 1
        peak_mb = record.peak_mb or 0
        due = (
            record.outcome in (Cause.OOM, Cause.TIMEOUT)
            or peak_mb > _HIGHER_PEAK * self.highest_mb
            or self.results >= _MORE_RESULTS * self.results_at_last_review
        )
        if due:
            self.results_at_last_review = self.results
            self.highest_mb = max(self.highest_mb, peak_mb)
        return due
