"""What attempts have shown about the memory or the time that a job needs."""

import math
from dataclasses import dataclass, replace
from typing import Self

from ...model.attempts import AttemptRecord, Cause

MUCH = 2.0  # an input this many times larger or smaller makes a different job
STEP = 2  # a job that has only run out is taken to need this many times more


@dataclass(frozen=True, slots=True, eq=False)
class Resource:
    """Something that is sized: how to speak of it, and how generous to be with it."""

    noun: str
    unit: str
    cause: Cause  # of an attempt that ran out of it
    margin: float  # a job's own measurement is multiplied by this
    grain: int  # the least headroom, and the finest step of sizes

    def rounded(self, size: float, coarseness: float = 0.04) -> int:
        """Round up to a step of 50, 100, 200, 500..., so that alike jobs ask for the same."""
        most = max(size * coarseness, self.grain)
        decade: int = 10 ** math.floor(math.log10(most))
        step = next(n * decade for n in (5, 2, 1) if n * decade <= most or n == 1)
        return step * math.ceil(size / step)

    def padded(self, need: float) -> int:
        """Coarse, since every job has its own need and only equal requests share an array."""
        return self.rounded(max(need * self.margin, need + self.grain), coarseness=0.1)


MEMORY = Resource("memory", "MB", Cause.OOM, margin=1.1, grain=50)
TIME = Resource("time", "min", Cause.TIMEOUT, margin=3, grain=5)


@dataclass(frozen=True, slots=True)
class Bounds:
    """What one attempt, or all attempts of one job, have shown. 0 stands for unknown."""

    asked: int | None  # the Snakefile's value for the first attempt
    input_mb: float | None
    measured: float = 0.0  # the most that a success used
    at_least: float = 0.0  # used by an attempt that did not finish
    too_little: int = 0  # a size that it ran out of
    enough: int = 0  # a size with which it passed
    failures: int = 0  # times that it ran out since it last passed

    @classmethod
    def of(cls, record: AttemptRecord, resource: Resource) -> Self:
        asked, size, used = record.asked_mb, record.mem_mb or record.asked_mb, record.peak_mb or 0
        if resource is TIME:
            asked, size, used = record.runtime, record.runtime, (record.wall_s or 0) / 60
        size, used = max(size or math.ceil(used), 0), max(used, 0)
        if record.outcome is Cause.SUCCESS:
            return cls(asked, record.job.input_mb, measured=used, enough=size)
        # A tool may fail in its own way when `fit` gave it less than its author did.
        starved = resource is MEMORY and record.outcome is Cause.FAILED and record.lowered
        if starved or record.outcome is resource.cause:
            return cls(asked, record.job.input_mb, too_little=size, failures=1)
        return cls(asked, record.job.input_mb, at_least=used)

    def then(self, new: Self) -> Self:
        """These bounds after one more attempt. Where the two disagree, the newer counts."""
        if not 1 / MUCH <= input_ratio(new.input_mb, self.input_mb) <= MUCH:
            return new
        new = replace(new, measured=max(self.measured, new.measured))
        if new.enough:
            too_little = self.too_little if self.too_little < new.enough else 0
            enough = self.enough if self.enough < new.enough <= self.stretched else new.enough
            return replace(new, too_little=too_little, enough=enough)
        return replace(
            new,
            at_least=max(self.at_least, new.at_least),
            too_little=max(self.too_little, new.too_little),
            enough=self.enough if self.enough > new.too_little else 0,
            failures=self.failures + new.failures,
        )

    @property
    def is_measured(self) -> bool:
        """A measurement below a size that failed has missed something, and is not used."""
        return bool(self.enough) and self.measured > self.too_little

    @property
    def need(self) -> float:
        """The least that is known to be enough; 0 while it has not passed."""
        return min(self.measured, self.enough) if self.is_measured else self.enough

    @property
    def stretched(self) -> int:
        """The most it gets for headroom alone. Passing there leaves `enough` where it is."""
        return self.enough + self.enough // 10

    @property
    def was_raised(self) -> bool:
        return self.enough > (self.asked or 0)

    @property
    def outgrown(self) -> int:
        """The most that is known not to be enough.

        A peak within the Snakefile's value is no such proof: many tools take what they are given.
        """
        if self.is_measured and self.need > (self.asked or 0):
            return math.ceil(self.need) - 1
        return self.too_little


def input_ratio(new_mb: float | None, old_mb: float | None) -> float:
    """How many times larger an input is. Inputs far below 1 MB are all alike; so are unknown."""
    if new_mb is None or old_mb is None:
        return 1.0
    return (max(new_mb, 0) + 1) / (max(old_mb, 0) + 1)
