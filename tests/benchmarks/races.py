"""How long workflows take and how often they call SLURM."""

import time
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from statistics import mean, median

from snakemake_executor_plugin_oomaware.jobstep.cgroup import node_oom_kills
from tests.cluster import workloads
from tests.lab import Project

LINKS = 8
CHAIN = f"""
    rule all:
        input: "{LINKS}.txt"
    rule link:
        input: lambda wildcards: f"{{int(wildcards.n) - 1}}.txt" if wildcards.n != "1" else []
        output: "{{n}}.txt"
        resources: mem_mb=1000, runtime=5
        shell: "touch {{output}}"
"""
CHAIN_OF_FOLDERS = CHAIN.replace(".txt", "/out.txt")
GREEDY = """
    rule work:
        output: "out"
        resources: mem_mb=lambda wildcards, attempt: attempt * 400, runtime=5
        retries: 5
        shell: "echo >> runs; %s; touch {output}"
"""
BARE = f"""
    for n in $(seq {LINKS}); do
        sbatch --mem=1000 --wrap "touch $n.txt"
        until [ -e $n.txt ]; do sleep 0.02; done
    done
"""
OURS, DIRECT, BARE_SBATCH = "oomaware", "oomaware, direct", "a bare sbatch loop"
EAGER, DEFAULTS = "`slurm`, polling every second", "`slurm` at its defaults"


def snakemake(project, contender, *args, poll_s=1):
    if contender in (OURS, DIRECT):
        return project.snakemake(
            *args, *["--oomaware-direct"] * (contender == DIRECT), timeout=1800
        )
    eager = [f"--slurm-init-seconds-before-status-checks={poll_s}"] * (contender != DEFAULTS)
    return project.snakemake(*eager, *args, executor="slurm", timeout=1800)


def chain(cluster, contender):
    with closing(Project(cluster)) as project:
        project.snakefile(CHAIN)
        began = time.monotonic()
        if contender == BARE_SBATCH:
            project.run("bash", "-ec", BARE, timeout=1800)
        else:
            snakemake(project, contender)
        assert project.exists(f"{LINKS}.txt")
        return {"s": time.monotonic() - began}


def greedy(cluster, contender):
    with closing(Project(cluster)) as project:
        project.snakefile(GREEDY % "python hog.py 1250")
        workloads.install(project)
        began = time.monotonic()
        snakemake(project, contender)
        took = time.monotonic() - began
        held = [
            (job.end - job.start).total_seconds() * job.mem_mb for job in project.settled_jobs()
        ]
        return {"s": took, "GB-s": sum(held) / 1000, "runs": len(workloads.lines(project))}


def against_the_incumbent(cluster, repeats):
    """One run at a time. Most of the `slurm` executor's time is fixed waits, so it runs once."""
    ours = [(race, contender) for race in (chain, greedy) for contender in (OURS, DIRECT)]
    theirs = [(race, contender) for race in (chain, greedy) for contender in (EAGER, DEFAULTS)]
    results = defaultdict(list)
    for race, contender in [*ours, (chain, BARE_SBATCH)] * repeats + theirs:
        results[race, contender].append(race(cluster, contender))

    for title, race, unit in (
        (f"{LINKS} jobs in a row", chain, "s"),
        *(("A rule that needs a fourth attempt", greedy, unit) for unit in ("s", "GB-s", "runs")),
    ):
        for contender in (OURS, DIRECT, BARE_SBATCH, EAGER, DEFAULTS):
            if each := [result[unit] for result in results[race, contender]]:
                all_of_them = ", ".join(f"{value:.1f}" for value in each)
                yield f"{title}: {contender}", f"{mean(each):.1f} {unit} ({all_of_them})"


def cost_of_caches(cluster, repeats):
    """The two kinds of run take turns, so that a change in the machine's load hits both."""
    for contender in (OURS, DIRECT):
        turns = [[new_folders(cluster, contender, s) for s in (30, 0)] for _ in range(repeats)]
        cached, local = (median(column) for column in zip(*turns, strict=True))
        yield (
            f"{LINKS} jobs in a row, each with a new folder: {contender}",
            f"{cached:.1f} s with 30 s caches, {local:.1f} s without: {cached / local:.2f}x",
        )


def new_folders(cluster, contender, cache_s):
    cluster.equip(replace(cluster.site, cached_fs=cache_s))
    with closing(Project(cluster)) as project:
        cluster.equip(cluster.site.bare)  # for later projects
        project.snakefile(CHAIN_OF_FOLDERS)
        began = time.monotonic()
        snakemake(project, contender)
        assert project.exists(f"{LINKS}/out.txt")
        return time.monotonic() - began


def where_the_allocation_goes(cluster, repeats):
    for contender in (OURS, DIRECT):
        shares = [before_and_after(cluster, contender) for _ in range(repeats)]
        before, after = (median(column) for column in zip(*shares, strict=True))
        yield (
            f"That rule's GB-seconds: {contender}",
            f"{before:.1f} before its command begins, {after:.1f} from then on",
        )


def before_and_after(cluster, contender):
    """The greedy rule's GB-seconds, split at the moment when its command begins."""
    with closing(Project(cluster)) as project:
        project.snakefile(GREEDY % "date +%s.%N >> began; python hog.py 1250")
        workloads.install(project)
        snakemake(project, contender)
        before = after = 0.0
        began = map(float, workloads.lines(project, "began"))
        for attempt, moment in zip(workloads.attempts(project), began, strict=True):
            command_s, gb = attempt["ended"] - moment, attempt["mem_mb"] / 1000
            before += gb * (attempt["wall_s"] - command_s)
            after += gb * command_s
        return before, after


def kill_to_sbatch(cluster, repeats):
    """The job first idles, so that the executor has backed off as far as it ever does."""
    delays = []
    for repeat in range(repeats):
        with closing(Project(cluster)) as project:
            idle = f"[ {{resources.mem_mb}} -gt 400 ] || sleep {60 + repeat / repeats}"
            project.snakefile(GREEDY % f"{idle}; python pool.py 500")
            workloads.install(project)
            project.wrap("sbatch", 'date +%s.%N >> sbatch_at; exec $REAL "$@"')
            before, run = node_oom_kills(), project.start()
            while node_oom_kills() == before and run.running:
                time.sleep(0.005)
            killed = time.time()
            run.wait(ok=True)
            delays.append(float(workloads.lines(project, "sbatch_at")[1]) - killed)
    figure = f"{median(delays):.2f} s (at most {max(delays):.2f})"
    yield "Kernel kill to the retry's sbatch, parent hanging", figure


def commands_for_sixty_jobs(cluster, _):
    for contender, label in ((OURS, OURS), (EAGER, "`slurm`, polling every 2 s")):
        with closing(Project(cluster)) as project:
            project.snakefile("""
                rule all:
                    input: expand("{n}.txt", n=range(60))
                rule work:
                    output: "{n}.txt"
                    resources: mem_mb=1000, runtime=30
                    shell: "touch {output}"
            """)
            for command in (
                "sbatch",
                "squeue",
                "sacct",
                "scancel",
                "scontrol",
                "sinfo",
                "sacctmgr",
            ):
                where = "${SLURM_JOB_ID:+in_jobs}"
                project.wrap(command, f'echo >> {project.path}/calls{where}; exec $REAL "$@"')
            snakemake(project, contender, "-j60", poll_s=2)
            host, nodes = (
                len(workloads.lines(project, name)) for name in ("calls", "callsin_jobs")
            )
            yield f"SLURM commands for 60 alike jobs: {label}", f"{host}, and {nodes} from jobs"
