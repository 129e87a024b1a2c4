"""Finding, measuring and ending processes through /proc."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from .cgroup import JobCgroup, read_text

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_KILL_WAIT_S = 10.0
_PARENT, _GROUP, _BORN = 1, 2, 19  # fields of /proc/PID/stat, counted from after the name


def listen(*also: int) -> int:
    """Catch the signals that are the rule's to handle. Each arrives as a byte on this pipe."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    for number in (*PASSED_ON, *also):
        signal.signal(number, lambda *_: None)
    return reading


def offspring() -> set[int]:
    """The live processes that this one has started, directly or not, orphans included."""
    return {pid for family in families().values() for pid in family}


def families() -> dict[int, set[int]]:
    """The offspring, by the child or orphan from which each descends.

    An orphan is younger than this process, part of its job, and adopted by one of its ancestors.
    """
    me, cgroup = os.getpid(), JobCgroup.find()
    age = (int(_stat(me)[_BORN]), me)
    younger = {
        pid: fields
        for pid in (cgroup.pids() if cgroup else _all())
        if (fields := _stat(pid)) and (int(fields[_BORN]), pid) > age and is_work(pid)
    }
    children = _children(younger)
    adopters = _ancestors(me) if younger else set()
    found = {}
    for pid, fields in younger.items():
        parent = int(fields[_PARENT])
        orphan = parent in adopters and (cgroup is not None or _in_this_job(pid, fields))
        if parent == me or orphan:
            found[pid] = {pid, *_below(pid, children)}
    return found


def is_child(pid: int) -> bool:
    return _stat(pid)[_PARENT : _PARENT + 1] == [str(os.getpid())]


def name(pid: int) -> str:
    """Such as `gzip (1234)`."""
    return f"{read_text(f'/proc/{pid}/comm').strip() or 'process'} ({pid})"


def _ancestors(pid: int) -> set[int]:
    found = {1}
    while (fields := _stat(pid)) and (pid := int(fields[_PARENT])) not in found:
        found.add(pid)
    return found


def _in_this_job(pid: int, fields: list[str]) -> bool:
    """Without a cgroup. A daemon leaves its process group, but keeps its environment."""
    if int(fields[_GROUP]) == os.getpgrp():
        return True
    job = os.environ.get("SLURM_JOB_ID")
    return bool(job) and f"SLURM_JOB_ID={job}" in read_text(f"/proc/{pid}/environ").split("\0")


def descendants(root: int, among: set[int] | None = None) -> set[int]:
    return _below(root, _children({pid: _stat(pid) for pid in among or _all()}))


def _children(stats: dict[int, list[str]]) -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid, fields in stats.items():
        if fields:
            children.setdefault(int(fields[_PARENT]), []).append(pid)
    return children


def _below(root: int, children: dict[int, list[int]]) -> set[int]:
    found: set[int] = set()
    waiting = [root]
    while waiting:
        born = children.pop(waiting.pop(), [])
        found.update(born)
        waiting.extend(born)
    return found


def alive(pid: int) -> bool:
    fields = _stat(pid)
    return bool(fields) and fields[0] not in "ZX"


def handles(pid: int, number: int) -> bool:
    """Whether the process has a handler for this signal, or blocks it to wait for it."""
    masks = _fields(f"/proc/{pid}/status", "SigCgt", "SigBlk")
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def needed_mb(pid: int) -> float:
    """Anonymous and shared memory. Pages that processes share are split among them."""
    sizes = _fields(f"/proc/{pid}/smaps_rollup", "Pss_Anon", "Pss_Shmem")
    return sum(map(int, sizes or _fields(f"/proc/{pid}/status", "RssAnon", "RssShmem"))) / 1024


def send(pid: int, number: int) -> None:
    if pid > 0:  # 0 would be the whole process group
        with suppress(OSError, OverflowError):
            os.kill(pid, number)


def kill_all(find: Callable[[], set[int]]) -> bool:
    """Kill the work among what `find` returns, until none is left. False if some would not die."""
    deadline = time.monotonic() + _KILL_WAIT_S
    while victims := [pid for pid in find() if is_work(pid)]:
        if time.monotonic() > deadline:
            return False
        for pid in victims:
            send(pid, signal.SIGKILL)
        time.sleep(0.01)
    return True


def is_work(pid: int) -> bool:
    """A live process of this user's, and neither this one, its parent nor SLURM's own."""
    if pid in (os.getpid(), os.getppid()) or not alive(pid):
        return False
    status = _fields(f"/proc/{pid}/status", "Name", "Uid")
    return len(status) == 2 and status[0] != "slurmstepd" and status[1] == str(os.getuid())


def _all() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdecimal()}


def _stat(pid: int) -> list[str]:
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _fields(path: str, *names: str) -> list[str]:
    """The first word after each `Name:` of these, in the file's order."""
    lines = (line.partition(":") for line in read_text(path).splitlines())
    return [(value.split() or [""])[0] for name, _, value in lines if name in names]
