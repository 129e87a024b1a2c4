"""One job that overruns its memory on purpose, run by the real batch script and companion."""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ... import jobstep
from ...errors import UsageError
from ...jobstep.spool import Spool, Ticket, Verdict
from ...model.attempts import Diagnosis, SlurmStatus
from ...model.request import MEMORY_FLOOR_MB, Request
from ...policy.diagnosis import Evidence, diagnose
from ...slurm.client import Slurm
from ...slurm.commands import CommandError, Commands
from ...slurm.messages import parse_messages
from ...slurm.sbatch import Refusal, Submission
from ...slurm.values import ENDED
from .enforcement import Enforcement

_TOKEN = "probe"
_LOOK_S = 0.2
_POLL_S = (1.0, 15.0)
_LATE_FILES_S = 5.0
_CANCEL_PATIENCE_S = 10.0
_HANG_S = 20
_LOG_LINES = 5

# The hardest case: a worker is killed, and its parent neither ends nor says a word.
_PROGRAM = f"""
import os, sys, time
if not os.fork():
    blocks, clock = [], os.open("grew", os.O_CREAT | os.O_WRONLY, 0o600)
    for _ in range(int(sys.argv[1])):
        blocks.append(b"a" * (1 << 20))
        os.pwrite(clock, b"%.3f" % time.time(), 0)
    time.sleep(float(sys.argv[2]))
    os._exit(0)
status = os.wait()[1]
if os.WIFSIGNALED(status):
    time.sleep({_HANG_S})
sys.exit(status != 0)
"""


@dataclass(frozen=True, slots=True)
class Overrun:
    """What the job asks for, and what it then takes and for how long."""

    request: Request
    take_mb: int
    hold_s: int

    @classmethod
    def against(cls, enforcement: Enforcement, request: Request, granted_mb: int) -> "Overrun":
        allowed = (enforcement.ram_percent + (enforcement.swap_percent or 0)) / 100
        hold_s = 2 * enforcement.poll_s + 3
        request = replace(request, runtime=3 + hold_s // 60)
        return cls(request, round(granted_mb * allowed) + MEMORY_FLOOR_MB, hold_s)


@dataclass(frozen=True, slots=True)
class Finding:
    outcome: Diagnosis
    verdict: Verdict | None
    reaction_s: float | None  # from the worker's last allocation to the Verdict
    log: list[str]  # its last lines


def probe(overrun: Overrun, timeout_s: float, submitted: Callable[[str], None]) -> Finding:
    """Run a job that exceeds its memory, in a temporary folder. Both are gone afterwards."""
    with _folder() as folder:
        job = _Job(folder)
        try:
            submitted(job.submit(overrun))
            if not job.wait(timeout_s):
                raise UsageError(
                    f"the probe gave up after {timeout_s:g} s ({job.state}). "
                    "Try a longer --timeout or another --partition."
                )
            return job.finding()
        finally:
            job.end()


@contextmanager
def _folder() -> Iterator[Path]:
    """A temporary folder in the current one, since compute nodes don't share /tmp."""
    folder = Path(tempfile.mkdtemp(prefix="oomaware-probe-", dir=Path.cwd()))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class _Job:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spool = Spool(str(folder))
        self._python = [sys.executable, "-I", "-S"]
        entry = Path(jobstep.__file__).with_name("__main__.py")
        self._slurm = Slurm(Commands(), str(folder), [*self._python, str(entry)])
        self._id = ""
        self._status: SlurmStatus | None = None
        self._ended = False

    @property
    def state(self) -> str:
        if self._status is None:
            return "SLURM said nothing of it"
        return f"job {self._id} was {self._status.state}, reason {self._status.reason or 'None'}"

    def submit(self, overrun: Overrun) -> str:
        folder, request = str(self._folder), overrun.request
        command = [*self._python, "-c", _PROGRAM, str(overrun.take_mb), str(overrun.hold_s)]
        self._spool.create()
        self._spool.issue(_TOKEN, Ticket(command, folder, {}, request.mem_mb, request.mem_per))
        reply = self._slurm.submit(Submission(self._folder.name, request, [_TOKEN], folder), folder)
        if isinstance(reply, Refusal):
            raise UsageError(f"sbatch did not take the probe: {reply.words}")
        self._id = reply.slurm_id
        return self._id

    def wait(self, seconds: float) -> bool:
        """Wait until the job has ended or SLURM no longer lists it. False on time-out."""
        began = next_poll = time.monotonic()
        soonest, latest = _POLL_S
        while not self._ended and (now := time.monotonic()) < began + seconds:
            if now >= next_poll:
                self._poll()
                next_poll = time.monotonic() + min(latest, max(soonest, (now - began) / 4))
            time.sleep(_LOOK_S)
        return self._ended

    def finding(self) -> Finding:
        deadline = time.monotonic() + _LATE_FILES_S
        while not self._spool.verdicts() and time.monotonic() < deadline:
            time.sleep(_LOOK_S)
        verdict, log = self._spool.verdict(_TOKEN, 0), self._read(f"{self._id}.log")
        messages = parse_messages(log, {self._id})
        outcome = diagnose(Evidence(verdict=verdict, status=self._status, messages=messages))
        grew = self._read("grew")
        reaction_s = verdict.pulse.heard - float(grew) if verdict and grew else None
        return Finding(outcome, verdict, reaction_s, log.splitlines()[-_LOG_LINES:])

    def end(self) -> None:
        """Cancel by name, which also finds a job whose sbatch was interrupted."""
        if self._ended:
            return
        started = not self._spool.withdraw(_TOKEN)
        try:
            self._slurm.cancel_named(self._folder.name, None)
        except CommandError as error:
            raise UsageError(f"could not cancel the job {self._folder.name}: {error}") from None
        if started:  # it still writes to the folder
            self.wait(_CANCEL_PATIENCE_S)

    def _poll(self) -> None:
        with suppress(CommandError):
            listed = self._slurm.queue(None)
            self._status = next((each for each in listed if each.slurm_id == self._id), None)
            self._ended = self._status is None or self._status.state in ENDED

    def _read(self, name: str) -> str:
        try:
            return (self._folder / name).read_text(errors="replace")
        except OSError:
            return ""
