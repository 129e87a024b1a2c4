"""Watching one node's share of a job for the first sign that it ran out of memory."""

import time

from .cgroup import JobCgroup, node_oom_kills
from .memory_high import MemoryHighGuard
from .meter import THROTTLED_AFTER_S, Meter, ThrottleWatch

TICK_S = 0.2
_THOROUGH_S = 2.0


class Watch:
    def __init__(self, node: str, cgroup: JobCgroup | None) -> None:
        self.cgroup = cgroup
        self.meter = Meter()
        self.evidence = ""
        self._node = node
        self._throttle = ThrottleWatch()
        self._began = time.monotonic()
        self._kills_at_start = self._kills = node_oom_kills()
        self._next_thorough = 0.0
        self._guard = MemoryHighGuard(cgroup) if cgroup and cgroup.memory_high() else None

    def sample(self, *, thorough: bool = False) -> None:
        """Take one sample. The costlier counters are read when a cheap one has moved."""
        if self.cgroup is None:
            return
        elapsed = time.monotonic() - self._began
        if sample := self.cgroup.sample():
            self.meter.add(elapsed, sample)
        kills = self.cgroup.oom_kills() if self.cgroup.v2 else node_oom_kills()
        moved, self._kills = kills != self._kills, kills
        if thorough or moved or elapsed >= self._next_thorough:
            self._next_thorough = elapsed + (0 if moved else _THOROUGH_S)
            self.evidence = self.evidence or self._examine(self.cgroup, elapsed)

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

    def _examine(self, cgroup: JobCgroup, elapsed: float) -> str:
        if kills := cgroup.oom_kills():
            return f"the kernel's OOM counter on {self._node} shows {kills} killed"
        if self._guard and not self.throttling:
            self._guard.refresh()
        high = cgroup.memory_high()
        if high and self._throttle.throttled(elapsed, high, self.meter.used or 0.0):
            return (
                f"the kernel on {self._node} throttled it at memory.high "
                f"({high.limit:.0f} MB) for {THROTTLED_AFTER_S:.0f} s"
            )
        return ""
