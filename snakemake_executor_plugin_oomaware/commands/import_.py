"""`oomaware import`: start the history from benchmark files or from SLURM's accounting."""

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..errors import UsageError
from ..model.attempts import AttemptRecord, Cause, by_rule
from ..model.text import duration, megabytes
from ..sizing import imports
from ..sizing.imports import read_benchmark
from ..slurm.answers import split_id
from ..slurm.client import CommandError, Commands
from ..slurm.past_jobs import past_jobs
from ..store import history, runs, starts
from ..store.journal import Journal
from ..units import counted
from . import terminal
from .terminal import Exit, Subparsers, add_command

if TYPE_CHECKING:
    from ..adapter.loading import JobLookup

_SINCE = "now-90days"


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "import",
        run,
        summary="learn sizes from benchmark files or from past SLURM jobs",
        description="Add earlier measurements to the history, so that the first run is sized by "
        "them: the workflow's benchmark files, or the jobs that the slurm executor ran for it. "
        "After -- come the options that you give Snakemake. Nothing is run or locked.",
        example="oomaware import benchmarks -- --profile cluster\n"
        "oomaware import sacct --since 2026-01-01 -- --configfile config.yaml",
        snakemake_options=True,
    )
    parser.add_argument("source", choices=("benchmarks", "sacct"))
    sacct = parser.add_argument_group("options for sacct")
    sacct.add_argument("--since", metavar="TIME", help=f"as sacct takes it (default: {_SINCE})")
    sacct.add_argument("--clusters", metavar="NAMES", help="instead of the local cluster")
    sacct.add_argument(
        "--from",
        dest="folders",
        action="append",
        default=[],
        type=os.path.realpath,
        metavar="DIR",
        help="also take the jobs that ran in this directory; may be repeated",
    )


def run(args: argparse.Namespace) -> int:
    from ..adapter.loading import inspect_workflow

    if args.source != "sacct" and (args.since or args.clusters or args.folders):
        raise UsageError("--since, --clusters and --from are for `oomaware import sacct`.")
    options = ["--ignore-incomplete", *args.snakemake]
    found, new, folder = inspect_workflow(options, partial(_import, args, Path.cwd()))
    if not found:
        terminal.note(
            "Nothing to import: no job of this workflow has a readable benchmark file."
            if args.source == "benchmarks"
            else f"Nothing to import: sacct has no job of this workflow since "
            f"{args.since or _SINCE} that succeeded or ran out of memory or time."
        )
        return Exit.NO
    known = f"; {found - len(new)} already known" if len(new) < found else ""
    terminal.say(f"Imported {counted(len(new), 'record')} into {folder}{known}.")
    if new:
        terminal.say()
        rows = [_imported_row(rule, records) for rule, records in sorted(by_rule(new).items())]
        terminal.table(("rule", "succeeded", "ran out", "max peak", "max time"), rows)
    return Exit.OK


def _import(
    args: argparse.Namespace, cwd: Path, workflow: Any
) -> tuple[int, list[AttemptRecord], Path]:
    """Write the new records. Return how many were found, the new ones, and the history folder."""
    from ..adapter.loading import JobLookup
    from ..adapter.workflow import WorkflowView

    view, lookup = WorkflowView(workflow), JobLookup(workflow)
    state = runs.state_dir(view.workdir)
    folder = runs.history_for(workflow.executor_settings.history_dir, view.start_dir, state)
    run_id = runs.new_run_id() + imports.IMPORT_RUN_SUFFIX
    if args.source == "benchmarks":
        found = list(_benchmarks(lookup, run_id, str(view.workdir)))
    else:
        ours = {
            os.path.realpath(each): str(view.workdir) for each in (view.start_dir, view.workdir)
        }
        projects = {folder: folder for folder in args.folders} | ours
        found = list(_from_sacct(args, lookup, run_id, projects))
    if new := imports.not_yet_known(imports.credible(found), history.read_records(folder)):
        runs.end(state, begun := runs.begin(state, run_id, folder))
        starts.leave_signpost(cwd, starts.Start(begun.started, run_id, view.workdir))
        Journal(runs.run_dir(state, run_id)).remove_if_done()
        writer = history.History(folder, run_id, partial(_cannot_write, folder))
        spec = cache(lookup.spec)
        for record in new:
            writer.append(imports.with_rule(record, spec(record.job.rule)))
    return len(found), new, folder


def _benchmarks(lookup: "JobLookup", run_id: str, project: str) -> Iterator[AttemptRecord]:
    for path, job in lookup.benchmarks():
        try:
            yield imports.from_benchmark(read_benchmark(path), job, run_id, project)
        except OSError as error:
            terminal.warn(f"{path} is skipped: {error.strerror}.")
        except UnicodeError:
            terminal.warn(f"{path} is skipped: it is not text in UTF-8.")
        except ValueError as error:
            terminal.warn(f"{path} is skipped: {error}.")


def _from_sacct(
    args: argparse.Namespace, lookup: "JobLookup", run_id: str, projects: dict[str, str]
) -> Iterator[AttemptRecord]:
    """Records of the past jobs in sacct. `projects` maps each wanted folder to its project."""
    try:
        jobs = past_jobs(Commands(), args.since or _SINCE, args.clusters)
    except CommandError as error:
        raise UsageError(
            f"{error}. If the range is too long for this site, give --since. Without accounting, "
            "try `oomaware import benchmarks`."
        ) from error
    real_path = cache(os.path.realpath)
    elsewhere: Counter[str] = Counter()
    unnamed = 0
    for past in jobs:
        project = projects.get(real_path(past.workdir)) if past.workdir else None
        job = lookup.by_comment(past.comment, past.slurm_id if split_id(past.slurm_id)[1] else "")
        if job is None:
            unnamed += project is not None
        elif project is None:
            elsewhere[past.workdir] += 1
        elif record := imports.from_sacct(past, job, run_id, project):
            yield record
    if unnamed:
        terminal.note(f"Left out {counted(unnamed, 'job')} whose comment names none of the rules.")
    for folder, count in elsewhere.most_common(3):
        terminal.note(f"Left out {counted(count, 'job')} that ran in {folder}; see --from.")


def _cannot_write(folder: Path, warning: str) -> NoReturn:
    raise UsageError(f"Can't write to {folder}. Choose another with --oomaware-history-dir.")


def _imported_row(rule: str, records: Sequence[AttemptRecord]) -> list[str]:
    successes = [record for record in records if record.outcome is Cause.SUCCESS]
    return [
        rule,
        str(len(successes)),
        str(len(records) - len(successes)),
        megabytes(max((r.peak_mb for r in successes if r.peak_mb), default=None)),
        duration(max((r.wall_s or 0 for r in successes), default=None)),
    ]
