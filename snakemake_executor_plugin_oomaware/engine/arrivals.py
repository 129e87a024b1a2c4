"""Waiting for outputs that a network file system has yet to show on the submit host.

We learn of a job's end within a second, well inside the minute for which NFS may cache a
folder. The job has seen its outputs, so waiting is right, whatever `--latency-wait` says.
"""

import os
import time
from contextlib import suppress

from .task import Task

_CACHE_S = 65.0


class Arrivals:
    def __init__(self, latency_wait: float) -> None:
        self._patience = max(_CACHE_S, latency_wait)
        self._waiting: dict[Task, tuple[list[str], float]] = {}

    def expect(self, task: Task, paths: list[str]) -> None:
        self._waiting[task] = (paths, time.monotonic() + self._patience)

    def step(self) -> list[Task]:
        """Those whose outputs are all there, or for which it is now Snakemake's turn to wait."""
        ready = []
        for task, (paths, deadline) in list(self._waiting.items()):
            while paths and _is_visible(paths[-1]):
                paths.pop()
            if not paths or time.monotonic() >= deadline:
                del self._waiting[task]
                ready.append(task)
        return ready


def _is_visible(path: str) -> bool:
    if os.path.lexists(path):
        return True
    with suppress(OSError):
        os.scandir(os.path.dirname(path) or ".").close()  # opening a folder renews NFS's view of it
    return os.path.lexists(path)
