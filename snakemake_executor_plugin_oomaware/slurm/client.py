"""Everything that tracking asks of SLURM, each in as few calls as SLURM allows."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..model.attempts import SlurmStatus
from ..model.request import Request
from . import sbatch
from .commands import CommandError, Commands
from .environment import without_enclosing_job
from .sbatch import Accepted, Refusal, Submission, Trouble
from .script import script
from .status import SACCT_FORMAT, SQUEUE_FORMAT, parse_sacct, parse_squeue
from .values import split_id

_SBATCH_TIMEOUT_S = 150.0  # sbatch retries a busy controller for 120 s by itself
_IDS_PER_CALL = 2000
_CLOCKS_DIFFER_S = 86400
_NOTHING_TO_DO = re.compile(r"already (finished|complet)|Invalid job id", re.IGNORECASE)
_COMPLAINT = re.compile(r"^(scancel|slurm_\w+|\d+_[\d,-]+)\b.*: |for job \d")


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
