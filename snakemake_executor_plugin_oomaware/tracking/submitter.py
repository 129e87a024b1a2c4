"""The queue in front of sbatch: alike attempts go as one array, and refusals are waited out."""

import itertools
import os
import re
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from ..model.attempts import Identity
from ..model.request import Request
from ..slurm.client import Slurm
from ..slurm.sbatch import Accepted, Refusal, Submission, Trouble
from ..store.runs import Journal
from .attempt import Attempt, Backoff, Ending
from .portions import Portions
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
        self._portions = Portions()

    def add(self, attempt: Attempt) -> None:
        entry = attempt.entry
        kind = (entry.job.rule, entry.request) if attempt.arrayable else attempt
        self._queues.setdefault(kind, []).append(attempt)

    def take(self, rule: str) -> list[Attempt]:
        """Remove and return the rule's queued attempts."""
        kinds = [kind for kind, queue in self._queues.items() if queue[0].entry.job.rule == rule]
        return [attempt for kind in kinds for attempt in self._queues.pop(kind)]

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def make_room(self) -> None:
        """One of our jobs has ended, so a submit limit may let another in."""
        if self._portions.rationed:
            self._backoff.until = min(self._backoff.until, self._clock() + 1)

    def step(self) -> bool:
        """Call sbatch once, if anything is ready. True if there may be more to do right now."""
        if not self._queues or self._clock() < self._backoff.until:
            return False
        kind, queue = next(iter(self._queues.items()))
        size = self._portions.size(kind, self._manners.array_limit(queue[0].entry.request))
        batch, self._queues[kind] = queue[:size], queue[size:]
        if not self._queues[kind]:
            del self._queues[kind]
        submission = self._prepare(batch)
        if self._issue_tickets(batch):
            self._submit(kind, batch, submission)
        return bool(self._queues)

    def _issue_tickets(self, batch: list[Attempt]) -> bool:
        """All or none: one whose files can't be written fails, and the others queue again."""
        for attempt in batch:
            assert attempt.ticket is not None
            try:
                os.makedirs(attempt.entry.log_dir, exist_ok=True)
                attempt.spool.issue(attempt.entry.token, attempt.ticket())
            except OSError as error:
                for other in batch:
                    other.spool.withdraw(other.entry.token)
                    if other is not attempt:
                        self.add(other)
                why = f"its files can't be written: {error}"
                self._listener.ended(Ending(attempt, refusal=why))
                return False
        return True

    def _submit(self, kind: Hashable, batch: list[Attempt], submission: Submission) -> None:
        self._journal.opened([attempt.entry for attempt in batch])
        reply = self._slurm.submit(submission, self._journal.spool.folder)
        if isinstance(reply, Accepted):
            self._backoff.succeeded()
            self._portions.accepted(kind, len(batch))
            self._accept(batch, reply)
        elif reply.trouble is Trouble.UNCERTAIN:
            self._track(batch)
            self._listener.warn(
                f"sbatch gave no clear answer ({reply.words}). "
                "Such jobs are looked for in the queue before they are submitted again."
            )
        elif withdrawn := self._withdraw(batch):
            self._refused(kind, withdrawn, reply)

    def _accept(self, batch: list[Attempt], reply: Accepted) -> None:
        for attempt in batch:
            task = "" if attempt.entry.task is None else f"_{attempt.entry.task}"
            slurm_id = reply.slurm_id + task
            attempt.entry = replace(attempt.entry, slurm_id=slurm_id, cluster=reply.cluster)
        self._track(batch)
        self._journal.identified([attempt.entry for attempt in batch])
        for attempt in batch:
            self._listener.identified(attempt)

    def _track(self, batch: list[Attempt]) -> None:
        for attempt in batch:
            self._tracker.add(attempt)

    def _withdraw(self, batch: list[Attempt]) -> list[Attempt]:
        """Return those that now can never run. One that runs despite a refusal is tracked."""
        withdrawn = []
        for attempt in batch:
            if attempt.spool.withdraw(attempt.entry.token):
                self._journal.closed(attempt.entry.token)
                withdrawn.append(attempt)
            else:
                self._tracker.add(attempt)
        return withdrawn

    def _refused(self, kind: Hashable, batch: list[Attempt], refusal: Refusal) -> None:
        alike = batch + self._queues.pop(kind, [])
        if self._portions.shrink(kind, len(batch), refusal.trouble):
            self._queues[kind] = alike
        elif refusal.trouble in (Trouble.TOO_MANY, Trouble.TRANSIENT):
            self._queues[kind] = alike  # at the back, as a limit may be one partition's alone
            self._backoff.failed(self._clock())
            self._listener.warn(f"Waiting to submit more jobs, as sbatch says: {refusal.words}")
        else:
            for attempt in alike:
                self._listener.ended(Ending(attempt, refusal=refusal.words))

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


def _comment(job: Identity) -> str:
    values = "_".join(job.wildcards.values()).replace("/", "_")
    comment = f"rule_{job.rule}_wildcards_{values}" if values else f"rule_{job.rule}"
    return re.sub(r"[^\w.,+=@ -]", "_", comment)[:200]
