"""`oomaware explain`: one job's attempts, with the evidence and the end of its log."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import UsageError
from ..model.attempts import AttemptRecord, Cause, Identity
from ..reporting.jobs import Job, jobs_of, was_refused
from ..reporting.text import CAUSE_NAMES, duration, figure, megabytes, shorten
from ..store import logs, runs
from ..units import counted
from . import project, terminal
from .arguments import Exit, Subparsers, add_command
from .terminal import Styled

_LONGEST_LINE = 1000
_NOT_SNAKEMAKE = ("oomaware:", "slurmstepd", "srun:")


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "explain",
        run,
        summary="show why a job ended as it did",
        description="Show a job's attempts in the latest run that had it: the evidence for each "
        "cause, why each size was chosen, and the end of the log.",
        example="oomaware explain 81234\noomaware explain align\noomaware explain mapped/a.bam",
    )
    parser.add_argument("job", metavar="JOB", help="a SLURM id, a rule or an output file")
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
    if args.limit < 1 or args.lines < 1:
        raise UsageError("--limit and --lines must be at least 1.")
    here = project.Project.of(args)
    run_ids = [here.find_run(args.run_id)] if args.run_id else here.run_ids()
    if not run_ids:
        return here.say_no_history()
    jobs = _find(here, run_ids, args.job)
    if not jobs:
        return _say_not_found(here, args.job)
    jobs.sort(key=lambda job: (bool(job.success), -len(job.setbacks)))
    for job in jobs[: args.limit]:
        _print_job(job)
        _print_log(job, here.directory, args.lines)
        terminal.say()
    if len(jobs) > args.limit:
        rest = counted(len(jobs) - args.limit, "more job")
        terminal.say(f"{rest}. Name an output file or a SLURM id, or raise --limit.")
    return Exit.OK


def _find(here: project.Project, run_ids: Sequence[str], wanted: str) -> list[Job]:
    matches = _matcher(wanted, here.directory)
    for run_id in reversed(run_ids):
        jobs = [job for job in jobs_of(here.records([run_id])) if any(map(matches, job.attempts))]
        if jobs:
            return jobs
    return []


def _matcher(wanted: str, directory: Path) -> Callable[[AttemptRecord], bool]:
    """A file may be named from the working directory or from the current one."""
    files = {os.path.abspath(os.path.join(directory, wanted)), os.path.abspath(wanted)}

    def matches(record: AttemptRecord) -> bool:
        outputs = (os.path.abspath(os.path.join(directory, path)) for path in record.outputs)
        return _is_named(wanted, record.job, record.slurm_id) or not files.isdisjoint(outputs)

    return matches


def _is_named(wanted: str, job: Identity, slurm_id: str) -> bool:
    """A group also answers to each of its rules, and an array task to its array's id."""
    names = (job.rule, *job.rule.split("+"), slurm_id, slurm_id.partition("_")[0])
    return bool(wanted) and wanted in names


def _say_not_found(here: project.Project, wanted: str) -> Exit:
    if any(_is_named(wanted, live.job, live.slurm_id) for live in runs.live_jobs(here.state)):
        terminal.note(f"'{wanted}' has not ended yet. Try `oomaware status`.")
    else:
        terminal.note(
            f"No recorded job has '{wanted}' as its SLURM id, rule or output file. "
            "`oomaware report --all --csv` lists them."
        )
    return Exit.NO


def _print_job(job: Job) -> None:
    last = job.attempts[-1]
    terminal.say(Styled(str(job.identity), "bold"), f" in run {last.run_id}")
    if job.identity.input_mb is not None:
        terminal.say(f"  input:  {figure(job.identity.input_mb)} MB")
    for path in last.outputs:
        terminal.say(f"  output: {path}")
    for record in job.attempts:
        colour: terminal.Style = "green" if record.outcome is Cause.SUCCESS else "red"
        terminal.say()
        terminal.say(f"  Attempt {record.attempt}: ", Styled(CAUSE_NAMES[record.outcome], colour))
        for label, text in _facts(record).items():
            if text:
                terminal.say(f"    {label + ':':10}{text}")


def _facts(record: AttemptRecord) -> dict[str, str]:
    grant = megabytes(record.mem_mb) if record.mem_mb else "the site's default memory"
    bound = "" if record.outcome is Cause.SUCCESS else "at least "
    return {
        "evidence": record.evidence,
        "asked" if was_refused(record) else "granted": _listed(
            grant + (f" on each of {record.nodes} nodes" if record.nodes > 1 else ""),
            counted(record.cpus, "CPU"),
            record.runtime and f"{record.runtime} min",
        ),
        "why": _why(record),
        "peak": "" if record.peak_mb is None else bound + megabytes(record.peak_mb),
        "time": _listed(
            record.queue_s is not None and f"queued {duration(record.queue_s)}",
            record.wall_s is not None and f"ran {duration(record.wall_s)}",
            record.cpu_s is not None and f"CPU {duration(record.cpu_s)}",
        ),
        "SLURM": _listed(
            f"job {record.slurm_id}" if record.slurm_id else "never accepted",
            record.partition and f"partition {record.partition}",
            record.node and f"node {record.node}",
        ),
    }


def _why(record: AttemptRecord) -> str:
    if record.asked_mb is None:
        return record.reason or "the workflow names no size"
    if record.asked_mb == record.mem_mb:
        return record.reason or "the workflow asks for this size"
    asked = f"the workflow asks for {megabytes(record.asked_mb)}"
    return f"{record.reason} ({asked})" if record.reason else asked


def _listed(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _print_log(job: Job, directory: Path, count: int) -> None:
    """The log of the last setback says more than that of the success after it."""
    record = next((r for r in reversed(job.setbacks or job.attempts) if r.log), None)
    if not record:
        return
    terminal.say()
    if lines := logs.tail(str(directory / record.log)).splitlines():
        terminal.say(f"  The log of attempt {record.attempt} ends ({record.log}):")
        for line in _ending(lines, count):
            terminal.say(Styled("    | ", "dim"), shorten(line.expandtabs(), _LONGEST_LINE))
    elif record.outcome is Cause.SUCCESS:
        terminal.say("  The log of a good job is kept only with --oomaware-keep-successful-logs.")
    else:
        terminal.say(f"  The log of attempt {record.attempt} is gone or unreadable: {record.log}")


def _ending(lines: list[str], count: int) -> list[str]:
    """Snakemake's report of a failed command is long enough to hide what the command said."""
    for at in reversed(range(len(lines) - 1)):
        if lines[at] == "RuleException:" and lines[at + 1].startswith("CalledProcessError"):
            others = [line for line in lines[at:] if line.startswith(_NOT_SNAKEMAKE)][-count:]
            left_out = len(lines) - at - len(others)
            gap = f"[Snakemake's error report: {counted(left_out, 'line')} left out]"
            return [*lines[:at][-count:], gap, *others]
    return lines[-count:]
