"""The one place that starts SLURM's programs, and each question in as few calls as SLURM allows."""

import asyncio
import contextlib
import os
import re
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from throttler import Throttler

from ..model.attempts import SlurmStatus
from ..model.job import Request
from . import sbatch
from .answers import (
    ENDED,
    SACCT_FORMAT,
    SQUEUE_FORMAT,
    is_held,
    lasting_reason,
    parse_sacct,
    parse_squeue,
    split_id,
)
from .environment import without_enclosing_job
from .sbatch import Accepted, Refusal, Submission, Trouble, script

QUERY_TIMEOUT_S = 60.0
_STATUS_CHECKS = ("squeue", "sacct")
_LOOK_S = 0.2  # how soon a wait notices `abort_queries`

# These silently filter or reshape an answer.
_MEDDLING = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SCONTROL_", "SLURM_TIME_FORMAT")

_SBATCH_TIMEOUT_S = 150.0  # sbatch retries a busy controller for 120 s by itself
_IDS_PER_CALL = 2000
_CLOCKS_DIFFER_S = 86400
_NOTHING_TO_DO = re.compile(r"already (finished|complet)|Invalid job id", re.IGNORECASE)
_COMPLAINT = re.compile(r"^(scancel|slurm_\w+|\d+_[\d,-]+)\b.*: |for job \d")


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


@dataclass(frozen=True)
class Slurm:
    commands: Commands
    workdir: str
    companion: Sequence[str] = ()
    job_environment: Mapping[str, str] = field(default_factory=dict)
    common_arguments: Sequence[str] = ()
    local_cluster: str = ""

    def submit(self, submission: Submission, spool: str) -> Accepted | Refusal:
        """The script goes by pipe and the environment by `--export`, so neither is on disk."""
        said = self._sbatch(submission, script(submission, self.companion, spool))
        reply = sbatch.parse_reply(said) if isinstance(said, str) else said
        if isinstance(reply, Accepted) and reply.cluster == self.local_cluster:
            return Accepted(reply.slurm_id)  # --clusters would make each query need slurmdbd
        return reply

    def test_only(self, request: Request) -> Refusal | None:
        """Whether sbatch would refuse the request. It submits nothing."""
        submission = Submission("oomaware-test", request, ["test"], self.workdir)
        said = self._sbatch(submission, "#!/bin/sh\nexit 0\n", "--test-only")
        return None if isinstance(said, str) else said

    def queue(self, clusters: str | None) -> list[SlurmStatus]:
        """All of the user's jobs that the controller remembers, in one cheap call."""
        filters = [f"--user={os.getuid()}", "--states=all", "--all", *on(clusters)]
        layout = ["--noheader", "--array", f"--Format={SQUEUE_FORMAT}"]
        return parse_squeue(self.commands.run(["squeue", *filters, *layout]))

    def accounting(
        self, ids: Collection[str], cluster: str | None, since: float
    ) -> list[SlurmStatus]:
        layout = ["--noheader", "--parsable2", f"--format={SACCT_FORMAT}"]
        found = []
        for some in _chunks(sorted({split_id(each)[0] for each in ids})):
            text = self.commands.run(["sacct", f"--jobs={','.join(some)}", *on(cluster), *layout])
            found += parse_sacct(text, since - _CLOCKS_DIFFER_S)
        return found

    def cancel(self, ids: Collection[str], cluster: str | None) -> None:
        for some in _chunks(sorted(ids)):
            self._change(["scancel", *on(cluster), *_by_array(some)])

    def cancel_named(self, name: str, clusters: str | None) -> None:
        self._change(["scancel", *on(clusters), f"--user={os.getuid()}", f"--name={name}"])

    def _sbatch(self, submission: Submission, text: str, *flags: str) -> str | Refusal:
        own = sbatch.arguments(submission, self.workdir)
        return self.run_sbatch([*flags, *self.common_arguments, *own], text)

    def run_sbatch(self, arguments: Sequence[str], text: str) -> str | Refusal:
        """What sbatch prints when it is given this script, or why it did not take it."""
        env = {**without_enclosing_job(os.environ), **self.job_environment}
        stderr: list[str] = []
        try:
            stdout = self.commands.run(
                ["sbatch", *arguments],
                stdin=text,
                env=env,
                timeout=_SBATCH_TIMEOUT_S,
                on_stderr=stderr.append,
            )
        except CommandError as error:
            if error.timed_out:
                return Refusal(Trouble.UNCERTAIN, str(error))
            return sbatch.classify(error.message)
        reply = sbatch.parse_reply(stdout, "".join(stderr))
        return reply if isinstance(reply, Refusal) and "--test-only" not in arguments else stdout

    def _change(self, argv: list[str]) -> None:
        try:
            self.commands.run(argv)
        except CommandError as error:
            if not _only_too_late(error.message):
                raise


def _only_too_late(stderr: str) -> bool:
    """Whether the only trouble is that jobs have moved on. A site's banner is no trouble."""
    complaints = filter(_COMPLAINT.search, stderr.splitlines())
    return bool(_NOTHING_TO_DO.search(stderr)) and all(map(_NOTHING_TO_DO.search, complaints))


def on(clusters: str | None) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []


def _chunks(ids: list[str]) -> Iterator[list[str]]:
    return (ids[start : start + _IDS_PER_CALL] for start in range(0, len(ids), _IDS_PER_CALL))


def _by_array(ids: list[str]) -> list[str]:
    """`7_[0,2]` costs the controller one request, where `7_0 7_2` costs two."""
    arrays: dict[str, list[str]] = {}
    for each in ids:
        job, task = split_id(each)
        arrays.setdefault(job, []).append(task)
    return [f"{job}_[{','.join(tasks)}]" if tasks[0] else job for job, tasks in arrays.items()]


def submit_controller(
    slurm: Slurm, command: Sequence[str], options: Sequence[str], name: str, log: str
) -> Accepted | Refusal:
    output = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
    own = [f"--job-name={name}", f"--output={output}", "--open-mode=append", "--export=ALL"]
    said = slurm.run_sbatch(
        ["--parsable", "--no-requeue", *own, f"--chdir={slurm.workdir}", *options],
        f"#!/bin/sh\nexec {shlex.join(command)}\n",
    )
    return sbatch.parse_reply(said) if isinstance(said, str) else said


def mail_at_end(commands: Commands, slurm_id: str, address: str) -> None:
    """Only the last controller knows that it is the last, so it asks for the mail itself."""
    to = [f"MailUser={address}"] if address else []
    commands.run(["scontrol", "update", f"JobId={slurm_id}", "MailType=END,FAIL", *to])


def is_moving(status: SlurmStatus) -> bool:
    """Whether a job runs, or may yet. Any reason to pend that is not known to last will pass."""
    return not (status.state in ENDED or is_held(status) or lasting_reason(status))
