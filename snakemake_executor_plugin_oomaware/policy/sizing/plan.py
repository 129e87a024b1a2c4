"""What the planner is told, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from ...model.attempts import Cause, Sizing
from ...model.job import Declared
from ...model.request import Request
from .ceilings import Ceiling
from .evidence import MEMORY, RESOURCES, TIME, Advice, Resource
from .failures import FailedAttempt

RETRYABLE = frozenset({Cause.OOM, Cause.TIMEOUT, Cause.GPU_OOM, Cause.FAILED, Cause.LOST})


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
    definition: str = ""  # see `Sizing`

    @property
    def is_retry(self) -> bool:
        """Whether it follows a failure in this run and is past Snakemake's attempt 1."""
        return self.last is not None and self.attempt > 1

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
            asked_runtime=asked.runtime,
            values_of=self.values_of if needed_later else None,
            follows_mem=self.follows_mem,
            mem_per=asked.mem_per if asked.mem_mb and not asked.mem_as else "node",
            asked_cpus=request.node_cpus,
            mb_per_cpu=request.mem_mb if request.mem_per == "cpu" else None,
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
