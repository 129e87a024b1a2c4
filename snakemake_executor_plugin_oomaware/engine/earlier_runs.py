"""Following, cancelling and telling of the jobs that earlier runs left behind."""

from collections.abc import Collection, Iterable

from ..model.job import JobSpec
from ..slurm.values import State
from ..tracking.adoption import Adoption, Decision, Way
from ..tracking.attempt import Attempt, AttemptState, Seen
from ..tracking.tracker import Tracker
from .messages import Messages
from .wording import name_attempts


class EarlierRuns:
    def __init__(self, adoption: Adoption, tracker: Tracker, messages: Messages) -> None:
        self.adoption, self._tracker, self._messages = adoption, tracker, messages
        self._wanted: dict[Attempt, None] = {}  # they make what this run needs
        self._follow([*adoption.of_dead_runs, *adoption.unknown])

    def want(self, outputs: Collection[str]) -> list[Attempt]:
        """Follow the attempts that make these, and return those that are not over."""
        attempts = self.adoption.making(outputs)
        self._wanted |= dict.fromkeys(attempts)
        self._follow(attempts)
        return [attempt for attempt in attempts if not attempt.is_over]

    def decide(self, job: JobSpec, adopted: Collection[Attempt]) -> Decision:
        """Attempts that do something else than the job would are cancelled on the way."""
        self.want(job.definitions)
        while (decision := self.adoption.decide(job, adopted)).way is Way.CANCEL:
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
        known = dict.fromkeys([*self.adoption.of_dead_runs, *self.adoption.unknown, *self._wanted])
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
        changed = f"rule {old.entry.job} has changed since"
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
        elif allocation.status and (
            allocation.status.state == State.COMPLETING or old.state is AttemptState.SUBMITTED
        ):
            self._messages.warn_once(
                f"Waiting for SLURM job {name_attempts([old])} of an earlier run to end."
            )
