"""The jobs that failed for good, with the ends of their logs, as a run and `explain` list them.

A log is quoted only where that gives it no new readers: each restriction on the way to the log
(the permissions of its folders, then its own) must also be on the way to the copy. Restrictions
are only compared for equality, never interpreted, so a doubt counts as unsafe.
"""

import errno
import os
import re
import stat
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ..jobstep.spool import RUN_MARK
from ..model.advice import what_next
from ..model.attempts import AttemptRecord, Cause, by_rule, in_order, job_key, was_refused
from ..model.blocked import Blocked
from ..model.text import ending_name, escape_controls, shorten
from ..store import logs
from ..units import counted

# The most that the list at the end of a run shows.
_CLOSING_ENTRIES = 10
_CLOSING_NAMES = 12
_CLOSING_LINES = 8

_NOT_KNOWN = Blocked()
_MOST_COUNTED_APART = 200  # entries; each takes a walk through all that waits for it
_MOST_RULE_LOGS = 3
_LONGEST_QUOTED_LINE = 500
_MTIME_SLACK_S = 60

# Snakemake's routine lines in a job's SLURM log.
_JOB_HEADING = re.compile(r"=========|(local)?(rule|checkpoint) \S+:")
_JOB_DETAIL = re.compile(r"  +[\w ()]+:( .*)?")
_ROUTINE_LINE = re.compile(
    r"SNAKEMAKE|\[\w{3} \w{3} [\d :]+\]|(Building DAG of jobs|Select jobs to execute)\.\.\."
    r"|Execute \d+ jobs\.\.\.|Rules claiming more threads .*|Storing output in storage\."
    r"|(host|Using shell|Provided (cores|resources|remote nodes)|Reason|Elapsed time): .*"
    r"|Finished job.*|\d+ of \d+ steps .* done"
)
_NOT_SNAKEMAKE = ("oomaware:", "slurmstepd", "srun:")

# Stands for a pipe among the outputs: its text may end up in any file.
ANYWHERE = Path("/")
_DESCRIPTORS = Path("/proc/self/fd")
_STDOUT_AND_STDERR = ("1", "2")

# Whether text from this file may be shown. None stands for text that an older history holds.
MayQuote = Callable[[Path | None], bool]


@dataclass(frozen=True, slots=True)
class LogEnd:
    """The last lines of a log, with the title under which they are shown."""

    title: str
    lines: list[str]  # none if the log may not be quoted


@dataclass(frozen=True, slots=True)
class _FailureGroup:
    """One job's failure, and the jobs that failed in the same way."""

    record: AttemptRecord
    logs: list[LogEnd]
    alike: list[AttemptRecord] = field(default_factory=list)


# The list of failures.


def final_failures(records: Iterable[AttemptRecord]) -> list[AttemptRecord]:
    """The last record of each job that failed for good, in one run or chain of controllers.

    0.1.0 did not mark those jobs, so there it is each that neither succeeded nor was cancelled.
    """
    lasts = {job_key(record): record for record in records}.values()
    if any(last.gave_up or last.sizing or last.imported for last in lasts):
        return [last for last in lasts if last.gave_up]
    return [last for last in lasts if last.outcome not in (Cause.SUCCESS, Cause.CANCELLED)]


def closing_summary(
    records: Iterable[AttemptRecord], directory: Path, blocked: Blocked = _NOT_KNOWN
) -> str:
    """List the failed jobs at the end of a run, from the last record of each. Empty if none.

    It quotes a log only if all who can read this process's output can also read that log.
    """
    outputs = open_outputs()
    failures = _grouped(
        records, directory, _CLOSING_LINES, lambda log: log is not None and may_copy(log, outputs)
    )
    if not failures:
        return ""
    lines = list(_describe(failures, blocked, _CLOSING_ENTRIES, _CLOSING_NAMES))
    return "\n".join([*lines, "", "`oomaware explain --failed` shows this again, in full."])


def full_summary(
    records: Iterable[AttemptRecord], directory: Path, log_lines: int, blocked: Blocked = _NOT_KNOWN
) -> str:
    """List all failed jobs and quote their logs, private or not, for `explain --failed`."""
    failures = _grouped(records, directory, log_lines, _anything)
    return "\n".join(_describe(failures, blocked, None, None))


def short_cause(record: AttemptRecord) -> str:
    """A few words on how an attempt ended, such as `out of memory at 4000 MB`."""
    limit = {
        Cause.OOM: record.mem_mb and f" at {record.mem_mb} MB",
        Cause.TIMEOUT: record.runtime and f" at {record.runtime} min",
    }.get(record.outcome)
    return f"{ending_name(record)}{limit or ''}"


def _grouped(
    records: Iterable[AttemptRecord], directory: Path, count: int, may_quote: MayQuote
) -> list[_FailureGroup]:
    """Group the jobs that failed alike, each group with `count` lines of its first job's logs."""
    failures: dict[object, _FailureGroup] = {}
    records = in_order(records)
    varying = {rule: _words_in_names(its) for rule, its in by_rule(records).items()}
    for record in records:
        ends = rule_log_ends(record, directory, count, may_quote)
        ends = ends or slurm_log_ends(record, directory, count, may_quote)
        key = _group_key(record, ends, varying[record.job.rule])
        failure = failures.setdefault(key, _FailureGroup(record, ends))
        if failure.record is not record:
            failure.alike.append(record)
    return list(failures.values())


def _group_key(record: AttemptRecord, ends: Sequence[LogEnd], varying: Container[str]) -> object:
    """A key that is equal for failures that differ only in wildcards, nodes and numbers.

    Exit codes must be the same. The `varying` words of all the rule's failed jobs are ignored,
    since one job's wildcard may also be a word of the message that they share.
    """
    text = "\n".join([record.evidence, record.next_step, *(x for end in ends for x in end.lines)])
    words = (word for word in _words(text) if word not in varying)
    exit_codes = re.findall(r"exited with (\d+)", record.evidence)
    return record.job.rule, ending_name(record), tuple(exit_codes), *words


def _words_in_names(records: Iterable[AttemptRecord]) -> set[str]:
    names = (name for record in records for name in (*record.job.wildcards.values(), record.node))
    return set(_words(" ".join(names)))


def _words(text: str) -> list[str]:
    """The runs of letters."""
    return re.findall(r"[^\W\d_]+", text)


def _describe(
    failures: Sequence[_FailureGroup],
    blocked: Blocked,
    most_entries: int | None,
    most_names: int | None,
) -> Iterator[str]:
    shown = failures[:most_entries]
    yield f"{counted(_jobs_in(failures), 'job')} failed:"
    for place, failure in enumerate(shown):
        known = blocked if place < _MOST_COUNTED_APART else _NOT_KNOWN
        yield ""
        yield from map(escape_controls, _failure_lines(failure, known, most_names))
    if late := shown[_MOST_COUNTED_APART:]:
        for line in _kept_from_running(late, blocked, most_names):
            yield from ("", f"  For the last {counted(_jobs_in(late), 'job')} together:", line)
    if rest := failures[len(shown) :]:
        rules = escape_controls(", ".join(dict.fromkeys(each.record.job.rule for each in rest)))
        yield from ("", f"  And {counted(_jobs_in(rest), 'more job')}, of {rules}.")
        yield from _kept_from_running(rest, blocked, most_names)
    if blocked.bystanders:
        jobs = _jobs_by_rule(blocked.bystanders, most_names)
        yield from ("", f"  Snakemake then stopped. With --keep-going it would also run: {jobs}")


def _kept_from_running(
    failures: Iterable[_FailureGroup], blocked: Blocked, most_names: int | None
) -> Iterator[str]:
    jobs = (record.job for each in failures for record in (each.record, *each.alike))
    if behind := blocked.behind(jobs):
        counts, may_be_more = behind
        more = "any jobs that a checkpoint would add" * may_be_more
        named = ", and ".join(filter(None, (_jobs_by_rule(counts, most_names), more)))
        yield f"    Kept from running: {named or 'no other job'}"


def _jobs_by_rule(counts: Mapping[str, int], most_names: int | None) -> str:
    rules = list(counts)
    shown = rules[:most_names]
    named = [f"{escape_controls(rule)} ({counted(counts[rule], 'job')})" for rule in shown]
    if rest := rules[len(shown) :]:
        jobs = counted(sum(counts[rule] for rule in rest), "job")
        named.append(f"{counted(len(rest), 'more rule')} ({jobs})")
    return ", ".join(named)


def _jobs_in(failures: Iterable[_FailureGroup]) -> int:
    return sum(1 + len(failure.alike) for failure in failures)


def _failure_lines(
    failure: _FailureGroup, blocked: Blocked, most_names: int | None
) -> Iterator[str]:
    record = failure.record
    where = f", SLURM job {record.slurm_id}" if record.slurm_id else ""
    yield f"  {record.job}{where}: {short_cause(record)}"
    if failure.alike:
        names = [_wildcards_text(other) for other in failure.alike[:most_names]]
        cut = ["..."] * (len(names) < len(failure.alike))
        yield f"    Likewise {counted(len(failure.alike), 'more job')}: {'; '.join(names + cut)}"
    if record.evidence:
        yield f"    Cause: {record.evidence}"
    for log in failure.logs:
        yield f"    {log.title}{':' if log.lines else '.'}"
        yield from (f"      | {line}" for line in log.lines)
    yield from _kept_from_running([failure], blocked, most_names)
    yield f"    Next: {what_next(record)}"


def _wildcards_text(record: AttemptRecord) -> str:
    pairs = ", ".join(f"{name}={value}" for name, value in record.job.wildcards.items())
    return pairs or record.job.rule


# The ends of logs.


def _anything(_: Path | None) -> bool:
    return True


def rule_log_ends(
    record: AttemptRecord, directory: Path, count: int, may_quote: MayQuote = _anything
) -> list[LogEnd]:
    """The end of the rule's `log:`, from the copy made when the job failed, else from its files."""
    if was_refused(record):
        return []
    copy = Path(record.log_tail_file) if record.log_tail_file else None
    lines = _last_lines((logs.tail(str(copy)) if copy else record.log_tail).splitlines(), count)
    if lines and may_quote(copy):
        return [LogEnd("The rule's log, on the node, ended", lines)]
    ends = _file_ends(record, directory, count, may_quote)
    if not ends and copy and is_closed(copy):
        return [_closed("The rule's log on the node")]
    return ends or ([_withheld("The rule's log on the node")] if lines else [])


def slurm_log_ends(
    record: AttemptRecord, directory: Path, count: int, may_quote: MayQuote = _anything
) -> list[LogEnd]:
    """The end of the job's SLURM log, if more than Snakemake's routine is in it."""
    name = record.log.removeprefix(f"{directory}/")
    if record.log and is_closed(directory / record.log):
        return [_closed(name)]
    text = logs.tail(str(directory / record.log)) if record.log else ""
    lines = logs.latest_run(text).splitlines()[RUN_MARK in text :]
    if not (lines := _last_lines(list(_without_snakemake(lines)), count)):
        return []
    return [LogEnd(f"{name} ends", lines) if may_quote(directory / record.log) else _withheld(name)]


def _file_ends(
    record: AttemptRecord, directory: Path, count: int, may_quote: MayQuote
) -> list[LogEnd]:
    """The ends of the rule's `log:` files that have any text. Of many, the last written."""
    written = {}
    for name in record.rule_logs:
        with suppress(OSError, ValueError):
            status = (directory / name).stat()
            if status.st_size and status.st_mtime > record.submitted - _MTIME_SLACK_S:
                written[name] = status.st_mtime
    ends = [_closed(n) for n in record.rule_logs if is_closed(directory / n)][:_MOST_RULE_LOGS]
    for name in sorted(written, key=written.__getitem__)[-_MOST_RULE_LOGS:]:
        changed = written[name] > record.ended + _MTIME_SLACK_S
        title = f"{name} was written again later, and now ends" if changed else f"{name} ends"
        if lines := _last_lines(logs.tail(str(directory / name)).splitlines(), count):
            ends.append(LogEnd(title, lines) if may_quote(directory / name) else _withheld(name))
    return ends


def _withheld(name: str) -> LogEnd:
    return LogEnd(f"{name} is not quoted, since it may be more private than this output", [])


def _closed(name: str) -> LogEnd:
    return LogEnd(f"{name} is private: you have no permission to read it", [])


def _without_snakemake(lines: list[str]) -> Iterator[str]:
    """Drop Snakemake's banner, progress and error report, which would hide the command's words."""
    in_heading = in_report = False
    for line, following in pairwise([*lines, ""]):
        in_heading = bool(
            _JOB_HEADING.fullmatch(line) or (in_heading and _JOB_DETAIL.fullmatch(line))
        )
        in_report |= line.startswith(("Error in rule ", "Error in group ")) or (
            line == "RuleException:" and following.startswith("CalledProcessError")
        )
        if line.startswith(_NOT_SNAKEMAKE) or not (
            in_heading or in_report or _ROUTINE_LINE.fullmatch(line)
        ):
            yield line


def _last_lines(lines: list[str], count: int) -> list[str]:
    filled = [line for line in lines if line.strip()]
    return [shorten(line.expandtabs(), _LONGEST_QUOTED_LINE) for line in filled[-count:]]


# Who may read a log.


class _Restriction(NamedTuple):
    """Who may read a file, or enter a folder."""

    owner: int
    group: int
    group_may: bool
    others_may: bool
    acl: tuple[object, ...]


def is_closed(path: Path) -> bool:
    """Whether this user may not read the file, or may not even see if it is there."""
    try:
        path.stat()
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)
    return not os.access(path, os.R_OK)


def open_outputs() -> list[Path]:
    """Where this process's messages may land: its open files, such as Snakemake's own log."""
    try:
        links = list(_DESCRIPTORS.iterdir())
    except OSError:
        return [ANYWHERE]
    outputs = []
    for link in links:
        with suppress(FileNotFoundError):  # closed since it was listed
            file, is_written = link.stat(), link.lstat().st_mode & stat.S_IWUSR
            if stat.S_ISREG(file.st_mode):
                if is_written and file.st_nlink:
                    outputs.append(link.readlink())
            elif link.name in _STDOUT_AND_STDERR and not stat.S_ISCHR(file.st_mode):
                outputs.append(ANYWHERE)
    return outputs


def may_copy(source: Path, targets: Iterable[Path]) -> bool:
    """Whether everyone who can read one of the targets can certainly read the source too."""
    try:
        source = Path(os.path.realpath(source, strict=True))
        return all(_is_ours_alone(to) or _is_as_restricted(to, source) for to in targets)
    except OSError:
        return False


def _is_ours_alone(path: Path) -> bool:
    own = _restriction(path)
    return own.owner == os.geteuid() and not (own.group_may or own.others_may or own.acl)


def _is_as_restricted(target: Path, source: Path) -> bool:
    """Whether each restriction on the way to `source` is also on the way to `target`.

    Folders above both are left out, so the copy stays safe if one of those is opened up later.
    """
    to_source, to_target = {source, *source.parents}, {target, *target.parents}
    return _restrictions(to_source - to_target) <= _restrictions(to_target - to_source)


def _restrictions(paths: Iterable[Path]) -> set[_Restriction]:
    """The restrictions of those paths that are not open to everyone."""
    found = map(_restriction, paths)
    return {each for each in found if each.acl or not (each.group_may and each.others_may)}


def _restriction(path: Path) -> _Restriction:
    status = path.stat()
    is_folder = stat.S_ISDIR(status.st_mode)
    bit = stat.S_IXOTH if is_folder else stat.S_IROTH
    acl = _acl(path)
    return _Restriction(
        owner=status.st_uid,
        group=status.st_gid,
        group_may=bool(status.st_mode >> 3 & bit),
        others_may=bool(status.st_mode & bit),
        acl=acl and (is_folder, *acl),  # the same entries give other rights on a folder
    )


def _acl(path: Path) -> tuple[bytes, ...]:
    """The POSIX, NFSv4 or other access list. A folder's default list restricts only new files."""
    try:
        names = sorted(os.listxattr(path))
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return ()
        raise
    lists = (name for name in names if "acl" in name.lower() and not name.endswith("_default"))
    return tuple(os.getxattr(path, name) for name in lists)
