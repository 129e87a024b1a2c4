"""A run from start to end, as Snakemake's main thread sees it."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..adapter.job import JobView
from ..adapter.workflow import WorkflowView
from ..config import options as config
from ..model.attempts import Cause
from ..policy.sizing.planner import Allocated, Plan, Stop
from ..settings import ExecutorSettings
from ..slurm.client import Slurm
from ..slurm.commands import Commands
from ..store import runs
from ..store.logs import Logs
from . import preflight
from .books import Books
from .dispatcher import Dispatcher
from .narrator import Narrator
from .parts import Host, Parts
from .planner import Planner
from .sites import Sites
from .task import Task
from .worker import Worker

_SBATCH_GRACE_S = 20.0


@dataclass(frozen=True)
class _UnderWay:
    """What exists only from the first job on, so that a run with nothing to do leaves no trace."""

    books: Books
    parts: Parts
    worker: Worker


class Session:
    def __init__(self, host: Host, settings: ExecutorSettings, began: float) -> None:
        self._host, self._began = host, began
        self._workflow = WorkflowView(host.workflow)
        self._config = config.load(settings, self._workflow.limits, self._workflow.start_dir)
        self._narrator = Narrator(host.logger, quiet=self._workflow.quiet)
        self._sites = Sites(self._config, self._commands(), self._narrator.warn)
        self._tasks: dict[Any, Task] = {}
        self._run: _UnderWay | None = None
        if self._workflow.has_work():
            preflight.check(self._workflow, self._config, self._sites, self._narrator.warn)

    def start(self, jobs: Sequence[Any]) -> None:
        run = self._run = self._run or self._begin()
        planned = [self._plan(job, run.parts.planner) for job in jobs]
        run.worker.hand_over([task for task in planned if task])

    def accepted(self, job: Any) -> None:
        """Snakemake has found the job's outputs in order."""
        task = self._tasks.pop(job, None)
        if task and task.good_log and self._run:
            self._run.parts.logs.succeeded(task.good_log)

    def rejected(self, job: Any) -> None:
        """Snakemake is about to decide whether to retry the job."""
        task = self._tasks.get(job)
        if task is None or self._run is None:
            return
        if task.good_log is not None:  # we saw a success, but Snakemake finds fault with it
            self._run.parts.logs.keep(task.good_log)
            step = self._run.parts.planner.after(task, Cause.FAILED, Allocated())
            task.good_log, task.retry = None, step if isinstance(step, Plan) else None
        if task.retry is None:
            self._tasks.pop(job).view.forbid_retry()
            self._narrator.gave_up()

    def close(self, *, interrupted: bool) -> None:
        with _deaf_to_ctrl_c(self._narrator):
            run, self._run = self._run, None
            if run is None:
                return
            run.worker.stop(lambda: run.parts.slurm.commands.abort_queries(_SBATCH_GRACE_S))
            try:
                run.worker.dispatcher.abandon(interrupted=interrupted)
            finally:
                run.books.close()
        run.parts.logs.sweep()
        self._narrator.summarise()
        settings = self._config.settings
        if settings.efficiency_report:
            folder = self._workflow.start_dir / (settings.efficiency_report_path or "")
            if path := run.books.write_efficiency_report(folder, settings.efficiency_threshold):
                self._narrator.info(f"Efficiency report: {path}")

    def _plan(self, job: Any, planner: Planner) -> Task | None:
        earlier = self._tasks.pop(job, None)
        view = earlier.view if earlier else JobView(job, self._config.complete)
        retry = earlier.retry if earlier else None
        plan = retry if retry and retry.attempt == view.attempt else planner.first(view)
        if isinstance(plan, Stop):
            self._host.printjob(job)
            view.forbid_retry()
            self._host.job_failed(job, f"Rule {view.identity} is not submitted. {plan.reason}")
            return None
        if plan is not retry:
            self._narrator.resized(view.identity.rule, plan)
        view.show_grant(plan.attempt, plan.request)
        self._host.printjob(job)
        task = self._tasks[job] = Task(view, plan)
        return task

    def _begin(self) -> _UnderWay:
        workflow, settings = self._workflow, self._config.settings
        state = runs.state_dir(workflow.workdir)
        history_dir = workflow.start_dir / (settings.history_dir or state / "history")
        books = Books(state, history_dir, self._narrator.warn)
        self._narrator.info(f"SLURM run ID: {books.run_id}")
        logdir = settings.logdir or workflow.workdir / ".snakemake" / "slurm_logs"
        parts = Parts(
            host=self._host,
            workflow=workflow,
            config=self._config,
            sites=self._sites,
            planner=Planner(self._config.rules, books.history, self._sites),
            narrator=self._narrator,
            logs=Logs(
                workflow.start_dir / logdir,
                books.folder,
                settings.keep_successful_logs,
                settings.delete_logfiles_older_than,
            ),
            slurm=Slurm(
                self._commands(),
                str(workflow.start_dir),
                workflow.companion(),
                workflow.environment(),
                self._config.sbatch_arguments,
                "" if self._config.default_clusters else self._sites.home.name,
            ),
            journal=books.journal,
        )
        dispatcher = Dispatcher(parts, books.inheritance, self._began)
        return _UnderWay(books, parts, Worker(dispatcher, self._host.crashed))

    def _commands(self) -> Commands:
        return Commands(self._workflow.calls_per_second or 10.0)


@contextmanager
def _deaf_to_ctrl_c(narrator: Narrator) -> Iterator[None]:
    """A second Ctrl-C must not leave half of the jobs running. Every wait in here is bounded."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: narrator.warn("Still cancelling the jobs."))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
