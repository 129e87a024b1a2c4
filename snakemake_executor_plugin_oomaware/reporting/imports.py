"""Measurements from before this executor was used, as records for its history."""

from collections.abc import Iterable
from dataclasses import replace

from ..model.attempts import AttemptRecord, Cause, Identity, Sizing
from ..model.job import JobSpec, LaunchKind
from ..slurm.past_jobs import PastJob
from ..slurm.values import State
from ..store.benchmarks import Benchmark

IMPORT_RUN_SUFFIX = "-import"

_CAUSES: dict[str, Cause] = {
    State.COMPLETED: Cause.SUCCESS,
    State.OUT_OF_MEMORY: Cause.OOM,
    State.TIMEOUT: Cause.TIMEOUT,
}
# Less than any Snakemake takes: SLURM's only sample was from the job's first moment.
_LEAST_BELIEVABLE_MB = 30


def is_import(run_id: str) -> bool:
    return run_id.endswith(IMPORT_RUN_SUFFIX)


def from_benchmark(benchmark: Benchmark, job: Identity, run_id: str, project: str) -> AttemptRecord:
    return AttemptRecord(
        run_id,
        job,
        attempt=1,
        outcome=Cause.SUCCESS,
        imported="benchmarks",
        project=project,
        launch=LaunchKind.DIRECT,  # like a direct job's, its peak has no Snakemake in it
        peak_mb=benchmark.peak_mb,
        wall_s=benchmark.wall_s,
        threads=benchmark.threads,
        cpus=benchmark.threads or 1,
        cpu_s=benchmark.cpu_s if benchmark.threads else None,
        submitted=benchmark.written - benchmark.wall_s,
        ended=benchmark.written,
    )


def from_sacct(past: PastJob, job: Identity, run_id: str, project: str) -> AttemptRecord | None:
    """A record of a past job. None unless it succeeded or ran out of memory or time."""
    if past.state not in _CAUSES:
        return None
    return AttemptRecord(
        run_id,
        job,
        attempt=1,
        outcome=_CAUSES[past.state],
        evidence="" if past.state == State.COMPLETED else f"sacct reports {past.state}",
        imported="sacct",
        project=project,
        mem_mb=past.mem_mb,
        runtime=past.runtime,
        cpus=past.cpus,
        nodes=past.nodes,
        peak_mb=past.peak_mb if (past.peak_mb or 0) >= _LEAST_BELIEVABLE_MB else None,
        cpu_s=past.cpu_s,
        wall_s=past.wall_s,
        queue_s=max(0.0, past.started - past.submitted),
        submitted=past.submitted,
        ended=past.ended,
        slurm_id=past.slurm_id,
        node=past.node,
        partition=past.partition,
    )


def with_rule(record: AttemptRecord, job: JobSpec | None) -> AttemptRecord:
    """Add how the rule asks for memory, which `suggest` needs. `job` is any job of the rule."""
    if job is None or (declared := job.at(job.attempt)) is None:
        return replace(record, sizing=Sizing())
    request = declared.request
    sizing = Sizing(follows_mem=job.follows_mem, mem_per=request.mem_per)
    cpus = record.cpus if record.slurm_id or record.threads else request.node_cpus
    return replace(record, sizing=sizing, cpus=cpus)


def not_yet_known(
    found: Iterable[AttemptRecord], history: Iterable[AttemptRecord]
) -> list[AttemptRecord]:
    """Drop the records that were imported before, or whose job this executor has measured."""
    slurm_jobs, benchmarks, measured = set(), set(), set()
    for record in history:
        slurm_jobs.add((record.slurm_id, record.job.rule, record.project))
        if record.imported:
            benchmarks.add((_job(record), record.wall_s, record.peak_mb))
        elif record.outcome is Cause.SUCCESS:
            measured.add(_job(record))

    def is_known(record: AttemptRecord) -> bool:
        if record.slurm_id:  # 0.1.0 recorded no project
            return any(
                (record.slurm_id, record.job.rule, project) in slurm_jobs
                for project in (record.project, "")
            )
        job = _job(record)
        return job in measured or (job, record.wall_s, record.peak_mb) in benchmarks

    return [record for record in found if not is_known(record)]


def _job(record: AttemptRecord) -> object:
    return record.project, record.job.rule, frozenset(record.job.wildcards.items())
