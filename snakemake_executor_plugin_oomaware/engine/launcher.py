"""Gives each attempt its allocation: one of its own, a new pack, or a pack that it fits."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..jobstep.job_variables import can_hide_array
from ..jobstep.spool import Ticket
from ..model.attempts import AttemptRecord, Cause, Diagnosis, Identity
from ..model.job import JobSpec, Request
from ..sizing.plans import Plan
from ..slurm.sbatch import signal_batch_step, take
from ..store.journal import JournalEntry
from .causes import CUT_OFF
from .config import ClusterCache, Config
from .packing import Need, acts_on_own_job, in_pack_of, need_of, pack_minutes, why_alone
from .pool import Pool
from .run_files import RunFiles
from .states import ActiveJob, Allocation, Attempt, EndEvent, JobState
from .tracker import Tracker

_MOST_MISJUDGED = 3  # rules; each may have cost the run the length of a pack
_PACK = Identity("oomaware-pack")  # in SLURM's names and comments, where a lone job has its rule


class Seat(NamedTuple):
    """Where an attempt is to run."""

    plan: Plan  # with the memory that it gets there
    need: Need | None = None  # None: alone
    pack: Allocation | None = None  # None: in a new allocation


class Launcher:
    def __init__(
        self,
        config: Config,
        files: RunFiles,
        clusters: ClusterCache,
        tracker: Tracker,
        clock: Callable[[], float],
        usual_s: Callable[[JobSpec], float | None],
    ) -> None:
        """`usual_s` gives a job's run time according to history."""
        self._config, self._files, self._clusters = config, files, clusters
        self._tracker, self._usual_s = tracker, usual_s
        self.pool = Pool(tracker, files.journal.spool, clock, lambda job: self._need(job, job.plan))
        self._pack_log_dir = files.logs.shared_folder(_PACK)
        self._misjudged: set[str] = set()  # rules that are not packed on a guess again

    def entry(self, job: JobSpec, plan: Plan) -> JournalEntry:
        request = plan.request
        if not (self._uses_srun(plan) or request.mpi):
            request = replace(request, extra=signal_batch_step(request.extra))
        if not job.reruns_freely:
            request = replace(request, extra=(*request.extra, "--no-requeue"))
        return JournalEntry(
            token="",
            job=job.identity,
            attempt=plan.attempt,
            request=request,
            asked_mb=plan.declared.request.node_mem_mb,
            reason=plan.reason,
            sizing=plan.sizing,
            launch=job.launch,
            launch_reason=job.launch_reason,
            definitions=job.definitions,
            newest_input=max(job.inputs.values(), default=0.0),
            outputs=job.outputs,
            rule_logs=job.logs,
            ignore_oom=plan.declared.oom.ignore,
            log_dir=self._files.logs.folder(job.identity, job.group),
            shared_log_dir=self._files.logs.shared_folder(job.identity),
        )

    def seat(self, job: ActiveJob, plan: Plan) -> Seat | None:
        """None if the pool holds the job back."""
        if (need := self._need(job, plan)) is None:
            return Seat(plan)
        if pack := self.pool.find(job, need):
            return Seat(in_pack_of(pack.request.node_mem_mb, plan), need, pack)
        untried = job.state is JobState.HELD and self._usual_s(job.spec) is None
        return None if untried and self.pool.holds(job) else Seat(plan, need)

    def launch(self, job: ActiveJob, seat: Seat, ticket: Ticket) -> Attempt:
        plan, need, pack = seat
        entry = self.entry(job.spec, plan)
        if need:
            log_dir = self._files.logs.folder(entry.job, None, in_pack=True)
            entry = replace(entry, log_dir=log_dir, shared_log_dir=self._pack_log_dir)
        ticket = ticket._replace(
            use_srun=self._uses_srun(plan),
            ignore_oom=entry.ignore_oom,
            log_dir=entry.log_dir,
            runtime=plan.request.runtime,
            expected_s=need and need.seconds,
            acts_on_own_job=acts_on_own_job(job.spec),
        )
        attempt = self._tracker.join(pack, entry, ticket) if pack else None
        if attempt is None:
            allocation = self._new_allocation(entry, ticket, need)
            allocation.arrayable = self._may_be_in_array(job.spec, entry)
            proven = job.proven or plan.declared.request
            if _size(proven) != _size(allocation.request):
                allocation.proven = proven
            attempt = allocation.add(entry, ticket)
            self._tracker.submit(allocation)
        if need:
            self.pool.joined(attempt, job, need)
        return attempt

    def after_failure(self, job: ActiveJob, record: AttemptRecord) -> Iterator[Attempt]:
        """Learn from trouble in a pack. Yields the waiting attempts that it has withdrawn."""
        job.alone |= record.packed and record.outcome == Cause.PREEMPTED
        if record.evidence == CUT_OFF and record.runtime is None:
            self._misjudged.add(record.job.rule)
            yield from self.pool.evict(self._is_a_bad_guess)

    def _need(self, job: ActiveJob, plan: Plan | None) -> Need | None:
        """What the job needs of a pack; None if it is to run alone."""
        if job.alone or not (plan and self._config.pack_minutes and self._pack_log_dir):
            return None
        placer, usual_s = self._clusters.placer(plan.request), self._usual_s(job.spec)
        minutes = pack_minutes(self._config.pack_minutes, plan.request, placer)
        if why_alone(job.spec, plan, usual_s, minutes):
            return None
        need = need_of(plan, usual_s, minutes)
        return None if self._is_a_bad_guess(job, need) else need

    def _is_a_bad_guess(self, job: ActiveJob, need: Need) -> bool:
        given_up = len(self._misjudged) >= _MOST_MISJUDGED
        return need.is_guess and (given_up or job.spec.identity.rule in self._misjudged)

    def _new_allocation(self, entry: JournalEntry, ticket: Ticket, need: Need | None) -> Allocation:
        """It is still empty. A pack's own Ticket has no command."""
        journal = self._files.journal
        if need is None:
            return Allocation(journal, entry.request, entry.job, entry.log_dir, ticket)
        request = replace(need.request, node_mem_mb=entry.request.node_mem_mb)
        log_dir = entry.shared_log_dir
        own = Ticket([], ticket.workdir, {}, ticket.mem_mb, ticket.mem_per, ticket.use_srun)
        own = own._replace(log_dir=log_dir, runtime=request.runtime, pack=True)
        return Allocation(journal, request, _PACK, log_dir, own, takes_more=True)

    def _may_be_in_array(self, job: JobSpec, entry: JournalEntry) -> bool:
        """A job that asks for mail may not: SLURM would send it for the array or its spare."""
        mail, _ = take(entry.request.extra, "--mail-type")
        if job.group or not entry.shared_log_dir or (mail or "NONE").upper() != "NONE":
            return False
        return self._config.allows_array(job.identity.rule) and can_hide_array(os.environ)

    def _uses_srun(self, plan: Plan) -> bool:
        """Whether to run in a step. Not with `oom_ignore`: srun fails a step after any kill."""
        return not (self._config.settings.no_srun or plan.request.mpi or plan.declared.oom.ignore)


def is_not_the_jobs_fault(end: EndEvent, diagnosis: Diagnosis) -> bool:
    """Whether an attempt lost its place in an allocation that was not made for it alone.

    SLURM refused that allocation, or killed it for memory before the attempt had started.
    """
    killed_before = end.unstarted and diagnosis.cause == Cause.OOM
    return not end.attempt.shares_ticket and (bool(end.refusal) or killed_before)


def _size(request: Request) -> tuple[int | None, int | None]:
    return request.node_mem_mb, request.runtime
