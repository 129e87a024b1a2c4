"""The part of a job's first process that is the same with Snakemake in it and without.

SLURM signals only a step's first process, so a thread passes signals on to the rule. And where
there is no cgroup to read, only a process inside the step can find the rest of it to measure.
"""

import os
import resource
import select
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from . import nfs, processes
from .cgroup import JobCgroup
from .leftovers import end_leftovers, wait_for_writers
from .spool import Ticket, add_note, is_claimed, read_notes

_LOG_TAIL_BYTES = 1 << 15
_SAMPLE_S = 1.0
_KILL_WAIT_S = 30.0  # SLURM's default KillWait
_DUPLICATE_S = 1.0  # SLURM and the companion may both deliver one signal


class Relay:
    def __init__(self, claim: str, notes: str, ticket: Ticket) -> None:
        self._claim, self._notes, self._ticket = claim, notes, ticket
        self._tree_peak_mb = 0.0
        self._terminated = False

    def start(self) -> None:
        processes.mark_offspring()
        # Signals reach the pipe whichever handler is set, also once Snakemake sets its own.
        threading.Thread(target=self._relay, args=(processes.listen(),), daemon=True).start()
        add_note(self._notes, pid=os.getpid())

    def is_stopped(self, *, failed: bool = False) -> bool:
        """If so the job must remove and mark nothing: the files may be a later run's by now.

        If the notes went with the claim, the spool was deleted and nobody cancelled. Then the
        job may still succeed.
        """
        claimed, notes = is_claimed(self._claim), read_notes(self._notes)
        withdrawn = not claimed and (failed or bool(notes.pid))
        return self._terminated or any(notes.terminated) or withdrawn

    def note_failure(self, exit_code: int | None, logs: Sequence[str]) -> None:
        """With the ends of the rule's logs, which may lie where only this node sees them."""
        if exit_code:
            add_note(self._notes, rule_exit_code=exit_code)
        wait_for_writers((), logs)
        nfs.renew(logs)
        for path in filter(os.path.isfile, logs):
            with suppress(OSError), open(path, "rb") as file:
                file.seek(max(0, os.path.getsize(path) - _LOG_TAIL_BYTES))
                add_note(self._notes, log_tail=file.read(_LOG_TAIL_BYTES).decode(errors="replace"))

    def finish(self, *, succeeded: bool) -> None:
        """Wait for what is still being written, end the remaining processes, and report."""
        # SIGTERM ends a rule's shell at once, while its tool may still be saving its work.
        deadline = time.monotonic() + _KILL_WAIT_S
        while self._terminated and time.monotonic() < deadline and processes.offspring():
            time.sleep(0.1)
        if not self._terminated:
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
        pause = None if JobCgroup.find() else _SAMPLE_S
        while True:
            if not select.select([signals], [], [], pause)[0]:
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
        self._terminated = True
        add_note(self._notes, terminated=True)  # the companion may not have been sent it
        everyone = processes.offspring()  # where SLURM signals all, the shell may be gone already
        if not everyone:  # the rule is a `run:` block in this process, or has yet to start
            os._exit(128 + signal.SIGTERM)
        for pid in processes.without_containers(everyone) or everyone:
            processes.send(pid, signal.SIGTERM)


def _pass_on(number: int) -> None:
    """Signal only the processes with a handler, if there are any: it would kill their shell."""
    everyone = processes.without_containers(processes.descendants(os.getpid()))
    expecting = {pid for pid in everyone if processes.handles(pid, number)}
    # Such a shell may be the only one that does handle it, with a trap in a script's file.
    expecting = {
        pid for pid in expecting if not processes.only_traps_exit(pid, number)
    } or expecting
    for pid in expecting or everyone:
        processes.send(pid, number)
