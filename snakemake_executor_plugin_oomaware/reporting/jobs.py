"""Sort attempts into the rules and jobs that they belong to."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..model.attempts import AttemptRecord, Cause, Identity


@dataclass(frozen=True, slots=True)
class Job:
    """The attempts at one job, in order, up to its success if it had one."""

    attempts: tuple[AttemptRecord, ...]

    @property
    def identity(self) -> Identity:
        return self.attempts[-1].job

    @property
    def success(self) -> AttemptRecord | None:
        last = self.attempts[-1]
        return last if last.outcome is Cause.SUCCESS else None

    @property
    def setbacks(self) -> tuple[AttemptRecord, ...]:
        return self.attempts[:-1] if self.success else self.attempts


def was_refused(record: AttemptRecord) -> bool:
    """Whether SLURM never accepted the job, in which case its sizes are only a request."""
    return not record.slurm_id and record.wall_s is None


def in_order(records: Iterable[AttemptRecord]) -> list[AttemptRecord]:
    """Sort by submission. History has records in the order in which they ended."""
    return sorted(records, key=lambda record: record.submitted)


def by_rule(records: Iterable[AttemptRecord]) -> dict[str, list[AttemptRecord]]:
    rules = defaultdict(list)
    for record in records:
        rules[record.job.rule].append(record)
    return dict(rules)


def job_key(record: AttemptRecord) -> object:
    return record.job.rule, frozenset(record.job.wildcards.items())


def jobs_of(records: Iterable[AttemptRecord]) -> list[Job]:
    """Group attempts into jobs by rule and wildcards. After a success, a new job begins."""
    jobs: list[list[AttemptRecord]] = []
    unfinished: dict[object, list[AttemptRecord]] = {}
    for record in in_order(records):
        key = job_key(record)
        if key not in unfinished:
            jobs.append(unfinished.setdefault(key, []))
        unfinished[key].append(record)
        if record.outcome is Cause.SUCCESS:
            del unfinished[key]
    return [Job(tuple(attempts)) for attempts in jobs]
