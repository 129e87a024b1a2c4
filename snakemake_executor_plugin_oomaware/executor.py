"""Snakemake's entry points. Every Snakemake start imports this, so the rest is loaded on use."""

import atexit
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface
from snakemake_interface_executor_plugins.settings import ExecMode

from .errors import UsageError
from .settings import ExecutorSettings

if TYPE_CHECKING:
    from .adapter.session import Session

_LOADED = time.time()  # before Snakemake looked at any file
_STARTED_IN = os.getcwd()  # before --directory took effect


@atexit.register
def _name_earlier_jobs() -> None:
    """After a Ctrl-C that came before Snakemake had started the executor, as in a slow DAG."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        from .engine.messages import still_running
        from .store import runs

        if jobs := runs.live_jobs(runs.state_dir(Path.cwd())):
            print(still_running([job.slurm_id or str(job.job) for job in jobs]), file=sys.stderr)


class Executor(RealExecutor):
    """Not a RemoteExecutor, whose polling thread hides the active jobs from a Ctrl-C."""

    _session: "Session"

    def __post_init__(self) -> None:
        from .adapter.session import Session

        settings = self.executor_settings or ExecutorSettings()
        try:
            self._session = Session(self, settings, _LOADED, _STARTED_IN)
        except UsageError as error:
            raise WorkflowError(str(error)) from None

    def run_jobs(self, jobs: list[JobExecutorInterface]) -> None:
        try:
            self._session.start(jobs)
        except UsageError as error:
            raise WorkflowError(str(error)) from None

    def run_job(self, job: JobExecutorInterface) -> None:
        self.run_jobs([job])

    def handle_job_success(self, job: JobExecutorInterface) -> None:
        self._session.accepted(job)

    def handle_job_error(self, job: JobExecutorInterface) -> None:
        self._session.rejected(job)

    def shutdown(self) -> None:
        self._session.close(interrupted=False)

    def cancel(self) -> None:
        """Snakemake calls this for Ctrl-C, but also for any exception and for `sys.exit`."""
        self._session.close(interrupted=not isinstance(sys.exception(), Exception | SystemExit))

    def job_submitted(self, job: Any, slurm_id: str) -> None:
        self.report_job_submission(SubmittedJobInfo(job, slurm_id))

    def job_succeeded(self, job: Any) -> None:
        self.report_job_success(SubmittedJobInfo(job))

    def job_failed(self, job: Any, message: str, slurm_id: str = "", log: str = "") -> None:
        if job.is_group():  # Snakemake drops a group's message
            self.logger.error(message)
        details = {"external_jobid": slurm_id, "aux_logs": [log]} if slurm_id else {}
        self.report_job_error(SubmittedJobInfo(job, slurm_id), message, **details)

    def crashed(self, error: Exception) -> None:
        self.workflow.scheduler.executor_error_callback(error)

    @property
    def cores(self) -> str:
        return "all"

    def get_python_executable(self) -> str:
        return sys.executable

    def get_exec_mode(self) -> ExecMode:
        return ExecMode.REMOTE
