"""Noticing that a rule starts job steps of its own, without a call to SLURM.

Each step has a socket named NODE_JOB.STEP in slurmd's spool folder, for as long as it runs.
"""

import fcntl
import os
import re
import signal
from collections.abc import Mapping
from contextlib import suppress

SLURMD_SPOOL = "OOMAWARE_SLURMD_SPOOL"  # the variable in which the batch script names that folder
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch and extern steps have numbers above this


class StepCounter:
    """Counts the steps that start on this node from now on."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._socket = re.compile(rf"_{environ['SLURM_JOB_ID']}\.(\d+)(?:\.\d+)?$", re.MULTILINE)
        self._folder: int | None = None
        with suppress(KeyError, OSError):
            self._folder = os.open(environ[SLURMD_SPOOL], os.O_RDONLY | os.O_DIRECTORY)
            # A step may last less than a tick, so each new file wakes us as a child's end does.
            fcntl.fcntl(self._folder, fcntl.F_SETSIG, signal.SIGCHLD)
            fcntl.fcntl(self._folder, fcntl.F_NOTIFY, fcntl.DN_CREATE | fcntl.DN_MULTISHOT)
        self._earlier = self._running()
        self._seen = set(self._earlier)

    def look(self) -> None:
        self._seen |= self._running()

    def finish(self) -> int | None:
        """Stop, and return the count. None if the folder did not show even the batch step."""
        if self._folder is not None:
            os.close(self._folder)
            self._folder = None
        new = self._seen - self._earlier
        return sum(step < _FIRST_SPECIAL_STEP for step in new) if self._earlier else None

    def _running(self) -> set[int]:
        with suppress(OSError):
            names = [] if self._folder is None else os.listdir(self._folder)
            return set(map(int, self._socket.findall("\n".join(names))))
        return set()
