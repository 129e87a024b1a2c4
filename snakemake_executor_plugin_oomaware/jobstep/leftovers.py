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
_KILL_WAIT_S = 10.0
_MOST_NAMES = 20

_daemons: set[int] = set()  # those that have had their time, so that no later rule waits again


def wait_for_writers(outputs: Iterable[str], logs: Iterable[str] = ()) -> None:
    """Call this when a rule's command has returned. It returns at once if nothing is left.

    It waits while one of the job's processes has an output open for writing, for LOG_WAIT_S if
    it has only a log, and for GRACE_S if it has neither, since it may be about to open one.
    """
    if not (families := processes.families()):
        return
    logs = set(logs)
    output_files, log_files = _Files(set(outputs) - logs), _Files(logs)
    last_output = last_write = began = time.monotonic()
    announced: set[str] = set()
    while families:
        now = time.monotonic()
        everyone = {pid for family in families.values() for pid in family}
        new = {pid for root in families.keys() - _daemons for pid in families[root]}
        if writer := output_files.writer(everyone):
            last_output = last_write = now
        elif now - last_output < LOG_WAIT_S and (writer := log_files.writer(new)):
            last_write = now
        else:
            # A child that is still ours is another rule of the group, at work.
            orphans = {root for root in families.keys() - _daemons if not processes.is_child(root)}
            if not orphans or now - last_write >= GRACE_S:
                _daemons.update(orphans)
                return
        if writer and writer[1] not in announced:
            pid, path = writer
            announced.add(path)
            say(f"waiting for {processes.name(pid)}, which still has {path} open for writing")
        time.sleep(min(1.0, 0.01 + (now - began) / 10))
        families = processes.families()


def end_leftovers(log: int = 2) -> bool:
    """Name and kill whatever this process has started. True once all of it is gone."""
    if not (left := processes.offspring()):
        return True
    announce_end(left, log)
    return processes.kill_all(processes.offspring, _KILL_WAIT_S)


def announce_end(pids: set[int], log: int) -> None:
    names = [processes.name(pid) for pid in sorted(pids)[:_MOST_NAMES]]
    more = f" and {len(pids) - len(names)} more" if len(pids) > len(names) else ""
    say(f"ending what the rule left running: {', '.join(names)}{more}", log)


class _Files:
    """Some files and folders, under whatever name a process has opened them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = {os.path.realpath(path): path for path in paths}

    def writer(self, pids: Iterable[int]) -> tuple[int, str] | None:
        """A process that has one of them open for writing, and which one."""
        inodes = {_inode(real): path for real, path in self._paths.items()}
        for pid in pids if self._paths else ():
            for name, inode in _open_for_writing(pid):
                # In a container the name may differ, but not the inode.
                if path := inodes.get(inode) or self._folder_of(name):
                    return pid, path
        return None

    def _folder_of(self, name: str) -> str | None:
        while name != (name := os.path.dirname(name)):
            if name in self._paths:
                return self._paths[name]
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
