"""What direct jobs and packs save."""

import json
import time
from contextlib import closing
from statistics import median

from tests.benchmarks import footprint
from tests.cluster import workloads
from tests.lab import Project

BOTH = ("--oomaware-direct", "--oomaware-pack=30")
TRIVIAL = """
    rule all:
        input: expand("out/{n}", n=range(%d))
    rule work:
        output: "out/{n}"
        resources: mem_mb=1000, runtime=1
        shell: "touch {output}"
"""
# Each sample passes through the rules in turn.
PIPELINE = """
    RULES, SAMPLES = {rules}, {samples}
    rule all:
        input: expand(f"{{RULES}}/{{{{sample}}}}", sample=range(SAMPLES))
    for step in range(1, RULES + 1):
        rule:
            name: f"step{{step}}"
            input: f"{{step - 1}}/{{{{sample}}}}" if step > 1 else []
            output: f"{{step}}/{{{{sample}}}}"
            resources: mem_mb={mem_mb}, runtime=5
            shell: "{work}touch {{output}}"
"""
HEAVY = """
    import time
    TABLE = b"a" * (300 << 20)
    time.sleep(5)
"""
# Snakemake, with its CPU time split by whether one of the executor's functions is on the stack.
SAMPLED = """
import atexit, json, resource, signal, time, traceback
from snakemake.cli import main
spent = {"ours": 0.0, "theirs": 0.0}
def sample(_, frame):
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    who = "ours" if any("plugin_oomaware" in name for name in files) else "theirs"
    spent[who] += time.process_time() - sum(spent.values())
def write():
    signal.setitimer(signal.ITIMER_PROF, 0)
    spent["mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    with open("spent.json", "w") as file:
        json.dump(spent, file)
atexit.register(write)
signal.signal(signal.SIGPROF, sample)
signal.setitimer(signal.ITIMER_PROF, 0.005, 0.005)
main()
"""


def pipeline(rules, samples, mem_mb=500, work=""):
    return PIPELINE.format(rules=rules, samples=samples, mem_mb=mem_mb, work=work)


def trivial(cluster, jobs, flags, preamble=""):
    with closing(Project(cluster)) as project:
        project.snakefile(preamble + TRIVIAL % jobs)
        began = time.monotonic()
        project.snakemake(f"-j{jobs}", *flags, timeout=3600)
        took = time.monotonic() - began
        attempts = workloads.attempts(project)
        assert len(list(project.path.glob("out/*"))) == len(attempts) == jobs
        each = {key: median(attempt[key] for attempt in attempts) for key in ("wall_s", "peak_mb")}
        return {"s": took, "slurm_jobs": slurm_jobs(project), **each}


def slurm_jobs(project):
    """Those that have run. An array's spare task is cancelled, or does nothing."""
    return sum(bool(job.nodes) for job in workloads.without_spares(project.settled_jobs()))


def packed(cluster, repeats, jobs=200):
    """The slow way runs once."""
    runs = [trivial(cluster, jobs, BOTH) for _ in range(repeats)]
    took, most = median(run["s"] for run in runs), max(run["slurm_jobs"] for run in runs)
    plain = trivial(cluster, jobs, ())
    yield f"{jobs} trivial jobs, direct and packed", f"{took:.1f} s, in at most {most} SLURM jobs"
    yield f"{jobs} trivial jobs, with neither", f"{plain['s']:.1f} s, {plain['s'] / took:.1f}x"


def heavy_snakefile(cluster, repeats, jobs=25):
    turns = [[trivial(cluster, jobs, BOTH, top) for top in ("", HEAVY)] for _ in range(repeats)]
    for label, runs in zip(("light", "heavy"), zip(*turns, strict=True), strict=True):
        wall, peak, took = (median(run[key] for run in runs) for key in ("wall_s", "peak_mb", "s"))
        yield (
            f"One of {jobs} direct and packed jobs, {label} Snakefile",
            f"{wall:.2f} s, {peak:.0f} MB; the whole run {took:.1f} s",
        )


def scale(cluster, _, sizes=(1000, 10_000), rules=10):
    """On the submit host. All memory above a dry run's counts as ours."""
    flags = ["--executor=oomaware", "-j500", "--scheduler=greedy", "--scheduler-subsample=500"]
    flags += ["--max-jobs-per-timespan=500/1s", "--quiet=all", *BOTH]
    for jobs in sizes:
        with closing(Project(cluster)) as project:
            project.snakefile(pipeline(rules, jobs // rules))
            dry_mb = footprint.peak_mb(project, "snakemake", "--dry-run", *flags)
            began = time.monotonic()
            project.run("python", "-c", SAMPLED, *flags, timeout=7200)
            took, spent = time.monotonic() - began, json.loads(project.read("spent.json"))
            assert len(list(project.path.glob("[0-9]*/*"))) == jobs
            ours, theirs = (1000 * spent[who] / jobs for who in ("ours", "theirs"))
            yield (
                f"{jobs:,} direct and packed jobs of {rules} rules",
                f"{took:.0f} s, {slurm_jobs(project)} SLURM jobs; CPU per job: {ours:.1f} "
                f"ms ours, {theirs:.1f} ms Snakemake's; {spent['mb'] - dry_mb:.0f} MB, "
                f"{1000 * (spent['mb'] - dry_mb) / jobs:.1f} kB per job",
            )
