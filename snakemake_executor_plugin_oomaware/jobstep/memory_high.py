"""Keeps the companion responsive while the kernel throttles its job.

Above `memory.high`, a process sleeps for up to 2 s whenever it takes memory: to open a file, or
to read back a page of its own code. So what it needs to end the job is prepared in advance.
"""

import os
import signal

from . import processes
from .cgroup import JobCgroup, OpenFiles, read_text

_MLOCK_ONFAULT = 1  # lock the pages that are in use, and read in no others


class MemoryHighGuard:
    def __init__(self, cgroup: JobCgroup) -> None:
        self._cgroup = cgroup
        self._lists = OpenFiles()
        _lock_code()

    def refresh(self) -> None:
        """Open the process lists of new steps, and close those of steps that have ended."""
        for path in {*self._lists.paths, *self._cgroup.process_lists()}:
            self._lists.read(path)

    def kill_work(self, *spared: int) -> None:
        """Kill enough to lift the throttle. A thorough search can follow."""
        listed = {int(pid) for path in self._lists.paths for pid in self._lists.read(path).split()}
        for pid in listed - {0, os.getpid(), os.getppid(), *spared}:
            processes.send(pid, signal.SIGKILL)


def _lock_code() -> None:
    """Lock as much as `ulimit -l` allows, machine code first."""
    mappings = [line.split() for line in read_text("/proc/self/maps").splitlines()]
    files = [fields for fields in mappings if fields[-1].startswith("/")]
    try:
        import ctypes  # only on sites that throttle, as it costs 1 MB

        lock = ctypes.CDLL(None).mlock2
    except (ImportError, AttributeError):
        return
    lock.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint)
    for span, *_ in sorted(files, key=lambda fields: "x" not in fields[1]):
        start, end = (int(address, 16) for address in span.split("-"))
        lock(start, end - start, _MLOCK_ONFAULT)
