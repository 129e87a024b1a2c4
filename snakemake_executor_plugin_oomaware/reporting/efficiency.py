"""The file of `--oomaware-efficiency-report`: the `slurm` executor's columns, then ours."""

from collections.abc import Sequence
from pathlib import Path

from ..model.attempts import AttemptRecord, Cause, Identity
from ..policy.job_names import comment
from ..units import counted
from .export import attempt_fields, write_csv
from .jobs import in_order
from .summary import cpu_efficiency, summarize_rules
from .text import escape_controls, percent

_SHORTEST_JUDGED_S = 30  # a shorter job is mostly start-up, and costs next to nothing
_BLANK = AttemptRecord("", Identity(""), 0, Cause.LOST)  # gives a run without attempts its header


def write_efficiency_report(
    records: Sequence[AttemptRecord], folder: Path, run_id: str, threshold: float
) -> tuple[Path, list[str]]:
    """Write one row for each attempt, or raise OSError.

    Returns the file, and a warning for each rule whose CPU efficiency is below `threshold`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"efficiency_report_{run_id}.csv"
    rows = (_row(index, record) for index, record in enumerate(in_order(records)))
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, _row(0, _BLANK), rows)
    return path, _warnings(records, threshold)


def _warnings(records: Sequence[AttemptRecord], threshold: float) -> list[str]:
    long_enough = [record for record in records if (record.wall_s or 0) >= _SHORTEST_JUDGED_S]
    return [
        f"{escape_controls(rule)} used {percent(summary.cpu_efficiency)} of its CPU time over "
        f"{counted(summary.succeeded, 'job')}, below the threshold of {percent(threshold)}."
        for rule, summary in summarize_rules(long_enough).items()
        if summary.cpu_efficiency is not None and summary.cpu_efficiency < threshold
    ]


def _row(index: int, record: AttemptRecord) -> dict[str, object]:
    peak, grant = record.peak_mb, record.mem_mb
    inherited: dict[str, object] = {
        "": index,
        "JobID": record.slurm_id,
        "JobName": record.run_id,
        "RuleName": comment(record.job),
        "Elapsed": _clock(record.wall_s),
        "TotalCPU": _clock(record.cpu_s),
        "NNodes": record.nodes,
        "NCPUS": record.cpus,
        "MaxRSS": None if peak is None else f"{peak * 1024:.0f}K",
        "ReqMem": None if grant is None else f"{grant}M",
        "Elapsed_sec": record.wall_s,
        "TotalCPU_sec": record.cpu_s,
        "MaxRSS_MB": peak,
        "RequestedMem_MB": grant,
        "MainJobID": record.slurm_id,
        "CPU Efficiency (%)": _hundredths(cpu_efficiency([record])),
        "Memory Usage (%)": _hundredths(peak / grant if peak is not None and grant else None),
    }
    return inherited | attempt_fields(record)


def _clock(seconds: float | None) -> str | None:
    """As `sacct` writes a duration: `[D-]HH:MM:SS`."""
    if seconds is None:
        return None
    days, rest = divmod(round(seconds), 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def _hundredths(fraction: float | None) -> float | None:
    return None if fraction is None else round(100 * fraction, 2)
