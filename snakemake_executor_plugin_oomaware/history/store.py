"""One run's access to history. Nothing that goes wrong here stops a workflow."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from ..model import Record
from ..policy.learn import Learner
from .files import file_name
from .lines import encode
from .recall import recall


class History:
    """Appends this run's records, and reads what other runs taught."""

    def __init__(self, folder: Path, run_id: str, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._run_id = run_id
        self._warn = warn
        self._warned = False
        self._writing = threading.Lock()  # between this run's threads; files are never locked

    def append(self, record: Record) -> None:
        """Write one line. The file is closed each time, which shows it to other NFS clients."""
        path = self._folder / file_name(record.run_id, self._run_id)
        with self._writing:
            try:
                self._write(path, encode(record))
            except (OSError, ValueError, TypeError) as error:
                self._warn_once(error)

    def lessons(self) -> Learner:
        """What earlier and concurrent runs have taught so far."""
        learner = Learner()
        for record, typical in recall(self._folder):
            learner.observe(record, typical=typical)
        return learner

    def close(self) -> None:
        """Wait for a record that another thread is writing. No file stays open between records."""
        with self._writing:
            pass

    def _write(self, path: Path, line: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with path.open("ab+") as file:
            size = file.tell()
            torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if torn else line)

    def _warn_once(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            self._warn(
                f"Can't write history to {self._folder}: {error}. The workflow goes on, but later "
                "runs won't learn from it. Choose another folder with --oomaware-history-dir."
            )
