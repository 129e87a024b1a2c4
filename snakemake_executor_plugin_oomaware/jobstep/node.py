"""What the attempts of one allocation share: its cgroup, memory watch, steps and signals."""

import os
import select
import signal
from contextlib import suppress

from . import processes
from .cgroup import JobCgroup
from .spool import Pulse, Spool, Verdict, say
from .steps import StepCounter
from .watch import Watch


class Node:
    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.cgroup = JobCgroup.find()
        self.watch = Watch(os.environ, self.cgroup)
        self.steps = StepCounter(os.environ)
        self.terminated = False  # the job has been sent SIGTERM
        processes.mark_offspring()
        self._signals = processes.listen(signal.SIGCHLD)

    def sleep(self, seconds: float) -> set[int]:
        """Wake early for the end of a child, and for signals. Returns those meant for the rule."""
        if not select.select([self._signals], [], [], seconds)[0]:
            return set()
        numbers = set(os.read(self._signals, 1024)) & set(processes.PASSED_ON)
        self.terminated |= signal.SIGTERM in numbers
        return numbers

    def pids(self) -> set[int]:
        return self.cgroup.pids() if self.cgroup else processes.offspring(with_steps=True)

    def cpu_seconds(self) -> float | None:
        return self.cgroup.cpu_seconds() if self.cgroup else None

    def write_pulse(self, token: str, pulse: Pulse) -> None:
        if self._may_write():
            with suppress(OSError):
                self.spool.write_pulse(token, pulse)

    def write_verdict(self, token: str, verdict: Verdict, log: int = 2) -> bool:
        try:
            if self._may_write():
                self.spool.write_verdict(token, verdict)
                return True
        except OSError as error:
            say(f"could not write the verdict ({error}); SLURM's record will be used", log)
        return False

    def _may_write(self) -> bool:
        """Whether to write. A deleted spool is not made again after SIGTERM or the run's end."""
        folder = self.spool.folder
        return os.path.isdir(folder if self.terminated else os.path.dirname(folder))
