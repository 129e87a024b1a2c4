"""One run's access to history. Nothing that goes wrong here stops a workflow."""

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
        self._maybe_torn: set[Path] = set()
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
        try:
            for record in recall(self._folder):
                learner.observe(record)
        except OSError as error:
            self._warn(f"Can't read the history in {self._folder}: {error}. Going on without it.")
        return learner

    def close(self) -> None:
        """Wait for a record that another thread is writing. No file stays open between records."""
        with self._writing:
            pass

    def _write(self, path: Path, line: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            fresh_start = b"\n" if path in self._maybe_torn else b""
            self._maybe_torn.add(path)
            file.write(fresh_start + line)
        self._maybe_torn.remove(path)

    def _warn_once(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            self._warn(
                f"Can't write history to {self._folder}: {error}. The workflow goes on, but later "
                "runs won't learn from it. Choose another folder with --oomaware-history-dir."
            )
