"""Counts the job steps that a rule starts, without a call to SLURM.

Each step has a socket in slurmd's spool folder while it runs. The kernel queues the name of every
new file there, so even a step that is over before this process gets the CPU is counted.
"""

import os
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress

SLURMD_SPOOL = "OOMAWARE_SLURMD_SPOOL"  # the variable in which the batch script names that folder

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch and extern steps have numbers above this
_IN_CREATE = 0x100
_EVENT = struct.Struct("iIII")  # inotify's header. The length of the name comes last


class StepCounter:
    """One serves all attempts of an allocation, since closing a watch can take milliseconds."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._socket = re.compile(rf"_{environ['SLURM_JOB_ID']}\.(\d+)(?:\.\d+)?$")
        self._events: int | None = None
        with suppress(KeyError, OSError, ImportError):
            folder = environ[SLURMD_SPOOL]
            if any(map(self._socket.search, os.listdir(folder))):  # the batch step's own
                self._events = _watch_for_new_files(folder)

    def take(self) -> int | None:
        """How many have started on this node since the last call. None if that is unknown."""
        if self._events is None:
            return None
        names = list(_queued_names(self._events))
        steps = {int(match[1]) for name in names if (match := self._socket.search(name))}
        overflowed = "" in names
        return None if overflowed else sum(step < _FIRST_SPECIAL_STEP for step in steps)


def _watch_for_new_files(folder: str) -> int | None:
    import ctypes

    libc = ctypes.CDLL(None)
    events: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    watching = events >= 0 and libc.inotify_add_watch(events, os.fsencode(folder), _IN_CREATE) >= 0
    return events if watching else None


def _queued_names(events: int) -> Iterator[str]:
    """Empty the queue. An event without a name says that others were lost."""
    with suppress(BlockingIOError):
        while chunk := os.read(events, 1 << 16):
            at = 0
            while at < len(chunk):
                start = at + _EVENT.size
                at = start + _EVENT.unpack_from(chunk, at)[-1]
                yield os.fsdecode(chunk[start:at].rstrip(b"\0"))
