"""The Snakemake in a controller job. It goes on exactly where its predecessor was killed."""

import os
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..store.chains import Chain, Setback
from . import resuming
from .definitions import sources_digest
from .job_files import backups, keys_of, recover_updates
from .job_view import rule_of
from .private import RUNNING, Feature, before_dag, load, log_warning, patch

_NOT_FOR_A_CONTROLLER = {
    "immediate_submit": "Snakemake must keep running to resubmit a job",
    "ignore_incomplete": "a successor would take unfinished outputs for done",
    "dryrun": "use `oomaware plan` to see what would run",
    "unlock": "run that here, with `snakemake`",
}
SUBMITTING = Feature(
    "`oomaware submit`",
    {
        "Arguments": "directory executor snakefile",
        "DAG": "finish omitforce",
        "Persistence": "all_inputfiles all_outputfiles input_checksums params_changed",
        "Scheduler": "_handle_error finish_callback run",
        "Workflow": "_onerror _onstart _onsuccess execute",
        "snakemake.cli": "main resolve_snakefile",
        "snakemake.logging:LoggerManager|snakemake.logging:Logger": "get_logfile",
        "snakemake.settings.types:ExecutionSettings": "no_hooks",
    },
)


def check_options(argv: Sequence[str]) -> Path:
    """Raise UsageError for options that can't work. Return the directory that they name."""
    from snakemake import cli

    RUNNING.require()
    SUBMITTING.require()
    try:
        _, args = cli.parse_args(list(argv))
    except SystemExit:
        raise UsageError("Snakemake refuses the options after `--`; see above.") from None
    except Exception as error:  # its parsers of single options raise many kinds
        raise UsageError(f"Snakemake refuses the options after `--`: {error}") from error
    if args.executor not in (None, "oomaware"):
        raise UsageError(
            f"The executor is {args.executor}, but only oomaware adopts a predecessor's jobs. "
            "`oomaware migrate` converts a profile."
        )
    if args.jobs is None:
        raise UsageError("Snakemake needs --jobs 100 or the like. Its options go after `--`.")
    for name, why in _NOT_FOR_A_CONTROLLER.items():
        if getattr(args, name):
            raise UsageError(f"--{name.replace('_', '-')} can't be submitted: {why}.")
    if str(getattr(args, "persistence_backend", "")).lower().endswith("db") and not args.nolock:
        raise UsageError("A successor can't release locks in a database. Add --nolock.")
    if not cli.resolve_snakefile(args.snakefile, allow_missing=True):
        raise UsageError("There is no Snakefile here. Name one with `-- --snakefile FILE`.")
    return Path(args.directory or "").absolute()


class _Continuation:
    """Carries over to a successor what Snakemake keeps only in memory."""

    def __init__(self, chain: Chain, dag: Any) -> None:
        self._chain, self._dag, self._ledger = chain, dag, chain.ledger()
        self._counted = False

    def install(self) -> None:
        chain, dag, ledger = self._chain, self._dag, self._ledger
        chain.work_in(Path.cwd())
        resuming.continue_submission(dag.workflow, ledger)
        _mark_locks(dag, chain.lock_mark)
        _on_finish(dag, partial(self._note_end, succeeded=True))
        _force_unless_made(dag, self, ledger.made, ledger.failures)
        if chain.is_unedited(sources_digest(dag.workflow)):  # so a new value is a date or the like
            _ignore_new_params(dag, self)
        _count_as_changed(dag, ledger.made)
        _watch_scheduler(self._may_start, partial(self._note_end, succeeded=False))
        done = ["onstart"] if chain.handler_ran("onstart") else []
        _after_handlers(dag.workflow, done, chain.note_handler)
        wanted = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: wanted.set())
        threading.Thread(target=self._hand_over_when, args=[wanted], daemon=True).start()

    def __contains__(self, job: Any) -> bool:
        """Whether the job has succeeded under this chain. Snakemake asks, before it forces one."""
        return all(key in self._ledger.made for key in keys_of(job))

    def _may_start(self, job: Any) -> bool:
        """False if an earlier controller has concluded the job. Then it is reported as it ended."""
        if not self._counted:
            self._chain.note_jobs_left(sum(1 for _ in self._dag.needrun_jobs()))
            self._counted = True
        made = self._ledger.made
        if not job.output and job in self:
            when = min(made[key] for key in keys_of(job))
            if all(made.get(path, 0) < when for path in job.input):
                _conclude_without_running(job, succeeded=True)
                return False
        return not job.is_local or self._prepare_local(job)

    def _prepare_local(self, job: Any) -> bool:
        """Restore a local rule's attempts and `update()` files. False if it has failed for good."""
        setback = self._ledger.failures.get(keys_of(job)[0])
        if setback and setback.attempt > job.restart_times:
            job.attempt = setback.attempt
            log_warning(f"Rule {rule_of(job)} has failed under an earlier controller.")
            _conclude_without_running(job, succeeded=False)
            return False
        if setback and job.attempt <= setback.attempt:
            job.attempt = setback.attempt + 1
        recover_updates(job, own := backups(job))
        for backup in own:  # a controller may be killed in the middle of the rule
            backup.save()
        return True

    def _note_end(self, job: Any, *, succeeded: bool) -> None:
        if succeeded:
            self._ledger.succeeded(keys_of(job))
        elif job.is_local:
            self._ledger.failed(Setback(tuple(keys_of(job)), job.attempt))
        for backup in backups(job) if job.is_local else ():
            backup.drop()

    def _hand_over_when(self, wanted: threading.Event) -> None:
        """Die when asked to, as soon as no local rule is running."""
        wanted.wait()
        while True:
            with _running_jobs(self._dag) as running:
                # With nothing running, Snakemake is between two jobs or about to end by itself.
                if running and not any(job.is_local for job in running):
                    os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.2)


def _conclude(chain: Chain, workflow: Any) -> None:
    """Run `onsuccess` if Snakemake has not, as when the last job ended between controllers."""
    if chain.handler_ran("onstart") and not chain.handler_ran("onsuccess"):
        _run_onsuccess(workflow)


def _fix_order_of_sets(chain: Chain) -> None:
    """Start again with the chain's hash seed, so that a set has one order in all controllers."""
    seed = str(zlib.crc32(chain.job_name.encode()))
    if "PYTHONHASHSEED" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": seed})
    if os.environ["PYTHONHASHSEED"] == seed:
        del os.environ["PYTHONHASHSEED"]


def main(folder: str, number: str) -> int:
    chain = Chain.open(Path(folder))
    assert chain, "the controller has just read it"
    _fix_order_of_sets(chain)
    for code, handler in enumerate(("onsuccess", "onerror")):
        if chain.handler_ran(handler):  # the predecessor died after the workflow's end
            return code
    from snakemake import cli

    before_dag(lambda dag: _Continuation(chain, dag).install())
    _after_execution(partial(_conclude, chain))
    resume = ["--rerun-incomplete"] if int(number) > 1 else []
    sys.argv = ["snakemake", "--executor=oomaware", *resume, *chain.order.snakemake]
    cli.main()
    return 0


# Hooks into Snakemake.


def _mark_locks(dag: Any, mark: str) -> None:
    """Make `mark` the first line of the run's lock files."""
    persistence = dag.workflow.persistence
    inputs, outputs = persistence.all_inputfiles, persistence.all_outputfiles
    patch(persistence, all_inputfiles=lambda: [mark, *inputs()])
    patch(persistence, all_outputfiles=lambda: [mark, *outputs()])


def _on_finish(dag: Any, note: Callable[[Any], None]) -> None:
    """Call `note` with each job that has succeeded, local ones included."""
    finish = dag.finish

    async def note_and_finish(job: Any, *args: Any, **options: Any) -> Any:
        note(job)
        return await finish(job, *args, **options)

    patch(dag, finish=note_and_finish)


def _force_unless_made(
    dag: Any, made: Container[Any], files: Container[str], failed: Iterable[str]
) -> None:
    """No option forces the jobs that are `made`, or their `files`. What has `failed` is due."""
    patch(dag, omitforce=made)
    dag.forcefiles -= {file for file in dag.forcefiles if file in files}
    dag.forcefiles.update(failed)


def _ignore_new_params(dag: Any, jobs: Container[Any]) -> None:
    """Don't run these jobs again for a change of their params."""
    persistence = dag.workflow.persistence
    changed = persistence.params_changed
    patch(persistence, params_changed=lambda job, **how: () if job in jobs else changed(job, **how))


def _count_as_changed(dag: Any, files: Container[str]) -> None:
    """A job that reads one of these is redone if it is older, even if the checksum is the same."""
    persistence = dag.workflow.persistence
    recorded = persistence.input_checksums
    patch(persistence, input_checksums=lambda job, f: set() if f in files else recorded(job, f))


def _after_handlers(workflow: Any, skip: Collection[str], note: Callable[[str], None]) -> None:
    """Call `note` when `onstart`, `onsuccess` or `onerror` has run, or skip it."""

    def run(name: str, handler: Callable[[Any], None], log: Any) -> None:
        if name not in skip:
            try:
                handler(log)
            finally:
                note(name)

    for name in ("onstart", "onsuccess", "onerror"):
        patch(workflow, **{f"_{name}": partial(run, name, getattr(workflow, f"_{name}"))})


def _after_execution(conclude: Callable[[Any], None]) -> None:
    """Call `conclude` with the workflow when it has ended without an error."""
    workflows = load("snakemake.workflow:Workflow")
    execute = workflows.execute

    def execute_and_conclude(workflow: Any, *args: Any, **options: Any) -> None:
        execute(workflow, *args, **options)
        conclude(workflow)

    patch(workflows, execute=execute_and_conclude)


def _run_onsuccess(workflow: Any) -> None:
    if not workflow.execution_settings.no_hooks:
        logs = getattr(workflow, "logger_manager", None) or _logging_of_old_releases()
        workflow._onsuccess(logs.get_logfile())


def _logging_of_old_releases() -> Any:
    module = load("snakemake.logging")
    return getattr(module, "logger_manager", module.logger)


def _watch_scheduler(start: Callable[[Any], bool], failed: Callable[[Any], None]) -> None:
    """Ask `start` about each job before it is run, and tell `failed` of each failed attempt."""
    schedulers = load("snakemake.workflow:JobScheduler")
    run, handle_error = schedulers.run, schedulers._handle_error

    def run_some(scheduler: Any, jobs: Sequence[Any], *args: Any, **options: Any) -> None:
        run(scheduler, list(filter(start, jobs)), *args, **options)

    def note_and_handle(scheduler: Any, job: Any, *args: Any, **options: Any) -> None:
        failed(job)
        handle_error(scheduler, job, *args, **options)

    patch(schedulers, run=run_some, _handle_error=note_and_handle)


def _conclude_without_running(job: Any, *, succeeded: bool) -> None:
    """Report the job's end. A failure removes no file: the attempt that failed has done that."""
    scheduler = job.dag.workflow.scheduler
    if succeeded:
        scheduler.finish_callback(job)
        return
    with scheduler._lock:
        scheduler._handle_error(job, postprocess_job=False)
    scheduler._open_jobs.release()


@contextmanager
def _running_jobs(dag: Any) -> Iterator[Collection[Any]]:
    """The running jobs, for another thread. Meanwhile Snakemake starts and concludes none."""
    if (scheduler := dag.workflow.scheduler) is None:
        yield ()
        return
    with scheduler._lock:
        yield scheduler.running


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
