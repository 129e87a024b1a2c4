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

_TIMEOUT_S = 600
_SEPARATOR = "\x1f"  # a comment or a path may hold a `|`
# SubmitLine comes last, as it may have line breaks.
_FIELDS = (
    *("JobID", "State", "AllocTRES", "NTasks", "NNodes", "MaxRSS", "Timelimit", "Elapsed"),
    *("TotalCPU", "Submit", "Start", "End", "Partition", "NodeList", "WorkDir", "Comment"),
    "SubmitLine",
)
_COMMENT_OPTION = re.compile(r" --comment[= ](.*?)(?= -| \S*/|$)")

_OUR_OPTIONS = (" --comment=", " --open-mode=append")  # the `slurm` executor writes neither

_Row = Mapping[str, str]


@dataclass(frozen=True, slots=True)
class PastJob:
    """Memory and CPUs are per node."""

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
    """In one call of sacct. Raises CommandError."""
    filters = [f"--user={os.getuid()}", f"--starttime={since}", *on(clusters)]
    layout = [
        *("--noheader", "--parsable2", "--noconvert"),
        *(f"--delimiter={_SEPARATOR}", f"--format={','.join(_FIELDS)}"),
    ]
    return parse_past_jobs(commands.run(["sacct", *filters, *layout], timeout=_TIMEOUT_S))


def parse_past_jobs(text: str) -> list[PastJob]:
    """Each job's steps follow it. Left out are banners, unended jobs and this executor's own."""
    jobs: list[tuple[_Row, list[_Row]]] = []
    for line in text.split("\n"):
        cells = line.split(_SEPARATOR, len(_FIELDS) - 1)
        if len(cells) < len(_FIELDS):
            continue
        row = dict(zip(_FIELDS, cells, strict=True))
        slurm_id, _, step = row["JobID"].partition(".")
        if not step:
            jobs.append((row, []))
        elif step != "extern" and jobs and jobs[-1][0]["JobID"] == slurm_id:
            jobs[-1][1].append(row)
    return [job for row, steps in jobs if (job := _past_job(row, steps))]


def _past_job(row: _Row, steps: Sequence[_Row]) -> PastJob | None:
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


def _peak_mb(step: _Row) -> float:
    """MaxRSS is that of the largest task, and without a unit it is in bytes."""
    rss = step["MaxRSS"]
    task_mb = int(rss) / (1 << 20) if rss.isdecimal() else answers.megabytes(rss) or 0
    tasks, nodes = (answers.number(step[name]) or 1 for name in ("NTasks", "NNodes"))
    return task_mb * math.ceil(tasks / nodes)
