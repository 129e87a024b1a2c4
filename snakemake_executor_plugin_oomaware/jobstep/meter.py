"""A job's peak memory from cgroup samples, and whether it is stuck at `memory.high`."""

from .cgroup import MemoryHigh, Sample

CURVE_POINTS = 120
THROTTLED_AFTER_S = 20.0
_CACHE_NOISE_MB = 16.0
_EVENT_GAP_S = 6.0  # the kernel puts a throttled task to sleep for up to 2 s at a time


class Meter:
    """The job's need over time, without page cache and with the spikes between samples."""

    def __init__(self) -> None:
        self.used: float | None = None
        self.peak: float | None = None
        self._last: Sample | None = None
        self._spike = 0.0  # counts once the next sample shows that no file was being deleted
        self._most_mapped = 0.0
        self._bound = 0.0  # the kernel's peak less the page cache at that time
        self._curve: list[tuple[float, float]] = []
        self._spacing = 0.1

    def add(self, elapsed: float, sample: Sample) -> None:
        last, self._last = self._last or sample, sample
        if sample.cache < last.cache - _CACHE_NOISE_MB:  # a deleted file may have had any size
            highest, self._spike = sample.needed, 0.0
        else:
            highest, self._spike = max(sample.needed, self._spike), _spike_between(last, sample)
        self._bound = max(self._bound, (sample.high_water or 0.0) - min(last.cache, sample.cache))
        self.used = sample.needed
        self.peak = max(self.peak or 0.0, highest)
        self._most_mapped = max(self._most_mapped, sample.mapped)
        self._plot(elapsed, highest)

    def add_process_peak(self, resident_mb: float) -> None:
        """Take in a peak that the job's processes report of themselves.

        It matters where samples are blind: without a cgroup, or once page cache has pushed the
        kernel's peak so high that later spikes no longer move it.
        """
        if self._last is None:
            self.peak = max(self.peak or 0.0, resident_mb)
        elif self._last.high_water and resident_mb <= self._last.high_water:
            self.peak = max(self.peak or 0.0, min(resident_mb - self._most_mapped, self._bound))

    @property
    def curve(self) -> tuple[tuple[float, float], ...]:
        return tuple((round(at, 1), round(mb, 1)) for at, mb in self._curve)

    def _plot(self, elapsed: float, mb: float) -> None:
        """Keep the highest reading of each span, and widen the spans as the job goes on."""
        if self._curve and self._curve[-1][0] // self._spacing == elapsed // self._spacing:
            mb = max(mb, self._curve.pop()[1])
        self._curve.append((elapsed, mb))
        if len(self._curve) > CURVE_POINTS:
            points, self._curve = self._curve, []
            self._spacing *= 2
            for point in points:
                self._plot(*point)


def _spike_between(last: Sample, sample: Sample) -> float:
    """If the kernel's peak has moved, what it held besides page cache; else 0."""
    if not (last.high_water and sample.high_water and sample.high_water > last.high_water):
        return 0.0
    return sample.high_water - max(last.cache, sample.cache)


class ThrottleWatch:
    """Recognises a job that stays throttled at `memory.high`. Page cache alone never counts."""

    def __init__(self) -> None:
        self._events = 0
        self._since: float | None = None
        self._last_event = 0.0
        self.active = False  # no cache is left to drop, so taking memory means waiting

    def throttled(self, now: float, high: MemoryHigh, sample: Sample) -> bool:
        needed_mb = sample.needed
        if high.events > self._events:
            self._events, self._last_event = high.events, now
        recent = self._events > 0 and now - self._last_event < _EVENT_GAP_S
        self.active = recent and needed_mb >= 0.97 * high.limit
        if high.stalled is not None:
            stalled = high.stalled >= 50
        else:  # no pressure figures. Reading files raises events too, but leaves cache to drop.
            no_cache = sample.cache <= min(_CACHE_NOISE_MB, 0.02 * high.limit)
            stalled = no_cache or needed_mb >= high.limit
        if not (recent and stalled and needed_mb >= 0.9 * high.limit):
            self._since = None
            return False
        if self._since is None:
            self._since = now
        return now - self._since >= THROTTLED_AFTER_S
