"""Measure start-up and sizing with a large history, in one file and in thousands.

Each measurement runs in a fresh process, on a folder that nothing has read before. The oldest
records belong to a rare rule, whose lesson must still be found. The last line is JSON.
"""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause, Identity, Sizing
from snakemake_executor_plugin_oomaware.sizing.evidence import MEMORY
from snakemake_executor_plugin_oomaware.sizing.learning import Learner
from snakemake_executor_plugin_oomaware.store.history import History, encode_record

RULES = 50
SIZINGS = 10_000
PROJECT = "/scratch/genomics/cohort-2026"
RARE = Identity("rare", {"sample": "old"}, "5d41402abc4b")


def template(number: int, rng: random.Random) -> bytes:
    """A line as long as a real one, with @ for the sample's name."""
    rule, killed = f"rule_{number % RULES}", rng.random() < 0.1
    record = AttemptRecord(
        run_id="20260101-000000-9f3a1c",
        job=Identity(rule, {"sample": "@"}, "5d41402abc4b", round(rng.uniform(900, 1100), 1)),
        attempt=1,
        outcome=Cause.OOM if killed else Cause.SUCCESS,
        evidence="the kernel killed 1 process" if killed else "",
        asked_mb=4000,
        mem_mb=4000,
        runtime=120,
        peak_mb=4000 if killed else rng.uniform(2000, 3900),
        cpu_s=rng.uniform(1100, 1200),
        wall_s=rng.uniform(1200, 1300),
        queue_s=rng.uniform(10, 20),
        submitted=1767225600 + rng.random(),
        ended=1767226918 + rng.random(),
        slurm_id="12345678",
        node="node042",
        partition="batch",
        log=f"{PROJECT}/.snakemake/slurm_logs/rule_{rule}/@/12345678.log",
        outputs=(f"results/{rule}/@.bam",),
        curve=tuple((n * 130.0, n * 400.0) for n in range(1, 11)) if killed else (),
        sizing=Sizing(asked_runtime=120, asked_cpus=1),
        next_step="Retrying with 8000 MB, attempt 2 of 4." if killed else "",
        startup_s=rng.uniform(1, 2),
        threads=1,
        project=PROJECT,
    )
    return encode_record(record)


def fill(folder: Path, attempts: int, files: int) -> None:
    rng = random.Random(0)
    templates = [template(number, rng) for number in range(100 * RULES)]
    for part in range(files):
        with (folder / f"20260101-{part:06d}-9f3a1c.jsonl").open("wb") as file:
            if part == 0:
                file.write(
                    encode_record(
                        AttemptRecord("first", RARE, 1, Cause.OOM, asked_mb=500, mem_mb=500)
                    )
                )
            for number in range(part * attempts // files, (part + 1) * attempts // files):
                file.write(templates[number % len(templates)].replace(b"@", b"S%d" % number))


def measure(folder: Path) -> dict[str, float]:
    before_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start, cpu_start = time.perf_counter(), time.process_time()
    learner = Learner()
    for record, typical in History(folder, "20270101-000000-000000", print).recall():
        learner.observe(record, typical=typical)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    grown_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kb
    jobs = [Identity("rule_0", {"sample": f"N{n}"}, RARE.code, 1000) for n in range(SIZINGS)]
    cpu_start = time.process_time()
    for job in jobs:
        learner.about(job, MEMORY).first(4000, lower=True)
    return {
        "startup_s": round(seconds, 2),
        "startup_cpu_s": round(cpu_seconds, 2),
        "startup_mb": round(grown_kb / 1024),
        "sizing_us": round((time.process_time() - cpu_start) / SIZINGS * 1e6, 1),
        "rare_rule_known": learner.about(RARE, MEMORY).first(500, lower=False) is not None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attempts", type=int, default=1_000_000)
    most = parser.parse_args().attempts
    results = {}
    for attempts, files in (most // 100, 1), (most, 1), (most, 5000):
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, spawn) as fresh:
            fill(Path(name), attempts, files)
            disk_mb = sum(path.stat().st_size for path in Path(name).iterdir()) >> 20
            result = fresh.submit(measure, Path(name)).result() | {"disk_mb": disk_mb}
        print(f"{attempts} attempts in {files} file(s): {result}", flush=True)
        results[f"{attempts}_in_{files}"] = result
    print(json.dumps(results))


if __name__ == "__main__":
    main()
