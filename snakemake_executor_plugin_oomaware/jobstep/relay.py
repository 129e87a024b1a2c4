"""A thread in the job's first process that passes signals on and measures the rule's command.

SLURM signals only a step's first process, which is that Snakemake. And where there is no cgroup
to read, only a process inside the step can find the rest of it to measure.
"""

import os
import resource
import select
import signal
import threading
import time

from . import processes
from .cgroup import JobCgroup
from .leftovers import end_leftovers, wait_for_writers
from .spool import Ticket, add_note

_SAMPLE_S = 1.0
_KILL_WAIT_S = 30.0  # SLURM's default KillWait
_DUPLICATE_S = 1.0  # SLURM and the companion may both deliver one signal


class Relay:
    def __init__(self, notes: str, ticket: Ticket) -> None:
        self._notes = notes
        self._ticket = ticket
        self._tree_peak_mb = 0.0
        self.terminated = False  # from then on, the job may remove or mark nothing
        self._measures = JobCgroup.find() is None

    def start(self) -> None:
        # Signals reach the pipe whichever handler is set, also once Snakemake sets its own.
        threading.Thread(target=self._relay, args=(processes.listen(),), daemon=True).start()
        add_note(self._notes, pid=os.getpid())

    def finish(self, *, succeeded: bool) -> None:
        """Wait for what is still being written, end the remaining processes, and report."""
        # SIGTERM ends a rule's shell at once, while its tool may still be saving its work.
        deadline = time.monotonic() + _KILL_WAIT_S
        while self.terminated and time.monotonic() < deadline and processes.offspring():
            time.sleep(0.1)
        if not self.terminated:
            wait_for_writers(self._ticket.written if succeeded else (), self._ticket.logs)
        end_leftovers()
        own = resource.getrusage(resource.RUSAGE_SELF)
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        peak_mb = processes.needed_mb(os.getpid())
        if children.ru_maxrss > own.ru_maxrss:  # below that, it is our own size before exec
            peak_mb += children.ru_maxrss / 1024
        cpu_s = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        peak_mb = max(peak_mb, self._tree_peak_mb)
        add_note(self._notes, succeeded=succeeded, peak_mb=peak_mb, cpu_s=cpu_s)

    def _relay(self, signals: int) -> None:
        last_seen: dict[int, float] = {}
        while True:
            if not select.select([signals], [], [], _SAMPLE_S if self._measures else None)[0]:
                tree = {os.getpid(), *processes.descendants(os.getpid())}
                self._tree_peak_mb = max(self._tree_peak_mb, sum(map(processes.needed_mb, tree)))
                continue
            for number in set(os.read(signals, 64)) & set(processes.PASSED_ON):
                if time.monotonic() - last_seen.get(number, -_DUPLICATE_S) >= _DUPLICATE_S:
                    last_seen[number] = time.monotonic()
                    if number == signal.SIGTERM:
                        self._terminate()
                    else:
                        _pass_on(number)

    def _terminate(self) -> None:
        self.terminated = True
        add_note(self._notes, terminated=True)  # the companion may not have been sent it
        everyone = processes.offspring()  # where SLURM signals all, the shell may be gone already
        if not everyone:  # the rule is a `run:` block in this process, or has yet to start
            os._exit(128 + signal.SIGTERM)
        for pid in everyone:
            processes.send(pid, signal.SIGTERM)


def _pass_on(number: int) -> None:
    """Signal only the processes with a handler, if there are any: it would kill their shell."""
    everyone = processes.descendants(os.getpid())
    expecting = {pid for pid in everyone if processes.handles(pid, number)}
    for pid in expecting or everyone:
        processes.send(pid, number)
