"""The jobs' SLURM logs: where they go, how much of them is read, and which are deleted."""

import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..jobstep import nfs
from ..jobstep.spool import RUN_MARK, owner_only, remove
from ..model.attempts import Identity

TAIL_BYTES = 256 << 10
LEDGER = "logs.txt"
_LONGEST_NAME = 200  # bytes; file systems allow 255


@dataclass
class Logs:
    """A run's job logs. Only those listed in a run's ledger are deleted for their age."""

    root: Path
    run_dir: Path
    keep_successful: bool
    max_age_days: int
    _emptied: set[str] = field(default_factory=set)

    def folder(self, job: Identity, group: str | None) -> str:
        if group:
            return str(self.root / _file_name(f"group_{group}"))
        return str(
            self.root
            / _file_name(f"rule_{job.rule}")
            / _file_name("_".join(job.wildcards.values()))
        )

    def keep(self, path: str) -> None:
        with suppress(OSError), open(self.run_dir / LEDGER, "ab", opener=owner_only) as ledger:
            ledger.write(os.fsencode(path) + b"\0")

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
            self._emptied.add(os.path.dirname(path))

    def delete_old(self, run_dirs: Iterable[Path]) -> None:
        if self.max_age_days > 0 and not self.keep_successful:
            for run_dir in run_dirs:
                with suppress(OSError):
                    self._sweep(run_dir / LEDGER, before=time.time() - self.max_age_days * 86400)

    def remove_empty_folders(self) -> None:
        """Remove the per-job log folders that this run has emptied."""
        for folder in self._emptied:
            if Path(folder).parent.parent == self.root:
                with suppress(OSError):
                    os.rmdir(folder)

    def _sweep(self, ledger: Path, before: float) -> None:
        young = False
        for path in filter(None, os.fsdecode(ledger.read_bytes()).split("\0")):
            with suppress(FileNotFoundError):
                if os.lstat(path).st_mtime >= before:
                    young = True
                elif remove(path):
                    self._emptied.add(os.path.dirname(path))
        if not young:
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


def _file_name(text: str) -> str:
    name = re.sub(r"[/\\\x00-\x1f]", "_", text)
    if name in (".", ".."):
        return name.replace(".", "_")
    encoded = os.fsencode(name)
    if len(encoded) <= _LONGEST_NAME:
        return name
    start = encoded[: _LONGEST_NAME - 13].decode(errors="ignore")
    return f"{start}_{hashlib.sha256(encoded).hexdigest()[:12]}"
