"""A command that runs inside a machine, as seen from outside."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from signal import SIGINT, SIGKILL, Signals
from typing import TYPE_CHECKING, NoReturn

from tests.lab.host import wait_until

if TYPE_CHECKING:
    from tests.lab.machine import Machine


@dataclass(frozen=True)
class Result:
    code: int  # 128 + N after signal N, as in a shell
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return self.stdout + self.stderr


class Process:
    """Leads a process group of its own, like a command typed at a terminal."""

    def __init__(self, machine: "Machine", folder: Path, title: str) -> None:
        self._machine = machine
        self._folder = folder
        self._title = title
        self.explain: Callable[[], str] = str  # more to show when the command disappoints

    @property
    def pid(self) -> int:
        """The process id inside the machine."""
        return int(wait_until(lambda: self._read("pid"), what=f"`{self._title}` to start"))

    @property
    def output(self) -> str:
        """Standard output, then standard error, so far."""
        return self._read("stdout") + self._read("stderr")

    @property
    def running(self) -> bool:
        return not self._read("status") and self._machine.running

    def ends_within(self, timeout: float | None) -> bool:
        return self._await(lambda: not self.running, timeout)

    def wait(self, timeout: float | None = None, ok: bool | None = None) -> Result:
        """Wait for the end. `ok=True` insists on success, `ok=False` on failure."""
        __tracebackhide__ = True
        if not self.ends_within(timeout):
            self._fail("did not end in time")
        if not (status := self._read("status")):
            self._fail("went down with its machine")
        result = Result(int(status), self._read("stdout"), self._read("stderr"))
        if ok is not None and ok != (result.code == 0):
            self._fail(f"unexpectedly exited with {result.code}")
        return result

    def wait_for_output(self, text: str, timeout: float | None = None, count: int = 1) -> None:
        __tracebackhide__ = True
        self._await(lambda: not self.running or self.output.count(text) >= count, timeout)
        if self.output.count(text) < count:
            self._fail(f"did not print {text!r}")

    def signal(self, number: Signals) -> None:
        """Signal the command itself, and none of its children."""
        self._send(number, self.pid)

    def interrupt(self) -> None:
        """Press Ctrl-C: SIGINT to the whole process group."""
        self._send(SIGINT, -self.pid)

    def kill(self) -> None:
        """SIGKILL to the whole process group."""
        self._send(SIGKILL, -self.pid)

    def _send(self, number: Signals, target: int) -> None:
        self._machine.spawn(["kill", f"-{int(number)}", "--", str(target)]).wait()

    def _await(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        try:
            return wait_until(condition, timeout or self._machine.patience)
        except TimeoutError:
            return False

    def _read(self, name: str) -> str:
        try:
            return (self._folder / name).read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return ""

    def _fail(self, problem: str) -> NoReturn:
        __tracebackhide__ = True
        raise AssertionError(f"`{self._title}` {problem}.\n{self.output}\n{self.explain()}")
