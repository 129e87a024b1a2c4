"""The queue in front of sbatch: alike attempts go as one array, and refusals are waited out."""

import itertools
import os
import re
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from ..model import Identity, Request
from ..runs import Journal
from ..slurm.client import Slurm
from ..slurm.sbatch import Accepted, Refusal, Submission, Trouble
from .attempt import Attempt, Backoff, Ending
from .tracker import Listener, Tracker


@dataclass(frozen=True)
class Manners:
    """How submissions are named and shaped."""

    name_prefix: str = ""
    array_limit: Callable[[Request], int] = lambda _: 1000
    exclude: Callable[[Request], Sequence[str]] = lambda _: ()


class Submitter:
    def __init__(
        self,
        slurm: Slurm,
        journal: Journal,
        tracker: Tracker,
        listener: Listener,
        manners: Manners,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._slurm, self._journal, self._tracker = slurm, journal, tracker
        self._listener, self._manners, self._clock = listener, manners, clock
        self._queues: dict[Hashable, list[Attempt]] = {}
        self._serial = itertools.count(1)
        self._backoff = Backoff(first_s=1, longest_s=30)
        self._room: int | None = None  # our estimate, while a submit limit is in the way
        self._largest_array: int | None = None  # found by trial, where the site differs
        self._refused_as_array: set[Hashable] = set()

    def add(self, attempt: Attempt) -> None:
        entry = attempt.entry
        key = (entry.job.rule, entry.request) if attempt.arrayable else attempt
        self._queues.setdefault(key, []).append(attempt)

    def take(self, rule: str) -> list[Attempt]:
        """Remove and return the rule's queued attempts."""
        keys = [key for key, queue in self._queues.items() if queue[0].entry.job.rule == rule]
        return [attempt for key in keys for attempt in self._queues.pop(key)]

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def make_room(self) -> None:
        """One of our jobs has ended, so a submit limit may let another in."""
        if self._room is not None:
            self._backoff.until = min(self._backoff.until, self._clock() + 1)

    def step(self) -> bool:
        """Call sbatch once, if anything is ready. True if there may be more to do right now."""
        if not self._queues or self._clock() < self._backoff.until:
            return False
        key, queue = next(iter(self._queues.items()))
        batch = queue[: self._batch_size(key, queue[0].entry.request)]
        self._queues[key] = queue = queue[len(batch) :]
        refusal = self._submit(batch)
        if refusal:
            queue[:0] = self._refused(key, batch, refusal)
        else:
            self._accepted(key, len(batch))
        if refusal or not queue:
            del self._queues[key]
        if refusal and queue:
            self._queues[key] = queue  # to the back, as a limit may be one partition's alone
        return bool(self._queues)

    def _batch_size(self, key: Hashable, request: Request) -> int:
        if key in self._refused_as_array:
            return 1
        limits = (self._manners.array_limit(request), self._room, self._largest_array)
        return max(1, min(limit for limit in limits if limit is not None))

    def _submit(self, batch: list[Attempt]) -> Refusal | None:
        """On a Refusal, it is certain that nothing of the batch has run or will run."""
        submission = self._prepare(batch)
        try:
            for attempt in batch:
                assert attempt.ticket is not None
                os.makedirs(attempt.entry.log_dir, exist_ok=True)
                attempt.spool.issue(attempt.entry.token, attempt.ticket())
        except OSError as error:
            self._withdraw(batch)
            unwritable = Ending(attempt, refusal=f"its files can't be written: {error}")
            self._listener.ended(unwritable)
            for other in batch:
                if other is not attempt:
                    self._listener.ended(Ending(other, never_arrived=True))
            return None
        self._journal.opened([attempt.entry for attempt in batch])
        reply = self._slurm.submit(submission, self._journal.spool.folder)
        if isinstance(reply, Accepted):
            self._identify(batch, reply)
        elif reply.trouble is Trouble.UNCERTAIN:
            self._listener.warn(f"Looking for job {submission.name} in the queue: {reply.words}")
        elif not (started := self._withdraw(batch)):
            return reply
        else:  # refused, and yet it runs
            for attempt in set(batch) - set(started):
                self._listener.ended(Ending(attempt, never_arrived=True))
            batch = started
        for attempt in batch:
            self._tracker.add(attempt)
        for attempt in batch:
            if attempt.entry.slurm_id:
                self._listener.identified(attempt)
        return None

    def _prepare(self, batch: list[Attempt]) -> Submission:
        """Tokens and name are new at each try, so no leftover of an earlier one can be taken."""
        first, array = batch[0].entry, len(batch) > 1
        tokens = [str(next(self._serial)) for _ in batch]
        rule = re.sub(r"[^\w+]", "_", first.job.rule)[:100]
        name = f"{self._manners.name_prefix}{rule}.{self._journal.run_id[-6:]}.{tokens[0]}"
        staged = array or "\\" in first.log_dir
        shared_dir = (
            os.path.dirname(first.log_dir) if first.job.wildcards and array else first.log_dir
        )
        log = f"{shared_dir}/.{name}" if staged else first.log_dir
        for index, (attempt, token) in enumerate(zip(batch, tokens, strict=True)):
            attempt.entry = replace(
                attempt.entry,
                token=token,
                name=name,
                task=index if array else None,
                staged_log=f"{log}.{index}" if staged else "",
                submitted=self._clock(),
                cluster=first.request.clusters,
            )
        exclude = self._manners.exclude(first.request)
        return Submission(name, first.request, tokens, log, staged, _comment(first.job), exclude)

    def _identify(self, batch: list[Attempt], reply: Accepted) -> None:
        for attempt in batch:
            task = "" if attempt.entry.task is None else f"_{attempt.entry.task}"
            slurm_id = reply.slurm_id + task
            attempt.entry = replace(attempt.entry, slurm_id=slurm_id, cluster=reply.cluster)
        self._journal.identified([attempt.entry for attempt in batch])

    def _withdraw(self, batch: list[Attempt]) -> list[Attempt]:
        """Return those that have started, and so could not be withdrawn."""
        started = []
        for attempt in batch:
            if attempt.spool.withdraw(attempt.entry.token):
                self._journal.closed(attempt.entry.token)
            else:
                started.append(attempt)
        return started

    def _accepted(self, key: Hashable, size: int) -> None:
        self._backoff.succeeded()
        if self._room is not None:
            self._room = max(self._room, 2 * size)
        if key in self._refused_as_array:  # the job is fine, so it was the array that was not
            self._refused_as_array.remove(key)
            self._largest_array = 1

    def _refused(self, key: Hashable, batch: list[Attempt], refusal: Refusal) -> list[Attempt]:
        """Return what stays in the queue."""
        trouble, array = refusal.trouble, len(batch) > 1
        if trouble is Trouble.TOO_MANY and array:
            self._room = len(batch) // 2
        elif trouble is Trouble.BAD_ARRAY and array:
            self._largest_array = len(batch) // 2
        elif trouble in (Trouble.TOO_MANY, Trouble.PASSING):
            self._room = 1 if trouble is Trouble.TOO_MANY else self._room
            self._listener.warn(f"Waiting to submit more jobs, as sbatch says: {refusal.words}")
            self._backoff.failed(self._clock())
        elif array:
            self._refused_as_array.add(key)
        else:
            self._refused_as_array.discard(key)
            alike, self._queues[key][:] = list(self._queues[key]), []
            for attempt in batch + alike:
                self._listener.ended(Ending(attempt, refusal=refusal.words))
            return []
        return batch


def _comment(job: Identity) -> str:
    values = "_".join(job.wildcards.values()).replace("/", "_")
    comment = f"rule_{job.rule}_wildcards_{values}" if values else f"rule_{job.rule}"
    return re.sub(r"[^\w.,+=@ -]", "_", comment)[:200]
