"""Running SLURM's commands. No other module on the submit host starts one."""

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

_QUERY_TIMEOUT_S = 60.0
_SBATCH_TIMEOUT_S = 150.0  # sbatch retries a busy controller for 120 s by itself
_ABORT_CHECK_S = 0.2  # how soon a wait notices `abort_queries`
_SACCT_CLOCK_SLACK_S = 86400  # sacct's times come from another host's clock
_IDS_PER_CALL = 2000
_STATUS_CHECKS = ("squeue", "sacct")

# Variables that silently filter or reshape a command's output.
_OUTPUT_VARIABLES = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SCONTROL_", "SLURM_TIME_FORMAT")
_ALREADY_ENDED = re.compile(r"already (finished|complet)|Invalid job id", re.IGNORECASE)
_SCANCEL_ERROR = re.compile(r"^(scancel|slurm_\w+|\d+_[\d,-]+)\b.*: |for job \d")


class CommandError(Exception):
    """A command failed, could not start or was given up on."""

    def __init__(self, program: str, message: str, *, timed_out: bool = False, stdout: str = ""):
        super().__init__(message if message.startswith(program) else f"{program}: {message}")
        self.message = message
        self.timed_out = timed_out
        self.stdout = stdout


class Abandoned(CommandError):
    """A command was given up because the run is ending, not because SLURM failed."""


class Commands:
    """Runs commands without a shell, and never without a time-out. Threads may share it.

    `per_second` limits the calls of squeue and sacct. Only the thread that makes such a call waits.
    """

    def __init__(self, per_second: float = 10.0) -> None:
        burst = max(1, int(per_second))
        self._throttler = Throttler(rate_limit=burst, period=burst / per_second)
        self._one_in_throttler = threading.Lock()
        self._cutoff: tuple[float, float] | None = None  # when it was aborted, and sbatch's grace

    def run(
        self,
        argv: Sequence[str],
        *,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        timeout: float = _QUERY_TIMEOUT_S,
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
        """Give up all queries now, and sbatch after `sbatch_grace` seconds. scancel goes on.

        Any thread may call this.
        """
        self._cutoff = (time.monotonic(), sbatch_grace)

    async def _wait_for_turn(self, program: str) -> None:
        while self._cutoff is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ABORT_CHECK_S), self._throttler:
                    return
        raise Abandoned(program, "not asked, as the run was stopped", timed_out=True)

    def _communicate(
        self, process: subprocess.Popen[str], program: str, timeout: float
    ) -> tuple[str, str]:
        started = time.monotonic()
        while time.monotonic() < self._deadline(program, started, timeout):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=_ABORT_CHECK_S)
        if time.monotonic() < started + timeout:
            raise Abandoned(program, "no answer before the run was stopped", timed_out=True)
        raise CommandError(program, f"no answer after {timeout:.0f} s", timed_out=True)

    def _deadline(self, program: str, started: float, timeout: float) -> float:
        if self._cutoff is None or program == "scancel":
            return started + timeout
        moment, sbatch_grace = self._cutoff
        return min(started + timeout, moment + (sbatch_grace if program == "sbatch" else 0))


@dataclass(frozen=True)
class Slurm:
    """Submits, lists and cancels jobs, each in as few calls as SLURM allows."""

    commands: Commands
    workdir: str
    companion: Sequence[str] = ()
    job_environment: Mapping[str, str] = field(default_factory=dict)
    common_arguments: Sequence[str] = ()
    local_cluster: str = ""

    def submit(self, submission: Submission, spool: str) -> Accepted | Refusal:
        """Submit a job or an array. Neither its script nor its environment is written to disk."""
        said = self._sbatch(submission, script(submission, self.companion, spool))
        reply = sbatch.parse_reply(said) if isinstance(said, str) else said
        if isinstance(reply, Accepted) and reply.cluster == self.local_cluster:
            return Accepted(reply.slurm_id)  # --clusters would make each query need slurmdbd
        return reply

    def test_only(self, request: Request) -> Refusal | None:
        """Ask sbatch whether it would refuse the request, without submitting it."""
        submission = Submission("oomaware-test", request, ["test"], self.workdir)
        said = self._sbatch(submission, "#!/bin/sh\nexit 0\n", "--test-only")
        return None if isinstance(said, str) else said

    def queue(self, clusters: str | None) -> list[SlurmStatus]:
        """All of the user's jobs that slurmctld remembers, from one call of squeue."""
        filters = [f"--user={os.getuid()}", "--states=all", "--all", *on(clusters)]
        layout = ["--noheader", "--array", f"--Format={SQUEUE_FORMAT}"]
        return parse_squeue(self.commands.run(["squeue", *filters, *layout]))

    def accounting(
        self, ids: Collection[str], cluster: str | None, since: float
    ) -> list[SlurmStatus]:
        """What sacct knows of these jobs, which were submitted no earlier than `since`."""
        layout = ["--noheader", "--parsable2", f"--format={SACCT_FORMAT}"]
        found = []
        for some in _chunks(sorted({split_id(each)[0] for each in ids})):
            text = self.commands.run(["sacct", f"--jobs={','.join(some)}", *on(cluster), *layout])
            found += parse_sacct(text, since - _SACCT_CLOCK_SLACK_S)
        return found

    def cancel(self, ids: Collection[str], cluster: str | None) -> None:
        for some in _chunks(sorted(ids)):
            self._scancel([*on(cluster), *_by_array(some)])

    def cancel_named(self, name: str, clusters: str | None) -> None:
        self._scancel([*on(clusters), f"--user={os.getuid()}", f"--name={name}"])

    def _sbatch(self, submission: Submission, text: str, *flags: str) -> str | Refusal:
        own = sbatch.arguments(submission, self.workdir)
        return self.run_sbatch([*flags, *self.common_arguments, *own], text)

    def run_sbatch(self, arguments: Sequence[str], text: str) -> str | Refusal:
        """Run sbatch with the script `text`. Return what it printed, or why it refused."""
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

    def _scancel(self, arguments: list[str]) -> None:
        try:
            self.commands.run(["scancel", *arguments])
        except CommandError as error:
            if not _only_already_ended(error.message):
                raise


def submit_controller(
    slurm: Slurm, command: Sequence[str], options: Sequence[str], name: str, log: str
) -> Accepted | Refusal:
    """Submit a controller job of `oomaware submit`, which runs `command` and appends to `log`."""
    output = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
    own = [f"--job-name={name}", f"--output={output}", "--open-mode=append", "--export=ALL"]
    said = slurm.run_sbatch(
        ["--parsable", "--no-requeue", *own, f"--chdir={slurm.workdir}", *options],
        f"#!/bin/sh\nexec {shlex.join(command)}\n",
    )
    return sbatch.parse_reply(said) if isinstance(said, str) else said


def mail_at_end(commands: Commands, slurm_id: str, address: str) -> None:
    """Have SLURM send a mail when this job ends. An `address` of "" means SLURM's default."""
    to = [f"MailUser={address}"] if address else []
    commands.run(["scontrol", "update", f"JobId={slurm_id}", "MailType=END,FAIL", *to])


def is_moving(status: SlurmStatus) -> bool:
    """Whether a job runs, or pends for a reason that should pass by itself."""
    return not (status.state in ENDED or is_held(status) or lasting_reason(status))


def on(clusters: str | None) -> list[str]:
    """The option that sends a command to these clusters; none for the local cluster."""
    return [f"--clusters={clusters}"] if clusters else []


@contextlib.contextmanager
def _pipe_with(text: str) -> Iterator[int]:
    """Yield a pipe from which `text` can be read.

    A thread fills it, because `Popen.communicate` stops writing once it has timed out.
    """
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
    plain = {name: value for name, value in kept.items() if not name.startswith(_OUTPUT_VARIABLES)}
    return {**plain, "SLURM_BITSTR_LEN": "0"}  # or long lists of array tasks are cut short


def _only_already_ended(stderr: str) -> bool:
    """Whether all of scancel's errors are about jobs that have ended. Banners are ignored."""
    complaints = filter(_SCANCEL_ERROR.search, stderr.splitlines())
    return bool(_ALREADY_ENDED.search(stderr)) and all(map(_ALREADY_ENDED.search, complaints))


def _chunks(ids: list[str]) -> Iterator[list[str]]:
    return (ids[start : start + _IDS_PER_CALL] for start in range(0, len(ids), _IDS_PER_CALL))


def _by_array(ids: list[str]) -> list[str]:
    """Join each array's tasks. `7_[0,2]` costs slurmctld one request, and `7_0 7_2` costs two."""
    arrays: dict[str, list[str]] = {}
    for each in ids:
        job, task = split_id(each)
        arrays.setdefault(job, []).append(task)
    return [f"{job}_[{','.join(tasks)}]" if tasks[0] else job for job, tasks in arrays.items()]
