"""The queue in front of sbatch: alike jobs go as one array, and refusals are waited out.

SLURM gives the id of a whole array to the task that starts last. A rule in that task would hit
all the others with `scancel $SLURM_JOB_ID`. So each array ends in a spare task that does nothing.
"""

import itertools
import os
import re
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from ..model.advice import NO_LOG_FOLDER, NO_ORDERS
from ..model.attempts import Identity
from ..model.job import Request
from ..slurm.client import Slurm
from ..slurm.sbatch import Accepted, JobName, Refusal, Submission, Trouble, job_comment
from ..store.journal import Journal
from .poller import Background, Backoff
from .states import Allocation, Attempt, ClusterLimits, Notice, SlurmJob

_IDLE_TRIES = 4  # after a refusal that we don't understand, while SLURM has no job of ours
_SMALLEST_ARRAY = 3  # an array costs two calls: sbatch, and scancel for its spare task
_SPARES_CHECKED_EVERY_S = 1.0


class Answered(NamedTuple):
    """The submitter is done with an allocation: SLURM has it or may have it, unless refused."""

    allocation: Allocation
    refusal: str = ""


class _Kind(NamedTuple):
    """What the tasks of an array have in common."""

    rule: str
    name: str
    request: Request
    arrayable: bool


@dataclass(slots=True)
class _Queue:
    """Allocations that could share an array."""

    waiting: dict[Allocation, None] = field(default_factory=dict)
    portion: int | None = None  # how many to offer at once, after a refusal
    array_refused: bool = False  # and nothing was accepted since
    limited: bool = False  # even a single job was refused, so arrays as such are not the trouble
    idle_tries: Backoff = field(default_factory=lambda: Backoff(first_s=1, longest_s=30))


@dataclass(slots=True)
class _ArrayCap:
    """The largest array that the site takes, where that is less than it says.

    One refusal may be chance, and sets no cap. Each further one sets it for twice as long.
    """

    jobs: int = 0
    refusals: Backoff = field(default_factory=lambda: Backoff(first_s=60, longest_s=3600))

    def at(self, now: float) -> int | None:
        return self.jobs if self.refusals.failures > 1 and now < self.refusals.until else None

    def refused_above(self, jobs: int, now: float) -> None:
        self.jobs = jobs
        self.refusals.failed(now)

    def accepted(self, jobs: int) -> None:
        if jobs > max(self.jobs, 1):
            self.refusals.reset()


class Submitter:
    def __init__(
        self,
        slurm: Slurm,
        background: Background,
        journal: Journal,
        limits: ClusterLimits,
        job_name: JobName,
    ) -> None:
        self._slurm, self._background, self._journal = slurm, background, journal
        self._limits, self._job_name = limits, job_name
        self._queues: dict[_Kind, _Queue] = {}
        self._call: tuple[Future[Accepted | Refusal], _Kind, list[Allocation]] | None = None
        self._serial = itertools.count(1)
        self._backoff = Backoff(first_s=1, longest_s=30)
        self._busy = False  # the last refusal had nothing to do with the jobs
        self._array_cap = _ArrayCap()

    def add(self, allocation: Allocation) -> None:
        self._queues.setdefault(self._kind(allocation), _Queue()).waiting[allocation] = None

    def is_waiting(self, allocation: Allocation) -> bool:
        """Whether the allocation is queued here. False once its sbatch is under way."""
        queue = self._queues.get(self._kind(allocation))
        return queue is not None and allocation in queue.waiting

    def remove(self, allocation: Allocation) -> None:
        del self._queues[self._kind(allocation)].waiting[allocation]

    def issue_late(self, attempt: Attempt, now: float) -> None:
        """Add an attempt to an allocation that SLURM has already. Raises OSError."""
        allocation = attempt.allocation
        self._label(attempt, now)
        self._journal.opened([attempt.entry])  # first, as the companion may claim it at once
        self._write_tickets(allocation, [attempt])

    def job_ended(self, now: float) -> None:
        """Try sbatch again soon, since a limit on submitted jobs may now let another in."""
        if not self._busy:
            self._backoff.until = min(self._backoff.until, now + 1)

    def step(self, now: float, *, idle: bool) -> Iterator[Answered | Notice]:
        """Take sbatch's answer and start the next call. `idle`: SLURM has no job of ours."""
        if self._call and self._call[0].done():
            yield from self.collect(now, idle=idle)
        while self._call is None and (kind := self._next_kind(now)):
            if (queue := self._queues[kind]).waiting:
                yield from self._offer(kind, queue, now)
            else:
                del self._queues[kind]

    def collect(self, now: float, *, idle: bool) -> Iterator[Answered | Notice]:
        """Take sbatch's answer, and wait for it if need be."""
        if self._call is None:
            return
        (call, kind, batch), self._call = self._call, None
        reply, queue = call.result(), self._queues[kind]
        if isinstance(reply, Accepted):
            self._accepted(queue, batch, reply, now)
            yield from map(Answered, batch)
        elif reply.trouble is Trouble.UNCERTAIN:
            for allocation in batch if reply.exited_with_0 else ():
                allocation.said_instead_of_id = reply.words
            yield from map(Answered, batch)
            yield Notice(
                f"sbatch gave no clear answer ({reply.words}). "
                "Such jobs are looked for in the queue before they are submitted again."
            )
        else:
            withdrawn = dict.fromkeys(filter(self._withdraw, batch))
            yield from (Answered(running) for running in batch if running not in withdrawn)
            queue.waiting = withdrawn | queue.waiting
            yield from self._refused(kind, len(batch), reply, now, idle)

    def _next_kind(self, now: float) -> _Kind | None:
        """The queue to submit from next. Refusals of one don't hold up another that is untried."""
        paused = now < self._backoff.until
        due = (
            kind
            for kind, queue in self._queues.items()
            if not (paused and queue.limited) and now >= queue.idle_tries.until
        )
        return None if paused and self._busy else next(due, None)

    def _offer(self, kind: _Kind, queue: _Queue, now: float) -> Iterator[Answered]:
        beside_spare = self._limits.array_limit(kind.request) - 1
        limits = (len(queue.waiting), beside_spare, self._array_cap.at(now), queue.portion)
        size = min(each for each in limits if each is not None)
        array = kind.arrayable and size >= _SMALLEST_ARRAY
        batch = list(itertools.islice(queue.waiting, size if array else 1))
        submission, failed = self._prepare(batch, now), []
        self._journal.keep_whole()
        for allocation in batch:
            try:
                self._write_tickets(allocation, allocation.attempts)
            except OSError as error:
                failed.append(Answered(allocation, _unwritable(allocation, error)))
                del queue.waiting[allocation]
        if failed:  # the others stay queued, for an array without gaps
            for allocation in batch:
                self._withdraw(allocation)
            yield from failed
            return
        for allocation in batch:
            del queue.waiting[allocation]
        self._journal.opened([a.entry for allocation in batch for a in allocation.attempts])
        submit = partial(
            _submit, self._slurm, submission, self._journal.spool.folder, batch[0].proven
        )
        self._call = (self._background.start(submit), kind, batch)

    def _accepted(
        self, queue: _Queue, batch: list[Allocation], reply: Accepted, now: float
    ) -> None:
        for allocation in batch:
            task = "" if allocation.job.task is None else f"_{allocation.job.task}"
            allocation.identify(reply.slurm_id + task, reply.cluster)
        self._journal.identified([a.entry for allocation in batch for a in allocation.attempts])
        if queue.limited or self._busy:
            self._backoff.reset()
        self._busy = False
        queue.idle_tries.reset()
        self._array_cap.accepted(len(batch))
        if queue.limited:
            queue.portion = max(queue.portion or 0, 2 * len(batch), _SMALLEST_ARRAY)
        elif queue.array_refused:  # the jobs are fine, so it was the larger array that was not
            self._array_cap.refused_above(len(batch), now)
            queue.portion = None
        queue.array_refused = False

    def _refused(
        self, kind: _Kind, size: int, refusal: Refusal, now: float, idle: bool
    ) -> Iterator[Answered | Notice]:
        queue, trouble = self._queues[kind], refusal.trouble
        self._busy = trouble is Trouble.TRANSIENT
        queue.limited |= trouble is Trouble.TOO_MANY or (size == 1 and not self._busy)
        if size > 1 and not self._busy:
            queue.portion = 1 if trouble is Trouble.PERMANENT else size // 2
            queue.array_refused = True
            return
        del self._queues[kind]
        counts = idle and trouble is Trouble.UNKNOWN
        out_of_tries = counts and queue.idle_tries.failures >= _IDLE_TRIES
        if out_of_tries or trouble in (Trouble.PERMANENT, Trouble.BAD_ARRAY):
            yield from (Answered(allocation, refusal.words) for allocation in queue.waiting)
            return
        self._queues[kind] = queue  # at the back, as a limit may be one partition's alone
        (queue.idle_tries if counts else self._backoff).failed(now)
        yield Notice(f"Waiting to submit more jobs, as sbatch says: {refusal.words}")

    def _write_tickets(self, allocation: Allocation, attempts: list[Attempt]) -> None:
        """Write the attempts' Tickets and list them, then the allocation's if it is not out yet."""
        spool = self._journal.spool
        for attempt in attempts:
            os.makedirs(attempt.entry.log_dir, exist_ok=True)
        listed = {each.entry.token: each.ticket for each in attempts if not each.shares_ticket}
        for token, ticket in listed.items():
            assert ticket is not None
            spool.issue(token, ticket)
        if listed:
            spool.add_to_pack(allocation.token, listed)
        if allocation.ticket:
            os.makedirs(allocation.log_dir, exist_ok=True)
            spool.issue(allocation.token, allocation.ticket)

    def _withdraw(self, allocation: Allocation) -> bool:
        """Take back a refused allocation's Tickets. False if it runs in spite of the refusal."""
        spool, tokens = self._journal.spool, [a.entry.token for a in allocation.attempts]
        if not spool.withdraw(allocation.token):
            return False
        for token in tokens:
            self._journal.closed(token)
        for token in {allocation.token, *tokens}:
            spool.discard(token, "", 0)
        return True

    def _prepare(self, batch: list[Allocation], now: float) -> Submission:
        """Give the batch new tokens and a new name, so that no earlier try's job can claim it."""
        request, named_for, log = batch[0].request, batch[0].named_for, batch[0].log_dir
        array, tokens = len(batch) > 1, [str(next(self._serial)) for _ in batch]
        last = next(self._serial) if array else tokens[0]  # see `Allocation.spare`
        name = f"{self._kind(batch[0]).name}.{self._journal.run_id[-6:]}.{last}"
        if array and named_for.wildcards:  # its tasks have only the rule in common
            named_for, log = Identity(named_for.rule), batch[0].attempts[0].entry.shared_log_dir
        if staged := array or "\\" in log:  # one backslash turns off sbatch's %j and %a
            log = f"{log}/.{name}"
        for index, (allocation, token) in enumerate(zip(batch, tokens, strict=True)):
            job = SlurmJob(name, index if array else None, cluster=request.clusters, submitted=now)
            allocation.token, allocation.job = token, job
            allocation.staged_log = f"{log}.{index}" if staged else ""
            for attempt in allocation.attempts:
                self._label(attempt, now)
        about = re.sub(r"[^\w.,+=@ -]", "_", job_comment(named_for))[:200]
        return Submission(name, request, tokens, log, staged, about, self._limits.exclude(request))

    def _label(self, attempt: Attempt, now: float) -> None:
        """Give the attempt a token, and note in its entry how a later run can find its job."""
        allocation, job = attempt.allocation, attempt.allocation.job
        token = allocation.token if attempt.shares_ticket else str(next(self._serial))
        attempt.entry = replace(
            attempt.entry,
            token=token,
            pack="" if token == allocation.token else allocation.token,
            name=job.name,
            task=job.task,
            slurm_id=job.slurm_id,
            cluster=job.cluster,
            submitted=now,
            staged_log=allocation.staged_log,
        )

    def _kind(self, allocation: Allocation) -> _Kind:
        named_for = allocation.named_for
        arrayable = allocation.arrayable and "\\" not in allocation.log_dir
        return _Kind(named_for.rule, self._job_name.of(named_for), allocation.request, arrayable)


def _unwritable(allocation: Allocation, error: OSError) -> str:
    """Name the folder that `error` has kept a job's files out of."""
    for attempt in allocation.attempts:
        if not os.path.isdir(attempt.entry.log_dir):
            return f"{NO_LOG_FOLDER}: {attempt.entry.log_dir} ({error.strerror})"
    return f"{NO_ORDERS} to {allocation.spool.folder} ({error.strerror})"


def _submit(
    slurm: Slurm, submission: Submission, spool: str, proven: Request | None
) -> Accepted | Refusal:
    """Call sbatch. An unknown refusal is permanent if the site would take `proven` instead."""
    reply = slurm.submit(submission, spool)
    unclear = isinstance(reply, Refusal) and reply.trouble is Trouble.UNKNOWN
    if unclear and proven and len(submission.tokens) == 1 and not slurm.test_only(proven):
        again = slurm.test_only(submission.request)
        if again and again.trouble in (Trouble.UNKNOWN, Trouble.PERMANENT):
            return replace(again, trouble=Trouble.PERMANENT)
    return reply


class Spares:
    """Tells when the spare task of an array can be cancelled."""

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
        self._next_look = now + _SPARES_CHECKED_EVERY_S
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
