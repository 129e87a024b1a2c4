"""Jobs that an earlier run in this folder left behind, and what they mean for this run's jobs.

Snakemake's locks keep two live runs from wanting the same output. So an open attempt that makes
an output we want is an orphan, wherever its run was and whether or not that run could say so.
"""

from collections.abc import Collection, Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from ..model.attempts import AttemptRecord, Cause
from ..model.job import JobSpec
from ..store.runs import Journal, JournalEntry
from .attempt import Allocation, Attempt, AttemptState, EndEvent, SlurmJob


class Way(Enum):
    SUBMIT = auto()
    ADOPT = auto()
    ALREADY_DONE = auto()
    CANCEL = auto()  # then ask again
    WAIT = auto()


class Decision(NamedTuple):
    way: Way
    attempts: tuple[Attempt, ...] = ()  # the earlier ones that it is about


class Adoption:
    def __init__(self, journals: Iterable[Journal], dead: Collection[str], began: float) -> None:
        """`dead` are the runs that are known to be over. This one `began` reading the DAG then."""
        self._began = began
        self._by_output: dict[str, list[Attempt]] = {}
        self._succeeded: set[Attempt] = set()  # too late for Snakemake to have seen its outputs
        self.of_dead_runs: list[Attempt] = []
        for journal in journals:
            for attempt in _attempts_in(journal):
                if journal.run_id in dead:
                    self.of_dead_runs.append(attempt)
                for key in attempt.entry.definitions:
                    # No lock covers a job without output, so its run may be alive.
                    if key in attempt.entry.outputs or journal.run_id in dead:
                        self._by_output.setdefault(key, []).append(attempt)

    def making(self, outputs: Iterable[str]) -> list[Attempt]:
        found = (attempt for output in outputs for attempt in self._by_output.get(output, ()))
        return list(dict.fromkeys(found))

    def ended(self, end: EndEvent, record: AttemptRecord) -> None:
        in_our_time = end.attempt.allocation.was_alive or (
            end.verdict and record.ended >= self._began
        )
        if record.outcome == Cause.SUCCESS and in_our_time:
            self._succeeded.add(end.attempt)

    def decide(self, job: JobSpec, adopted: Collection[Attempt]) -> Decision:
        earlier = self.making(job.definitions)
        same = [old for old in earlier if _does_the_same(old.entry, job)]
        live = tuple(old for old in earlier if not old.is_over)
        if not live:
            done = tuple(old for old in same if old in self._succeeded)
            return Decision(Way.ALREADY_DONE, done) if done else Decision(Way.SUBMIT)
        free = [
            old
            for old in live
            if old.allocation.was_alive and old.state is AttemptState.SUBMITTED
            if old not in adopted
        ]
        if changed := tuple(old for old in free if old not in same):
            return Decision(Way.CANCEL, changed)
        return Decision(Way.ADOPT if len(live) == 1 and free else Way.WAIT, live)


def _attempts_in(journal: Journal) -> Iterator[Attempt]:
    for entry in journal.open_entries():
        job = SlurmJob(
            entry.name, entry.task, entry.slurm_id, entry.cluster, entry.submitted, inherited=True
        )
        yield Allocation(journal, entry.request, token=entry.token, job=job).add(entry)


def _does_the_same(entry: JournalEntry, job: JobSpec) -> bool:
    """Whether the old attempt does all that the new job would. It may be a group that does more."""
    outside = (mtime for path, mtime in job.inputs.items() if path not in entry.definitions)
    return (
        not entry.cancelled
        and job.definitions.items() <= entry.definitions.items()
        and max(outside, default=0.0) <= entry.newest_input
    )
