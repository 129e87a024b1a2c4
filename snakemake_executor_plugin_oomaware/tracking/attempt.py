"""Attempts, the SLURM allocations that they run in, and the events that the tracker reports."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Protocol

from ..jobstep.spool import Pulse, Spool, Ticket, Verdict
from ..model.attempts import Diagnosis, SlurmStatus
from ..model.request import Request
from ..store.journal import Journal, JournalEntry


class ClusterLimits(Protocol):
    """Our own reading of the cluster."""

    def array_limit(self, request: Request) -> int: ...

    def exclude(self, request: Request) -> Sequence[str]: ...

    def objection(self, request: Request, status: SlurmStatus) -> str: ...


class AttemptState(Enum):
    QUEUED = auto()  # sbatch has yet to take it
    SUBMITTED = auto()  # SLURM has it, or may have it; its Ticket tells whether it has started
    CANCELLING = auto()  # we cancelled it, and wait until it is gone
    WITHDRAWN = auto()  # it never ran and never will
    ENDED = auto()


_S = AttemptState
TRANSITIONS = {
    _S.QUEUED: {_S.SUBMITTED, _S.WITHDRAWN, _S.ENDED},
    _S.SUBMITTED: {_S.CANCELLING, _S.WITHDRAWN, _S.ENDED},
    _S.CANCELLING: {_S.WITHDRAWN, _S.ENDED},
    _S.WITHDRAWN: set(),
    _S.ENDED: set(),
}


@dataclass(eq=False, slots=True)
class Attempt:
    """One try at one job. Only the tracker changes its state."""

    entry: JournalEntry
    allocation: "Allocation"
    ticket: Ticket | None = None  # until it is written to the spool
    state: AttemptState = AttemptState.QUEUED
    cancelled_for: Diagnosis | None = None  # then SLURM's CANCELLED is not the cause

    def move(self, state: AttemptState) -> None:
        assert state in TRANSITIONS[self.state], f"an attempt went from {self.state} to {state}"
        self.state = state

    def disown(self) -> str:
        """Take its claim away, so that it touches no file more. Return the job that had it.

        It may take KillWait to go, or miss the scancel, so it stays in the journal.
        """
        allocation = self.allocation
        slurm_id = allocation.claimant() or self.entry.slurm_id
        allocation.spool.release(self.entry.token, slurm_id)
        allocation.journal.opened([replace(self.entry, slurm_id=slurm_id, cancelled=True)])
        return slurm_id

    @property
    def is_over(self) -> bool:
        return not TRANSITIONS[self.state]


@dataclass(frozen=True, eq=False, slots=True)
class SlurmJob:
    """How to find a job in SLURM. An answer counts only while it is about this very object."""

    name: str = ""
    task: int | None = None  # its index, if it went out in a job array
    slurm_id: str = ""  # "" until sbatch or squeue has told us
    cluster: str | None = None
    submitted: float = 0.0
    restart: int = 0  # how often SLURM has requeued it
    inherited: bool = False  # from an earlier run


class Seen(Enum):
    """What the latest poll showed of an allocation."""

    ABSENT = auto()
    ALIVE = auto()
    STUCK = auto()  # pending for a lasting reason, and our own reading of the cluster agrees
    ENDED = auto()


@dataclass(eq=False, slots=True)
class Allocation:
    """One SLURM job or array task: what is submitted, polled and cancelled."""

    journal: Journal
    request: Request
    attempts: list[Attempt] = field(default_factory=list)  # those that are not over
    token: str = ""  # of the Ticket that its batch script claims
    job: SlurmJob = SlurmJob()
    arrayable: bool = False
    proven: Request | None = None  # a smaller or earlier request, to tell why this one is refused

    seen: Seen | None = None
    since: float = 0.0  # when it was first seen like that, or last gave a sign of life
    status: SlurmStatus | None = None
    was_alive: bool = False
    verdict: Verdict | None = None  # of its latest run
    last_heard: float = 0.0

    @property
    def spool(self) -> Spool:
        return self.journal.spool

    def add(self, entry: JournalEntry, ticket: Ticket | None = None) -> Attempt:
        self.attempts.append(Attempt(entry, self, ticket))
        return self.attempts[-1]

    def identify(self, slurm_id: str, cluster: str | None) -> None:
        self.job = replace(self.job, slurm_id=slurm_id, cluster=cluster)
        for attempt in self.attempts:
            attempt.entry = replace(attempt.entry, slurm_id=slurm_id, cluster=cluster)

    def last_pulse(self) -> Pulse | None:
        pulses = (self.spool.pulse(attempt.entry.token) for attempt in self.attempts)
        return max(filter(None, pulses), key=lambda pulse: pulse.heard, default=None)

    def claimant(self) -> str:
        """The job that has claimed its Ticket: another than sbatch named, if it was sent twice."""
        if os.path.exists(self.spool.claim_path(self.token, self.job.slurm_id)):
            return self.job.slurm_id
        return self.journal.claims().get(self.token, "")


def unstarted(attempts: Collection[Attempt]) -> list[Attempt]:
    """Those whose Ticket is in the spool and unclaimed, from one listing for each run."""
    journals = {attempt.allocation.journal for attempt in attempts}
    tickets = {journal: journal.spool.unclaimed() for journal in journals}
    return [a for a in attempts if a.entry.token in tickets[a.allocation.journal]]


@dataclass(frozen=True, slots=True)
class Identified:
    """The attempt's SLURM id is now known."""

    attempt: Attempt


@dataclass(frozen=True, slots=True)
class EndEvent:
    """The end of one run of an attempt. Unless `requeued`, it is the attempt's last."""

    attempt: Attempt
    verdict: Verdict | None = None
    pulse: Pulse | None = None
    status: SlurmStatus | None = None
    requeued: bool = False
    refusal: str = ""  # why SLURM would not take it, or could never start it
    unstarted: bool = False  # its Ticket was never claimed, whatever SLURM says of its id
    void: bool = False  # it has no outcome, as SLURM never got it


@dataclass(frozen=True, slots=True)
class Polled:
    statuses: Sequence[SlurmStatus]


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that the user should hear, once."""

    text: str


TrackerEvent = Identified | EndEvent | Polled | Notice
