"""Jobs that an earlier run in this folder left behind, and what they mean for this run's jobs.

Snakemake's locks keep two live runs from wanting the same output. So an open attempt that makes
an output we want is an orphan, wherever its run was and whether or not that run could say so.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from ..model.attempts import AttemptRecord, Cause
from ..model.job import JobSpec
from ..slurm.client import Slurm
from ..slurm.values import ENDED
from ..store import runs
from ..store.journal import Journal, JournalEntry
from .attempt import Allocation, Attempt, AttemptState, Pack, SlurmJob
from .events import EndEvent
from .poller import match_rows


class Way(Enum):
    SUBMIT = auto()
    ADOPT = auto()
    ALREADY_DONE = auto()
    CANCEL = auto()  # then ask again
    WAIT = auto()


class Decision(NamedTuple):
    way: Way
    attempts: tuple[Attempt, ...] = ()  # the earlier ones that it is about
    done: tuple[str, ...] = ()  # for a group to be submitted: what it need not make again


class Adoption:
    def __init__(self, journals: Iterable[Journal], dead: Collection[str], began: float) -> None:
        """`dead` are the runs that are known to be over. This one `began` reading the DAG then."""
        self._began = began
        self._by_output: dict[str, list[Attempt]] = {}
        self._succeeded: set[Attempt] = set()  # too late for Snakemake to have seen its outputs
        self.of_dead_runs: list[Attempt] = []
        self.unknown: list[Attempt] = []  # their entries are damaged, so they may make anything
        for journal in journals:
            for attempt in _attempts_in(journal):
                if journal.run_id in dead:
                    self.of_dead_runs.append(attempt)
                if not attempt.entry.definitions:
                    self.unknown.append(attempt)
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
        if unknown := tuple(old for old in self.unknown if not old.is_over):
            return Decision(Way.WAIT, unknown)
        earlier = self.making(job.definitions)
        same = [old for old in earlier if _is_unchanged(old.entry, job)]
        live = tuple(old for old in earlier if not old.is_over)
        if not live:
            # Another Snakemake may have dealt the members into other groups.
            good = tuple(old for old in same if old in self._succeeded)
            done = tuple(key for key in job.definitions if any(_makes(old, key) for old in good))
            whole = bool(done) and len(done) == len(job.definitions)
            return Decision(Way.ALREADY_DONE if whole else Way.SUBMIT, good, done)
        free = [
            old
            for old in live
            if old.allocation.was_alive and old.state is AttemptState.SUBMITTED
            if old not in adopted
        ]
        if changed := tuple(old for old in free if old not in same):
            return Decision(Way.CANCEL, changed)
        whole = len(live) == 1 and all(_makes(live[0], key) for key in job.definitions)
        return Decision(Way.ADOPT if whole and free else Way.WAIT, live)


def cancel_runs(state: Path, slurm: Slurm) -> list[str]:
    """Cancel the jobs of all of this folder's runs, and return their ids. Raises CommandError."""
    by_cluster: dict[str | None, list[SlurmJob]] = {}
    for journal in runs.journals(state):
        ended = journal.finished()
        for attempt in list(_attempts_in(journal)):
            job, token = attempt.allocation.job, attempt.entry.token
            jobs = by_cluster.setdefault(job.cluster, [])
            jobs.append(job)
            if journal.spool.withdraw(token):
                journal.opened([replace(attempt.entry, cancelled=True)])
            elif token not in ended:
                jobs.append(replace(job, slurm_id=attempt.disown()))
    cancelled: list[str] = []
    for cluster, jobs in by_cluster.items():
        listed = filter(None, match_rows(jobs, slurm.queue(cluster)).values())
        live = sorted({status.slurm_id for status in listed if status.state not in ENDED})
        slurm.cancel(live, cluster)
        cancelled += live
    return cancelled


def unfinished_outputs(state: Path) -> tuple[set[str], set[str]]:
    """What earlier runs' jobs may still be writing; and what they may have left half made."""
    live: set[str] = set()
    doubtful: set[str] = set()
    for copied in (False, True):
        for journal in runs.journals(state, copied=copied):
            ended = journal.finished()
            for entry in journal.open_entries():
                over = copied or entry.cancelled or entry.token in ended
                (doubtful if over else live).update(entry.outputs)
    return live, doubtful


def _attempts_in(journal: Journal) -> Iterator[Attempt]:
    allocations: dict[str, Allocation] = {}
    for entry in journal.open_entries():
        token = entry.pack or entry.token
        if token not in allocations:
            where = (entry.name, entry.task, entry.slurm_id, entry.cluster, entry.submitted)
            allocations[token] = Allocation(
                *(journal, entry.request, [], token, SlurmJob(*where, inherited=True)),
                pack=Pack(open=False, entry=entry) if entry.pack else None,
            )
        yield allocations[token].add(entry)


def _makes(attempt: Attempt, output: str) -> bool:
    return output in attempt.entry.definitions


def _is_unchanged(entry: JournalEntry, job: JobSpec) -> bool:
    """Whether the old attempt does what the new job would, as far as they overlap."""
    outside = (mtime for path, mtime in job.inputs.items() if path not in entry.definitions)
    # Inputs of members that the old group did not have say nothing about it.
    covers = job.definitions.keys() <= entry.definitions.keys()
    newest_input = entry.newest_input if covers else max(entry.newest_input, entry.submitted)
    return (
        not entry.cancelled
        and job.unchanged(entry.definitions)
        and max(outside, default=0.0) <= newest_input
    )
