"""Attempts as JSON and CSV. Scripts rely on these names: add to them, never rename one."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TextIO

from ..model.attempts import AttemptRecord
from .jobs import in_order
from .summary import cpu_efficiency, summarize, summarize_rules
from .text import escape_controls

FORMAT_VERSION = 1


def attempt_fields(record: AttemptRecord) -> dict[str, object]:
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


def as_json(records: Sequence[AttemptRecord], run_ids: Sequence[str]) -> str:
    rules = summarize_rules(records)
    report = {
        "version": FORMAT_VERSION,
        "runs": list(run_ids),
        "total": asdict(summarize(records)),
        "rules": [{"rule": rule} | asdict(summary) for rule, summary in rules.items()],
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
