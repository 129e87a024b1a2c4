"""Attempts as JSON and CSV. Scripts rely on these names: add to them, never rename one."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

from ..model.attempts import AttemptRecord, Cause, Identity, in_order
from ..model.text import escape_controls, percent
from ..slurm.sbatch import job_comment
from ..units import counted
from .idle import Idle
from .summary import cpu_efficiency, summarize, summarize_rules, summarize_values

_JSON_VERSION = 1

_SHORTEST_JUDGED_S = 30  # a shorter job is mostly start-up, and costs next to nothing
_BLANK_RECORD = AttemptRecord(
    "", Identity(""), 0, Cause.LOST
)  # gives a run without attempts its header


def attempt_fields(record: AttemptRecord) -> dict[str, object]:
    """An attempt as `oomaware report` gives it in JSON and CSV."""
    return {
        "rule": record.job.rule,
        "wildcards": dict(record.job.wildcards),
        "attempt": record.attempt,
        "outcome": record.outcome.value,
        "mem_mb": record.mem_mb,
        "asked_mb": record.asked_mb,
        "peak_mb": _rounded(record.peak_mb, 1),
        "input_mb": record.job.input_mb,
        "runtime_min": record.runtime,
        "cpus": record.cpus,
        "nodes": record.nodes,
        "queue_s": _rounded(record.queue_s, 3),
        "wall_s": _rounded(record.wall_s, 3),
        "cpu_s": _rounded(record.cpu_s, 3),
        "cpu_efficiency": _rounded(cpu_efficiency([record]), 4),
        "submitted": _rounded(record.submitted, 3),
        "ended": _rounded(record.ended, 3),
        "run_id": record.run_id,
        "slurm_id": record.slurm_id,
        "partition": record.partition,
        "node": record.node,
        "evidence": record.evidence,
        "reason": record.reason,
        "log": record.log,
        "outputs": list(record.outputs),
        "threads": record.threads,
        "by_tool": record.by_tool,
        "gave_up": record.gave_up,
        "launch": record.launch,
        "launch_reason": record.launch_reason,
        "packed": record.packed,
        "imported": record.imported,
    }


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)


def value_fields(records: Sequence[AttemptRecord], wildcard: str) -> list[dict[str, object]]:
    """The rows of `oomaware report --by WILDCARD` in JSON and CSV."""
    return [
        {"wildcard": None if value is None else wildcard, "value": value} | asdict(summary)
        for value, summary in summarize_values(records, wildcard).items()
    ]


def as_json(
    records: Sequence[AttemptRecord], run_ids: Sequence[str], idle: Idle, by: str | None
) -> str:
    rules = summarize_rules(records)
    report = {
        "version": _JSON_VERSION,
        "runs": list(run_ids),
        "total": asdict(summarize(records)),
        "idle": asdict(idle),
        "rules": [{"rule": rule} | asdict(summary) for rule, summary in rules.items()],
        **({"by": value_fields(records, by)} if by else {}),
        "attempts": [attempt_fields(record) for record in in_order(records)],
    }
    return json.dumps(report, indent=2)


def write_csv(file: TextIO, columns: Iterable[str], rows: Iterable[Mapping[str, object]]) -> None:
    """One line for each row, with no cell that a spreadsheet would run as a formula."""
    writer = csv.DictWriter(file, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list):
        value = ", ".join(value)
    if not isinstance(value, str):
        return value
    text = escape_controls(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_efficiency_report(
    records: Sequence[AttemptRecord], folder: Path, run_id: str, threshold: float
) -> tuple[Path, list[str]]:
    """Write one row for each attempt, or raise OSError.

    Returns the file, and a warning for each rule whose CPU efficiency is below `threshold`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"efficiency_report_{run_id}.csv"
    rows = (_efficiency_row(index, record) for index, record in enumerate(in_order(records)))
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, _efficiency_row(0, _BLANK_RECORD), rows)
    return path, _efficiency_warnings(records, threshold)


def _efficiency_warnings(records: Sequence[AttemptRecord], threshold: float) -> list[str]:
    long_enough = [record for record in records if (record.wall_s or 0) >= _SHORTEST_JUDGED_S]
    return [
        f"{escape_controls(rule)} used {percent(summary.cpu_efficiency)} of its CPU time over "
        f"{counted(summary.succeeded, 'job')}, below the threshold of {percent(threshold)}."
        for rule, summary in summarize_rules(long_enough).items()
        if summary.cpu_efficiency is not None and summary.cpu_efficiency < threshold
    ]


def _efficiency_row(index: int, record: AttemptRecord) -> dict[str, object]:
    peak, grant = record.peak_mb, record.mem_mb
    inherited: dict[str, object] = {  # the columns of the `slurm` executor's report
        "": index,
        "JobID": record.slurm_id,
        "JobName": record.run_id,
        "RuleName": job_comment(record.job),
        "Elapsed": _sacct_duration(record.wall_s),
        "TotalCPU": _sacct_duration(record.cpu_s),
        "NNodes": record.nodes,
        "NCPUS": record.cpus,
        "MaxRSS": None if peak is None else f"{peak * 1024:.0f}K",
        "ReqMem": None if grant is None else f"{grant}M",
        "Elapsed_sec": record.wall_s,
        "TotalCPU_sec": record.cpu_s,
        "MaxRSS_MB": peak,
        "RequestedMem_MB": grant,
        "MainJobID": record.slurm_id,
        "CPU Efficiency (%)": _percentage(cpu_efficiency([record])),
        "Memory Usage (%)": _percentage(peak / grant if peak is not None and grant else None),
    }
    return inherited | attempt_fields(record)


def _sacct_duration(seconds: float | None) -> str | None:
    """As `sacct` writes a duration: `[D-]HH:MM:SS`."""
    if seconds is None:
        return None
    days, rest = divmod(round(seconds), 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def _percentage(fraction: float | None) -> float | None:
    return None if fraction is None else round(100 * fraction, 2)
