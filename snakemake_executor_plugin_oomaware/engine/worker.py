"""The dispatcher's thread."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .dispatcher import Dispatcher
from .task import Task

PROGRESS_S = 30.0
_PAUSE_S = (0.1, 1.0)  # between listings of the Verdicts: just after news, and a minute later


class Worker:
    def __init__(self, dispatcher: Dispatcher, crashed: Callable[[Exception], None]) -> None:
        self.dispatcher = dispatcher
        self._crashed = crashed
        self._inbox: queue.SimpleQueue[list[Task]] = queue.SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="oomaware", daemon=True)
        self._thread.start()

    def hand_over(self, tasks: list[Task]) -> None:
        self._inbox.put(tasks)

    def stop(self, hurry: Callable[[], None]) -> None:
        """Afterwards the dispatcher is the caller's. `hurry` cuts a wait for SLURM short."""
        self._stopping = True
        self._inbox.put([])
        hurry()
        self._thread.join()

    def _work(self) -> None:
        shortest, longest = _PAUSE_S
        next_progress = time.monotonic() + PROGRESS_S
        try:
            while not self._stopping:
                busy = self.dispatcher.step()
                now = time.monotonic()
                if now >= next_progress:
                    next_progress = now + PROGRESS_S
                    self.dispatcher.report_progress()
                quiet_minutes = (now - self.dispatcher.last_news) / 60
                self._collect(0 if busy else min(longest, max(shortest, quiet_minutes * longest)))
        except Exception as error:
            self._crashed(error)

    def _collect(self, wait_s: float) -> None:
        with suppress(queue.Empty):
            self.dispatcher.add(self._inbox.get(timeout=wait_s))
            while True:
                self.dispatcher.add(self._inbox.get_nowait())
