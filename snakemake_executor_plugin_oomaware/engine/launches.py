"""From a job and its plan to what is submitted."""

from dataclasses import replace

from ..config.options import Config
from ..jobstep.spool import Ticket
from ..model.job import JobSpec
from ..policy.sizing.planner import Plan
from ..slurm.extra import signal_batch_step
from ..store.journal import JournalEntry


def entry_for(job: JobSpec, plan: Plan, log_dir: str, config: Config) -> JournalEntry:
    request = plan.request
    if not (_uses_srun(plan, config) or request.mpi):
        request = replace(request, extra=signal_batch_step(request.extra))
    if job.updates_in_place:
        request = replace(request, extra=(*request.extra, "--no-requeue"))
    return JournalEntry(
        token="",
        job=job.identity,
        attempt=plan.attempt,
        request=request,
        asked_mb=plan.declared.request.node_mem_mb,
        reason=plan.reason,
        sizing=plan.sizing,
        definitions=job.definitions,
        newest_input=max(job.inputs.values(), default=0.0),
        outputs=job.outputs,
        rule_logs=job.logs,
        ignore_oom=plan.declared.oom.ignore,
        log_dir=log_dir,
    )


def completed(ticket: Ticket, plan: Plan, log_dir: str, config: Config) -> Ticket:
    """The Ticket, with what the companion must know besides what to run."""
    return ticket._replace(
        use_srun=_uses_srun(plan, config), ignore_oom=plan.declared.oom.ignore, log_dir=log_dir
    )


def _uses_srun(plan: Plan, config: Config) -> bool:
    """srun fails a step in which the kernel killed anything, even if the rule does not mind."""
    return not (config.settings.no_srun or plan.request.mpi or plan.declared.oom.ignore)
