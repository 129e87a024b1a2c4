"""One attempt: start the work, watch it, end it at the first OOM, and write the Verdict."""

import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from . import job_variables, nfs, processes
from .job_variables import without_array
from .node import Node
from .outputs import remove_outputs, still_ours, undo_updates
from .relay import announce_end
from .spool import (
    EXIT_OOM,
    RUN_MARK,
    Notes,
    Pulse,
    Spool,
    Ticket,
    Verdict,
    is_claimed,
    read_notes,
    remove,
    say,
    without_blocking,
)
from .steps import SLURMD_SPOOL
from .watch import NODE_OOM, TICK_S, Sentries

_PULSE_S = (2.0, 30.0)  # a young job reports often, an old one seldom
_SRUN_WAIT_S = 0.7
_LATE_SIGTERM_S = (2.0, 10.0)  # the longest wait for any job, and for one that acts on itself
_TIMEOUT_GRACE_S = 10.0  # from SIGTERM to SIGKILL
_SUSPENDED_S = 2.0  # if the companion stands still for this long, SLURM has suspended the job
_TAIL_LENGTH = 1 << 16
_JOB_IS_OVER = r"srun: error: .*(has expired|pending execution|already completing|Invalid job id)"
_NODE_FAILURE = r"srun: error: Node failure on \S+"
_STEP_RAN_OUT = (
    r"Detected \d+ oom[-_]kill event\S* in StepId={job}\.\d+"
    r"|StepId={job}\.\d+ exceeded (virtual )?memory limit \([^)\n]*\)"
)
_NO_SRUN = "srun was not found on the node. Put it on the job's PATH, or pass --oomaware-no-srun"


class Share(NamedTuple):
    """An attempt's part of its allocation. The defaults give it the whole."""

    log: int = 2  # a file descriptor
    tmpdir: str | None = None
    time_limit: int | None = None  # in minutes, if the companion is to enforce one
    spared: frozenset[int] = frozenset()  # processes that are not its own, and outlive it
    earlier_cpu_s: float = 0.0  # what the allocation had used before it
    slurm_reports_end: bool = True  # SLURM's record of the job will tell how this attempt ended
    on_pulse: Callable[[], None] | None = None


class Supervisor:
    """Runs one attempt."""

    def __init__(self, token: str, ticket: Ticket, node: Node, share: Share) -> None:
        self._spool, self._token, self._ticket = node.spool, token, ticket
        self._node, self._watch, self._share, self._log = node, node.watch, share, share.log
        self._pulse, self._environ = first_pulse(ticket), without_array(os.environ)
        self._environ.pop(SLURMD_SPOOL, None)
        if share.tmpdir:
            self._environ["TMPDIR"] = share.tmpdir
        self._claim = node.spool.claim_path(token, self._pulse.slurm_id)
        self._notes = node.spool.notes_path(token)
        self._log_start = os.fstat(share.log).st_size
        self._sentries: Sentries | None = None
        self._exit_code: int | None = None
        self._own_usage = Notes()  # what `wait4` says, for a command that notes nothing
        self._took_over = False
        self._timed_out = False
        self._earlier_cpu_s = share.earlier_cpu_s
        self._last_look = time.monotonic()
        self.suspended_s = 0.0  # SLURM does not count this against a time limit

    def run(self) -> Verdict:
        with suppress(OSError):
            os.write(self._log, f"{RUN_MARK} {self._pulse.node}\n".encode())
        remove(self._notes)
        self._node.steps.take()  # those of earlier attempts
        return self._start_and_supervise()

    def take_over(self) -> Verdict | None:
        """Watch work that a killed companion started. None if it had not started any."""
        last = self._spool.pulse(self._token)
        if last is None or last.restart != self._pulse.restart:
            return None
        say("the companion was killed; another takes over", self._log)
        self._pulse, self._took_over = last, True
        self._watch.meter.peak = last.peak_mb
        self._earlier_cpu_s = max(0.0, self._earlier_cpu_s - (last.cpu_s or 0.0))
        return self._supervise()

    def _start_and_supervise(self) -> Verdict:
        try:
            os.chdir(self._ticket.workdir)
            if self._pulse.nodes > 1 and not (self._sentries or self._ticket.ignore_oom):
                self._sentries = Sentries(self._pulse)
            self._pulse = self._pulse._replace(child=self._start_work())
        except OSError as error:
            no_srun = isinstance(error, FileNotFoundError) and error.filename == "srun"
            reason = _NO_SRUN if no_srun else str(error)
            say(f"could not start the job: {reason}", self._log)
            return self._report(_not_started(self._pulse, reason), release=True)
        return self._supervise()

    def _start_work(self) -> int:
        argv = [*self._ticket.command, self._claim, self._notes]
        if self._ticket.use_srun:
            argv, environ = job_variables.as_step(argv, self._environ, self._pulse.node)
        else:
            environ = job_variables.for_own_steps(self._environ)
        files: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        if self._log != 2:
            files += [(os.POSIX_SPAWN_DUP2, self._log, stream) for stream in (1, 2)]
        defaults = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT)
        return os.posix_spawnp(argv[0], argv, environ, file_actions=files, setsigdef=defaults)

    def _supervise(self) -> Verdict:
        next_pulse = 0.0
        while not (self._work_ended() or self._enforce_time_limit() or self._ran_out_of_memory()):
            if time.monotonic() >= next_pulse and not self._watch.throttling:
                self._write_pulse()
                next_pulse = time.monotonic() + pulse_interval(time.time() - self._pulse.started)
            self._wait(TICK_S)
            self._watch.sample()
        self._wait(0)
        self._watch.sample(thorough=True)
        if self._got_no_step():
            self._node.terminated |= self._log_has(_JOB_IS_OVER)  # SIGTERM came before we listened
            if not self._node.terminated:
                say("srun could not start a job step, so the job runs without one", self._log)
                self._ticket, self._exit_code = self._ticket._replace(use_srun=False), None
                return self._start_and_supervise()
        all_gone = self._end_work()
        if self._pulse.nodes > 1:  # the others may have written them
            nfs.renew([*self._ticket.written, *self._ticket.outputs, *self._ticket.logs])
        if self._exit_code == 0:
            self._await_late_sigterm()
        notes = read_notes(self._notes)
        verdict = self._conclude(notes, all_gone=all_gone)
        if verdict.oom:
            say(f"job {self._pulse.slurm_id} ran out of memory: {verdict.oom}", self._log)
        # The work removes its outputs after a plain failure, but not if it was killed or stopped.
        spoiled = still_ours(notes) if verdict.terminated else verdict.oom or verdict.timed_out
        claimed = is_claimed(self._claim)
        if spoiled and claimed:
            remove_outputs(self._ticket.outputs, self._ticket.directories)
        ours = (claimed and not verdict.terminated) or still_ours(notes)
        if ours and all_gone and not verdict.clean:
            undo_updates(self._ticket, self._log)
        return self._report(verdict, release=all_gone and not verdict.terminated)

    def _await_late_sigterm(self) -> None:
        """After `scontrol requeue; exit 0`, the work may be gone before SLURM's signal comes.

        A script can hide that call, so every job waits a little: a hundredth of its run time.
        """
        usual_s, longest_s = _LATE_SIGTERM_S
        usual_s = min(usual_s, (time.time() - self._pulse.started) / 100)
        deadline = time.monotonic() + (longest_s if self._ticket.acts_on_own_job else usual_s)
        while not self._node.terminated and (left_s := deadline - time.monotonic()) > 0:
            self._wait(left_s)

    def _got_no_step(self) -> bool:
        """srun gave up before the work began, as it does if slurmctld is down or too busy."""
        gave_up = self._ticket.use_srun and self._exit_code == job_variables.EXIT_NO_STEP
        return gave_up and not (self._watch.evidence or read_notes(self._notes).pid)

    def _log_has(self, pattern: str) -> bool:
        return bool(self._find_in_log(pattern))

    def _find_in_log(self, pattern: str) -> str:
        """Search the end of this attempt's log, by way of /proc: SLURM opens it write-only."""
        return _find_near_end(pattern, f"/proc/self/fd/{self._log}", self._log_start)

    def _said_by_srun(self, pattern: str) -> str:
        """Search the job's log, and the rule's, to which it may send its own srun's messages."""
        in_rule_logs = (_find_near_end(pattern, path) for path in self._ticket.logs)
        return self._find_in_log(pattern) or next(filter(None, in_rule_logs), "")

    def _may_have_missed_a_kill(self) -> bool:
        """cgroup v1 forgets a kill when its step ends, and OverMemoryKill bypasses the kernel."""
        cgroup = self._node.cgroup
        return not (
            cgroup and cgroup.limit_mb() and (cgroup.v2 or self._kernel_quiet(made_steps=True))
        )

    def _kernel_quiet(self, *, made_steps: bool) -> bool:
        """Without steps, even cgroup v1 forgets no kill, so any other on the node is not ours."""
        watch, cgroup = self._watch, self._node.cgroup
        if self._pulse.nodes > 1 or self._took_over or watch.evidence:
            return False
        counted = cgroup is not None and bool(cgroup.limit_mb()) and watch.counts_kills
        return watch.kernel_quiet or (counted and not (made_steps or self._ticket.use_srun))

    def _made_steps(self) -> bool:
        """Whether the rule started job steps of its own, or may have done so unseen."""
        count = self._node.steps.take()
        if count is None or self._took_over or self._pulse.nodes > 1:
            return True
        return count > self._ticket.use_srun

    def _enforce_time_limit(self) -> bool:
        """Send SIGTERM at the limit. After a grace time, kill the work and return True."""
        before, self._last_look = self._last_look, time.monotonic()
        if self._last_look - before >= _SUSPENDED_S:
            self.suspended_s += self._last_look - before
        if not (minutes := self._share.time_limit):
            return False
        overtime_s = time.time() - self._pulse.started - self.suspended_s - 60 * minutes
        if overtime_s >= 0 and not self._timed_out and not self._node.terminated:
            self._timed_out = True
            say(f"the job has reached its time limit of {minutes} min", self._log)
            self._signal_work(signal.SIGTERM)
        if not (self._timed_out and overtime_s >= _TIMEOUT_GRACE_S):
            return False
        for first in read_notes(self._notes).pid:  # a step does not descend from us
            processes.kill_all({first, *processes.descendants(first)}.copy)
        return True

    def _ran_out_of_memory(self) -> bool:
        if self._sentries and not self._watch.evidence:
            self._watch.evidence = self._sentries.evidence()
        return bool(self._watch.evidence) and not self._ticket.ignore_oom

    def _work_ended(self) -> bool:
        if self._exit_code is not None:
            return True
        if self._took_over:
            if not processes.alive(self._pulse.child):  # not our child, so its status is lost
                self._exit_code = 0 if read_notes(self._notes).succeeded == (True,) else 1
        elif (ended := os.wait4(self._pulse.child, os.WNOHANG))[0]:
            _, status, usage = ended
            self._exit_code = os.waitstatus_to_exitcode(status)
            if not self._ticket.use_srun:
                cpu_s = usage.ru_utime + usage.ru_stime
                self._own_usage = Notes(peak_mb=(usage.ru_maxrss / 1024,), cpu_s=(cpu_s,))
            elif not self._exit_code and any(map(processes.alive, read_notes(self._notes).pid[:1])):
                self._exit_code = 1  # the srun of 22.05 exits with 0 when it gives up on a step
        return self._exit_code is not None

    def _wait(self, seconds: float) -> None:
        for number in self._node.sleep(seconds):
            self._signal_work(number)

    def _signal_work(self, number: int) -> None:
        """Signal the command itself, since srun would answer SIGTERM by killing its step."""
        if not self._work_ended():
            processes.send([*read_notes(self._notes).pid, self._pulse.child][0], number)

    def _end_work(self) -> bool:
        """Leave no process behind. srun goes last, so that SLURM records the step's true end."""
        self._watch.lift_throttle(self._pulse.child)
        if self._sentries:
            self._watch.evidence = self._watch.evidence or self._sentries.dismiss()

        def find() -> set[int]:
            return self._node.pids() - self._share.spared

        if not self._work_ended() and self._ticket.use_srun:
            srun = {self._pulse.child, *processes.descendants(self._pulse.child, find())}
            processes.kill_all(lambda: find() - srun)
            deadline = time.monotonic() + _SRUN_WAIT_S
            while not self._work_ended() and time.monotonic() < deadline:
                self._wait(0.05)
        if not (left := set(filter(processes.is_work, find()))):
            return True
        if self._work_ended() and not self._ticket.use_srun and not self._sentries:
            announce_end(left, self._log)
        all_gone = processes.kill_all(find)
        self._work_ended()  # reap it
        return all_gone

    def _conclude(self, notes: Notes, *, all_gone: bool) -> Verdict:
        watch, alone, cgroup = self._watch, self._pulse.nodes == 1, self._node.cgroup
        for resident_mb in notes.peak_mb or self._own_usage.peak_mb:
            watch.meter.add_process_peak(resident_mb)
        made_steps = self._made_steps()
        if steps_in_doubt := made_steps and not watch.evidence and self._may_have_missed_a_kill():
            said = self._said_by_srun(_STEP_RAN_OUT.format(job=self._pulse.raw_id))
            watch.evidence = said and f"SLURM reports: {said}"
        # SLURM can't signal a job whose slurmd is dead. It tells only srun, which gives up.
        in_doubt = made_steps or self._exit_code or notes.succeeded != (True,)
        node_failure = self._said_by_srun(_NODE_FAILURE) if in_doubt else ""
        # SLURM may signal the work first, or the work alone.
        signalled = any(notes.terminated) or self._exit_code == -signal.SIGTERM
        stopped = self._node.terminated or (signalled and not self._timed_out)
        terminated = stopped or bool(node_failure and not watch.evidence)
        evidence = "" if self._ticket.ignore_oom and self._exit_code == 0 else watch.evidence
        succeeded = self._exit_code == 0 and not evidence and not self._timed_out
        quiet = self._kernel_quiet(made_steps=made_steps)
        check_steps = steps_in_doubt and not watch.evidence
        certain = bool(evidence) or self._is_certain(succeeded=succeeded, quiet=quiet)
        began = min(notes.rule_started, default=None)
        return Verdict(
            pulse=self._current(notes),
            exit_code=0 if succeeded else EXIT_OOM if evidence else 1,
            oom=evidence,
            terminated=terminated,
            conclusive=certain and alone and all_gone and not (terminated or check_steps),
            kernel_quiet=quiet,
            enforced=bool(cgroup and cgroup.limit_mb()),
            rule_exit_codes=notes.rule_exit_code,
            curve=() if succeeded else watch.meter.curve,
            timed_out=self._timed_out and not evidence,
            node_oom=evidence.startswith(NODE_OOM),
            startup_s=None if began is None else max(0.0, began - self._pulse.started),
            loading=notes.loading[-1:] == (True,) and not succeeded,
            log_tail="\n".join(notes.log_tail)[-_TAIL_LENGTH:],
            sizes=nfs.sizes(self._ticket.written) if succeeded else None,
            check_steps=check_steps,
            node_failure=node_failure,
        )

    def _is_certain(self, *, succeeded: bool, quiet: bool) -> bool:
        """Whether SLURM can have nothing to add to an end without an OOM.

        If SLURM won't report this attempt's end, the log has to do. A failure is then certain
        too, provided that the work chose its own exit code and so was not killed.
        """
        excused = succeeded and self._ticket.ignore_oom
        if excused or self._share.slurm_reports_end:
            return excused or (succeeded and quiet)
        if self._killed_by_slurm():
            return False
        quiet = quiet or (not self._watch.counts_kills and self._quiet_without_counter())
        return quiet and (succeeded or self._timed_out or 0 < (self._exit_code or 0) < 128)

    def _quiet_without_counter(self) -> bool:
        """True if the job never reached its limit, or its step has ended with no kill reported."""
        cgroup = self._node.cgroup
        if self._took_over or self._log_has(r"oom.kill event|Out Of Memory"):
            return False
        return self._ticket.use_srun or not (cgroup and cgroup.has_been_full())

    def _killed_by_slurm(self) -> bool:
        """OverMemoryKill leaves no trace but a line in the log of the step that it kills."""
        return self._log_has(rf"StepId={self._pulse.raw_id}\.\w+ exceeded (virtual )?memory limit")

    def _current(self, notes: Notes) -> Pulse:
        cgroup, meter = self._node.cgroup, self._watch.meter
        limit = cgroup.limit_mb() if cgroup else None
        if cpu_s := self._node.cpu_seconds():
            cpu_s = max(0.0, cpu_s - self._earlier_cpu_s)
        return self._pulse._replace(
            mem_mb=self._pulse.mem_mb or (round(limit) if limit else None),
            heard=time.time(),
            used_mb=meter.used,
            peak_mb=self._watch.peak,
            starved=self._watch.mappings.starved,
            cpu_s=cpu_s or max(notes.cpu_s or self._own_usage.cpu_s, default=None),
        )

    def _write_pulse(self) -> None:
        self._node.write_pulse(self._token, self._current(Notes()))
        if self._share.on_pulse:
            self._share.on_pulse()

    def _report(self, verdict: Verdict, *, release: bool) -> Verdict:
        """Write the Verdict, and return it. It is not conclusive if it could not be written."""
        if release:
            self._spool.release(self._token, self._pulse.slurm_id)
        written = self._node.write_verdict(self._token, verdict, self._log)
        return verdict._replace(conclusive=verdict.conclusive and written)


def claim(spool: Spool, token: str) -> Ticket | None:
    """Take the Ticket for this job. If it can't be read, the attempt fails."""
    slurm_id, problems = job_variables.slurm_id(os.environ), list[str]()
    ticket = Spool(spool.folder, problems.append).claim(token, slurm_id)
    if problems:
        say(problems[0])
        pulse = first_pulse(Ticket([], "", {}))
        spool.release(token, slurm_id)
        with suppress(OSError):
            spool.write_verdict(token, _not_started(pulse, problems[0].rstrip(".")))
    return ticket


def first_pulse(ticket: Ticket) -> Pulse:
    now = time.time()
    return job_variables.describe(os.environ, ticket)._replace(started=now, heard=now)


def pulse_interval(age_s: float) -> float:
    soonest, latest = _PULSE_S
    return min(latest, max(soonest, age_s / 4))


def _find_near_end(pattern: str, path: str, start: int = 0) -> str:
    """The first match in the end of a file, after `start`. It does not block on a pipe."""
    with suppress(OSError), open(path, "rb", opener=without_blocking) as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(begin := max(start, size - _TAIL_LENGTH))
        if match := re.search(pattern.encode(), file.read(max(0, size - begin))):
            return match[0].decode(errors="replace")
    return ""


def _not_started(pulse: Pulse, reason: str) -> Verdict:
    return Verdict(pulse, exit_code=1, conclusive=True, kernel_quiet=True, start_error=reason)
