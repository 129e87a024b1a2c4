"""One submission of one job, and what becomes of it."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from ..jobstep.spool import Pulse, Spool, Ticket, Verdict
from ..model.attempts import SlurmStatus
from ..store.runs import Journal, JournalEntry


@dataclass(eq=False, slots=True)
class Attempt:
    entry: JournalEntry
    journal: Journal
    ticket: Callable[[], Ticket] | None = None  # None if an earlier run submitted it
    arrayable: bool = False

    restart: int = 0  # how often SLURM has requeued it
    verdict: Verdict | None = None  # of that run
    status: SlurmStatus | None = None  # from the latest poll that succeeded; None if it was absent
    seen_alive: bool = False
    aborted: bool = False
    since: float | None = None  # when it was first found as it is now: ended, absent or hopeless
    last_heard: float = 0.0

    @property
    def spool(self) -> Spool:
        return self.journal.spool

    def claimant(self) -> str:
        """The id of the job that holds its Ticket, if one does. Unlike a Pulse, it needs no space.

        It is not the id that sbatch named if a site's wrapper sent the job twice.
        """
        token = self.entry.token
        own = self.spool.claim_path(token, self.entry.slurm_id)
        if os.path.exists(own):
            return self.entry.slurm_id
        folder = Path(own).parent
        ids = (path.name.split(".")[1] for path in folder.glob(f"{token}.*.*"))
        return next((id_ for id_ in ids if os.path.exists(self.spool.claim_path(token, id_))), "")


def unstarted(attempts: Collection[Attempt]) -> list[Attempt]:
    """Those whose Ticket is still unclaimed, from one listing for each run."""
    tickets = {journal: journal.spool.unclaimed() for journal in {a.journal for a in attempts}}
    return [attempt for attempt in attempts if attempt.entry.token in tickets[attempt.journal]]


@dataclass(frozen=True, slots=True)
class Ending:
    """The end of one run of an attempt. Unless `requeued`, it is the attempt's last."""

    attempt: Attempt
    verdict: Verdict | None = None
    pulse: Pulse | None = None
    status: SlurmStatus | None = None
    requeued: bool = False
    refusal: str = ""  # why SLURM would not take it, or could never start it
    unstarted: bool = False  # its Ticket was never claimed, whatever SLURM says of its id
    never_arrived: bool = False  # sbatch gave no clear answer, and SLURM has no such job


class Backoff:
    """Waits that double after each failure."""

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s, self._longest_s = first_s, longest_s
        self._failures = 0
        self.until = 0.0

    def failed(self, now: float) -> None:
        self.until = now + min(self._longest_s, self._first_s * 2 ** min(self._failures, 16))
        self._failures += 1

    def succeeded(self) -> None:
        self._failures, self.until = 0, 0.0

    @property
    def failing(self) -> bool:
        return self._failures > 0
