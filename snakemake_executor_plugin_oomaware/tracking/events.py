"""What the tracker reports."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..jobstep.spool import Pulse, Verdict
from ..model.attempts import SlurmStatus
from ..store.journal import JournalEntry
from .attempt import Attempt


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
class PackEnded:
    entry: JournalEntry  # of one of its attempts
    clean: bool


@dataclass(frozen=True, slots=True)
class Polled:
    statuses: Sequence[SlurmStatus]


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that the user should hear, once."""

    text: str


TrackerEvent = Identified | EndEvent | PackEnded | Polled | Notice
