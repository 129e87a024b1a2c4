"""What attempts have shown about the memory or the time that a job needs."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from ...model.attempts import AttemptRecord, Cause, Sizing
from ...model.job import LaunchKind
from ...model.request import Request

MUCH = 2.0  # an input this many times larger or smaller makes a different job
STEP = 2  # a job that has only run out is taken to need this many times more
WELL_BELOW = 0.75
LOW_RUNS = 2  # so many successes in a row, well below a job's past, replace that past
SNAKEMAKE_MB = 50  # the least that a Snakemake in the job adds to its peak
IMPORTED = "imported"  # stands for the version of a rule's code in imported records


@dataclass(frozen=True, slots=True, eq=False)
class Resource:
    """Something that is sized: how to speak of it, and how generous to be with it."""

    noun: str
    unit: str
    cause: Cause  # of an attempt that ran out of it
    margin: float  # a job's own measurement is multiplied by this
    grain: int  # the least headroom, and the finest step of sizes
    least: int  # no padded size is smaller

    def of(self, request: Request) -> int | None:
        if self is TIME:
            return request.runtime
        return (request.mem_mb or None) if request.mem_per == "node" else request.node_mem_mb

    def put(self, request: Request, size: int, *, at_most: bool = False) -> Request:
        if self is MEMORY:
            return request.with_node_mem(size, at_most=at_most)
        return replace(request, runtime=size)

    def overhead(self, launch: str) -> int:
        """How much of it a job uses that is not the rule's doing."""
        return SNAKEMAKE_MB if self is MEMORY and launch != LaunchKind.DIRECT else 0

    def rounded(self, size: float, coarseness: float = 0.04) -> int:
        """Round up to a step of 50, 100, 200, 500..., so that alike jobs ask for the same."""
        most = max(size * coarseness, self.grain)
        decade: int = 10 ** math.floor(math.log10(most))
        step = next(n * decade for n in (5, 2, 1) if n * decade <= most or n == 1)
        return step * math.ceil(size / step)

    def padded(self, need: float) -> int:
        """A job's own need plus headroom, rounded coarsely so that jobs can share an array."""
        return self.rounded(max(need * self.margin, need + self.grain, self.least), coarseness=0.1)


MEMORY = Resource("memory", "MB", Cause.OOM, margin=1.1, grain=50, least=0)
TIME = Resource("time", "min", Cause.TIMEOUT, margin=3, grain=5, least=10)
RESOURCES = (MEMORY, TIME)


@dataclass(frozen=True, slots=True)
class Advice:
    """A size other than the Snakefile's, with a reason that a user can follow in the log."""

    size: int
    reason: str


@dataclass(frozen=True, slots=True)
class Bounds:
    """What one attempt, or all attempts of one job, have shown. 0 stands for unknown."""

    asked: int | None  # the Snakefile's value for the first attempt
    input_mb: float | None
    version: str  # of the rule's code
    overhead: int  # what Snakemake itself used; the next four sizes include it
    measured: float = 0.0  # the most that a success used
    at_least: float = 0.0  # used by an attempt that has not finished, or never did
    too_little: int = 0  # a size that it ran out of
    enough: int = 0  # a size with which it passed
    failures: int = 0  # times that it ran out since it last passed
    by_tool: bool = False  # at `too_little` the tool reported an error, and was not killed
    doubtful: bool = False  # that failure may have been at the tool's own limit, such as -Xmx
    low_runs: tuple[float, ...] = ()  # the latest measurements, if well below the rest

    @classmethod
    def of(cls, record: AttemptRecord, resource: Resource) -> Self:
        sizing = record.sizing or Sizing.guessed(record.attempt, record.mem_mb, record.asked_mb)
        asked, size, used = record.asked_mb, record.mem_mb, record.peak_mb or 0.0
        if resource is TIME:
            asked = sizing.asked_runtime if record.sizing else record.runtime
            size, used = record.runtime, (record.wall_s or 0) / 60
        version = IMPORTED if record.imported else record.job.code
        bounds = partial(cls, asked, record.job.input_mb, version, resource.overhead(record.launch))
        size, used = max(size or asked or 0, 0), max(used, 0)
        if record.outcome is Cause.SUCCESS:
            enough = size or (resource.padded(used) if used else 0)
            return bounds(measured=used, enough=enough)
        size = size or math.ceil(used)
        if record.outcome is resource.cause and not (record.loading and resource is MEMORY):
            doubtful = at_own_limit(record.by_tool, sizing.follows_mem, used, size)
            return bounds(too_little=size, failures=1, by_tool=record.by_tool, doubtful=doubtful)
        # A tool may fail in its own way when `fit` gave it less than its author did.
        if crashed(record) and sizing.lowered and resource is MEMORY:
            return bounds(too_little=size, failures=1, by_tool=True)
        return bounds() if record.outcome is Cause.NODE_FAIL else bounds(at_least=used)

    def then(self, new: Self) -> Self:
        """These bounds after one more attempt. Where the two disagree, the newer counts."""
        if not 1 / MUCH <= input_ratio(new.input_mb, self.input_mb) <= MUCH:
            return new
        old = self.with_overhead(new.overhead)
        measured = max(old.measured, new.measured)
        if not new.enough:
            return replace(
                new,
                measured=measured,
                at_least=max(old.at_least, new.at_least),
                too_little=max(old.too_little, new.too_little),
                enough=old.enough if old.enough > new.too_little else 0,
                failures=old.failures + new.failures,
                by_tool=new.by_tool if new.too_little >= old.too_little else old.by_tool,
                doubtful=new.doubtful if new.too_little else old.doubtful,
            )
        is_low = 0 < new.measured < WELL_BELOW * max(old.measured, old.too_little)
        settled = old.enough and not old.failures and not old.by_tool
        low_runs = (*old.low_runs, new.measured) if is_low and settled else ()
        if len(low_runs) >= LOW_RUNS:
            return replace(new, measured=max(low_runs))
        holds = old.too_little < new.enough
        return replace(
            new,
            measured=measured,
            too_little=old.too_little if holds else 0,
            enough=old.enough if old.enough < new.enough <= old.stretched else new.enough,
            by_tool=old.by_tool and holds,
            low_runs=low_runs,
        )

    def with_overhead(self, overhead: int) -> Self:
        """These bounds as they would be with this `overhead` in place of their own."""
        if not (shift := overhead - self.overhead):
            return self
        return replace(
            self,
            overhead=overhead,
            measured=self.measured and max(self.measured + shift, 1),
            at_least=self.at_least and max(self.at_least + shift, 1),
            too_little=self.too_little and max(self.too_little + shift, 1),
            enough=self.enough and max(self.enough + shift, 1),
        )

    @property
    def is_telling(self) -> bool:
        """Whether it shows a size that was enough, or one that surely was not."""
        return bool(self.enough or (self.too_little and not self.doubtful))

    @property
    def tool_gave_up(self) -> bool:
        """The tool reported a lack of memory although it had at least the Snakefile's value."""
        return self.by_tool and self.too_little >= (self.asked or 0)

    @property
    def is_measured(self) -> bool:
        """Whether it passed with a credible measurement: one above every size that failed."""
        return bool(self.enough) and self.measured > self.too_little

    @property
    def need(self) -> float:
        """The least that is known to be enough; 0 while it has not passed."""
        return min(self.measured, self.enough) if self.is_measured else self.enough

    @property
    def stretched(self) -> int:
        """`enough` plus 10%.

        A success at this size does not raise `enough`, or a JVM would grow in every run.
        """
        return self.enough + self.enough // 10

    @property
    def was_raised(self) -> bool:
        """Whether it passed with more than the Snakefile's value."""
        return self.enough > (self.asked or 0) and self.version != IMPORTED

    @property
    def outgrown(self) -> int:
        """The most that is known not to be enough.

        A peak within the Snakefile's value is no such proof: many tools take what they are given.
        """
        used = self.need if self.is_measured else self.at_least
        return max(math.ceil(used) - 1 if used > (self.asked or 0) else 0, self.too_little)


def crashed(record: AttemptRecord) -> bool:
    """A plain failure of work that ran, unlike a refusal or a job cancelled while it waited."""
    return record.outcome is Cause.FAILED and bool(record.wall_s)


def at_own_limit(by_tool: bool, follows_mem: bool, peak_mb: float | None, mem_mb: int) -> bool:
    """Whether a memory error looks like the tool's own limit, which a larger grant won't move."""
    return by_tool and not follows_mem and 0 < (peak_mb or 0) < mem_mb / 2


def input_ratio(new_mb: float | None, old_mb: float | None) -> float:
    """How many times larger an input is. Inputs far below 1 MB are all alike; so are unknown."""
    if new_mb is None or old_mb is None:
        return 1.0
    return (max(new_mb, 0) + 1) / (max(old_mb, 0) + 1)
