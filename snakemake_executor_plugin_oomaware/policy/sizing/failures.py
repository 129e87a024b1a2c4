"""A failed attempt as the planner sees it, and what to tell the user if it was the last."""

from dataclasses import dataclass, replace
from typing import Self

from ...model.attempts import AttemptRecord, Cause
from ...model.job import JobSpec
from ...model.request import Request
from .evidence import MEMORY, Advice, Resource, at_own_limit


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
    cause: Cause
    request: Request
    had: Allocated
    repeats: int = 1  # how many in a row have ended in just this way

    @classmethod
    def of(cls, cause: Cause, request: Request, had: Allocated, before: Self | None) -> Self:
        request = request.as_granted(had.mem_mb)
        spread = request.mem_mb and request.may_span_nodes  # then one node's grant says little
        mem_mb = request.node_mem_mb if spread else had.mem_mb or request.node_mem_mb
        had = replace(had, mem_mb=mem_mb, runtime=had.runtime or request.runtime)
        alike = before and (before.cause, before.had.evidence) == (cause, had.evidence)
        return cls(cause, request, had, before.repeats + 1 if before and alike else 1)

    def size(self, resource: Resource) -> int:
        return (self.had.mem_mb if resource is MEMORY else self.had.runtime) or 0

    def ran_out_of(self, resource: Resource) -> bool:
        """False also if it did, but at an unknown size."""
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
        if job.retries:
            return f"That was its last attempt; raise `retries` (now {job.retries}) to allow more."
        how = "set `retries: 3` in the rule or, if the rule sets none, pass --retries 3"
        return f"To have it tried again{more or ''}, {how}."
