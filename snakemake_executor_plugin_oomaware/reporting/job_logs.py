"""The ends of a job's logs, without what Snakemake itself wrote there."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ..jobstep.spool import RUN_MARK
from ..model.attempts import AttemptRecord
from ..store import logs
from .jobs import was_refused
from .text import shorten

_MOST_RULE_LOGS = 3
_LONGEST_LINE = 500
_CLOCKS_DIFFER_S = 60

_HEADING = re.compile(r"=========|(local)?(rule|checkpoint) \S+:")
_DETAIL = re.compile(r"  +[\w ()]+:( .*)?")
_PROGRESS = re.compile(
    r"SNAKEMAKE|\[\w{3} \w{3} [\d :]+\]|(Building DAG of jobs|Select jobs to execute)\.\.\."
    r"|Execute \d+ jobs\.\.\.|Rules claiming more threads .*|Storing output in storage\."
    r"|(host|Using shell|Provided (cores|resources|remote nodes)|Reason|Elapsed time): .*"
    r"|Finished job.*|\d+ of \d+ steps .* done"
)
_NOT_SNAKEMAKE = ("oomaware:", "slurmstepd", "srun:")

# Whether text from this file may be shown. None stands for text that an older history holds.
MayQuote = Callable[[Path | None], bool]


@dataclass(frozen=True, slots=True)
class LogEnd:
    title: str
    lines: list[str]  # none if the log may not be quoted


def _anything(_: Path | None) -> bool:
    return True


def rule_log_ends(
    record: AttemptRecord, directory: Path, count: int, may_quote: MayQuote = _anything
) -> list[LogEnd]:
    """The end of the rule's `log:`, from the copy made when the job failed, else from its files."""
    if was_refused(record):
        return []
    copy = Path(record.log_tail_file) if record.log_tail_file else None
    lines = _last((logs.tail(str(copy)) if copy else record.log_tail).splitlines(), count)
    if lines and may_quote(copy):
        return [LogEnd("The rule's log, on the node, ended", lines)]
    ends = _file_ends(record, directory, count, may_quote)
    return ends or ([_withheld("The rule's log on the node")] if lines else [])


def _file_ends(
    record: AttemptRecord, directory: Path, count: int, may_quote: MayQuote
) -> list[LogEnd]:
    """The ends of the rule's `log:` files that have any text. Of many, the last written."""
    written = {}
    for name in record.rule_logs:
        with suppress(OSError, ValueError):
            stat = (directory / name).stat()
            if stat.st_size and stat.st_mtime > record.submitted - _CLOCKS_DIFFER_S:
                written[name] = stat.st_mtime
    ends = []
    for name in sorted(written, key=written.__getitem__)[-_MOST_RULE_LOGS:]:
        changed = written[name] > record.ended + _CLOCKS_DIFFER_S
        title = f"{name} was written again later, and now ends" if changed else f"{name} ends"
        if lines := _last(logs.tail(str(directory / name)).splitlines(), count):
            ends.append(LogEnd(title, lines) if may_quote(directory / name) else _withheld(name))
    return ends


def slurm_log_ends(
    record: AttemptRecord, directory: Path, count: int, may_quote: MayQuote = _anything
) -> list[LogEnd]:
    """The end of the job's SLURM log, if more than Snakemake's routine is in it."""
    text = logs.tail(str(directory / record.log)) if record.log else ""
    lines = logs.latest_run(text).splitlines()[RUN_MARK in text :]
    if not (lines := _last(list(_without_snakemake(lines)), count)):
        return []
    name = record.log.removeprefix(f"{directory}/")
    return [LogEnd(f"{name} ends", lines) if may_quote(directory / record.log) else _withheld(name)]


def _withheld(name: str) -> LogEnd:
    return LogEnd(f"{name} is not quoted, since it may be more private than this output", [])


def _without_snakemake(lines: list[str]) -> Iterator[str]:
    """Drop Snakemake's banner, progress and error report, which would hide the command's words."""
    in_heading = in_report = False
    for line, following in pairwise([*lines, ""]):
        in_heading = bool(_HEADING.fullmatch(line) or (in_heading and _DETAIL.fullmatch(line)))
        in_report |= line.startswith(("Error in rule ", "Error in group ")) or (
            line == "RuleException:" and following.startswith("CalledProcessError")
        )
        if line.startswith(_NOT_SNAKEMAKE) or not (
            in_heading or in_report or _PROGRESS.fullmatch(line)
        ):
            yield line


def _last(lines: list[str], count: int) -> list[str]:
    filled = [line for line in lines if line.strip()]
    return [shorten(line.expandtabs(), _LONGEST_LINE) for line in filled[-count:]]
