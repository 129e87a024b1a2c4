"""Watching one node's share of a job for the first sign that it ran out of memory."""

import time
from collections.abc import Mapping

from . import allocation
from .cgroup import JobCgroup, Sample, node_oom_kills
from .memory_high import MemoryHighGuard
from .meter import THROTTLED_AFTER_S, Meter, ThrottleWatch

TICK_S = 0.2
NODE_OOM = "the node's own OOM killer"  # how the evidence of that begins
_THOROUGH_S = 2.0
_WELL_BELOW = 0.8  # of the job's limit
_RECENT_S = 10.0


class Watch:
    def __init__(self, environ: Mapping[str, str], cgroup: JobCgroup | None) -> None:
        self.cgroup = cgroup
        self.evidence = ""
        self._node = environ.get("SLURMD_NODENAME", "its node")
        self._granted_mb = allocation.granted_mb(environ)
        self._throttle = ThrottleWatch()
        self._guard = MemoryHighGuard(cgroup) if cgroup and cgroup.memory_high() else None
        self._latest = Sample(0.0, 0.0, 0.0, None)
        self._hits, self._last_hit = 0, -_RECENT_S
        self._next_thorough = 0.0
        self.meter = Meter()
        self._began = time.monotonic()
        self._kills_at_start = self._kills = node_oom_kills()

    def start_over(self) -> None:
        """Measure another attempt. The first sample takes in the kernel's peak so far."""
        self.meter = Meter()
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
        if (hits := self.cgroup.limit_hits()) != self._hits:
            self._hits, self._last_hit = hits, now
        kills = self.cgroup.oom_kills() if self.cgroup.v2 else node_oom_kills()
        moved, self._kills = kills != self._kills, kills
        if thorough or moved or now >= self._next_thorough:
            self._next_thorough = now + (0 if moved else _THOROUGH_S)
            self.evidence = self.evidence or self._examine(self.cgroup, now)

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
        limit = min(filter(None, (cgroup.limit_mb(), self._granted_mb)), default=0)
        peak, hits = self.meter.peak or 0.0, cgroup.limit_hits()
        if cgroup.v2:
            own_limit = hits > 0
        else:
            own_limit = hits != self._hits or now - self._last_hit < _RECENT_S
            # A step takes its counters with it, so see that the kill is still there afterwards.
            own_limit = own_limit or cgroup.smaller_step_was_full() or not cgroup.oom_kills()
        # Without a hit, no page cache has been dropped, and the kernel's peak shows any spike.
        if not hits and (sample := cgroup.sample()) and sample.high_water:
            peak = max(peak, sample.high_water - sample.cache)
        if own_limit or peak >= _WELL_BELOW * limit:
            return ""
        return f"{NODE_OOM} on {self._node} killed it at {peak:.0f} of its {limit:.0f} MB"
