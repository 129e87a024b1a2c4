"""Many jobs on a real cluster, with random OOMs, cancels, requeues and a restart of slurmctld.

    python -m tests.benchmarks.soak [--jobs N] [--seed S]

The jobs are of three rules in a row. Half run directly and half share packs, in all four
combinations. A cancelled job stays failed, so Snakemake is run again until nothing is left to do.
The soak fails unless every output is right, no job ever ran twice at once, and history accounts for
every job that SLURM has seen, but for packs and array tasks that run nothing. No fault may count
as a failure of the rule.
"""

import argparse
import json
import random
import time
from collections import Counter
from contextlib import closing

from tests.cluster import workloads
from tests.lab import Cluster, Project, Site

FLAGS = ("-j20", "--oomaware-direct", "--oomaware-pack=20")
CAUSES = {"success", "oom", "cancelled", "preempted"}
SNAKEFILE = """
    import json
    NEEDS = json.load(open("needs.json"))
    rule all:
        input: expand("out/{n}", n=range(len(NEEDS)))
    # By its last digit, a job is of one of three rules, and needs the job four before it.
    for name, digits, mem_mb in ("first", "0-3", 250), ("second", "4-7", 210), ("third", "89", 250):
        rule:
            name: name
            input: (lambda wildcards: f"out/{int(wildcards.n) - 4}") if name != "first" else []
            output: "out/{n}"
            wildcard_constraints: n=f"[0-9]*[{digits}]"
            params: need=lambda wildcards: NEEDS[int(wildcards.n)]
            resources:
                mem_mb=mem_mb,
                runtime=lambda wildcards: None if wildcards.n[-1] == "9" else 2,
                oom_pack=lambda wildcards: int(wildcards.n) % 2,
                oom_direct=lambda wildcards: int(wildcards.n) // 2 % 2,
            retries: 3
            shell:
                "exec 9> locks/{wildcards.n}; flock -n 9 || echo {wildcards.n} >> twice; "
                "echo begun > {output}; python hog.py {params.need} 1 || true; "
                "python -c 'print({wildcards.n} ** 2)' >> {output}"
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    dice = random.Random(args.seed)
    began = time.monotonic()
    with Cluster(Site(cpus=3)) as cluster, closing(Project(cluster)) as project:
        needs = [300 if dice.random() < 0.06 else 10 for _ in range(args.jobs)]
        project.write("needs.json", str(needs))
        project.write("locks/.keep", "")
        project.snakefile(SNAKEFILE)
        workloads.install(project)
        faults = disturbed_run(project, dice, args.jobs)
        project.snakemake("--rerun-incomplete", *FLAGS, timeout=3600)
        outcomes = audit(project, args.jobs)
    print(f"faults: {dict(faults)}\noutcomes: {dict(outcomes)}")
    print(f"{args.jobs} outputs right, in {time.monotonic() - began:.0f} s")


def disturbed_run(project, dice, jobs):
    faults = Counter()
    run = project.start("--keep-going", *FLAGS, "--oomaware-learn=off")
    while run.running:
        time.sleep(dice.uniform(2, 12))
        if not faults["restart"] and len(list(project.path.glob("out/*"))) > jobs / 3:
            project.cluster.stop("slurmctld")
            time.sleep(30)
            project.cluster.start("slurmctld")
            faults["restart"] += 1
            continue
        state, fault = dice.choice([("R", "scancel"), ("PD", "scancel"), ("R", "scontrol requeue")])
        ids = project.run("squeue", "-h", "-r", "-t", state, "-o", "%i").stdout.split()
        if ids and project.run(*fault.split(), dice.choice(ids), ok=None).code == 0:
            faults[f"{fault} ({state})"] += 1
    return faults


def audit(project, jobs):
    wrong = [n for n in range(jobs) if project.read(f"out/{n}") != f"begun\n{n * n}\n"]
    assert not wrong, f"wrong outputs: {wrong}"
    assert not project.exists("twice"), f"ran twice at once: {project.read('twice')}"
    files = project.path.glob(".snakemake/oomaware/history/*.jsonl")
    attempts = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    # A requeue can also be a job's last word: one that comes as the job ends is submitted anew.
    last_words = [each for each in attempts if "SLURM runs it again" not in each["next_step"]]
    recorded = {each["slurm_id"] for each in last_words}
    missing = [
        (job, [each for each in attempts if each["slurm_id"] == job.id])
        for job in project.settled_jobs()
        if job.runtime == 2 and job.id not in recorded and not runs_nothing(job)
    ]
    assert not missing, f"not accounted for, with what the history has of each: {missing}"
    endings = Counter(map(place, last_words))
    doubled = [each for each in last_words if endings[place(each)] > 1]
    assert not doubled, f"more than one outcome: {doubled}"
    blamed = [each for each in attempts if each["outcome"] not in CAUSES]
    assert not blamed, f"outcomes that none of the faults should have: {blamed}"
    successes = Counter(each["wildcards"]["n"] for each in attempts if each["outcome"] == "success")
    assert sorted(successes.values()) == [1] * jobs, "a job succeeded twice, or never"
    seats = {(each["slurm_id"], each["rule"]) for each in attempts if each["packed"]}
    assert len(seats) > len(dict(seats)), "no pack ran jobs of two rules"
    return Counter(each["outcome"] + " (packed)" * each["packed"] for each in attempts)


def runs_nothing(job):
    """A spare, or the task that got its array's id and stood aside, as the spare was cancelled."""
    return job.raw["JobId"] == job.raw.get("ArrayJobId") or not workloads.without_spares([job])


def place(attempt):
    """Where one attempt at most can have ended."""
    return attempt["slurm_id"], attempt["wildcards"]["n"] if attempt["packed"] else None


if __name__ == "__main__":
    main()
