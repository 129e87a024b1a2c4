"""The jobs' SLURM logs: how much of them is read, and which logs and folders are deleted."""

import itertools
import os
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..jobstep import nfs
from ..jobstep.spool import RUN_MARK, owner_only, remove
from ..model.attempts import Identity
from .log_layout import LogLayout

TAIL_BYTES = 256 << 10
LEDGER = "logs.txt"


@dataclass
class Logs:
    """A run's job logs. Only those listed in a run's ledger are deleted for their age.

    A layout with fields may lead among the user's own folders. So the ledger also lists those
    that were made for logs, each with a slash at its end, and no other is removed.
    """

    layout: LogLayout
    run_dir: Path
    keep_successful: bool
    max_age_days: int
    _emptied: set[Path] = field(default_factory=set)
    _made: set[Path] = field(default_factory=set)
    _shared: set[Path] = field(default_factory=set)  # by the jobs of a rule of this run

    @property
    def root(self) -> Path:
        return self.layout.root

    def folder(self, job: Identity, group: str | None, *, in_pack: bool = False) -> str:
        """The folder for the log of a job that is about to be submitted."""
        folder = self.layout.folder_in_pack(job) if in_pack else self.layout.folder(job, group)
        if self.layout.names:
            self._made.update(self._missing(folder))
        return str(folder)

    def shared_folder(self, job: Identity) -> str:
        """Where the rule's arrays log until each task moves its log.

        "" if that is not writable, or on another file system than the job's own folder.
        """
        shared = self.layout.shared_folder(job.rule)
        if self.layout.names and shared not in self._shared:
            self._shared.add(shared)
            self._made.update(self._missing(shared))
            self._list(self._made_for(shared))
        if self.layout.names and os.path.exists(shared):
            own = self.layout.folder(job)
            there = next(filter(os.path.exists, (own, *own.parents)))
            if not os.access(shared, os.W_OK) or there.stat().st_dev != shared.stat().st_dev:
                return ""
        return str(shared)

    def keep(self, path: str) -> None:
        """Have a log, if there is one, deleted once it is old. It need not exist yet."""
        if path:
            self._list([path, *self._made_for(Path(path).parent)])

    def save_tail(self, text: str) -> str:
        """Save the end of a rule's log for its owner alone. Return the file, or "" on an error."""
        try:
            descriptor, path = tempfile.mkstemp(".txt", "log-tail-", self.run_dir)
            self.keep(path)
            with open(descriptor, "w", encoding="utf-8", errors="replace") as file:
                file.write(text)
        except OSError:
            return ""
        return path

    def succeeded(self, path: str) -> None:
        if self.keep_successful:
            self.keep(path)
        elif remove(path):
            self._emptied.add(Path(path).parent)

    def delete_old(self, run_dirs: Iterable[Path]) -> None:
        if self.max_age_days > 0 and not self.keep_successful:
            for run_dir in run_dirs:
                with suppress(OSError):
                    self._sweep(run_dir / LEDGER, before=time.time() - self.max_age_days * 86400)

    def remove_empty_folders(self) -> None:
        """Remove the log folders that this run has emptied, but not those of its rules."""
        for emptied in sorted(self._emptied, reverse=True):
            for folder in (emptied, *emptied.parents):
                ours = folder in self._made or self.layout.is_per_job(folder)
                if not ours or folder in self._shared:
                    break
                with suppress(OSError):
                    folder.rmdir()

    def _missing(self, folder: Path) -> Iterable[Path]:
        return itertools.takewhile(
            lambda each: each != self.root and not os.path.lexists(each), (folder, *folder.parents)
        )

    def _made_for(self, folder: Path) -> list[str]:
        return [f"{each}/" for each in (folder, *folder.parents) if each in self._made]

    def _list(self, paths: list[str]) -> None:
        with suppress(OSError), open(self.run_dir / LEDGER, "ab", opener=owner_only) as ledger:
            ledger.write(b"".join(os.fsencode(path) + b"\0" for path in paths))

    def _sweep(self, ledger: Path, before: float) -> None:
        paths = list(filter(None, os.fsdecode(ledger.read_bytes()).split("\0")))
        folders = {Path(path) for path in paths if path.endswith("/")}
        self._made |= folders
        young = ledger.stat().st_mtime >= before  # so what it lists may be yet to come
        for path in (path for path in paths if not path.endswith("/")):
            with suppress(FileNotFoundError):
                if os.lstat(path).st_mtime >= before:
                    young = True
                elif remove(path):
                    self._emptied.add(Path(path).parent)
        if not young:
            self._emptied |= folders
            ledger.unlink()


def unstage(staged: str, final: str, job_name: str) -> None:
    """Give an array task's log its final name, in case its companion never ran to do so."""
    if not os.path.basename(staged).startswith(f".{job_name}."):
        return  # none, or a damaged record
    nfs.reopen(os.path.dirname(staged))
    if os.path.islink(staged):
        remove(staged)
    elif final:
        with suppress(OSError):
            os.rename(staged, final)


def tail(path: str) -> str:
    """The end of a regular file of any size or encoding; empty if there is none."""
    nfs.renew([path])
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES))
                # Without its NULs, the ASCII in UTF-16 reads as ASCII.
                return file.read(TAIL_BYTES).replace(b"\0", b"").decode(errors="replace")
    return ""


def latest_run(text: str) -> str:
    """The part of a log that the job's last start wrote. A requeued job appends to its log."""
    return text.rpartition(RUN_MARK)[2]
