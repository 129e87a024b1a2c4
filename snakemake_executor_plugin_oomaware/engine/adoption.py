"""Jobs that an earlier run in this folder left behind: adopted on proof, or else run again.

Snakemake's locks keep two live runs from wanting the same output. So an open attempt that makes
an output we want is an orphan, wherever its run was and whether or not that run could say so.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ..jobstep import nfs
from ..model.attempts import AttemptRecord, Cause
from ..model.job import Definition, JobSpec
from ..slurm.answers import State
from ..store.chains import Ledger
from ..store.journal import Journal, JournalEntry
from .messages import Messages, name_attempts
from .states import Allocation, Attempt, AttemptState, EndEvent, Seen, SlurmJob, unstarted
from .tracker import Tracker


class Action(Enum):
    SUBMIT = auto()
    ADOPT = auto()
    ALREADY_DONE = auto()
    CANCEL = auto()  # then ask again
    WAIT = auto()


class Decision(NamedTuple):
    action: Action
    attempts: tuple[Attempt, ...] = ()  # the earlier ones that it is about
    done: tuple[str, ...] = ()  # for a group to be submitted: what it need not make again


class Adoption:
    """Earlier runs' open attempts by what they make, and what follows for a job of this run."""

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
            for attempt in attempts_in(journal, journal.open_entries()):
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
            return Decision(Action.WAIT, unknown)
        earlier = self.making(job.definitions)
        same = [old for old in earlier if is_same_job(old.entry, job)]
        live = tuple(old for old in earlier if not old.is_over)
        if not live:
            # Another Snakemake may have dealt the members into other groups.
            good = tuple(old for old in same if old in self.succeeded)
            done = tuple(key for key in job.definitions if any(_makes(old, key) for old in good))
            whole = bool(done) and len(done) == len(job.definitions)
            return Decision(Action.ALREADY_DONE if whole else Action.SUBMIT, good, done)
        free = [
            old
            for old in live
            if old.allocation.was_alive and old.state is AttemptState.SUBMITTED
            if old not in adopted
        ]
        if changed := tuple(old for old in free if old not in same):
            return Decision(Action.CANCEL, changed)
        whole = len(live) == 1 and all(_makes(live[0], key) for key in job.definitions)
        return Decision(Action.ADOPT if whole and free else Action.WAIT, live)


def attempts_in(journal: Journal, entries: Iterable[JournalEntry]) -> Iterator[Attempt]:
    allocations: dict[str, Allocation] = {}
    for entry in entries:
        token = entry.allocation_token
        if token not in allocations:
            where = (entry.name, entry.task, entry.slurm_id, entry.cluster, entry.submitted)
            allocations[token] = Allocation(
                *(journal, entry.request, entry.job, entry.allocation_log_dir),
                token=token,
                job=SlurmJob(*where, inherited=True),
                staged_log=entry.staged_log,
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


@dataclass(frozen=True, slots=True)
class RunStart:
    time: float  # before Snakemake looked at any file
    is_resume: bool = False  # --rerun-incomplete
    ledger: Ledger | None = None  # if the run is one controller's part of an `oomaware submit`


class EarlierRuns:
    """Carries out what `Adoption` decides: it tracks, cancels or waits for earlier attempts."""

    def __init__(
        self, adoption: Adoption, tracker: Tracker, messages: Messages, start: RunStart
    ) -> None:
        self._adoption, self._tracker, self._messages = adoption, tracker, messages
        self._start = start
        self._wanted: dict[Attempt, None] = {}  # they make what this run needs
        self.made: set[str] = set()  # the outputs of those that have succeeded
        self.ran_out: dict[str, Mapping[str, int]] = {}  # those of OOMs, with the Verdict's sizes
        self._follow([*adoption.of_dead_runs, *adoption.unknown])

    def unsettled(self, outputs: Collection[str]) -> list[Attempt]:
        """Follow the attempts that make these. Return those not yet known to be alive or over."""
        self._follow(attempts := self._adoption.making(outputs))
        unsettled = [old for old in attempts if not (old.is_over or old.allocation.was_alive)]
        for old in unsettled:
            self._explain_wait(old)
        return unsettled

    def sort_outputs(self, is_marked: Callable[[str], bool]) -> tuple[set[str], set[str]]:
        """What earlier attempts may yet write, and what they are done with.

        Each is marked as incomplete from its submission until someone has made it. So a waiting
        attempt whose marks are gone is needless, and is withdrawn.
        """
        writing: set[str] = set()
        ended: set[str] = set()
        waiting = set(unstarted([old for old in self._adoption.attempts if not old.is_over]))
        for old in self._adoption.attempts:
            outputs, alive = old.entry.outputs, old.allocation.was_alive and not old.is_over
            marked = not old.is_over and any(map(is_marked, outputs))
            needless = not marked and outputs and all(map(os.path.lexists, outputs))
            if alive and old in waiting and needless and self._tracker.withdraw(old):
                alive = False
            goes_on = (alive or marked) and not (old.is_over or old.entry.cancelled)
            (writing if goes_on else ended).update(outputs)
        return writing, ended - writing

    def ended(self, end: EndEvent, record: AttemptRecord) -> None:
        old, start = end.attempt, self._start
        if record.outcome == Cause.OOM and end.verdict:
            self.ran_out |= dict.fromkeys(old.entry.outputs, end.verdict.sizes or {})
        if record.outcome != Cause.SUCCESS:
            return
        self.made.update(old.entry.definitions)
        if old.allocation.was_alive or (end.verdict and record.ended >= start.time):
            stands = True  # it ended too late for Snakemake to have seen its outputs
        elif old.entry.outputs:  # Snakemake has, and if it wants them again it has its reasons
            nfs.renew(old.entry.outputs)
            stands = bool(start.ledger) and all(map(os.path.lexists, old.entry.outputs))
        else:
            stands = start.is_resume
        if stands:
            self._adoption.succeeded.add(old)

    def setback(self, job: JobSpec) -> tuple[JournalEntry, AttemptRecord] | None:
        """The job's last attempt, if that failed under an earlier controller of this `submit`."""
        failures = self._start.ledger.failures if self._start.ledger else {}
        for last in filter(None, map(failures.get, job.definitions)):
            if last.entry and last.record and is_same_job(last.entry, job):
                return last.entry, last.record
        return None

    def want(self, outputs: Collection[str]) -> list[Attempt]:
        """Follow the attempts that make these, and return those that are not over."""
        attempts = self._adoption.making(outputs)
        self._wanted |= dict.fromkeys(attempts)
        self._follow(attempts)
        return [attempt for attempt in attempts if not attempt.is_over]

    def decide(self, job: JobSpec, adopted: Collection[Attempt]) -> Decision:
        """Decide how to start the job, and cancel earlier attempts at a changed version of it."""
        self._adoption.claim_copies_of(job)
        self.want(job.definitions)
        while (decision := self._adoption.decide(job, adopted)).action is Action.CANCEL:
            for old in decision.attempts:
                self._cancel(old)
        if decision.action is Action.WAIT:
            for old in decision.attempts:
                self._explain_wait(old)
        return decision

    def adoptable(self) -> list[Attempt]:
        """Live attempts that this run wants. SLURM must have confirmed the id, as ids recur."""
        return [old for old in self._wanted if old.allocation.was_alive and not old.is_over]

    def maybe_alive(self) -> list[Attempt]:
        known = dict.fromkeys(
            [*self._adoption.of_dead_runs, *self._adoption.unknown, *self._wanted]
        )
        return [
            old
            for old in known
            if not (
                old.is_over or old.allocation.final_verdict or old.allocation.seen is Seen.ENDED
            )
        ]

    def _follow(self, attempts: Iterable[Attempt]) -> None:
        for old in attempts:
            if old.state is AttemptState.QUEUED:
                self._tracker.follow(old.allocation)

    def _cancel(self, old: Attempt) -> None:
        changed = f"rule {old.entry.job} is forced, or has changed since"
        self._messages.info(
            f"Cancelling SLURM job {old.entry.slurm_id}, which an earlier run left behind: "
            f"{'that run was stopped' if old.entry.cancelled else changed}."
        )
        if not self._tracker.withdraw(old):
            self._tracker.cancel(old)

    def _explain_wait(self, old: Attempt) -> None:
        allocation = old.allocation
        run_id = allocation.journal.run_id
        if not old.entry.definitions:
            self._messages.warn_once(
                f"Can't tell what the jobs of run {run_id} are making, as its journal is damaged. "
                "Nothing is submitted until they have ended."
            )
        elif not (allocation.status or self._tracker.slurm_answers):
            self._messages.warn_once(
                f"Can't tell whether the jobs of run {run_id} are still alive. They are not "
                "submitted again until SLURM answers."
            )
        elif (
            allocation.status
            and allocation.seen is not Seen.ENDED
            and (allocation.status.state == State.COMPLETING or old.state is AttemptState.SUBMITTED)
        ):
            self._messages.warn_once(
                f"Waiting for SLURM job {name_attempts([old])} of an earlier run to end."
            )
