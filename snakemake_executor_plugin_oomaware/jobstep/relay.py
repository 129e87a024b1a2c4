"""The part of a job's first process that is the same with Snakemake in it and without.

SLURM signals only a step's first process, so a thread passes signals on to the rule. And where
there is no cgroup to read, only a process inside the step can find the rest of it to measure.

It also waits for processes that outlive the rule's shell, such as the filter in
`tool > >(gzip > out)`. The end of the job would kill them, and leave a cut-off output.
"""

import os
import re
import resource
import select
import signal
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from . import nfs, processes
from .cgroup import JobCgroup
from .processes import HOLDER_MARK
from .spool import Ticket, add_note, is_claimed, read_notes, say

_LOG_TAIL_BYTES = 1 << 15
_SAMPLE_S = 1.0
_KILL_WAIT_S = 30.0  # SLURM's default KillWait
_DUPLICATE_S = 1.0  # SLURM and the companion may both deliver one signal

GRACE_S = 2.0
LOG_WAIT_S = 20.0
_MOST_NAMES = 20

_daemons: set[int] = set()  # those that have had their time, so that no later rule waits again

# The holder: a shell that keeps a container alive until the rule's last writer is done.
# With the trap it outlives a SIGTERM, and so does a tool that is saving its work.
_HOLDER = (
    f': {HOLDER_MARK}; trap : TERM; "$0" -c "$1" 8>&- 9<&-; code=$?; '
    "{ echo $code >&8 && read -r _ <&9; } 2>/dev/null; exit $code"
)


class Relay:
    def __init__(self, claim: str, notes: str, ticket: Ticket) -> None:
        self._claim, self._notes, self._ticket = claim, notes, ticket
        self._tree_peak_mb = 0.0
        self._terminated = False

    def start(self) -> None:
        processes.mark_offspring()
        # Signals reach the pipe whichever handler is set, also once Snakemake sets its own.
        threading.Thread(target=self._relay, args=(processes.listen(),), daemon=True).start()
        add_note(self._notes, pid=os.getpid())

    def is_stopped(self, *, failed: bool = False) -> bool:
        """Whether the job got SIGTERM or lost its claim.

        Then it must remove and mark nothing: the files may be a later run's by now.
        If the notes went with the claim, the spool was deleted and nobody cancelled. Then the
        job may still succeed.
        """
        claimed, notes = is_claimed(self._claim), read_notes(self._notes)
        withdrawn = not claimed and (failed or bool(notes.pid))
        return self._terminated or any(notes.terminated) or withdrawn

    def note_failure(self, exit_code: int | None, logs: Sequence[str]) -> None:
        """Note the exit code and the ends of the rule's logs, which only this node may see."""
        if exit_code:
            add_note(self._notes, rule_exit_code=exit_code)
        wait_for_writers((), logs)
        nfs.renew(logs)
        for path in filter(os.path.isfile, logs):
            with suppress(OSError), open(path, "rb") as file:
                file.seek(max(0, os.path.getsize(path) - _LOG_TAIL_BYTES))
                add_note(self._notes, log_tail=file.read(_LOG_TAIL_BYTES).decode(errors="replace"))

    def finish(self, *, succeeded: bool) -> None:
        """Wait for what is still being written, end the remaining processes, and report."""
        # SIGTERM ends a rule's shell at once, while its tool may still be saving its work.
        deadline = time.monotonic() + _KILL_WAIT_S
        while self._terminated and time.monotonic() < deadline and processes.offspring():
            time.sleep(0.1)
        if not self._terminated:
            wait_for_writers(self._ticket.written if succeeded else (), self._ticket.logs)
        end_leftovers()
        own = resource.getrusage(resource.RUSAGE_SELF)
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        peak_mb = processes.needed_mb(os.getpid())
        if children.ru_maxrss > own.ru_maxrss:  # below that, it is our own size before exec
            peak_mb += children.ru_maxrss / 1024
        cpu_s = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        peak_mb = max(peak_mb, self._tree_peak_mb)
        add_note(self._notes, succeeded=succeeded, peak_mb=peak_mb, cpu_s=cpu_s)

    def _relay(self, signals: int) -> None:
        last_seen: dict[int, float] = {}
        pause = None if JobCgroup.find() else _SAMPLE_S
        while True:
            if not select.select([signals], [], [], pause)[0]:
                tree = {os.getpid(), *processes.descendants(os.getpid())}
                self._tree_peak_mb = max(self._tree_peak_mb, sum(map(processes.needed_mb, tree)))
                continue
            for number in set(os.read(signals, 64)) & set(processes.PASSED_ON):
                if time.monotonic() - last_seen.get(number, -_DUPLICATE_S) >= _DUPLICATE_S:
                    last_seen[number] = time.monotonic()
                    if number == signal.SIGTERM:
                        self._terminate()
                    else:
                        _pass_on(number)

    def _terminate(self) -> None:
        self._terminated = True
        add_note(self._notes, terminated=True)  # the companion may not have been sent it
        everyone = processes.offspring()  # where SLURM signals all, the shell may be gone already
        if not everyone:  # the rule is a `run:` block in this process, or has yet to start
            os._exit(128 + signal.SIGTERM)
        for pid in processes.without_containers(everyone) or everyone:
            processes.send(pid, signal.SIGTERM)


def _pass_on(number: int) -> None:
    """Signal only the processes with a handler, if there are any: it would kill their shell."""
    everyone = processes.without_containers(processes.descendants(os.getpid()))
    expecting = {pid for pid in everyone if processes.handles(pid, number)}
    # Such a shell may be the only one that does handle it, with a trap in a script's file.
    expecting = {
        pid for pid in expecting if not processes.only_traps_exit(pid, number)
    } or expecting
    for pid in expecting or everyone:
        processes.send(pid, number)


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


def with_holder(command: str, image: str) -> str:
    """Put our shell first in Snakemake's `singularity exec ... IMAGE SHELL -c '...'`.

    A command for a shell with another syntax is returned as it is.
    """
    start = rf" {re.escape(image)} (sh|ash|bash|dash|ksh|zsh) -c (?=')"
    return re.sub(start, lambda found: f"{found[0]}'{_HOLDER}' {found[1]} ", command, count=1)


def has_holder(command: str) -> bool:
    return _HOLDER in command


@contextmanager
def holding_container(outputs: Sequence[str], logs: Sequence[str]) -> Iterator[str]:
    """Answer the holders of one rule. Yields the text to put before each command that has one."""
    (ends, their_ends), (their_releases, releases) = os.pipe(), os.pipe()

    def answer() -> None:
        with suppress(OSError), open(ends, "rb") as codes, open(releases, "wb", 0) as release:
            for code in codes:
                wait_for_writers(outputs if code == b"0\n" else (), logs, only_orphans=True)
                release.write(b"\n")

    threading.Thread(target=answer, daemon=True).start()
    own = f"/proc/{os.getpid()}/fd"  # Snakemake lets a command inherit no open files
    try:
        yield f"exec 8>{own}/{their_ends} 9<{own}/{their_releases}; "
    finally:
        os.close(their_ends)
        os.close(their_releases)
