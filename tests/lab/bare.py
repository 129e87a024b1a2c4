"""A job with the real batch script and companion, but a shell command in place of Snakemake."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake_executor_plugin_oomaware import jobstep
from snakemake_executor_plugin_oomaware.engine.causes import Evidence, diagnose
from snakemake_executor_plugin_oomaware.jobstep.spool import Spool, Ticket, Verdict
from snakemake_executor_plugin_oomaware.model.attempts import Diagnosis, SlurmStatus
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.slurm import sbatch
from snakemake_executor_plugin_oomaware.slurm.answers import parse_messages
from snakemake_executor_plugin_oomaware.slurm.sbatch import script
from tests.lab.cluster import Environment
from tests.lab.debian import UID
from tests.lab.host import wait_until
from tests.lab.jobs import Job
from tests.lab.project import Project

TOKEN = "t1"


def shell_ticket(
    project: Project, command: str | None, request: Request, **fields: object
) -> Ticket:
    """The command finds its claim in $1 and its notes in $2."""
    argv = [] if command is None else ["sh", "-c", command, "sh"]
    plain = Ticket(argv, str(project.path), {}, request.unit_mem_mb)
    return plain._replace(**fields)


class BareJob:
    """Submitted when made. `ticket` holds further fields of its Ticket.

    `prepare` may add to the spool first; `prefix` goes before the companion, as a precommand does.
    """

    def __init__(
        self,
        project: Project,
        command: str | None,
        request: Request,
        *,
        prepare: Callable[[Spool], None] = lambda _: None,
        prefix: Sequence[str] = (),
        env: Environment | None = None,
        **ticket: object,
    ) -> None:
        self._project = project
        folder = project.path / f"spool{len(list(project.path.glob('spool*')))}"
        self.spool = Spool(str(folder))
        self.spool.issue(TOKEN, shell_ticket(project, command, request, **ticket))
        prepare(self.spool)
        self.hand_over()
        submission = sbatch.Submission("bare", request, [TOKEN], str(project.path))
        entry = Path(jobstep.__file__).with_name("__main__.py")
        companion = [*prefix, str(project.cluster.venv / "bin/python"), "-I", "-S", str(entry)]
        reply = project.run(
            "sbatch",
            *sbatch.arguments(submission, str(project.path)),
            stdin=script(submission, companion, str(folder)),
            env=env,
        )
        self.id = reply.stdout.strip()
        self.log = project.path / f"{self.id}.log"

    def hand_over(self) -> None:
        """Give the spool's files to the cluster's user."""
        for path in (self.spool.folder, *Path(self.spool.folder).rglob("*")):
            with suppress(FileNotFoundError):
                os.chown(path, UID, UID)

    @property
    def verdict(self) -> Verdict | None:
        return self.spool.verdict(TOKEN, 0)

    def wait(self) -> Job:
        """SLURM's record, once the job has ended. The log tells when, at no cost to the machine."""
        completions = self._project.cluster.logs / "jobs.log"
        wait_until(
            lambda: completions.exists() and f"JobId={self.id} " in completions.read_text(),
            self._project.cluster.machine.patience,
            f"job {self.id} to end",
        )
        # A cancelled job is in the log at once, while its processes are still ending.
        return wait_until(
            lambda: next((j for j in self._project.jobs() if j.id == self.id and j.ended), None),
            self._project.cluster.machine.patience,
            f"job {self.id} to leave its node",
        )

    def outcome(self) -> Diagnosis:
        """Wait, and judge the job as the executor would without accounting."""
        status = SlurmStatus(self.id, self.wait().state)
        messages = parse_messages(self.log.read_text(), {self.id})
        return diagnose(Evidence(verdict=self.verdict, status=status, messages=messages))


class BarePack(BareJob):
    """`members` gives each token's command, or its command and further fields of its Ticket."""

    def __init__(
        self, project: Project, members: dict[str, Any], request: Request, **ticket: Any
    ) -> None:
        self._project, self._request = project, request
        self._logs = project.path / f"logs{len(list(project.path.glob('spool*')))}"

        def prepare(spool: Spool) -> None:
            self._issue(spool, members)
            spool.add_to_pack(TOKEN, members)

        super().__init__(project, None, request, prepare=prepare, **ticket)

    def add(self, members: dict[str, Any]) -> None:
        self._issue(self.spool, members)
        self.hand_over()
        self.spool.add_to_pack(TOKEN, members)

    def verdict_of(self, member: str) -> Verdict | None:
        return self.spool.verdict(member, 0)

    def log_of(self, member: str) -> str:
        return (self._logs / member / f"{self.id}.log").read_text()

    def _issue(self, spool: Spool, members: dict[str, Any]) -> None:
        for token, member in members.items():
            command, fields = (member, {}) if isinstance(member, str) else member
            fields = {"log_dir": str(self._logs / token), "expected_s": 1, **fields}
            spool.issue(token, shell_ticket(self._project, command, self._request, **fields))
