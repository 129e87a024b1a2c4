"""The files of a history folder.

`RUN.jsonl` is written by the run RUN. What a later run records on RUN's behalf goes to
`RUN.LATER.jsonl`. So each file has one writer, and its name says which run it is about.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...model.attempts import AttemptRecord
from .lines import decode

_SUFFIX = ".jsonl"
_LONGEST_LINE = 1 << 22  # a damaged file may hold gigabytes without a line break


def file_name(run_id: str, writer: str) -> str:
    return f"{run_id}{_SUFFIX}" if run_id == writer else f"{run_id}.{writer}{_SUFFIX}"


def record_files(folder: Path) -> list[Path]:
    """The folder's files of records, oldest first."""
    return sorted(files_in(folder, _SUFFIX), key=lambda path: path.name.split(".")[:-1])


def files_in(folder: Path, suffix: str) -> list[Path]:
    """The plain, visible files with this suffix; none if the folder can't be listed."""
    try:
        with os.scandir(folder) as entries:
            names = [e.name for e in entries if e.name.endswith(suffix) and e.is_file()]
    except OSError:
        return []
    return [folder / name for name in names if not name.startswith(".")]


def files_by_run(folder: Path) -> dict[str, list[Path]]:
    """The runs that have records, oldest first, from one listing."""
    runs: dict[str, list[Path]] = {}
    for path in record_files(folder):
        runs.setdefault(path.name.partition(".")[0], []).append(path)
    return runs


def run_ids(folder: Path) -> list[str]:
    return list(files_by_run(folder))


def read_records(folder: Path, run_id: str | None = None) -> Iterator[AttemptRecord]:
    """The records of one run or of all."""
    return read_files(files_by_run(folder).get(run_id, []) if run_id else record_files(folder))


def read_files(paths: Iterable[Path]) -> Iterator[AttemptRecord]:
    """The records in these files, in order, without the damaged ones."""
    for path in paths:
        yield from filter(None, map(decode, read_lines(path)))


def read_lines(path: Path) -> Iterator[bytes]:
    """The lines of a file, as far as it can be read."""
    with suppress(OSError), path.open("rb", buffering=1 << 16) as file:
        yield from iter(partial(file.readline, _LONGEST_LINE), b"")


def read_lines_at(path: Path, offsets: Iterable[int]) -> Iterator[bytes]:
    """The lines that start at these offsets, as far as the file can be read."""
    with suppress(OSError), path.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            yield file.readline(_LONGEST_LINE)
