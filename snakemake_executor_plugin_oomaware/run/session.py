"""A run from start to end, as Snakemake's main thread sees it."""

import queue
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import config, runs
from ..adapter.job import JobView
from ..adapter.workflow import WorkflowView
from ..errors import UsageError
from ..history import History, read_records
from ..model import Cause
from ..policy.sizing import Grant, Plan, Stop
from ..settings import ExecutorSettings
from ..slurm.client import Slurm
from ..slurm.commands import Commands
from ..tracking.inheritance import Inheritance
from . import preflight, wording
from .dispatcher import Dispatcher, Parts
from .logs import Logs
from .narrator import PROGRESS_S, Narrator
from .sites import Sites
from .task import Host, Planner, Task

_PAUSE_S = (0.1, 1.0)  # between listings of the Verdicts: after news, and when there is none
_SBATCH_GRACE_S = 20.0


class Session:
    def __init__(self, host: Host, settings: ExecutorSettings, began: float) -> None:
        self._host, self._began = host, began
        self._workflow = WorkflowView(host.workflow)
        self._config = config.load(settings, self._workflow.limits, self._workflow.start_dir)
        self._narrator = Narrator(host.logger, quiet=self._workflow.quiet)
        self._sites = Sites(self._config, self._commands(), self._narrator.warn)
        self._tasks: dict[Any, Task] = {}
        self._run: _Run | None = None
        if self._workflow.has_work():
            preflight.check(self._workflow, self._config, self._sites, self._narrator.warn)

    def start(self, jobs: Sequence[Any]) -> None:
        run = self._run = self._run or self._begin()
        planned = [self._plan(job, run.parts.planner) for job in jobs]
        run.hand_over([task for task in planned if task])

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
            step = self._run.parts.planner.after(task, Cause.FAILED, Grant())
            task.good_log, task.retry = None, step if isinstance(step, Plan) else None
        if task.retry is None:
            self._tasks.pop(job).view.forbid_retry()

    def close(self, *, interrupted: bool) -> None:
        with _deaf_to_ctrl_c(self._narrator):
            run, self._run = self._run, None
            if run:
                run.close(interrupted=interrupted)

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
        rule = view.identity.rule
        if plan.reason and plan is not retry:
            self._narrator.notice(wording.resized(rule, plan), (rule, plan.request.node_mem_mb))
        view.show_grant(plan.attempt, plan.request)
        self._host.printjob(job)
        task = self._tasks[job] = Task(view, plan)
        return task

    def _begin(self) -> "_Run":
        workflow, settings, warn = self._workflow, self._config.settings, self._narrator.warn
        state = runs.state_dir(workflow.workdir)
        history_dir = workflow.start_dir / (settings.history_dir or state / "history")
        state, record = _open_run(state, history_dir, warn)
        self._narrator.info(f"SLURM run ID: {record.run_id}")
        folder = runs.run_dir(state, record.run_id)
        history = History(history_dir, record.run_id, warn)
        logdir = settings.logdir or workflow.workdir / ".snakemake" / "slurm_logs"
        parts = Parts(
            *(self._host, workflow, self._config, self._sites),
            planner=Planner(self._config.rules, history, self._sites),
            narrator=self._narrator,
            logs=Logs(
                workflow.start_dir / logdir,
                folder,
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
            journal=runs.Journal(folder, warn),
        )
        return _Run(parts, state, record, history, history_dir, self._began)

    def _commands(self) -> Commands:
        return Commands(self._workflow.calls_per_second or 10.0)


class _Run:
    """The dispatcher's thread, and what must be closed after it."""

    def __init__(
        self,
        parts: Parts,
        state: Path,
        record: runs.Run,
        history: History,
        history_dir: Path,
        began: float,
    ) -> None:
        self.parts = parts
        self._state, self._record = state, record
        self._history, self._history_dir = history, history_dir
        self._inheritance = Inheritance(state, parts.journal)
        self._dispatcher = Dispatcher(parts, self._inheritance, began)
        self._inbox: queue.SimpleQueue[list[Task]] = queue.SimpleQueue()
        self._closing = False
        self._thread = threading.Thread(target=self._work, name="oomaware", daemon=True)
        self._thread.start()

    def hand_over(self, tasks: list[Task]) -> None:
        self._inbox.put(tasks)

    def close(self, *, interrupted: bool) -> None:
        self._closing = True
        self._inbox.put([])
        self.parts.slurm.commands.hurry(_SBATCH_GRACE_S)
        self._thread.join()
        try:
            self._dispatcher.abandon(interrupted=interrupted)
        finally:
            self._history.close()
            runs.end(self._state, self._record)
        self.parts.journal.remove_if_done()
        self._inheritance.tidy()
        self.parts.logs.sweep()
        self.parts.narrator.summarise()
        if self.parts.config.settings.efficiency_report:
            self._report_efficiency()

    def _work(self) -> None:
        next_progress = time.monotonic() + PROGRESS_S
        try:
            while not self._closing:
                busy = self._dispatcher.step()
                now = time.monotonic()
                if now >= next_progress:
                    next_progress = now + PROGRESS_S
                    self._dispatcher.report_progress()
                shortest, longest = _PAUSE_S
                pause = min(longest, max(shortest, (now - self._dispatcher.last_news) / 60))
                self._collect(0 if busy else pause)
        except Exception as error:
            self.parts.host.crashed(error)

    def _collect(self, wait_s: float) -> None:
        try:
            self._dispatcher.add(self._inbox.get(timeout=wait_s))
            while True:
                self._dispatcher.add(self._inbox.get_nowait())
        except queue.Empty:
            pass

    def _report_efficiency(self) -> None:
        from ..reporting.efficiency import write_efficiency_report

        settings, narrator = self.parts.config.settings, self.parts.narrator
        folder = self.parts.workflow.start_dir / (settings.efficiency_report_path or "")
        run_id = self._record.run_id
        records = list(read_records(self._history_dir, run_id))
        try:
            path, remarks = write_efficiency_report(
                records, folder, run_id, settings.efficiency_threshold
            )
        except OSError as error:
            narrator.alert(f"The efficiency report can't be written: {error}")
            return
        for remark in remarks:
            narrator.alert(remark)
        narrator.info(f"Efficiency report: {path}")


def _open_run(state: Path, history_dir: Path, warn: Any) -> tuple[Path, runs.Run]:
    """Jobs can do without history but not without a spool, so that has a second place."""
    run_id = runs.new_run_id()
    try:
        return state, runs.begin(state, run_id, history_dir)
    except OSError as error:
        spare = state.with_name(f"{state.name}-spare")
        warn(f"Can't write to {state} ({error.strerror}), so this run's files go to {spare}.")
    try:
        return spare, runs.begin(spare, run_id, history_dir)
    except OSError as error:
        raise UsageError(f"Can't write to {spare} either: {error.strerror}.") from error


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
