"""Between Snakemake and the engine: jobs go one way and events the other, on Snakemake's thread."""

import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ..engine.adoption import RunStart
from ..engine.config import ClusterCache, read_config
from ..engine.engine import Engine
from ..engine.messages import Messages, name_attempts
from ..engine.poller import Threads
from ..engine.run_files import RunFiles
from ..engine.states import ActiveJob, Dropped, Failed, JobEvent, JobState, Submitted, Succeeded
from ..errors import UsageError
from ..jobstep import nfs
from ..jobstep.spool import Ticket
from ..reports.failures import closing_summary
from ..settings import ExecutorSettings
from ..sizing.plans import Plan
from ..slurm.client import Commands, Slurm
from ..store import runs
from .blocking import blocked_by, failed_jobs
from .job_view import JobView
from .private import CONTAINERS, Feature, deployment_methods, patch
from .resuming import Resumption, ledger_of
from .workflow import WorkflowView, check_before_submitting

_SBATCH_GRACE_S = 20.0
_SETTLE_S = 6.0
_KILL_WAIT_S = 40.0
_UNFINISHED = (JobState.READY, JobState.ATTEMPTING)
LEAVING_JOBS = Feature("leaving jobs to the next run", {"SourceCache": "runtime_cache"})


class Host(Protocol):
    """The executor, as the session sees it."""

    workflow: Any
    logger: Any

    def printjob(self, job: Any) -> None: ...
    def job_submitted(self, job: Any, slurm_id: str) -> None: ...
    def job_succeeded(self, job: Any) -> None: ...
    def job_failed(self, job: Any, message: str, slurm_id: str, log: str) -> None: ...
    def crashed(self, error: Exception) -> None: ...


@dataclass(frozen=True)
class _Run:
    """What exists only from the first job on, so that a run with nothing to do leaves no trace."""

    files: RunFiles
    engine: Engine


class Session:
    def __init__(self, host: Host, settings: ExecutorSettings, began: float, cwd: str) -> None:
        self._host, self._began, self._cwd = host, began, cwd
        self._workflow = workflow = WorkflowView(host.workflow, direct=settings.direct)
        if "APPTAINER" in deployment_methods(host.workflow):
            CONTAINERS.require()
        self._config = read_config(settings, workflow.limits, workflow.start_dir)
        self._messages = Messages(host.logger, quiet=workflow.quiet)
        self._commands = Commands(workflow.calls_per_second or 10.0)
        self._clusters = ClusterCache(self._config, self._commands, self._messages.warn_once)
        self._jobs: dict[Any, ActiveJob] = {}  # by Snakemake's job
        self._views: dict[ActiveJob, JobView] = {}
        self._given_up: dict[str, Any] = {}  # Snakemake's jobs, by name
        self._unprinted: set[ActiveJob] = set()
        self._run: _Run | None = None
        self._idle_work: _IdleWork | None = None
        self._has_begun = self._crashed = False
        try:
            self._prepare()
        except BaseException as error:
            self.close(interrupted=isinstance(error, KeyboardInterrupt))
            raise

    def start(self, jobs: Sequence[Any]) -> None:
        engine = (self._run or self._begin()).engine
        if self._idle_work is None:
            self._idle_work = _IdleWork(self._host.workflow, self._step)
            _handle_sigterm_aside(self._host.workflow)
        for theirs in jobs:
            if job := self._jobs.get(theirs):
                engine.retry(job)
            else:
                options, direct = self._config.sbatch_options, self._workflow.direct
                oom_retries = self._config.settings.oom_retries
                view = JobView(theirs, self._clusters.complete, options, direct, oom_retries)
                job = self._jobs[theirs] = engine.add(view.spec)
                self._views[job] = view
            self._unprinted.add(job)

    def accepted(self, theirs: Any) -> None:
        """Snakemake has found the job's outputs in order."""
        if self._run and (job := self._jobs.pop(theirs, None)):
            self._run.engine.accepted(job)
            del self._views[job]

    def rejected(self, theirs: Any) -> None:
        """Snakemake is about to decide, by the job's `attempt`, whether to retry it."""
        job = self._jobs.get(theirs)
        if job is None or self._run is None:
            return
        if job.state is JobState.CHECKING:
            self._run.engine.rejected(job)
        if job.state is JobState.RETRYING and job.plan:
            self._views[job].retry_as(job.plan.attempt)
        else:
            self._views.pop(self._jobs.pop(theirs)).forbid_retry()
            self._given_up[str(job.spec.identity)] = theirs

    def close(self, *, interrupted: bool) -> None:
        """Only Ctrl-C cancels jobs. After an error they go on, for the next run to adopt."""
        if not (self._has_begun or interrupted) and failed_jobs(self._host.workflow):
            self._begin()  # a local rule has failed before any job was submitted
        run, self._run = self._run, None
        if run is None:
            return
        busy = any(job.state is not JobState.RETRYING for job in self._jobs.values())
        if busy and not interrupted:
            _keep_source_copies(self._host.workflow)
        # A second Ctrl-C must not leave half of the jobs running. Every wait in here is bounded.
        with _on_ctrl_c(lambda: self._messages.warn_once("Still cancelling the jobs.")):
            try:
                deadline = time.monotonic() + (0 if interrupted or busy else _SETTLE_S)
                while run.engine.settle() and time.monotonic() < deadline:
                    time.sleep(run.engine.pause)
                    self._handle(run.engine.step())
                self._commands.abort_queries(_SBATCH_GRACE_S)
                self._handle(run.engine.stop(cancel=interrupted))
                if interrupted:
                    self._restore_updates()
            finally:
                cut_short = interrupted or busy or _is_stopping(self._host.workflow)
                self._note_progress(run, final=True, ran_its_course=not cut_short)
                run.files.close()
        self._messages.summarise(self._config.settings)
        if self._config.settings.efficiency_report and (
            path := run.files.write_efficiency_report()
        ):
            self._messages.info(f"Efficiency report: {path}")
        failed = [*self._messages.failures, *run.files.blocked.local]
        if summary := closing_summary(failed, self._workflow.workdir, run.files.blocked):
            self._host.logger.error(summary)

    def _begin(self) -> _Run:
        workflow, config, messages = self._workflow, self._config, self._messages
        self._has_begun = True
        files = RunFiles(
            runs.new_run_id(),
            workflow.workdir,
            workflow.start_dir,
            config.settings,
            messages.warn_once,
            self._cwd,
        )
        messages.info(f"SLURM run ID: {files.run.run_id}")
        slurm = Slurm(
            self._commands,
            str(workflow.start_dir),
            workflow.companion(),
            workflow.environment(),
            config.sbatch_arguments,
            "" if config.default_clusters else self._clusters.home.name,
        )
        threads = Threads(lambda: self._idle_work.wake() if self._idle_work else None)
        engine = Engine(
            *(config, files, self._clusters, slurm, threads, messages, time.time, self._ticket),
            start=RunStart(self._began, workflow.reruns_incomplete, ledger_of(self._host.workflow)),
            latency_wait=workflow.latency_wait,
        )
        self._run = _Run(files, engine)
        return self._run

    def _prepare(self) -> None:
        """Settle what is left to do, check it, and wait until no earlier job writes its inputs."""
        workflow = self._workflow
        without_a_maker = self._settle_earlier_runs()
        if not workflow.has_jobs():
            self.close(interrupted=False)  # Snakemake won't
        elif workflow.has_work():
            warn = self._messages.warn_once
            check_before_submitting(workflow, self._config, self._clusters, warn)
        if self._run is None:
            return
        earlier = self._run.engine.earlier
        if left := earlier.want(workflow.wanted_outputs()):
            self._messages.info(f"An earlier run left SLURM job {name_attempts(left)} behind.")
        while writers := earlier.want(without_a_maker):
            self._messages.warn_once(
                f"Waiting for SLURM job {name_attempts(writers)} of an earlier run, which is "
                "writing a file that this run needs."
            )
            self._wait_a_step()

    def _settle_earlier_runs(self) -> set[str]:
        """Learn what their jobs have done or are doing, and have Snakemake decide again.

        Returns the files that such a job is writing, and that no job of this run can adopt.
        """
        state, resumption = runs.state_dir(self._workflow.workdir), Resumption(self._host.workflow)
        if copies := runs.journals(state, copied=True):
            entries = (entry for journal in copies for entry in journal.open_entries())
            resumption.decide_again((), {path for entry in entries for path in entry.outputs})
        journals = runs.journals(state)
        keys = {key for each in journals for e in each.open_entries() for key in e.definitions}
        if not (journals and (self._workflow.has_work() or not keys.isdisjoint(resumption.keys))):
            resumption.tidy_up(())
            return set()
        earlier = self._begin().engine.earlier
        while earlier.unsettled(resumption.keys):
            self._wait_a_step()
        resumption.distrust(earlier.ran_out)
        without_a_maker = resumption.decide_again(*earlier.sort_outputs(resumption.is_marked))
        resumption.tidy_up(earlier.made)
        return without_a_maker

    def _wait_a_step(self) -> None:
        assert self._run is not None
        if self._run.files.is_cancelled:
            raise UsageError("The run was ended by `oomaware cancel`.")
        self._handle(self._run.engine.step())
        time.sleep(self._run.engine.pause)

    def _step(self) -> float:
        """Ctrl-C takes effect between steps, when the engine knows of every job that is out."""
        if self._run is None or self._crashed:
            return 1.0
        engine, presses = self._run.engine, []
        try:
            with _on_ctrl_c(lambda: presses.append(True)):
                self._drain_if_stopping(self._run)
                self._handle(engine.step())
                self._note_progress(self._run)
        except Exception as error:
            self._crashed = True
            self._host.crashed(error)
        if presses:
            signal.raise_signal(signal.SIGINT)
        return engine.pause

    def _drain_if_stopping(self, run: _Run) -> None:
        """After `oomaware cancel` or SIGTERM, nothing more is submitted."""
        workflow, cancelled = self._host.workflow, run.files.is_cancelled
        if cancelled and not _is_stopping(workflow):
            workflow.scheduler.exit_gracefully()
        if _is_stopping(workflow):
            run.engine.drain(cancel=cancelled)

    def _note_progress(
        self, run: _Run, *, final: bool = False, ran_its_course: bool = False
    ) -> None:
        workflow, files = self._host.workflow, run.files
        find = partial(
            blocked_by, workflow, files.run.run_id, self._given_up, ran_its_course=ran_its_course
        )
        files.note_blocked(len(failed_jobs(workflow)), find, final=final)
        done, total = self._workflow.progress()
        failed = len(self._messages.failures) + len(files.blocked.local)
        reasons = dict(self._messages.pending_reasons)
        files.note_progress(runs.Progress(done, total, failed, reasons, time.time()), final=final)

    def _restore_updates(self) -> None:
        """Undo the `update()` jobs that Ctrl-C has ended. One still dying does that itself."""
        deadline = time.monotonic() + _KILL_WAIT_S
        for job, view in self._views.items():
            if job.spec.updates_in_place and job.attempt and job.state in _UNFINISHED:
                while not (gone := job.attempt.is_gone()) and time.monotonic() < deadline:
                    self._messages.warn_once("Waiting for jobs to end, to restore update() files.")
                    time.sleep(0.2)
                if gone:
                    view.restore_updates()

    def _ticket(self, job: ActiveJob, plan: Plan) -> Ticket:
        ticket = self._workflow.ticket(self._views[job], plan.values_of, plan.request, job.done)
        self._print(job)
        return ticket

    def _print(self, job: ActiveJob) -> None:
        """Print the job once for each time that Snakemake starts it, with the size that it gets."""
        if job in self._unprinted:
            self._unprinted.remove(job)
            self._host.printjob(self._views[job].job)

    def _handle(self, events: Iterable[JobEvent]) -> None:
        for event in events:
            view = self._views[event.job]
            if isinstance(event, Dropped):
                del self._jobs[view.job], self._views[event.job]
                _take_back(self._host.workflow, view.job)
                continue
            self._print(event.job)
            match event:
                case Submitted(_, slurm_id):
                    self._host.job_submitted(view.job, slurm_id)
                case Succeeded():
                    view.renew_records()
                    self._host.job_succeeded(view.job)
                case Failed(job, message, slurm_id, log):
                    view.renew_records()
                    nfs.renew([*job.spec.outputs, *job.spec.logs])  # Snakemake removes what it sees
                    if job.attempt is None:  # so any backup is an earlier run's
                        view.recover_updates()
                    self._host.job_failed(view.job, message, slurm_id, log)


@contextmanager
def _on_ctrl_c(react: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: react())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


class _IdleWork:
    """Stands in for the semaphore on which Snakemake's scheduler sleeps, and works meanwhile.

    `step` returns the seconds until it is due again. So the engine needs no thread of its own.
    """

    def __init__(self, workflow: Any, step: Callable[[], float]) -> None:
        self._step = step
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True: for the scheduler
        patch(workflow.scheduler, _open_jobs=self)
        self.release()  # in place of any that the semaphore still held

    def acquire(self) -> None:
        while True:
            pause = self._step()
            with suppress(queue.Empty):
                if self._wakeups.get(timeout=pause):
                    return

    def release(self) -> None:
        self._wakeups.put(True)

    def wake(self) -> None:
        """From any thread: take the next step now."""
        self._wakeups.put(False)


def _handle_sigterm_aside(workflow: Any) -> None:
    """Run Snakemake's handler on a thread: it takes a lock that the main thread may hold."""
    handler = signal.getsignal(signal.SIGTERM)
    if callable(handler) and getattr(handler, "__self__", None) is workflow.scheduler:
        signal.signal(
            signal.SIGTERM, lambda *args: threading.Thread(target=handler, args=args).start()
        )


def _keep_source_copies(workflow: Any) -> None:
    """Jobs load Snakemake's copies of the Snakefiles, which it would delete when it exits."""
    if LEAVING_JOBS.is_available(workflow) and (folder := workflow.sourcecache.runtime_cache):
        folder._finalizer.detach()


def _is_stopping(workflow: Any) -> bool:
    """Whether Snakemake has been told to start no more jobs, as by SIGTERM."""
    return bool(workflow.scheduler and workflow.scheduler._user_kill)


def _take_back(workflow: Any, job: Any) -> None:
    """Have a stopping Snakemake forget a job that never ran. A failure would remove its outputs."""
    scheduler = workflow.scheduler
    with scheduler._lock:
        scheduler.running.discard(job)
    scheduler._open_jobs.release()
