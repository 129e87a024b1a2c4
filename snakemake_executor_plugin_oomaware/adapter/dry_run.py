"""`oomaware plan`: take a run's first decision about each job, add up the cost, submit nothing."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ..engine.config import ClusterCache, read_config
from ..engine.engine import planner_for
from ..engine.packing import pack_minutes, why_alone
from ..errors import UsageError
from ..model.job import JobSpec, Request
from ..model.text import one_line
from ..sizing.plans import Plan, Stop
from ..slurm.client import Commands, Slurm
from ..store import runs
from ..store.history import History
from .direct_jobs import NO_COMMAND, UNDECIDED_PARAMS
from .job_view import JobView, rule_of
from .loading import Upcoming
from .workflow import WorkflowView, check_before_submitting

_MOST_REASONS = 3  # shown for one rule
_MOST_TESTS = 6  # calls of `sbatch --test-only` for one rule
_SIZES = frozenset({"cpus", "gpus", "mem_mb", "runtime"})
_SETS_CPUS = ("_cores", "cpus_per_", "nodes", "tasks")  # how such resources' names start
_SETS_GPUS = ("gpu", "gres")


@dataclass(frozen=True, slots=True)
class PlannedJob:
    rule: str
    request: Request | None = None  # None if it can't be worked out
    partition: str = ""
    reason: str = ""  # why the request is not the Snakefile's, or not known
    expected_s: float | None = None
    problem: str = ""  # why it could never start
    unknown: frozenset[str] = frozenset()  # those of _SIZES that wait for an input
    # "" if it would run that way, and None if that is not known yet.
    why_not_direct: str | None = None
    why_not_packed: str | None = None


@dataclass(frozen=True, slots=True)
class Reach:
    """How many of a rule's jobs would run directly, or packed, and why the others would not."""

    jobs: int
    unknown_jobs: int
    reasons: list[str]

    @classmethod
    def of(cls, obstacles: Sequence[str | None]) -> Self:
        reasons = _commonest([each or "" for each in obstacles])
        return cls(obstacles.count(""), obstacles.count(None), reasons)


@dataclass(frozen=True, slots=True)
class RuleForecast:
    """What one rule's jobs would ask for. The field names are those of `oomaware plan --json`."""

    rule: str
    jobs: int
    min_cpus: int | None
    max_cpus: int | None
    min_gpus: int | None
    max_gpus: int | None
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
    direct: Reach | None  # None if the setting is off
    packed: Reach | None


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


def forecast_rule(
    rule: str, jobs: Sequence[PlannedJob], *, direct: bool = False, packs: bool = False
) -> RuleForecast:
    def known(size: str) -> list[Request]:
        return [job.request for job in jobs if job.request and size not in job.unknown]

    return RuleForecast(
        rule,
        len(jobs),
        *_extremes([_cpus(each) for each in known("cpus")]),
        *_extremes([_gpus(each) for each in known("gpus")]),
        *_extremes([each.node_mem_mb for each in known("mem_mb") if each.node_mem_mb]),
        *_extremes([each.runtime for each in known("runtime") if each.runtime]),
        unknown=sorted({name for job in jobs for name in job.unknown}),
        partitions=sorted({job.partition for job in jobs if job.partition}),
        cpu_hours=_hours(jobs, _cpus) if len(known("cpus")) == len(jobs) else None,
        gb_hours=_hours(jobs, _gigabytes),
        reasons=_commonest([job.reason for job in jobs]),
        problems=_commonest([job.problem for job in jobs], "at least "),
        direct=Reach.of([job.why_not_direct for job in jobs]) if direct else None,
        packed=Reach.of([job.why_not_packed for job in jobs]) if packs else None,
    )


def _extremes(values: Sequence[int]) -> tuple[int | None, int | None]:
    return min(values, default=None), max(values, default=None)


def _cpus(request: Request) -> int:
    """The job's CPUs, including those that SLURM is known to add."""
    return max(request.job_cpus, request.mem_cpus * (request.nodes or 1))


def _gpus(request: Request) -> int:
    return request.gpus * ((request.nodes or 1) if request.gpus_in_gres else 1)


def _gigabytes(request: Request) -> float:
    """The job's memory on all its nodes. With memory per CPU, only the fullest has the total."""
    nodes = _cpus(request) / request.mem_cpus if request.mem_per == "cpu" else request.nodes or 1
    return round((request.node_mem_mb or 0) * nodes) / 1000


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


def forecast(workflow: Any) -> Forecast:
    """Raise UsageError for a bad setting."""
    return _DryRun(workflow).forecast()


class _DryRun:
    def __init__(self, workflow: Any) -> None:
        settings = workflow.executor_settings
        self._upcoming = Upcoming(workflow)
        self._workflow = view = WorkflowView(workflow, direct=settings.direct)
        self._config = config = read_config(settings, view.limits, view.start_dir)
        self._warnings: list[str] = []
        commands = Commands(view.calls_per_second or 10.0)
        self._clusters = ClusterCache(config, commands, self._warnings.append)
        self._slurm = Slurm(commands, str(view.start_dir), (), {}, config.sbatch_arguments)
        history = runs.history_for(
            settings.history_dir, view.start_dir, runs.state_dir(view.workdir)
        )
        self._planner = planner_for(
            config, History(history, "", self._warnings.append), self._clusters, str(view.workdir)
        )
        self._plans: dict[Request, tuple[JobSpec, Plan]] = {}  # one job's for each request

    def forecast(self) -> Forecast:
        by_rule: dict[str, list[PlannedJob]] = {}
        for planned in map(self._plan, self._upcoming.remote()):
            by_rule.setdefault(planned.rule, []).append(planned)
        try:
            check_before_submitting(
                self._workflow, self._config, self._clusters, self._warnings.append
            )
        except UsageError:  # a bad resource is shown with its rule
            if not any(job.problem for jobs in by_rule.values() for job in jobs):
                raise
        ways = {"direct": bool(self._workflow.direct), "packs": bool(self._config.pack_minutes)}
        rules = [forecast_rule(rule, self._tested(jobs), **ways) for rule, jobs in by_rule.items()]
        warnings = list(dict.fromkeys(self._warnings))
        return Forecast(rules, self._upcoming.local_count, self._upcoming.checkpoints, warnings)

    def _plan(self, job: Any) -> PlannedJob:
        rule = rule_of(job)
        try:
            options, direct = self._config.sbatch_options, self._workflow.direct
            complete, oom_retries = self._clusters.complete, self._config.settings.oom_retries
            spec = JobView(job, complete, options, direct, oom_retries, will_run=False).spec
            plan = self._planner.first(spec, spec.attempt)
        except Exception as error:  # the Snakefile's own code
            if self._upcoming.lacks_input(job):
                why = f"without its input, which is yet to be made: {one_line(error)}"
                return PlannedJob(rule, reason=why, unknown=_SIZES)
            return PlannedJob(rule, problem=one_line(error), unknown=_SIZES)
        if isinstance(plan, Stop):
            declared = spec.at(spec.attempt)
            problem = plan.reason.removeprefix(f"Rule {rule}: ")
            return PlannedJob(rule, declared.request if declared else None, problem=problem)
        self._plans[plan.request] = spec, plan
        unknown = _unknown_sizes(plan.request, self._upcoming.unknown_resources(job))
        why = f"{' and '.join(sorted(unknown))} will follow from input that is yet to be made"
        return PlannedJob(
            rule,
            **self._sized(spec, plan, why if unknown else ""),
            expected_s=self._planner.expected_s(spec),
            unknown=unknown,
            why_not_direct=self._why_not_direct(job, spec.launch_reason),
        )

    def _sized(self, spec: JobSpec, plan: Plan, remark: str = "") -> dict[str, Any]:
        request = plan.request
        return {
            "request": request,
            "partition": request.partition or self._default_partition(request),
            "reason": "; ".join(filter(None, [plan.reason, remark])),
            "why_not_packed": self._why_not_packed(spec, plan),
        }

    def _why_not_direct(self, job: Any, obstacle: str) -> str | None:
        """A run decides when the job is ready. By then, an obstacle may be gone."""
        may_go = obstacle.startswith((NO_COMMAND, UNDECIDED_PARAMS))
        return None if may_go and self._upcoming.lacks_input(job) else obstacle

    def _why_not_packed(self, spec: JobSpec, plan: Plan) -> str | None:
        if not (wanted := self._config.pack_minutes):
            return None
        minutes = pack_minutes(wanted, plan.request, self._clusters.placer(plan.request))
        return why_alone(spec, plan, self._planner.expected_s(spec), minutes) or ""

    def _default_partition(self, request: Request) -> str:
        is_home = request.clusters == self._config.default_clusters
        return (is_home and self._clusters.home.default_partition) or ""

    def _tested(self, jobs: list[PlannedJob]) -> list[PlannedJob]:
        requests = [job.request for job in jobs if job.request and not job.problem]
        found: dict[Request | None, dict[str, Any]] = {
            request: self._test(*self._plans[request]) for request in self._to_test(requests)
        }
        return [replace(job, **found.get(job.request, {})) for job in jobs]

    def _to_test(self, requests: list[Request]) -> list[Request]:
        """The requests to try: one that we doubt, and the largest of each kind."""
        kinds: dict[Request, list[Request]] = {}
        for request in requests:
            kind = replace(request, node_mem_mb=None, runtime=None, threads=1, cpus_per_task=None)
            kinds.setdefault(kind, []).append(request)
        doubted = [request for request in requests if self._plans[request][1].doubt][:1]
        largest = (request for alike in kinds.values() for request in _largest(alike))
        return list(dict.fromkeys([*doubted, *largest]))[:_MOST_TESTS]

    def _test(self, spec: JobSpec, plan: Plan) -> dict[str, Any]:
        """The fields of a PlannedJob that SLURM's answer changes."""
        rule, refusal = spec.identity.rule, self._slurm.test_only(plan.request)
        if refusal is None:
            # SLURM accepts jobs beyond its limits, and lets them pend. A plugin may mend them.
            if plan.doubt and not self._clusters.placer(plan.request).may_reroute:
                return {"problem": f"{plan.doubt}; sbatch would take it, and it would pend"}
            if plan.doubt:
                self._warnings.append(f"Rule {rule} may pend for ever: {plan.doubt}.")
            return {}
        if not refusal.may_be_the_request:
            self._warnings.append(f"Rule {rule} could not be checked: {refusal.words}.")
            return {}
        smaller = self._planner.refused(spec, plan, refusal.words)
        if isinstance(smaller, Plan):  # the size was ours, and a run would take it back
            return self._sized(spec, smaller) | self._test(spec, smaller)
        summed = "the request is the sum of the group's members" if spec.group else ""
        causes = [self._clusters.doubt(plan.request), summed, f"sbatch says: {refusal.words}"]
        return {"problem": "; ".join(filter(None, causes))}


def _unknown_sizes(request: Request, waiting: set[str]) -> frozenset[str]:
    """The sizes that may yet change, given the resources that are `waiting` for an input."""
    others = {name for name in waiting if not name.startswith(_SETS_CPUS + _SETS_GPUS)}
    may_change = {
        "cpus": any(name.startswith(_SETS_CPUS) for name in waiting),
        "gpus": any(name.startswith(_SETS_GPUS) for name in waiting),
        "mem_mb": others and not request.node_mem_mb,
        "runtime": any(name[:3] != "mem" for name in others) and not request.runtime,
    }
    return frozenset(size for size, is_open in may_change.items() if is_open)


def _largest(requests: list[Request]) -> Iterator[Request]:
    yield max(requests, key=lambda r: (r.node_mem_mb or 0, r.runtime or 0, r.node_cpus))
    yield max(requests, key=lambda r: (r.runtime or 0, r.node_mem_mb or 0, r.node_cpus))
    yield max(requests, key=lambda r: (r.node_cpus, r.node_mem_mb or 0, r.runtime or 0))
