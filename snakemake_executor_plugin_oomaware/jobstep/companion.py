"""The supervisor of one attempt: start the work, watch it, end it at the first OOM, report.

It aborts by killing the work and exiting. `scancel` would record the job as cancelled, and
would be a call to SLURM from a compute node.
"""

import os
import select
import signal
import time
from contextlib import suppress

from . import allocation, processes
from .cgroup import JobCgroup
from .outputs import remove_outputs
from .sentry import Sentries
from .spool import EXIT_OOM, RUN_MARK, Pulse, Spool, Ticket, Verdict, read_notes, remove
from .watch import TICK_S, Watch

_PULSE_S = (2.0, 30.0)  # a young job reports often, an old one seldom
_PULSE_GRACE_S = 10.0
_TICKET_WAIT_S = 5
_KILL_WAIT_S = 10.0
_SRUN_WAIT_S = 0.7


def main(folder: str, token: str, staged_log: str, resume: str = "") -> int:
    """Run the attempt. With `resume`, take over from a companion that was killed."""
    spool = Spool(folder)
    _wait_for_earlier_run(spool, token)
    ticket = _wait_for_ticket(spool, token)
    if ticket is None:
        _say("this attempt was withdrawn or has already run, so there is nothing to do")
        return 1
    companion = Companion(spool, token, ticket)
    if resume:
        return companion.take_over()
    if staged_log:
        _move_log(staged_log, f"{ticket.log_dir}/{allocation.slurm_id(os.environ)}.log")
    return companion.run()


class Companion:
    def __init__(self, spool: Spool, token: str, ticket: Ticket) -> None:
        self._spool, self._token, self._ticket = spool, token, ticket
        self._notes = spool.notes_path(token)
        self._pulse = allocation.describe(os.environ, ticket)._replace(started=time.time())
        self._watch = Watch(self._pulse.node, JobCgroup.find())
        self._sentries: Sentries | None = None
        self._exit_code: int | None = None
        self._terminated = False
        self._took_over = False
        self._signals = processes.listen(signal.SIGCHLD)

    def run(self) -> int:
        _write(f"{RUN_MARK} {self._pulse.node}")
        remove(self._notes)
        try:
            os.chdir(self._ticket.workdir)
            if self._pulse.nodes > 1 and not self._ticket.ignore_oom:
                self._sentries = Sentries(self._pulse)
            self._pulse = self._pulse._replace(child=self._start_work())
        except OSError as error:
            _say(f"could not start the job: {error}")
            return 1
        return self._supervise()

    def take_over(self) -> int:
        last = self._spool.pulse(self._token)
        if last is None or last.restart != self._pulse.restart:
            return 1
        _say("the companion was killed; another takes over")
        self._pulse, self._took_over = last, True
        self._watch.meter.peak = last.peak_mb
        return self._supervise()

    def _start_work(self) -> int:
        claim = self._spool.claim_path(self._token, self._pulse.slurm_id)
        argv = [*self._ticket.command, claim, self._notes]
        if self._ticket.use_srun:
            argv, environ = allocation.as_step(argv, os.environ, self._pulse.node)
        else:
            environ = allocation.for_own_steps(os.environ)
        no_input = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
        defaults = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT)
        return os.posix_spawnp(argv[0], argv, environ, file_actions=[no_input], setsigdef=defaults)

    def _supervise(self) -> int:
        next_pulse = 0.0
        while not self._work_ended() and not self._must_abort():
            if time.monotonic() >= next_pulse and not self._watch.throttling:
                next_pulse = time.monotonic() + self._write_pulse()
            self._wait(TICK_S)
            self._watch.sample()
        self._wait(0)
        self._watch.sample(thorough=True)
        verdict = self._conclude(all_gone=self._end_work())
        if verdict.oom:
            _say(f"job {self._pulse.slurm_id} ran out of memory: {verdict.oom}")
        if verdict.exit_code == EXIT_OOM or verdict.terminated:
            remove_outputs(self._ticket.outputs, self._ticket.directories)
        if verdict.conclusive:
            self._spool.release(self._token, self._pulse.slurm_id)
        try:
            self._spool.write_verdict(self._token, verdict)
        except OSError as error:
            _say(f"could not write the verdict ({error}); SLURM's record will be used")
        return verdict.exit_code or int(verdict.terminated)

    def _must_abort(self) -> bool:
        if self._sentries and not self._watch.evidence:
            self._watch.evidence = self._sentries.evidence()
        return bool(self._watch.evidence) and not self._ticket.ignore_oom

    def _work_ended(self) -> bool:
        if self._exit_code is not None:
            return True
        if not self._took_over:
            pid, status = os.waitpid(self._pulse.child, os.WNOHANG)
            self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
        elif not processes.alive(self._pulse.child):  # not our child, so its status is lost
            self._exit_code = 0 if read_notes(self._notes).succeeded == (True,) else 1
        return self._exit_code is not None

    def _wait(self, seconds: float) -> None:
        """Sleep, but wake for the work's end and for signals, which are the rule's to handle."""
        if not select.select([self._signals], [], [], seconds)[0]:
            return
        for number in set(os.read(self._signals, 64)) & set(processes.PASSED_ON):
            self._terminated |= number == signal.SIGTERM
            if not self._work_ended():
                # srun answers SIGTERM by killing its step, so go round it.
                processes.send([*read_notes(self._notes).pid, self._pulse.child][0], number)

    def _end_work(self) -> bool:
        """Leave no process behind. srun goes last, so that SLURM records the step's true end."""
        self._watch.lift_throttle(self._pulse.child)
        if self._sentries:
            self._watch.evidence = self._watch.evidence or self._sentries.dismiss()
        cgroup = self._watch.cgroup
        if cgroup is None:
            return self._ticket.use_srun  # then the end of the step has ended them
        if self._ticket.use_srun and not self._work_ended():
            srun = {self._pulse.child, *processes.descendants(self._pulse.child, cgroup.pids())}
            processes.kill_all(lambda: cgroup.pids() - srun, _KILL_WAIT_S)
            deadline = time.monotonic() + _SRUN_WAIT_S
            while not self._work_ended() and time.monotonic() < deadline:
                self._wait(0.05)
        return processes.kill_all(cgroup.pids, _KILL_WAIT_S)

    def _conclude(self, *, all_gone: bool) -> Verdict:
        watch, alone = self._watch, self._pulse.nodes == 1
        for resident_mb in read_notes(self._notes).peak_mb:
            watch.meter.add_process_peak(resident_mb)
        self._terminated |= any(read_notes(self._notes).terminated)
        succeeded = self._exit_code == 0 and (self._ticket.ignore_oom or not watch.evidence)
        oom = "" if succeeded else watch.evidence
        quiet = alone and watch.kernel_quiet and not self._took_over
        certain = bool(oom) or (succeeded and (quiet or self._ticket.ignore_oom))
        return Verdict(
            pulse=self._current(),
            exit_code=0 if succeeded else EXIT_OOM if oom else 1,
            oom=oom,
            terminated=self._terminated,
            conclusive=certain and alone and all_gone and not self._terminated,
            kernel_quiet=quiet,
            enforced=bool(watch.cgroup and watch.cgroup.limit_mb()),
            rule_exit_codes=tuple(read_notes(self._notes).rule_exit_code),
            curve=() if succeeded else watch.meter.curve,
        )

    def _current(self) -> Pulse:
        cgroup, meter = self._watch.cgroup, self._watch.meter
        limit = cgroup.limit_mb() if cgroup else None
        cpu_s = cgroup.cpu_seconds() if cgroup else None
        return self._pulse._replace(
            mem_mb=self._pulse.mem_mb or (round(limit) if limit else None),
            heard=time.time(),
            used_mb=meter.used,
            peak_mb=meter.peak,
            cpu_s=cpu_s or max(read_notes(self._notes).cpu_s, default=None),
        )

    def _write_pulse(self) -> float:
        """Returns the seconds until the next one is due."""
        with suppress(OSError):
            self._spool.write_pulse(self._token, self._current())
        return _pulse_interval(time.time() - self._pulse.started)


def _pulse_interval(age_s: float) -> float:
    soonest, latest = _PULSE_S
    return min(latest, max(soonest, age_s / 4))


def _wait_for_earlier_run(spool: Spool, token: str) -> None:
    """SLURM requeues the jobs of a node that it can't reach, although they may still be running."""
    restart = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
    while restart and (last := spool.pulse(token)) and last.restart < restart:
        overdue = last.heard + _pulse_interval(last.heard - last.started) + _PULSE_GRACE_S
        if spool.verdict(token, last.restart) or time.time() > overdue:
            return
        time.sleep(1)


def _wait_for_ticket(spool: Spool, token: str) -> Ticket | None:
    """A network file system may show the Ticket late; a listing refreshes its view."""
    for _ in range(_TICKET_WAIT_S):
        if ticket := spool.claim(token, allocation.slurm_id(os.environ)):
            return ticket
        time.sleep(1)
        spool.unclaimed()
    return None


def _move_log(staged: str, final: str) -> None:
    """Give the open log its proper name. The link makes a requeued job append to it."""
    try:
        if not os.path.islink(staged):
            os.rename(staged, final)
            os.symlink(final, staged)
    except OSError as error:
        _say(f"could not move this log to {final}: {error}")


def _say(message: str) -> None:
    _write(f"oomaware: {message}")


def _write(line: str) -> None:
    with suppress(OSError):
        os.write(2, f"{line}\n".encode(errors="replace"))
