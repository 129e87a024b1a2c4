"""Asking SLURM about all attempts at once, as seldom as will do."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from ..model.attempts import SlurmStatus
from ..slurm.client import Slurm
from ..slurm.commands import Abandoned, CommandError
from ..slurm.status import ENDED
from .attempt import Attempt, Backoff, unstarted
from .moves import Timing


@dataclass(slots=True)
class Poll:
    """Attempts on a cluster that did not answer are left out. None means absent."""

    statuses: dict[Attempt, SlurmStatus | None] = field(default_factory=dict)
    strays: list[tuple[str | None, SlurmStatus]] = field(default_factory=list)
    accounting_down: bool = False


class Poller:
    def __init__(
        self, slurm: Slurm, timing: Timing, warn: Callable[[str], None], *, use_accounting: bool
    ) -> None:
        self._slurm, self._timing, self._warn = slurm, timing, warn
        self._use_accounting = use_accounting
        self._outage = Backoff(first_s=min(10.0, timing.poll), longest_s=max(60.0, timing.poll))
        self._last = -math.inf
        self._due = math.inf
        self._gap = timing.poll_gap
        self._accounting_outage = Backoff(first_s=min(10.0, timing.poll), longest_s=60.0)
        self.given_up: set[str] = set()  # names of submissions that may yet arrive

    def expect(self, now: float) -> None:
        """There is something to watch."""
        self._due = min(self._due, now + self._timing.poll)

    def hasten(self, now: float, *, news: bool) -> None:
        """Poll early. Without news, each early poll waits twice as long as the one before."""
        self._gap = self._timing.poll_gap if news else min(self._timing.poll, 2 * self._gap)
        self._due = min(self._due, max(now + self._timing.poll_gap / 4, self._last + self._gap))

    def is_due(self, now: float) -> bool:
        return now >= max(self._due, self._outage.until)

    def rest(self) -> None:
        self._due = math.inf

    def poll(self, attempts: Collection[Attempt], clock: Callable[[], float]) -> Poll:
        by_cluster: dict[str | None, list[Attempt]] = {}
        for attempt in attempts:
            by_cluster.setdefault(attempt.entry.cluster, []).append(attempt)
        poll, failure = Poll(), None
        for cluster, theirs in by_cluster.items():
            try:
                self._ask(cluster, theirs, poll, clock)
            except Abandoned:
                return Poll()
            except CommandError as error:
                failure = error
        self._last = clock()
        self._due = self._last + self._timing.poll
        if failure is None:
            self._outage.succeeded()
            return poll
        if not self._outage.failing:
            self._warn(
                f"SLURM does not answer ({failure}). The jobs are kept, and asked for again."
            )
        self._outage.failed(self._last)
        self._due = self._outage.until
        return poll

    def _ask(
        self, cluster: str | None, attempts: list[Attempt], poll: Poll, clock: Callable[[], float]
    ) -> None:
        rows = self._slurm.queue(cluster)
        poll.strays += [(cluster, row) for row in rows if row.name in self.given_up]
        by_id = {row.slurm_id: row for row in rows}
        by_name = {(row.name, row.slurm_id.partition("_")[2]): row for row in rows}
        for attempt in attempts:
            entry = attempt.entry
            task = "" if entry.task is None else str(entry.task)
            row = by_id.get(entry.slurm_id) if entry.slurm_id else by_name.get((entry.name, task))
            # An earlier run's id may be so old that SLURM has given it to another job since.
            reused = row is not None and attempt.ticket is None and row.name != entry.name
            poll.statuses[attempt] = None if reused else row
        absent = [a for a in attempts if poll.statuses[a] is None and a.entry.slurm_id]
        if absent:
            recorded = self._recorded(cluster, absent, clock)
            poll.accounting_down |= self._accounting_outage.failing
            arrays = {slurm_id.partition("_")[0] for slurm_id in (*by_id, *recorded)}
            waiting = set(unstarted(absent))
            for attempt in absent:
                started = attempt not in waiting
                poll.statuses[attempt] = _explain_absence(attempt, recorded, arrays, started)

    def _recorded(
        self, cluster: str | None, absent: list[Attempt], clock: Callable[[], float]
    ) -> dict[str, SlurmStatus]:
        if not self._use_accounting or clock() < self._accounting_outage.until:
            return {}
        ids = [attempt.entry.slurm_id for attempt in absent]
        try:
            rows = self._slurm.accounting(ids, cluster, min(a.entry.submitted for a in absent))
        except Abandoned:
            raise
        except CommandError as error:
            if not self._accounting_outage.failing:
                self._warn(f"SLURM's accounting does not answer ({error}). Going on without it.")
            self._accounting_outage.failed(clock())
            return {}
        self._accounting_outage.succeeded()
        return {row.slurm_id: row for row in rows}


def _explain_absence(
    attempt: Attempt, recorded: dict[str, SlurmStatus], arrays: set[str], started: bool
) -> SlurmStatus | None:
    slurm_id = attempt.entry.slurm_id
    if row := recorded.get(slurm_id):
        # The database lags, so of a job that the controller has dropped only an end is news.
        return replace(row, restarts=attempt.restart) if row.state in ENDED else None
    array, _, task = slurm_id.partition("_")
    if task and array in arrays and not started:
        # A task that is cancelled before it starts may leave no record, only a gap in its array.
        return SlurmStatus(slurm_id, "CANCELLED")
    return None
