"""Invented attempts for the tests of reports, and a way to store them as a run would."""

import heapq
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause, Identity
from snakemake_executor_plugin_oomaware.store import runs
from snakemake_executor_plugin_oomaware.store.history import History

RUN = "20260310-210000-5f3a9c"
START = 1773176400.0

# name: (mem_mb in the Snakefile, base need, need per MB of input, seconds, CPUs, share of CPU used)
RULES = {
    "trim": (8000, 350, 0, 420, 4, 0.45),
    "align": (8000, 4200, 1.6, 2600, 8, 0.92),
    "sort": (4000, 900, 0.55, 700, 2, 0.8),
    "call_variants": (16000, 5200, 0.1, 3300, 4, 0.6),
    "qc": (1000, 520, 0, 160, 1, 0.95),
}


def attempt(rule="align", sample="a", outcome=Cause.SUCCESS, input_mb=None, code="", **fields):
    """An attempt that held 1000 MB for an hour, which is one GB-hour."""
    job = Identity(rule, {"sample": sample}, code, input_mb)
    usual = {"run_id": RUN, "attempt": 1, "asked_mb": 1000, "mem_mb": 1000, "wall_s": 3600.0}
    times = {"submitted": START, "ended": START + 3600}
    return AttemptRecord(job=job, outcome=outcome, **(usual | times | fields))


def store(directory: Path, records: Iterable[AttemptRecord], history: Path | None = None) -> None:
    """Leave what ended runs in `directory` would have left."""
    state = runs.state_dir(directory)
    history = history or state / "history"
    writers = {}
    for record in records:
        if record.run_id not in writers:
            runs.end(state, runs.begin(state, record.run_id, history))
            writers[record.run_id] = History(history, record.run_id, _fail)
        writers[record.run_id].append(record)


def night_of(jobs: int) -> Iterator[AttemptRecord]:
    """A variant-calling run in which large samples outgrow the Snakefile's memory."""
    chance = random.Random(1)
    slots = [START] * max(2, jobs // 12)
    ids = iter(range(81000, 10**9))
    for number in range(jobs):
        rule = list(RULES)[number * len(RULES) // jobs]
        job = Identity(rule, {"sample": f"S{number:03}"}, "", chance.lognormvariate(7.6, 0.5))
        now = heapq.heappop(slots)
        for record in _attempts_at(job, chance):
            yield replace(record, submitted=now, ended=now + record.wall_s, slurm_id=str(next(ids)))
            now += record.wall_s + 30
        heapq.heappush(slots, now)


def _attempts_at(job: Identity, chance: random.Random) -> Iterator[AttemptRecord]:
    asked, base, slope, seconds, cpus, busy = RULES[job.rule]
    need = (base + slope * job.input_mb) * chance.uniform(0.93, 1.07)
    wall = seconds * chance.uniform(0.6, 1.4)
    record = AttemptRecord(RUN, job, 1, Cause.SUCCESS, asked_mb=asked, mem_mb=asked, cpus=cpus)
    while need > record.mem_mb:
        lived = wall * chance.uniform(0.3, 0.7)
        shape = chance.uniform(0.4, 2)
        share = [(step / 60) ** shape * (1 - 0.03 * math.sin(step) ** 2) for step in range(61)]
        curve = tuple(
            (round(lived * n / 60), round(record.mem_mb * s)) for n, s in enumerate(share)
        )
        ending = {"outcome": Cause.OOM, "evidence": "the kernel counted 1 OOM kill"}
        yield replace(record, **ending, peak_mb=record.mem_mb, wall_s=lived, curve=curve)
        record = replace(record, attempt=record.attempt + 1, mem_mb=2 * record.mem_mb)
    if chance.random() < 0.03:
        yield replace(record, outcome=Cause.PREEMPTED, evidence="state PREEMPTED", wall_s=wall / 2)
    yield replace(record, peak_mb=round(need), wall_s=wall, cpu_s=wall * cpus * busy)


def _fail(warning: str) -> None:
    raise AssertionError(warning)
