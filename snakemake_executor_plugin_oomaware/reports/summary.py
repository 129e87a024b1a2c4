"""What a set of attempts ran into and what it cost, and which setting would have saved time."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ..model.attempts import AttemptRecord, Cause, gb_hours, in_order, job_key, jobs_of, was_refused
from ..model.text import percent

_Key = TypeVar("_Key")

# A setting is advised if what it would cut takes this share of the time, over this many jobs.
_SHARE_FOR_ADVICE = 1 / 3
_JOBS_FOR_ADVICE = 5
_SHORT_JOB_S = 600.0


@dataclass(frozen=True, slots=True)
class Summary:
    """Totals over a set of attempts, named as in `report --json` and docs/formats.md."""

    jobs: int
    succeeded: int
    attempts: int
    kills: int
    timeouts: int
    other_failures: int
    min_mem_mb: int | None
    max_mem_mb: int | None
    median_peak_mb: float | None
    max_peak_mb: float | None
    gb_hours_granted: float
    gb_hours_used: float
    gb_hours_lost: float
    cpu_efficiency: float | None
    tool_errors: int
    max_threads: int | None
    max_cpus: int | None
    mean_cpus_used: float | None
    cpu_hours_granted: float
    cpu_hours_used: float
    max_wall_s: float | None
    min_runtime_min: int | None
    max_runtime_min: int | None
    max_time_fraction: float | None
    median_queue_s: float | None
    max_queue_s: float | None
    slurm_jobs: int


def summarize(records: Sequence[AttemptRecord]) -> Summary:
    ends = Counter(record.outcome for record in records)
    successes = [record for record in records if record.outcome is Cause.SUCCESS]
    accepted = [record for record in records if not was_refused(record)]
    grants = [record.mem_mb for record in accepted if record.mem_mb]
    limits = [record.runtime for record in accepted if record.runtime]
    waits = [record.queue_s for record in accepted if record.queue_s is not None]
    timed = [record for record in successes if record.wall_s]
    busy = [record for record in timed if record.cpu_s is not None]
    allocated = list(filter(was_allocated, records))
    peaks = [record.peak_mb for record in successes if record.peak_mb is not None]
    return Summary(
        jobs=len(jobs_of(records)),
        succeeded=len(successes),
        attempts=len(records),
        kills=ends[Cause.OOM],
        timeouts=ends[Cause.TIMEOUT],
        other_failures=len(records) - len(successes) - ends[Cause.OOM] - ends[Cause.TIMEOUT],
        min_mem_mb=min(grants, default=None),
        max_mem_mb=max(grants, default=None),
        median_peak_mb=statistics.median(peaks) if peaks else None,
        max_peak_mb=max(peaks, default=None),
        gb_hours_granted=sum(gb_hours(r, r.mem_mb) for r in records),
        gb_hours_used=sum(gb_hours(r, r.peak_mb) for r in successes),
        gb_hours_lost=sum(gb_hours(r, r.mem_mb) for r in records if r.outcome is Cause.OOM),
        cpu_efficiency=cpu_efficiency(successes),
        tool_errors=sum(r.by_tool for r in records if r.outcome is Cause.OOM),
        max_threads=max((r.threads for r in accepted if r.threads), default=None),
        max_cpus=max((r.cpus for r in allocated), default=None),
        mean_cpus_used=(
            sum(r.cpu_s or 0 for r in busy) / sum(r.wall_s or 0 for r in busy) if busy else None
        ),
        cpu_hours_granted=sum(r.cpus * r.nodes * (r.wall_s or 0) for r in allocated) / 3600,
        cpu_hours_used=sum(r.nodes * (r.cpu_s or 0) for r in allocated) / 3600,
        max_wall_s=max((r.wall_s or 0 for r in timed), default=None),
        min_runtime_min=min(limits, default=None),
        max_runtime_min=max(limits, default=None),
        max_time_fraction=max(
            ((r.wall_s or 0) / 60 / r.runtime for r in timed if r.runtime), default=None
        ),
        median_queue_s=statistics.median(waits) if waits else None,
        max_queue_s=max(waits, default=None),
        slurm_jobs=len(_first_in_each_slurm_job(records)),
    )


def summarize_rules(records: Sequence[AttemptRecord]) -> dict[str, Summary]:
    """A summary for each rule, the costliest first."""
    return summarize_by(records, lambda record: record.job.rule)


def summarize_values(records: Sequence[AttemptRecord], wildcard: str) -> dict[str | None, Summary]:
    """A summary for each value of a wildcard, the costliest first. None has the jobs without it.

    Nothing says how a group job's cost divides, so one over several values stays whole, as `a+b`.
    """
    return summarize_by(records, lambda record: record.job.wildcards.get(wildcard))


def summarize_by(
    records: Sequence[AttemptRecord], key: Callable[[AttemptRecord], _Key]
) -> dict[_Key, Summary]:
    """The parts add up to the whole: a pack counts as a SLURM job in the part that opened it."""
    parts = defaultdict(list)
    for record in records:
        parts[key(record)].append(record)
    opened = Counter(map(key, _first_in_each_slurm_job(records)))
    summaries = {k: replace(summarize(its), slurm_jobs=opened[k]) for k, its in parts.items()}

    def rank(name: _Key) -> tuple[float, float, float, str]:
        each = summaries[name]
        return -each.gb_hours_granted, -each.cpu_hours_granted, -each.gb_hours_used, str(name)

    return {name: summaries[name] for name in sorted(summaries, key=rank)}


def _first_in_each_slurm_job(records: Iterable[AttemptRecord]) -> Collection[AttemptRecord]:
    """A pack's attempts have one id, and so have a requeued job's. Two clusters' ids may clash."""
    first: dict[object, AttemptRecord] = {}
    for record in in_order(record for record in records if record.slurm_id):
        owner = None if record.packed else job_key(record)
        first.setdefault((record.run_id, record.slurm_id, owner), record)
    return first.values()


def was_allocated(record: AttemptRecord) -> bool:
    """Whether its CPUs were granted. A benchmark file has no allocation behind it."""
    return not was_refused(record) and record.imported != "benchmarks"


def cpu_efficiency(records: Iterable[AttemptRecord]) -> float | None:
    """CPU time used, as a fraction of the CPU time held, over the attempts that measured both."""
    used = held = 0.0
    for record in records:
        if record.cpu_s is not None and record.wall_s:
            used += record.cpu_s
            held += record.wall_s * record.cpus
    return used / held if held else None


@dataclass(slots=True)
class Overhead:
    """The time that successful jobs spent starting and queueing, where a setting could cut it."""

    wall_s: float = 0.0
    queue_s: float = 0.0
    shell_jobs: int = 0
    shell_startup_s: float = 0.0
    short_jobs: int = 0
    short_queue_s: float = 0.0

    def add(self, record: AttemptRecord, *, could_be_direct: bool) -> None:
        wall_s, queue_s = record.wall_s or 0.0, record.queue_s or 0.0
        self.wall_s += wall_s
        self.queue_s += queue_s
        if "+" in record.job.rule:  # a group
            return
        if could_be_direct:
            self.shell_jobs += 1
            self.shell_startup_s += record.startup_s or 0.0
        if wall_s < _SHORT_JOB_S:
            self.short_jobs += 1
            self.short_queue_s += queue_s

    def advice(self, *, direct: bool, packed: bool) -> Iterator[str]:
        """Advise --oomaware-direct and --oomaware-pack, where they are off and would help."""
        starting = self.shell_startup_s / (self.wall_s or 1)
        if not direct and self.shell_jobs >= _JOBS_FOR_ADVICE and starting >= _SHARE_FOR_ADVICE:
            yield (
                f"Starting Snakemake took {percent(starting)} of the jobs' time. "
                "--oomaware-direct runs commands and scripts without it."
            )
        waiting = self.short_queue_s / (self.queue_s + self.wall_s or 1)
        if not packed and self.short_jobs >= _JOBS_FOR_ADVICE and waiting >= _SHARE_FOR_ADVICE:
            yield (
                f"Short jobs' waits in the queue took {percent(waiting)} of the jobs' time. "
                "--oomaware-pack 30m lets them share SLURM jobs."
            )
