"""Waiting until the submit host sees a job's outputs as the job has left them.

We learn of a job's end within a second, well inside the minute for which NFS may cache a file.
Renewing the cache ends the wait at once, unless the file system is mounted so that nothing does.
The job has seen its outputs, so waiting is right, whatever `--latency-wait` says.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from ..jobstep import nfs
from .job import ActiveJob

_CACHE_S = 65.0

_Sizes = dict[str, int | None]  # by path; None where the job has told no size


class OutputWait:
    def __init__(self, latency_wait: float) -> None:
        self._patience = max(_CACHE_S, latency_wait)
        self._waiting: dict[ActiveJob, tuple[_Sizes, float]] = {}

    def add(self, job: ActiveJob, sizes: Mapping[str, int], now: float) -> None:
        """`sizes` are those in the job's Verdict."""
        nfs.renew(job.spec.logs)
        awaited = {path: sizes.get(str(Path(path).absolute())) for path in job.spec.awaited_outputs}
        self._waiting[job] = (awaited, now + self._patience)

    def step(self, now: float) -> list[ActiveJob]:
        """Those whose outputs are all there, or for which it is now Snakemake's turn to wait."""
        ready = []
        for job, (awaited, deadline) in list(self._waiting.items()):
            nfs.renew(awaited)
            seen = nfs.sizes(awaited)
            for path, size in list(awaited.items()):
                if os.path.lexists(path) and size in (None, seen.get(path)):
                    del awaited[path]
            if not awaited or now >= deadline:
                del self._waiting[job]
                ready.append(job)
        return ready
