"""The request for each attempt: the first from history, the next from what ended the last.

Each step only states wishes, sizes other than the Snakefile's. `_settle` makes a request of them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ...model.attempts import AttemptRecord, Cause, Sizing
from ...model.job import Declared, JobSpec, LaunchKind
from ...model.request import Request
from ..placement.placer import Placement, Placer
from .ceilings import Ceiling, lowest_ceiling
from .evidence import MEMORY, RESOURCES, TIME, Advice, Bounds, Resource
from .failures import Allocated, Failure
from .learn import JobEvidence, Learner
from .plan import RETRYABLE, Plan, SizingOptions, Stop
from .site import SiteEvidence

__all__ = ["RETRYABLE", "Allocated", "Ceiling", "Plan", "Planner", "SizingOptions", "Stop"]

MAX_INTERRUPTIONS = 10
_MORE_RESULTS = 1.5  # times as many as at the last review of a rule's waiting jobs

_Wishes = Mapping[Resource, Advice | None]


@dataclass(slots=True)
class _Results:
    """One rule's in this run. They are news ever more rarely, which keeps resizing cheap."""

    count: int = 0
    when_last_news: int = 0
    highest_mb: float = 0.0

    def are_news_with(self, record: AttemptRecord) -> bool:
        self.count += 1
        ran_out = record.outcome in (Cause.OOM, Cause.TIMEOUT)
        higher = (record.peak_mb or 0) > 1.02 * self.highest_mb
        if not (ran_out or higher or self.count >= _MORE_RESULTS * self.when_last_news):
            return False
        self.when_last_news, self.highest_mb = self.count, max(self.highest_mb, record.peak_mb or 0)
        return True


class Planner:
    def __init__(
        self, options: SizingOptions, learner: Learner, placer_for: Callable[[Request], Placer]
    ) -> None:
        self._options, self._learner, self._placer_for = options, learner, placer_for
        self._site = SiteEvidence()
        self._results: dict[str, _Results] = {}  # for each rule that this run has planned
        self._to_resize: set[str] = set()

    def observe(self, record: AttemptRecord, *, typical: bool = True) -> None:
        loading = self._learner.loading
        self._learner.observe(record, typical=typical)
        self._site.observe(record)
        if self._learner.loading != loading:
            self._to_resize.update(self._results)
        if (results := self._results.get(record.job.rule)) and results.are_news_with(record):
            self._to_resize.add(record.job.rule)

    def observe_running(
        self, job: JobSpec, plan: Plan, peak_mb: float | None, elapsed_s: float | None
    ) -> None:
        who, asked = job.identity, (job.at(1) or plan.declared).request
        for resource, used in (MEMORY, peak_mb), (TIME, elapsed_s and elapsed_s / 60):
            if used:
                overhead = resource.overhead(job.launch)
                so_far = Bounds(resource.of(asked), who.input_mb, who.code, overhead, at_least=used)
                news = self._learner.observe_running(who, resource, so_far)
                if news and self._lowers(job, plan.declared, resource):
                    self._to_resize.add(who.rule)

    def rules_to_resize(self) -> set[str]:
        """The rules whose evidence has changed enough to call `resize` for their waiting jobs."""
        rules, self._to_resize = self._to_resize, set()
        return set() if self._options.learn == "off" else rules

    def needs_scouts(self, job: JobSpec) -> bool:
        """Evidence on older code lowers no job, so it is not enough for those who ask for that."""
        lowering = self._options.learn == "fit" or self._options.fit_runtime
        return not self._about(job, MEMORY).has_success(of_this_code=lowering)

    def expected_s(self, job: JobSpec) -> float | None:
        """How long the job will run, if history can tell."""
        minutes = self._about(job, TIME).expected()
        return minutes and minutes * 60

    def first(self, job: JobSpec, attempt: int) -> Plan | Stop:
        if isinstance(error := job.declared[attempt], str):
            return Stop(error)
        plan = self._as_written(job, attempt, self._starting_values(job, attempt))
        return self._settle(job, plan, {each: self._advice(job, plan, each) for each in RESOURCES})

    def adopt(
        self, job: JobSpec, attempt: int, request: Request, reason: str, sizing: Sizing | None
    ) -> Plan:
        """The plan of an attempt that an earlier run submitted. 0.1.0 kept no `sizing`."""
        self._results.setdefault(job.identity.rule, _Results())
        values_of = _nearest(job, (sizing and sizing.values_of) or attempt, attempt)
        declared = job.at(values_of) or Declared(request)
        asked = declared.request
        sizing = sizing or Sizing.guessed(attempt, request.node_mem_mb, asked.node_mem_mb)
        lowered = {MEMORY: sizing.lowered, TIME: sizing.lowered_runtime}
        sizes = {each: each.of(request) for each in RESOURCES if each.of(request) != each.of(asked)}
        return Plan(
            attempt,
            values_of,
            declared,
            request,
            reason,
            wishes={each: Advice(size, reason) for each, size in sizes.items() if size},
            lowered=frozenset(each for each in RESOURCES if lowered[each]),
            last=Failure(Cause.LOST, request, Allocated()) if attempt > 1 else None,
            follows_mem=job.follows_mem,
        )

    def resize(self, job: JobSpec, plan: Plan) -> Plan | None:
        """Another plan for an attempt that has not started, if it is worth a call to SLURM."""
        if not plan.resizable:
            return None
        wishes: dict[Resource, Advice | None] = dict(plan.wishes)
        for resource in RESOURCES:
            if self._options.learn != "off" and self._has_say(job, plan, resource):
                wishes[resource] = self._second_thought(job, plan, resource)
        if all(wishes.get(each) is plan.wishes.get(each) for each in RESOURCES):
            return None
        resized = self._settle(job, plan, wishes)
        return resized if resized.request != plan.request else None

    def after(self, job: JobSpec, plan: Plan, cause: Cause, had: Allocated) -> Plan | Stop:
        """What follows a failure. A Plan with the same `attempt` uses no retry."""
        if cause == Cause.CANCELLED:
            return Stop("A cancelled job is not submitted again.")
        interrupted = cause in (Cause.PREEMPTED, Cause.NODE_FAIL)
        if interrupted and not job.updates_in_place:
            if plan.interruptions >= MAX_INTERRUPTIONS:
                return Stop(f"It has been resubmitted {MAX_INTERRUPTIONS} times for such causes.")
            return replace(plan, interruptions=plan.interruptions + 1)
        last = Failure.of(cause, plan.request, had, plan.last)
        ran_out = {r: last.size(r) for r in RESOURCES if r.cause == cause and last.size(r)}
        failed = replace(
            plan, last=last, ran_out={**plan.ran_out, **ran_out}, refused={}, resizable=True
        )
        if cause == Cause.TIMEOUT and TIME in plan.lowered:
            return self._settle(job, failed, {**plan.wishes, TIME: None})
        if MEMORY in plan.lowered:
            return self._take_back_memory(job, failed, last)
        if not interrupted and cause not in self._options.retry_on:
            return Stop(f"It is not retried, as --oomaware-retry-on does not list {cause}.")
        if plan.attempt > job.retries:
            return Stop(last.advice_without_retries(job))
        return self._retry(job, failed, last, before=plan.last)

    def refused(self, job: JobSpec, plan: Plan, words: str) -> Plan | Stop:
        """SLURM refused the request. A Plan if a size in it can be taken back."""
        plan = replace(plan, resizable=False)
        if self._placer_for(plan.request).refused(plan.request):
            held = self._settle(job, plan, plan.wishes)
            if held.request != plan.request:
                return self._if_grown(held)
        smaller = self._taken_back(job, plan, words)
        step = self._if_grown(smaller) if smaller.refused and plan.is_retry else smaller
        if isinstance(step, Plan) and step.request != plan.request:
            return step
        for resource in smaller.refused:  # nothing shows that size was the reason
            self._site.forget_cap(job.identity.rule, resource)
        if plan.values_of > plan.attempt and not plan.last:
            as_written = self._as_written(job, plan.attempt, plan.attempt)
            return self._settle(job, replace(as_written, resizable=False), {})
        why = step.reason if isinstance(step, Stop) else ""
        if why and MEMORY in smaller.refused and not plan.declared.request.mem_mb:
            why += " If the site forbids --mem, see --oomaware-memory-as."
        return Stop(why)

    def _taken_back(self, job: JobSpec, plan: Plan, words: str) -> Plan:
        """The plan with each size moved towards the Snakefile's, or else the last attempt's."""
        rule, refused = job.identity.rule, dict(plan.refused)
        wishes: dict[Resource, Advice | None] = dict(plan.wishes)
        for resource in RESOURCES:
            size, written = resource.of(plan.request) or 0, self._written(job, plan, resource) or 0
            least = plan.had(resource)
            if written < size or not plan.is_retry:
                least = max(least, written)
            if resource in plan.lowered:
                self._site.refused_as_small(rule, resource, size)
                wishes[resource] = None
            elif size > least:
                refused[resource] = size
                wishes[resource] = self._site.refused(rule, resource, size, least, words)
        return self._settle(job, replace(plan, refused=refused), wishes)

    def _retry(
        self, job: JobSpec, failed: Plan, last: Failure, before: Failure | None
    ) -> Plan | Stop:
        attempt = failed.attempt + 1
        if isinstance(error := job.declared[attempt], str):
            return Stop(f"Its resources for the next attempt can't be worked out: {error}")
        values_of = _nearest(job, failed.values_of + 1, attempt)
        declared = self._values(job, values_of, last.request)
        plan = replace(failed, attempt=attempt, values_of=values_of, declared=declared)
        wishes = {each: self._next_size(job, failed, plan, last, each) for each in RESOURCES}
        others_change = declared.other_resources != failed.declared.other_resources
        if last.at_own_limit(job) and (others_change or last.used_no_more_than(before)):
            asks_more = (self._written(job, plan, MEMORY) or 0) > last.size(MEMORY)
            if not (others_change or asks_more):
                return Stop(f"It is not submitted again. {last.advice_on_own_limit()}")
            wishes[MEMORY] = None if asks_more else last.kept(MEMORY, "more would not help")
        plan = self._settle(job, plan, wishes)
        return plan if others_change else self._if_grown(plan)

    def _next_size(
        self, job: JobSpec, failed: Plan, plan: Plan, last: Failure, resource: Resource
    ) -> Advice | None:
        had, written = last.size(resource), self._written(job, plan, resource) or 0
        if last.cause == resource.cause and had:
            # The site's default is more than it had only if it now comes with more CPUs.
            explicit = resource.of(plan.declared.request)
            more_cpus = plan.declared.request.node_cpus > last.request.node_cpus
            rises = written > had and (explicit or more_cpus)
            grown = None if rises else self._grown(had, resource)
            planned = grown.size if grown else written
            return self._retry_advice(job, plan, resource, planned) or grown
        asked = resource.of(last.request) or 0
        if self._options.grow_by_cause and last.cause in (Cause.OOM, Cause.TIMEOUT, Cause.GPU_OOM):
            return last.kept(resource, "of --oomaware-grow-by-cause") if asked != written else None
        was_needed = resource in failed.ran_out or resource in failed.wishes
        if was_needed and asked > written:
            return last.kept(resource, "it was found to need that")
        # After a plain failure the limit goes back: the tool may have a deadline that follows it.
        stays_low = resource in failed.lowered and last.cause == Cause.OOM
        return failed.wishes.get(resource) if stays_low else None

    def _grown(self, had: int, resource: Resource) -> Advice:
        if (growth := self._options.growth) == 1:
            return Advice(had, "the Snakefile asks for no more and --oomaware-growth is 1")
        reason = f"{growth:g} x the {had} {resource.unit} it had"
        return Advice(math.ceil(round(had * growth, 6)), reason)

    def _if_grown(self, plan: Plan) -> Plan | Stop:
        """An attempt with no more of what the last ran out of would end in the same way."""
        for resource in RESOURCES:
            if (last := plan.last) and last.cause == resource.cause:
                size = resource.of(plan.request)
                if resource is MEMORY and plan.request.node_cpus > last.request.node_cpus:
                    size = self._placer_for(plan.request).expected_mb(plan.request)
                if (size or 0) <= last.size(resource):
                    why = plan.reason or plan.doubt or "what it was granted is unknown"
                    noun = "memory" if resource is MEMORY else "runtime"
                    return Stop(f"It is not submitted again, as its {noun} can't grow: {why}.")
        return plan

    def _take_back_memory(self, job: JobSpec, plan: Plan, last: Failure) -> Plan:
        """We chose less than the Snakefile's, so any failure may be our doing, and is free."""
        written = self._written(job, plan, MEMORY) or 0
        advice = self._retry_advice(job, plan, MEMORY, written) if last.cause == Cause.OOM else None
        wishes = {**plan.wishes, MEMORY: advice}
        if last.cause == Cause.TIMEOUT and last.size(TIME):
            wishes[TIME] = self._grown(last.size(TIME), TIME)
        return self._settle(job, plan, wishes)

    def _second_thought(self, job: JobSpec, plan: Plan, resource: Resource) -> Advice | None:
        """The wish to go on with. Only a job that has not failed yet is lowered."""
        wish, written = plan.wishes.get(resource), self._written(job, plan, resource) or 0
        size = wish.size if wish else written
        if resource in plan.ran_out:
            advice = self._retry_advice(job, plan, resource, size)
        else:
            advice = self._advice(job, plan, resource)
        better = advice.size if advice else written
        if plan.last and (advice is None or better <= size):
            return wish
        # A longer time limit costs the job its turn, and a lowered one has a wide margin.
        needs_more = better > size and (resource is MEMORY or better > written >= size)
        far_off = max(better, size) > resource.slack * min(better, size)
        return advice if needs_more or far_off else wish

    def _has_say(self, job: JobSpec, plan: Plan, resource: Resource) -> bool:
        lowers = self._lowers(job, plan.declared, resource)
        return lowers or self._learner.may_raise(job.identity, resource)

    def _settle(self, job: JobSpec, plan: Plan, wishes: _Wishes) -> Plan:
        """The plan with the request that these wishes come to, within the ceilings."""
        wanted = written = _floored(job, plan.declared.request)
        reasons, ceilings, below, last = [], {}, set(), plan.last
        if written != plan.declared.request and not wishes.get(MEMORY):
            reasons.append("the least that a job can start in")
        if plan.values_of > plan.attempt:
            reasons.append(f"it has the values of attempt {plan.values_of}, as history advises")
        for resource in RESOURCES:
            asked = self._written(job, plan, resource) or 0
            ceiling = lowest_ceiling(job, plan.declared, resource, self._options.ceilings(resource))
            wish = wishes.get(resource) or Advice(asked, "")
            if wish.size < asked and (not last or resource in plan.lowered):
                below.add(resource)
            wish = self._held(job, plan, resource, wish, ceiling)
            if wish.size not in (asked, 0):
                wanted = resource.put(wanted, wish.size, at_most=resource not in below)
            if wish.size != asked or (last and last.cause == resource.cause):
                reasons.append(wish.reason)
            if ceiling:
                ceilings[resource] = ceiling.amount
        placed = self._place(plan, written, _floored(job, wanted))
        sizes = {resource: resource.of(placed.request) or 0 for resource in RESOURCES}
        held = {each: size for each, size in sizes.items() if 0 < size < (each.of(wanted) or 0)}
        return replace(
            plan,
            request=placed.request,
            reason="; ".join(each.rstrip(".") for each in (*reasons, placed.note) if each),
            doubt=placed.obstacle,
            wishes={each: wish for each, wish in wishes.items() if wish},
            lowered=frozenset(each for each in below if sizes[each] < (each.of(written) or 0)),
            ceilings=ceilings | held,
        )

    def _held(
        self, job: JobSpec, plan: Plan, resource: Resource, wish: Advice, ceiling: Ceiling | None
    ) -> Advice:
        """No ceiling applies to a first request. An old refusal alone stops no retry."""
        asked = self._written(job, plan, resource) or 0
        had = plan.had(resource) if plan.is_retry else max(plan.had(resource), asked)
        if ceiling:
            wish = ceiling.hold(wish, had, resource.unit)
        if wish.size <= (least := max(had, asked)):
            return wish
        capped = self._site.hold(job.identity.rule, resource, wish, least)
        return wish if capped.size == had and resource in plan.ran_out else capped

    def _place(self, plan: Plan, written: Request, wanted: Request) -> Placement:
        """The cluster's limits hold what goes beyond the last attempt, or else the Snakefile."""
        placer = self._placer_for(written)
        grows = any((each.of(wanted) or 0) > (each.of(written) or 0) for each in RESOURCES)
        if plan.last and (plan.attempt > 1 or grows):
            return placer.place(wanted, plan.last.request)
        return placer.place(wanted, placer.place(written).request if grows else None)

    def _as_written(self, job: JobSpec, attempt: int, values_of: int) -> Plan:
        self._results.setdefault(job.identity.rule, _Results())
        declared = self._values(job, values_of)
        return Plan(attempt, values_of, declared, declared.request, follows_mem=job.follows_mem)

    def _values(self, job: JobSpec, values_of: int, last: Request | None = None) -> Declared:
        declared = job.at(values_of)
        assert declared is not None
        request = self._site.counting_cpus(job.identity.rule, declared.request, last)
        return declared if request is declared.request else replace(declared, request=request)

    def _starting_values(self, job: JobSpec, attempt: int) -> int:
        """More memory is no use to a job whose own limit or threads were what it lacked."""
        if self._options.learn == "off" or not (job.at(1) and _others_change(job, attempt)):
            return attempt
        earned = self._learner.later_values.attempt_for(job, self._values(job, 1).request)
        return _nearest(job, earned, attempt)

    def _evidence(self, job: JobSpec, plan: Plan, resource: Resource) -> JobEvidence:
        """A tool's error says nothing about memory where a later attempt's values may cure it.

        Else each job would be raised, fail at its tool's limit all the same, and raise the next.
        """
        counts = plan.values_of > plan.attempt or not _others_change(job, plan.values_of)
        return self._learner.about(job.identity, resource, job.launch, tool_errors=counts)

    def _advice(self, job: JobSpec, plan: Plan, resource: Resource) -> Advice | None:
        if not self._learns(plan.declared, resource):
            return None
        request, evidence = (
            _floored(job, plan.declared.request),
            self._evidence(job, plan, resource),
        )
        asked = resource.of(request)
        written = asked or self._written(job, plan, resource)
        lower = self._lowers(job, plan.declared, resource) and plan.values_of == plan.attempt
        advice = evidence.first(asked, lower=lower, default=written)
        if advice and self._site.is_too_small(job.identity.rule, resource, advice.size):
            advice = None
        if resource is TIME:
            return advice
        least = self._learner.loading if job.launch != LaunchKind.DIRECT else None
        if least and written and least.size > (advice.size if advice else written):
            return least
        return advice and replace(advice, size=max(advice.size, job.launch.floor_mb))

    def _retry_advice(
        self, job: JobSpec, plan: Plan, resource: Resource, planned: int
    ) -> Advice | None:
        failed = plan.ran_out.get(resource, planned)
        if not self._learns(plan.declared, resource) or planned <= failed:
            return None
        asked = resource.of(_floored(job, plan.declared.request))
        lower = self._lowers(job, plan.declared, resource)
        if failed < (asked or 0) and resource not in plan.lowered:
            lower = False
        return self._evidence(job, plan, resource).retry(asked, failed, planned, lower=lower)

    def _written(self, job: JobSpec, plan: Plan, resource: Resource) -> int | None:
        """What the job gets if we change nothing: the Snakefile's value, or the site's default."""
        request = _floored(job, plan.declared.request)
        if size := resource.of(request):
            return size
        expected = self._placer_for(request).expected_mb(request) if resource is MEMORY else None
        return self._about(job, resource).default(request.node_cpus, expected)

    def _about(self, job: JobSpec, resource: Resource) -> JobEvidence:
        return self._learner.about(job.identity, resource, job.launch)

    def _learns(self, declared: Declared, resource: Resource) -> bool:
        """Per-CPU memory says little about a node's need while SLURM may spread the tasks."""
        spread = declared.request.mem_per != "node" and declared.request.may_span_nodes
        return self._options.learn != "off" and not (spread and resource is MEMORY)

    def _lowers(self, job: JobSpec, declared: Declared, resource: Resource) -> bool:
        """Peaks are measured on one node, and mean nothing for a rule that lives with kills."""
        if resource is TIME:
            return self._options.fit_runtime and not job.updates_in_place
        unsafe = declared.request.may_span_nodes or declared.oom.ignore or job.updates_in_place
        return self._options.learn == "fit" and not unsafe


def _floored(job: JobSpec, request: Request) -> Request:
    floor = job.launch.floor_mb
    return request.with_node_mem(floor) if (MEMORY.of(request) or floor) < floor else request


def _others_change(job: JobSpec, attempt: int) -> bool:
    """Whether threads or a resource other than memory and time may differ in a later attempt."""
    now, last = job.at(attempt), job.at(max(job.declared))
    return now is not None and (last is None or last.other_resources != now.other_resources)


def _nearest(job: JobSpec, wanted: int, least: int) -> int:
    """The latest attempt up to `wanted` for which the Snakefile has values."""
    known = (each for each in job.declared if least < each <= wanted and job.at(each))
    return max(known, default=least)
