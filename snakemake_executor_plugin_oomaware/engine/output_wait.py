"""Waiting for outputs that a network file system has yet to show on the submit host.

We learn of a job's end within a second, well inside the minute for which NFS may cache a
folder. The job has seen its outputs, so waiting is right, whatever `--latency-wait` says.
"""

import os
from contextlib import suppress

from .job import ActiveJob

_CACHE_S = 65.0


class OutputWait:
    def __init__(self, latency_wait: float) -> None:
        self._patience = max(_CACHE_S, latency_wait)
        self._waiting: dict[ActiveJob, tuple[list[str], float]] = {}

    def add(self, job: ActiveJob, now: float) -> None:
        self._waiting[job] = (list(job.spec.awaited_outputs), now + self._patience)

    def step(self, now: float) -> list[ActiveJob]:
        """Those whose outputs are all there, or for which it is now Snakemake's turn to wait."""
        ready = []
        for job, (paths, deadline) in list(self._waiting.items()):
            while paths and _is_visible(paths[-1]):
                paths.pop()
            if not paths or now >= deadline:
                del self._waiting[job]
                ready.append(job)
        return ready


def _is_visible(path: str) -> bool:
    if os.path.lexists(path):
        return True
    with suppress(OSError):
        os.scandir(os.path.dirname(path) or ".").close()  # opening a folder renews NFS's view of it
    return os.path.lexists(path)
