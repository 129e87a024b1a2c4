"""Asking SLURM about all jobs at once, what follows from each answer, and cancelling in batches.

The engine never waits: SLURM's commands run beside it, and a pause is a due time.
"""

import math
import shlex
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from ..model.attempts import SlurmStatus
from ..slurm.answers import ENDED, State, split_id
from ..slurm.client import CommandError, Slurm, on
from .states import Allocation, AttemptState, Notice, Seen, SlurmJob

_T = TypeVar("_T")


class Background(Protocol):
    def start(self, call: Callable[[], _T]) -> Future[_T]: ...


@dataclass(frozen=True)
class Threads:
    """A thread for each call. Unlike a pool's, one that hangs does not keep Python from exiting."""

    on_answer: Callable[[], None] = lambda: None

    def start(self, call: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()

        def work() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            self.on_answer()

        threading.Thread(target=work, name="oomaware", daemon=True).start()
        return future


@dataclass(slots=True)
class Backoff:
    """Pauses that double after each failure."""

    first_s: float
    longest_s: float
    failures: int = 0
    until: float = 0.0

    def failed(self, now: float) -> None:
        self.until = now + min(self.longest_s, self.first_s * 2 ** min(self.failures, 16))
        self.failures += 1

    def reset(self) -> None:
        self.failures, self.until = 0, 0.0


@dataclass(frozen=True, slots=True)
class Timing:
    """The intervals and time-outs of tracking, in seconds."""

    poll: float = 20.0
    poll_gap: float = 2.0  # between polls that an attempt is waiting for
    lost_after: float = 60.0
    between_pulses: float = 45.0  # a running job is never silent for longer
    late_verdict: float = 5.0
    dying_node: float = 35.0  # SLURM reports NODE_FAIL at once; processes get KillWait
    second_look: float = 4.0  # a lasting reason can be a glitch of a restarting controller
    late_accounting: float = 60.0  # for the steps of a job that has ended
    late_arrival: float = 15.0  # of a job whose sbatch gave no clear answer


@dataclass(slots=True)
class PollResult:
    """What one poll has found. Jobs on a cluster that did not answer are left out."""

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
        self._call: Future[PollResult] | None = None
        self.given_up: set[str] = set()  # names of submissions that may yet arrive

    @property
    def accounting_down(self) -> bool:
        return self._accounting_outage.failures > 0

    @property
    def controller_down(self) -> bool:
        return self._outage.failures > 0

    def expect(self, now: float) -> None:
        """Make sure that a poll comes within the regular interval."""
        self._due = min(self._due, now + self._timing.poll)

    def hasten(self, now: float, *, news: bool = True) -> None:
        """Poll early. Without news, each early poll waits twice as long as the one before."""
        self._gap = self._timing.poll_gap if news else min(self._timing.poll, 2 * self._gap)
        self._due = min(self._due, max(now + self._timing.poll_gap / 4, self._last + self._gap))

    def is_due(self, now: float) -> bool:
        return self._call is None and now >= max(self._due, self._outage.until)

    def ask(self, jobs: Collection[SlurmJob], with_steps: set[SlurmJob], now: float) -> None:
        """Start a poll. sacct is asked about jobs that squeue lacks, and ended `with_steps`."""
        self._last, self._due = now, math.inf
        if jobs:
            accounting = self._use_accounting and now >= self._accounting_outage.until
            query = partial(
                _query, self._slurm, jobs, with_steps, set(self.given_up), accounting, now
            )
            self._call = self._background.start(query)

    def collect(self, now: float) -> Iterator[PollResult | Notice]:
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
) -> PollResult:
    """Ask squeue and sacct. Runs in a thread, so it touches nothing that the engine changes."""
    answer = PollResult(now)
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


def _recorded(slurm: Slurm, jobs: list[SlurmJob], answer: PollResult) -> dict[str, SlurmStatus]:
    ids, since = [job.slurm_id for job in jobs], min(job.submitted for job in jobs)
    try:
        rows = slurm.accounting(ids, jobs[0].cluster, since)
    except CommandError as error:
        answer.accounting_error = error
        return {}
    answer.accounting_answered = True
    return {row.slurm_id: row for row in rows}


class Move(Enum):
    """What to do about an allocation after a poll."""

    WAIT = auto()
    LOOK_AGAIN = auto()  # sooner than the next regular poll
    CANCEL_FOR_OOM = auto()  # SLURM has seen a step run out, and the job goes on
    GIVE_UP_PENDING = auto()  # it can never start
    GIVE_UP_LOOKING = auto()  # sbatch gave no id, and the job has not turned up
    AWAIT_VERDICT = auto()  # it has ended, but its Verdict may yet show
    END = auto()


def seen_as(status: SlurmStatus | None, objection: str) -> Seen:
    if status is None:
        return Seen.ABSENT
    if status.state in ENDED:
        return Seen.ENDED
    return Seen.STUCK if objection else Seen.ALIVE


def after_poll(allocation: Allocation, asked: float, timing: Timing, patience: float) -> Move:
    """Decide what follows a poll. `patience` multiplies the wait before a missing job is lost."""
    status, waited = allocation.status, asked - allocation.since
    over = allocation.seen in (Seen.ENDED, Seen.ABSENT)
    if over and allocation.awaits_steps and waited < timing.late_accounting:
        return Move.LOOK_AGAIN
    if allocation.seen is Seen.ENDED:
        return Move.END if allocation.final_verdict else Move.AWAIT_VERDICT
    if status is None:
        silence = timing.between_pulses if allocation.last_heard else 0
        if allocation.final_verdict or waited >= max(timing.lost_after * patience, silence):
            return Move.END
        if allocation.job.slurm_id:
            return Move.WAIT
        return Move.GIVE_UP_LOOKING if waited >= timing.late_arrival else Move.LOOK_AGAIN
    if allocation.seen is Seen.STUCK:
        return Move.GIVE_UP_PENDING if waited >= timing.second_look else Move.LOOK_AGAIN
    cancelling = any(attempt.state is AttemptState.CANCELLING for attempt in allocation.attempts)
    if allocation.final_verdict or cancelling or status.state == State.COMPLETING:
        return Move.LOOK_AGAIN
    ignored = any(attempt.entry.ignore_oom for attempt in allocation.attempts)
    if status.step_oom and status.state == State.RUNNING and not ignored:
        return Move.CANCEL_FOR_OOM
    return Move.WAIT


def verdict_overdue(allocation: Allocation, now: float, timing: Timing) -> bool:
    """Whether to stop waiting for the Verdict of an allocation that SLURM says has ended."""
    node_failed = allocation.status is not None and allocation.status.state == State.NODE_FAIL
    return now - allocation.since >= (timing.dying_node if node_failed else timing.late_verdict)


class _Target(NamedTuple):
    cluster: str | None
    slurm_id: str
    name: str  # only without an id. scancel ANDs the two, so each name needs a call of its own


class Canceller:
    def __init__(self, slurm: Slurm, background: Background) -> None:
        self._slurm, self._background = slurm, background
        self._targets: set[_Target] = set()
        self._call: Future[set[_Target]] | None = None
        self._backoff = Backoff(first_s=5, longest_s=60)
        # Jobs that failed for us before SLURM was done with them. Some sites requeue those.
        self.if_requeued: dict[SlurmJob, None] = {}

    def add(self, job: SlurmJob) -> None:
        self._targets.add(_Target(job.cluster, job.slurm_id, "" if job.slurm_id else job.name))

    def cancel_requeued(self, answer: PollResult) -> None:
        for job in [job for job in self.if_requeued if job in answer.statuses]:
            status = answer.statuses[job]
            alive = status is not None and status.state not in ENDED
            if status and alive and status.restarts <= job.restart:
                continue
            if alive:
                self.add(job)
            del self.if_requeued[job]

    def step(self, now: float) -> None:
        if self._call and self._call.done():
            if self._collect():
                self._backoff.failed(now)
            else:
                self._backoff.reset()
        if self._call is None and now >= self._backoff.until:
            self._start()

    def flush(self) -> list[str]:
        """Try once more, and wait. Return the commands that would cancel what is left."""
        self._collect()
        self._start()
        self._collect()
        calls = [[*on(cluster), *ids] for cluster, ids in _ids(self._targets).items()]
        calls += [[*on(t.cluster), "--me", f"--name={t.name}"] for t in self._targets if t.name]
        return [shlex.join(["scancel", *call]) for call in calls]

    def _start(self) -> None:
        if self._targets:
            self._call = self._background.start(partial(_cancel, self._slurm, self._targets))
            self._targets = set()

    def _collect(self) -> bool:
        """True if the call has left something to cancel."""
        left, self._call = self._call.result() if self._call else set(), None
        self._targets |= left
        return bool(left)


def _cancel(slurm: Slurm, targets: set[_Target]) -> set[_Target]:
    """Call scancel. Return the targets that could not be cancelled."""
    left = set(targets)
    with suppress(CommandError):
        for cluster, ids in _ids(targets).items():
            slurm.cancel(ids, cluster)
            left -= {_Target(cluster, slurm_id, "") for slurm_id in ids}
        for target in sorted(left, key=str):
            slurm.cancel_named(target.name, target.cluster)
            left.remove(target)
    return left


def _ids(targets: set[_Target]) -> dict[str | None, list[str]]:
    ids: dict[str | None, list[str]] = {}
    for target in sorted(targets, key=lambda target: (target.cluster or "", target.slurm_id)):
        if target.slurm_id:
            ids.setdefault(target.cluster, []).append(target.slurm_id)
    return ids
