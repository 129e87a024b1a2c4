"""Jobs that an earlier run in this folder left behind, and what they mean for this run's jobs.

Snakemake's locks keep two live runs from wanting the same output. So an open attempt that makes
an output we want is an orphan, wherever its run was and whether or not that run could say so.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from ..model.job import Definition, JobSpec
from ..slurm.client import Slurm
from ..slurm.values import ENDED
from ..store import runs
from ..store.journal import Journal, JournalEntry
from .attempt import Allocation, Attempt, AttemptState, Pack, SlurmJob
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
    def __init__(
        self, journals: Iterable[Journal], dead: Collection[str], elsewhere: Collection[str] = ()
    ) -> None:
        """`dead` are the runs that are known to be over. Those `elsewhere` may be over or not."""
        self._by_output: dict[str, list[Attempt]] = {}
        # No lock covers a job without outputs, so its run may be alive.
        self._perhaps_orphans: dict[str, list[Attempt]] = {}
        self.succeeded: set[Attempt] = set()  # and may stand for a job that is to run
        self.attempts: list[Attempt] = []
        self.of_dead_runs: list[Attempt] = []
        self.unknown: list[Attempt] = []  # their entries are damaged, so they may make anything
        for journal in journals:
            for attempt in _attempts_in(journal):
                self.attempts.append(attempt)
                if journal.run_id in dead:
                    self.of_dead_runs.append(attempt)
                if not attempt.entry.definitions:
                    self.unknown.append(attempt)
                for key in attempt.entry.definitions:
                    if key in attempt.entry.outputs or journal.run_id in dead:
                        self._by_output.setdefault(key, []).append(attempt)
                    elif journal.run_id in elsewhere:
                        self._perhaps_orphans.setdefault(key, []).append(attempt)

    def making(self, outputs: Iterable[str]) -> list[Attempt]:
        found = (attempt for output in outputs for attempt in self._by_output.get(output, ()))
        return list(dict.fromkeys(found))

    def claim_copies_of(self, job: JobSpec) -> None:
        """Take over the very same job from a run on another host, rather than run it twice."""
        for key in job.definitions:
            for attempt in self._perhaps_orphans.pop(key, ()):
                if is_same_job(attempt.entry, job):
                    self._by_output.setdefault(key, []).append(attempt)

    def decide(self, job: JobSpec, adopted: Collection[Attempt]) -> Decision:
        if unknown := tuple(old for old in self.unknown if not old.is_over):
            return Decision(Way.WAIT, unknown)
        earlier = self.making(job.definitions)
        same = [old for old in earlier if is_same_job(old.entry, job)]
        live = tuple(old for old in earlier if not old.is_over)
        if not live:
            # Another Snakemake may have dealt the members into other groups.
            good = tuple(old for old in same if old in self.succeeded)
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
    spares: set[str] = set()
    for journal in runs.journals(state):
        ended = journal.finished()
        for attempt in list(_attempts_in(journal)):
            job, token = attempt.allocation.job, attempt.entry.token
            jobs = by_cluster.setdefault(job.cluster, [])
            jobs.append(job)
            if spare := attempt.allocation.spare():
                jobs.append(spare)
                spares.add(spare.slurm_id)
            if journal.spool.withdraw(token):
                journal.opened([replace(attempt.entry, cancelled=True)])
            elif token not in ended:
                jobs.append(replace(job, slurm_id=attempt.disown()))
    cancelled: list[str] = []
    for cluster, jobs in by_cluster.items():
        listed = filter(None, match_rows(jobs, slurm.queue(cluster)).values())
        live = sorted({status.slurm_id for status in listed if status.state not in ENDED})
        slurm.cancel(live, cluster)
        cancelled += [slurm_id for slurm_id in live if slurm_id not in spares]
    return cancelled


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


def is_same_job(entry: JournalEntry, job: JobSpec) -> bool:
    """Whether an earlier attempt provably does what this job would, as far as they overlap.

    A list that was made from a set has another order in each process. So a new order is no
    change, but only while nothing else that could have caused it has changed.
    """
    for key in job.definitions.keys() & entry.definitions.keys():
        old, new = Definition.parse(entry.definitions[key]), Definition.parse(job.definitions[key])
        reordered = old.unordered == new.unordered and old.causes == new.causes
        if not (old.ordered == new.ordered or reordered) or new.forced_by not in (
            "",
            old.forced_by,
        ):
            return False
    outside = (mtime for path, mtime in job.inputs.items() if path not in entry.definitions)
    # Inputs of members that the old group did not have say nothing about it.
    covers = job.definitions.keys() <= entry.definitions.keys()
    newest_input = entry.newest_input if covers else max(entry.newest_input, entry.submitted)
    return not entry.cancelled and max(outside, default=0.0) <= newest_input
