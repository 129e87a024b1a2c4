"""What a run would ask for and cost, by rule."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..model.request import Request

_MOST_REASONS = 3


@dataclass(frozen=True, slots=True)
class PlannedJob:
    rule: str
    request: Request | None = None  # None if it can't be worked out
    partition: str = ""
    reason: str = ""  # why the request is not the Snakefile's, or not known
    expected_s: float | None = None
    problem: str = ""  # why it could never start
    unknown: frozenset[str] = frozenset()  # of `mem_mb` and `runtime`: they wait for an input


@dataclass(frozen=True, slots=True)
class RuleForecast:
    """What one rule's jobs would ask for. The field names are those of `oomaware plan --json`."""

    rule: str
    jobs: int
    min_mem_mb: int | None
    max_mem_mb: int | None
    min_runtime_min: int | None
    max_runtime_min: int | None
    unknown: list[str]
    partitions: list[str]
    cpu_hours: float | None
    gb_hours: float | None
    reasons: list[str]
    problems: list[str]


@dataclass(frozen=True, slots=True)
class Forecast:
    rules: list[RuleForecast] = field(default_factory=list)
    local_jobs: int = 0
    checkpoints: list[str] = field(default_factory=list)  # that have yet to run
    warnings: list[str] = field(default_factory=list)

    @property
    def can_start(self) -> bool:
        return not any(rule.problems for rule in self.rules)

    @property
    def is_complete(self) -> bool:
        """Whether the hours of every job are known."""
        hours = (each for rule in self.rules for each in (rule.cpu_hours, rule.gb_hours))
        return not self.checkpoints and None not in hours


def forecast_rule(rule: str, jobs: Sequence[PlannedJob]) -> RuleForecast:
    requests = [job.request for job in jobs if job.request]
    memory = [request.node_mem_mb for request in requests if request.node_mem_mb]
    runtimes = [request.runtime for request in requests if request.runtime]
    return RuleForecast(
        rule,
        len(jobs),
        min(memory, default=None),
        max(memory, default=None),
        min(runtimes, default=None),
        max(runtimes, default=None),
        unknown=sorted({name for job in jobs for name in job.unknown}),
        partitions=sorted({job.partition for job in jobs if job.partition}),
        cpu_hours=_hours(jobs, _cpus),
        gb_hours=_hours(jobs, _gigabytes),
        reasons=_commonest([job.reason for job in jobs]),
        problems=_commonest([job.problem for job in jobs], "at least "),
    )


def _cpus(request: Request) -> float:
    """The job's CPUs, including those that SLURM is known to add."""
    return max(request.job_cpus, request.mem_cpus * (request.nodes or 1))


def _gigabytes(request: Request) -> float:
    if request.mem_per == "cpu":
        return (request.mem_mb or 0) * _cpus(request) / 1000
    return (request.node_mem_mb or 0) * (request.nodes or 1) / 1000


def _hours(jobs: Sequence[PlannedJob], amount: Callable[[Request], float]) -> float | None:
    """Sum `amount` times the expected hours over the jobs. None if any job's is unknown."""
    total = 0.0
    for job in jobs:
        if job.request is None or job.expected_s is None or not amount(job.request):
            return None
        total += amount(job.request) * job.expected_s / 3600
    return total


def _commonest(texts: Sequence[str], bound: str = "") -> list[str]:
    """The commonest texts, each with its number of jobs unless it holds for all."""
    counts = Counter(filter(None, texts))
    shown = counts.most_common(_MOST_REASONS)
    lines = [t if n == len(texts) else f"{bound}{n} of {len(texts)} jobs: {t}" for t, n in shown]
    if rest := counts.total() - sum(n for _, n in shown):
        lines.append(f"{rest} of {len(texts)} jobs: others")
    return lines
