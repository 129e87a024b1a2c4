"""A pack: one allocation that runs one attempt after another.

It goes on only while the last attempt's outcome is certain and has left nothing behind. Otherwise
it exits as a job of that attempt alone would, and the executor sends the rest elsewhere.
"""

import os
import time
from collections import deque
from contextlib import suppress

from . import allocation
from .spool import Spool, Ticket, Verdict, is_claimed, say
from .supervisor import MemberSupervisor, Node, claim, first_pulse, may_write, pulse_interval

LINGER_S = 3.0  # how long it waits for another member
_POLL_S = 0.05
_SHARED_MEMORY_NOISE_MB = 8.0


def fits(member: Ticket, left_s: float | None) -> bool:
    """Whether a member is expected to end in the time that the allocation has left."""
    if left_s is None:
        return True
    if member.expected_s is not None:
        return member.expected_s <= left_s
    return member.runtime is not None and 60 * member.runtime <= left_s


class Pack:
    def __init__(self, spool: Spool, token: str, ticket: Ticket, node: Node) -> None:
        self._spool, self._token, self._node = spool, token, node
        self._pulse = first_pulse(ticket)
        self._ends = allocation.end_time(os.environ, ticket, self._pulse.started)
        self._waiting: deque[str] = deque()
        self._listed = 0  # how much of the list of members has been read
        self._next_pulse = 0.0
        self._spared: set[int] = set()
        # A step costs more than a short job. It is needed where the whole step is what gets killed.
        self._needs_steps = not (node.cgroup and node.cgroup.kills_single_processes())

    def run(self) -> int:
        self._write_pulse()
        self._spared = self._node.pids()  # such as a daemon of the --precommand
        shared_mb = self._shared_mb()
        first = True
        while token := self._next(first=first):
            if not (ticket := claim(self._spool, token)):
                continue
            first = False
            verdict, reported = self._supervise(token, ticket, take_over=False)
            if not (verdict and reported and verdict.conclusive) or self._node.watch.evidence:
                return self._end_like(verdict, reported=reported)
            if self._shared_mb() > shared_mb + _SHARED_MEMORY_NOISE_MB:
                say("ending the pack: a job left files in memory, and the next would pay for them")
                break
        return self._end(int(self._node.terminated), conclusive=not self._node.terminated)

    def take_over(self) -> int:
        """See the running member to its end. Its exit status is lost, so no other follows."""
        self._pulse = self._spool.pulse(self._token) or self._pulse
        for token in self._spool.pack_members(self._token):
            if ticket := self._spool.claimed(token, self._pulse.slurm_id):
                verdict, reported = self._supervise(token, ticket, take_over=True)
                return self._end_like(verdict, reported=reported)
        return self._end(1, conclusive=False)

    def _next(self, *, first: bool) -> str | None:
        """The next member to claim, or None if the pack is to end. The first always fits."""
        give_up = time.monotonic() + LINGER_S
        while self._may_go_on():
            if not self._waiting:
                listed, self._listed = self._spool.pack_members_after(self._token, self._listed)
                self._waiting.extend(listed)
            if self._waiting:
                token = self._waiting.popleft()
                member = self._spool.ticket(token)
                left_s = None if first or self._ends is None else self._ends - time.time()
                return token if member is None or fits(member, left_s) else None
            if time.monotonic() >= give_up:
                break
            self._write_pulse()
            self._node.sleep(_POLL_S)
        return None

    def _may_go_on(self) -> bool:
        self._node.sleep(0)
        claimed = is_claimed(self._spool.claim_path(self._token, self._pulse.slurm_id))
        return claimed and not self._node.terminated

    def _supervise(
        self, token: str, ticket: Ticket, *, take_over: bool
    ) -> tuple[Verdict | None, bool]:
        """The member's Verdict, and whether it has reached the spool."""
        ticket = ticket._replace(use_srun=ticket.use_srun and self._needs_steps)
        log = self._open_log(ticket)
        try:
            supervisor = MemberSupervisor(
                self._spool, token, ticket, self._node, log, self._spared, self._write_pulse
            )
            return supervisor.take_over() if take_over else supervisor.run(), supervisor.reported
        finally:
            os.close(log)

    def _open_log(self, member: Ticket) -> int:
        """The member's own log, or else the pack's."""
        if member.log_dir:
            path = f"{member.log_dir}/{self._pulse.slurm_id}.log"
            try:
                os.makedirs(member.log_dir, exist_ok=True)
                return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
            except OSError as error:
                say(f"could not open {path} ({error.strerror}), so that job logs here")
        return os.dup(2)

    def _shared_mb(self) -> float:
        return self._node.cgroup.shared_mb() if self._node.cgroup else 0.0

    def _write_pulse(self) -> None:
        if (now := time.time()) >= self._next_pulse and may_write(self._spool, self._node):
            self._next_pulse = now + pulse_interval(now - self._pulse.started)
            with suppress(OSError):
                self._spool.write_pulse(self._token, self._pulse._replace(heard=now))

    def _end_like(self, member: Verdict | None, *, reported: bool) -> int:
        if member is None:
            return self._end(1, conclusive=False)
        return self._end(member.job_exit_code, conclusive=member.conclusive and reported)

    def _end(self, exit_code: int, *, conclusive: bool) -> int:
        """The pack's own Verdict says that it will claim nothing more, even if it is requeued."""
        self._spool.release(self._token, self._pulse.slurm_id)
        verdict = Verdict(
            self._pulse._replace(heard=time.time()),
            exit_code,
            terminated=self._node.terminated,
            conclusive=conclusive,
        )
        if may_write(self._spool, self._node):
            with suppress(OSError):
                self._spool.write_verdict(self._token, verdict)
        return exit_code
