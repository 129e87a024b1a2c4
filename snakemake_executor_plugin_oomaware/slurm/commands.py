"""The one place where the submit host starts SLURM's programs."""

import asyncio
import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from throttler import Throttler

from .environment import without_enclosing_job

QUERY_TIMEOUT_S = 60.0
_STATUS_CHECKS = ("squeue", "sacct")
_LOOK_S = 0.2  # how soon a wait notices `abort_queries`

# These silently filter or reshape an answer.
_MEDDLING = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SCONTROL_", "SLURM_TIME_FORMAT")


class CommandError(Exception):
    """A command failed, could not start or was given up on."""

    def __init__(self, program: str, message: str, *, timed_out: bool = False, stdout: str = ""):
        super().__init__(message if message.startswith(program) else f"{program}: {message}")
        self.message = message
        self.timed_out = timed_out
        self.stdout = stdout


class Abandoned(CommandError):
    """The run is ending, and would not wait for the answer. It says nothing about SLURM."""


class Commands:
    """Runs commands without a shell, and never without a time-out. Threads may share it.

    `per_second` paces status checks only, and only the thread that makes one waits.
    """

    def __init__(self, per_second: float = 10.0) -> None:
        burst = max(1, int(per_second))
        self._throttler = Throttler(rate_limit=burst, period=burst / per_second)
        self._one_in_throttler = threading.Lock()
        self._cutoff: tuple[float, float] | None = None

    def run(
        self,
        argv: Sequence[str],
        *,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        timeout: float = QUERY_TIMEOUT_S,
        on_stderr: Callable[[str], None] = lambda _: None,
    ) -> str:
        """Return the command's standard output, or raise CommandError."""
        if argv[0] in _STATUS_CHECKS:
            with self._one_in_throttler:
                asyncio.run(self._wait_for_turn(argv[0]))
        try:
            with _pipe_with(stdin) as pipe:
                process = subprocess.Popen(
                    argv,
                    stdin=pipe,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    encoding="utf-8",
                    errors="replace",
                    env=_query_environment() if env is None else env,
                    start_new_session=True,  # Ctrl-C must not kill sbatch before it names its job
                )
        except OSError as error:
            raise CommandError(argv[0], f"{argv[0]}: {error.strerror or error}") from error
        try:
            stdout, stderr = self._communicate(process, argv[0], timeout)
        finally:
            if process.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=1)
        if process.returncode:
            message = stderr.strip() or stdout.strip() or f"exit code {process.returncode}"
            killed = process.returncode < 0
            raise CommandError(argv[0], message, timed_out=killed, stdout=stdout)
        on_stderr(stderr)
        return stdout

    def abort_queries(self, sbatch_grace: float) -> None:
        """From any thread: give up all queries, and an sbatch after a grace. scancel goes on."""
        self._cutoff = (time.monotonic(), sbatch_grace)

    async def _wait_for_turn(self, program: str) -> None:
        while self._cutoff is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_S), self._throttler:
                    return
        raise Abandoned(program, "not asked, as the run was stopped", timed_out=True)

    def _communicate(
        self, process: subprocess.Popen[str], program: str, timeout: float
    ) -> tuple[str, str]:
        started = time.monotonic()
        while time.monotonic() < self._deadline(program, started, timeout):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=_LOOK_S)
        if time.monotonic() < started + timeout:
            raise Abandoned(program, "no answer before the run was stopped", timed_out=True)
        raise CommandError(program, f"no answer after {timeout:.0f} s", timed_out=True)

    def _deadline(self, program: str, started: float, timeout: float) -> float:
        if self._cutoff is None or program == "scancel":
            return started + timeout
        moment, sbatch_grace = self._cutoff
        return min(started + timeout, moment + (sbatch_grace if program == "sbatch" else 0))


@contextlib.contextmanager
def _pipe_with(text: str) -> Iterator[int]:
    """A pipe that a thread fills. `communicate` writes no more once it has timed out."""
    reader, writer = os.pipe()

    def fill() -> None:
        with contextlib.suppress(BrokenPipeError), open(writer, "wb") as file:
            file.write(os.fsencode(text))

    threading.Thread(target=fill, daemon=True).start()
    try:
        yield reader
    finally:
        os.close(reader)


def _query_environment() -> dict[str, str]:
    kept = without_enclosing_job(os.environ)
    plain = {name: value for name, value in kept.items() if not name.startswith(_MEDDLING)}
    return {**plain, "SLURM_BITSTR_LEN": "0"}  # or long lists of array tasks are cut short
