"""The request for each attempt: the first from history, the next from what ended the last."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from ...model.attempts import Advice, AttemptRecord, Cause, Sizing
from ...model.job import FAR_ATTEMPT, Declared, JobSpec
from ...model.request import MEMORY_FLOOR_MB, Request
from ..placement.placer import Placement, Placer
from .learn import Learner

MAX_INTERRUPTIONS = 10
RETRYABLE = frozenset({Cause.OOM, Cause.TIMEOUT, Cause.GPU_OOM, Cause.FAILED, Cause.LOST})


@dataclass(frozen=True, slots=True)
class Ceiling:
    amount: int
    source: str


@dataclass(frozen=True, slots=True)
class SizingOptions:
    growth: float = 2.0
    grow_by_cause: bool = False
    retry_on: frozenset[Cause] = RETRYABLE
    learn: Literal["raise", "fit", "off"] = "raise"
    mem_ceilings: tuple[Ceiling, ...] = ()
    runtime_ceilings: tuple[Ceiling, ...] = ()


@dataclass(frozen=True, slots=True)
class Plan:
    attempt: int
    declared: Declared
    request: Request
    reason: str = ""  # why the request is not the Snakefile's
    doubt: str = ""  # why we expect sbatch to refuse it
    failed_mb: int | None = None  # the size at which this job last ran out, in this run
    needed_mb: int | None = None  # found necessary so far
    needed_runtime: int | None = None
    interruptions: int = 0
    lowered: bool = False  # by us, below the Snakefile's memory

    @property
    def sizing(self) -> Sizing:
        return Sizing(self.lowered)


@dataclass(frozen=True, slots=True)
class Stop:
    reason: str


@dataclass(frozen=True, slots=True)
class Allocated:
    """What the attempt had, for a resource that its request left to the site."""

    mem_mb: int | None = None
    runtime: int | None = None


@dataclass(frozen=True, slots=True)
class _Amount:
    value: int | None
    reason: str = ""


@dataclass(frozen=True)
class Planner:
    rules: SizingOptions
    learner: Learner
    placer_for: Callable[[Request], Placer]

    def observe(self, record: AttemptRecord, *, typical: bool = True) -> None:
        self.learner.observe(record, typical=typical)

    def adopt(
        self, job: JobSpec, attempt: int, request: Request, reason: str, sizing: Sizing | None
    ) -> Plan:
        """The plan of an attempt that an earlier run submitted. 0.1.0 kept no `sizing`."""
        declared = job.at(attempt) or Declared(request)
        sizing = sizing or Sizing.guessed(
            attempt, request.node_mem_mb, declared.request.node_mem_mb
        )
        return Plan(attempt, declared, request, reason, lowered=sizing.lowered)

    def first(self, job: JobSpec, attempt: int) -> Plan | Stop:
        declared = job.declared[attempt]
        if isinstance(declared, str):
            return Stop(declared)
        request = _floored(declared.request)
        placed = self._place(request)
        floor = "the least that a job can start in" if request != declared.request else ""
        plan = Plan(attempt, declared, placed.request, _join(floor, placed.note), placed.obstacle)
        advice = None if placed.obstacle else self._advice(job, declared)
        return self._follow(job, plan, advice) if advice else plan

    def resize(self, job: JobSpec, plan: Plan) -> Plan | None:
        """A larger plan for an attempt that has not started, if it is now known to need one."""
        planned = plan.request.node_mem_mb or 0
        if plan.failed_mb:
            advice = self._retry_advice(job, plan.declared, plan.failed_mb, planned)
        else:
            advice = self._advice(job, plan.declared)
        if plan.doubt or advice is None or advice.mem_mb <= planned:
            return None
        larger = self._follow(job, plan, advice)
        return larger if (larger.request.node_mem_mb or 0) > planned else None

    def after(self, job: JobSpec, plan: Plan, cause: Cause, grant: Allocated) -> Plan | Stop:
        """What follows a failure. A Plan with the same `attempt` uses no retry."""
        if cause == Cause.CANCELLED:
            return Stop("A cancelled job is not submitted again.")
        interrupted = cause in (Cause.PREEMPTED, Cause.NODE_FAIL)
        if interrupted and not job.updates_in_place:
            if plan.interruptions >= MAX_INTERRUPTIONS:
                return Stop(f"It has been resubmitted {MAX_INTERRUPTIONS} times for such causes.")
            return replace(plan, interruptions=plan.interruptions + 1)
        if plan.lowered:
            return self._take_back(job, plan, cause)
        if not interrupted and cause not in self.rules.retry_on:
            return Stop(f"It is not retried, as --oomaware-retry-on does not list {cause}.")
        if plan.attempt > job.retries:
            return Stop(_no_retries(job.retries, cause))
        return self._retry(job, plan, cause, grant)

    def _retry(self, job: JobSpec, plan: Plan, cause: Cause, grant: Allocated) -> Plan | Stop:
        declared, last = job.declared[plan.attempt + 1], plan.request
        if isinstance(declared, str):
            return Stop(f"Its resources for the next attempt can't be worked out: {declared}")
        had = Allocated(last.node_mem_mb or grant.mem_mb, last.runtime or grant.runtime)
        memory = self._next_memory(job, plan, declared, cause, had.mem_mb)
        runtime = self._next_runtime(job, plan, declared, cause, had.runtime)
        wanted = replace(declared.request, runtime=runtime.value)
        if memory.value != wanted.node_mem_mb:
            wanted = wanted.with_node_mem(memory.value, at_most=True)
        placed = self._place(wanted, previous=last)
        if placed.obstacle:
            return Stop(f"It is not submitted again: {placed.obstacle}.")
        request = placed.request
        for ran_out, noun, before, now, why in (
            (Cause.OOM, "memory", had.mem_mb, request.node_mem_mb, memory.reason),
            (Cause.TIMEOUT, "runtime", had.runtime, request.runtime, runtime.reason),
        ):
            if (
                cause == ran_out
                and (now or 0) <= (before or 0)
                and declared.other_resources == plan.declared.other_resources
            ):
                why = placed.note or why or "what it was granted is unknown"
                return Stop(f"It is not submitted again, as its {noun} can't grow: {why}.")
        return Plan(
            plan.attempt + 1,
            declared,
            request,
            _join(memory.reason, runtime.reason, placed.note),
            failed_mb=had.mem_mb if cause == Cause.OOM else plan.failed_mb,
            needed_mb=request.node_mem_mb if cause == Cause.OOM else plan.needed_mb,
            needed_runtime=request.runtime if cause == Cause.TIMEOUT else plan.needed_runtime,
            interruptions=plan.interruptions,
        )

    def _next_memory(
        self, job: JobSpec, plan: Plan, declared: Declared, cause: Cause, had: int | None
    ) -> _Amount:
        asked = _floored(declared.request).node_mem_mb
        if cause == Cause.OOM and had:
            amount = _grown(asked, had, self.rules.growth, "MB")
            if amount.value and (advice := self._retry_advice(job, declared, had, amount.value)):
                amount = _Amount(advice.mem_mb, advice.reason)
        elif self.rules.grow_by_cause and cause in (Cause.TIMEOUT, Cause.GPU_OOM):
            amount = _unchanged(asked, plan.request.node_mem_mb, "memory")
        else:
            amount = _at_least(asked, plan.needed_mb, "memory")
        return _held(amount, self._mem_ceiling(job, declared), had, "MB")

    def _next_runtime(
        self, job: JobSpec, plan: Plan, declared: Declared, cause: Cause, had: int | None
    ) -> _Amount:
        asked = declared.request.runtime
        if cause == Cause.TIMEOUT and had:
            amount = _grown(asked, had, self.rules.growth, "min")
        elif self.rules.grow_by_cause and cause in (Cause.OOM, Cause.GPU_OOM):
            amount = _unchanged(asked, plan.request.runtime, "runtime")
        else:
            amount = _at_least(asked, plan.needed_runtime, "runtime")
        authors = _plateau(job, declared, lambda request: request.runtime)
        return _held(amount, _lowest(*self.rules.runtime_ceilings, authors), had, "min")

    def _take_back(self, job: JobSpec, plan: Plan, cause: Cause) -> Plan:
        """We chose less than the Snakefile's, so any failure may be our doing, and is free."""
        written = _floored(plan.declared.request)
        had, asked = plan.request.node_mem_mb, written.node_mem_mb
        plan = replace(plan, request=self._place(written).request, reason="", lowered=False)
        if cause != Cause.OOM or not had or not asked:
            return plan
        plan = replace(plan, failed_mb=had)
        advice = self._retry_advice(job, plan.declared, had, asked)
        return self._follow(job, plan, advice) if advice else plan

    def _follow(self, job: JobSpec, plan: Plan, advice: Advice) -> Plan:
        written = _floored(plan.declared.request)
        size = max(advice.mem_mb, MEMORY_FLOOR_MB)
        if size < (written.node_mem_mb or 0):
            request = self._place(written.with_node_mem(size)).request
            lowered = request.node_mem_mb != written.node_mem_mb
            return replace(plan, request=request, reason=advice.reason, lowered=lowered)
        ceiling = self._mem_ceiling(job, plan.declared)
        amount = _held(_Amount(size, advice.reason), ceiling, written.node_mem_mb, "MB")
        if amount.value != size:
            amount = replace(amount, reason=_join(advice.reason, amount.reason))
        wanted = replace(written, runtime=plan.request.runtime)
        placed = self._place(wanted.with_node_mem(amount.value, at_most=True), plan.request)
        if placed.obstacle or placed.request == plan.request:
            return plan
        return replace(
            plan,
            request=placed.request,
            reason=_join(amount.reason, placed.note),
            needed_mb=placed.request.node_mem_mb,
            lowered=False,
        )

    def _advice(self, job: JobSpec, declared: Declared) -> Advice | None:
        if not self._learns(declared):
            return None
        asked = _floored(declared.request).node_mem_mb
        return self.learner.first(job.identity, asked, lower=self._lowers(job, declared))

    def _retry_advice(
        self, job: JobSpec, declared: Declared, failed: int, planned: int
    ) -> Advice | None:
        if not self._learns(declared) or planned <= failed:
            return None
        asked = _floored(declared.request).node_mem_mb
        return self.learner.retry(
            job.identity, asked, failed, planned, lower=self._lowers(job, declared)
        )

    def _learns(self, declared: Declared) -> bool:
        """Per-CPU memory says little about a node's need while SLURM may spread the tasks."""
        comparable = declared.request.mem_per == "node" or not declared.request.may_span_nodes
        return self.rules.learn != "off" and comparable

    def _lowers(self, job: JobSpec, declared: Declared) -> bool:
        """Peaks are measured on one node, and mean nothing for a rule that lives with kills."""
        unsafe = declared.request.may_span_nodes or declared.oom.ignore or job.updates_in_place
        return self.rules.learn == "fit" and not unsafe

    def _mem_ceiling(self, job: JobSpec, declared: Declared) -> Ceiling | None:
        own = (
            Ceiling(declared.oom.max_mem_mb, "oom_max_mem_mb") if declared.oom.max_mem_mb else None
        )
        authors = _plateau(job, declared, lambda request: request.node_mem_mb)
        return _lowest(own, *self.rules.mem_ceilings, authors)

    def _place(self, request: Request, previous: Request | None = None) -> Placement:
        return self.placer_for(request).place(request, previous)


def _floored(request: Request) -> Request:
    too_small = request.node_mem_mb is not None and request.node_mem_mb < MEMORY_FLOOR_MB
    return request.with_node_mem(MEMORY_FLOOR_MB) if too_small else request


def _grown(asked: int | None, failed: int, growth: float, unit: str) -> _Amount:
    if asked and asked > failed:
        return _Amount(asked)
    if growth == 1:
        return _Amount(failed, "the Snakefile asks for no more and --oomaware-growth is 1")
    return _Amount(math.ceil(round(failed * growth, 6)), f"{growth:g} x the {failed} {unit} it had")


def _unchanged(asked: int | None, last: int | None, noun: str) -> _Amount:
    return _Amount(last, f"--oomaware-grow-by-cause keeps its {noun}" if asked != last else "")


def _at_least(asked: int | None, needed: int | None, noun: str) -> _Amount:
    if needed and needed > (asked or 0):
        return _Amount(needed, f"it keeps the {noun} that it was found to need")
    return _Amount(asked)


def _held(amount: _Amount, ceiling: Ceiling | None, had: int | None, unit: str) -> _Amount:
    """A ceiling stops growth. It never takes away what the job already had."""
    if amount.value is None or ceiling is None or amount.value <= ceiling.amount:
        return amount
    limit = max(ceiling.amount, had or 0)
    if amount.value <= limit:
        return amount
    return _Amount(limit, f"{ceiling.source} limits it to {ceiling.amount} {unit}")


def _lowest(*ceilings: Ceiling | None) -> Ceiling | None:
    return min(filter(None, ceilings), key=lambda ceiling: ceiling.amount, default=None)


def _plateau(
    job: JobSpec, declared: Declared, of: Callable[[Request], int | None]
) -> Ceiling | None:
    """A value that rises with `attempt` and then levels off is its author's ceiling."""
    for attempt in (max(FAR_ATTEMPT, job.retries), max(1, job.retries)):
        asks = [job.at(each) for each in (1, attempt, attempt + 1)]
        if all(asks):
            first, late, later = (of(each.request) or 0 for each in asks if each)
            level = max(late, of(declared.request) or 0)
            return Ceiling(level, "the Snakefile") if 0 < first < late == later else None
    return None


def _no_retries(retries: int, cause: Cause) -> str:
    if retries:
        return f"That was its last attempt; raise `retries` (now {retries}) to allow more."
    with_more = {Cause.OOM: " with more memory", Cause.TIMEOUT: " with more time"}.get(cause, "")
    how = "set `retries: 3` in the rule or, if the rule sets none, pass --retries 3"
    return f"To have it tried again{with_more}, {how}."


def _join(*reasons: str) -> str:
    return "; ".join(reason.rstrip(".") for reason in reasons if reason)
