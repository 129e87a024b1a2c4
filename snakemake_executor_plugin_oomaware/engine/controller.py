"""`oomaware submit`: starting a chain of controllers, and what each of them does.

A controller is a SLURM job that runs Snakemake. It first queues its successor, to start when this
job has ended in whatever way. To hand over, Snakemake is killed, which leaves its jobs running for
the next one to adopt. The controller that sees Snakemake end by itself ends the chain.
"""

import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..model.attempts import Cause, LiveJob, SlurmStatus
from ..model.job import Request
from ..reports.failures import closing_summary, final_failures
from ..site.limits import pending_objection
from ..slurm import environment
from ..slurm.answers import ENDED, State, lasting_reason, parse_messages
from ..slurm.client import CommandError, Commands, Slurm, is_moving, mail_at_end, submit_controller
from ..slurm.sbatch import Accepted, Refusal, Trouble, take
from ..slurm.survey import survey
from ..store import chains, history, runs, starts
from ..store.chains import Chain, Controller, Order

_Warn = Callable[[str], None]

_PACKAGE = __package__.rpartition(".")[0]
_PYTHON = (sys.executable, "-P")  # the user's folder may hold a `signal.py`
_DEFAULT_MEMORY = "--mem=2000"
_QUEUE_CHECK_PAUSES_S = (0, 1, 3)  # a job has no pending reason until the scheduler has seen it

MAX_IDLE = 3  # controllers in a row without progress
_HAND_OVER_NOTICE_S = 600.0  # before the time limit, at most: local rules get this long to finish
_SUCCESSOR_RETRY_S = 60.0  # between tries to queue a successor
_TICK_S = 0.5
_HOW_TO_GO_ON = (
    "Jobs that are still out go on: to adopt them, submit again with --rerun-incomplete after "
    "`--`. `oomaware cancel` ends them."
)


# Starting a chain.


def submit(order: Order, warn: _Warn) -> tuple[Chain, str] | Refusal:
    """Start a chain. Return it with the SLURM id of its first controller, or SLURM's refusal."""
    slurm = Slurm(Commands(), order.directory)
    _refuse_a_second(Path(order.directory), slurm)
    if not any(word.startswith("--mem") for word in order.sbatch):
        started = _start_chain(replace(order, sbatch=(*order.sbatch, _DEFAULT_MEMORY)), slurm, warn)
        if not (isinstance(started, Refusal) and started.may_be_the_request):
            return started
    return _start_chain(order, slurm, warn)  # some sites refuse every flag for memory


def _refuse_a_second(directory: Path, slurm: Slurm) -> None:
    """Raise UsageError if a controller is queued or runs here. Close chains that have none."""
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


def _start_chain(order: Order, slurm: Slurm, warn: _Warn) -> tuple[Chain, str] | Refusal:
    chain = Chain.create(order)
    reply = queue_controller(chain, 1, order.sbatch)
    if isinstance(reply, Accepted) or reply.trouble == Trouble.UNCERTAIN:
        with suppress(CommandError):
            reply = _check_first_controller(chain, slurm, warn) or reply
    if isinstance(reply, Accepted):
        start = starts.Start(chain.began, chain.folder.name, Path(order.directory))
        starts.leave_signpost(Path(order.cwd), start)
        return chain, reply.slurm_id
    shutil.rmtree(chain.folder)  # a job that was accepted after all can't run without it
    return reply


def _check_first_controller(chain: Chain, slurm: Slurm, warn: _Warn) -> Accepted | Refusal | None:
    """Find the first controller in the queue, and cancel it if it can never start.

    Returns None if it is not there.
    """
    for pause in _QUEUE_CHECK_PAUSES_S:
        time.sleep(pause)
        jobs = [job for job in slurm.queue(None) if job.name == chain.job_name]
        if not jobs:
            return None
        first = min(jobs, key=lambda job: int(job.slurm_id))
        if first.reason or first.state != State.PENDING:
            break
    if lasting_reason(first):
        if why := pending_objection(survey(slurm.commands), Request(), first):
            slurm.cancel([first.slurm_id], None)
            return Refusal(Trouble.PERMANENT, f"it would pend for ever ({first.reason}): {why}")
        warn(f"The controller pends for {first.reason}, which waiting may not clear.")
    return Accepted(first.slurm_id)


def queue_controller(chain: Chain, number: int, options: Sequence[str]) -> Accepted | Refusal:
    """Submit the chain's controller with this number."""
    command = [*_PYTHON, "-m", f"{_PACKAGE}.engine.controller", str(chain.folder), str(number)]
    copy = environment.copy_for_controller(os.environ)
    slurm = Slurm(Commands(), chain.order.cwd, job_environment=copy)
    return submit_controller(slurm, command, options, chain.job_name, str(chain.log))


# Inside a controller job.


def main(folder: str, number: str) -> int | str:
    environ = environment.in_controller(os.environ)
    os.environ.clear()
    os.environ.update(environ)
    chain = Chain.open(Path(folder))
    return ControllerJob(chain, int(number)).run() if chain else f"Can't read {folder}/order.json."


class ControllerJob:
    """What a controller does inside its SLURM job."""

    def __init__(self, chain: Chain, number: int) -> None:
        self._chain, self._number = chain, number
        self._record = Controller(os.environ["SLURM_JOB_ID"], socket.gethostname())
        self._slurm = Slurm(Commands(), chain.order.cwd)
        self._successor: Accepted | None = None
        self._hand_over_at = math.inf
        self._terminated = False

    def run(self) -> int:
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGUSR1, self._on_signal)
        if self._chain.must_stop or not self._chain.claim(self._number):
            return 0
        self._say(f"started on {self._record.host}.")
        self._chain.record(self._number, self._record)
        self._queue_successor()
        statuses = self._ask_slurm()
        self._plan_hand_over(statuses.get(self._record.slurm_id))
        if objection := self._take_over(statuses):
            return self._end(f"{objection} {_HOW_TO_GO_ON}", 1)
        code = self._run_snakemake()
        if self._is_relieved():
            return 1
        self._chain.release()
        if code is not None and code >= 0:
            return self._end(f"Snakemake exited with code {code}.", code)
        if code is not None:
            self._say(f"lost Snakemake to signal {-code}. If memory ran out, submit with --mem.")
        self._update_record(handed_over=code is None)
        if not self._queue_successor():
            return self._end(f"No successor could be submitted. {_HOW_TO_GO_ON}", 1)
        self._say("hands over. The jobs go on.")
        return 0

    def _on_signal(self, number: int, _: object) -> None:
        self._hand_over_at = 0.0
        self._terminated |= number == signal.SIGTERM

    def _ask_slurm(self) -> dict[str, SlurmStatus]:
        try:
            return {status.slurm_id: status for status in self._slurm.queue(None)}
        except CommandError as error:
            self._say(f"will hand over only when SLURM ends it: {error}")
            return {}

    def _plan_hand_over(self, own: SlurmStatus | None) -> None:
        if own and own.runtime:
            limit = own.runtime * 60
            left = limit - (own.elapsed_s or 0) - min(_HAND_OVER_NOTICE_S, limit / 6)
            self._hand_over_at = min(self._hand_over_at, time.monotonic() + left)

    def _take_over(self, statuses: dict[str, SlurmStatus]) -> str:
        """Clean up after the predecessor. Return why the chain ends here, if it does."""
        predecessor = self._chain.controller(self._number - 1)
        if predecessor is None:
            return ""
        if not predecessor.handed_over:
            time.sleep(4 * _TICK_S)  # on a node that SLURM gave up, it may live to see our claim
        self._chain.release()
        if self._was_cancelled(predecessor.slurm_id, statuses.get(predecessor.slurm_id)):
            return f"Job {predecessor.slurm_id} was cancelled."
        began = self._chain.began
        moving = any(
            runs_or_waits(job, statuses.get(job.slurm_id), began) for job in self._live_jobs()
        )
        progress = self._chain.progress
        idle = idle_after(predecessor, progress, jobs_are_moving=moving)
        self._update_record(progress=progress, idle=idle)
        return f"Nothing has progressed under {idle} controllers." if idle >= MAX_IDLE else ""

    def _live_jobs(self) -> list[LiveJob]:
        return runs.live_jobs(runs.state_dir(self._chain.workdir))

    def _was_cancelled(self, slurm_id: str, status: SlurmStatus | None) -> bool:
        """Whether a person cancelled this controller. If SLURM has forgotten it, the log tells."""
        if status and status.state in ENDED:
            return status.state == State.CANCELLED and not status.preempted
        with suppress(OSError), self._chain.log.open(errors="replace") as log:
            endings = "".join(line for line in log if "*** JOB" in line)
            return parse_messages(endings, [slurm_id]).ended_by == Cause.CANCELLED
        return False

    def _run_snakemake(self) -> int | None:
        """Run Snakemake and return its exit code; None if it was killed for a hand-over."""
        command = [*_PYTHON, "-m", f"{_PACKAGE}.adapter.controlled", str(self._chain.folder)]
        process = subprocess.Popen([*command, str(self._number)], start_new_session=True)
        try:
            self._update_record(pid=process.pid)
            asked = self._watch(process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its local rules
        if code := process.wait():
            time.sleep(2 * _TICK_S)  # SLURM's SIGTERM may have reached Snakemake before us
        # Asked to hand over, Snakemake kills itself only while it waits for jobs. If SLURM has
        # none of them, they wait to be submitted, as behind a limit on the user's jobs.
        if asked and code == -signal.SIGKILL and not self._terminated and not self._live_jobs():
            self._update_record(idle=0)
        return None if code and (self._terminated or (asked and code < 0)) else code

    def _watch(self, process: subprocess.Popen[bytes]) -> bool:
        """Wait until Snakemake has ended or must be killed. True if it was asked to hand over."""
        asked, retry_at = False, time.monotonic() + _SUCCESSOR_RETRY_S
        while process.poll() is None and not self._terminated and not self._is_relieved():
            if time.monotonic() >= retry_at:
                self._queue_successor()
                retry_at = time.monotonic() + _SUCCESSOR_RETRY_S
            if time.monotonic() >= self._hand_over_at and not asked:
                process.send_signal(signal.SIGUSR1)
                asked = True
            time.sleep(_TICK_S)
        return asked

    def _is_relieved(self) -> bool:
        """Whether `oomaware cancel` has stopped the chain, or the successor has taken over."""
        return self._chain.must_stop or self._chain.is_claimed(self._number + 1)

    def _queue_successor(self) -> bool:
        """Submit the next controller, unless that is done. Return whether it is queued."""
        if not self._successor:
            options = self._chain.order.sbatch
            for of_the_first in ("--dependency", "--begin", "--hold"):
                options = take(options, of_the_first)[1]
            after = f"--dependency=afterany:{self._record.slurm_id}"
            reply = queue_controller(self._chain, self._number + 1, [*options, after])
            if isinstance(reply, Accepted):
                self._successor = reply
                self._say(f"has queued its successor, job {reply.slurm_id}.")
            else:
                self._say(f"could not queue its successor, and will try again: {reply.words}")
        return self._successor is not None

    def _end(self, why: str, code: int) -> int:
        """End the chain with this controller, and return `code`."""
        self._chain.end(why)
        self._say(f"is the last. {why}")
        try:
            if self._chain.order.mail is not None:
                mail_at_end(self._slurm.commands, self._record.slurm_id, self._chain.order.mail)
        except CommandError as error:
            self._say(f"could not ask for the mail: {error}")
        if self._successor:
            with suppress(CommandError):  # then it starts, finds the chain ended, and exits
                self._slurm.cancel([self._successor.slurm_id], None)
        self._list_failures()
        return code

    def _list_failures(self) -> None:
        """Print the failed jobs of all controllers. Each Snakemake lists only those it saw."""
        state = runs.state_dir(self._chain.workdir)
        files = history.files_by_run(runs.history_dir(state))
        own = self._chain.own(runs.runs(state))
        paths = (path for run in own for path in files.get(run.run_id, ()))
        blocked = runs.blocked(state, [run.run_id for run in own])
        failed = [*final_failures(history.read_files(paths)), *blocked.local]
        if failed and self._number > 1:
            print(f"Under all controllers, {closing_summary(failed, self._chain.workdir, blocked)}")

    def _update_record(self, **facts: Any) -> None:
        self._record = replace(self._record, **facts)
        self._chain.record(self._number, self._record)

    def _say(self, text: str) -> None:
        who = f"Controller {self._number} (job {self._record.slurm_id})"
        print(f"[{time.ctime()}] {who} {text}", flush=True)


def idle_after(predecessor: Controller, progress: str, *, jobs_are_moving: bool) -> int:
    """How many controllers in a row have made no progress, up to and with `predecessor`.

    Waiting for a long job counts as progress, unless the controller crashed.
    """
    if progress != predecessor.progress or (jobs_are_moving and predecessor.handed_over):
        return 0
    return predecessor.idle + 1


def runs_or_waits(job: LiveJob, status: SlurmStatus | None, chain_began: float) -> bool:
    """Whether a job runs or will start, by its `status` or else by how recent its files are.

    There is no status for a job on another cluster, or if squeue failed.
    """
    if status:
        return is_moving(status)
    if job.heard is None:
        return job.submitted >= chain_began - _HAND_OVER_NOTICE_S  # an older one may be long gone
    return time.time() - job.heard < _HAND_OVER_NOTICE_S


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
