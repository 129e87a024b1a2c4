"""One run's access to history. Nothing that goes wrong here stops a workflow."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ...model.attempts import AttemptRecord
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

    def append(self, record: AttemptRecord) -> None:
        """Write one line. The file is closed each time, which shows it to other NFS clients."""
        path = self._folder / file_name(record.run_id, self._run_id)
        try:
            self._write(path, encode(record))
        except (OSError, ValueError, TypeError) as error:
            self._warn_once(error)

    def recall(self) -> Iterator[tuple[AttemptRecord, bool]]:
        """The records to learn from, oldest first, each with whether it is typical of its rule."""
        return recall(self._folder)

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
