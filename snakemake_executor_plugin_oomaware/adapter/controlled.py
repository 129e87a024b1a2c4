"""The Snakemake in a controller job. It goes on exactly where its predecessor was killed."""

import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake import cli
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from ..errors import UsageError
from ..store.chains import Chain
from . import compat
from .job import keys_of

_NOT_FOR_A_CONTROLLER = {
    "immediate_submit": "Snakemake must keep running to resubmit a job",
    "ignore_incomplete": "a successor would take unfinished outputs for done",
    "dryrun": "use `oomaware plan` to see what would run",
    "unlock": "run that here, with `snakemake`",
}


def check_options(argv: Sequence[str]) -> Path:
    """Raise UsageError for options that can't work. Return the directory that they name."""
    compat.check()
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
        self._chain, self._dag = chain, dag
        self._began = chain.began
        self._finished, self._failed = chain.jobs("finished"), chain.jobs("failed")

    def install(self) -> None:
        chain, dag = self._chain, self._dag
        chain.work_in(Path.cwd())
        compat.mark_locks(dag, chain.lock_mark)
        compat.on_finish(dag, lambda job: chain.add_jobs("finished", keys_of(job)))
        if chain.progress:
            compat.do_not_repeat(dag, self, self._was_made)
        self._keep_failures()
        wanted = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: wanted.set())
        threading.Thread(target=self._hand_over_when, args=[wanted], daemon=True).start()

    def __contains__(self, job: Any) -> bool:
        """Whether the job has run under this chain. Snakemake asks, before it forces one."""
        return all(map(self._was_made, keys_of(job)))

    def _was_made(self, key: str) -> bool:
        with suppress(OSError):  # its job may have ended between two controllers
            if key not in self._finished and os.lstat(key).st_mtime > self._began:
                self._finished.add(key)
                self._chain.add_jobs("finished", [key])
        return key in self._finished

    def _keep_failures(self) -> None:
        """A job that has used up its retries fails again at once, without being submitted."""
        executor_class = self._dag.workflow.executor_plugin.executor
        run_jobs, counted = executor_class.run_jobs, False

        def run_unless_failed(executor: Any, jobs: list[Any]) -> None:
            nonlocal counted
            if not counted:
                self._chain.note_jobs_left(sum(1 for _ in self._dag.needrun_jobs()))
                counted = True
            failed = {job for job in jobs if not self._failed.isdisjoint(keys_of(job))}
            for job in failed:
                job.attempt = job.restart_times + 1
                executor.report_job_error(
                    SubmittedJobInfo(job), "It failed under an earlier controller; see above. "
                )
            run_jobs(executor, [job for job in jobs if job not in failed])

        executor_class.run_jobs = run_unless_failed

    def _hand_over_when(self, wanted: threading.Event) -> None:
        """Note failures as they come. Die when asked to, as soon as no local rule is running."""
        noted: set[Any] = set()
        while True:
            time.sleep(0.2)
            running, failed = compat.running_and_failed(self._dag)
            if new := failed - noted:
                noted |= new
                remote = (job for job in new if not job.is_local)
                self._chain.add_jobs("failed", (key for job in remote for key in keys_of(job)))
            # With nothing running, Snakemake is between two jobs or about to end by itself.
            if wanted.is_set() and running and not any(job.is_local for job in running):
                os.kill(os.getpid(), signal.SIGKILL)


def main(folder: str, number: str) -> None:
    chain = Chain.open(Path(folder))
    assert chain, "the controller has just read it"
    compat.before_dag(lambda dag: _Continuation(chain, dag).install())
    resume = ["--rerun-incomplete"] if int(number) > 1 else []
    sys.argv = ["snakemake", "--executor=oomaware", *resume, *chain.order.snakemake]
    cli.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
