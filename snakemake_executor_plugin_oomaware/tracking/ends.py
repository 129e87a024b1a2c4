"""What a job's own files say of a run that SLURM has ended or requeued."""

from ..model.attempts import SlurmStatus
from ..slurm.values import State, split_id
from .attempt import Allocation, Attempt, AttemptState
from .events import EndEvent


def is_requeued_in_vain(allocation: Allocation, status: SlurmStatus) -> bool:
    """SLURM runs it again, but its work had ended by itself and has given up the Ticket."""
    if not status.restarts or any(
        attempt.entry.cancelled or attempt.state is AttemptState.CANCELLING
        for attempt in allocation.attempts
    ):
        return False
    pulse = allocation.verdict.pulse if allocation.verdict else allocation.last_pulse()
    if (pulse.restart if pulse else allocation.job.restart) >= status.restarts:
        return False
    return not (allocation.spool.ticket(allocation.token) or allocation.claimant())


def stood_aside(status: SlurmStatus | None) -> bool:
    """Whether an unstarted task did nothing on purpose, since it had got its whole array's id."""
    if status is None or status.state != State.COMPLETED:
        return False
    array, task = split_id(status.slurm_id)
    return bool(task) and status.raw_id == array


def requeued_run(attempt: Attempt) -> EndEvent:
    spool, restart = attempt.allocation.spool, attempt.allocation.job.restart
    verdict = spool.verdict(attempt.entry.token, restart)
    pulse = verdict.pulse if verdict else spool.pulse(attempt.entry.token)
    return EndEvent(
        attempt, verdict, pulse if pulse and pulse.restart == restart else None, requeued=True
    )


def last_run(attempt: Attempt) -> EndEvent:
    allocation, token = attempt.allocation, attempt.entry.token
    spool, restart = allocation.spool, allocation.job.restart
    status = allocation.status
    if allocation.pack and spool.withdraw(token):
        # Whoever cancels a pack means all of its jobs. After any other end, they go on elsewhere.
        cancelled = status and status.state == State.CANCELLED and not allocation.cancelled
        return EndEvent(attempt, status=status, unstarted=True, void=not cancelled)
    verdict = (None if allocation.pack else allocation.verdict) or spool.verdict(token, restart)
    bystander = allocation.pack and allocation.cancelled and attempt.state is AttemptState.SUBMITTED
    if bystander and not (verdict and verdict.conclusive):
        return EndEvent(attempt, void=True)  # we cancelled its pack for the sake of another
    pulse = verdict.pulse if verdict else spool.pulse(token)
    if pulse and pulse.restart < restart:
        # A job that SLURM requeued when its work had already ended reruns as a no-op.
        earlier = spool.verdict(token, pulse.restart)
        if earlier and not earlier.terminated:
            return EndEvent(attempt, earlier, earlier.pulse)
        pulse = None
    return EndEvent(attempt, verdict, pulse, status)


def lacks_a_verdict(allocation: Allocation) -> bool:
    """Whether an attempt that a pack has started has yet to report its end."""
    started = allocation.occupants() if allocation.pack else []
    return not all(allocation.spool.verdict(a.entry.token, allocation.job.restart) for a in started)
