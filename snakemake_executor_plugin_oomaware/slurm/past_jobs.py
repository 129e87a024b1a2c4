"""The user's ended jobs, with what they used, from SLURM's accounting."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from . import answers
from .answers import State
from .client import Commands, on

_SACCT_TIMEOUT_S = 600
_SEPARATOR = "\x1f"  # a comment or a path may hold a `|`
# SubmitLine comes last, as it may have line breaks.
_SACCT_FIELDS = (
    *("JobID", "State", "AllocTRES", "NTasks", "NNodes", "MaxRSS", "Timelimit", "Elapsed"),
    *("TotalCPU", "Submit", "Start", "End", "Partition", "NodeList", "WorkDir", "Comment"),
    "SubmitLine",
)
_COMMENT_OPTION = re.compile(r" --comment[= ](.*?)(?= -| \S*/|$)")

# A command line with both is from this executor. The `slurm` executor writes neither.
_OUR_OPTIONS = (" --comment=", " --open-mode=append")

_SacctRow = Mapping[str, str]


@dataclass(frozen=True, slots=True)
class PastJob:
    """An ended job as sacct has it. Memory and CPUs are per node."""

    slurm_id: str
    state: str  # OUT_OF_MEMORY also if only a step was
    comment: str
    workdir: str
    partition: str
    node: str
    nodes: int
    cpus: int
    mem_mb: int | None
    runtime: int | None
    peak_mb: float | None  # of its largest step
    cpu_s: float | None
    wall_s: float
    submitted: float
    started: float
    ended: float


def past_jobs(commands: Commands, since: str, clusters: str | None) -> list[PastJob]:
    """The user's ended jobs since a time in sacct's syntax, in one call. Raises CommandError."""
    filters = [f"--user={os.getuid()}", f"--starttime={since}", *on(clusters)]
    layout = [
        *("--noheader", "--parsable2", "--noconvert"),
        *(f"--delimiter={_SEPARATOR}", f"--format={','.join(_SACCT_FIELDS)}"),
    ]
    return parse_past_jobs(commands.run(["sacct", *filters, *layout], timeout=_SACCT_TIMEOUT_S))


def parse_past_jobs(text: str) -> list[PastJob]:
    """Read sacct's rows, in which each job's steps follow it.

    Banners, jobs that have not ended and this executor's own jobs are left out.
    """
    jobs: list[tuple[_SacctRow, list[_SacctRow]]] = []
    for line in text.split("\n"):
        cells = line.split(_SEPARATOR, len(_SACCT_FIELDS) - 1)
        if len(cells) < len(_SACCT_FIELDS):
            continue
        row = dict(zip(_SACCT_FIELDS, cells, strict=True))
        slurm_id, _, step = row["JobID"].partition(".")
        if not step:
            jobs.append((row, []))
        elif step != "extern" and jobs and jobs[-1][0]["JobID"] == slurm_id:
            jobs[-1][1].append(row)
    return [job for row, steps in jobs if (job := _past_job(row, steps))]


def _past_job(row: _SacctRow, steps: Sequence[_SacctRow]) -> PastJob | None:
    try:
        submitted, started, ended = (
            datetime.fromisoformat(row[name]).timestamp() for name in ("Submit", "Start", "End")
        )
    except ValueError:
        return None
    if all(option in row["SubmitLine"] for option in _OUR_OPTIONS):
        return None
    allocated = answers.tres(row["AllocTRES"])
    nodes = int(allocated.get("node") or 1)
    step_oom = any(step["State"] == State.OUT_OF_MEMORY for step in steps)
    cpu_s = answers.seconds(row["TotalCPU"].partition(".")[0])
    # Few sites store comments, but the command line is kept.
    option = _COMMENT_OPTION.search(row["SubmitLine"])
    return PastJob(
        slurm_id=row["JobID"],
        state=State.OUT_OF_MEMORY if step_oom else row["State"].partition(" ")[0],
        comment=row["Comment"] or (option[1] if option else ""),
        workdir=row["WorkDir"],
        partition=row["Partition"],
        node=row["NodeList"],
        nodes=nodes,
        cpus=math.ceil(allocated.get("cpu", 1) / nodes),
        mem_mb=round(allocated.get("mem", 0) / nodes) or None,
        runtime=answers.minutes(row["Timelimit"]),
        peak_mb=max(map(_peak_mb, steps), default=0) or None,
        cpu_s=cpu_s / nodes if cpu_s else None,
        wall_s=answers.seconds(row["Elapsed"]) or 0,
        submitted=submitted,
        started=started,
        ended=ended,
    )


def _peak_mb(step: _SacctRow) -> float:
    """Estimate a step's peak per node from MaxRSS, which is that of its largest task."""
    rss = step["MaxRSS"]
    task_mb = int(rss) / (1 << 20) if rss.isdecimal() else answers.parse_megabytes(rss) or 0
    tasks, nodes = (answers.number(step[name]) or 1 for name in ("NTasks", "NNodes"))
    return task_mb * math.ceil(tasks / nodes)
