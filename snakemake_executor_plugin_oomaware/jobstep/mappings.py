"""The memory that a job needs for the files that it has mapped, such as an index.

The kernel drops their pages instead of killing the job, which then reads them again and again.
"""

from .cgroup import Sample

LEAST_MB = 64.0  # less is taken for programs and libraries, which any headroom holds

_LEAST_HELD_S = 2.0
_HELD_SHARE = 0.6  # one pass through a file keeps half of it mapped, on average
_FULL = 0.9  # of the limit
# What one major fault brings in: by the kernel's default, and on a file system that is tuned.
_USUAL_READ_MB, _LARGEST_READ_MB = 0.125, 16.0


class _Spell:
    """A time during which the job had files mapped without a break."""

    def __init__(self) -> None:
        self.need = 0.0  # the most that it used, with them
        self._most = self._seconds = self._mb_seconds = 0.0
        self._major_faults = 0

    def add(self, seconds: float, sample: Sample, major_faults: int) -> None:
        self.need = max(self.need, sample.needed + sample.mapped)
        self._most = max(self._most, sample.mapped)
        self._seconds += seconds
        self._mb_seconds += seconds * (sample.mapped - LEAST_MB)
        self._major_faults += major_faults

    @property
    def is_streamed(self) -> bool:
        """Whether it looks like one pass: the files were let go soon, and read-ahead kept up."""
        if self._major_faults * _LARGEST_READ_MB >= self._most:
            return False
        if self._seconds < _LEAST_HELD_S:
            return True
        return self._mb_seconds / self._seconds < _HELD_SHARE * (self._most - LEAST_MB)


class Mappings:
    """Follows one attempt's mapped files from sample to sample, after the sample `before` it."""

    def __init__(self, limit_mb: float | None, before: Sample) -> None:
        self._limit_mb = limit_mb or float("inf")
        self._last, self._elapsed = before, 0.0
        self._spell = _Spell()
        self._earlier_need = 0.0
        self._major_faults = 0  # that no spell has taken yet
        self._reread_mb = 0.0

    def add(self, elapsed: float, sample: Sample) -> None:
        last, seconds = self._last, elapsed - self._elapsed
        self._last, self._elapsed = sample, elapsed
        major_faults = max(0, sample.major_faults - last.major_faults)
        self._major_faults += major_faults
        if sample.mapped >= LEAST_MB:
            self._spell.add(seconds, sample, self._major_faults)
            self._major_faults = 0
        elif self._spell.need:
            self._earlier_need, self._spell = self.need, _Spell()
        if sample.needed + sample.cache >= _FULL * self._limit_mb:
            self._reread_mb += _reread_mb(last, sample, major_faults)

    @property
    def need(self) -> float:
        """The job's peak with the files that it keeps reading; 0 if there are none."""
        if self.starved:
            return self._limit_mb
        latest = 0.0 if self._spell.is_streamed else self._spell.need
        return min(max(self._earlier_need, latest), self._limit_mb)

    @property
    def starved(self) -> bool:
        """Whether it has, for lack of room, read as much again as its whole memory holds."""
        return self._reread_mb >= self._limit_mb


def _reread_mb(last: Sample, sample: Sample, major_faults: int) -> float:
    """What was read again through a mapping. Only that causes major faults; `read` does not."""
    if sample.refaulted is None or last.refaulted is None:
        return major_faults * _USUAL_READ_MB
    return min(max(0.0, sample.refaulted - last.refaulted), major_faults * _LARGEST_READ_MB)
