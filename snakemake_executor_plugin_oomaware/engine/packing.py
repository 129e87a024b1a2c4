"""Which allocation an attempt goes into: a new one, or a pack that has room."""

import os
import re
from dataclasses import replace
from itertools import islice

from ..jobstep.job_variables import can_hide_array
from ..jobstep.spool import Ticket
from ..model.attempts import Cause, Diagnosis, Identity
from ..model.job import JobSpec, Request
from ..site.placer import Placer
from ..sizing.plans import Plan
from ..slurm.sbatch import signal_batch_step, take
from ..store.journal import JournalEntry
from .config import ClusterCache, Config
from .run_files import RunFiles
from .states import ActiveJob, Allocation, Attempt, EndEvent
from .tracker import Tracker

_PACKS_TRIED = 8  # for each job, so that the cost does not grow with their number
_LEAST_BOOKED_S = 0.5
_ACTS_ON_OWN_JOB = re.compile(r"\b(scancel|scontrol +(?!show)).*SLURM_JOB_?ID")
# These are about the SLURM job as a whole, and would not reach each job in a pack.
_PER_ALLOCATION = ("--mail", "--signal", "--time-min", "--deadline")


class Launcher:
    def __init__(
        self, config: Config, files: RunFiles, clusters: ClusterCache, tracker: Tracker
    ) -> None:
        self._config, self._files, self._clusters = config, files, clusters
        self._tracker = tracker
        # By rule and request, the packs that may have room. They take turns.
        self._packs: dict[tuple[str, Request], dict[Allocation, None]] = {}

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

    def launch(self, job: ActiveJob, plan: Plan, ticket: Ticket, usual_s: float | None) -> Attempt:
        """Put a new attempt into an allocation. `usual_s` is its run time according to history."""
        entry = self.entry(job.spec, plan)
        ticket = ticket._replace(
            use_srun=self._uses_srun(plan),
            ignore_oom=entry.ignore_oom,
            log_dir=entry.log_dir,
            runtime=plan.request.runtime,
            acts_on_own_job=acts_on_own_job(job.spec),
        )
        if entry.shared_log_dir and (packing := self._packing(job, plan, usual_s, entry.request)):
            request, seconds = packing
            entry = replace(entry, log_dir=self._files.logs.folder(entry.job, None, in_pack=True))
            ticket = ticket._replace(expected_s=seconds, log_dir=entry.log_dir)
            if attempt := self._join_a_pack(job, request, entry, ticket):
                return attempt
            allocation = self._open_a_pack(request, entry, ticket)
        else:
            journal = self._files.journal
            allocation = Allocation(journal, entry.request, entry.job, entry.log_dir, ticket)
        allocation.arrayable = self._may_be_in_array(job.spec, entry)
        proven = job.proven or plan.declared.request
        if _size(proven) != _size(allocation.request):
            allocation.proven = proven
        attempt = allocation.add(entry, ticket)
        self._tracker.submit(allocation)
        return attempt

    def release_slot(self, attempt: Attempt) -> None:
        """Let the allocation of an ended or withdrawn attempt take another job, if it may."""
        allocation = attempt.allocation
        if allocation.takes_more:
            self._packs[allocation.named_for.rule, allocation.request][allocation] = None

    def _may_be_in_array(self, job: JobSpec, entry: JournalEntry) -> bool:
        """A job that asks for mail may not: SLURM would send it for the array or its spare."""
        mail, _ = take(entry.request.extra, "--mail-type")
        if job.group or not entry.shared_log_dir or (mail or "NONE").upper() != "NONE":
            return False
        return self._config.allows_array(job.identity.rule) and can_hide_array(os.environ)

    def _packing(
        self, job: ActiveJob, plan: Plan, usual_s: float | None, request: Request
    ) -> tuple[Request, float] | None:
        """The request of a pack for the job and the seconds to book in it; None to run alone."""
        if not self._config.pack_minutes or job.alone:
            return None
        minutes = pack_minutes(self._config.pack_minutes, request, self._clusters.placer(request))
        if why_alone(job.spec, plan, usual_s, minutes) or not job.spec.identity.wildcards:
            return None
        seconds = time_to_book(request.runtime, usual_s, minutes)
        return replace(request, runtime=minutes, extra=(*request.extra, "--no-requeue")), seconds

    def _join_a_pack(
        self, job: ActiveJob, request: Request, entry: JournalEntry, ticket: Ticket
    ) -> Attempt | None:
        packs = self._packs.get((entry.job.rule, request), {})
        for allocation in list(islice(packs, _PACKS_TRIED)):
            if allocation in job.ran_in:
                continue
            del packs[allocation]
            if attempt := self._tracker.join(allocation, entry, ticket):
                packs[allocation] = None
                return attempt
        return None

    def _open_a_pack(self, request: Request, entry: JournalEntry, first: Ticket) -> Allocation:
        """An empty allocation for jobs of the entry's rule. Its own Ticket has no command."""
        rule, log_dir = Identity(entry.job.rule), entry.shared_log_dir
        own = Ticket([], first.workdir, {}, first.mem_mb, first.mem_per, first.use_srun)
        own = own._replace(log_dir=log_dir, runtime=request.runtime, pack=True)
        allocation = Allocation(self._files.journal, request, rule, log_dir, own, takes_more=True)
        self._packs.setdefault((rule.rule, request), {})[allocation] = None
        return allocation

    def _uses_srun(self, plan: Plan) -> bool:
        """Whether to run in a step. Not with `oom_ignore`: srun fails a step after any kill."""
        return not (self._config.settings.no_srun or plan.request.mpi or plan.declared.oom.ignore)


def is_not_the_jobs_fault(end: EndEvent, diagnosis: Diagnosis) -> bool:
    """Whether an attempt lost its place in an allocation that was not made for it alone.

    SLURM refused that allocation, or killed it for memory before the attempt had started.
    """
    killed_before = end.unstarted and diagnosis.cause == Cause.OOM
    return not end.attempt.shares_ticket and (bool(end.refusal) or killed_before)


def acts_on_own_job(job: JobSpec) -> bool:
    return any(map(_ACTS_ON_OWN_JOB.search, job.commands))


def _size(request: Request) -> tuple[int | None, int | None]:
    return request.node_mem_mb, request.runtime


def pack_minutes(wanted: int, request: Request, placer: Placer) -> int:
    """The time limit of a pack for this request. A pack is no reason to change partition."""
    minutes, own = wanted, request.runtime or 0
    while minutes > own:
        longest = placer.place(replace(request, runtime=minutes), request).request
        if longest.partition == request.partition:
            return min(minutes, longest.runtime or minutes)
        minutes //= 2
    return min(wanted, own)


def why_alone(job: JobSpec, plan: Plan, usual_s: float | None, minutes: int) -> str | None:
    """Why the job gets a SLURM job of its own; None if it may go into a pack of `minutes`.

    `usual_s` is its run time according to history.
    """
    request = plan.request
    whole = [word.partition("=")[0] for word in request.extra if word.startswith(_PER_ALLOCATION)]
    obstacles = {
        "it has oom_pack=0": not plan.declared.oom.pack,
        "it is a group": bool(job.group),
        "it is an MPI job": request.mpi,
        "it may span nodes": request.may_span_nodes,
        "it has an update() output": job.updates_in_place,
        "it has retries: 0, and a pack may have to run it again": not job.reruns_freely,
        "its command acts on its own SLURM job": acts_on_own_job(job),
        f"SLURM would apply {', '.join(whole)} to the whole pack": bool(whole),
        f"it may take too long for a pack of {minutes} min": (
            time_to_book(request.runtime, usual_s, minutes) >= 60 * minutes
        ),
    }
    return next((why for why, holds in obstacles.items() if holds), None)


def time_to_book(runtime: int | None, usual_s: float | None, minutes: int) -> float:
    """The seconds that a pack of `minutes` must have left for a job.

    That is twice its usual time or its own limit, whichever is less. With neither, it is a guess.
    """
    bounds = (usual_s and 2 * usual_s, runtime and 60 * runtime)
    return max(_LEAST_BOOKED_S, min(filter(None, bounds), default=60 * minutes / 2))
