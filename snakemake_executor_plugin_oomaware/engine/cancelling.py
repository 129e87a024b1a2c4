"""`oomaware cancel`: ending a folder's controllers, Snakemakes and jobs from outside."""

import os
import signal
import socket
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import UsageError
from ..jobstep.spool import Warn
from ..slurm.answers import ENDED
from ..slurm.client import CommandError, Commands, Slurm
from ..store import chains, runs
from ..store.chains import Chain
from ..store.history import History
from .adoption import attempts_in
from .ends import stopped_record
from .poller import match_rows
from .states import Attempt, SlurmJob

_CANCEL_WAIT_S = 90.0  # SLURM gives a job 30 s to end, by default


@dataclass
class Cancelled:
    """What `oomaware cancel` has ended."""

    controller: bool  # whether there was one to end
    snakemakes: int = 0  # started by hand
    jobs: int = 0


def cancel(directory: Path, warn: Warn) -> Cancelled:
    """End the directory's controllers, then its other Snakemakes, then all of their jobs."""
    slurm = Slurm(Commands(), str(directory))
    live = chains.unfinished(directory)
    cancelled = Cancelled(controller=bool(live))
    try:
        _end_controllers(live, slurm, warn)
        for workdir in {directory.resolve(), *(chain.workdir.resolve() for chain in live)}:
            state = runs.state_dir(workdir)
            watched = any(runs.is_at_work(state, run) for run in runs.runs(state))
            cancelled.snakemakes += _stop_snakemakes(workdir, warn)
            ids, stopped = cancel_runs(state, slurm)
            cancelled.jobs += len(ids)
            if not watched:  # a live Snakemake records these ends itself
                _record(stopped, state, warn)
    except CommandError as error:
        raise UsageError(f"{error}. Jobs may still be out: run `oomaware cancel` again.") from None
    return cancelled


def _end_controllers(live: Collection[Chain], slurm: Slurm, warn: Warn) -> None:
    """Cancel the chains' controllers, and wait until they are gone and can submit no more."""
    for chain in live:
        chain.stop()
        slurm.cancel_named(chain.job_name, None)
    names = {chain.job_name for chain in live}
    deadline, pause = time.monotonic() + _CANCEL_WAIT_S, 1.0
    while names and any(j.name in names and j.state not in ENDED for j in slurm.queue(None)):
        if time.monotonic() > deadline:
            warn("SLURM is still ending the controller. Run `oomaware cancel` again then.")
            return
        time.sleep(pause)
        pause = min(10.0, pause * 1.5)
    for chain in live:
        chain.release()
        chain.end("It was cancelled.")


def _stop_snakemakes(workdir: Path, warn: Warn) -> int:
    """Tell the Snakemakes that were started by hand to stop, and return how many are alive.

    Each submits no more, and ends when its local rules have.
    """
    state, stopped = runs.state_dir(workdir), 0
    for run in runs.runs(state):
        if runs.is_over(run) or runs.is_copied(run, state):
            continue
        if owner := runs.other_owner(runs.run_dir(state, run.run_id)):
            if runs.is_at_work(state, run):
                warn(f"Run {run.run_id} belongs to {owner}, who alone can cancel it.")
            continue
        try:
            runs.ask_to_cancel(state, run.run_id)
        except OSError as error:
            warn(f"Can't tell run {run.run_id} to stop ({error.strerror}): stop its Snakemake.")
        if run.host != socket.gethostname():
            stopped += runs.is_at_work(state, run)
        elif _is_snakemake_in(workdir, run.pid):
            with suppress(ProcessLookupError):
                os.kill(run.pid, signal.SIGTERM)  # it may be busy with local rules alone
                stopped += 1
    return stopped


def _is_snakemake_in(workdir: Path, pid: int) -> bool:
    """Whether the process is a Snakemake in this folder. A recorded pid may have been reused."""
    with suppress(OSError):
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
        return b"snakemake" in command and workdir.samefile(f"/proc/{pid}/cwd")
    return False


def cancel_runs(state: Path, slurm: Slurm) -> tuple[list[str], list[Attempt]]:
    """Cancel the jobs of all of this folder's runs. Raises CommandError.

    Returns their ids, and those of their attempts that nobody had cancelled before.
    """
    by_cluster: dict[str | None, list[SlurmJob]] = {}
    spares: set[str] = set()
    stopped: list[Attempt] = []
    for journal in runs.journals(state):
        ended, gone = journal.finished(), journal.emptied_packs()
        ended |= {entry.token for entry in gone}
        for attempt in list(attempts_in(journal, journal.open_entries() + gone)):
            job, token = attempt.allocation.job, attempt.entry.token
            jobs = by_cluster.setdefault(job.cluster, [])
            jobs.append(job)
            if spare := attempt.allocation.spare():
                jobs.append(spare)
                spares.add(spare.slurm_id)
            if journal.spool.withdraw(token):
                journal.opened([replace(attempt.entry, cancelled=True)])
            elif token in ended:
                continue
            else:
                jobs.append(replace(job, slurm_id=attempt.disown()))
            if not attempt.entry.cancelled:
                stopped.append(attempt)
    cancelled: list[str] = []
    for cluster, jobs in by_cluster.items():
        listed = filter(None, match_rows(jobs, slurm.queue(cluster)).values())
        live = sorted({status.slurm_id for status in listed if status.state not in ENDED})
        slurm.cancel(live, cluster)
        cancelled += [slurm_id for slurm_id in live if slurm_id not in spares]
    were_live = set(cancelled)
    return cancelled, [attempt for attempt in stopped if attempt.entry.slurm_id in were_live]


def _record(stopped: Iterable[Attempt], state: Path, warn: Warn) -> None:
    """Put what they have cost into the history. No later run does, as they are cancelled."""
    by_id = {run.run_id: run for run in runs.runs(state)}
    for attempt in stopped:
        run = by_id.get(attempt.allocation.journal.run_id)
        if run and run.history_dir:
            record = replace(stopped_record(attempt, time.time()), project=run.folder)
            History(state / run.history_dir, run.run_id, warn).append(record)
