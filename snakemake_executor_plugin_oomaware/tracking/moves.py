"""What to do about an allocation, given what a poll has shown. Nothing here has an effect."""

from dataclasses import dataclass
from enum import Enum, auto

from ..model.attempts import SlurmStatus
from ..slurm.values import ENDED, State
from .attempt import Allocation, AttemptState, Seen


@dataclass(frozen=True, slots=True)
class Timing:
    """Seconds."""

    poll: float = 20.0
    poll_gap: float = 2.0  # between polls that an attempt is waiting for
    lost_after: float = 60.0
    between_pulses: float = 45.0  # a running job is never silent for longer
    late_verdict: float = 5.0
    dying_node: float = 35.0  # SLURM reports NODE_FAIL at once; processes get KillWait
    second_look: float = 4.0  # a lasting reason can be a glitch of a restarting controller
    late_accounting: float = 60.0  # for the steps of a job that has ended
    late_arrival: float = 15.0  # of a job whose sbatch gave no clear answer


class Move(Enum):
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
    """`patience` stretches the wait for a job that only an unreachable database might know."""
    status, waited = allocation.status, asked - allocation.since
    over = allocation.seen in (Seen.ENDED, Seen.ABSENT)
    if over and allocation.awaits_steps and waited < timing.late_accounting:
        return Move.LOOK_AGAIN
    if allocation.seen is Seen.ENDED:
        return Move.END if allocation.verdict else Move.AWAIT_VERDICT
    if status is None:
        silence = timing.between_pulses if allocation.last_heard else 0
        if allocation.verdict or waited >= max(timing.lost_after * patience, silence):
            return Move.END
        if allocation.job.slurm_id:
            return Move.WAIT
        return Move.GIVE_UP_LOOKING if waited >= timing.late_arrival else Move.LOOK_AGAIN
    if allocation.seen is Seen.STUCK:
        return Move.GIVE_UP_PENDING if waited >= timing.second_look else Move.LOOK_AGAIN
    cancelling = any(attempt.state is AttemptState.CANCELLING for attempt in allocation.attempts)
    if allocation.verdict or cancelling or status.state == State.COMPLETING:
        return Move.LOOK_AGAIN
    ignored = any(attempt.entry.ignore_oom for attempt in allocation.attempts)
    if status.step_oom and status.state == State.RUNNING and not ignored:
        return Move.CANCEL_FOR_OOM
    return Move.WAIT


def verdict_overdue(allocation: Allocation, now: float, timing: Timing) -> bool:
    """For an allocation that SLURM says has ended."""
    node_failed = allocation.status is not None and allocation.status.state == State.NODE_FAIL
    return now - allocation.since >= (timing.dying_node if node_failed else timing.late_verdict)
