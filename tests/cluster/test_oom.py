"""The first OOM kill ends the whole job, and the retry is a new, larger one."""

import re

import pytest

from tests.cluster import workloads
from tests.cluster.gates import QUICK
from tests.cluster.workloads import attempts, lines, outcomes, sizes
from tests.lab import Site

pytestmark = pytest.mark.cached_fs


@pytest.fixture(autouse=True)
def programs(project):
    workloads.install(project)


@pytest.fixture(params=["snakemake", "direct"])
def both_ways(request, project):
    """Run the test with a Snakemake in each job, and with `--oomaware-direct`."""
    if request.param == "direct":
        project.write("profiles/default/config.yaml", "oomaware-direct: true")
    yield
    assert {attempt["launch"] for attempt in attempts(project)} == {request.param}


def one_rule(
    project, command, resources="mem_mb=lambda wildcards, attempt: attempt * 400", retries=1
):
    project.snakefile(f"""
        rule work:
            output: "out"
            resources: {resources}, runtime=5
            retries: {retries}
            shell: {"echo {resources.mem_mb} >> runs; " + command!r}
    """)


@pytest.mark.core
def test_each_attempt_is_one_job_and_sees_its_own_size(project, both_ways):
    project.snakefile("""
        rule work:
            output: "out/{sample}"
            resources:
                mem_mb=lambda wildcards, attempt: attempt * 400,
                attempt=lambda wildcards, attempt: attempt,
                runtime=5,
            retries: 5
            shell:
                "echo {resources.attempt} {resources.mem_mb} >> runs; "
                "python hog.py 1250 3; touch {output}"
    """)

    result = project.snakemake("out/a")

    assert lines(project) == ["1 400", "2 800", "3 1200", "4 1600"]
    assert sizes(project) == [400, 800, 1200, 1600]
    first = project.jobs()[0].id
    message = next(line for line in result.output.splitlines() if "out of memory" in line)
    assert f"Rule work (sample=a), SLURM job {first}, ran out of memory at 400 MB: " in message
    assert "Retrying with 800 MB, attempt 2 of 6." in message
    assert project.exists(re.search(r"Log: (\S+)", message)[1])
    assert (
        "work: memory, 3 times in 1 job, at up to 1200 MB; 1 finished with 1600 MB" in result.output
    )


@pytest.mark.core
@pytest.mark.parametrize("set_by", ["rule", "profile"])
def test_no_failure_is_retried_inside_an_allocation(project, set_by):
    retries = "retries: 1" if set_by == "rule" else ""
    project.write("fail.py", "open('runs', 'a').write('script\\n'); raise SystemExit(3)")
    project.write(
        "profiles/default/config.yaml",
        "executor: oomaware\njobs: 8\n" + ("" if retries else "retries: 1"),
    )
    project.snakefile(f"""
        import os
        RUNS = os.path.abspath("runs")
        rule all:
            input: "shell", "script", "run", "shadow", "grouped_run", "grouped_shadow"
        rule with_shell:
            output: "shell"
            {retries}
            shell: "echo shell >> runs; false"
        rule with_script:
            output: "script"
            {retries}
            script: "fail.py"
        rule with_run:
            output: "run"
            {retries}
            run:
                shell("echo run >> runs; false")
        rule with_shadow:
            output: "shadow"
            shadow: "minimal"
            {retries}
            shell: "echo shadow >> {{RUNS}}; false"
        rule grouped_run:
            output: "grouped_run"
            group: "a"
            {retries}
            run:
                shell("echo grouped_run >> runs; false")
        rule grouped_shadow:
            output: "grouped_shadow"
            group: "b"
            shadow: "minimal"
            {retries}
            shell: "echo grouped_shadow >> {{RUNS}}; false"
    """)

    project.snakemake("--keep-going", executor=None, ok=False)

    kinds = ["shell", "script", "run", "shadow", "grouped_run", "grouped_shadow"]
    assert sorted(lines(project)) == sorted(kinds * 2)
    assert len(project.jobs()) == 12


@pytest.mark.core
@pytest.mark.parametrize("flags", [[], ["--oomaware-no-srun"]])
@pytest.mark.cgroups
def test_a_hanging_parent_is_gone_before_the_retry_starts(project, both_ways, flags):
    mark = f"mark{abs(hash(project.path))}"
    count = f"pgrep -fc 'pool.py 500 {mark}$' >> survivors || true"
    one_rule(project, f"{count}; python pool.py 500 {mark}; touch {{output}}")

    project.snakemake(*flags)

    assert sizes(project) == [400, 800]
    assert lines(project, "survivors") == ["0", "0"]
    assert project.settled_jobs()[0].state in ("FAILED", "OUT_OF_MEMORY")
    assert "OOM counter" in attempts(project)[0]["evidence"]


@pytest.mark.core
def test_a_swallowed_kill_fails_the_job_and_keeps_no_output(project, both_ways):
    project.snakefile("""
        SWALLOWED = {
            "or": "python hog.py 500 3 || true",
            "pipe": "set +o pipefail; python hog.py 500 3 | cat",
            "step": "srun python hog.py 500 3 || true",
        }
        rule all:
            input: expand("out/{how}", how=SWALLOWED)
        rule work:
            output: "out/{how}"
            params: lambda wildcards: SWALLOWED[wildcards.how]
            resources: mem_mb=400, runtime=5
            shell: "echo partial > {output}; {params}"
    """)

    result = project.snakemake(
        "--keep-going", "--oomaware-learn=off", "--oomaware-oom-retries=0", ok=False
    )

    assert outcomes(project) == ["oom"] * 3
    assert "raise --oomaware-oom-retries (now 0)" in result.output
    assert list(project.path.glob("out/*")) == []


@pytest.mark.cgroups
def test_a_kill_in_a_small_step_that_ends_at_once_is_not_missed(project, both_ways):
    step = "srun --mem=30 python hog.py 100 2>/dev/null || true; touch {output}"
    one_rule(project, step, "mem_mb=400, mpi='srun'", retries=0)

    project.snakemake(ok=False)

    assert outcomes(project) == ["oom"]
    assert not project.exists("out")


@pytest.mark.cgroups
def test_oom_ignore_lets_a_rule_live_with_a_kill(project, both_ways):
    one_rule(
        project, "python hog.py 500 || true; sleep 1; touch {output}", "mem_mb=400, oom_ignore=1"
    )

    project.snakemake()

    assert lines(project) == ["400"]


@pytest.mark.core
@pytest.mark.parametrize("link", ["pipe", "group"])
def test_an_oom_in_one_member_ends_the_others_and_the_group_grows(project, link):
    first = 'pipe("a")' if link == "pipe" else '"a"'
    project.snakefile(f"""
        rule last:
            input: "a", "b"
            output: "out"
            group: "g"
            resources: mem_mb=50
            shell: "cat {{input}} > {{output}}"
        rule patient:
            output: {first}
            group: "g"
            resources: mem_mb=200
            shell: "[ {{resources.mem_mb}} -gt 200 ] || sleep 600; echo a > {{output}}"
        rule greedy:
            output: {first.replace("a", "b")}
            group: "g"
            resources: mem_mb=200
            retries: 1
            shell: "python hog.py 500 3; echo {{resources.mem_mb}} > {{output}}"
    """)

    project.snakemake("--cores=8")  # Snakemake 8 would take the submit host's

    small, large = sizes(project)
    assert large == 2 * small
    assert lines(project, "out") == ["a", "400"]


@pytest.mark.core
def test_no_false_alarms(project, both_ways):
    project.snakefile("""
        rule all:
            input: "cache", "code", "words"
        rule cache:
            output: "cache"
            resources: mem_mb=300
            shell: "dd if=/dev/zero of=big bs=1M count=700; cat big >/dev/null; rm big; touch cache"
        rule code:
            output: "code"
            shell: "exit 137"
        rule words:
            output: "words"
            shell:
                "echo 'srun: error: n1: task 0: Out Of Memory'; "
                "echo 'error: Detected 1 oom_kill event in StepId=99999.0.'; false"
    """)

    project.snakemake("--keep-going", ok=False)

    found = {attempt["rule"]: attempt["outcome"] for attempt in attempts(project)}
    assert found == {"cache": "success", "code": "failed", "words": "failed"}


def test_a_job_whose_companion_is_killed_is_still_judged_rightly(project, both_ways):
    kill = 'sleep 1; pkill -KILL -f "companion $PWD/[.]snakemake"; sleep 1'
    one_rule(project, f"{kill}; python hog.py 500 3; touch {{output}}")

    project.snakemake("--oomaware-keep-successful-logs")

    assert outcomes(project) == ["oom", "success"]
    assert project.job_logs().count("another takes over") == 2


@pytest.mark.site(Site(accounting=False), fresh=True)
@pytest.mark.cgroups
def test_where_the_cgroup_cannot_be_read_slurms_evidence_stands_in(project):
    project.cluster.admin("chmod", "700", "/sys/fs/cgroup")
    one_rule(project, "python hog.py 500 || true; touch {output}")

    project.snakemake()

    first, second = attempts(project)
    assert (first["outcome"], second["outcome"]) == ("oom", "success")
    assert first["evidence"].startswith("SLURM reports")
    assert 500 <= second["peak_mb"] <= 700


def test_a_tiny_request_is_raised_to_the_floor_with_one_notice(project):
    project.snakefile("""
        rule work:
            output: "out{i}"
            resources: mem="5MB"
            shell: "echo {resources.mem_mb} > {output}"
    """)

    result = project.snakemake("out1", "out2")

    assert sizes(project) == [200, 200]
    assert lines(project, "out1") == ["200"]
    assert result.output.count("the least that a job can start in") == 1


@pytest.mark.cgroups
def test_the_companions_evidence_counts_also_if_a_poll_sees_the_kill_first(project):
    """The companion stands still until the executor has decided to cancel the job."""
    hog = "python hog.py 600"
    one_rule(project, f"kill -STOP $(cat companion); {hog} || srun {hog} || sleep 600", retries=0)
    project.wrap("srun", '[ -e companion ] || echo $PPID > companion; exec "$REAL" "$@"')
    project.wrap("scancel", 'while kill -CONT $(cat companion); do sleep 0.1; done; "$REAL" "$@"')

    project.snakemake(*QUICK, ok=False)

    [attempt] = attempts(project)
    assert attempt["outcome"] == "oom" and "OOM counter" in attempt["evidence"]
