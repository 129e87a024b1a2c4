"""An OOM on the node that the companion is not on."""

import pytest

from tests.cluster import workloads
from tests.cluster.workloads import attempts, lines

ELSEWHERE = "srun --nodes=1 --ntasks=1 --exclude=$SLURMD_NODENAME"


def on_two_nodes(project, command, retries):
    workloads.install(project)
    project.snakefile(f"""
        rule work:
            output: "out"
            resources: mem_mb=300, nodes=2, tasks=2, mpi="srun", runtime=5
            retries: {retries}
            shell: "echo $SLURMD_NODENAME >> runs; touch out; {ELSEWHERE} {command}"
    """)


@pytest.mark.core
@pytest.mark.cgroups
def test_a_parent_that_hangs_there_is_ended_and_the_job_comes_back_larger(project):
    on_two_nodes(project, "python pool.py 400", retries=1)

    project.snakemake()

    killed, passed = attempts(project)
    (other,) = {"n1", "n2"} - {lines(project)[0]}
    assert f"OOM counter on {other}" in killed["evidence"]
    assert (passed["outcome"], passed["mem_mb"]) == ("success", 600)
    assert project.settled_jobs()[0].state == "FAILED"


@pytest.mark.core
def test_a_kill_there_that_is_swallowed_fails_the_job(project):
    on_two_nodes(project, "python hog.py 400 10 2>/dev/null || true", retries=0)

    project.snakemake(ok=False)

    assert workloads.outcomes(project) == ["oom"]
    assert not project.exists("out")


def test_a_bare_srun_runs_on_each_node_of_a_job_without_a_task_count(project):
    project.snakefile("""
        rule work:
            output: "out"
            resources: nodes=2, mpi="srun", mem_mb=500
            shell:
                "until scontrol show step $SLURM_JOB_ID | grep sentry; do sleep 0.2; done; "
                "timeout 60 srun printenv SLURM_PROCID | sort > {output}"
    """)

    project.snakemake()

    assert project.read("out") == "0\n1\n"
