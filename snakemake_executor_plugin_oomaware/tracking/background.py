"""The engine never waits: SLURM's commands run beside it, and a pause is a due time."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

_T = TypeVar("_T")


class Background(Protocol):
    def start(self, call: Callable[[], _T]) -> Future[_T]: ...


@dataclass(frozen=True)
class Threads:
    """A thread for each call. Unlike a pool's, one that hangs does not keep Python from exiting."""

    on_answer: Callable[[], None] = lambda: None

    def start(self, call: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()

        def work() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            self.on_answer()

        threading.Thread(target=work, name="oomaware", daemon=True).start()
        return future


@dataclass(slots=True)
class Backoff:
    """Pauses that double after each failure."""

    first_s: float
    longest_s: float
    failures: int = 0
    until: float = 0.0

    def failed(self, now: float) -> None:
        self.until = now + min(self.longest_s, self.first_s * 2 ** min(self.failures, 16))
        self.failures += 1

    def reset(self) -> None:
        self.failures, self.until = 0, 0.0
