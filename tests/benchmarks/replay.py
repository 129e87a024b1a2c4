"""Replay per-job traces under `--oomaware-learn fit`, with the planner and scouts of a real run.

A trace is a CSV file with the columns rule, order, input_mb, peak_mb, runtime_s, requested_mb and,
for --fit-runtime, requested_s. Jobs are handed over in trace order, with no DAG. --in-flight of
them are held, waiting or running at a time, and --width run. An attempt is killed if its peak
exceeds its size, costs size x runtime x --fail-frac, and is retried at once in the same slot. The
policy sees the attempts that have ended and how long the running ones have taken, but never the
peak of a job that runs or was killed.

Waiting jobs start in the order in which they were submitted. One that is resized is cancelled and
submitted again, and so loses its turn. A round of resizing costs one scancel, and one sbatch for
each rule and new request.

A sample that is --failing crashes at the end of its run, whatever its size, or with --leaking is
killed at every size until its retries run out. Only the other jobs are then scored, and compared
with a replay in which no sample fails.

The last line is JSON: allocated over needed GB-hours (geometric mean of the traces), OOM kills per
100 jobs (their mean), and the like for time limits, lost turns, calls and the time it all took.
"""

import argparse
import csv
import heapq
import json
import math
import random
from collections import Counter, deque
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Self

from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause, Identity
from snakemake_executor_plugin_oomaware.model.cluster import Cluster, Partition
from snakemake_executor_plugin_oomaware.model.job import (
    Declared,
    JobSpec,
    LaunchKind,
    Request,
    Retries,
)
from snakemake_executor_plugin_oomaware.site.placer import Placer
from snakemake_executor_plugin_oomaware.sizing.learning import Learner
from snakemake_executor_plugin_oomaware.sizing.planner import Planner
from snakemake_executor_plugin_oomaware.sizing.plans import Allocated, Plan, SizingOptions
from snakemake_executor_plugin_oomaware.sizing.resizing import Scouts

COLD_MB = 1024
SITE_DEFAULT_MB = 4000
LEAST_REQUEST_MB = 128
RETRIES = 20
DEFAULT_OOM_RETRIES = 3
POLL_S = 30
DRIFT = 0.05
COLD_HELP = f"the Snakefile's value (1g); with `default`, the site gives {SITE_DEFAULT_MB} MB"
SUMMED_UP_BY = {  # the other figures by their mean
    "allocated_over_needed": geometric_mean,
    "floor": geometric_mean,
    "cost_of_failing": geometric_mean,
    "time_limits_shrink": geometric_mean,
    "most_lost_turns": max,
}


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    spec: JobSpec
    peak_mb: float
    runtime_s: float
    fails: bool = False


@dataclass(frozen=True, slots=True)
class Score:
    allocated_over_needed: float
    floor: float  # the same, if each job got just its peak once its rule had a success
    kills_per_100: float
    time_limits_shrink: float | None  # the sum of those asked for over the sum of ours
    timeouts_per_100: float | None
    lost_turns_per_100: float
    most_lost_turns: int  # by one job
    resize_calls_per_1000: float  # of scancel and sbatch
    hours: float
    cost_of_failing: float | None = None  # the others' memory over what they get without


def load(path: Path, args: argparse.Namespace) -> list[Job]:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    if all(row["order"] for row in rows):
        rows.sort(key=lambda row: int(row["order"]))
    return [_job(number, row, args) for number, row in enumerate(rows)]


def _job(number: int, row: dict[str, str], args: argparse.Namespace) -> Job:
    input_mb = float(row["input_mb"]) if row["input_mb"] else None
    mem_mb = round(float(row["requested_mb"] or 0)) if args.cold == "request" else 0
    minutes = math.ceil(float(row.get("requested_s") or 0) / 60) if args.fit_runtime else 0
    mem_mb = None if args.cold == "default" else max(mem_mb or COLD_MB, LEAST_REQUEST_MB)
    request = Request(mem_mb, runtime=minutes or None)
    spec = JobSpec(
        Identity(row["rule"], {"job": str(number)}, input_mb=input_mb),
        declared=dict.fromkeys(range(1, RETRIES + 2), Declared(request)),
        retries=Retries(RETRIES, RETRIES),
        launch=LaunchKind.DIRECT,  # the traces' peaks hold no Snakemake
    )
    return Job(spec, float(row["peak_mb"]), float(row["runtime_s"]))


def drifted(job: Job, rng: random.Random) -> Job:
    """The same job in another run: its peak and its input size each move a little."""
    peak_factor, input_factor = (rng.uniform(1 - DRIFT, 1 + DRIFT) for _ in range(2))
    identity = job.spec.identity
    identity = replace(identity, input_mb=identity.input_mb and identity.input_mb * input_factor)
    return Job(replace(job.spec, identity=identity), job.peak_mb * peak_factor, job.runtime_s)


def failing(job: Job, *, leaking: bool) -> Job:
    """The same job with bad input, and with the retries that a run has by default."""
    spec = replace(job.spec, retries=Retries(0, DEFAULT_OOM_RETRIES))
    return Job(spec, math.inf if leaking else job.peak_mb, job.runtime_s, fails=True)


class Replay:
    def __init__(self, learner: Learner, args: argparse.Namespace) -> None:
        partition = Partition("main", default_mem_per_node=SITE_DEFAULT_MB)
        placer = Placer(Cluster(partitions={"main": partition} if args.cold == "default" else {}))
        options = SizingOptions(learn="fit", fit_runtime=args.fit_runtime)
        self.args, self.planner = args, Planner(options, learner, lambda _: placer)
        self.scouts = Scouts(args.scouts, None, self.planner.needs_scouts)
        self.queue: dict[Job, Plan] = {}  # the next to start comes first
        self.lost_turns = Counter[Job]()
        self.running: list[tuple[float, int, float, Job, Plan, Cause]] = []  # by end
        self.allocated, self.kills = Counter[Job](), Counter[Job]()
        self.at_best = Counter[Job]()
        self.now = self.next_poll = 0.0
        self.attempts = self.minutes = self.calls = self.timeouts = 0

    def run(self, jobs: list[Job]) -> Self:
        to_come, in_flight = deque(jobs), 0
        while to_come or in_flight:
            while to_come and in_flight < (self.args.in_flight or self.args.width):
                job, in_flight = to_come.popleft(), in_flight + 1
                self.scouts.add(job, job.spec, self.now)
            self.submit()
            self.resize()
            while self.queue and len(self.running) < self.args.width:
                job = next(iter(self.queue))
                self.start(job, self.queue.pop(job))
            in_flight -= self.end_one()
        return self

    def score(self, jobs: list[Job]) -> Score:
        asked = sum(job.spec.at(1).request.runtime or 0 for job in jobs)
        needed = sum(job.peak_mb * job.runtime_s for job in jobs)
        return Score(
            sum(self.allocated[job] for job in jobs) / needed,
            sum(self.at_best[job] for job in jobs) / needed,
            100 * sum(self.kills[job] for job in jobs) / len(jobs),
            asked / self.minutes if asked else None,
            100 * self.timeouts / len(jobs) if asked else None,
            100 * self.lost_turns.total() / len(jobs),
            max(self.lost_turns.values(), default=0),
            1000 * self.calls / len(jobs),
            self.now / 3600,
        )

    def submit(self) -> None:
        for job in self.scouts.release(self.now):
            self.queue[job] = self.planner.first(job.spec, 1)

    def resize(self) -> None:
        if not (rules := self.planner.rules_to_resize()):
            return
        arrays: dict[tuple[str, Request], dict[Job, Plan]] = {}
        for job, plan in self.queue.items():
            rule = job.spec.identity.rule
            if rule in rules and (resized := self.planner.resize(job.spec, plan)):
                arrays.setdefault((rule, resized.request), {})[job] = resized
        for array in arrays.values():
            for job, plan in array.items():
                del self.queue[job]
                self.queue[job] = plan
                self.lost_turns[job] += 1
        if arrays:
            self.calls += 1 + len(arrays)

    def start(self, job: Job, plan: Plan) -> None:
        request, seconds = plan.request, job.runtime_s
        cause = Cause.FAILED if job.fails else Cause.SUCCESS
        if job.peak_mb > granted_mb(plan):
            cause, seconds = Cause.OOM, seconds * self.args.fail_frac
        if request.runtime and seconds > 60 * request.runtime:
            cause, seconds = Cause.TIMEOUT, 60 * request.runtime
        self.attempts += 1
        self.allocated[job] += granted_mb(plan) * seconds
        if self.planner.needs_scouts(job.spec):
            self.at_best[job] += granted_mb(plan) * seconds
        elif cause is Cause.SUCCESS:
            self.at_best[job] += job.peak_mb * seconds
        self.minutes += request.runtime or 0
        heapq.heappush(
            self.running, (self.now + seconds, self.attempts, self.now, job, plan, cause)
        )

    def end_one(self) -> bool:
        """True if the job is done."""
        self.now, number, began, job, plan, cause = heapq.heappop(self.running)
        self.kills[job] += cause is Cause.OOM
        self.timeouts += cause is Cause.TIMEOUT
        record = AttemptRecord(
            "",
            job.spec.identity,
            plan.attempt,
            cause,
            asked_mb=plan.declared.request.node_mem_mb,
            mem_mb=granted_mb(plan),
            reason=plan.reason,
            runtime=plan.request.runtime,
            peak_mb=job.peak_mb if cause is Cause.SUCCESS else None,
            wall_s=self.now - began,
            slurm_id=str(number),
            sizing=plan.sizing,
            launch=job.spec.launch,
        )
        self.planner.observe(record)
        if self.args.fit_runtime and self.now >= self.next_poll:
            self.next_poll = self.now + POLL_S
            for _, _, since, other, its_plan, _ in self.running:
                self.planner.observe_running(other.spec, its_plan, None, self.now - since)
        if cause is not Cause.SUCCESS:
            step = self.planner.after(job.spec, plan, cause, Allocated.of(record))
            if isinstance(step, Plan):
                self.start(job, step)
                return False
            assert job.fails, step.reason
        self.scouts.ended(job)
        return True


def granted_mb(plan: Plan) -> int:
    return plan.request.node_mem_mb or SITE_DEFAULT_MB


def measure(path: Path, args: argparse.Namespace) -> Score:
    jobs, rng = load(path, args), random.Random(args.seed)
    earlier: list[Job] = []
    if args.shuffle:
        rng.shuffle(jobs)
    if args.new_samples:
        first = set(rng.sample(jobs, len(jobs) // 2))
        earlier, jobs = [j for j in jobs if j in first], [j for j in jobs if j not in first]
    elif args.second_run:
        earlier, jobs = jobs, [drifted(job, rng) for job in jobs]
    bad = set(rng.sample(jobs, int(len(jobs) * args.failing / 100)))
    good = [job for job in jobs if job not in bad]

    def scored(run: list[Job]) -> Score:
        learner = Learner()
        Replay(learner, args).run(earlier)
        return Replay(learner, args).run(run).score(good)

    sound = scored(jobs)
    if not bad:
        return sound
    score = scored([failing(job, leaking=args.leaking) if job in bad else job for job in jobs])
    return replace(score, cost_of_failing=score.allocated_over_needed / sound.allocated_over_needed)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("traces", nargs="+", type=Path)
    add("--cold", choices=("1g", "request", "default"), default="1g", help=COLD_HELP)
    add("--second-run", action="store_true", help="score a rerun, with jobs moved by up to 5%%")
    add("--new-samples", action="store_true", help="run half of the jobs, then score the rest")
    add("--failing", type=float, default=0, metavar="PERCENT", help="samples that always fail (0)")
    add("--leaking", action="store_true", help="they fail by running out of memory")
    add("-W", "--width", type=int, default=32, help="jobs running (32)")
    add("--in-flight", type=int, metavar="N", help="jobs handed over and not done (the width)")
    add("--scouts", type=int, default=0, metavar="N", help="with no limit on the wait (0: none)")
    add("--fit-runtime", action="store_true", help="enforce time limits, and lower them")
    add("--fail-frac", type=float, default=1.0, help="share of its runtime a killed job lasts (1)")
    add("--shuffle", action="store_true", help="start the jobs in a random order")
    add("--seed", type=int, default=0, help="for all that is random (0)")
    args = parser.parse_args()
    if args.width < 1 or (args.in_flight is not None and args.in_flight < 1) or args.scouts < 0:
        parser.error("--width and --in-flight must be 1 or more, and --scouts 0 or more")
    if not 0 <= args.failing < 100:
        parser.error("--failing must be at least 0 and below 100")
    return args


def main() -> None:
    args = parse_arguments()
    scores = []
    for path in args.traces:
        scores.append(score := measure(path, args))
        line = f"{path.stem:24} {score.allocated_over_needed:5.2f} ({score.kills_per_100:.1f})"
        if score.time_limits_shrink:
            line += f"  time limits / {score.time_limits_shrink:.1f} ({score.timeouts_per_100:.2f})"
        if score.cost_of_failing:
            line += f"  cost of failing samples {score.cost_of_failing - 1:+.1%}"
        print(line, flush=True)
    overall = {}
    for name in asdict(scores[0]):
        if figures := [x for score in scores if (x := getattr(score, name)) is not None]:
            overall[name] = round(SUMMED_UP_BY.get(name, fmean)(figures), 3)
    print(json.dumps(overall))


if __name__ == "__main__":
    main()
