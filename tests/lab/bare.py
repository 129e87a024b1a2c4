"""A job with the real batch script and companion, but a shell command in place of Snakemake."""

import os
from pathlib import Path

from snakemake_executor_plugin_oomaware import jobstep
from snakemake_executor_plugin_oomaware.jobstep.spool import Spool, Ticket, Verdict
from snakemake_executor_plugin_oomaware.model.attempts import Diagnosis, SlurmStatus
from snakemake_executor_plugin_oomaware.model.request import Request
from snakemake_executor_plugin_oomaware.policy.diagnosis import Evidence, diagnose
from snakemake_executor_plugin_oomaware.slurm import sbatch
from snakemake_executor_plugin_oomaware.slurm.messages import parse_messages
from snakemake_executor_plugin_oomaware.slurm.script import script
from tests.lab.debian import UID
from tests.lab.host import wait_until
from tests.lab.jobs import Job
from tests.lab.project import Project

TOKEN = "t1"


class BareJob:
    """Submitted when made. `ticket` holds further fields of its Ticket."""

    def __init__(self, project: Project, command: str, request: Request, **ticket: object) -> None:
        self._project = project
        folder = project.path / f"spool{len(list(project.path.glob('spool*')))}"
        self.spool = Spool(str(folder))
        self.spool.create()
        plain = Ticket(["sh", "-c", command, "sh"], str(project.path), {}, request.mem_mb)
        self.spool.issue(TOKEN, plain._replace(**ticket))
        for path in (folder, *folder.rglob("*")):
            os.chown(path, UID, UID)
        submission = sbatch.Submission("bare", request, [TOKEN], str(project.path))
        entry = Path(jobstep.__file__).with_name("__main__.py")
        companion = [str(project.cluster.venv / "bin/python"), "-I", "-S", str(entry)]
        reply = project.run(
            "sbatch",
            *sbatch.arguments(submission, str(project.path)),
            stdin=script(submission, companion, str(folder)),
        )
        self.id = reply.stdout.strip()
        self._log = project.path / f"{self.id}.log"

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
        return next(job for job in self._project.jobs() if job.id == self.id)

    def outcome(self) -> Diagnosis:
        """Wait, and judge the job as the executor would without accounting."""
        status = SlurmStatus(self.id, self.wait().state)
        messages = parse_messages(self._log.read_text(), {self.id})
        return diagnose(Evidence(verdict=self.verdict, status=status, messages=messages))
