"""Measurements from before this executor was used (benchmark files, sacct), as history records."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from ..model.attempts import AttemptRecord, Cause, Identity, Sizing
from ..model.job import JobSpec, LaunchKind
from ..slurm.answers import State
from ..slurm.past_jobs import PastJob

_LARGEST_FILE = 16 << 20
_LARGEST_NUMBER = 1e12
_UNMEASURED = (None, "NA", "-", "")

_Row = tuple[int, Mapping[str, object]]  # a line's number, and its values by column

IMPORT_RUN_SUFFIX = "-import"

_CAUSES: dict[str, Cause] = {
    State.COMPLETED: Cause.SUCCESS,
    State.OUT_OF_MEMORY: Cause.OOM,
    State.TIMEOUT: Cause.TIMEOUT,
}
# Less than any Snakemake takes: SLURM's only sample was from the job's first moment.
_LEAST_BELIEVABLE_MB = 30
# A job that runs this long with less than these only waited, as the client of a container does.
_LONG_S = 30
_IDLE_CPUS = 0.02
_IDLE_MB = 100
_IDLE_SACCT_MB = 250  # sacct also sees the job's Snakemake


@dataclass(frozen=True, slots=True)
class Benchmark:
    """One job. Its repeats ran in a row, so their times add up and the highest peak counts."""

    wall_s: float
    peak_mb: float | None  # of the rule's command alone
    cpu_s: float | None
    threads: int | None  # only with --benchmark-extended
    written: float


def read_benchmark(path: Path) -> Benchmark:
    """Raises OSError, or ValueError with the cause."""
    stat = path.stat()
    if stat.st_size > _LARGEST_FILE:
        raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MB")
    text = path.read_text(encoding="utf-8-sig")
    rows = dict(_json_rows(text) if text.lstrip().startswith("{") else _tsv_rows(text))

    def column(name: str) -> list[float]:
        numbers = (_number(row.get(name), name, line) for line, row in rows.items())
        return [number for number in numbers if number is not None]

    seconds = column("s")
    if not rows or len(seconds) < len(rows):
        raise ValueError("it lacks a running time in the column s")
    # max_rss counts the pages that forked workers share once for each of them.
    peak_mb = max(column("max_pss"), default=0) or max(column("max_rss"), default=0)
    cpu_s = sum(column("cpu_time")) or fmean(column("mean_load") or [0]) / 100 * sum(seconds)
    return Benchmark(
        wall_s=sum(seconds),
        peak_mb=peak_mb or None,
        cpu_s=cpu_s or None,
        threads=int(max(column("threads"), default=0)) or None,
        written=stat.st_mtime,
    )


def _json_rows(text: str) -> Iterator[_Row]:
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            yield number, {**json.loads(line)}
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"line {number} is not valid JSON") from None


def _tsv_rows(text: str) -> Iterator[_Row]:
    csv.field_size_limit(_LARGEST_FILE)  # --benchmark-extended lists all inputs in one cell
    reader = csv.reader(io.StringIO(text), csv.excel_tab, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not valid TSV: {error}") from None
    header: list[str] = []
    for number, cells in rows:
        if not any(cells) or cells == header:
            continue
        if not header:
            header = cells
            if not {"s", "max_rss"} <= set(header):
                raise ValueError(f"line {number} is not a tab-separated header with s and max_rss")
        elif len(cells) != len(header):
            raise ValueError(f"line {number} has {len(cells)} columns, not {len(header)}")
        else:
            yield number, dict(zip(header, cells, strict=True))


def _number(value: object, column: str, line: int) -> float | None:
    if value in _UNMEASURED:
        return None
    with suppress(ValueError):
        if 0 <= (number := float(str(value))) < _LARGEST_NUMBER:
            return number
    raise ValueError(f"line {line} has {str(value)[:40]!r} for {column}, which is no amount")


def is_import(run_id: str) -> bool:
    return run_id.endswith(IMPORT_RUN_SUFFIX)


def from_benchmark(benchmark: Benchmark, job: Identity, run_id: str, project: str) -> AttemptRecord:
    return AttemptRecord(
        run_id,
        job,
        attempt=1,
        outcome=Cause.SUCCESS,
        imported="benchmarks",
        project=project,
        launch=LaunchKind.DIRECT,  # like a direct job's, its peak has no Snakemake in it
        peak_mb=benchmark.peak_mb,
        wall_s=benchmark.wall_s,
        threads=benchmark.threads,
        cpus=benchmark.threads or 1,
        cpu_s=benchmark.cpu_s,
        submitted=benchmark.written - benchmark.wall_s,
        ended=benchmark.written,
    )


def from_sacct(past: PastJob, job: Identity, run_id: str, project: str) -> AttemptRecord | None:
    """A record of a past job. None unless it succeeded or ran out of memory or time."""
    if past.state not in _CAUSES:
        return None
    return AttemptRecord(
        run_id,
        job,
        attempt=1,
        outcome=_CAUSES[past.state],
        evidence="" if past.state == State.COMPLETED else f"sacct reports {past.state}",
        imported="sacct",
        project=project,
        mem_mb=past.mem_mb,
        runtime=past.runtime,
        cpus=past.cpus,
        nodes=past.nodes,
        peak_mb=past.peak_mb if (past.peak_mb or 0) >= _LEAST_BELIEVABLE_MB else None,
        cpu_s=past.cpu_s,
        wall_s=past.wall_s,
        queue_s=max(0.0, past.started - past.submitted),
        submitted=past.submitted,
        ended=past.ended,
        slurm_id=past.slurm_id,
        node=past.node,
        partition=past.partition,
    )


def credible(records: Sequence[AttemptRecord]) -> list[AttemptRecord]:
    """The records without what the sampler can't have seen, or what can't be put to use.

    If it missed the work of a long job, the small figures of that rule's short jobs are no better.
    """
    unseen = {record.job.rule for record in records if _only_waited(record)}

    def believed(record: AttemptRecord) -> AttemptRecord:
        if record.job.rule in unseen and _is_tiny(record):
            return replace(record, peak_mb=None, cpu_s=None)
        knows_its_cpus = record.slurm_id or record.threads
        return record if knows_its_cpus else replace(record, cpu_s=None)

    return [believed(record) for record in records]


def _only_waited(record: AttemptRecord) -> bool:
    wall_s = record.wall_s or 0
    return wall_s >= _LONG_S and (record.cpu_s or 0) < _IDLE_CPUS * wall_s and _is_tiny(record)


def _is_tiny(record: AttemptRecord) -> bool:
    return (record.peak_mb or 0) < (_IDLE_SACCT_MB if record.slurm_id else _IDLE_MB)


def with_rule(record: AttemptRecord, job: JobSpec | None) -> AttemptRecord:
    """Add how the rule asks for memory, which `suggest` needs. `job` is any job of the rule."""
    if job is None or (declared := job.at(job.attempt)) is None:
        return replace(record, sizing=Sizing())
    request = declared.request
    sizing = Sizing(follows_mem=job.follows_mem, mem_per=request.mem_per)
    cpus = record.cpus if record.slurm_id or record.threads else request.node_cpus
    return replace(record, sizing=sizing, cpus=cpus)


def not_yet_known(
    found: Iterable[AttemptRecord], history: Iterable[AttemptRecord]
) -> list[AttemptRecord]:
    """Drop the records that were imported before, or whose job this executor has measured."""
    slurm_jobs, benchmarks, measured = set(), set(), set()
    for record in history:
        slurm_jobs.add((record.slurm_id, record.job.rule, record.project))
        if record.imported:
            benchmarks.add((_job(record), record.wall_s, record.peak_mb))
        elif record.outcome is Cause.SUCCESS:
            measured.add(_job(record))

    def is_known(record: AttemptRecord) -> bool:
        if record.slurm_id:  # 0.1.0 recorded no project
            return any(
                (record.slurm_id, record.job.rule, project) in slurm_jobs
                for project in (record.project, "")
            )
        job = _job(record)
        return job in measured or (job, record.wall_s, record.peak_mb) in benchmarks

    return [record for record in found if not is_known(record)]


def _job(record: AttemptRecord) -> object:
    return record.project, record.job.rule, frozenset(record.job.wildcards.items())
