"""Which rules held the most memory and CPU time that other sizes would have spared."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..model.attempts import AttemptRecord, Cause, by_rule, gb_hours
from ..sizing.suggestions import Suggestion
from .summary import Summary, summarize, was_allocated

# With less than this share wasted and no size to suggest, a rule fits as well as it can.
_NOTABLE_SHARE = 0.5
_RAN_OUT = (Cause.OOM, Cause.TIMEOUT)


@dataclass(frozen=True, slots=True)
class Waste:
    """What a rule's successes were measured not to use, and all that it held to run out."""

    rule: str
    summary: Summary
    gb_hours: float
    cpu_hours: float
    suggestion: Suggestion  # an empty one, if the rule's history has been forgotten

    @property
    def memory_share(self) -> float:
        return self.gb_hours / (self.summary.gb_hours_granted or 1)

    @property
    def cpu_share(self) -> float:
        return self.cpu_hours / (self.summary.cpu_hours_granted or 1)

    @property
    def has_sizes(self) -> bool:
        return bool(self.suggestion.resources or self.suggestion.threads)


def worst_first(records: Sequence[AttemptRecord], suggestions: Sequence[Suggestion]) -> list[Waste]:
    """The rules that need a look, by their waste's share of the run's memory and CPU time."""
    total, suggested = summarize(records), {each.rule: each for each in suggestions}
    wastes = [
        Waste(
            rule,
            summarize(its),
            sum(map(_wasted_gb_hours, its)),
            sum(map(_wasted_cpu_hours, its)),
            suggested.get(rule, Suggestion(rule)),
        )
        for rule, its in sorted(by_rule(records).items())
    ]

    def weight(waste: Waste) -> float:
        memory = waste.gb_hours / (total.gb_hours_granted or 1)
        return memory + waste.cpu_hours / (total.cpu_hours_granted or 1)

    notable = (w for w in wastes if w.has_sizes or w.memory_share >= _NOTABLE_SHARE)
    return sorted(notable, key=weight, reverse=True)


def _wasted_gb_hours(record: AttemptRecord) -> float:
    if record.outcome is Cause.SUCCESS and record.peak_mb is not None:
        return gb_hours(record, max(0, (record.mem_mb or 0) - record.peak_mb))
    return gb_hours(record, record.mem_mb) if record.outcome in _RAN_OUT else 0.0


def _wasted_cpu_hours(record: AttemptRecord) -> float:
    held_s = record.cpus * (record.wall_s or 0) if was_allocated(record) else 0
    if record.outcome is Cause.SUCCESS and record.cpu_s is not None:
        return record.nodes * max(0, held_s - record.cpu_s) / 3600
    return record.nodes * held_s / 3600 if record.outcome in _RAN_OUT else 0.0
