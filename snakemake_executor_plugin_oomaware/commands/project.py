"""Find the runs and the history that a command is about."""

import argparse
import os
import shlex
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import Self

from ..errors import UsageError
from ..model.attempts import AttemptRecord, LiveJob
from ..model.blocked import Blocked
from ..store import chains, history, runs, starts
from ..store.runs import Progress, Run
from . import terminal
from .terminal import Exit

# A run that was started in a read-only folder has left no signpost there.
IF_ELSEWHERE = "If the run works in another folder, name that with -d."
HOW_TO_START = f"Run `snakemake --executor oomaware` first. {IF_ELSEWHERE}"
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
    """A working directory's runs and history. Make a new one to see what has come since."""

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

    @cached_property
    def _files_seen(self) -> dict[str, list[Path]]:
        """Each run's files, and those that it wrote for earlier runs whose jobs it adopted."""
        seen: dict[str, list[Path]] = {}
        for paths in self._files.values():
            for path in paths:
                for run_id in set(path.stem.split(".")):
                    seen.setdefault(run_id, []).append(path)
        return seen

    @cached_property
    def runs(self) -> list[Run]:
        return runs.runs(self.state, self._warn)

    @cached_property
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
        wanted = set(run_ids)
        for chain in self.submitted:
            if not wanted.isdisjoint(own := [run.run_id for run in chain.own(self.runs)]):
                wanted.update(own)
        return [run.run_id for run in self.runs if run.run_id in wanted]

    def run_ids(self) -> list[str]:
        """This project's recorded runs, oldest first. A shared history holds others as well."""
        started_here = [run.run_id for run in self.runs]
        ours = [run_id for run_id in started_here if run_id in self._files]
        if ours or (started_here and not self._history_was_named):
            return ours
        return list(self._files)

    def run_groups(self) -> list[list[str]]:
        """`run_ids` in groups: the runs of one `oomaware submit` together, and any other alone."""
        return self._grouped(self.run_ids())

    @cached_property
    def local_failures(self) -> dict[str, tuple[AttemptRecord, ...]]:
        """By run, the failed jobs of local rules, which history lacks."""
        each = {run.run_id: runs.blocked(self.state, [run.run_id]).local for run in self.runs}
        return {run_id: failed for run_id, failed in each.items() if failed}

    @cached_property
    def explainable(self) -> set[str]:
        """The runs that have seen a job end, if only a local or adopted one, or that still may."""
        unended = (run.run_id for run in self.runs if not run.ended)
        return {*self._files_seen, *self.local_failures, *unended}

    def groups_to_explain(self) -> list[list[str]]:
        """`run_groups`, with the `explainable` runs that have no history of their own."""
        ours = [run.run_id for run in self.runs if run.run_id in self.explainable]
        return self._grouped([*sorted(set(self.run_ids()).difference(ours)), *ours])

    def _grouped(self, run_ids: Iterable[str]) -> list[list[str]]:
        chain_of = {run.run_id: c.job_name for c in self.submitted for run in c.own(self.runs)}
        return [list(ids) for _, ids in groupby(run_ids, lambda r: chain_of.get(r, r))]

    def find_run(self, wanted: str, also: Container[str] = ()) -> str:
        """Any run here or in the history, by its id or by a part that no other id has.

        It must have history, or be one of `also`.
        """
        known = sorted({*self._files, *(run.run_id for run in self.runs)})
        matches = [wanted] if wanted in known else [r for r in known if wanted in r]
        if len(matches) == 1:
            if matches[0] not in self._files and matches[0] not in also:
                self.require_readable_history()
                raise UsageError(f"Run {matches[0]} has no jobs of its own in {self.history}.")
            return matches[0]
        latest = f"The latest are: {', '.join((matches or known)[-5:])}."
        if matches:
            raise UsageError(f"Several runs match '{wanted}'. {latest}")
        remedy = f"{latest} {IF_ELSEWHERE}" if known else HOW_TO_START
        raise UsageError(f"No run in {self.history} matches '{wanted}'. {remedy}")

    def records(self, run_ids: Iterable[str], *, adopted: bool = False) -> list[AttemptRecord]:
        """The records of these runs, with a warning for each file that is closed to this user.

        An `adopted` attempt's cost counts for the run that submitted it, so it comes on request.
        """
        run_ids = list(run_ids)
        for path in self.private_files(run_ids, adopted=adopted):
            self._warn(f"{path} is private to {runs.other_owner(path)}, so its jobs are left out.")
        return list(history.read_files(self._files_of(run_ids, adopted)))

    def private_files(self, run_ids: Iterable[str], *, adopted: bool = False) -> list[Path]:
        return [path for path in self._files_of(run_ids, adopted) if not os.access(path, os.R_OK)]

    def _files_of(self, run_ids: Iterable[str], adopted: bool) -> list[Path]:
        files = self._files_seen if adopted else self._files
        return list(dict.fromkeys(path for run_id in run_ids for path in files.get(run_id, ())))

    def require_readable_history(self) -> None:
        _require_readable(self.history)

    def latest_records(self) -> list[AttemptRecord]:
        """The records of the latest run that has any."""
        return next(filter(None, map(self.records, reversed(self.run_groups()))), [])

    def remembered(self) -> list[AttemptRecord]:
        """This project's records, without those that `oomaware forget` has set aside."""
        return list(history.read_remembered(self.history, self.run_ids()))

    def say_no_history(self) -> Exit:
        self.require_readable_history()
        if self.private_files(self.run_ids()):
            terminal.note(f"No history that you can read in {self.history}.")
        elif self.live_jobs():
            terminal.note("No history yet: no job has ended. Try `oomaware status`.")
        else:
            terminal.note(f"No history in {self.history}. {HOW_TO_START}")
        return Exit.NO
