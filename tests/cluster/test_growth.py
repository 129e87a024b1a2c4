"""Each cause has its own next request, and every request stays within what can be granted."""

import pytest

from tests.cluster import workloads
from tests.cluster.workloads import attempts, lines, outcomes, sizes
from tests.lab import Partition, Site, wait_until

QUICK = "--oomaware-init-seconds-before-status-checks=2"
# The rule says that it ran out, so sizes can be shown that the test host could not spare.
PRETEND = (
    "echo {resources.mem_mb} >> runs; [ {resources.mem_mb} -ge %d ] || exit 42; touch {output}"
)
LENIENT = Site(slurm_conf=("EnforcePartLimits=NO",), accounting=False)


@pytest.fixture(autouse=True)
def programs(project):
    workloads.install(project)


def needs(project, mem_mb, resources, retries=5):
    project.snakefile(f"""
        rule work:
            output: "out"
            resources: {resources}, oom_exit_codes=42
            retries: {retries}
            shell: "{PRETEND % mem_mb}"
    """)


def by_rule(project, field):
    found = {}
    for attempt in attempts(project):
        found.setdefault(attempt["rule"], []).append(attempt[field])
    return found


@pytest.mark.core
def test_constant_memory_doubles_however_it_is_written_and_the_job_sees_it(project):
    project.snakefile("""
        rule all:
            input: "text", "per_cpu", "unset"
        rule text:
            output: "text"
            resources: mem="400MB", runtime=5
            params: heap=lambda wildcards, resources: f"-Xmx{resources.mem_mb - 100}m"
            shell: "echo {params.heap} >> heaps; python hog.py 850 3; touch {output}"
        rule per_cpu:
            output: "per_cpu"
            threads: 2
            resources: mem_mb_per_cpu=200
            shell: "python hog.py 450 3; echo {resources.mem_mb_per_cpu} {threads} > {output}"
        rule unset:
            output: "unset"
            resources: mem_mb=0
            shell: "python hog.py 550 3; echo {resources.mem_mb} > {output}"
    """)

    project.snakemake("--retries=2")

    assert by_rule(project, "mem_mb") == {
        "text": [400, 800, 1600],
        "per_cpu": [400, 800],
        "unset": [500, 1000],
    }
    assert {job.runtime for job in project.jobs() if job.name.startswith("text")} == {5}
    assert lines(project, "heaps") == ["-Xmx300m", "-Xmx700m", "-Xmx1500m"]
    assert lines(project, "per_cpu") == ["400 2"]
    assert lines(project, "unset") == ["1000"]
    assert "Nothing to be done" in project.snakemake().output


def time_out(project, rule, count):
    """Let the rule's running job reach its limit now, rather than after a minute."""
    wait_until(lambda: len(lines(project, rule)) == count)
    job = [job for job in project.jobs() if job.name.startswith(rule)][-1]
    project.cluster.admin("scontrol", "update", f"JobId={job.id}", "EndTime=now+1")


def test_a_timeout_grows_runtime_and_by_cause_holds_the_other_lambda_back(project):
    project.snakefile("""
        rule all:
            input: "constant.out", "rising.out"
        rule constant:
            output: "constant.out"
            resources: mem_mb=300, runtime=1
            shell:
                "echo {resources.runtime} {resources.mem_mb} >> constant; "
                "[ {resources.runtime} -gt 1 ] || sleep 600; touch {output}"
        rule rising:
            output: "rising.out"
            resources:
                mem_mb=lambda wildcards, attempt: attempt * 300,
                runtime=lambda wildcards, attempt: attempt * 3,
                oom_exit_codes=42,
            shell:
                "echo {resources.runtime} {resources.mem_mb} >> rising; "
                "[ {resources.mem_mb} -gt 300 ] || exit 42; "
                "[ {resources.runtime} -gt 3 ] || sleep 600; touch {output}"
    """)
    run = project.start("--retries=2", "--oomaware-grow-by-cause")

    time_out(project, "constant", 1)
    time_out(project, "rising", 2)
    result = run.wait(ok=True)

    assert lines(project, "constant") == ["1 300", "2 300"]
    assert lines(project, "rising") == ["3 300", "3 600", "9 600"]
    assert by_rule(project, "outcome")["rising"] == ["oom", "timeout", "success"]
    assert "reached its time limit" in result.output

    project.snakemake("--force", "constant.out")
    assert lines(project, "constant")[2:] == ["2 300"]


def test_a_cap_that_only_a_plugin_knows_is_found_and_remembered(project):
    project.cluster.reconfigure(
        job_submit="if (job.min_mem_per_node or 0) > 650 then return slurm.ERROR end"
    )
    project.snakefile("""
        rule work:
            output: "out/{name}"
            resources: mem_mb=400, oom_exit_codes=3
            shell:
                "echo {resources.mem_mb} >> runs; "
                "[ {resources.mem_mb} -gt 500 ] || exit 3; touch {output}"
    """)

    first, second = (project.snakemake(f"out/{name}", "--retries=1") for name in "ab")

    assert lines(project) == ["400", "600"] * 2
    assert "the site refused 800 MB" in first.output
    assert "the site has refused 800 MB" in second.output


def test_threads_are_the_growth_where_the_site_forbids_memory_flags(project):
    project.cluster.reconfigure(
        job_submit="if job.min_mem_per_node or job.min_mem_per_cpu then return slurm.ERROR end"
    )
    project.snakefile("""
        rule work:
            output: "out"
            threads: lambda wildcards, attempt: attempt
            resources: mem_mb=0
            shell: "echo {threads} >> runs; python hog.py 550; touch out"
    """)

    outputs = [project.snakemake("--force", "--retries=1").output for _ in range(2)]

    assert lines(project) == ["1", "2", "2"]
    assert "refused" not in "".join(outputs)


def test_each_of_the_users_ceilings_holds_and_a_first_request_is_kept(project):
    rules = {
        "run": "mem_mb=600",
        "own": "mem_mb=600, oom_max_mem_mb=700",
        "author": "mem_mb=lambda wildcards, attempt: min(attempt * 600, 900)",
        "above": "mem_mb=2000",
    }
    project.snakefile(
        "".join(
            f"rule {name}:\n  output: '{name}'\n  resources: {resources}, oom_exit_codes=42\n"
            f"  shell: 'echo {{resources.mem_mb}}; exit 42'\n"
            for name, resources in rules.items()
        )
    )

    result = project.snakemake(*rules, "-k", "--retries=5", "--oomaware-max-mem=1GiB", ok=False)

    assert by_rule(project, "mem_mb") == {
        "run": [600, 1024],
        "own": [600, 700],
        "author": [600, 900],
        "above": [2000],
    }
    for limit in ("--oomaware-max-mem", "oom_max_mem_mb", "the Snakefile"):
        assert f"its memory can't grow: {limit} limits it" in result.output


@pytest.mark.parametrize(
    "", [pytest.param(id="enforced"), pytest.param(id="lenient", marks=pytest.mark.site(LENIENT))]
)
def test_growth_stops_at_the_partitions_limit_and_names_one_that_fits(project):
    needs(project, 9000, "mem_mb=lambda wildcards, attempt: attempt * 2500")

    result = project.snakemake(ok=False)

    assert sizes(project) == [2500, 4000]
    assert "4000 MB per node (MaxMemPerNode); partition big would fit" in result.output


@pytest.mark.site(LENIENT)
def test_a_first_request_that_could_never_start_is_submitted_once_and_cancelled(project):
    needs(project, 1, "mem_mb=500, runtime='2h'")

    result = project.snakemake(QUICK, ok=False)

    assert [(job.runtime, job.state) for job in project.settled_jobs()] == [(120, "CANCELLED")]
    assert "MaxTime" in result.output


def test_a_job_climbs_the_ladder_of_partitions(project):
    needs(project, 5000, "mem_mb=2500")

    project.snakemake("--oomaware-fallback-partitions=big")

    assert [(job.mem_mb, job.partition) for job in project.jobs()] == [
        (2500, "small"),
        (5000, "big"),
    ]


@pytest.mark.site(
    Site(cpus=4, accounting=False, partitions=(Partition("p", "Default=YES MaxMemPerCPU=1000"),))
)
def test_under_a_limit_per_cpu_memory_grows_as_far_as_slurm_can_add_cpus(project):
    needs(project, 9000, "mem_mb=1500")

    project.snakemake(ok=False)

    assert lines(project) == ["1500", "3000", "4000"]


WAITS_ONCE = """
    rule work:
        output: "out"
        resources: mem_mb=lambda wildcards, attempt: attempt * 400, slurm_partition="%s"
        shell:
            "exec 9>lock; flock -n 9 || echo twice >> runs; "
            "echo {resources.mem_mb} >> runs; echo $SLURMD_NODENAME >> nodes; "
            "if [ $(wc -l < runs) = 1 ]; then echo MemoryError; sleep 600; fi; touch {output}"
"""
PREEMPTING = Site(
    nodes=1,
    cpus=2,
    accounting=False,
    slurm_conf=("PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE"),
    partitions=(
        Partition("urgent", "Default=YES PriorityTier=9 PreemptMode=OFF"),
        Partition("cancel", "PriorityTier=1 PreemptMode=CANCEL"),
        Partition("requeue", "PriorityTier=1 PreemptMode=REQUEUE"),
    ),
)


@pytest.mark.site(PREEMPTING)
@pytest.mark.parametrize(("mode", "slurm_jobs"), [("cancel", 2), ("requeue", 1)])
def test_preemption_costs_no_retry_and_changes_nothing(project, mode, slurm_jobs):
    project.snakefile(WAITS_ONCE % mode)
    run = project.start(QUICK)
    wait_until(lambda: lines(project, "nodes"))

    project.run("sbatch", "--job-name=urgent", "--cpus-per-task=2", "--wrap=true")
    result = run.wait(ok=True)

    assert lines(project) == ["400", "400"]
    assert outcomes(project) == ["preempted", "success"]
    assert sum(job.name != "urgent" for job in project.jobs()) == slurm_jobs
    assert "this uses no retry" in result.output


@pytest.mark.site(Site(accounting=False), fresh=True)
@pytest.mark.parametrize("flag", ["--oomaware-requeue", "--oomaware-no-requeue"])
def test_a_node_failure_costs_no_retry_and_the_node_is_avoided(project, flag):
    after = (
        '    rule after:\n        input: "out"\n        output: "end"\n        shell: "touch end"\n'
    )
    project.snakefile(WAITS_ONCE % "small" + after)
    project.log_calls()
    run = project.start(QUICK, flag, "end")
    wait_until(lambda: lines(project, "nodes"))
    (failed,) = lines(project, "nodes")

    project.cluster.admin("scontrol", "update", f"NodeName={failed}", "State=DOWN", "Reason=test")
    wait_until(lambda: len(lines(project, "nodes")) == 2, 120)
    project.cluster.admin("scontrol", "update", f"NodeName={failed}", "State=RESUME", ok=None)
    run.wait(ok=True)

    assert lines(project) == ["400", "400"]
    assert outcomes(project) == ["node_fail", "success", "success"]
    assert f"--exclude={failed}" in project.calls("sbatch")[-1]


def test_a_tools_own_errors_count_only_where_the_rule_opts_in(project):
    project.write("limited.sh", "ulimit -v $(($1 * 1024 / 2)); exec python hog.py 200")
    project.write("gpu.txt", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB")
    project.snakefile("""
        rule opted:
            output: "opted"
            log: "opted.log"
            resources: mem_mb=400, oom_patterns="python"
            shell:
                "head -c 5M /dev/urandom > {log}; "
                "sh limited.sh {resources.mem_mb} 2>> {log}; touch {output}"
        rule hinted:
            output: "hinted"
            resources: mem_mb=400
            shell: "sh limited.sh {resources.mem_mb}"
        rule gpu:
            output: "gpu"
            resources: mem_mb=400, oom_patterns="common"
            shell: "cat gpu.txt; false"
        rule named:
            output: "named"
            resources: mem_mb=400, oom_patterns="python"
            shell: "grep -q MemoryError /dev/null"
        rule fine:
            output: "fine"
            resources: mem_mb=400, oom_patterns="python"
            shell: "sh limited.sh {resources.mem_mb} || touch {output}"
    """)
    flags = ["-k", "--retries=1", "--oomaware-retry-on=oom,gpu_oom"]

    result = project.snakemake("opted", "hinted", "gpu", "named", "fine", *flags, ok=False)

    assert by_rule(project, "outcome") == {
        "opted": ["oom", "success"],
        "hinted": ["failed"],
        "gpu": ["gpu_oom", "gpu_oom"],
        "named": ["failed"],
        "fine": ["success"],
    }
    assert by_rule(project, "mem_mb")["gpu"] == [400, 400]
    assert 'set oom_patterns="python"' in result.output
    assert "--oomaware-retry-on does not list failed" in result.output
    assert "ran out of GPU memory" in result.output


def test_a_plain_failure_keeps_the_memory_that_was_found_necessary(project):
    project.snakefile("""
        rule work:
            output: "out"
            resources: mem_mb=400, oom_exit_codes=42
            retries: 2
            shell:
                "echo {resources.mem_mb} >> runs; [ {resources.mem_mb} -gt 400 ] || exit 42; "
                "[ $(wc -l < runs) = 3 ]; touch {output}"
    """)

    project.snakemake("--oomaware-growth=1.5")

    assert lines(project) == ["400", "600", "600"]


def test_a_rule_sees_no_more_than_its_job_was_given(project):
    project.snakefile("""
        rule capped:
            output: "capped"
            resources: streams=8, oom_exit_codes=42, mem_mb=300
            shell:
                "echo {resources.streams} {resources.mem_mb} $SLURM_JOB_NUM_NODES >> runs; exit 42"
        rule early:
            output: "early"
            group: "g"
            resources: mem_mb=300
            shell: "touch {output}"
        rule late:
            input: "early"
            output: "late"
            group: "g"
            resources: mem_mb=lambda wildcards, input: 450 + int(input.size_mb)
            shell: "echo {resources.mem_mb} > {output}"
    """)
    limits = ["--resources", "streams=2", "mem_mb=500"]

    project.snakemake("capped", "late", "-k", "--retries=3", *limits, ok=False)

    assert lines(project) == ["2 300 1", "2 500 1"]
    assert lines(project, "late") == ["300"]
