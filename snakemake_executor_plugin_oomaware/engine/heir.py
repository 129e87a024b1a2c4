"""Keeping a job from starting while a killed run's copy of it may still be out."""

from collections.abc import Callable, Collection
from enum import Enum, auto

from ..model.attempts import AttemptRecord, Cause
from ..tracking.attempt import Attempt
from ..tracking.inheritance import Inheritance, does_the_same
from ..tracking.tracker import Tracker
from .task import Task


class Way(Enum):
    SUBMIT = auto()
    ADOPT = auto()
    ALREADY_DONE = auto()
    WAIT = auto()


class Heir:
    def __init__(
        self, inheritance: Inheritance, tracker: Tracker, began: float, tell: Callable[[str], None]
    ) -> None:
        self._inheritance, self._tracker = inheritance, tracker
        self._began, self._tell = began, tell
        self._watched: set[Attempt] = set()
        self._wanted: set[Attempt] = set()
        self._taken: set[Attempt] = set()  # adopted or being cancelled
        self._explained: set[Attempt] = set()
        self._over: set[Attempt] = set()
        self._succeeded: set[Attempt] = set()  # too late for Snakemake to have seen its outputs

    def watch(self, wanted_outputs: Collection[str]) -> None:
        self._wanted.update(self._inheritance.making(wanted_outputs))
        self._follow([*self._wanted, *self._inheritance.of_dead_runs()])

    def way_for(self, task: Task) -> tuple[Way, Attempt | None]:
        view = task.view
        earlier = self._inheritance.making(view.definitions)
        self._wanted.update(earlier)
        self._follow(earlier)
        same = [old for old in earlier if does_the_same(old.entry, view.definitions, view.inputs)]
        for old in earlier:
            if old not in same and self._is_free(old):
                self._dismiss(old)
        live = [old for old in earlier if old not in self._over]
        if not live:
            done = next((old for old in same if old in self._succeeded), None)
            if done and task.plan.attempt == 1:  # a retry means that Snakemake found fault
                return Way.ALREADY_DONE, done
            return Way.SUBMIT, None
        if len(live) == 1 and live[0] in same and self._is_free(live[0]):
            self._taken.add(live[0])
            return Way.ADOPT, live[0]
        self._explain_wait(live)
        return Way.WAIT, None

    def ended(self, attempt: Attempt, record: AttemptRecord | None) -> None:
        self._over.add(attempt)
        in_our_time = attempt.seen_alive or (
            attempt.verdict and record and record.ended >= self._began
        )
        if record and record.outcome == Cause.SUCCESS and in_our_time:
            self._succeeded.add(attempt)

    def wants(self, attempt: Attempt) -> bool:
        """Whether this run would have adopted it, and so cancels it when interrupted."""
        return attempt in self._wanted and attempt.seen_alive

    def _is_free(self, old: Attempt) -> bool:
        """Known to be alive, and neither adopted nor being cancelled."""
        return old.seen_alive and old not in self._taken and old not in self._over

    def _explain_wait(self, live: list[Attempt]) -> None:
        for old in live:
            if old.status and old.status.state == "COMPLETING" and old not in self._explained:
                self._explained.add(old)
                self._tell(f"Waiting for SLURM job {old.entry.slurm_id} of an earlier run to end.")

    def _follow(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            if attempt not in self._watched:
                self._watched.add(attempt)
                self._tracker.add(attempt)

    def _dismiss(self, old: Attempt) -> None:
        self._taken.add(old)
        changed = f"rule {old.entry.job} has changed since"
        self._tell(
            f"Cancelling SLURM job {old.entry.slurm_id}, which an earlier run left behind: "
            f"{'that run was stopped' if old.entry.cancelled else changed}."
        )
        if self._tracker.recall(old):
            self._over.add(old)
        else:
            self._tracker.abort(old)
