"""Find the runs and the history that a command is about."""

import argparse
from collections.abc import Iterable
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import Self

from ..errors import UsageError
from ..model.attempts import AttemptRecord, LiveJob
from ..store import chains, history, runs
from ..store.runs import Progress, Run
from . import terminal
from .terminal import Exit

HOW_TO_START = "Run `snakemake --executor oomaware` first, or name its directory with -d."


def add_directory(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-d",
        "--directory",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="the workflow's working directory (default: the current one)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_directory(parser)
    parser.add_argument(
        "--history-dir",
        type=Path,
        metavar="DIR",
        help="the history to use (default: that of the directory's latest run)",
    )


class Project:
    """A working directory's runs and history. Make a new one to see newer history files."""

    def __init__(self, directory: Path, history_dir: Path | None) -> None:
        self.directory = directory.absolute()
        self.state = runs.state_dir(self.directory)
        self._warn = cache(terminal.warn)  # each warning once
        self._history_was_named = bool(history_dir)
        self.history = history_dir or runs.history_dir(self.state, self._warn)

    @classmethod
    def of(cls, args: argparse.Namespace) -> Self:
        for folder in (args.directory, args.history_dir):
            if folder and not folder.is_dir():
                raise UsageError(f"{folder} is not a directory.")
        return cls(args.directory, args.history_dir)

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        return history.files_by_run(self.history)

    def runs(self) -> list[Run]:
        return runs.runs(self.state, self._warn)

    def live_jobs(self) -> list[LiveJob]:
        return runs.live_jobs(self.state, self._warn)

    def progress(self, run: Run) -> Progress | None:
        return runs.progress(self.state, run.run_id, self._warn)

    def run_ids(self) -> list[str]:
        """This project's recorded runs, oldest first. A shared history holds others as well."""
        started_here = [run.run_id for run in self.runs()]
        ours = [run_id for run_id in started_here if run_id in self._files]
        if ours or (started_here and not self._history_was_named):
            return ours
        return list(self._files)

    def run_groups(self) -> list[list[str]]:
        """`run_ids` in groups: the runs of one `oomaware submit` together, and any other alone."""
        found, submitted = self.runs(), chains.started_in(self.directory)
        chain_of = {run.run_id: chain.job_name for chain in submitted for run in chain.own(found)}
        return [list(ids) for _, ids in groupby(self.run_ids(), lambda r: chain_of.get(r, r))]

    def find_run(self, wanted: str) -> str:
        """Any run in the history, by its id or by a part that no other id has."""
        recorded = list(self._files)
        matches = [wanted] if wanted in recorded else [r for r in recorded if wanted in r]
        if len(matches) == 1:
            return matches[0]
        problem = "Several runs match" if matches else f"No run in {self.history} matches"
        latest = ", ".join((matches or recorded)[-5:])
        remedy = f"The latest are: {latest}." if latest else HOW_TO_START
        raise UsageError(f"{problem} '{wanted}'. {remedy}")

    def records(self, run_ids: Iterable[str]) -> list[AttemptRecord]:
        files = (path for run_id in run_ids for path in self._files.get(run_id, ()))
        return list(history.read_files(files))

    def latest_records(self) -> list[AttemptRecord]:
        """The records of the latest run that has any."""
        return next(filter(None, map(self.records, reversed(self.run_groups()))), [])

    def remembered(self) -> list[AttemptRecord]:
        """This project's records, without those that `oomaware forget` has set aside."""
        return list(history.read_remembered(self.history, self.run_ids()))

    def say_no_history(self) -> Exit:
        if self.live_jobs():
            terminal.note("No history yet: no job has ended. Try `oomaware status`.")
        else:
            terminal.note(f"No history in {self.history}. {HOW_TO_START}")
        return Exit.NO
