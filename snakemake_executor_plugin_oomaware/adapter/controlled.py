"""The Snakemake in a controller job. It goes on exactly where its predecessor was killed."""

import os
import signal
import sys
import threading
import time
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..store.chains import Chain
from ..store.ledger import Setback
from . import compat, resuming
from .definitions import sources_digest
from .job import rule_of
from .outputs import backups, keys_of, recover_updates

_NOT_FOR_A_CONTROLLER = {
    "immediate_submit": "Snakemake must keep running to resubmit a job",
    "ignore_incomplete": "a successor would take unfinished outputs for done",
    "dryrun": "use `oomaware plan` to see what would run",
    "unlock": "run that here, with `snakemake`",
}


def check_options(argv: Sequence[str]) -> Path:
    """Raise UsageError for options that can't work. Return the directory that they name."""
    from snakemake import cli

    compat.RUNNING.require()
    compat.SUBMITTING.require()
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
        compat.mark_locks(dag, chain.lock_mark)
        compat.on_finish(dag, partial(self._note_end, succeeded=True))
        compat.force_unless_made(dag, self, ledger.made, ledger.failures)
        if chain.is_unedited(sources_digest(dag.workflow)):  # so a new value is a date or the like
            compat.ignore_new_params(dag, self)
        compat.count_as_changed(dag, ledger.made)
        compat.watch_scheduler(self._may_start, partial(self._note_end, succeeded=False))
        done = ["onstart"] if chain.handler_ran("onstart") else []
        compat.after_handlers(dag.workflow, done, chain.note_handler)
        wanted = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: wanted.set())
        threading.Thread(target=self._hand_over_when, args=[wanted], daemon=True).start()

    def __contains__(self, job: Any) -> bool:
        """Whether the job has succeeded under this chain. Snakemake asks, before it forces one."""
        return all(key in self._ledger.made for key in keys_of(job))

    def _may_start(self, job: Any) -> bool:
        """Snakemake would repeat a job without outputs, and count a local rule's attempts anew."""
        if not self._counted:
            self._chain.note_jobs_left(sum(1 for _ in self._dag.needrun_jobs()))
            self._counted = True
        made = self._ledger.made
        if not job.output and job in self:
            when = min(made[key] for key in keys_of(job))
            if all(made.get(path, 0) < when for path in job.input):
                compat.conclude_without_running(job, succeeded=True)
                return False
        return not job.is_local or self._prepare_local(job)

    def _prepare_local(self, job: Any) -> bool:
        """False if it has failed for good. The engine does all this for submitted jobs."""
        setback = self._ledger.failures.get(keys_of(job)[0])
        if setback and setback.attempt > job.restart_times:
            job.attempt = setback.attempt
            compat.warn(f"Rule {rule_of(job)} has failed under an earlier controller.")
            compat.conclude_without_running(job, succeeded=False)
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
            with compat.running_jobs(self._dag) as running:
                # With nothing running, Snakemake is between two jobs or about to end by itself.
                if running and not any(job.is_local for job in running):
                    os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.2)


def _conclude(chain: Chain, workflow: Any) -> None:
    """If the last job ended between two controllers, this Snakemake found nothing to do."""
    if chain.handler_ran("onstart") and not chain.handler_ran("onsuccess"):
        compat.run_onsuccess(workflow)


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

    compat.before_dag(lambda dag: _Continuation(chain, dag).install())
    compat.after_execution(partial(_conclude, chain))
    resume = ["--rerun-incomplete"] if int(number) > 1 else []
    sys.argv = ["snakemake", "--executor=oomaware", *resume, *chain.order.snakemake]
    cli.main()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
