"""A direct job's benchmark file.

The figures are to be comparable with those of any other Snakemake run. So they are taken at the
moments at which Snakemake takes them, from the files that its psutil reads, and added up alike.
"""

import json
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from . import processes
from .cgroup import read_text

SAMPLED = ("max_rss", "max_vms", "max_uss", "max_pss", "io_in", "io_out", "mean_load", "cpu_time")
MEASURED = ("s", "h:m:s", *SAMPLED, "cpu_usage", "input_size_mb")

_MB = 1 << 20
_EARLY_SAMPLES, _EARLY_PAUSE_S, _PAUSE_S = 30, 0.5, 30.0
_USER_TICKS, _SYSTEM_TICKS = 11, 12  # fields of /proc/PID/stat, counted from after the name


class Run(NamedTuple):
    """One run of the command."""

    seconds: float
    figures: Mapping[str, float]  # by column; empty if it ended before the first sample


class Benchmark(NamedTuple):
    """How the submit host's Snakemake lays out the file."""

    path: str
    columns: list[str]
    cells: dict[str, str]  # the text of the columns that are not MEASURED
    inputs: list[str]  # those whose sizes it lists
    seconds_as_text: bool  # early releases give four decimals, and in JSON a string

    def text(self, runs: Sequence[Run]) -> str:
        rows = [self._row(run) for run in runs]
        if self._is_json:
            pairs = ([f'"{name}": {row[name]}' for name in sorted(row)] for row in rows)
            return "".join(f"{{{', '.join(each)}}}\n" for each in pairs)
        return "".join("\t".join(line) + "\n" for line in (self.columns, *map(dict.values, rows)))

    def cell(self, value: object) -> str:
        if self._is_json:
            return json.dumps(value, sort_keys=True, default=str)
        return f"{value:.2f}" if isinstance(value, float) else str(value)

    @property
    def _is_json(self) -> bool:
        return self.path.endswith(".jsonl")

    def _row(self, run: Run) -> dict[str, str]:
        values = {
            "s": f"{run.seconds:.4f}" if self.seconds_as_text else round(run.seconds, 4),
            "h:m:s": _clock(run.seconds),
            "input_size_mb": {path: os.path.getsize(path) / _MB for path in self.inputs},
            **run.figures,
        }
        if run.figures:
            values["mean_load"] = run.figures["cpu_usage"] / run.seconds
        measured = {name: self.cell(values.get(name, "NA")) for name in MEASURED}
        return {name: (measured | self.cells)[name] for name in self.columns}


@contextmanager
def measuring(pid: int, runs: list[Run]) -> Iterator[None]:
    """Watch a process and all below it while the block lasts. Then add it to `runs`."""
    began, tally, done = time.monotonic(), Tally(), threading.Event()

    def sample() -> None:
        tree = (pid, *processes.descendants(pid))
        tally.add([usage for each in tree if (usage := _usage(each))])

    def keep_sampling() -> None:
        taken = 1
        while not done.wait(_EARLY_PAUSE_S if taken <= _EARLY_SAMPLES else _PAUSE_S):
            sample()
            taken += 1

    sample()
    threading.Thread(target=keep_sampling, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    runs.append(Run(time.monotonic() - began, tally.figures))


class Usage(NamedTuple):
    """One process at one moment."""

    pid: int
    program: str
    cpu_s: float
    sizes: dict[str, int]  # in bytes, by column


class Tally:
    """Memory is the largest sum in a sample, and I/O the sum in the last."""

    def __init__(self) -> None:
        self.figures: dict[str, float] = {}
        self._cpu_s: dict[tuple[int, str], float] = {}
        self._counted_s: dict[int, float] = {}  # up to here, a process's time is in `cpu_usage`

    def add(self, sample: Sequence[Usage]) -> None:
        if not sample:
            return
        before = self.figures
        now = {name: sum(each.sizes[name] for each in sample) / _MB for name in sample[0].sizes}
        now |= {name: max(now[name], before[name]) for name in before if name.startswith("max_")}
        now["cpu_usage"] = before.get("cpu_usage", 0)
        for each in sample:
            self._cpu_s[each.pid, each.program] = each.cpu_s
            if before:  # Snakemake counts the load from the second sample on
                now["cpu_usage"] += 100 * (each.cpu_s - self._counted_s.get(each.pid, each.cpu_s))
                self._counted_s[each.pid] = each.cpu_s
        self.figures = {**now, "cpu_time": sum(self._cpu_s.values())}


def _usage(pid: int) -> Usage | None:
    """None if the process has ended, or is another user's."""
    folder = f"/proc/{pid}"
    maps = read_text(f"{folder}/smaps_rollup") or read_text(f"{folder}/smaps")
    io, pages = read_text(f"{folder}/io"), read_text(f"{folder}/statm").split()
    program, _, status = read_text(f"{folder}/stat").rpartition(")")
    if not (maps and pages and (fields := status.split())):
        return None
    sizes = {
        "max_vms": int(pages[0]) * os.sysconf("SC_PAGE_SIZE"),
        "max_rss": int(pages[1]) * os.sysconf("SC_PAGE_SIZE"),
        "max_uss": _total(r"Private_\w+", maps) << 10,
        "max_pss": _total("Pss", maps) << 10,
        "io_in": _total("read_bytes", io),
        "io_out": _total("write_bytes", io),
    }
    ticks = int(fields[_USER_TICKS]) + int(fields[_SYSTEM_TICKS])
    return Usage(pid, program, ticks / os.sysconf("SC_CLK_TCK"), sizes)


def _total(name: str, text: str) -> int:
    return sum(map(int, re.findall(rf"^{name}:\s+(\d+)", text, re.MULTILINE)))


def _clock(seconds: float) -> str:
    from datetime import timedelta

    return str(timedelta(seconds=int(seconds)))
