"""Cancelling the spare task at the end of each job array, once it is no longer needed.

SLURM gives the id of the whole array to the task that starts last. A rule in that task would hit
all the others with `scancel $SLURM_JOB_ID`. So each array ends in a task that does nothing, and
that task stays in the queue until the real ones have started.
"""

from collections.abc import Iterator

from ..store.journal import Journal
from .attempt import Allocation, SlurmJob

_LOOK_EVERY_S = 1.0


class Spares:
    def __init__(self) -> None:
        self._arrays: dict[tuple[Journal, str], list[Allocation]] = {}  # by run and job name
        self._next_look = 0.0

    def watch(self, task: Allocation) -> None:
        if task.job.task is not None:
            self._arrays.setdefault((task.journal, task.job.name), []).append(task)

    def hasten(self) -> None:
        """Look at the next chance, so that a spare can share the scancel of its array's tasks."""
        self._next_look = 0.0

    def unneeded(self, now: float) -> Iterator[SlurmJob]:
        """Yield each spare once, when no task of its array waits any more."""
        if now < self._next_look:
            return
        self._next_look = now + _LOOK_EVERY_S
        journals = {journal for journal, _ in self._arrays}
        waiting = {journal: journal.spool.unclaimed() for journal in journals}
        for (journal, name), tasks in list(self._arrays.items()):
            if any(task.token in waiting[journal] for task in tasks):
                continue
            # An earlier run's id may be another job's by now, unless SLURM has confirmed it.
            known = (task for task in tasks if task.was_alive or not task.job.inherited)
            if spare := next(filter(None, map(Allocation.spare, known)), None):
                yield spare
            if spare or not any(task.attempts for task in tasks):
                del self._arrays[journal, name]
