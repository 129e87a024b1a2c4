"""Following, cancelling and telling of the jobs that earlier runs left behind."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from ..jobstep import nfs
from ..model.attempts import AttemptRecord, Cause
from ..model.job import JobSpec
from ..slurm.values import State
from ..store.journal import JournalEntry
from ..store.ledger import Ledger
from ..tracking.adoption import Adoption, Decision, Way, is_same_job
from ..tracking.attempt import Attempt, AttemptState, Seen, unstarted
from ..tracking.events import EndEvent
from ..tracking.tracker import Tracker
from .messages import Messages
from .wording import name_attempts


@dataclass(frozen=True, slots=True)
class RunStart:
    time: float  # before Snakemake looked at any file
    is_resume: bool = False  # --rerun-incomplete
    ledger: Ledger | None = None  # if the run is one controller's part of an `oomaware submit`


class EarlierRuns:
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
        """Attempts that do something else than the job would are cancelled on the way."""
        self._adoption.claim_copies_of(job)
        self.want(job.definitions)
        while (decision := self._adoption.decide(job, adopted)).way is Way.CANCEL:
            for old in decision.attempts:
                self._cancel(old)
        if decision.way is Way.WAIT:
            for old in decision.attempts:
                self._explain_wait(old)
        return decision

    def adoptable(self) -> list[Attempt]:
        """An id that SLURM has not confirmed is left out: it may be another job's by now."""
        return [old for old in self._wanted if old.allocation.was_alive and not old.is_over]

    def maybe_alive(self) -> list[Attempt]:
        known = dict.fromkeys(
            [*self._adoption.of_dead_runs, *self._adoption.unknown, *self._wanted]
        )
        return [
            old
            for old in known
            if not (old.is_over or old.allocation.verdict or old.allocation.seen is Seen.ENDED)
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
