"""Workflows on sites whose plugins, wrappers and rules scontrol does not show."""

import pytest

from tests.cluster import workloads
from tests.cluster.gates import QUICK
from tests.cluster.workloads import lines
from tests.lab import Partition, Site, wait_until

# One plugin plays each kind of site, by the partition that a job names.
PLUGIN = """
    local function refuse(words) slurm.log_user(words); return slurm.ERROR end
    local where, per_node, per_cpu = job.partition, job.min_mem_per_node, job.min_mem_per_cpu
    if where == "nickname" then job.partition = "main" end
    if where == "bytime" then job.qos = job.time_limit > 10 and "day" or "minutes" end
    if where == "bysize" then job.qos = per_node > 500 and "day" or "modest" end
    if where == "percpu" and per_node then return refuse("no --mem, please") end
    if where == "bycores" and (per_node or per_cpu) then return refuse("take more cores") end
    if where == "capped" and per_node > 650 then return refuse("too large for us") end
"""
SITE = Site(
    cpus=8,
    mem_mb=4000,
    job_submit=PLUGIN,
    partitions=(
        Partition("main", "Default=YES"),
        *(Partition(name) for name in ("bytime", "bysize", "percpu", "bycores", "capped")),
        Partition("whole", "OverSubscribe=EXCLUSIVE", nodes="n2"),
        Partition("quick", "MaxTime=10", nodes="n1"),
        Partition("slow", nodes="n1"),
    ),
)
RECORDS = (
    "add qos minutes MaxWall=10",
    "add qos day MaxWall=1440",
    "add qos modest MaxTRESPerJob=mem=500 MaxJobsPerUser=1",
    "add qos share Flags=Relative MaxTRESPerUser=mem=40",
    "add qos crowded MaxSubmitJobsPerAccount=2",
    "modify user labuser set QOS=minutes,day,modest,share,crowded DefaultQOS=minutes",
)
GRANTED = "$((${{SLURM_MEM_PER_NODE:-0}} + ${{SLURM_MEM_PER_CPU:-0}} * SLURM_CPUS_ON_NODE))"


@pytest.fixture(scope="module")
def cluster(clusters):
    with clusters.fresh(SITE) as cluster:
        for record in RECORDS:
            cluster.admin("sacctmgr", "-i", *record.split())
        settings = ("AccountingStorageEnforce=limits,qos", "EnforcePartLimits=NO")
        closed = "PartitionName=closed Nodes=ALL AllowQos=day"
        cluster.reconfigure(slurm_conf=(*settings, closed), job_submit=PLUGIN)
        yield cluster


def rule(name, partition, resources="mem_mb=300", needs=0, more=""):
    """It notes each run's memory in NAME.runs, and then uses `needs` MB."""
    hog = f"python hog.py {needs}; " if needs else ""
    runtime = "" if "runtime" in resources else ", runtime=5"
    return (
        f"rule {name}:\n    output: '{name}'\n    {more}\n"
        f"    resources: slurm_partition='{partition}', {resources}{runtime}\n"
        f"    shell: 'echo {GRANTED} >> {name}.runs; {hog}touch {{output}}'\n"
    )


def run(project, rules, *args, **how):
    workloads.install(project)
    project.snakefile("".join(rules))
    targets = [text.split()[1].rstrip(":") for text in rules]
    return project.snakemake(*targets, "--keep-going", *QUICK, *args, **how)


def granted(project, name):
    return [int(line) for line in lines(project, f"{name}.runs")]


def test_what_looks_impossible_is_submitted_and_runs(project):
    blocker = ("--partition=slow", "--exclusive", "--mem=100", "--time=5", "--job-name=blocker")
    project.run("sbatch", *blocker, "--wrap=sleep 300")
    rules = [
        rule("aliased", "nickname"),
        rule("lengthy", "bytime", "mem_mb=300, runtime=30"),
        rule("listed", "slow,quick", "mem_mb=300, runtime=30, qos='day'"),
    ]
    project.snakefile("".join(rules))
    project.log_calls()

    snakemake = project.start("aliased", "lengthy", "listed", *QUICK)
    wait_until(lambda: project.exists("lengthy") and len(project.calls("squeue")) >= 4, 120)
    project.run("scancel", "--name=blocker")
    snakemake.wait()

    ran = {(job.partition, job.raw["QOS"]) for job in project.jobs() if job.name != "blocker"}
    assert ran == {("main", "minutes"), ("bytime", "day"), ("slow", "day")}


def test_what_can_never_start_ends_with_the_limit_and_the_request(project):
    rules = [
        rule("shut_out", "closed"),
        rule("too_long", "main", "mem_mb=300, runtime=3600, qos='day'"),
        rule("too_large", "main", "mem_mb=9000"),
        rule("mistyped", "mian"),
    ]

    said = run(project, rules, ok=False).output

    assert "partition closed is closed to QOS minutes (AllowQos=day)" in said
    assert "it asks for 300 MB, 3600 minutes and 1 CPU, but QOS day allows" in said
    assert "YAML has turned that into seconds: write 60m" in said
    assert "it asks for 9000 MB, 5 minutes and 1 CPU, but the nodes of partition main" in said
    assert "Invalid partition name" in said and "lists no partition 'mian'" in said
    # SLURM also keeps a record of some jobs that it refuses, as FAILED.
    assert [job.state for job in project.settled_jobs()].count("CANCELLED") == 2


@pytest.mark.cgroups
def test_growth_takes_the_form_and_the_size_that_the_site_accepts(project):
    rules = [
        rule("relative", "main", "mem_mb=250, qos='share'", needs=300),
        rule("capped", "capped", "mem_mb=400", needs=410),
        rule("unsized", "percpu", "mem_mb=0", needs=520),
        rule("threaded", "bycores", "mem_mb=0", 520, "threads: lambda wildcards, attempt: attempt"),
        rule("whole", "whole", "mem_mb_per_cpu=300", needs=0),
        rule("small_share", "whole", "mem_mb_per_cpu=40", needs=350),
    ]

    run(project, rules, "--retries=1")

    assert granted(project, "relative") == [250, 500]
    failed, accepted = granted(project, "capped")
    assert failed == 400 < accepted <= 650
    assert granted(project, "unsized") == granted(project, "threaded") == [500, 1000]
    assert granted(project, "whole") == [2400]
    assert granted(project, "small_share") == [320, 640]

    run(project, [rules[1], rules[3]], "--force", "--set-threads", "threaded=2")

    assert 400 < granted(project, "capped")[2] <= 650
    assert granted(project, "threaded")[2:] == [1000]


@pytest.mark.cgroups
@pytest.mark.parametrize(
    ("form", "partition", "sizes"),
    [("per-cpu", "percpu", [400, 800]), ("cpus", "bycores", [500, 1000])],
)
def test_memory_goes_in_the_form_that_is_set(project, form, partition, sizes):
    rules = [rule("work", partition, "mem_mb=400", needs=520)]

    run(project, rules, "--retries=1", f"--oomaware-memory-as={form}")
    probe = project.run("oomaware", "doctor", "--probe", "-p", partition, "--memory-as", form)

    assert granted(project, "work") == sizes
    assert "caught as out of memory" in probe.stdout


@pytest.mark.cgroups
def test_memory_that_is_not_sent_is_not_retried_at_the_same_size(project):
    rules = [rule("work", "bycores", "mem_mb=900", needs=520)]

    said = run(project, rules, "--retries=2", "--oomaware-memory-as=none", ok=False).output

    assert granted(project, "work") == [500]
    assert "--oomaware-memory-as none" in said


def test_a_group_keeps_its_memory_per_cpu(project):
    first = rule("first", "percpu", "mem_mb_per_cpu=300", more="group: 'both'")
    second = rule(
        "second", "percpu", "mem_mb_per_cpu=300", more="group: 'both'\n    input: 'first'"
    )

    run(project, [first, second])

    assert [job.raw["MinMemoryCPU"] for job in project.jobs()] == ["300M"]


@pytest.mark.parametrize("limited_by", ["qos", "wrapper"])
def test_a_limit_on_submitted_jobs_is_waited_out(project, limited_by):
    if limited_by == "wrapper":
        project.wrap(
            "sbatch",
            """
            if [[ $* == *--array* || $(squeue --me --noheader | wc -l) -ge 2 ]]; then
                echo "Patience, friend."; exit 3
            fi
            exec "$REAL" "$@"
            """,
        )
    project.snakefile(f"""
        rule all:
            input: expand("{{n}}.done", n=range(4))
        rule work:
            output: "{{n}}.done"
            resources: mem_mb=300, runtime=5, qos="{"crowded" if limited_by == "qos" else "day"}"
            shell: "echo {{resources.mem_mb}} >> runs; sleep 1; touch {{output}}"
    """)

    project.snakemake(*QUICK)

    assert lines(project) == ["300"] * 4
    assert [job.mem_mb for job in project.jobs()] == [300] * 4


@pytest.mark.usefixtures("quiet_node")
def test_rationed_status_checks_hold_up_nothing_else(project):
    project.log_calls()
    rules = [rule(f"size{mb}", "main", f"mem_mb={mb}") for mb in (300, 310, 320)]

    run(project, rules, "--max-status-checks-per-second=0.002", timeout=200)

    assert len(project.calls("sbatch")) == 3
    assert len(project.calls("squeue") + project.calls("sacct")) <= 1


def test_a_waiting_job_that_is_raised_gets_the_qos_for_its_new_size(project):
    workloads.install(project)
    project.snakefile("""
        rule work:
            output: "out/{i}"
            resources: slurm_partition="bysize", mem_mb=400, runtime=5
            shell:
                "echo $SLURM_JOB_QOS {resources.mem_mb} $SLURM_MEM_PER_NODE >> runs; "
                "python hog.py 500; touch {output}"
    """)
    project.log_calls()

    project.snakemake(*(f"out/{i}" for i in range(5)), "--retries=1", *QUICK)

    runs = [line.split() for line in lines(project)]
    assert all(told == granted for _, told, granted in runs)
    assert all((qos == "modest") == (granted == "400") for qos, _, granted in runs)
    assert workloads.outcomes(project).count("oom") < 5
    assert not any("update" in call for call in project.calls("scontrol"))
