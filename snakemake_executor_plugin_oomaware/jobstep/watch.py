"""Watching a job's memory: its peak, and the first sign that it has run out.

The companion watches its own node. On each other node a sentry does, which prints its evidence
and ends the work there. A sentry leaves when its input closes.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Mapping

from . import job_variables, processes
from .cgroup import JobCgroup, MemoryHigh, OpenFiles, Sample, mapped_mb, node_oom_kills, read_text
from .mappings import LEAST_MB, Mappings
from .spool import Pulse

TICK_S = 0.2  # between samples
CURVE_POINTS = 120
THROTTLED_AFTER_S = 20.0
NODE_OOM = "the node's own OOM killer"  # how the evidence of such a kill begins

_THOROUGH_EVERY_S = 2.0  # between readings of the costlier counters
_WELL_BELOW_LIMIT = 0.8  # a kill below this share of the job's limit may be the node's doing
_RECENT_HIT_S = 10.0  # a kill this soon after the job hit its limit is the job's own
_CACHE_NOISE_MB = 16.0
_THROTTLE_GAP_S = 6.0  # the kernel puts a throttled task to sleep for up to 2 s at a time
_MLOCK_ONFAULT = 1  # lock the pages that are in use, and read in no others
_SENTRY_PREFIX = "oom: "  # starts the line in which a sentry prints its evidence
_SENTRY_EXIT_WAIT_S = 1.0


class Watch:
    """Samples the job's cgroup on one node. `evidence` is set once memory has run out."""

    def __init__(self, environ: Mapping[str, str], cgroup: JobCgroup | None) -> None:
        self.cgroup = cgroup
        self.evidence = ""
        self._node = environ.get("SLURMD_NODENAME", "its node")
        self._granted_mb = job_variables.granted_mb(environ)
        self._throttle = ThrottleWatch()
        self._guard = MemoryHighGuard(cgroup) if cgroup and cgroup.memory_high() else None
        self._latest = Sample(0.0, 0.0, 0.0, None)
        self._hits, self._last_hit = 0, -_RECENT_HIT_S
        self._next_thorough = 0.0
        self._reader = 0  # the process that maps the most, if that is much
        self.meter, self.mappings = Meter(), Mappings(self._limit_mb(), self._latest)
        self._began = time.monotonic()
        self._kills_at_start = self._kills = node_oom_kills()

    def start_over(self) -> None:
        """Measure another attempt. The first sample takes in the kernel's peak so far."""
        self.meter, self.mappings = Meter(), Mappings(self._limit_mb(), self._latest)
        self._began = time.monotonic()
        self._kills_at_start = node_oom_kills()
        self.sample()

    def sample(self, *, thorough: bool = False) -> None:
        """Take one sample. The costlier counters are read when a cheap one has moved."""
        if self.cgroup is None:
            return
        now = time.monotonic()
        if sample := self.cgroup.sample():
            self._latest = sample
            self.meter.add(now - self._began, sample)
            self.mappings.add(now - self._began, self._with_borrowed_pages(sample))
        if (hits := self.cgroup.limit_hits()) != self._hits:
            self._hits, self._last_hit = hits, now
        kills = self.cgroup.oom_kills() if self.cgroup.v2 else node_oom_kills()
        moved, self._kills = kills != self._kills, kills
        if thorough or moved or now >= self._next_thorough:
            self._next_thorough = now + (0 if moved else _THOROUGH_EVERY_S)
            self.evidence = self.evidence or self._examine(self.cgroup, now)
            if not (self.evidence or self.throttling):
                most, pid = max(((mapped_mb(p), p) for p in self.cgroup.pids()), default=(0, 0))
                self._reader = pid if most >= LEAST_MB else 0

    @property
    def peak(self) -> float | None:
        """The most that the job has needed, with the mapped files that it keeps reading."""
        return self.meter.peak and max(self.meter.peak, self.mappings.need)

    @property
    def throttling(self) -> bool:
        """True at `memory.high`, where opening a file can put this process to sleep for seconds."""
        return self._throttle.active

    def lift_throttle(self, *spared: int) -> None:
        if self._guard and self.throttling:
            self._guard.kill_work(*spared)

    @property
    def kernel_quiet(self) -> bool:
        """True if it is certain that the kernel has killed nothing of the job's on this node."""
        if self.evidence:
            return False
        if self.cgroup and self.cgroup.v2:
            return True
        return self._kills_at_start is not None and node_oom_kills() == self._kills_at_start

    @property
    def counts_kills(self) -> bool:
        """False on cgroup v1 before Linux 4.13. Then only SLURM learns of a kill."""
        return self._kills is not None

    def _limit_mb(self) -> float | None:
        limits = self.cgroup.limit_mb() if self.cgroup else None, self._granted_mb
        return min(filter(None, limits), default=None)

    def _with_borrowed_pages(self, sample: Sample) -> Sample:
        """A file is charged to the first job on the node that reads it, but all of them need it."""
        if not self._reader or self.throttling:
            return sample
        return sample._replace(mapped=max(sample.mapped, mapped_mb(self._reader)))

    def _examine(self, cgroup: JobCgroup, now: float) -> str:
        if kills := cgroup.oom_kills():
            return self._killed_by_node(cgroup, now) or (
                f"the kernel's OOM counter on {self._node} shows {kills} killed"
            )
        if self._guard and not self.throttling:
            self._guard.refresh()
        high = cgroup.memory_high()
        if high and self._throttle.throttled(now, high, self._latest):
            return (
                f"the kernel on {self._node} throttled it at memory.high "
                f"({high.limit:.0f} MB) for {THROTTLED_AFTER_S:.0f} s"
            )
        return ""

    def _killed_by_node(self, cgroup: JobCgroup, now: float) -> str:
        """The evidence, if the job was well below its limit. The counter counts such kills too."""
        limit = self._limit_mb() or 0
        peak, hits = self.meter.peak or 0.0, cgroup.limit_hits()
        if cgroup.v2:
            own_limit = hits > 0
        else:
            own_limit = hits != self._hits or now - self._last_hit < _RECENT_HIT_S
            # A step takes its counters with it, so see that the kill is still there afterwards.
            own_limit = own_limit or cgroup.smaller_step_was_full() or not cgroup.oom_kills()
        # Without a hit, no page cache has been dropped, and the kernel's peak shows any spike.
        if not hits and (sample := cgroup.sample()) and sample.high_water:
            peak = max(peak, sample.high_water - sample.cache)
        if own_limit or peak >= _WELL_BELOW_LIMIT * limit:
            return ""
        return f"{NODE_OOM} on {self._node} killed it at {peak:.0f} of its {limit:.0f} MB"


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
        recent = self._events > 0 and now - self._last_event < _THROTTLE_GAP_S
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


class MemoryHighGuard:
    """Keeps this process able to kill the work while the job is throttled at `memory.high`."""

    def __init__(self, cgroup: JobCgroup) -> None:
        self._cgroup = cgroup
        self._lists = OpenFiles()
        _lock_code()

    def refresh(self) -> None:
        """Open the process lists of new steps, and close those of steps that have ended."""
        for path in {*self._lists.paths, *self._cgroup.process_lists()}:
            self._lists.read(path)

    def kill_work(self, *spared: int) -> None:
        """Kill enough to lift the throttle. A thorough search can follow."""
        listed = {int(pid) for path in self._lists.paths for pid in self._lists.read(path).split()}
        for pid in listed - {0, os.getpid(), os.getppid(), *spared}:
            processes.send(pid, signal.SIGKILL)


def _lock_code() -> None:
    """Keep this process's mapped files in memory, code first, as far as `ulimit -l` allows."""
    mappings = [line.split() for line in read_text("/proc/self/maps").splitlines()]
    files = [fields for fields in mappings if fields[-1].startswith("/")]
    try:
        import ctypes

        lock = ctypes.CDLL(None).mlock2
    except (ImportError, AttributeError):
        return
    lock.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint)
    for span, *_ in sorted(files, key=lambda fields: "x" not in fields[1]):
        start, end = (int(address, 16) for address in span.split("-"))
        lock(start, end - start, _MLOCK_ONFAULT)


class Sentries:
    """The companion's end of the step that holds the sentries."""

    def __init__(self, pulse: Pulse) -> None:
        entry = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
        command = [sys.executable, "-I", "-S", entry, "watch"]
        argv, environ = job_variables.as_sentries(command, os.environ, pulse)
        their_input, self._their_input = os.pipe()
        self._reports, their_output = os.pipe()
        wiring = [(os.POSIX_SPAWN_DUP2, their_input, 0), (os.POSIX_SPAWN_DUP2, their_output, 1)]
        os.posix_spawnp(argv[0], argv, environ, file_actions=wiring)
        os.close(their_input)
        os.close(their_output)
        self._output = b""
        self._gone = False

    def evidence(self, wait_s: float = 0.0) -> str:
        if not self._gone and select.select([self._reports], [], [], wait_s)[0]:
            chunk = os.read(self._reports, 4096)
            self._output += chunk
            self._gone = not chunk
        *lines, _unfinished = self._output.decode(errors="replace").split("\n")
        reports = (line for line in lines if line.startswith(_SENTRY_PREFIX))
        return next(reports, "").removeprefix(_SENTRY_PREFIX)

    def dismiss(self) -> str:
        """Tell them to take a last sample and exit. Returns their evidence."""
        os.close(self._their_input)
        deadline = time.monotonic() + _SENTRY_EXIT_WAIT_S
        while not self._gone and time.monotonic() < deadline:
            self.evidence(TICK_S)
        return self.evidence()


def main() -> int:
    """Be a sentry: watch this node until the input closes or memory runs out."""
    for number in set(processes.PASSED_ON) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)  # `sbatch --signal` goes to every step
    watch = Watch(os.environ, JobCgroup.find())
    dismissed = False
    while not (dismissed or watch.evidence):
        dismissed = bool(select.select([sys.stdin], [], [], TICK_S)[0])
        watch.sample(thorough=dismissed)
    if watch.evidence and watch.cgroup:
        print(_SENTRY_PREFIX + watch.evidence, flush=True)
        watch.lift_throttle()
        processes.kill_all(watch.cgroup.pids)
    return 0
