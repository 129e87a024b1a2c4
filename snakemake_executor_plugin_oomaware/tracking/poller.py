"""Asking SLURM about all jobs at once, as seldom as will do."""

import math
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from ..model.attempts import SlurmStatus
from ..slurm.client import Slurm
from ..slurm.commands import CommandError
from ..slurm.values import ENDED, split_id
from .attempt import SlurmJob
from .background import Background, Backoff
from .events import Notice
from .moves import Timing


@dataclass(slots=True)
class Answer:
    """Jobs on a cluster that did not answer are left out."""

    asked: float
    statuses: dict[SlurmJob, SlurmStatus | None] = field(default_factory=dict)  # None: absent
    gaps: set[SlurmJob] = field(default_factory=set)  # absent tasks of arrays that SLURM knows
    accounted: set[SlurmJob] = field(default_factory=set)  # sacct has their end, and so their steps
    strays: list[tuple[str | None, SlurmStatus]] = field(default_factory=list)
    queue_error: CommandError | None = None
    accounting_error: CommandError | None = None
    accounting_answered: bool = False


class Poller:
    def __init__(
        self, slurm: Slurm, background: Background, timing: Timing, *, use_accounting: bool
    ) -> None:
        self._slurm, self._background, self._timing = slurm, background, timing
        self._use_accounting = use_accounting
        self._outage = Backoff(min(10.0, timing.poll), max(60.0, timing.poll))
        self._accounting_outage = Backoff(min(10.0, timing.poll), 60.0)
        self._last, self._due, self._gap = -math.inf, math.inf, timing.poll_gap
        self._call: Future[Answer] | None = None
        self.given_up: set[str] = set()  # names of submissions that may yet arrive

    @property
    def accounting_down(self) -> bool:
        return self._accounting_outage.failures > 0

    @property
    def controller_down(self) -> bool:
        return self._outage.failures > 0

    def expect(self, now: float) -> None:
        """There is something to watch."""
        self._due = min(self._due, now + self._timing.poll)

    def hasten(self, now: float, *, news: bool = True) -> None:
        """Poll early. Without news, each early poll waits twice as long as the one before."""
        self._gap = self._timing.poll_gap if news else min(self._timing.poll, 2 * self._gap)
        self._due = min(self._due, max(now + self._timing.poll_gap / 4, self._last + self._gap))

    def is_due(self, now: float) -> bool:
        return self._call is None and now >= max(self._due, self._outage.until)

    def ask(self, jobs: Collection[SlurmJob], with_steps: set[SlurmJob], now: float) -> None:
        """sacct is asked about the jobs that squeue lacks, and about ended ones `with_steps`."""
        self._last, self._due = now, math.inf
        if jobs:
            accounting = self._use_accounting and now >= self._accounting_outage.until
            query = partial(
                _query, self._slurm, jobs, with_steps, set(self.given_up), accounting, now
            )
            self._call = self._background.start(query)

    def collect(self, now: float) -> Iterator[Answer | Notice]:
        if self._call is None or not self._call.done():
            return
        answer, self._call = self._call.result(), None
        self._last = now
        self.expect(now)
        if error := answer.queue_error:
            if not self.controller_down:
                yield Notice(
                    f"SLURM does not answer ({error}). The jobs are kept, and asked for again."
                )
            self._outage.failed(now)
            self._due = self._outage.until
        else:
            self._outage.reset()
        if error := answer.accounting_error:
            if not self.accounting_down:
                yield Notice(f"SLURM's accounting does not answer ({error}). Going on without it.")
            self._accounting_outage.failed(now)
        elif answer.accounting_answered:
            self._accounting_outage.reset()
        yield answer


def _query(
    slurm: Slurm,
    jobs: Collection[SlurmJob],
    with_steps: set[SlurmJob],
    given_up: set[str],
    accounting: bool,
    now: float,
) -> Answer:
    """Runs in the background, and so touches nothing that the engine may change."""
    answer = Answer(now)
    for cluster in {job.cluster for job in jobs}:
        try:
            rows = slurm.queue(cluster)
        except CommandError as error:
            answer.queue_error = error
            continue
        answer.strays += [(cluster, row) for row in rows if row.name in given_up]
        statuses = match_rows([job for job in jobs if job.cluster == cluster], rows)
        absent = [job for job, status in statuses.items() if status is None and job.slurm_id]
        ended = {
            job: status
            for job in with_steps
            if (status := statuses.get(job)) and status.state in ENDED and job.slurm_id
        }
        if asked := [*absent, *ended]:
            recorded = _recorded(slurm, asked, answer) if accounting else {}
            for job in asked:
                if (row := recorded.get(job.slurm_id)) and row.state in ENDED:
                    answer.accounted.add(job)
                    if status := ended.get(job):
                        step_oom = status.step_oom or row.step_oom
                        statuses[job] = replace(status, step_oom=step_oom, reason=row.reason)
            arrays = {split_id(row.slurm_id)[0] for row in (*rows, *recorded.values())}
            for job in absent:
                if row := recorded.get(job.slurm_id):
                    # The database lags, so of a job that squeue lacks only an end is news.
                    statuses[job] = row if row.state in ENDED else None
                elif job.task is not None and split_id(job.slurm_id)[0] in arrays:
                    answer.gaps.add(job)
        answer.statuses |= statuses
    return answer


def match_rows(jobs: list[SlurmJob], rows: list[SlurmStatus]) -> dict[SlurmJob, SlurmStatus | None]:
    by_id = {row.slurm_id: row for row in rows}
    by_name = {(row.name, split_id(row.slurm_id)[1]): row for row in rows}

    def find(job: SlurmJob) -> SlurmStatus | None:
        if not job.slurm_id:
            return by_name.get((job.name, "" if job.task is None else str(job.task)))
        row = by_id.get(job.slurm_id)
        # An earlier run's id may be so old that SLURM has given it to another job since.
        return None if row and job.inherited and job.name not in ("", row.name) else row

    return {job: find(job) for job in jobs}


def _recorded(slurm: Slurm, jobs: list[SlurmJob], answer: Answer) -> dict[str, SlurmStatus]:
    ids, since = [job.slurm_id for job in jobs], min(job.submitted for job in jobs)
    try:
        rows = slurm.accounting(ids, jobs[0].cluster, since)
    except CommandError as error:
        answer.accounting_error = error
        return {}
    answer.accounting_answered = True
    return {row.slurm_id: row for row in rows}
