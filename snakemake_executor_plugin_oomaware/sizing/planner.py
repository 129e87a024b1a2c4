"""The request for each attempt: the first from history, the next from what ended the last.

The rules here only state *wishes*: sizes other than the *written* ones, which a job gets if we
change nothing. `_with_request` applies the ceilings and the cluster's limits to those wishes.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ..model.attempts import AttemptRecord, Cause, Sizing
from ..model.job import Declared, JobSpec, LaunchKind, Request
from ..site.placer import Placement, Placer
from .evidence import MEMORY, RESOURCES, TIME, Advice, Bounds, Resource
from .later_values import definition_of
from .learning import JobEvidence, Learner
from .plans import (
    Allocated,
    Ceiling,
    FailedAttempt,
    Plan,
    SiteEvidence,
    SizingOptions,
    Stop,
    lowest_ceiling,
)
from .resizing import RISK_WORTH_A_TURN, ReviewSchedule, is_large_saving

MAX_INTERRUPTIONS = 10

_Wishes = Mapping[Resource, Advice | None]  # None stands for the written size


@dataclass(frozen=True, slots=True)
class _Choice:
    """What becomes of the wish for one resource."""

    resource: Resource
    size: int | None  # None keeps the written size
    reason: str
    lowers: bool  # the wish is to save on the written size
    written: int
    ceiling: Ceiling | None

    def saves_in(self, placed: Request) -> bool:
        return self.lowers and 0 < (self.resource.of(placed) or 0) < self.written

    def applied_to(self, request: Request) -> Request:
        """Round a saving up, to be safe, and any other size down, to stay within its ceiling."""
        if not self.size:
            return request
        return self.resource.put(request, self.size, at_most=not self.lowers)


class Planner:
    """Decides each attempt's request, and learns from the attempts of one run."""

    def __init__(
        self, options: SizingOptions, learner: Learner, placer_for: Callable[[Request], Placer]
    ) -> None:
        self._options, self._learner, self._placer_for = options, learner, placer_for
        self._site = SiteEvidence()
        self._reviews: dict[str, ReviewSchedule] = {}  # for each rule that this run has planned
        self._to_resize: set[str] = set()

    # Taking in evidence.

    def observe(self, record: AttemptRecord, *, typical: bool = True) -> None:
        """Learn from an attempt that has ended. See `Learner.observe` for `typical`."""
        loading = self._learner.loading
        self._learner.observe(record, typical=typical)
        self._site.observe(record)
        if self._learner.loading != loading:
            self._to_resize.update(self._reviews)
        if (review := self._reviews.get(record.job.rule)) and review.is_due_after(record):
            self._to_resize.add(record.job.rule)

    def observe_running(
        self, job: JobSpec, plan: Plan, peak_mb: float | None, elapsed_s: float | None
    ) -> None:
        """Learn that a running job needs at least the memory and time it has used so far."""
        who, asked = job.identity, (job.at(1) or plan.declared).request
        for resource, used in (MEMORY, peak_mb), (TIME, elapsed_s and elapsed_s / 60):
            if used:
                overhead = resource.overhead(job.launch)
                so_far = Bounds(resource.of(asked), who.input_mb, who.code, overhead, at_least=used)
                is_highest = self._learner.observe_running(who, resource, so_far)
                if is_highest and self._may_lower(plan, resource):
                    self._to_resize.add(who.rule)

    def needs_scouts(self, job: JobSpec) -> bool:
        """Whether its rule has no success yet. To lower sizes, it takes one of the present code."""
        lowering = any(map(self._options.lowers, RESOURCES))
        return not self._evidence(job, MEMORY).has_success(of_this_code=lowering)

    def expected_s(self, job: JobSpec) -> float | None:
        """How long the job will run, if history can tell."""
        minutes = self._evidence(job, TIME).expected()
        return minutes and minutes * 60

    # A job's first attempt in this run.

    def first(self, job: JobSpec, attempt: int) -> Plan | Stop:
        """The Snakefile's values, with the memory and time that history advises."""
        if isinstance(error := job.declared[attempt], str):
            return Stop(error)
        plan = self._as_written(job, attempt, self._starting_values(job, attempt))
        wishes = {each: self._first_advice(job, plan, each) for each in RESOURCES}
        return self._with_request(job, plan, wishes)

    def adopt(
        self, job: JobSpec, attempt: int, request: Request, reason: str, sizing: Sizing | None
    ) -> Plan:
        """The plan of an attempt that an earlier run submitted. 0.1.0 kept no `sizing`."""
        self._reviews.setdefault(job.identity.rule, ReviewSchedule())
        values_of = _latest_declared(job, (sizing and sizing.values_of) or attempt, attempt)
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
            last=FailedAttempt(Cause.LOST, request, Allocated()) if attempt > 1 else None,
            follows_mem=job.follows_mem,
            reruns_freely=job.reruns_freely,
            definition=sizing.definition,
        )

    def _starting_values(self, job: JobSpec, attempt: int) -> int:
        """The attempt whose threads and other resources the job starts with."""
        if self._options.learn == "off" or not (job.at(1) and _others_may_change(job, attempt)):
            return attempt
        earned = self._learner.later_values.attempt_for(job, self._declared(job, 1).request)
        return _latest_declared(job, earned, attempt)

    def _first_advice(self, job: JobSpec, plan: Plan, resource: Resource) -> Advice | None:
        """History's size for a job that has not run out of this resource in this run."""
        if not self._options.may_learn(plan.declared, resource):
            return None
        written = self._written(job, plan, resource)
        lower = self._may_lower(plan, resource) and plan.values_of == plan.attempt
        evidence = self._sizing_evidence(job, plan, resource)
        advice = evidence.first(_asked(job, plan, resource), lower=lower, default=written)
        if advice and self._site.is_too_small(job.identity.rule, resource, advice.size):
            advice = None
        if resource is TIME:
            return advice
        to_load = self._learner.loading if job.launch != LaunchKind.DIRECT else None
        if to_load and written and to_load.size > (advice.size if advice else written):
            return to_load
        return advice and replace(advice, size=max(advice.size, job.launch.floor_mb))

    # An attempt that waits in the queue.

    def rules_to_resize(self) -> set[str]:
        """The rules whose evidence has changed enough to call `resize` for their waiting jobs."""
        rules, self._to_resize = self._to_resize, set()
        return set() if self._options.learn == "off" else rules

    def resize(self, job: JobSpec, plan: Plan) -> Plan | None:
        """Another plan for a pending attempt, if that is worth losing its place in the queue.

        Once memory or time is worth it, the other is brought up to date as well.
        """
        if not plan.resizable or self._options.learn == "off":
            return None
        wishes = {each: self._updated_wish(job, plan, each) for each in RESOURCES}
        if not any(
            self._is_worth_a_turn(job, plan, r, w.size if w else None) for r, w in wishes.items()
        ):
            return None
        resized = self._with_request(job, plan, wishes)  # a ceiling may undo the change
        worth_it = (self._is_worth_a_turn(job, plan, r, r.of(resized.request)) for r in RESOURCES)
        return resized if any(worth_it) else None

    def _updated_wish(self, job: JobSpec, plan: Plan, resource: Resource) -> Advice | None:
        """What history advises now. A job that has failed in this run is only ever raised."""
        wish, may_lower = plan.wishes.get(resource), self._may_lower(plan, resource)
        if not (may_lower or self._learner.may_raise(job.identity, resource)):
            return wish
        size = wish.size if wish else self._written(job, plan, resource) or 0
        if resource in plan.ran_out:
            advice = self._retry_advice(job, plan, resource, size)
        else:
            advice = self._first_advice(job, plan, resource)
        raises = advice is not None and advice.size > size
        return advice if raises or not plan.last else wish

    def _is_worth_a_turn(
        self, job: JobSpec, plan: Plan, resource: Resource, size: int | None
    ) -> bool:
        """Whether `size` is worth a pending job's place in the queue.

        A smaller size is if it saves much, and a larger one if the job may well run out.
        """
        written = self._written(job, plan, resource)
        old, new = resource.of(plan.request) or written, size or written
        if not (old and new) or old == new:
            return False
        if new < old:
            return is_large_saving(resource, old, new)
        loads_snakefile = resource is MEMORY and job.launch != LaunchKind.DIRECT
        if loads_snakefile and old <= self._learner.killed_loading_mb:
            return True
        evidence, failed = self._sizing_evidence(job, plan, resource), plan.ran_out.get(resource, 0)
        return evidence.risk(_asked(job, plan, resource), old, failed) >= RISK_WORTH_A_TURN

    # The attempt after a failure.

    def after(self, job: JobSpec, plan: Plan, cause: Cause, had: Allocated) -> Plan | Stop:
        """What follows a failure. A Plan with the same `attempt` uses no retry."""
        if cause == Cause.CANCELLED:
            return Stop("A cancelled job is not submitted again.")
        interrupted = cause in (Cause.PREEMPTED, Cause.NODE_FAIL)
        if interrupted and job.reruns_freely:
            return _after_interruption(plan)
        last = FailedAttempt.of(cause, plan.request, had, plan.last)
        failed = plan.after(last)
        # A size that we lowered may be to blame, so going back on it uses no retry.
        if cause == Cause.TIMEOUT and TIME in plan.lowered:
            return self._with_request(job, failed, {**plan.wishes, TIME: None})
        if MEMORY in plan.lowered:
            return self._after_lowered_memory(job, failed, last)
        if not interrupted and cause not in self._options.retry_on:
            return Stop(f"It is not retried, as --oomaware-retry-on does not list {cause}.")
        if plan.attempt > job.retries.after(cause):
            return Stop(last.advice_without_retries(job))
        return self._retry(job, failed, last, before=plan.last)

    def _after_lowered_memory(self, job: JobSpec, plan: Plan, last: FailedAttempt) -> Plan:
        """Go back towards the Snakefile's memory."""
        written = self._written(job, plan, MEMORY) or 0
        advice = self._retry_advice(job, plan, MEMORY, written) if last.cause == Cause.OOM else None
        wishes = {**plan.wishes, MEMORY: advice}
        if last.cause == Cause.TIMEOUT and last.size(TIME):
            wishes[TIME] = self._grown(last.size(TIME), TIME)
        return self._with_request(job, plan, wishes)

    def _retry(
        self, job: JobSpec, failed: Plan, last: FailedAttempt, before: FailedAttempt | None
    ) -> Plan | Stop:
        """Take the Snakefile's next values and grow what ran out. Stop if that can't help."""
        attempt = failed.attempt + 1
        if isinstance(error := job.declared[attempt], str):
            return Stop(f"Its resources for the next attempt can't be worked out: {error}")
        values_of = _latest_declared(job, failed.values_of + 1, attempt)
        declared = self._declared(job, values_of, last.request)
        plan = replace(failed, attempt=attempt, values_of=values_of, declared=declared)
        wishes = {
            each: self._growth_wish(job, plan, last, each)
            if last.ran_out_of(each)
            else self._carried_wish(job, plan, last, each)
            for each in RESOURCES
        }
        others_change = declared.other_resources != failed.declared.other_resources
        # A tool that gave up at its own limit, such as -Xmx, gains nothing from our growth.
        if last.at_own_limit(job) and (others_change or last.used_no_more_than(before)):
            asks_more = (self._written(job, plan, MEMORY) or 0) > last.size(MEMORY)
            if not (others_change or asks_more):
                return Stop(f"It is not submitted again. {last.advice_on_own_limit()}")
            wishes[MEMORY] = None if asks_more else last.kept(MEMORY, "more would not help")
        plan = self._with_request(job, plan, wishes)
        return plan if others_change else self._stop_unless_grown(plan)

    def _growth_wish(
        self, job: JobSpec, plan: Plan, last: FailedAttempt, resource: Resource
    ) -> Advice | None:
        """For what ran out: history's size, else the Snakefile's if it rises, else a multiple."""
        had, written = last.size(resource), self._written(job, plan, resource) or 0
        # The site's default is more than it had only if it now comes with more CPUs.
        explicit = resource.of(plan.declared.request)
        more_cpus = plan.declared.request.node_cpus > last.request.node_cpus
        rises = written > had and (explicit or (more_cpus and resource is MEMORY))
        grown = None if rises else self._grown(had, resource)
        return self._retry_advice(job, plan, resource, grown.size if grown else written) or grown

    def _carried_wish(
        self, job: JobSpec, plan: Plan, last: FailedAttempt, resource: Resource
    ) -> Advice | None:
        """For what did not run out: the last size if there is a reason to keep it."""
        asked, written = resource.of(last.request) or 0, self._written(job, plan, resource) or 0
        if self._options.grow_by_cause and last.cause in (Cause.OOM, Cause.TIMEOUT, Cause.GPU_OOM):
            return last.kept(resource, "of --oomaware-grow-by-cause") if asked != written else None
        was_needed = resource in plan.ran_out or resource in plan.wishes
        if was_needed and asked > written:
            return last.kept(resource, "it was found to need that")
        # A lowered time limit stays only after an OOM. Another failure may have been its doing.
        stays_low = resource in plan.lowered and last.cause == Cause.OOM
        return plan.wishes.get(resource) if stays_low else None

    def _retry_advice(
        self, job: JobSpec, plan: Plan, resource: Resource, planned: int
    ) -> Advice | None:
        """History's size for a job that has run out, or None to go on with `planned`."""
        failed = plan.ran_out.get(resource, planned)
        if not self._options.may_learn(plan.declared, resource) or planned <= failed:
            return None
        asked, lower = _asked(job, plan, resource), self._may_lower(plan, resource)
        if failed < (asked or 0) and resource not in plan.lowered:
            lower = False  # the Snakefile's own value has risen, and a retry gets all of it
        default = (resource in plan.lowered and self._written(job, plan, resource)) or 0
        evidence = self._sizing_evidence(job, plan, resource)
        return evidence.retry(asked, failed, planned, lower=lower, default=default)

    def _grown(self, had: int, resource: Resource) -> Advice:
        if (growth := self._options.growth) == 1:
            return Advice(had, "the Snakefile asks for no more and --oomaware-growth is 1")
        reason = f"{growth:g} x the {had} {resource.unit} it had"
        return Advice(math.ceil(round(had * growth, 6)), reason)

    def _stop_unless_grown(self, plan: Plan) -> Plan | Stop:
        """Stop the job if the plan has no more of what the last attempt ran out of."""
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

    # A request that SLURM refused.

    def refused(self, job: JobSpec, plan: Plan, words: str) -> Plan | Stop:
        """Take back what we changed in the request, one step at a time. `words` are SLURM's."""
        plan = replace(plan, resizable=False)
        # 1. Keep to the cluster's limits, if they explain the refusal.
        if self._placer_for(plan.request).refused(plan.request):
            held = self._with_request(job, plan, plan.wishes)
            if held.request != plan.request:
                return self._stop_unless_grown(held)
        # 2. Take back a part of the sizes that we chose.
        smaller = self._with_sizes_taken_back(job, plan, words)
        step = self._stop_unless_grown(smaller) if smaller.refused and plan.is_retry else smaller
        if isinstance(step, Plan) and step.request != plan.request:
            return step
        for resource in smaller.refused:  # nothing shows that size was the reason
            self._site.forget_cap(job.identity.rule, resource)
        # 3. Give up the values of a later attempt.
        if plan.values_of > plan.attempt and not plan.last:
            as_written = self._as_written(job, plan.attempt, plan.attempt)
            return self._with_request(job, replace(as_written, resizable=False), {})
        why = step.reason if isinstance(step, Stop) else ""
        if why and MEMORY in smaller.refused and not plan.declared.request.node_mem_mb:
            why += " If the site forbids --mem, see --oomaware-memory-as."
        return Stop(why)

    def _with_sizes_taken_back(self, job: JobSpec, plan: Plan, words: str) -> Plan:
        """The plan with each size moved towards the Snakefile's, or else the last attempt's."""
        rule, refused = job.identity.rule, dict(plan.refused)
        wishes: dict[Resource, Advice | None] = dict(plan.wishes)
        for resource in RESOURCES:
            size, written = resource.of(plan.request) or 0, self._written(job, plan, resource) or 0
            least = plan.had(resource)
            if written < size or not plan.is_retry:
                least = max(least, written)
            if resource in plan.lowered:
                named = _asked(job, plan, resource)  # if not, the site may take no size at all
                self._site.refused_as_small(rule, resource, size if named else written - 1)
                wishes[resource] = None
            elif size > least:
                refused[resource] = size
                wishes[resource] = self._site.refused(rule, resource, size, least, words)
        return self._with_request(job, replace(plan, refused=refused), wishes)

    # From wishes to a request.

    def _with_request(self, job: JobSpec, plan: Plan, wishes: _Wishes) -> Plan:
        """The plan with the request that these wishes come to, within all ceilings and limits."""
        # 1. Start from the Snakefile's values.
        wanted = written = _floored(job, plan.declared.request)
        # 2. Put in each wish, held to its ceiling.
        choices = [self._choose(job, plan, each, wishes.get(each)) for each in RESOURCES]
        for choice in choices:
            wanted = choice.applied_to(wanted)
        # 3. Fit that to the cluster.
        placed = self._place(plan, written, _floored(job, wanted))
        # 4. Note why, and what later plans need to know.
        reasons = [*_other_reasons(job, plan, wishes), *(c.reason for c in choices), placed.note]
        ceilings = {c.resource: c.ceiling.amount for c in choices if c.ceiling}
        return replace(
            plan,
            request=placed.request,
            reason="; ".join(each.rstrip(".") for each in reasons if each),
            doubt=placed.obstacle,
            wishes={each: wish for each, wish in wishes.items() if wish},
            lowered=frozenset(c.resource for c in choices if c.saves_in(placed.request)),
            ceilings=ceilings | _limits_met(placed.request, wanted),
        )

    def _choose(self, job: JobSpec, plan: Plan, resource: Resource, wish: Advice | None) -> _Choice:
        """The size to ask for, before the cluster's limits are applied."""
        written = self._written(job, plan, resource) or 0
        wish = wish or Advice(written, "")
        ceiling = lowest_ceiling(job, plan.declared, resource, self._options.ceilings(resource))
        capped = self._capped(job, plan, resource, wish, ceiling)
        changes = capped.size != written
        just_ran_out = plan.last is not None and plan.last.cause == resource.cause
        return _Choice(
            resource,
            size=capped.size if changes else None,
            reason=capped.reason if changes or just_ran_out else "",
            lowers=wish.size < written and (not plan.last or resource in plan.lowered),
            written=written,
            ceiling=ceiling,
        )

    def _capped(
        self, job: JobSpec, plan: Plan, resource: Resource, wish: Advice, ceiling: Ceiling | None
    ) -> Advice:
        """The wish, held to the ceiling and to below any size that the site has refused.

        The Snakefile's first value is never cut. A job that ran out tries a refused size again if
        it could not grow otherwise, as the site's limit may have been lifted.
        """
        written = self._written(job, plan, resource) or 0
        had = plan.had(resource)
        if not plan.is_retry or (resource is TIME and not plan.declared.request.runtime):
            had = max(had, written)
        if ceiling:
            wish = ceiling.hold(wish, had, resource.unit)
        if wish.size <= (least := max(had, written)):
            return wish
        capped = self._site.hold(job.identity.rule, resource, wish, least)
        return wish if capped.size == had and resource in plan.ran_out else capped

    def _place(self, plan: Plan, written: Request, wanted: Request) -> Placement:
        """Hold growth to the cluster's limits, but not below the last or the written request."""
        placer = self._placer_for(written)
        grows = bool(_smaller_sizes(written, than=wanted))
        if plan.last and (plan.attempt > 1 or grows):
            return placer.place(wanted, plan.last.request)
        return placer.place(wanted, placer.place(written).request if grows else None)

    # What the Snakefile says.

    def _as_written(self, job: JobSpec, attempt: int, values_of: int) -> Plan:
        self._reviews.setdefault(job.identity.rule, ReviewSchedule())
        declared = self._declared(job, values_of)
        plan = Plan(attempt, values_of, declared, declared.request, follows_mem=job.follows_mem)
        plan = replace(plan, reruns_freely=job.reruns_freely)
        return replace(plan, definition=definition_of(job)) if _others_may_change(job, 1) else plan

    def _declared(self, job: JobSpec, attempt: int, last: Request | None = None) -> Declared:
        """The Snakefile's values, with memory per CPU counted for the CPUs that SLURM grants."""
        declared = job.at(attempt)
        assert declared is not None
        request = self._site.counting_cpus(job.identity.rule, declared.request, last)
        return declared if request is declared.request else replace(declared, request=request)

    def _written(self, job: JobSpec, plan: Plan, resource: Resource) -> int | None:
        """What the job gets if we change nothing: the Snakefile's value, or the site's default."""
        request = _floored(job, plan.declared.request)
        if size := resource.of(request):
            return size
        placer = self._placer_for(request)
        expected = placer.expected_mb if resource is MEMORY else placer.expected_runtime
        return self._evidence(job, resource).default(request.node_cpus, expected(request))

    # What history says, and when it counts.

    def _evidence(self, job: JobSpec, resource: Resource) -> JobEvidence:
        return self._learner.about(job.identity, resource, job.launch)

    def _sizing_evidence(self, job: JobSpec, plan: Plan, resource: Resource) -> JobEvidence:
        """The evidence without those errors of a tool that a later attempt's values may cure.

        With them, each job would be raised, fail at its tool's own limit, and raise the next.
        """
        counts = plan.values_of > plan.attempt or not _others_may_change(job, plan.values_of)
        return self._learner.about(job.identity, resource, job.launch, tool_errors=counts)

    def _may_lower(self, plan: Plan, resource: Resource) -> bool:
        return self._options.lowers(resource) and not plan.is_fixed(resource)


def _after_interruption(plan: Plan) -> Plan | Stop:
    """A preempted job, or one whose node failed, runs again as it was and uses no retry."""
    if plan.interruptions >= MAX_INTERRUPTIONS:
        return Stop(f"It has been resubmitted {MAX_INTERRUPTIONS} times for such causes.")
    return replace(plan, interruptions=plan.interruptions + 1)


def _asked(job: JobSpec, plan: Plan, resource: Resource) -> int | None:
    """The Snakefile's value; None if it leaves the size to the site."""
    return resource.of(_floored(job, plan.declared.request))


def _floored(job: JobSpec, request: Request) -> Request:
    """The request with at least the memory in which the job can start."""
    floor = job.launch.floor_mb
    return request.with_node_mem(floor) if (MEMORY.of(request) or floor) < floor else request


def _other_reasons(job: JobSpec, plan: Plan, wishes: _Wishes) -> Iterator[str]:
    """Why a request differs from the Snakefile's, apart from the wishes."""
    if _floored(job, plan.declared.request) != plan.declared.request and not wishes.get(MEMORY):
        yield "the least that a job can start in"
    if plan.values_of > plan.attempt:
        yield f"it has the values of attempt {plan.values_of}, as history advises"


def _smaller_sizes(request: Request, than: Request) -> list[Resource]:
    """The resources of which the request names less than the other does, or nothing at all."""
    return [each for each in RESOURCES if (each.of(request) or 0) < (each.of(than) or 0)]


def _limits_met(placed: Request, wanted: Request) -> dict[Resource, int]:
    """The sizes to which the cluster's limits have cut a request."""
    return {each: size for each in _smaller_sizes(placed, wanted) if (size := each.of(placed))}


def _others_may_change(job: JobSpec, attempt: int) -> bool:
    """Whether threads or a resource other than memory and time may differ in a later attempt."""
    now, last = job.at(attempt), job.at(max(job.declared))
    return now is not None and (last is None or last.other_resources != now.other_resources)


def _latest_declared(job: JobSpec, wanted: int, least: int) -> int:
    """The latest attempt up to `wanted` for which the Snakefile has values, or else `least`."""
    known = (each for each in job.declared if least < each <= wanted and job.at(each))
    return max(known, default=least)
