"""Processes that outlive a rule's shell, such as the filter in `tool > >(gzip > out)`.

The end of the job would kill them, and leave a cut-off output that looks like a success.
"""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from . import processes
from .spool import say

GRACE_S = 2.0
LOG_WAIT_S = 20.0
_MOST_NAMES = 20

_daemons: set[int] = set()  # those that have had their time, so that no later rule waits again


def wait_for_writers(
    outputs: Iterable[str], logs: Iterable[str] = (), *, only_orphans: bool = False
) -> None:
    """Call this when a rule's command has returned. It returns at once if nothing is left.

    It waits while an output is open for writing or keeps changing, for LOG_WAIT_S if only a log
    is open, and otherwise for GRACE_S, since a process may be about to open an output.
    Pass `only_orphans` while the command's container is still there, and is waiting for us.
    """

    def left() -> dict[int, set[int]]:
        found = processes.families().items()
        return {
            root: all_ for root, all_ in found if not (only_orphans and processes.is_child(root))
        }

    if not (families := left()):
        return
    outputs = set(outputs)
    files = {os.path.realpath(path): path for path in (*logs, *outputs)}
    versions = list(map(_version, outputs))
    last_output = last_write = now = 0.0  # only our pauses count: SLURM may suspend the job
    announced: set[str] = set()
    while families:
        held = {
            path: pid
            for root, pid, path in _writers(families, files)
            if path in outputs or (root not in _daemons and now - last_output < LOG_WAIT_S)
        }
        for path in held.keys() - announced:
            announced.add(path)
            writer = processes.name(held[path])
            say(f"waiting for {writer}, which still has {path} open for writing")
        earlier, versions = versions, list(map(_version, outputs))
        if versions != earlier or not outputs.isdisjoint(held):
            last_output = last_write = now
        elif held:
            last_write = now
        else:
            # A child that is still ours is another rule of the group, at work.
            orphans = {root for root in families.keys() - _daemons if not processes.is_child(root)}
            if not orphans or now - last_write >= GRACE_S:
                _daemons.update(orphans)
                return
        time.sleep(pause := min(1.0, 0.01 + now / 10))
        now += pause
        families = left()


def end_leftovers() -> bool:
    """Name and kill whatever this process has started. True once all of it is gone."""
    if not (left := processes.offspring()):
        return True
    announce_end(left)
    return processes.kill_all(processes.offspring)


def announce_end(pids: set[int], log: int = 2) -> None:
    names = [processes.name(pid) for pid in sorted(pids)[:_MOST_NAMES]]
    more = f" and {len(pids) - len(names)} more" if len(pids) > len(names) else ""
    say(f"ending what the rule left running: {', '.join(names)}{more}", log)


def _writers(
    families: dict[int, set[int]], files: dict[str, str]
) -> Iterator[tuple[int, int, str]]:
    """Family, process and path, for each open file that is one of `files` or lies in one."""
    inodes = {_inode(real): path for real, path in files.items()}  # a container has other names
    for root, family in families.items():
        for pid in family:
            for name, inode in _open_for_writing(pid):
                path = inodes.get(inode)
                while not path and name != (name := os.path.dirname(name)):
                    path = files.get(name)
                if path:
                    yield root, pid, path


def _version(path: str) -> tuple[int, int] | None:
    """It changes when a file is written, or a folder gets an entry. Links are not followed."""
    with suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            return status.st_size, status.st_mtime_ns
    return None


def _inode(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _open_for_writing(pid: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """Regular files only: an output may be /dev/null or a pipe."""
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{number}"
            with suppress(OSError):
                # The link's own mode shows how the file was opened.
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    status = os.stat(link)
                    if stat.S_ISREG(status.st_mode) and status.st_nlink:
                        yield os.readlink(link), (status.st_dev, status.st_ino)
