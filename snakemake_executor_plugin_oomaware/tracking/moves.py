"""What to do about an attempt, given what is known of it. Nothing here has an effect."""

from dataclasses import dataclass
from enum import Enum, auto

from ..model.attempts import SlurmStatus
from ..slurm.status import ENDED, is_hopeless
from .attempt import Attempt


@dataclass(frozen=True, slots=True)
class Timing:
    """Seconds."""

    poll: float = 20.0
    poll_gap: float = 2.0  # between polls that an attempt is waiting for
    lost_after: float = 60.0
    late_verdict: float = 5.0
    dying_node: float = 35.0  # SLURM reports NODE_FAIL at once; processes get KillWait
    second_look: float = 4.0  # a hopeless reason can be a glitch of a restarting controller
    late_arrival: float = 15.0  # of a job whose sbatch gave no clear answer


class Move(Enum):
    WAIT = auto()
    LOOK_AGAIN = auto()  # sooner than the next regular poll
    NOTE_REQUEUE = auto()
    ABORT = auto()
    GIVE_UP_PENDING = auto()
    GIVE_UP_LOOKING = auto()
    AWAIT_VERDICT = auto()
    END = auto()


def condition(status: SlurmStatus | None) -> str:
    """`Attempt.since` counts from the last change of this."""
    if status is None:
        return "absent"
    return "ended" if status.state in ENDED else "hopeless" if is_hopeless(status) else "alive"


def after_poll(attempt: Attempt, now: float, timing: Timing, patience: float = 1.0) -> Move:
    """`patience` stretches the grace for a job that only an unreachable database might know."""
    status = attempt.status
    waited = now - (now if attempt.since is None else attempt.since)
    if status is None:
        if attempt.verdict or waited >= timing.lost_after * patience:
            return Move.END
        if not attempt.entry.slurm_id:
            return Move.GIVE_UP_LOOKING if waited >= timing.late_arrival else Move.LOOK_AGAIN
        return Move.WAIT
    if status.restarts > attempt.restart and status.state != "COMPLETING":
        return Move.NOTE_REQUEUE
    if status.state in ENDED:
        return Move.END if attempt.verdict else Move.AWAIT_VERDICT
    if is_hopeless(status):
        return Move.GIVE_UP_PENDING if waited >= timing.second_look else Move.LOOK_AGAIN
    if attempt.verdict or attempt.aborted or status.state == "COMPLETING":
        return Move.LOOK_AGAIN
    if status.step_oom and status.state == "RUNNING" and not attempt.entry.ignore_oom:
        return Move.ABORT
    return Move.WAIT


def verdict_overdue(attempt: Attempt, now: float, timing: Timing) -> bool:
    """For an attempt that SLURM says has ended."""
    node_failed = attempt.status is not None and attempt.status.state == "NODE_FAIL"
    return now - (attempt.since or 0.0) >= (
        timing.dying_node if node_failed else timing.late_verdict
    )
