"""What the planner is told and what it answers: options, ceilings, failures, refusals and plans."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from ..model.attempts import AttemptRecord, Cause, Sizing
from ..model.job import FAR_ATTEMPT, Declared, JobSpec, Request
from ..units import parse_size
from .evidence import MEMORY, RESOURCES, TIME, Advice, Resource, at_own_limit

RETRYABLE = frozenset({Cause.OOM, Cause.TIMEOUT, Cause.GPU_OOM, Cause.FAILED, Cause.LOST})

_LEAST_STEP = 1.05  # a smaller step up is not worth an attempt
_SIZE = re.compile(r"\b\d{1,9}(?:\.\d{1,3})? ?(?:[MGT]i?B?)?\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Ceiling:
    """A size that growth stops at, and the setting that says so."""

    amount: int
    source: str

    def hold(self, wish: Advice, had: int, unit: str) -> Advice:
        """The wish, cut to this ceiling, but never to less than the job already `had`."""
        if wish.size <= (limit := max(self.amount, had)):
            return wish
        return Advice(limit, f"{self.source} limits it to {self.amount} {unit}")


def lowest_ceiling(
    job: JobSpec, declared: Declared, resource: Resource, of_run: tuple[Ceiling, ...]
) -> Ceiling | None:
    own = declared.oom.max_mem_mb if resource is MEMORY else None
    ceilings = (own and Ceiling(own, "oom_max_mem_mb"), *of_run, _plateau(job, declared, resource))
    return min((each for each in ceilings if each), key=lambda each: each.amount, default=None)


def _plateau(job: JobSpec, declared: Declared, resource: Resource) -> Ceiling | None:
    """The level at which a Snakefile's value stops rising with `attempt`, if it does."""
    retries = job.retries.after(resource.cause)
    for attempt in (max(FAR_ATTEMPT, retries), max(1, retries)):
        values = [job.at(each) for each in (1, attempt, attempt + 1)]
        if all(values):
            first, late, later = (resource.of(each.request) or 0 for each in values if each)
            level = max(late, resource.of(declared.request) or 0)
            return Ceiling(level, "the Snakefile") if 0 < first < late == later else None
    return None


@dataclass(frozen=True, slots=True)
class Allocated:
    """What SLURM really granted an attempt, and what became of that."""

    mem_mb: int | None = None
    runtime: int | None = None
    peak_mb: float | None = None
    by_tool: bool = False
    evidence: str = ""

    @classmethod
    def of(cls, record: AttemptRecord) -> Self:
        return cls(record.mem_mb, record.runtime, record.peak_mb, record.by_tool, record.evidence)


@dataclass(frozen=True, slots=True)
class FailedAttempt:
    """How an attempt ended, what it asked for and what it had."""

    cause: Cause
    request: Request
    had: Allocated
    repeats: int = 1  # how many in a row have ended in just this way

    @classmethod
    def of(cls, cause: Cause, request: Request, had: Allocated, before: Self | None) -> Self:
        request = request.as_granted(had.mem_mb)
        spread = request.node_mem_mb and request.may_span_nodes  # one node's grant says little
        mem_mb = request.node_mem_mb if spread else had.mem_mb or request.node_mem_mb
        had = replace(had, mem_mb=mem_mb, runtime=had.runtime or request.runtime)
        alike = before and (before.cause, before.had.evidence) == (cause, had.evidence)
        return cls(cause, request, had, before.repeats + 1 if before and alike else 1)

    def size(self, resource: Resource) -> int:
        return (self.had.mem_mb if resource is MEMORY else self.had.runtime) or 0

    def ran_out_of(self, resource: Resource) -> bool:
        """Whether it ran out of this resource, at a size that is known."""
        return self.cause == resource.cause and bool(self.size(resource))

    def kept(self, resource: Resource, because: str) -> Advice | None:
        """The advice to ask for the same size again."""
        size = resource.of(self.request)
        return Advice(size, f"it keeps its {resource.noun}, because {because}") if size else None

    def at_own_limit(self, job: JobSpec) -> bool:
        return at_own_limit(self.had.by_tool, job.follows_mem, self.had.peak_mb, self.size(MEMORY))

    def used_no_more_than(self, before: Self | None) -> bool:
        """Whether the tool's peak hardly rose with its grant since the attempt before.

        If it did rise, the tool sizes itself from its cgroup, as Java does, and more memory helps.
        """
        if not (before and before.had.by_tool and before.had.peak_mb and self.had.peak_mb):
            return False
        grown = self.size(MEMORY) / max(before.size(MEMORY), 1)
        return self.had.peak_mb / before.had.peak_mb < 1 + (grown - 1) / 4

    def advice_on_own_limit(self) -> str:
        return (
            f"The tool gave up at a peak of {self.had.peak_mb or 0:.0f} MB, far below the "
            f"{self.size(MEMORY)} MB granted, and its command does not follow resources.mem_mb. "
            "Raise the tool's own limit (such as -Xmx), or derive it from resources.mem_mb."
        )

    def advice_without_retries(self, job: JobSpec) -> str:
        if self.at_own_limit(job):
            return self.advice_on_own_limit()
        more = {Cause.OOM: " with more memory", Cause.TIMEOUT: " with more time"}.get(self.cause)
        if self.repeats > 1 and not more:
            return f"It failed in the same way {self.repeats} times; look for the cause in its log."
        allowed = job.retries.after(self.cause)
        if job.retries.own and not allowed:
            return "Its rule has `retries: 0`, so it never runs twice."
        by_flag = self.cause == Cause.OOM and not job.retries.own
        if by_flag or allowed:
            setting = "--oomaware-oom-retries" if by_flag else "`retries`"
            return f"That was its last attempt; raise {setting} (now {allowed}) to allow more."
        why = "A timeout is not retried by default. " if self.cause == Cause.TIMEOUT else ""
        how = "set `retries: 3` in the rule, or pass --retries 3"
        return f"{why}To have it tried again{more or ''}, {how}."


@dataclass(frozen=True, slots=True)
class SizingOptions:
    growth: float = 2.0
    grow_by_cause: bool = False
    retry_on: frozenset[Cause] = RETRYABLE
    learn: Literal["raise", "fit", "off"] = "raise"
    fit_runtime: bool = False
    mem_ceilings: tuple[Ceiling, ...] = ()
    runtime_ceilings: tuple[Ceiling, ...] = ()

    def ceilings(self, resource: Resource) -> tuple[Ceiling, ...]:
        return self.mem_ceilings if resource is MEMORY else self.runtime_ceilings

    def may_learn(self, declared: Declared, resource: Resource) -> bool:
        """Not if learning is off, and not memory per CPU while SLURM may spread the tasks."""
        spread = declared.request.mem_per != "node" and declared.request.may_span_nodes
        return self.learn != "off" and not (spread and resource is MEMORY)

    def lowers(self, resource: Resource) -> bool:
        return self.learn == "fit" if resource is MEMORY else self.fit_runtime


@dataclass(frozen=True, slots=True)
class Plan:
    """One attempt's request, with the reasons for it and what the next plan needs to know."""

    attempt: int
    values_of: int  # the attempt whose Snakefile values it has; a later one if history says so
    declared: Declared  # those values
    request: Request
    reason: str = ""  # why the request is not the Snakefile's
    doubt: str = ""  # why we expect sbatch to refuse it
    wishes: Mapping[Resource, Advice] = field(default_factory=dict)  # before any ceiling
    lowered: frozenset[Resource] = frozenset()  # by us, below the Snakefile's value
    ran_out: Mapping[Resource, int] = field(default_factory=dict)  # the last such size in this run
    refused: Mapping[Resource, int] = field(default_factory=dict)  # by the site, for this attempt
    ceilings: Mapping[Resource, int] = field(default_factory=dict)
    last: FailedAttempt | None = None  # the attempt before this one
    resizable: bool = True  # not once the site has refused a size of ours
    interruptions: int = 0
    follows_mem: bool = True
    reruns_freely: bool = True
    definition: str = ""  # see `Sizing`

    @property
    def is_retry(self) -> bool:
        """Whether it follows a failure in this run and is past Snakemake's attempt 1."""
        return self.last is not None and self.attempt > 1

    def is_fixed(self, resource: Resource) -> bool:
        """Whether the job never gets less than the Snakefile's value or the site's default.

        That is so if going back on a size would use a retry. For memory, also if a peak says too
        little, as the job may span nodes or carries on after a kill, or if its CPUs bring it all.
        """
        request = self.declared.request
        with_cpus = request.mem_as in ("cpus", "none") and not request.node_mem_mb
        keeps_memory = request.may_span_nodes or self.declared.oom.ignore or with_cpus
        return not self.reruns_freely or (resource is MEMORY and keeps_memory)

    def after(self, last: FailedAttempt) -> Self:
        """This plan with its failure noted, from which the next one is made."""
        ran_out = {each: last.size(each) for each in RESOURCES if last.ran_out_of(each)}
        ran_out = {**self.ran_out, **ran_out}
        return replace(self, last=last, ran_out=ran_out, refused={}, resizable=True)

    def had(self, resource: Resource) -> int:
        """The size that the attempt before this one had; 0 if there was none."""
        return self.last.size(resource) if self.last else 0

    @property
    def sizing(self) -> Sizing:
        asked, request = self.declared.request, self.request
        needed_later = self.values_of > self.attempt or (self.values_of > 1 and self.ran_out)
        return Sizing(
            lowered=MEMORY in self.lowered,
            lowered_runtime=TIME in self.lowered,
            fixed_mem=self.is_fixed(MEMORY),
            fixed_runtime=self.is_fixed(TIME),
            asked_runtime=asked.runtime,
            values_of=self.values_of if needed_later else None,
            follows_mem=self.follows_mem,
            mem_per=asked.mem_per if asked.node_mem_mb and not asked.mem_as else "node",
            asked_cpus=request.node_cpus,
            mb_per_cpu=request.unit_mem_mb if request.mem_per == "cpu" else None,
            max_mem_mb=self.ceilings.get(MEMORY),
            max_runtime=self.ceilings.get(TIME),
            refused_mb=self.refused.get(MEMORY),
            refused_runtime=self.refused.get(TIME),
            definition=self.definition,
        )


@dataclass(frozen=True, slots=True)
class Stop:
    """The job gets no further attempt."""

    reason: str


@dataclass(frozen=True, slots=True)
class _Cap:
    """A limit of the site that SLURM does not show. It lies between these two sizes."""

    accepted: int = 0
    refused: int = 0

    def best_above(self, size: int) -> int | None:
        """The next size to try; None if there is no room left."""
        best = self.accepted if self.accepted > size else (size + self.refused) // 2
        return best if size and best >= _LEAST_STEP * size else None


class SiteEvidence:
    """What this run has seen the site do to each rule: sizes refused, and CPUs added."""

    def __init__(self) -> None:
        self._caps: dict[tuple[str, Resource], _Cap] = {}
        self._too_small: dict[tuple[str, Resource], int] = {}
        # By rule and CPUs asked for: the partition, and the CPUs that it granted.
        self._cpus: dict[tuple[str, int], tuple[str, int]] = {}

    def observe(self, record: AttemptRecord) -> None:
        rule, sizing = record.job.rule, record.sizing
        if not (sizing and record.slurm_id):
            return
        if sizing.mb_per_cpu and sizing.asked_cpus and record.mem_mb and record.nodes == 1:
            cpus = round(record.mem_mb / sizing.mb_per_cpu)
            self._cpus[rule, sizing.asked_cpus] = record.partition, cpus
        for resource, accepted, refused in (
            (MEMORY, record.mem_mb or 0, sizing.refused_mb),
            (TIME, record.runtime or 0, sizing.refused_runtime),
        ):
            cap = self._caps.pop((rule, resource), _Cap())
            cap = _Cap(max(accepted, cap.accepted), refused or cap.refused)
            if cap.accepted < cap.refused:
                self._caps[rule, resource] = cap

    def counting_cpus(self, rule: str, request: Request, last: Request | None) -> Request:
        """A request for memory per CPU, with any extra CPUs that SLURM was seen to grant it."""
        if request.mem_per != "cpu" or request.mem_as == "cpus" or request.may_span_nodes:
            return request
        partition, cpus = self._cpus.get((rule, request.node_cpus), ("", 0))
        if last and last.mem_per == "cpu" and last.node_cpus == request.node_cpus:
            partition, cpus = last.partition or "", last.mem_cpus
        if cpus <= request.mem_cpus or (request.partition or partition) != partition:
            return request
        return request.on_cpus(cpus)

    def refused(self, rule: str, resource: Resource, size: int, least: int, words: str) -> Advice:
        """Note a refusal of `size`. The next size to try is `least` once there is no room left."""
        cap = self._caps[rule, resource] = _Cap(refused=size)
        named = _size_named(words, least, size) if resource is MEMORY and least else None
        reason = f"the site refused {size} {resource.unit}"
        return Advice(named or cap.best_above(least) or least, reason)

    def refused_as_small(self, rule: str, resource: Resource, size: int) -> None:
        self._too_small[rule, resource] = size

    def is_too_small(self, rule: str, resource: Resource, size: int) -> bool:
        return size <= self._too_small.get((rule, resource), 0)

    def forget_cap(self, rule: str, resource: Resource) -> None:
        self._caps.pop((rule, resource), None)

    def hold(self, rule: str, resource: Resource, wish: Advice, least: int) -> Advice:
        """The wish, or less if the site has refused as much; never less than `least`."""
        cap = self._caps.get((rule, resource))
        if cap is None or wish.size < cap.refused:
            return wish
        reason = f"the site has refused {cap.refused} {resource.unit}"
        return Advice(cap.best_above(least) or least, reason)


def _size_named(words: str, above: int, below: int) -> int | None:
    """The largest size in this range that a refusal mentions, which is most likely the limit."""
    sizes = []
    for text in _SIZE.findall(words):
        with suppress(ValueError):
            sizes.append(parse_size(text))
    return max((size for size in sizes if above < size < below), default=None)
