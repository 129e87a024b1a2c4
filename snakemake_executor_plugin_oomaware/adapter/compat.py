"""Every use of a name that Snakemake keeps private."""

import queue
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class IdleWork:
    """Stands in for the semaphore on which Snakemake's scheduler sleeps, and works meanwhile.

    `step` returns the seconds until it is due again. So the engine needs no thread of its own.
    """

    def __init__(self, workflow: Any, step: Callable[[], float]) -> None:
        self._step = step
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True: for the scheduler
        workflow.scheduler._open_jobs = self
        self.release()  # in place of any that the semaphore still held

    def acquire(self) -> None:
        while True:
            pause = self._step()
            with suppress(queue.Empty):
                if self._wakeups.get(timeout=pause):
                    return

    def release(self) -> None:
        self._wakeups.put(True)

    def wake(self) -> None:
        """From any thread: take the next step now."""
        self._wakeups.put(False)
