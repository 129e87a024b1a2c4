"""Replay per-job memory traces under the `fit` policy.

A trace is a CSV file with the columns rule, order, input_mb, peak_mb, runtime_s, requested_mb.
Jobs start in trace order, --width at a time, with no DAG and no queue wait. An attempt is killed
if its peak exceeds its size, costs size x runtime x --fail-frac, and is retried at once in the
same slot. The policy sees only attempts that have ended, and never the peak of a killed one.

The last line is JSON: allocated over needed GB-hours (geometric mean of the traces) and OOM kills
per 100 jobs (their mean).
"""

import argparse
import csv
import heapq
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, geometric_mean

from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause, Identity
from snakemake_executor_plugin_oomaware.policy.sizing.learn import Learner

COLD_MB = 1024
FLOOR_MB = 128  # the traces' peaks hold no Snakemake, so the product's own floor does not apply
GROWTH = 2
DRIFT = 0.05


@dataclass(frozen=True, slots=True)
class Job:
    identity: Identity
    asked_mb: int
    peak_mb: float
    runtime_s: float


@dataclass(frozen=True, slots=True)
class Score:
    allocated_over_needed: float
    kills_per_100: float


def load(path: Path, cold: str) -> list[Job]:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    if all(row["order"] for row in rows):
        rows.sort(key=lambda row: int(row["order"]))
    return [_job(number, row, cold) for number, row in enumerate(rows)]


def _job(number: int, row: dict[str, str], cold: str) -> Job:
    input_mb = float(row["input_mb"]) if row["input_mb"] else None
    request = round(float(row["requested_mb"] or 0)) if cold == "request" else 0
    return Job(
        identity=Identity(row["rule"], {"job": str(number)}, input_mb=input_mb),
        asked_mb=max(request or COLD_MB, FLOOR_MB),
        peak_mb=float(row["peak_mb"]),
        runtime_s=float(row["runtime_s"]),
    )


def drifted(job: Job, rng: random.Random) -> Job:
    """The same job in another run: its peak and its input size each move a little."""
    peak_factor, input_factor = (rng.uniform(1 - DRIFT, 1 + DRIFT) for _ in range(2))
    input_mb = job.identity.input_mb
    identity = replace(job.identity, input_mb=input_mb and input_mb * input_factor)
    return replace(job, identity=identity, peak_mb=job.peak_mb * peak_factor)


def first_size(learner: Learner, job: Job) -> int:
    advice = learner.first(job.identity, job.asked_mb, lower=True)
    return max(advice.mem_mb, FLOOR_MB) if advice else job.asked_mb


def retry_size(learner: Learner, job: Job, failed_mb: int) -> int:
    planned = job.asked_mb if failed_mb < job.asked_mb else GROWTH * failed_mb
    advice = learner.retry(job.identity, job.asked_mb, failed_mb, planned, lower=True)
    return advice.mem_mb if advice else planned


def replay(jobs: list[Job], learner: Learner, width: int, fail_frac: float) -> Score:
    running: list[tuple[float, int, int, int]] = []  # end, job's number, size, attempt
    now, allocated, kills, started = 0.0, 0.0, 0, 0

    def launch(number: int, size: int, attempt: int) -> float:
        job = jobs[number]
        seconds = job.runtime_s * (1 if job.peak_mb <= size else fail_frac)
        heapq.heappush(running, (now + seconds, number, size, attempt))
        return size * seconds

    while running or started < len(jobs):
        while started < len(jobs) and len(running) < width:
            allocated += launch(started, first_size(learner, jobs[started]), 1)
            started += 1
        now, number, size, attempt = heapq.heappop(running)
        job = jobs[number]
        record = AttemptRecord(
            "", job.identity, attempt, Cause.OOM, asked_mb=job.asked_mb, mem_mb=size
        )
        if job.peak_mb <= size:
            learner.observe(replace(record, outcome=Cause.SUCCESS, peak_mb=job.peak_mb))
        else:
            kills += 1
            learner.observe(record)
            next_attempt = attempt if size < job.asked_mb else attempt + 1
            allocated += launch(number, retry_size(learner, job, size), next_attempt)
    needed = sum(job.peak_mb * job.runtime_s for job in jobs)
    return Score(allocated / needed, 100 * kills / len(jobs))


def measure(path: Path, args: argparse.Namespace) -> Score:
    jobs, learner, rng = load(path, args.cold), Learner(), random.Random(args.seed)
    if args.shuffle:
        rng.shuffle(jobs)
    score = replay(jobs, learner, args.width, args.fail_frac)
    if args.second_run:
        return replay([drifted(job, rng) for job in jobs], learner, args.width, args.fail_frac)
    return score


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("traces", nargs="+", type=Path)
    add("--cold", choices=("1g", "request"), default="1g", help="the Snakefile's value (1g)")
    add("--second-run", action="store_true", help="score a rerun, with jobs moved by up to 5%%")
    add("-W", "--width", type=int, default=32, help="jobs in flight (32)")
    add("--fail-frac", type=float, default=1.0, help="share of its runtime a killed job lasts (1)")
    add("--shuffle", action="store_true", help="start the jobs in a random order")
    add("--seed", type=int, default=0, help="for --second-run and --shuffle (0)")
    args = parser.parse_args()
    if args.width < 1:
        parser.error("--width must be 1 or more")
    return args


def main() -> None:
    args = parse_arguments()
    scores = [measure(path, args) for path in args.traces]
    for path, score in zip(args.traces, scores, strict=True):
        print(f"{path.stem:24} {score.allocated_over_needed:5.2f} ({score.kills_per_100:.1f})")
    overall = {
        "allocated_over_needed": geometric_mean(score.allocated_over_needed for score in scores),
        "kills_per_100": fmean(score.kills_per_100 for score in scores),
    }
    print(json.dumps({name: round(figure, 3) for name, figure in overall.items()}))


if __name__ == "__main__":
    main()
