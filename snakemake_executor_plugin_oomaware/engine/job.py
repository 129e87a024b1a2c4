"""A Snakemake job from its hand-over to its end, and what the engine reports about it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from ..model.job import JobSpec
from ..model.request import Request
from ..policy.sizing.planner import Plan
from ..tracking.attempt import Allocation, Attempt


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


_S = JobState
TRANSITIONS = {
    _S.READY: {_S.BLOCKED, _S.HELD, _S.ATTEMPTING, _S.AWAITING_OUTPUT, _S.FAILED},
    _S.BLOCKED: {_S.READY, _S.FAILED},
    _S.HELD: {_S.ATTEMPTING, _S.FAILED},
    _S.ATTEMPTING: {_S.READY, _S.AWAITING_OUTPUT, _S.RETRYING, _S.FAILED},
    _S.AWAITING_OUTPUT: {_S.CHECKING},
    _S.CHECKING: {_S.DONE, _S.RETRYING, _S.FAILED},
    _S.RETRYING: {_S.READY},
    _S.DONE: set(),
    _S.FAILED: set(),
}


@dataclass(eq=False, slots=True)
class ActiveJob:
    """Only the engine changes its state."""

    spec: JobSpec
    state: JobState = JobState.READY
    plan: Plan | None = None  # of its current or next attempt
    attempt: Attempt | None = None  # its latest
    proven: Request | None = None  # the latest request with which it has run
    done: tuple[str, ...] = ()  # outputs of a group's members that an earlier run has made
    ran_in: list[Allocation] = field(default_factory=list)  # it never goes back to one of these
    passed_over: int = 0  # how many packs have ended without starting it
    alone: bool = False  # it joins no more packs

    def move(self, state: JobState) -> None:
        assert state in TRANSITIONS[self.state], f"a job went from {self.state} to {state}"
        self.state = state


@dataclass(frozen=True, slots=True)
class Submitted:
    job: ActiveJob
    slurm_id: str


@dataclass(frozen=True, slots=True)
class Succeeded:
    """To be answered with `Engine.accepted` or `Engine.rejected`."""

    job: ActiveJob


@dataclass(frozen=True, slots=True)
class Failed:
    """The job's state says whether it is to be retried."""

    job: ActiveJob
    message: str
    slurm_id: str = ""
    log: str = ""


@dataclass(frozen=True, slots=True)
class Dropped:
    """The run is stopping, and the job has not run. Its files are to stay as they are."""

    job: ActiveJob


JobEvent = Submitted | Succeeded | Failed | Dropped
