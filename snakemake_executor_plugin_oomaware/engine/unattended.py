"""Starting and ending a chain of controllers, from the login node."""

import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import UsageError
from ..model.request import Request
from ..policy.placement import pending
from ..slurm.client import Slurm
from ..slurm.commands import CommandError, Commands
from ..slurm.sbatch import Accepted, Refusal, Trouble
from ..slurm.status import lasting_reason
from ..slurm.survey import survey
from ..slurm.values import ENDED, State
from ..store import chains, runs
from ..store.chains import Chain, Order
from ..tracking.adoption import cancel_runs
from .controller import queue

_Warn = Callable[[str], None]
_DEFAULT_MEMORY = "--mem=2000"
_LOOKS_S = (0, 1, 3)  # a job has no pending reason until the scheduler has seen it
_PATIENCE_S = 90.0  # SLURM gives a job 30 s to end, by default
_SILENT_S = 300.0  # a run writes its progress every minute


@dataclass
class Cancelled:
    controller: bool
    snakemakes: int = 0  # started by hand
    jobs: int = 0


def submit(order: Order, warn: _Warn) -> tuple[Chain, str] | Refusal:
    """The new chain, and the id of its first controller."""
    slurm = Slurm(Commands(), order.directory)
    _refuse_a_second(Path(order.directory), slurm)
    if not any(word.startswith("--mem") for word in order.sbatch):
        started = _start(replace(order, sbatch=(*order.sbatch, _DEFAULT_MEMORY)), slurm, warn)
        if not (isinstance(started, Refusal) and started.may_be_the_request):
            return started
    return _start(order, slurm, warn)  # some sites refuse every flag for memory


def cancel(directory: Path, warn: _Warn) -> Cancelled:
    slurm = Slurm(Commands(), str(directory))
    live = chains.unfinished(directory)
    cancelled = Cancelled(controller=bool(live))
    try:
        _end_controllers(live, slurm, warn)
        for workdir in {directory.resolve(), *(chain.workdir.resolve() for chain in live)}:
            cancelled.snakemakes += _stop_snakemakes(workdir, warn)
            cancelled.jobs += len(cancel_runs(runs.state_dir(workdir), slurm))
    except CommandError as error:
        raise UsageError(f"{error}. Jobs may still be out: run `oomaware cancel` again.") from None
    return cancelled


def _refuse_a_second(directory: Path, slurm: Slurm) -> None:
    if not (earlier := chains.unfinished(directory)):
        return
    try:
        live = {job.name: job.slurm_id for job in slurm.queue(None) if job.state not in ENDED}
    except CommandError as error:
        raise UsageError(f"Can't tell whether a controller still runs here: {error}") from None
    for chain in earlier:
        if chain.job_name in live:
            raise UsageError(
                f"SLURM job {live[chain.job_name]} already controls a workflow in {directory}. "
                "Wait for it, or end it with `oomaware cancel`."
            )
        chain.release()
        chain.end("Its controllers were gone.")


def _start(order: Order, slurm: Slurm, warn: _Warn) -> tuple[Chain, str] | Refusal:
    chain = Chain.create(order)
    reply = queue(chain, 1, order.sbatch)
    if isinstance(reply, Accepted) or reply.trouble == Trouble.UNCERTAIN:
        with suppress(CommandError):
            reply = _look_up(chain, slurm, warn) or reply
    if isinstance(reply, Accepted):
        return chain, reply.slurm_id
    shutil.rmtree(chain.folder)  # a job that was accepted after all can't run without it
    return reply


def _look_up(chain: Chain, slurm: Slurm, warn: _Warn) -> Accepted | Refusal | None:
    """What the queue says of the first controller. SLURM accepts some that can never start."""
    for pause in _LOOKS_S:
        time.sleep(pause)
        jobs = [job for job in slurm.queue(None) if job.name == chain.job_name]
        if not jobs:
            return None
        first = min(jobs, key=lambda job: int(job.slurm_id))
        if first.reason or first.state != State.PENDING:
            break
    if lasting_reason(first):
        if why := pending.objection(survey(slurm.commands), Request(), first):
            slurm.cancel([first.slurm_id], None)
            return Refusal(Trouble.PERMANENT, f"it would pend for ever ({first.reason}): {why}")
        warn(f"The controller pends for {first.reason}, which waiting may not clear.")
    return Accepted(first.slurm_id)


def _end_controllers(live: Collection[Chain], slurm: Slurm, warn: _Warn) -> None:
    """Wait until they are gone, or they could submit jobs after the others are cancelled."""
    for chain in live:
        chain.stop()
        slurm.cancel_named(chain.job_name, None)
    names = {chain.job_name for chain in live}
    deadline, pause = time.monotonic() + _PATIENCE_S, 1.0
    while names and any(j.name in names and j.state not in ENDED for j in slurm.queue(None)):
        if time.monotonic() > deadline:
            warn("SLURM is still ending the controller. Run `oomaware cancel` again then.")
            return
        time.sleep(pause)
        pause = min(10.0, pause * 1.5)
    for chain in live:
        chain.release()
        chain.end("It was cancelled.")


def _stop_snakemakes(workdir: Path, warn: _Warn) -> int:
    """Those started by hand. Each submits no more, and ends when its local rules have."""
    state, stopped = runs.state_dir(workdir), 0
    for run in runs.runs(state):
        if runs.is_over(run) or runs.is_copied(run, state):
            continue
        try:
            runs.cancel(state, run.run_id)
        except OSError as error:
            warn(f"Can't tell run {run.run_id} to stop ({error.strerror}): stop its Snakemake.")
        if run.host != socket.gethostname():
            progress = runs.progress(state, run.run_id)
            stopped += bool(progress and time.time() - progress.written < _SILENT_S)
        elif _is_snakemake_in(workdir, run.pid):
            with suppress(ProcessLookupError):
                os.kill(run.pid, signal.SIGTERM)  # it may be busy with local rules alone
                stopped += 1
    return stopped


def _is_snakemake_in(workdir: Path, pid: int) -> bool:
    """The pid may have been given to another process, or be that of a copied folder's run."""
    with suppress(OSError):
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
        return b"snakemake" in command and workdir.samefile(f"/proc/{pid}/cwd")
    return False
