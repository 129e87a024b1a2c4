"""Find the runs and the history that a command is about."""

import argparse
import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Self

from ..errors import UsageError
from ..model.attempts import AttemptRecord, LiveJob
from ..model.blocked import Blocked
from ..sizing.imports import is_import
from ..store import chains, history, runs, starts
from ..store.runs import Progress, Run
from . import terminal
from .terminal import Exit

HOW_TO_START = "Run `snakemake --executor oomaware` first, or name its directory with -d."
_MOST_FOLDERS = 3


def add_directory(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-d",
        "--directory",
        type=Path,
        metavar="DIR",
        help="where the workflow was started, or where it works (default: the current folder)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_directory(parser)
    parser.add_argument(
        "--history-dir",
        type=Path,
        metavar="DIR",
        help="the history to use (default: that of the directory's latest run)",
    )


def named_folder(args: argparse.Namespace) -> Path:
    """The folder of -d, or else the current one. Raises an error if it is closed to this user."""
    folder: Path = args.directory or Path()
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a directory.")
    _require_readable(runs.state_dir(folder.resolve()) / "runs")
    return folder.resolve()


def _require_readable(folder: Path) -> None:
    """A folder that is closed to this user must not pass for an empty one."""
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.scandir(folder).close()
    except PermissionError:
        owner = next(filter(None, map(runs.other_owner, (folder, *folder.parents))), "its owner")
        raise UsageError(f"Can't read {folder}: {owner} has not opened it to you.") from None


def _choose_workdir(folder: Path, args: argparse.Namespace) -> Path:
    """That of the run that --run names; else the folder of -d, if it has runs; else the latest."""
    found, wanted = starts.starts(folder), getattr(args, "run_id", None)
    if named := [start for start in found if wanted and wanted in start.name]:
        return named[-1].workdir
    workdirs = [start.workdir for start in found] or [folder]
    chosen = folder if args.directory and folder in workdirs else workdirs[-1]
    if others := list(dict.fromkeys(each for each in reversed(workdirs) if each != chosen)):
        choices = ", ".join(f"-d {shlex.quote(str(each))}" for each in others[:_MOST_FOLDERS])
        more = ", ..." * (len(others) > _MOST_FOLDERS)
        terminal.note(f"This is about {chosen}. For other runs started here: {choices}{more}")
    return chosen


class Project:
    """A working directory's runs and history. Make a new one to see newer history files."""

    def __init__(self, origin: Path, directory: Path, history_dir: Path | None) -> None:
        self.origin = origin  # the folder that the user asks about, where a run may have started
        self.directory = directory
        self.state = runs.state_dir(self.directory)
        self._warn = cache(terminal.warn)  # each warning once
        self._history_was_named = bool(history_dir)
        self.history = history_dir or runs.history_dir(self.state, self._warn)

    @classmethod
    def of(cls, args: argparse.Namespace) -> Self:
        origin = named_folder(args)
        if args.history_dir and not args.history_dir.is_dir():
            raise UsageError(f"{args.history_dir} is not a directory.")
        directory = _choose_workdir(origin, args)
        _require_readable(runs.state_dir(directory) / "runs")
        return cls(origin, directory, args.history_dir)

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        return history.files_by_run(self.history)

    def runs(self) -> list[Run]:
        return runs.runs(self.state, self._warn)

    def submitted(self) -> list[chains.Chain]:
        """Each `oomaware submit`, oldest first, also one that has yet to read its `workdir:`."""
        unread = (c for c in chains.started_in(self.origin) if c.workdir.resolve() == self.origin)
        found = {chain.job_name: chain for chain in (*unread, *chains.started_in(self.directory))}
        return sorted(found.values(), key=lambda chain: chain.began)

    def other_owner(self, run: Run) -> str:
        return runs.other_owner(runs.run_dir(self.state, run.run_id))

    def live_jobs(self) -> list[LiveJob]:
        return runs.live_jobs(self.state, self._warn)

    def progress(self, run: Run) -> Progress | None:
        return runs.progress(self.state, run.run_id, self._warn)

    def blocked(self, run_ids: Iterable[str]) -> Blocked:
        """What these runs' failures kept from running. The last controller may have no records."""
        return runs.blocked(self.state, self._with_its_chain(run_ids))

    def _with_its_chain(self, run_ids: Iterable[str]) -> list[str]:
        wanted, found = set(run_ids), self.runs()
        for chain in self.submitted():
            if not wanted.isdisjoint(own := [run.run_id for run in chain.own(found)]):
                wanted.update(own)
        return [run.run_id for run in found if run.run_id in wanted]

    def run_ids(self) -> list[str]:
        """This project's recorded runs, oldest first. A shared history holds others as well."""
        started_here = [run.run_id for run in self.runs()]
        ours = [run_id for run_id in started_here if run_id in self._files]
        if ours or (started_here and not self._history_was_named):
            return ours
        return list(self._files)

    def latest_to_explain(self) -> list[str]:
        """The latest of `run_groups` but for imports, or a later run whose local rule failed."""
        latest = next((ids for ids in reversed(self.run_groups()) if not is_import(ids[0])), [])
        later = takewhile(lambda run: run.run_id not in latest, reversed(self.runs()))
        failed = (run.run_id for run in later if runs.blocked(self.state, [run.run_id]).local)
        return self._with_its_chain(islice(failed, 1)) or latest

    def run_groups(self) -> list[list[str]]:
        """`run_ids` in groups: the runs of one `oomaware submit` together, and any other alone."""
        found, submitted = self.runs(), self.submitted()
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
        """The records of these runs, with a warning for each file that is closed to this user."""
        run_ids = list(run_ids)
        for path in self.private_files(run_ids):
            self._warn(f"{path} is private to {runs.other_owner(path)}, so its jobs are left out.")
        return list(history.read_files(self._files_of(run_ids)))

    def private_files(self, run_ids: Iterable[str]) -> list[Path]:
        return [path for path in self._files_of(run_ids) if not os.access(path, os.R_OK)]

    def _files_of(self, run_ids: Iterable[str]) -> list[Path]:
        return [path for run_id in run_ids for path in self._files.get(run_id, ())]

    def latest_records(self) -> list[AttemptRecord]:
        """The records of the latest run that has any."""
        return next(filter(None, map(self.records, reversed(self.run_groups()))), [])

    def remembered(self) -> list[AttemptRecord]:
        """This project's records, without those that `oomaware forget` has set aside."""
        return list(history.read_remembered(self.history, self.run_ids()))

    def say_no_history(self) -> Exit:
        _require_readable(self.history)
        if self.private_files(self.run_ids()):
            terminal.note(f"No history that you can read in {self.history}.")
        elif self.live_jobs():
            terminal.note("No history yet: no job has ended. Try `oomaware status`.")
        else:
            terminal.note(f"No history in {self.history}. {HOW_TO_START}")
        return Exit.NO
