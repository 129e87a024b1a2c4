"""When jobs wait for better evidence: scouts go first, and waiting jobs are resized seldom."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..model.attempts import AttemptRecord, Cause
from ..model.job import JobSpec
from ..units import counted
from .evidence import MEMORY, Resource

# A pending job gives up its place in the queue for a larger size if its chance of running out is
# this high. That is far below a half, as a kill costs that place too, and a run and a retry.
RISK_WORTH_A_TURN = 0.1
_MEMORY_SAVING = 1.5  # old size over new size
_LEAST_SAVING_MB = 500
_TIME_SAVING = 4  # a shorter limit frees nothing; it only makes backfill more likely

# Waiting jobs are reviewed when a rule's count of results, or its peak, has grown by these factors.
_MORE_RESULTS = 1.5
_HIGHER_PEAK = 1.02

Key = TypeVar("Key", bound=Hashable)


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


@dataclass(slots=True)
class _ScoutedRule(Generic[Key]):
    since: float  # when it began to hold jobs
    held: dict[Key, JobSpec] = field(default_factory=dict)
    scouts: set[Key] = field(default_factory=set)

    def send_scout(self) -> Key:
        """Release the job with the largest input: what it needs will do for the others."""
        key = max(self.held, key=lambda key: self.held[key].identity.input_mb or 0)
        del self.held[key]
        self.scouts.add(key)
        return key


class Scouts(Generic[Key]):
    """Holds back the jobs for which `needed` is true, but for `count` scouts of each rule.

    A job is held only while a scout of its rule is out, so waiting always has an end.
    A group is one job here, so nothing is held that a scout's pipe or service waits for.
    """

    def __init__(self, count: int, wait_s: float | None, needed: Callable[[JobSpec], bool]) -> None:
        self._count, self._wait_s, self._needed = count, wait_s, needed
        self._rules: dict[str, _ScoutedRule[Key]] = {}
        self._released: set[str] = set()  # rules that have waited long enough
        self._free: list[Key] = []

    def add(self, key: Key, job: JobSpec, now: float) -> None:
        name = job.identity.rule
        if not self._count or name in self._released or not self._needed(job):
            self._free.append(key)
            return
        rule = self._rules.setdefault(name, _ScoutedRule(now))
        if not rule.held:
            rule.since = now
        rule.held[key] = job

    def ended(self, key: Key) -> None:
        """Note that a job has succeeded or failed. If it was a scout, another may take its place.

        That is so even if it will be retried: under `--jobs`, its retry may wait for a held job.
        """
        for rule in self._rules.values():
            rule.scouts.discard(key)

    def retried(self, key: Key, job: JobSpec) -> None:
        """A retry is never held, and counts as a scout."""
        if rule := self._rules.get(job.identity.rule):
            rule.scouts.add(key)

    def release(self, now: float) -> list[Key]:
        """The jobs that may be submitted now."""
        released, self._free = self._free, []
        for name in self.waiting():
            rule = self._rules[name]
            overdue = self._wait_s is not None and now >= rule.since + self._wait_s
            if overdue or not self._needed(next(iter(rule.held.values()))):
                released += self._rules.pop(name).held
                self._released.add(name)
                continue
            while rule.held and len(rule.scouts) < self._count:
                released.append(rule.send_scout())
        return released

    def waiting(self) -> list[str]:
        """The rules that have jobs held."""
        return [name for name, rule in self._rules.items() if rule.held]

    def why(self, name: str) -> str:
        """The message for a rule whose jobs are held."""
        limit = f", for at most {self._wait_s / 60:g} min" if self._wait_s is not None else ""
        return (
            f"Rule {name}: nothing shows yet what its jobs need, so only "
            f"{counted(self._count, 'job')} may start. The rest wait until one has succeeded"
            f"{limit} (--oomaware-scouts)."
        )
