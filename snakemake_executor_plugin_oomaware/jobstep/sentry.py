"""Sentries watch the other nodes of a job, where the companion can't read the kernel's counter.

A sentry prints its evidence and ends the work on its node. It leaves when its input closes.
"""

import os
import select
import signal
import sys
import time

from . import allocation, processes
from .cgroup import JobCgroup
from .spool import Pulse
from .watch import TICK_S, Watch

_PREFIX = "oom: "
_EXIT_WAIT_S = 1.0


class Sentries:
    """The companion's end of the step that holds the sentries."""

    def __init__(self, pulse: Pulse) -> None:
        entry = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
        command = [sys.executable, "-I", "-S", entry, "sentry"]
        argv, environ = allocation.as_sentries(command, os.environ, pulse)
        their_input, self._their_input = os.pipe()
        self._reports, their_output = os.pipe()
        wiring = [(os.POSIX_SPAWN_DUP2, their_input, 0), (os.POSIX_SPAWN_DUP2, their_output, 1)]
        os.posix_spawnp(argv[0], argv, environ, file_actions=wiring)
        os.close(their_input)
        os.close(their_output)
        self._output = b""
        self._gone = False

    def evidence(self, wait_s: float = 0.0) -> str:
        if not self._gone and select.select([self._reports], [], [], wait_s)[0]:
            chunk = os.read(self._reports, 4096)
            self._output += chunk
            self._gone = not chunk
        *lines, _unfinished = self._output.decode(errors="replace").split("\n")
        return next((line.removeprefix(_PREFIX) for line in lines if line.startswith(_PREFIX)), "")

    def dismiss(self) -> str:
        """Tell them to take a last sample and exit. Returns their evidence."""
        os.close(self._their_input)
        deadline = time.monotonic() + _EXIT_WAIT_S
        while not self._gone and time.monotonic() < deadline:
            self.evidence(TICK_S)
        return self.evidence()


def main() -> int:
    for number in set(processes.PASSED_ON) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)  # `sbatch --signal` goes to every step
    watch = Watch(os.environ, JobCgroup.find())
    dismissed = False
    while not (dismissed or watch.evidence):
        dismissed = bool(select.select([sys.stdin], [], [], TICK_S)[0])
        watch.sample(thorough=dismissed)
    if watch.evidence and watch.cgroup:
        print(_PREFIX + watch.evidence, flush=True)
        watch.lift_throttle()
        processes.kill_all(watch.cgroup.pids)
    return 0
