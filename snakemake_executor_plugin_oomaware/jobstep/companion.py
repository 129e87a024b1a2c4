"""What the batch script starts. It claims the job's Ticket and runs it, or the pack that it names.

It aborts a job by killing the work and exiting. `scancel` would record the job as cancelled, and
would be a call to SLURM from a compute node.
"""

import os
import time

from . import allocation, nfs
from .node import Node
from .pack import Pack
from .spool import Spool, Ticket, say
from .supervisor import Supervisor, claim, pulse_interval

_PULSE_GRACE_S = 10.0
_TICKET_WAIT_S = 5


def main(folder: str, token: str, staged_log: str, resume: str = "") -> int:
    """With `resume`, take over from a companion that was killed. That starts nothing new."""
    spool, slurm_id = Spool(folder), allocation.slurm_id(os.environ)
    if resume:
        ticket = spool.claimed(token, slurm_id)
    else:
        _wait_for_earlier_run(spool, token)
        ticket = _wait_for_ticket(spool, token)
    if ticket is None:
        say("this attempt was withdrawn or has already run, so there is nothing to do")
        return 1
    if staged_log:
        _move_log(staged_log, f"{ticket.log_dir}/{slurm_id}.log")
    if ticket.pack:
        pack = Pack(token, ticket, Node(spool))
        return pack.take_over() if resume else pack.run()
    supervisor = Supervisor(token, ticket, Node(spool))
    verdict = supervisor.take_over() if resume else supervisor.run()
    return verdict.job_exit_code if verdict else 1


def _wait_for_earlier_run(spool: Spool, token: str) -> None:
    """SLURM requeues the jobs of a node that it can't reach, although they may still be running."""
    restart = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
    while restart and (last := spool.pulse(token)) and last.restart < restart:
        overdue = last.heard + pulse_interval(last.heard - last.started) + _PULSE_GRACE_S
        if spool.verdict(token, last.restart) or time.time() > overdue:
            return
        time.sleep(1)


def _wait_for_ticket(spool: Spool, token: str) -> Ticket | None:
    """A network file system may show the Ticket late; a listing refreshes its view."""
    for _ in range(_TICKET_WAIT_S):
        if ticket := claim(spool, token):
            return ticket
        if any(ended == token for ended, _ in spool.verdicts()):
            break
        time.sleep(1)
        spool.unclaimed()
    return None


def _move_log(staged: str, final: str) -> None:
    """Give the open log its proper name. The link makes a requeued job append to it."""
    nfs.reopen(os.path.dirname(staged))  # an earlier run on another node may have moved it
    try:
        if not os.path.islink(staged):
            os.rename(staged, final)
            os.symlink(final, staged)
    except OSError as error:
        say(f"could not move this log to {final}: {error}")
