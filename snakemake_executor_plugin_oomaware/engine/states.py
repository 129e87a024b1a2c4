"""The states of jobs, attempts and allocations, and the events that tell of their changes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Protocol

from ..jobstep import nfs
from ..jobstep.spool import Pulse, Spool, Ticket, Verdict
from ..model.attempts import Diagnosis, Identity, SlurmStatus
from ..model.job import JobSpec, Request
from ..sizing.plans import Plan
from ..slurm.answers import number, split_id
from ..store.journal import Journal, JournalEntry


class ClusterLimits(Protocol):
    """What the tracker needs to know of the cluster's configuration."""

    def array_limit(self, request: Request) -> int: ...

    @property
    def has_accounting(self) -> bool: ...

    def exclude(self, request: Request) -> Sequence[str]: ...

    def polls_memory(self, request: Request) -> bool: ...

    def may_requeue_failures(self, request: Request) -> bool: ...

    def objection(self, request: Request, status: SlurmStatus) -> str: ...


class AttemptState(Enum):
    QUEUED = auto()  # sbatch has yet to take it
    SUBMITTED = auto()  # SLURM has it, or may have it; its Ticket tells whether it has started
    CANCELLING = auto()  # we cancelled it, and wait until it is gone
    WITHDRAWN = auto()  # it never ran and never will
    ENDED = auto()


_A = AttemptState
ATTEMPT_TRANSITIONS = {
    _A.QUEUED: {_A.SUBMITTED, _A.WITHDRAWN, _A.ENDED},
    _A.SUBMITTED: {_A.CANCELLING, _A.WITHDRAWN, _A.ENDED},
    _A.CANCELLING: {_A.WITHDRAWN, _A.ENDED},
    _A.WITHDRAWN: set(),
    _A.ENDED: set(),
}


@dataclass(eq=False, slots=True)
class Attempt:
    """One try at one job. Only the tracker changes its state."""

    entry: JournalEntry
    allocation: "Allocation"
    ticket: Ticket | None = None  # until it is written to the spool
    # Its Ticket is the one that the batch script claims. Then it starts and ends with the
    # allocation, and the two have one Pulse and one Verdict.
    shares_ticket: bool = True
    booked_s: float = 0.0  # how much of the allocation's time is set aside for it
    state: AttemptState = AttemptState.QUEUED
    cancelled_for: Diagnosis | None = None  # then SLURM's CANCELLED is not the cause

    def move(self, state: AttemptState) -> None:
        assert state in ATTEMPT_TRANSITIONS[self.state], (
            f"an attempt went from {self.state} to {state}"
        )
        self.state = state

    def disown(self) -> str:
        """Remove its claim, so that it touches no more files. Return the id of the job that had it.

        That job may take KillWait to end, or miss the scancel, so it stays in the journal.
        """
        allocation = self.allocation
        slurm_id = allocation.claimant() or self.entry.slurm_id
        for token in (allocation.token, self.entry.token):
            allocation.spool.release(token, slurm_id)
        allocation.journal.opened([replace(self.entry, slurm_id=slurm_id, cancelled=True)])
        return slurm_id

    def verdict(self) -> Verdict | None:
        """Its Verdict from the allocation's latest run, if it has written one."""
        allocation = self.allocation
        known = allocation.final_verdict if self.shares_ticket else None
        return known or allocation.spool.verdict(self.entry.token, allocation.job.restart)

    def is_gone(self) -> bool:
        """Whether none of its processes is left, as far as its own files show."""
        return self.is_over or self.verdict() is not None

    @property
    def is_over(self) -> bool:
        return not ATTEMPT_TRANSITIONS[self.state]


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
    """One SLURM job or array task, which runs a list of attempts one after another."""

    journal: Journal
    request: Request  # what sbatch is asked for; each attempt has its own in its entry
    named_for: Identity  # the job or the rule that SLURM's name and comment show
    log_dir: str  # the folder of the log that SLURM writes
    ticket: Ticket | None = None  # what its batch script claims; None once SLURM has it
    token: str = ""  # of that Ticket
    attempts: list[Attempt] = field(default_factory=list)  # those that are not over
    takes_more: bool = False  # further attempts may join
    booked_s: float = 0.0  # the sum over `attempts`
    started: float | None = None  # as far as we know

    job: SlurmJob = SlurmJob()
    staged_log: str = ""  # where sbatch has SLURM write, if that is not the log's final name
    arrayable: bool = False
    said_instead_of_id: str = ""  # by an sbatch that exited with 0
    proven: Request | None = None  # a smaller or earlier request, to tell why this one is refused

    seen: Seen | None = None
    since: float = 0.0  # when it was first seen like that, or last gave a sign of life
    status: SlurmStatus | None = None
    was_alive: bool = False
    cancelled: bool = False  # by us
    final_verdict: Verdict | None = None  # what the companion of its latest run wrote on exit
    # True while its outcome depends on what sacct has yet to say of its steps; False afterwards.
    awaits_steps: bool | None = None
    last_heard: float = 0.0

    @property
    def spool(self) -> Spool:
        return self.journal.spool

    @property
    def log(self) -> str:
        """The log that SLURM writes, or "" while the job's id is unknown."""
        slurm_id = self.job.slurm_id
        return f"{self.log_dir}/{slurm_id}.log" if slurm_id and self.log_dir else ""

    def add(self, entry: JournalEntry, ticket: Ticket | None = None) -> Attempt:
        """Append an attempt. One from an earlier run's journal has a token and no `ticket`."""
        shares_ticket = ticket is self.ticket if ticket else entry.token == self.token
        attempt = Attempt(entry, self, ticket, shares_ticket, (ticket and ticket.expected_s) or 0.0)
        self.attempts.append(attempt)
        self.booked_s += attempt.booked_s
        return attempt

    def remove(self, attempt: Attempt) -> None:
        self.attempts.remove(attempt)
        self.booked_s -= attempt.booked_s

    def has_time(self, seconds: float, now: float) -> bool:
        used_s = 0.0 if self.started is None else now - self.started
        limit_s = 60 * (self.request.runtime or 0)
        return self.takes_more and used_s + self.booked_s + seconds <= limit_s

    def identify(self, slurm_id: str, cluster: str | None) -> None:
        self.job = replace(self.job, slurm_id=slurm_id, cluster=cluster)
        for attempt in self.attempts:
            attempt.entry = replace(attempt.entry, slurm_id=slurm_id, cluster=cluster)

    def spare(self) -> SlurmJob | None:
        """The spare task of its array, if it has one and the array's id is known.

        An array's tokens are consecutive numbers, and its name ends in the one after the last.
        """
        job, token = self.job, number(self.token)
        end = number(job.name.rpartition(".")[2])
        if job.task is None or not (job.slurm_id and token and end and end > token):
            return None
        task = job.task + end - token
        return replace(job, task=task, slurm_id=f"{split_id(job.slurm_id)[0]}_{task}", restart=0)

    def spare_log(self) -> str:
        """For an array's first task, the log that the spare leaves if cancelled as it starts."""
        spare = self.spare() if self.job.task == 0 and self.staged_log else None
        return f"{self.staged_log.removesuffix('.0')}.{spare.task}" if spare else ""

    def listed_tokens(self) -> list[str]:
        """The Tickets that the companion is to claim after the allocation's own, in order."""
        return [each.entry.token for each in self.attempts if each.entry.token != self.token]

    def occupants(self) -> list[Attempt]:
        """The attempts that a kill or a requeue hits: all but those that wait on its list."""
        listed = set(self.listed_tokens())
        waiting = listed and listed & self.spool.unclaimed()
        return [attempt for attempt in self.attempts if attempt.entry.token not in waiting]

    def last_pulse(self) -> Pulse | None:
        tokens = {self.token, *(attempt.entry.token for attempt in self.attempts)}
        pulses = map(self.spool.pulse, tokens)
        return max(filter(None, pulses), key=lambda pulse: pulse.heard, default=None)

    def claimant(self) -> str:
        """The id of the job that has its Ticket, or "". One sbatch call can queue two jobs."""
        pulse = self.spool.pulse(self.token)  # only that job writes one, so it saves a listing
        slurm_id = pulse.slurm_id if pulse else self.job.slurm_id
        if nfs.exists(self.spool.claim_path(self.token, slurm_id)):
            return slurm_id
        return "" if pulse else self.journal.claims().get(self.token, "")


def unstarted(attempts: Collection[Attempt]) -> list[Attempt]:
    """The attempts whose Tickets are in the spool and unclaimed. Lists each spool once."""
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
    void: bool = False  # it has no outcome: SLURM never got it, or its SLURM job passed it over


@dataclass(frozen=True, slots=True)
class Vacated:
    """An allocation has ended, and the log that SLURM wrote for it belongs to no attempt."""

    allocation: Allocation


@dataclass(frozen=True, slots=True)
class Polled:
    statuses: Sequence[SlurmStatus]


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that the user should hear, once."""

    text: str


TrackerEvent = Identified | EndEvent | Vacated | Polled | Notice


class JobState(Enum):
    READY = auto()  # it needs an attempt
    BLOCKED = auto()  # by a copy that an earlier run left behind
    HELD = auto()  # until its rule's scouts have shown what it needs
    ATTEMPTING = auto()  # it has an attempt, queued or running
    AWAITING_OUTPUT = auto()  # it succeeded, but this host can't see its files yet
    CHECKING = auto()  # Snakemake is checking its outputs
    RETRYING = auto()  # it failed, and Snakemake will hand it back
    DONE = auto()
    FAILED = auto()


_J = JobState
JOB_TRANSITIONS = {
    _J.READY: {_J.BLOCKED, _J.HELD, _J.ATTEMPTING, _J.AWAITING_OUTPUT, _J.FAILED},
    _J.BLOCKED: {_J.READY, _J.FAILED},
    _J.HELD: {_J.ATTEMPTING, _J.FAILED},
    _J.ATTEMPTING: {_J.READY, _J.AWAITING_OUTPUT, _J.RETRYING, _J.FAILED},
    _J.AWAITING_OUTPUT: {_J.CHECKING},
    _J.CHECKING: {_J.DONE, _J.RETRYING, _J.FAILED},
    _J.RETRYING: {_J.READY},
    _J.DONE: set(),
    _J.FAILED: set(),
}


@dataclass(eq=False, slots=True)
class ActiveJob:
    """A job that Snakemake has handed over. Only the engine changes its state."""

    spec: JobSpec
    state: JobState = JobState.READY
    plan: Plan | None = None  # of its current or next attempt
    attempt: Attempt | None = None  # its latest
    proven: Request | None = None  # the latest request with which it has run
    done: tuple[str, ...] = ()  # outputs of a group's members that an earlier run has made
    ran_in: list[Allocation] = field(default_factory=list)  # it never goes back to one of these
    passed_over: int = 0  # how many packs have ended without starting it
    alone: bool = False  # it joins no more packs
    lines_up: bool = True  # it may wait in a pack behind other jobs

    def move(self, state: JobState) -> None:
        assert state in JOB_TRANSITIONS[self.state], f"a job went from {self.state} to {state}"
        self.state = state


@dataclass(frozen=True, slots=True)
class Submitted:
    job: ActiveJob
    slurm_id: str


@dataclass(frozen=True, slots=True)
class Succeeded:
    """The job has succeeded. Answer with `Engine.accepted` or `Engine.rejected`."""

    job: ActiveJob


@dataclass(frozen=True, slots=True)
class Failed:
    """An attempt has failed. The job's state says whether it is to be retried."""

    job: ActiveJob
    message: str
    slurm_id: str = ""
    log: str = ""


@dataclass(frozen=True, slots=True)
class Dropped:
    """The run is stopping, and the job has not run. Its files are to stay as they are."""

    job: ActiveJob


JobEvent = Submitted | Succeeded | Failed | Dropped
