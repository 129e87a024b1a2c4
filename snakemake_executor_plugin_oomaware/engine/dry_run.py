"""`oomaware plan`: take a run's first decision about each job, and submit nothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..adapter.job import JobView, rule_of
from ..adapter.upcoming import Upcoming
from ..adapter.workflow import WorkflowView
from ..config import options
from ..errors import UsageError
from ..model.request import Request
from ..policy.sizing.planner import Stop
from ..reporting.forecast import Forecast, PlannedJob, summarise
from ..slurm.client import Slurm
from ..slurm.commands import Commands
from ..slurm.sbatch import Trouble
from ..store import runs
from ..store.history import History
from . import preflight
from .clusters import ClusterCache
from .engine import planner_for

_MOST_TESTS = 6  # calls of sbatch for one rule
_SIZES = frozenset({"mem_mb", "runtime"})


def forecast(workflow: Any) -> Forecast:
    """Raise UsageError for a bad setting."""
    return _DryRun(workflow).forecast()


class _DryRun:
    def __init__(self, workflow: Any) -> None:
        settings = workflow.executor_settings
        self._upcoming = Upcoming(workflow)
        self._workflow = view = WorkflowView(workflow, direct=settings.direct)
        self._config = config = options.load(settings, view.limits, view.start_dir)
        self._warnings: list[str] = []
        commands = Commands(view.calls_per_second or 10.0)
        self._clusters = ClusterCache(config, commands, self._warnings.append)
        self._slurm = Slurm(commands, str(view.start_dir), (), {}, config.sbatch_arguments)
        history = view.start_dir / (
            settings.history_dir or runs.state_dir(view.workdir) / "history"
        )
        self._planner = planner_for(
            config, History(history, "", self._warnings.append), self._clusters, str(view.workdir)
        )
        self._doubts: dict[Request, str] = {}

    def forecast(self) -> Forecast:
        by_rule: dict[str, list[PlannedJob]] = {}
        for planned in map(self._plan, self._upcoming.remote()):
            by_rule.setdefault(planned.rule, []).append(planned)
        try:
            preflight.check(self._workflow, self._config, self._clusters, self._warnings.append)
        except UsageError:  # a bad resource is shown with its rule
            if not any(job.problem for jobs in by_rule.values() for job in jobs):
                raise
        rules = [summarise(rule, self._tested(jobs)) for rule, jobs in by_rule.items()]
        warnings = list(dict.fromkeys(self._warnings))
        return Forecast(rules, self._upcoming.local_count, self._upcoming.checkpoints, warnings)

    def _plan(self, job: Any) -> PlannedJob:
        rule = rule_of(job)
        try:
            options, direct = self._config.sbatch_options, self._workflow.direct
            spec = JobView(job, self._clusters.complete, options, direct, will_run=False).spec
            plan = self._planner.first(spec, spec.attempt)
        except Exception as error:  # the Snakefile's own code
            if self._upcoming.lacks_input(job):
                why = f"its resources or params can't be worked out before its input is: {error}"
                return PlannedJob(rule, reason=why, unknown=_SIZES)
            return PlannedJob(rule, problem=str(error), unknown=_SIZES)
        if isinstance(plan, Stop):
            declared = spec.at(spec.attempt)
            return PlannedJob(rule, declared.request if declared else None, problem=plan.reason)
        request, waiting = plan.request, self._upcoming.unknown_resources(job)
        self._doubts[request] = plan.doubt
        missing = {"mem_mb": waiting, "runtime": waiting - {"mem", "mem_mb", "mem_mib"}}
        unknown = frozenset(n for n in _SIZES if missing[n] and not getattr(request, n))
        why = f"{' and '.join(sorted(unknown))} will follow from input that is yet to be made"
        return PlannedJob(
            rule,
            request,
            request.partition or self._default_partition(request),
            "; ".join(filter(None, [plan.reason, why if unknown else ""])),
            self._planner.expected_s(spec),
            unknown=unknown,
        )

    def _default_partition(self, request: Request) -> str:
        is_home = request.clusters == self._config.default_clusters
        return (is_home and self._clusters.home.default_partition) or ""

    def _tested(self, jobs: list[PlannedJob]) -> list[PlannedJob]:
        requests = [job.request for job in jobs if job.request and not job.problem]
        problems = {each: self._test(jobs[0].rule, each) for each in self._to_test(requests)}
        return [
            replace(job, problem=problem)
            if job.request and (problem := problems.get(job.request))
            else job
            for job in jobs
        ]

    def _to_test(self, requests: list[Request]) -> list[Request]:
        """One that we doubt, and for each partition, account and so on, the largest."""
        kinds: dict[Request, list[Request]] = {}
        for request in requests:
            kind = replace(request, mem_mb=None, runtime=None, threads=1, cpus_per_task=None)
            kinds.setdefault(kind, []).append(request)
        doubted = [request for request in requests if self._doubts[request]][:1]
        largest = (request for alike in kinds.values() for request in _largest(alike))
        return list(dict.fromkeys([*doubted, *largest]))[:_MOST_TESTS]

    def _test(self, rule: str, request: Request) -> str:
        """Why the request could never start; "" if it can."""
        refusal, doubt = self._slurm.test_only(request), self._doubts[request]
        if refusal is None:
            if doubt:
                self._warnings.append(f"Rule {rule} passes sbatch's test, but may pend: {doubt}.")
            return ""
        if refusal.trouble in (Trouble.PERMANENT, Trouble.UNKNOWN):
            doubt = self._clusters.doubt(request)
            return "; ".join(filter(None, [doubt, f"sbatch says: {refusal.words}"]))
        self._warnings.append(f"Rule {rule} could not be checked: {refusal.words}.")
        return ""


def _largest(requests: list[Request]) -> Iterator[Request]:
    yield max(requests, key=lambda r: (r.node_mem_mb or 0, r.runtime or 0, r.node_cpus))
    yield max(requests, key=lambda r: (r.runtime or 0, r.node_mem_mb or 0, r.node_cpus))
    yield max(requests, key=lambda r: (r.node_cpus, r.node_mem_mb or 0, r.runtime or 0))
