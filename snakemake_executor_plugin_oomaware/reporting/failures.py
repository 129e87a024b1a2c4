"""The jobs that failed for good, as the end of a run and `explain --failed` list them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..model.attempts import AttemptRecord, Cause
from ..units import counted
from .job_logs import LogEnd, MayQuote, rule_log_ends, slurm_log_ends
from .jobs import in_order, job_key, was_refused
from .permissions import may_copy, open_outputs
from .text import ending_name, escape_controls

_CLOSING_ENTRIES = 10
_CLOSING_NAMES = 12
_CLOSING_LINES = 8


@dataclass(frozen=True, slots=True)
class _Failure:
    """One job's failure, and the jobs that failed in the same way."""

    record: AttemptRecord
    logs: list[LogEnd]
    alike: list[AttemptRecord] = field(default_factory=list)


def final_failures(records: Iterable[AttemptRecord]) -> list[AttemptRecord]:
    """The last record of each job that failed for good, in one run or chain of controllers.

    0.1.0 did not mark those jobs, so there it is each that neither succeeded nor was cancelled.
    """
    lasts = {job_key(record): record for record in records}.values()
    if any(last.gave_up or last.sizing or last.imported for last in lasts):
        return [last for last in lasts if last.gave_up]
    return [last for last in lasts if last.outcome not in (Cause.SUCCESS, Cause.CANCELLED)]


def closing_summary(records: Iterable[AttemptRecord], directory: Path) -> str:
    """List the failed jobs at the end of a run, from the last record of each. Empty if none.

    It quotes a log only if all who can read this process's output can also read that log.
    """
    outputs = open_outputs()
    failures = _grouped(
        records, directory, _CLOSING_LINES, lambda log: log is not None and may_copy(log, outputs)
    )
    if not failures:
        return ""
    lines = list(_describe(failures, _CLOSING_ENTRIES, _CLOSING_NAMES))
    return "\n".join([*lines, "", "`oomaware explain --failed` shows this again, in full."])


def full_summary(records: Iterable[AttemptRecord], directory: Path, log_lines: int) -> str:
    """List all failed jobs and quote their logs, private or not, for `explain --failed`."""
    return "\n".join(_describe(_grouped(records, directory, log_lines, lambda _: True), None, None))


def _grouped(
    records: Iterable[AttemptRecord], directory: Path, count: int, may_quote: MayQuote
) -> list[_Failure]:
    failures: dict[object, _Failure] = {}
    for record in in_order(records):
        logs = rule_log_ends(record, directory, count, may_quote)
        logs = logs or slurm_log_ends(record, directory, count, may_quote)
        failure = failures.setdefault(_group_key(record, logs), _Failure(record, logs))
        if failure.record is not record:
            failure.alike.append(record)
    return list(failures.values())


def _group_key(record: AttemptRecord, logs: Sequence[LogEnd]) -> object:
    """A key that is equal for failures that differ only in wildcards, nodes and numbers.

    Exit codes must be the same.
    """
    text = "\n".join([record.evidence, record.next_step, *(x for log in logs for x in log.lines)])
    names = filter(None, [*record.job.wildcards.values(), record.node])
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "0", text)
    exit_codes = re.findall(r"exited with (\d+)", record.evidence)
    return record.job.rule, ending_name(record), *exit_codes, re.sub(r"\d+", "0", text)


def _describe(
    failures: Sequence[_Failure], most_entries: int | None, most_names: int | None
) -> Iterator[str]:
    shown = failures[:most_entries]
    yield f"{counted(_jobs_in(failures), 'job')} failed:"
    for failure in shown:
        yield ""
        yield from map(escape_controls, _entry(failure, most_names))
    if rest := failures[len(shown) :]:
        rules = escape_controls(", ".join(dict.fromkeys(each.record.job.rule for each in rest)))
        yield from ("", f"  And {counted(_jobs_in(rest), 'more job')}, of {rules}.")


def _jobs_in(failures: Iterable[_Failure]) -> int:
    return sum(1 + len(failure.alike) for failure in failures)


def _entry(failure: _Failure, most_names: int | None) -> Iterator[str]:
    record = failure.record
    where = f", SLURM job {record.slurm_id}" if record.slurm_id else ""
    yield f"  {record.job}{where}: {short_cause(record)}"
    if failure.alike:
        names = [_wildcards(other) for other in failure.alike[:most_names]]
        cut = ["..."] * (len(names) < len(failure.alike))
        yield f"    Likewise {counted(len(failure.alike), 'more job')}: {'; '.join(names + cut)}"
    if record.evidence:
        yield f"    Cause: {record.evidence}"
    for log in failure.logs:
        yield f"    {log.title}{':' if log.lines else '.'}"
        yield from (f"      | {line}" for line in log.lines)
    # After a plain failure, `next_step` speaks only of retries, so add what the user can do.
    remedy = _remedy(record) if record.outcome is Cause.FAILED or not record.next_step else ""
    yield f"    Next: {' '.join(filter(None, (record.hint, remedy, record.next_step)))}"


def short_cause(record: AttemptRecord) -> str:
    """A few words on how an attempt ended, such as `out of memory at 4000 MB`."""
    limit = {
        Cause.OOM: record.mem_mb and f" at {record.mem_mb} MB",
        Cause.TIMEOUT: record.runtime and f" at {record.runtime} min",
    }.get(record.outcome)
    return f"{ending_name(record)}{limit or ''}"


def _wildcards(record: AttemptRecord) -> str:
    pairs = ", ".join(f"{name}={value}" for name, value in record.job.wildcards.items())
    return pairs or record.job.rule


def _remedy(record: AttemptRecord) -> str:
    if was_refused(record):
        return "Change the rule's resources, then run Snakemake again."
    return {
        Cause.OOM: "Give the rule more memory, then run Snakemake again.",
        Cause.TIMEOUT: "Give the rule a longer runtime, then run Snakemake again.",
        Cause.FAILED: "Fix what the log shows, then run Snakemake again.",
    }.get(record.outcome, "Run Snakemake again.")
