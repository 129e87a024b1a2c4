"""`oomaware status`: how a run is going, from the files that it and its jobs write."""

import argparse
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from ..model.attempts import AttemptRecord, Cause, LiveJob
from ..model.text import MISSING, duration, ending_name, megabytes, moment, percent, shorten
from ..reports.failures import final_failures, short_cause
from ..sizing.imports import is_import
from ..store import chains, runs
from ..store.runs import Progress, Run
from ..units import counted
from . import project, terminal
from .terminal import Exit, Styled, Subparsers, add_command

_REFRESH_S = 2
_JOB_SILENT_AFTER_S = 120  # allows for a shared file system's caches
_MOST_FAILURES = 3
_NOT_RETRIED = (Cause.SUCCESS, Cause.CANCELLED)  # even where `gave_up` is not set
_LINES_BESIDES_JOBS = 16
_JOB_HEADERS = (
    *("job", "SLURM id", "attempt", "granted", "in use", "of limit", "peak"),
    *("time", "of limit", "state"),
)


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "status",
        run,
        summary="show how the run is going",
        description="Show how many jobs are done and which have failed, why jobs are pending, "
        "and how close each running job is to its memory and time limits. If the run has died, "
        "show how to resume it. It reads files only and asks SLURM nothing.",
        example="oomaware status --watch",
    )
    parser.add_argument(
        "--watch", action="store_true", help=f"refresh every {_REFRESH_S} seconds, until Ctrl-C"
    )
    project.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.watch:
        _watch(args)
    return _print_status(project.Project.of(args), limit=None)


def _watch(args: argparse.Namespace) -> NoReturn:
    while True:
        terminal.clear()
        rows = max(3, shutil.get_terminal_size().lines - _LINES_BESIDES_JOBS)
        _print_status(project.Project.of(args), limit=rows if terminal.is_interactive() else None)
        print(end="", flush=True)
        time.sleep(_REFRESH_S)


def _print_status(here: project.Project, limit: int | None) -> Exit:
    found = [run for run in here.runs if not is_import(run.run_id)]
    latest, jobs = found[-1] if found else None, here.live_jobs()
    chain = _last_submitted(here, latest)
    if not (latest or jobs or chain):
        terminal.note(f"No history of a run in {here.state}. {project.HOW_TO_START}")
        return Exit.NO
    progress = None
    if latest:
        together = chain.own(found) if chain and chain.own([latest]) else [latest]
        progress = _total_progress([here.progress(run) for run in together])
        run_ids = [run.run_id for run in together]
        records = [*here.records(run_ids, adopted=True), *here.blocked(run_ids).local]
        _print_run(latest, progress, records, here.other_owner(latest))
        if here.directory != here.origin:
            terminal.say(f"  Working directory: {here.directory}")
    if jobs:
        _print_jobs(jobs, progress.reasons if progress else {}, limit)
    elif latest and not latest.host:
        terminal.say("Whether it has live jobs is unknown.")
    elif latest and runs.is_over(latest):
        terminal.say("No live jobs; see `oomaware report`.")
    else:
        terminal.say("No live jobs at the moment.")
    if chain:
        at_work = latest and not runs.is_over(latest) and not _silent_s(progress)
        _print_controller(chain, at_work=bool(at_work))
    if latest and (not chain or chain.has_ended) and not runs.is_copied(latest, here.state):
        _print_how_to_resume(latest, progress, jobs, here.other_owner(latest))
    return Exit.OK


def _last_submitted(here: project.Project, latest: Run | None) -> chains.Chain | None:
    """The latest `oomaware submit`, unless it has ended and Snakemake was run by hand since."""
    chain = next(reversed(here.submitted), None)
    if chain and chain.has_ended and latest and latest.started > chain.began:
        return chain if chain.own([latest]) else None
    return chain


def _total_progress(each: Sequence[Progress | None]) -> Progress | None:
    """Add up the controllers' progress. Each counts only the jobs that earlier ones left."""
    if (last := each[-1]) is None:
        return None
    done, total = 0, 0
    for progress in filter(None, each):
        total = max(total, done + progress.total)
        done = total - (progress.total - progress.done)
    return replace(last, done=done, total=total)


def _silent_s(progress: Progress | None) -> float:
    """Seconds since the run last wrote its progress, or 0 if that is too short to worry about."""
    silent_s = time.time() - progress.written if progress else 0
    return silent_s if silent_s > runs.SILENT_AFTER_S else 0


def _print_run(
    run: Run, progress: Progress | None, records: Sequence[AttemptRecord], owner: str
) -> None:
    failed = final_failures(records) if progress or run.ended else []
    if progress:
        counts = f"{progress.done} of {counted(progress.total, 'job')} done"
    elif run.host or records:
        counts = f"{counted(sum(r.outcome is Cause.SUCCESS for r in records), 'job')} done"
    else:
        counts = "progress unknown, as its records can't be read"
    failures = max(len(failed), progress.failed if progress else 0)
    started = f"started {moment(run.started)}" if run.started else "start unknown"
    when = f"ended {moment(run.ended)}" if run.ended else started
    whose = f" of {owner}" if owner else ""
    failures_text = Styled(f", {failures} failed", "red") if failures else ""
    terminal.say(f"Run {run.run_id}{whose}, {when}: ", Styled(counts, "bold"), failures_text)
    for record in failed[-_MOST_FAILURES:]:
        cause = record.evidence if record.outcome is Cause.FAILED else short_cause(record)
        terminal.say(f"  Failed: {shorten(str(record.job), 60)}: {shorten(cause, 80)}")
    if failed:
        terminal.say("  `oomaware explain --failed` lists each with its log.")
    retried = Counter(
        ending_name(record)
        for record in records
        if progress and not record.gave_up and record.outcome not in _NOT_RETRIED
    )
    if retried:
        terminal.say(f"  Retried: {_tally(retried)}")


def _print_jobs(jobs: Sequence[LiveJob], reasons: Mapping[str, int], limit: int | None) -> None:
    now = time.time()
    running = [job for job in jobs if job.node]
    unknown = sum(job.unknown for job in jobs)
    pending = len(jobs) - len(running) - unknown
    why = f" ({_tally(reasons)})" if pending and reasons else ""
    if unknown == len(jobs):
        terminal.say(Styled(f"{counted(unknown, 'job')} in an unknown state", "bold"))
    else:
        rest = f", {unknown} unknown" if unknown else ""
        terminal.say(Styled(f"{len(running)} running, {pending} pending", "bold"), why, rest)
    if job := max(
        filter(_memory_fraction, running), key=lambda job: _memory_fraction(job) or 0, default=None
    ):
        _print_nearest("memory", job, f"{megabytes(job.used_mb)} of {megabytes(job.mem_mb)}")
    if job := max(
        filter(_time_fraction, running), key=lambda job: _time_fraction(job) or 0, default=None
    ):
        _print_nearest("time", job, f"{duration(job.elapsed_s)} of {job.runtime} min")
    terminal.say()
    ranked = sorted(jobs, key=_urgency)
    terminal.table(_JOB_HEADERS, [_job_row(job, now) for job in ranked[:limit]], left=(0, 9))
    if limit and len(jobs) > limit:
        terminal.say(f"... and {len(jobs) - limit} more")


def _print_nearest(limit: str, job: LiveJob, amounts: str) -> None:
    terminal.say(f"  Nearest to its {limit} limit: {shorten(str(job.job), 60)}, {amounts}")


def _print_controller(chain: chains.Chain, *, at_work: bool) -> None:
    terminal.say()
    terminal.say(f"Submitted with `oomaware submit`. Its log: {chain.log}")
    if chain.has_ended:
        terminal.say(f"Its last controller has ended. {chain.why_ended}")
    elif not at_work and runs.other_owner(chain.folder):
        terminal.say("Its controller is queued or starting.")
    elif not at_work:
        terminal.say(
            f"Its controller is queued or starting. If `squeue --name {chain.job_name}` shows "
            "none, submit again, with --rerun-incomplete after `--`."
        )


def _print_how_to_resume(
    run: Run, progress: Progress | None, jobs: Sequence[LiveJob], owner: str
) -> None:
    if runs.is_over(run) and (jobs or not run.ended):
        trouble, condition = "Snakemake is no longer running.", "To resume"
    elif not run.ended and (silent_s := _silent_s(progress)):
        trouble = f"Snakemake (process {run.pid} on {run.host}) is silent for {duration(silent_s)}."
        condition = "If it has died, resume"
    else:
        return
    terminal.say()
    if owner:
        terminal.say(Styled(trouble, "yellow"), f" Only {owner} can resume or cancel the run.")
        return
    left = " Its jobs may still be running, and a new run takes them over." if jobs else ""
    terminal.say(Styled(trouble + left, "yellow"), f" {condition}:")
    options = shlex.join(run.command[1:]) if run.command else "YOUR_OPTIONS"
    if run.cwd:
        terminal.say(f"  cd {shlex.quote(run.cwd)}")
    terminal.say(f"  snakemake --unlock {options}")
    terminal.say(f"  snakemake --rerun-incomplete {options}")


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common(5))


def _memory_fraction(job: LiveJob) -> float | None:
    return job.used_mb / job.mem_mb if job.used_mb is not None and job.mem_mb else None


def _time_fraction(job: LiveJob) -> float | None:
    return job.elapsed_s / 60 / job.runtime if job.elapsed_s is not None and job.runtime else None


def _urgency(job: LiveJob) -> tuple[bool, float, float]:
    """A sort key: running jobs first, and among them the nearest to a limit."""
    return not job.node, -max(_memory_fraction(job) or 0, _time_fraction(job) or 0), job.submitted


def _job_row(job: LiveJob, now: float) -> list[str | Styled]:
    waited_s = None if job.unknown else now - job.submitted
    return [
        shorten(str(job.job), 60),
        job.slurm_id or MISSING,
        str(job.attempt) if job.submitted else MISSING,
        megabytes(job.mem_mb),
        megabytes(job.used_mb),
        _gauge(_memory_fraction(job)),
        megabytes(job.peak_mb),
        duration(job.elapsed_s if job.node else waited_s),
        _gauge(_time_fraction(job)),
        _state_cell(job, now),
    ]


def _gauge(fullness: float | None) -> str | Styled:
    if fullness is None or fullness < 0.75:
        return percent(fullness)
    return Styled(percent(fullness), "red" if fullness >= 0.9 else "yellow")


def _state_cell(job: LiveJob, now: float) -> str | Styled:
    if job.unknown:
        return "unknown"
    if not job.node:
        return f"pending ({job.reason})" if job.reason else "pending"
    if job.heard and now - job.heard > _JOB_SILENT_AFTER_S:
        return Styled(f"on {job.node}, silent for {duration(now - job.heard)}", "yellow")
    return f"on {job.node}"
