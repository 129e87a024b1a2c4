"""What the batch script starts. It claims the allocation's attempts, and runs one after another.

It goes on only while the last attempt's outcome is certain and has left nothing behind. Otherwise
it exits as a job of that attempt alone would, and the executor sends the rest elsewhere.

It aborts a job by killing the work and exiting. `scancel` would record the job as cancelled, and
would be a call to SLURM from a compute node.
"""

import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from . import job_variables, nfs, processes
from .cgroup import read_text
from .outputs import remove_outputs
from .spool import Spool, Ticket, Verdict, is_claimed, read_notes, say
from .supervisor import Node, Supervisor, claim, first_pulse, pulse_interval

_PULSE_GRACE_S = 10.0
_TICKET_WAIT_S = 5

_LINGER_S = 3.0  # how long it waits for another member
_POLL_S = 0.05
_SHARED_MEMORY_NOISE_MB = 8.0
_TIMEOUT_GRACE_S = 10.0  # from SIGTERM to SIGKILL
_SUSPENDED_S = 2.0  # if the companion stands still for this long, SLURM has suspended the job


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
    if ticket.pack:
        pack = PackRunner(token, ticket, Node(spool))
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


class PackRunner:
    def __init__(self, token: str, ticket: Ticket, node: Node) -> None:
        self._spool, self._token, self._node = node.spool, token, node
        self._pulse = first_pulse(ticket)
        self._ends = job_variables.end_time(os.environ, ticket, self._pulse.started)
        self._waiting: deque[str] = deque()
        self._listed = 0  # how much of the list of members has been read
        self._next_pulse = 0.0
        self._spared: set[int] = set()
        # A step costs more than a short job. It is needed where the whole step is what gets killed,
        # and where only srun can tell of a kill.
        single = node.cgroup and node.cgroup.kills_single_processes()
        self._needs_steps = not (single and node.watch.counts_kills)

    def run(self) -> int:
        self._write_pulse()
        self._spared = self._node.pids()  # such as a daemon of the --precommand
        shared_mb = self._shared_mb()
        first = True
        while token := self._next(first=first):
            if not (ticket := claim(self._spool, token)):
                continue
            first = False
            with self._member(token, ticket) as member:
                verdict = member.run()
            if self._ends:
                self._ends += member.suspended_s
            if not verdict.conclusive or self._node.watch.evidence:
                return self._end_like(verdict)
            if self._shared_mb() > shared_mb + _SHARED_MEMORY_NOISE_MB:
                say("ending the pack: a job left files in memory, and the next would pay for them")
                break
        return self._end(int(self._node.terminated), conclusive=not self._node.terminated)

    def take_over(self) -> int:
        """See the running member to its end. Its exit status is lost, so no other follows."""
        self._pulse = self._spool.pulse(self._token) or self._pulse
        for token in self._spool.pack_members(self._token):
            if ticket := self._spool.claimed(token, self._pulse.slurm_id):
                with self._member(token, ticket) as member:
                    return self._end_like(member.take_over())
        return self._end(1, conclusive=False)

    def _next(self, *, first: bool) -> str | None:
        """The next member to claim, or None if the pack is to end. The first always fits."""
        give_up = time.monotonic() + _LINGER_S
        while self._may_go_on():
            if not self._waiting:
                listed, self._listed = self._spool.pack_members_after(self._token, self._listed)
                self._waiting.extend(listed)
            if self._waiting:
                token = self._waiting.popleft()
                return token if first or self._fits(self._spool.ticket(token)) else None
            if time.monotonic() >= give_up:
                break
            self._write_pulse()
            self._node.sleep(_POLL_S)
        return None

    def _fits(self, member: Ticket | None) -> bool:
        """One that has been withdrawn takes no time."""
        if member is None or self._ends is None:
            return True
        return time.time() + (member.expected_s or 0) <= self._ends

    def _may_go_on(self) -> bool:
        self._node.sleep(0)
        claimed = is_claimed(self._spool.claim_path(self._token, self._pulse.slurm_id))
        return claimed and not self._node.terminated

    @contextmanager
    def _member(self, token: str, ticket: Ticket) -> Iterator["_Member"]:
        ticket = ticket._replace(use_srun=ticket.use_srun and self._needs_steps)
        log = self._open_log(ticket)
        try:
            with _own_tmpdir(token) as tmpdir:
                yield _Member(
                    token, ticket, self._node, log, self._spared, self._write_pulse, tmpdir
                )
        finally:
            os.close(log)

    def _open_log(self, member: Ticket) -> int:
        """The member's own log, or else the pack's."""
        if member.log_dir:
            path = f"{member.log_dir}/{self._pulse.slurm_id}.log"
            try:
                os.makedirs(member.log_dir, exist_ok=True)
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

    def _end_like(self, member: Verdict | None) -> int:
        if member is None:
            return self._end(1, conclusive=False)
        return self._end(member.job_exit_code, conclusive=member.conclusive)

    def _end(self, exit_code: int, *, conclusive: bool) -> int:
        """The pack's own Verdict says that it will claim nothing more, even if it is requeued."""
        self._spool.release(self._token, self._pulse.slurm_id)
        pulse = self._pulse._replace(heard=time.time())
        verdict = Verdict(pulse, exit_code, terminated=self._node.terminated, conclusive=conclusive)
        self._node.write_verdict(self._token, verdict)
        return exit_code


@contextmanager
def _own_tmpdir(token: str) -> Iterator[str | None]:
    """Where each SLURM job has a tmpdir that starts empty and ends with it, so has each member."""
    folder = None
    if shared := job_variables.own_tmpdir(os.environ, read_text("/proc/self/mountinfo")):
        with suppress(OSError):  # then it is no use to the job either
            os.makedirs(f"{shared}/{token}.tmp", 0o700, exist_ok=True)
            folder = f"{shared}/{token}.tmp"
    try:
        yield folder
    finally:
        if folder:
            _remove_tree(folder)


def _remove_tree(folder: str) -> None:
    """Also the read-only folders in it, which tools such as Go and Apptainer leave."""
    for parent, names, _ in () if os.path.islink(folder) else os.walk(folder):
        for path in (f"{parent}/{name}" for name in names):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    remove_outputs([], [folder])


class _Member(Supervisor):
    """Runs one attempt of a pack. It has a log and a time limit of its own, and others follow."""

    def __init__(
        self,
        token: str,
        ticket: Ticket,
        node: Node,
        log: int,
        spared: set[int],
        on_pulse: Callable[[], None],
        tmpdir: str | None,
    ) -> None:
        super().__init__(token, ticket, node, log)
        self._spared, self._on_pulse = spared, on_pulse
        self._earlier_cpu_s = node.cpu_seconds() or 0.0
        self.suspended_s = 0.0  # SLURM does not count this against a time limit
        self._last_look = time.monotonic()
        if tmpdir:
            self._environ["TMPDIR"] = tmpdir
        node.watch.start_over()

    def _must_abort(self) -> bool:
        before, self._last_look = self._last_look, time.monotonic()
        if self._last_look - before >= _SUSPENDED_S:
            self.suspended_s += self._last_look - before
        if self._ticket.runtime:
            used_s = time.time() - self._pulse.started - self.suspended_s
            overtime_s = used_s - 60 * self._ticket.runtime
            if overtime_s >= 0 and not self._timed_out and not self._node.terminated:
                self._timed_out = True
                say(f"the job has reached its time limit of {self._ticket.runtime} min", self._log)
                self._signal_work(signal.SIGTERM)
            if self._timed_out and overtime_s >= _TIMEOUT_GRACE_S:
                for first in read_notes(self._notes).pid:  # a step does not descend from us
                    processes.kill_all({first, *processes.descendants(first)}.copy)
                return True
        return super()._must_abort()

    def _is_certain(self, *, succeeded: bool, quiet: bool) -> bool:
        """A failure is certain too if the work chose its own exit code, and so was not killed."""
        if self._killed_by_slurm() and not (succeeded and self._ticket.ignore_oom):
            return False
        quiet = quiet or (not self._watch.counts_kills and self._quiet_without_counter())
        failed = self._timed_out or 0 < (self._exit_code or 0) < 128
        return (failed and quiet) or super()._is_certain(succeeded=succeeded, quiet=quiet)

    def _quiet_without_counter(self) -> bool:
        """True if the job never reached its limit, or its step has ended with no kill reported."""
        cgroup = self._node.cgroup
        if self._took_over or self._log_has(r"oom.kill event|Out Of Memory"):
            return False
        return self._ticket.use_srun or not (cgroup and cgroup.has_been_full())

    def _killed_by_slurm(self) -> bool:
        """OverMemoryKill leaves no trace but a line in the log of the step that it kills."""
        return self._log_has(rf"StepId={self._pulse.raw_id}\.\w+ exceeded (virtual )?memory limit")

    def _write_pulse(self) -> None:
        super()._write_pulse()
        self._on_pulse()
