"""How long workflows take and how often they call SLURM."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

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
GREEDY = """
    rule work:
        output: "out"
        resources: mem_mb=lambda wildcards, attempt: attempt * 400, runtime=5
        retries: 5
        shell: "echo >> runs; %s; touch {output}"
"""
BARE = f"""
    for n in $(seq {LINKS}); do
        sbatch --mem=1000 --wrap "$0 $n.txt"
        until [ -e $n.txt ]; do sleep 0.02; done
    done
"""
OURS, EAGER, DEFAULTS = "oomaware", "`slurm`, polling every second", "`slurm` at its defaults"
DIRECT = "oomaware, direct"
BARE_SBATCH, BARE_SNAKEMAKE = "a bare sbatch loop", "bare sbatch and one Snakemake each"
# The least that any executor could do, without and with one Snakemake in each job.
BARE_COMMANDS = {BARE_SBATCH: "touch", BARE_SNAKEMAKE: "snakemake -c1 --nolock --scheduler greedy"}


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
        if contender in BARE_COMMANDS:
            project.run("bash", "-ec", BARE, BARE_COMMANDS[contender], timeout=1800)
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
    """The contenders take turns. Runs at the defaults mostly sleep, and go on beside them."""
    results = defaultdict(list)

    def lane(turns):
        for _ in range(repeats):
            for race, contender in turns:
                results[race, contender].append(race(cluster, contender))

    in_turn = [(chain, contender) for contender in (OURS, BARE_SNAKEMAKE, EAGER)]
    in_turn += [(greedy, contender) for contender in (OURS, EAGER)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lane, [in_turn, [(chain, DEFAULTS)], [(greedy, DEFAULTS)]]))

    def middle(race, contender, unit):
        return median(result[unit] for result in results[race, contender])

    for title, race, unit in (
        (f"{LINKS} jobs in a row", chain, "s"),
        *(("A rule that needs a fourth attempt", greedy, unit) for unit in ("s", "GB-s", "runs")),
    ):
        for contender in (OURS, EAGER, DEFAULTS):
            value, each = middle(race, contender, unit), results[race, contender]
            ratio = value / middle(race, OURS, unit)
            all_of_them = ", ".join(f"{result[unit]:.1f}" for result in each)
            yield f"{title}: {contender}", f"{value:.1f} {unit}, {ratio:.1f}x ({all_of_them})"
    bare = middle(chain, BARE_SNAKEMAKE, "s")
    yield f"{LINKS} jobs in a row: {BARE_SNAKEMAKE}", f"{bare:.1f} s"
    yield "Our time per job above that", f"{(middle(chain, OURS, 's') - bare) / LINKS:.2f} s"


def where_the_allocation_goes(cluster, repeats):
    """The greedy rule's GB-seconds, split at the moment when its command begins."""
    shares = []
    for _ in range(repeats):
        with closing(Project(cluster)) as project:
            project.snakefile(GREEDY % "date +%s.%N >> began; python hog.py 1250")
            workloads.install(project)
            project.snakemake()
            before = after = 0.0
            began = map(float, workloads.lines(project, "began"))
            for attempt, moment in zip(workloads.attempts(project), began, strict=True):
                command_s, gb = attempt["ended"] - moment, attempt["mem_mb"] / 1000
                before += gb * (attempt["wall_s"] - command_s)
                after += gb * command_s
            shares.append((before, after))
    before, after = (median(column) for column in zip(*shares, strict=True))
    yield "That rule: starting srun and Snakemake", f"{before:.1f} GB-s"
    yield "That rule: its command, and ending the job", f"{after:.1f} GB-s"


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
