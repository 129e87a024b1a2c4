"""What packs save when they follow a workflow from rule to rule, and what they cost."""

import time
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import median

from snakemake_executor_plugin_oomaware.store.packs import read_packs
from tests.benchmarks.short_jobs import BOTH, pipeline, slurm_jobs
from tests.cluster import workloads
from tests.lab import Project

UNPACKED = ("--oomaware-direct",)
RULES = 30
BARE = f"""
    for n in $(seq {RULES}); do
        sbatch --mem=500 --time=5 --wrap "touch $n.txt"
        until [ -e $n.txt ]; do sleep 0.02; done
    done
"""
# Between 500 and 1000 MB, and another size for each job, as when memory follows the input's size.
SCATTERED_MB = (
    "lambda wildcards, step=step: "
    "__import__('random').Random(f'{step} {wildcards.sample}').randint(500, 1000)"
)


@contextmanager
def timed(cluster, snakefile, *flags, executor="oomaware", cache_s=0):
    """Run a workflow that has no history. Gives the project and the seconds."""
    cluster.equip(replace(cluster.site, cached_fs=cache_s))
    with closing(Project(cluster)) as project:
        cluster.equip(cluster.site.bare)  # for later projects
        project.snakefile(snakefile)
        began = time.monotonic()
        project.snakemake("-j100", *flags, executor=executor, timeout=1800)
        yield project, time.monotonic() - began


def seconds(*args, **options):
    with timed(*args, **options) as (_, took):
        return took


@contextmanager
def queue_of(cluster, wait_s):
    conf = cluster.site.slurm_conf
    cluster.reconfigure(slurm_conf=conf, job_submit=f"job.begin_time = os.time() + {wait_s}")
    try:
        yield
    finally:
        cluster.reconfigure(slurm_conf=conf)


def in_a_row(cluster, repeats):
    return median(seconds(cluster, pipeline(RULES, 1), *BOTH) for _ in range(repeats))


def against_bare_sbatch(cluster, repeats):
    """The loop runs once: its time is that of SLURM's scheduling passes."""
    ours = in_a_row(cluster, repeats)
    with closing(Project(cluster)) as project:
        began = time.monotonic()
        project.run("bash", "-ec", BARE, timeout=1800)
        bare = time.monotonic() - began
    figure = f"{ours:.1f} s; a bare sbatch loop {bare:.1f} s, {bare / ours:.1f}x"
    yield f"{RULES} rules in a row, direct and packed", figure


def against_the_incumbent(cluster, repeats):
    """The `slurm` executor runs once: most of its time is fixed waits."""
    ours, eager = in_a_row(cluster, repeats), "--slurm-init-seconds-before-status-checks=1"
    theirs = seconds(cluster, pipeline(RULES, 1), eager, executor="slurm")
    figure = f"{ours:.1f} s; `slurm`, polling every second, {theirs:.0f} s, {theirs / ours:.0f}x"
    yield f"{RULES} rules in a row, direct and packed", figure


def with_a_queue(cluster, _):
    """Each runs once: most of the time is the queue's."""
    runs = []
    with queue_of(cluster, 10):
        for flags in (BOTH, UNPACKED):
            with timed(cluster, pipeline(6, 20), *flags) as (project, took):
                runs.append((took, slurm_jobs(project)))
    (packed_s, packs), (alone_s, alone) = runs
    yield (
        "20 samples through 6 rules, with 10 s in the queue",
        f"{packed_s:.1f} s in {packs} SLURM jobs; without packs {alone_s:.1f} s in {alone}: "
        f"{alone_s / packed_s:.1f}x as fast, {alone / packs:.1f}x fewer",
    )


def waste(cluster, _):
    """Shares of the memory-time that the packs held."""
    snakefile = pipeline(6, 20, SCATTERED_MB, "sleep 3; ")
    with queue_of(cluster, 10), timed(cluster, snakefile, *BOTH) as (project, took):
        attempts, count = workloads.attempts(project), slurm_jobs(project)
        packs = list(read_packs(project.path / ".snakemake/oomaware/history"))
    held = sum(pack.mem_mb * pack.held_s for pack in packs)
    idle = sum(pack.mem_mb * pack.idle_s for pack in packs)
    spare = sum((each["mem_mb"] - each["asked_mb"]) * each["wall_s"] for each in attempts)
    yield (
        "20 samples through 6 rules of 3 s and 500 to 1000 MB, with 10 s in the queue",
        f"{took:.0f} s in {count} SLURM jobs; of the memory held, {spare / held:.1%} was more "
        f"than the job asked for, and {idle / held:.1%} idle",
    )


def on_an_idle_cluster(cluster, _, jobs=24):
    """More jobs than go out before a rule's length is known, so the last of them wait for that."""
    snakefile = pipeline(1, jobs, work="sleep 20; ")
    packed, alone = (seconds(cluster, snakefile, *flags) for flags in (BOTH, UNPACKED))
    figure = f"{packed:.1f} s; without packs {alone:.1f} s: {packed / alone - 1:+.0%}"
    yield f"{jobs} jobs of 20 s on an idle cluster", figure


def with_caches(cluster, repeats):
    """Each job's output is in a new folder. The two kinds of run take turns."""
    turns = [
        [seconds(cluster, pipeline(8, 1), *BOTH, cache_s=cache_s) for cache_s in (30, 0)]
        for _ in range(repeats)
    ]
    cached, local = (median(column) for column in zip(*turns, strict=True))
    figure = f"{cached:.1f} s with 30 s caches, {local:.1f} s without: {cached / local:.2f}x"
    yield "8 rules in a row, direct and packed", figure
