"""Finding, measuring and ending processes through /proc."""

import os
import re
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from .cgroup import JobCgroup, read_text

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
HOLDER_MARK = "oomaware-holder"  # in the command line of the shell that keeps a container alive
_CONTAINER = re.compile(r"(Apptainer|Singularity) runtime parent")
_CONTAINERS_HELPER = re.compile(r"appinit|sinit|gocryptfs|squashfuse\w*|fuse2fs|fuse-overlayfs")
_SHELLS = ("bash", "sh")
_RLIMIT_LOCKS = 10  # Linux has ignored this limit since 2.4.25
_DEATH_WAIT_S = 10.0  # after SIGKILL
_PARENT, _GROUP, _BORN = 1, 2, 19  # fields of /proc/PID/stat, counted from after the name


def listen(*also: int) -> int:
    """Catch the signals that are the rule's to handle. Each arrives as a byte on this pipe."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    for number in (*PASSED_ON, *also):
        signal.signal(number, lambda *_: None)
    return reading


def offspring(*, with_steps: bool = False) -> set[int]:
    """The live processes that this one has started, directly or not, orphans included.

    A step's processes descend from slurmstepd instead. If slurmd is dead, they outlive their srun.
    """
    return {pid for family in families(with_steps=with_steps).values() for pid in family}


def families(*, with_steps: bool = False) -> dict[int, set[int]]:
    """The offspring, by the child or orphan from which each descends.

    An orphan is younger than this process, part of its job, and adopted by one of its ancestors
    or by the init process of a container.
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
    roots = set()
    for pid, fields in younger.items():
        parent = int(fields[_PARENT])
        orphan = parent in adopters and (cgroup is not None or _in_this_job(pid, fields))
        if parent == me or orphan or (with_steps and "SLURM_STEP_ID" in _job_variables(pid)):
            roots.add(pid)
    for pid in filter(_is_init, list(children)):
        if pid in younger:  # its oldest child is the container's command
            oldest = min(children[pid], key=lambda child: (int(younger[child][_BORN]), child))
            if roots & _ancestors(pid):
                roots.update(set(children[pid]) - {oldest})
                children[pid] = [oldest]
    return {pid: {pid, *_below(pid, children)} for pid in roots}


def mark_offspring() -> None:
    """Make what this process starts known as the job's, even where there is no cgroup.

    The mark is a resource limit, as a daemon may leave its process group and clear its environment.
    """
    with suppress(OSError, ValueError):
        if mark := _mark():
            resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def without_containers(pids: set[int]) -> set[int]:
    """Leave out container runtimes, which a signal would end or which would pass it on again."""
    commands = {pid: read_text(f"/proc/{pid}/cmdline") for pid in pids}
    runtimes = {pid for pid in pids if _CONTAINER.match(commands[pid])}
    holders = {pid for pid in pids if f"\0: {HOLDER_MARK};" in commands[pid]}
    helpers = {pid for pid in pids if runtimes and _CONTAINERS_HELPER.fullmatch(_program(pid))}
    return pids - runtimes - holders - helpers


def is_child(pid: int) -> bool:
    return _stat(pid)[_PARENT : _PARENT + 1] == [str(os.getpid())]


def name(pid: int) -> str:
    """Such as `gzip (1234)`."""
    return f"{_program(pid) or 'process'} ({pid})"


def _program(pid: int) -> str:
    return read_text(f"/proc/{pid}/comm").strip()


def _is_init(pid: int) -> bool:
    """Whether it is the first process of a pid namespace below this one."""
    return bool(re.search(r"^NSpid:.*\d\t1$", read_text(f"/proc/{pid}/status"), re.MULTILINE))


def _mark() -> int:
    job = os.environ.get("SLURM_JOB_ID", "")
    return (1 << 40) + int(job) if job.isdecimal() else 0


def _ancestors(pid: int) -> set[int]:
    found = {1}
    while (fields := _stat(pid)) and (pid := int(fields[_PARENT])) not in found:
        found.add(pid)
    return found


def _in_this_job(pid: int, fields: list[str]) -> bool:
    """Without a cgroup. What a rule's own srun starts has no mark, but has the job's id."""
    if int(fields[_GROUP]) == os.getpgrp():
        return True
    with suppress(OSError):
        if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == (_mark() or None):
            return True
    return bool(_job_variables(pid))


def _job_variables(pid: int) -> set[str]:
    """The names in a process's environment, if that has this job's id."""
    job, settings = os.environ.get("SLURM_JOB_ID"), read_text(f"/proc/{pid}/environ").split("\0")
    ours = job and f"SLURM_JOB_ID={job}" in settings
    return {each.partition("=")[0] for each in settings} if ours else set()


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


def only_traps_exit(pid: int, number: int) -> bool:
    """Whether it seems to be a shell that catches the signal only to run its EXIT trap and die.

    With such a trap, bash catches every deadly signal, also those that no script asks for.
    """
    named = signal.Signals(number).name.removeprefix("SIG") in read_text(f"/proc/{pid}/cmdline")
    return _program(pid) in _SHELLS and handles(pid, signal.SIGVTALRM) and not named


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
    deadline = time.monotonic() + _DEATH_WAIT_S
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
