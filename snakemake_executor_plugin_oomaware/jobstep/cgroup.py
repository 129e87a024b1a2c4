"""What an ordinary user can read of the job's own cgroup, on v1 and v2."""

import os
import re
from typing import NamedTuple

MB = 1 << 20
_UNLIMITED = 1 << 60
_PAGE_MB = os.sysconf("SC_PAGE_SIZE") / MB


class Sample(NamedTuple):
    """One reading of the whole job on this node, in MB."""

    needed: float  # anonymous and shared memory: what the kernel can't drop
    cache: float  # what it can: page cache and its own objects
    mapped: float  # the part of the page cache that processes have mapped
    high_water: float | None  # the kernel's peak of all of it together
    major_faults: int = 0  # how often so far a page of a mapping had to be read from disk
    refaulted: float | None = None  # all that was read again after the kernel had dropped it


class MemoryHigh(NamedTuple):
    """The state of v2's `memory.high`, at which a job is slowed down instead of killed."""

    limit: float
    events: int
    stalled: float | None  # percent of the last 10 s in which the job waited for memory


class OpenFiles:
    """Kernel files that stay open, so that reading one again takes no memory and little time."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}

    @property
    def paths(self) -> list[str]:
        return list(self._descriptors)

    def read(self, path: str) -> str:
        """Empty if it is gone or forbidden."""
        text = b""
        try:
            if path not in self._descriptors:
                self._descriptors[path] = os.open(path, os.O_RDONLY)
            while more := os.pread(self._descriptors[path], 4096, len(text)):
                text += more
        except OSError:
            if path in self._descriptors:
                os.close(self._descriptors.pop(path))
            return ""
        return text.decode(errors="replace")


class JobCgroup:
    """The cgroup that holds all of a job's steps on this node."""

    def __init__(self, path: str, cpu_path: str | None = None) -> None:
        self._path = path
        self._cpu_path = cpu_path
        self._files = OpenFiles()
        self.v2 = os.path.exists(f"{path}/memory.events")

    @classmethod
    def find(cls, root: str = "") -> "JobCgroup | None":
        """The cgroup of the job that this process is in, if its memory can be read."""
        memberships = read_text(f"{root}/proc/self/cgroup")
        mounts = read_text(f"{root}/proc/self/mountinfo")
        for controller in ("memory", ""):
            path = job_directory(memberships, mounts, controller)
            if path and read_text(f"{root}{path}/memory.stat"):
                cpu_path = job_directory(memberships, mounts, "cpuacct")
                return cls(root + path, cpu_path and root + cpu_path)
        return None

    def oom_kills(self) -> int:
        """v2 sums the job's kills. v1 counts each in its victim's cgroup, while that exists."""
        if self.v2:
            return counter(self._read("memory.events"), "oom_kill") or 0
        controls = (read_text(f"{folder}/memory.oom_control") for folder in self._folders())
        return sum(counter(text, "oom_kill") or 0 for text in controls)

    def has_been_full(self) -> bool:
        """For v1: whether the job has ever come near its limit, if only with page cache."""
        peak, limit = self._size("memory.max_usage_in_bytes"), self.limit_mb()
        return peak is None or (limit is not None and peak >= 0.9 * limit)

    def limit_hits(self) -> int:
        """On v2, how often a limit in the job called the OOM killer. v1 also counts reclaims."""
        if self.v2:
            return counter(self._read("memory.events"), "oom") or 0
        counts = (self._read(name).strip() for name in ("memory.failcnt", "memory.memsw.failcnt"))
        return sum(int(count) for count in counts if count.isdecimal())

    def smaller_step_was_full(self) -> bool:
        """For v1: whether a step with a limit of its own, as from `srun --mem`, has reached it."""
        job_limit = self.limit_mb()
        for folder in self._folders():
            limit = _size(read_text(f"{folder}/memory.limit_in_bytes"))
            peak = _size(read_text(f"{folder}/memory.max_usage_in_bytes")) or 0.0
            if limit and limit != job_limit and peak >= 0.9 * limit:
                return True
        return False

    def kills_single_processes(self) -> bool:
        """Whether the kernel enforces the limit, and without killing a whole step (OOMKillStep)."""
        groups = (read_text(f"{folder}/memory.oom.group").strip() for folder in self._folders())
        return self.limit_mb() is not None and "1" not in groups

    def shared_mb(self) -> float:
        """What is in /dev/shm and other tmpfs, where it outlives the process that wrote it."""
        return (counter(self._read("memory.stat"), "shmem" if self.v2 else "total_shmem") or 0) / MB

    def limit_mb(self) -> float | None:
        return self._size("memory.max" if self.v2 else "memory.limit_in_bytes")

    def sample(self) -> Sample | None:
        # First, or page cache that came in between the two readings would look like a spike.
        high_water = self._size("memory.peak" if self.v2 else "memory.max_usage_in_bytes")
        stat = self._read("memory.stat")
        names = (
            ("anon", "shmem", "file", "file_mapped")
            if self.v2
            else ("total_rss", "total_shmem", "total_cache", "total_mapped_file")
        )
        anon, shared, files, mapped = ((counter(stat, name) or 0) / MB for name in names)
        if not anon:
            return None
        if self.v2:
            kernel = (counter(stat, "slab_reclaimable") or 0) / MB
        else:
            kernel = self._size("memory.kmem.usage_in_bytes") or 0
        needed, cache = anon + shared, files - shared + kernel
        # memory.stat can show freed memory for 2 s more. The kernel's total never lags.
        if total := self._size("memory.current" if self.v2 else "memory.usage_in_bytes"):
            needed = min(needed, max(0, total - cache))
        return Sample(needed, cache, max(0, mapped - shared), high_water, *self._faults(stat))

    def memory_high(self) -> MemoryHigh | None:
        """None unless the site lets a job pass `memory.high` (AllowedRAMSpace above 100)."""
        high = self._size("memory.high") if self.v2 else None
        if high is None or high == self.limit_mb():
            return None
        stalled = re.search(r"avg10=([\d.]+)", self._read("memory.pressure"))
        events = counter(self._read("memory.events"), "high") or 0
        return MemoryHigh(high, events, float(stalled[1]) if stalled else None)

    def cpu_seconds(self) -> float | None:
        if self.v2:
            micro = counter(self._read("cpu.stat"), "usage_usec")
            return micro / 1e6 if micro else None
        nano = read_text(f"{self._cpu_path}/cpuacct.usage").strip() if self._cpu_path else ""
        return int(nano) / 1e9 if nano.isdecimal() else None

    def pids(self) -> set[int]:
        listed = (pid for path in self.process_lists() for pid in read_text(path).split())
        return {int(pid) for pid in listed} - {0}  # 0 is a process of another pid namespace

    def process_lists(self) -> list[str]:
        """The steps' `cgroup.procs` files, less SLURM's and the extern step's (a user's ssh)."""
        folders = (folder for folder in self._folders() if "/step_extern" not in folder)
        return [f"{folder}/cgroup.procs" for folder in folders if not folder.endswith("/slurm")]

    def _faults(self, stat: str) -> tuple[int, float | None]:
        """Major faults, and the MB of refaults if the kernel counts them, as old v1 does not."""
        prefix = "" if self.v2 else "total_"
        pages = counter(stat, f"{prefix}workingset_refault_file")
        if pages is None:  # its name before Linux 5.9
            pages = counter(stat, f"{prefix}workingset_refault")
        return counter(stat, f"{prefix}pgmajfault") or 0, pages and pages * _PAGE_MB

    def _folders(self) -> list[str]:
        return [folder for folder, _, _ in os.walk(self._path)]

    def _read(self, name: str) -> str:
        return self._files.read(f"{self._path}/{name}")

    def _size(self, name: str) -> float | None:
        return _size(self._read(name))


def _size(text: str) -> float | None:
    text = text.strip()
    return int(text) / MB if text.isdecimal() and int(text) < _UNLIMITED else None


def job_directory(memberships: str, mounts: str, controller: str) -> str | None:
    """Where the job's cgroup is mounted, for a v1 controller or, given "", for v2.

    It is the parent of the step's. Its own name is no guide: SLURM 26.05 drops `job_ID`.
    """
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        job, in_step, _ = path.rpartition("/step_")
        if in_step and controller in controllers.split(","):
            for subtree, mount_point in _mounts_of(mounts, controller):
                if f"{job}/".startswith(f"{subtree}/"):
                    return mount_point + job.removeprefix(subtree)
    return None


def _mounts_of(mounts: str, controller: str) -> list[tuple[str, str]]:
    found = []
    for line in mounts.splitlines():
        where, _, what = (part.split() for part in line.partition(" - "))
        v1 = what[0] == "cgroup" and controller in what[-1].split(",")
        if v1 if controller else what[0] == "cgroup2":
            found.append((where[3].rstrip("/"), where[4]))
    return found[::-1]  # a later mount hides an earlier one


def node_oom_kills() -> int | None:
    """All kills on this node. While this stands still, none of the job's can have been missed."""
    return counter(read_text("/proc/vmstat"), "oom_kill")


def mapped_mb(pid: int) -> float:
    """The files that a process has mapped and in memory, whichever cgroup is charged for them."""
    found = re.search(r"^RssFile:\s*(\d+)", read_text(f"/proc/{pid}/status"), re.MULTILINE)
    return int(found[1]) / 1024 if found else 0.0


def counter(text: str, name: str) -> int | None:
    """The value of a `name value` line."""
    _, found, rest = f"\n{text}".partition(f"\n{name} ")
    return int(rest.partition("\n")[0]) if found else None


def read_text(path: str) -> str:
    """A kernel file's text; empty if it is gone or forbidden."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace")
    except OSError:
        return ""
