"""What attempts have shown about the memory or time that a job, or a rule's next job, needs."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from statistics import StatisticsError, correlation, fmean, linear_regression
from typing import Self, TypeVar

from ..model.attempts import AttemptRecord, Cause, Sizing
from ..model.job import LaunchKind, Request
from ..units import counted

OTHER_JOB_RATIO = 2.0  # an input this many times larger or smaller makes a different job
GUESS_STEP = 2  # a job that has only run out is taken to need this many times more
WELL_BELOW = 0.75  # a peak is well below a size if it is under this share of it
LOW_RUNS = 2  # so many successes in a row, well below a job's past, replace that past
SNAKEMAKE_MB = 50  # the least that a Snakemake in the job adds to its peak
IMPORTED = "imported"  # stands for the version of a rule's code in imported records

WITNESSES = 2  # one job that runs out may be an outlier; two make a pattern
RUNAWAY_FAILURES = 3  # in a row, after which a job may be one that no size will satisfy
ENOUGH_TIMES = 3  # times vary more than peaks: a lowered limit doubles for each one short of this

KILL_WEIGHT = 4  # a kill costs this many runs at that job's need: its own, the retry, the wait
KILL_OVERHEAD_MB = 1000  # so that a kill is not cheap just because the job is small

# Headroom for memory is the largest of these. The first jobs to end tend to be the small ones,
# so it starts wide and narrows as the number of peaks, n, grows.
EARLY_HEADROOM = 0.25  # x the need / n
SPREAD_HEADROOM = 3  # x the distance from the median to the need / sqrt(n)

# What it takes to size jobs by a trend over their inputs.
FEWEST_JOBS = 5
LEAST_CORRELATION = 0.7

Key = TypeVar("Key")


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
        return request.node_mem_mb if self is MEMORY else request.runtime

    def put(self, request: Request, size: int, *, at_most: bool = False) -> Request:
        if self is MEMORY:
            return request.with_node_mem(size, at_most=at_most)
        return replace(request, runtime=size)

    def granted(self, record: AttemptRecord) -> int | None:
        return record.mem_mb if self is MEMORY else record.runtime

    def was_lowered(self, record: AttemptRecord) -> bool:
        return _sizing(record).lowered if self is MEMORY else _sizing(record).lowered_runtime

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
    at_least: float = 0.0  # used by an attempt that is still running
    too_little: int = 0  # a size that it ran out of
    enough: int = 0  # a size with which it passed
    failures: int = 0  # times that it ran out since it last passed
    by_tool: bool = False  # at `too_little` the tool reported an error, and was not killed
    doubtful: bool = False  # the cause may be bad input, or the tool's own limit, such as -Xmx
    lowered: bool = False  # `too_little` is a size that we had lowered
    broken: bool = False  # it failed for another reason, with all that the Snakefile gives it
    before_failures: "Self | None" = None
    low_runs: tuple[float, ...] = ()  # the latest measurements, if well below the rest

    @classmethod
    def of(cls, record: AttemptRecord, resource: Resource) -> Self:
        sizing = _sizing(record)
        asked, size, used = record.asked_mb, record.mem_mb, record.peak_mb or 0.0
        if resource is TIME:
            asked = sizing.asked_runtime if record.sizing else record.runtime
            size, used = record.runtime, (record.wall_s or 0) / 60
        version = IMPORTED if record.imported else record.job.code
        bounds = partial(cls, asked, record.job.input_mb, version, resource.overhead(record.launch))
        size, used = max(size or asked or 0, 0), max(used, 0)
        lowered = resource.was_lowered(record)
        ran_out = partial(bounds, too_little=size or math.ceil(used), failures=1, lowered=lowered)
        if record.starved and lowered and resource is MEMORY:
            return ran_out()
        if record.outcome is Cause.SUCCESS:
            enough = size or (resource.padded(used) if used else 0)
            return bounds(measured=used, enough=enough)
        if record.outcome is resource.cause and not (record.loading and resource is MEMORY):
            doubtful = at_own_limit(record.by_tool, sizing.follows_mem, used, size)
            return ran_out(by_tool=record.by_tool, doubtful=doubtful)
        if not (crashed(record) and resource is MEMORY):
            return bounds()
        # A tool may fail in its own way when `fit` gave it less than its author did.
        # Whether that was the cause shows when it runs with the Snakefile's value.
        return ran_out(by_tool=True, doubtful=True) if lowered else bounds(broken=True)

    def then(self, new: Self) -> Self:
        """These bounds after one more attempt. Where the two disagree, the newer counts."""
        if new.broken:  # then the sizes that we lowered were not to blame either
            return (self.before_failures or new) if self.failures and self.lowered else self
        if not 1 / OTHER_JOB_RATIO <= input_ratio(new.input_mb, self.input_mb) <= OTHER_JOB_RATIO:
            return new
        old = self.with_overhead(new.overhead)
        measured = max(old.measured, new.measured)
        if not new.enough:
            worst = new if new.too_little >= old.too_little else old
            return replace(
                new,
                measured=measured,
                too_little=worst.too_little,
                enough=old.enough if old.enough > new.too_little else 0,
                failures=old.failures + new.failures,
                by_tool=worst.by_tool,
                lowered=worst.lowered,
                before_failures=old.before_failures if old.failures else old,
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
            lowered=old.lowered and holds,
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


def asked_cpus(record: AttemptRecord) -> int:
    """The CPUs per node that the attempt asked for. Some records tell only what SLURM gave."""
    return _sizing(record).asked_cpus or record.cpus


def _sizing(record: AttemptRecord) -> Sizing:
    return record.sizing or Sizing.guessed(record.attempt, record.mem_mb, record.asked_mb)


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


@dataclass(frozen=True, slots=True)
class Trend:
    """A least-squares line, as a multiple of the average need. The default is flat."""

    slope: float = 0.0
    intercept: float = 1.0
    least: float = 1.0  # the line is not followed below the smallest need seen

    @classmethod
    def of(cls, measured: Sequence[Bounds], fewest: int = FEWEST_JOBS) -> Self:
        """Flat unless the peaks clearly rise with the input."""
        inputs = [bounds.input_mb for bounds in measured if bounds.input_mb is not None]
        if len(inputs) < max(fewest, len(measured)):
            return cls()
        needs = [bounds.need for bounds in measured]
        with suppress(StatisticsError):  # all inputs or all peaks are equal
            if correlation(inputs, needs) >= LEAST_CORRELATION:
                line, mean = linear_regression(inputs, needs), fmean(needs)
                return cls(line.slope / mean, line.intercept / mean, min(needs) / mean)
        return cls()

    def scale(self, input_mb: float | None) -> float:
        if input_mb is None:
            return 1.0
        return max(self.intercept + self.slope * input_mb, self.least)


@dataclass(frozen=True, slots=True)
class Siblings:
    """A summary from which any number of jobs can be sized, each in constant time.

    Needs are stated for the average input; `trend` scales them to a job's own.
    """

    resource: Resource
    count: int
    measured: int
    covered: int  # how many of them `level` would have been enough for
    level: float  # the largest need that is worth providing for in every job
    median: float  # of the covered jobs
    guessed: bool  # the level comes from a job that has not passed yet
    runner_up: float  # the second largest need
    proven: int  # the largest size at which a covered job passed
    needs: Sequence[float]  # for each job, ascending
    outgrown: Sequence[int]  # for each job, ascending
    trend: Trend
    inputs: tuple[float, float] | tuple[None, None]  # the smallest and the largest

    @classmethod
    def of(
        cls, resource: Resource, ended: Sequence[Bounds], step: int, running: Sequence[Bounds] = ()
    ) -> Self:
        """Sum up one or more jobs. One that only ran out is taken to need `step` times more."""
        measured = [bounds for bounds in ended if bounds.is_measured]
        trend = Trend.of(measured)
        ranked = sorted(
            (need / trend.scale(bounds.input_mb), bounds.enough)
            for need, bounds in zip(_needs(ended, step), ended, strict=True)
        )
        # A running job counts only once it has used more than most others needed.
        usual = ranked[len(ranked) // 2][0]
        ahead = [each for each in running if each.at_least / trend.scale(each.input_mb) > usual]
        ranked = sorted(ranked + [(b.at_least / trend.scale(b.input_mb), 0) for b in ahead])
        needs = [need for need, _ in ranked]
        covered = len(needs) if resource is TIME else _worth_covering(needs)
        inputs = [bounds.input_mb for bounds in ended if bounds.input_mb is not None]
        return cls(
            resource=resource,
            count=len(needs),
            measured=len(measured),
            covered=covered,
            level=needs[covered - 1],
            median=needs[(covered - 1) // 2],
            guessed=not ranked[covered - 1][1],
            runner_up=needs[-2:][0],
            proven=max(enough for _, enough in ranked[:covered]),
            needs=needs,
            outgrown=sorted(bounds.outgrown for bounds in (*ended, *ahead)),
            trend=trend,
            inputs=(min(inputs), max(inputs)) if inputs else (None, None),
        )

    def need(self, input_mb: float | None) -> float:
        return self.level * self.trend.scale(input_mb)

    def beyond(self, input_mb: float | None) -> float:
        """How many times larger this input is than the largest seen; 1 if the trend covers it."""
        return 1.0 if self.trend.slope else max(input_ratio(input_mb, self.inputs[1]), 1.0)

    def risk(self, size: int, failed: int, input_mb: float | None) -> float:
        """Of the jobs that needed more than `failed`, the share that needed more than `size`."""
        scale = self.trend.scale(input_mb)
        dying, alike = (self.count - bisect_right(self.needs, x / scale) for x in (size, failed))
        return dying / max(alike, 1)

    def above(self, size: int, input_mb: float | None) -> Advice | None:
        """A larger size, if these jobs show that `size` will fail."""
        outgrew, need = self.count - bisect_left(self.outgrown, size), self.need(input_mb)
        if (
            outgrew < WITNESSES
            or need <= size
            or input_ratio(self.inputs[0], input_mb) > OTHER_JOB_RATIO
        ):
            return None
        # More than any job was given would let a tool that fills its memory climb for ever.
        most = max(math.ceil(need), self.proven) if self.guessed else self.proven
        short_of_outlier = self.resource.rounded(2 * self.runner_up * self.trend.scale(input_mb))
        larger = min(self._with_headroom(need), most, short_of_outlier)
        jobs = f"{outgrew} of {counted(self.count, 'recent job')}"
        reason = f"{jobs} needed more than {size} {self.resource.unit}"
        if not self.guessed:
            reason += f"; {self._coverage(need)}"
        return Advice(larger, reason) if larger > size else None

    def enough(self, input_mb: float | None) -> Advice | None:
        """A size that should do, if any of these jobs was measured."""
        if not self.measured or (self.trend.slope and input_mb is None):
            return None
        need, larger = self.need(input_mb), self.beyond(input_mb)
        size = self._with_headroom(need * larger)
        if self.resource is TIME:
            size *= 2 ** max(ENOUGH_TIMES - self.measured, 0)
        note = f", and this input is {larger - 1:.0%} larger" if larger > 1.01 else ""
        return Advice(size, self._coverage(need) + note)

    def _with_headroom(self, need: float) -> int:
        if self.resource is TIME:
            return TIME.padded(need)
        peaks = max(self.measured, 1)
        early = EARLY_HEADROOM * need / peaks
        spread = SPREAD_HEADROOM * need * (1 - self.median / self.level) / math.sqrt(peaks)
        return self.resource.rounded(need + max(early, spread, self.resource.grain))

    def _coverage(self, need: float) -> str:
        jobs = f"{self.covered} of {counted(self.count, 'recent job')}"
        scaled = ", scaled to this job's input" if self.trend.slope else ""
        return f"{jobs} fit in {math.ceil(need)} {self.resource.unit}{scaled}"


def _needs(jobs: Sequence[Bounds], step: int) -> list[float]:
    """Each job's need. If it only ran out: `step` times that size, or a need seen in between."""
    largest = max(bounds.need for bounds in jobs)

    def guess(too_little: int) -> float:
        return min(largest, step * too_little) if largest > too_little else step * too_little

    return [bounds.need or guess(bounds.too_little) for bounds in jobs]


def _worth_covering(ascending: Sequence[float]) -> int:
    """How many needs to cover: the rest cost less as kills than as memory for every job."""
    kills = (KILL_WEIGHT * (need + KILL_OVERHEAD_MB) / len(ascending) for need in ascending)
    costs = [need - spared for need, spared in zip(ascending, accumulate(kills), strict=True)]
    return costs.index(min(costs)) + 1


def without_runaways(jobs: Mapping[Key, Bounds]) -> dict[Key, Bounds]:
    """Leave out jobs that keep running out beyond all that others needed, if they are few.

    They may leak, and each would send the next to a still larger size. One that passes counts.
    """
    largest = max((bounds.need for bounds in jobs.values()), default=0)
    usual = {
        key: bounds
        for key, bounds in jobs.items()
        if bounds.failures < RUNAWAY_FAILURES or not 0 < largest <= bounds.too_little
    }
    return usual if KILL_WEIGHT * (len(jobs) - len(usual)) <= len(jobs) else dict(jobs)
