"""What the batch script starts. It claims the allocation's attempts, and runs one after another.

It goes on only while the last attempt's outcome is certain and has left nothing behind. Otherwise
it exits as a job of that attempt alone would, and the executor sends the rest elsewhere.

It aborts a job by killing the work and exiting. `scancel` would record the job as cancelled, and
would be a call to SLURM from a compute node.
"""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from . import job_variables, nfs
from .cgroup import read_text
from .node import Node
from .outputs import remove_outputs
from .spool import Spool, Ticket, Verdict, is_claimed, say
from .supervisor import Share, Supervisor, claim, first_pulse, pulse_interval

_PULSE_GRACE_S = 10.0  # a run whose Pulse is this late is taken to be dead
_TICKET_WAIT_S = 5
_LINGER_S = 3.0  # how long it waits for another attempt
_POLL_S = (0.01, 0.05)  # at first, when the next job of a chain is due, and later
_SHARED_MEMORY_NOISE_MB = 8.0


def main(folder: str, token: str, staged_log: str, resume: str = "") -> int:
    """With `resume`, take over from a companion that was killed. That starts nothing new."""
    spool, slurm_id = Spool(folder), job_variables.slurm_id(os.environ)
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
    return Companion(token, ticket, Node(spool)).run(resume=bool(resume))


class Companion:
    """Runs the command of the allocation's own Ticket, or else the Tickets on its list."""

    def __init__(self, token: str, ticket: Ticket, node: Node) -> None:
        self._spool, self._token, self._ticket, self._node = node.spool, token, ticket, node
        self._pulse = first_pulse(ticket)
        self._ends = job_variables.end_time(os.environ, ticket, self._pulse.started)
        self._waiting: deque[str] = deque()
        self._list_offset = 0  # how much of the list has been read
        self._next_pulse = 0.0
        self._idle_s: float | None = None  # unknown to a companion that takes over
        self._spared: frozenset[int] = frozenset()

    def run(self, *, resume: bool) -> int:
        """Return the exit code of the SLURM job. With `resume`, only finish the running attempt."""
        for token, ticket in self._attempts(resume=resume):
            with self._supervisor(token, ticket) as supervisor:
                verdict = supervisor.take_over() if resume else supervisor.run()
            if self._ends:
                self._ends += supervisor.suspended_s
            exit_code = verdict.job_exit_code if verdict else 1
            conclusive = verdict is not None and verdict.conclusive
            if token == self._token:  # so the allocation's Verdict is written
                return exit_code
            if resume or not conclusive or self._node.watch.evidence:
                return self._end(exit_code, conclusive=conclusive)
        cut_short = resume or self._node.terminated
        return self._end(int(cut_short), conclusive=not cut_short)

    def _attempts(self, *, resume: bool) -> Iterator[tuple[str, Ticket]]:
        if self._ticket.command:
            return iter([(self._token, self._ticket)])
        return self._claimed_already() if resume else self._claim_in_turn()

    def _claimed_already(self) -> Iterator[tuple[str, Ticket]]:
        """The listed attempt that a killed companion has left running, if there is one."""
        self._pulse = self._spool.pulse(self._token) or self._pulse
        for token in self._spool.pack_members(self._token):
            if ticket := self._spool.claimed(token, self._pulse.slurm_id):
                yield token, ticket

    def _claim_in_turn(self) -> Iterator[tuple[str, Ticket]]:
        """Claim each listed attempt when the one before it is over."""
        self._write_pulse()
        self._spared = frozenset(self._node.pids())  # such as a daemon of the --precommand
        shared_mb = self._shared_mb()
        first, self._idle_s = True, 0.0
        while True:
            idle_since = time.monotonic()
            token = self._next(first=first)
            self._idle_s += time.monotonic() - idle_since
            if token is None:
                return
            if not (ticket := claim(self._spool, token)):
                continue
            first = False
            yield token, ticket
            if self._shared_mb() > shared_mb + _SHARED_MEMORY_NOISE_MB:
                say("ending the pack: a job left files in memory, and the next would pay for them")
                return

    def _next(self, *, first: bool) -> str | None:
        """Wait for the next token on the list. None if the allocation is to end instead."""
        since, (soonest, latest) = time.monotonic(), _POLL_S
        while self._may_go_on():
            if not self._waiting:
                offset = self._list_offset
                listed, self._list_offset = self._spool.pack_members_after(self._token, offset)
                self._waiting.extend(listed)
            if self._waiting:
                token = self._waiting.popleft()
                return token if first or self._fits(self._spool.ticket(token)) else None
            if (waited_s := time.monotonic() - since) >= _LINGER_S:
                break
            self._write_pulse()
            self._node.sleep(min(latest, max(soonest, waited_s / 10)))
        return None

    def _fits(self, ticket: Ticket | None) -> bool:
        """Whether the attempt should end in the time left. None stands for a withdrawn one."""
        if ticket is None or self._ends is None:
            return True
        return time.time() + (ticket.expected_s or 0) <= self._ends

    def _may_go_on(self) -> bool:
        self._node.sleep(0)
        claimed = is_claimed(self._spool.claim_path(self._token, self._pulse.slurm_id))
        return claimed and not self._node.terminated

    @contextmanager
    def _supervisor(self, token: str, ticket: Ticket) -> Iterator[Supervisor]:
        """Set an attempt up. One that others may follow gets its own log, tmpdir and limit."""
        node = self._node
        if token == self._token:
            yield Supervisor(token, ticket, node, Share())
            return
        ticket = ticket._replace(use_srun=ticket.use_srun and self._needs_steps)
        log = self._open_log(ticket)
        try:
            with _own_tmpdir(token) as tmpdir:
                node.watch.start_over()
                share = Share(
                    log=log,
                    tmpdir=tmpdir,
                    time_limit=ticket.runtime,
                    spared=self._spared,
                    earlier_cpu_s=node.cpu_seconds() or 0.0,
                    slurm_reports_end=False,
                    on_pulse=self._write_pulse,
                )
                yield Supervisor(token, ticket, node, share)
        finally:
            os.close(log)

    @cached_property
    def _needs_steps(self) -> bool:
        """Whether a kill takes a whole step, or shows only to srun. Otherwise a step is a waste."""
        cgroup = self._node.cgroup
        return not (cgroup and cgroup.kills_single_processes() and self._node.watch.counts_kills)

    def _open_log(self, ticket: Ticket) -> int:
        """Open the attempt's own log, or else the allocation's."""
        if ticket.log_dir:
            path = f"{ticket.log_dir}/{self._pulse.slurm_id}.log"
            try:
                os.makedirs(ticket.log_dir, exist_ok=True)
                return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            except OSError as error:
                say(f"could not open {path} ({error.strerror}), so that job logs here")
        return os.dup(2)

    def _shared_mb(self) -> float:
        return self._node.cgroup.shared_mb() if self._node.cgroup else 0.0

    def _write_pulse(self) -> None:
        if (now := time.time()) >= self._next_pulse:
            self._next_pulse = now + pulse_interval(now - self._pulse.started)
            self._node.write_pulse(self._token, self._pulse._replace(heard=now))

    def _end(self, exit_code: int, *, conclusive: bool) -> int:
        """Write the allocation's Verdict. It claims nothing more, even if it is requeued."""
        self._spool.release(self._token, self._pulse.slurm_id)
        pulse = self._pulse._replace(heard=time.time())
        verdict = Verdict(pulse, exit_code, terminated=self._node.terminated, conclusive=conclusive)
        self._node.write_verdict(self._token, verdict._replace(idle_s=self._idle_s))
        return exit_code


def _wait_for_earlier_run(spool: Spool, token: str) -> None:
    """In a requeued job, wait until its earlier run has ended or has stopped reporting.

    SLURM requeues the jobs of a node that it can't reach, although they may still be running.
    """
    restart = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
    while restart and (last := spool.pulse(token)) and last.restart < restart:
        overdue = last.heard + pulse_interval(last.heard - last.started) + _PULSE_GRACE_S
        if spool.verdict(token, last.restart) or time.time() > overdue:
            return
        time.sleep(1)


def _wait_for_ticket(spool: Spool, token: str) -> Ticket | None:
    """Claim the Ticket, trying for a few seconds: a network file system may show it late."""
    for _ in range(_TICKET_WAIT_S):
        if ticket := claim(spool, token):
            return ticket
        if any(ended == token for ended, _ in spool.verdicts()):
            break
        time.sleep(1)
        spool.unclaimed()  # a listing refreshes the cache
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


@contextmanager
def _own_tmpdir(token: str) -> Iterator[str | None]:
    """Give the attempt an empty tmpdir of its own, if the site gives each SLURM job one."""
    folder = None
    if shared := job_variables.own_tmpdir(os.environ, read_text("/proc/self/mountinfo")):
        with suppress(OSError):  # then it is no use to the job either
            os.makedirs(f"{shared}/{token}.tmp", 0o700, exist_ok=True)
            folder = f"{shared}/{token}.tmp"
    try:
        yield folder
    finally:
        if folder:
            _remove_tmpdir(folder)


def _remove_tmpdir(folder: str) -> None:
    """Remove it even if it holds read-only folders, which tools such as Go and Apptainer leave."""
    for parent, names, _ in () if os.path.islink(folder) else os.walk(folder):
        for path in (f"{parent}/{name}" for name in names):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    remove_outputs([], [folder])
