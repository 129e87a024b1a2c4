"""`oomaware explain`: one job's attempts with their evidence and logs, or a run's failures."""

import argparse
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import UsageError
from ..model.advice import what_next
from ..model.attempts import (
    LOCAL,
    AttemptRecord,
    Cause,
    Identity,
    JobAttempts,
    jobs_of,
    was_refused,
)
from ..model.job import LaunchKind
from ..model.text import duration, ending_name, escape_controls, figure, megabytes, run_names
from ..reports.failures import (
    final_failures,
    full_summary,
    is_closed,
    rule_log_ends,
    slurm_log_ends,
)
from ..sizing.imports import is_import
from ..slurm.answers import split_id
from ..units import counted
from . import project, terminal
from .terminal import Exit, Styled, Subparsers, add_command


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "explain",
        run,
        summary="show why a job ended as it did, or all that failed",
        description="Show a job's attempts in the latest run that had it: the evidence for each "
        "cause, why each size was chosen, and the end of the rule's log.",
        example="oomaware explain --failed\noomaware explain 81234\noomaware explain align\n"
        "oomaware explain sample=S10\noomaware explain mapped/a.bam",
    )
    parser.add_argument(
        "job", nargs="?", metavar="JOB", help="a SLURM id, a rule, a wildcard or an output file"
    )
    parser.add_argument(
        "--failed", action="store_true", help="list the jobs that the latest run gave up"
    )
    parser.add_argument("--run", dest="run_id", metavar="ID", help="look in this run only")
    parser.add_argument(
        "--limit",
        type=int,
        default=5,
        metavar="N",
        help="jobs to show, troubled ones first (default: %(default)s)",
    )
    parser.add_argument(
        "--lines", type=int, default=20, metavar="N", help="lines of log (default: %(default)s)"
    )
    project.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.job is None and not args.failed:
        raise UsageError("Name a job, or give --failed.")
    if args.limit < 1 or args.lines < 1:
        raise UsageError("--limit and --lines must be at least 1.")
    here = project.Project.of(args)
    here.require_readable_history()
    if args.run_id:
        groups = [[here.find_run(args.run_id, also=here.explainable)]]
    elif not (groups := here.groups_to_explain()):
        return here.say_no_history()
    if args.failed:
        latest = next((ids for ids in reversed(groups) if not is_import(ids[0])), groups[-1])
        return _print_failures(here, latest, args.job, args.lines)
    # Unless a run is named, an adopted job is found in the run that has its earlier attempts too.
    each_run = (_jobs_in(here, run_ids, adopted=bool(args.run_id)) for run_ids in reversed(groups))
    jobs = next(filter(None, (_select(its, args.job, here.directory) for its in each_run)), [])
    if not jobs:
        return _say_not_found(here, args.job)
    jobs.sort(key=lambda job: (bool(job.success), -len(job.setbacks)))
    for job in jobs[: args.limit]:
        _print_job(job)
        _print_logs(job, here.directory, args.lines)
        terminal.say()
    if len(jobs) > args.limit:
        rest = counted(len(jobs) - args.limit, "more job")
        terminal.say(f"{rest}. Name an output file or a SLURM id, or raise --limit.")
    return Exit.OK


def _jobs_in(here: project.Project, run_ids: Sequence[str], *, adopted: bool) -> list[JobAttempts]:
    local = (record for run_id in run_ids for record in here.local_failures.get(run_id, ()))
    return jobs_of([*here.records(run_ids, adopted=adopted), *local])


def _print_failures(
    here: project.Project, run_ids: Sequence[str], wanted: str | None, lines: int
) -> Exit:
    blocked, where = here.blocked(run_ids), run_names(run_ids)
    failed = [*final_failures(here.records(run_ids, adopted=True)), *blocked.local]
    if wanted is not None:
        jobs = _select([JobAttempts((record,)) for record in failed], wanted, here.directory)
        failed = [job.attempts[0] for job in jobs]
    if not failed and here.private_files(run_ids, adopted=True):
        raise UsageError(f"Can't tell what has failed in {where}.")
    if not failed:
        terminal.note(f"No {'such ' if wanted else ''}job has failed for good in {where}.")
        return Exit.NO
    summary = full_summary(failed, here.directory, lines, blocked)
    print(f"In {escape_controls(where)}, {summary}")
    return Exit.OK


def _select(jobs: Sequence[JobAttempts], wanted: str, directory: Path) -> list[JobAttempts]:
    """The jobs with `wanted` as id, rule or output; failing that, as a wildcard or path end."""
    files = {os.path.abspath(os.path.join(directory, wanted)), os.path.abspath(wanted)}
    # Outputs in storage are recorded as their local copies, which end with the query.
    path_end = "/" + os.path.normpath(wanted.rpartition("://")[2]).lstrip("/")

    def paths(record: AttemptRecord) -> Iterable[str]:
        return (os.path.abspath(os.path.join(directory, path)) for path in record.outputs)

    def exactly(record: AttemptRecord) -> bool:
        return _is_named(wanted, record.job, record.slurm_id) or not files.isdisjoint(paths(record))

    def loosely(record: AttemptRecord) -> bool:
        return _has_wildcards(wanted, record.job) or any(
            path.endswith(path_end) for path in paths(record)
        )

    def having(matches: Callable[[AttemptRecord], bool]) -> list[JobAttempts]:
        return [job for job in jobs if any(map(matches, job.attempts))]

    return having(exactly) or having(loosely)


def _is_named(wanted: str, job: Identity, slurm_id: str) -> bool:
    """Whether `wanted` is the job, one of its rules, its SLURM id, or the id of its array."""
    names = (str(job), job.rule, *job.rule.split("+"), slurm_id, split_id(slurm_id)[0])
    return bool(wanted) and wanted in names


def _has_wildcards(wanted: str, job: Identity) -> bool:
    """Whether `wanted`, such as `S10`, `sample=S10` or `sample=S10,lane=1`, fits the job.

    A group has its members' values joined by +.
    """
    known = {
        word
        for name, joined in job.wildcards.items()
        for value in (joined, *joined.split("+"))
        for word in (value, f"{name}={value}")
    } - {""}
    return wanted in known or known.issuperset(part.strip() for part in wanted.split(","))


def _say_not_found(here: project.Project, wanted: str) -> Exit:
    if any(
        _is_named(wanted, live.job, live.slurm_id) or _has_wildcards(wanted, live.job)
        for live in here.live_jobs()
    ):
        terminal.note(f"'{wanted}' has not ended yet. Try `oomaware status`.")
    else:
        terminal.note(
            f"No recorded job has '{wanted}' as its SLURM id, rule, wildcard or output file. "
            "`oomaware report --all --csv` lists them."
        )
    return Exit.NO


def _print_job(job: JobAttempts) -> None:
    last = job.attempts[-1]
    terminal.say(Styled(str(job.identity), "bold"), f" in run {last.run_id}")
    if job.identity.input_mb is not None:
        terminal.say(f"  input:  {figure(job.identity.input_mb)} MB")
    for path in last.outputs:
        terminal.say(f"  output: {path}")
    for record in job.attempts:
        colour: terminal.Style = "green" if record.outcome is Cause.SUCCESS else "red"
        terminal.say()
        terminal.say(f"  Attempt {record.attempt}: ", Styled(ending_name(record), colour))
        for label, text in _attempt_facts(record).items():
            if text:
                terminal.say(f"    {label + ':':10}{text}")


def _attempt_facts(record: AttemptRecord) -> dict[str, str]:
    if record.launch == LOCAL:
        return {"evidence": record.evidence, "next": what_next(record)}
    grant = megabytes(record.mem_mb) if record.mem_mb else "the site's default memory"
    bound = "" if record.outcome is Cause.SUCCESS else "at least "
    return {
        "imported": record.imported and f"from {record.imported}",
        "evidence": record.evidence,
        "hint": record.hint,
        "asked" if was_refused(record) else "granted": _listed(
            grant + (f" on each of {record.nodes} nodes" if record.nodes > 1 else ""),
            counted(record.cpus, "CPU"),
            record.runtime and f"{record.runtime} min",
        ),
        "why": "" if record.imported else _why_this_size(record),
        "peak": "" if record.peak_mb is None else bound + megabytes(record.peak_mb),
        "time": _listed(
            record.queue_s is not None and f"queued {duration(record.queue_s)}",
            record.wall_s is not None and f"ran {duration(record.wall_s)}",
            record.cpu_s is not None and f"CPU {duration(record.cpu_s)}",
        ),
        "SLURM": _listed(
            f"job {record.slurm_id}"
            if record.slurm_id
            else was_refused(record) and "never accepted",
            record.partition and f"partition {record.partition}",
            record.node and f"node {record.node}",
            record.packed and "in a pack with other jobs",
        ),
        "launch": _how_launched(record),
        "next": what_next(replace(record, hint="")) if record.gave_up else record.next_step,
    }


def _how_launched(record: AttemptRecord) -> str:
    direct = record.launch == LaunchKind.DIRECT
    if record.imported or not (direct or record.launch_reason):
        return ""
    way = "directly, with no Snakemake" if direct else "through Snakemake"
    return f"{way}: {record.launch_reason}" if record.launch_reason else way


def _why_this_size(record: AttemptRecord) -> str:
    if record.asked_mb is None:
        return record.reason or "the workflow names no size"
    if record.asked_mb == record.mem_mb:
        return record.reason or "the workflow asks for this size"
    asked = f"the workflow asks for {megabytes(record.asked_mb)}"
    return f"{record.reason} ({asked})" if record.reason else asked


def _listed(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _print_logs(job: JobAttempts, directory: Path, count: int) -> None:
    """Print the end of the rule's log, and of the SLURM log of the last failed attempt.

    If none failed, it is that of the success.
    """
    logged = next((r for r in reversed(job.setbacks or job.attempts) if r.log), None)
    ends = rule_log_ends(job.attempts[-1], directory, count)
    if logged:
        ends += slurm_log_ends(logged, directory, count)
    for end in ends:
        terminal.say()
        terminal.say(f"  {end.title}{':' if end.lines else '.'}")
        for line in end.lines:
            terminal.say(Styled("    | ", "dim"), line)
    if not logged or os.path.isfile(log := directory / logged.log) or is_closed(log):
        return
    terminal.say()
    if logged.outcome is Cause.SUCCESS:
        terminal.say("  A good job's SLURM log is kept only with --oomaware-keep-successful-logs.")
    else:
        terminal.say(f"  The SLURM log of attempt {logged.attempt} is gone: {logged.log}")
