"""Finding, measuring and ending processes through /proc."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from .cgroup import read_text

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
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
    """This process's descendants, and the orphans that they left in its process group."""
    own = _stat(os.getpid())
    younger = {
        pid
        for pid in _all()
        if (fields := _stat(pid))
        and fields[_GROUP] == own[_GROUP]
        and int(fields[_BORN]) > int(own[_BORN])
    }
    return younger | descendants(os.getpid())


def descendants(root: int, among: set[int] | None = None) -> set[int]:
    children: dict[int, list[int]] = {}
    for pid in among or _all():
        if fields := _stat(pid):
            children.setdefault(int(fields[_PARENT]), []).append(pid)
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
    with suppress(OSError):
        os.kill(pid, number)


def kill_all(find: Callable[[], set[int]], wait_s: float) -> bool:
    """Kill what `find` returns, but for this process and SLURM's own, until none is left."""
    deadline = time.monotonic() + wait_s
    while victims := [pid for pid in find() if _is_work(pid)]:
        if time.monotonic() > deadline:
            return False
        for pid in victims:
            send(pid, signal.SIGKILL)
        time.sleep(0.01)
    return True


def _is_work(pid: int) -> bool:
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
