"""A job whose node SLURM has given up runs to its end once, and uses no retry."""

import pytest

from tests.cluster.gates import QUICK, WHOLE, await_runs, gated, open_gate
from tests.cluster.workloads import lines, outcomes
from tests.lab import Site, wait_until


def lose_the_node(project, command, flags):
    """The job must run again, using no retry, and its first copy must write nothing more."""
    gated(project)
    project.snakefile(f"""
        rule work:
            output: "out/{{name}}"
            log: "{{name}}.log"
            resources: runtime=1
            shell: "{command}"
    """)
    run = project.start("out/a", "--retries=0", *flags, *QUICK)
    await_runs(project, 1)
    [node] = project.jobs()[0].nodes

    project.cluster.stop(node)
    project.cluster.admin("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=silent")
    await_runs(project, 2)
    open_gate(project)

    run.wait(ok=True)
    assert outcomes(project) == ["node_fail", "success"]
    assert lines(project, "out/a") == WHOLE


@pytest.mark.site(Site(accounting=False), fresh=True)
@pytest.mark.parametrize(
    "requeue", [pytest.param("no-requeue", marks=pytest.mark.cgroups), "requeue"]
)
def test_a_job_that_outlives_its_nodes_failure_gets_no_second_copy(project, requeue):
    """Without srun, which would hear of the failure and end the job.

    With `oom_ignore`, as on cgroup v1 a kill in any other test would leave its success unproven.
    """
    gated(project, "oom_ignore=1")
    run = project.start("out/a", f"--oomaware-{requeue}", "--oomaware-no-srun", *QUICK)
    await_runs(project, 1)
    [node] = project.jobs()[0].nodes

    project.cluster.stop(node)
    project.cluster.admin("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=silent")
    if requeue == "requeue":
        wait_until(lambda: project.jobs()[0].nodes not in ((), (node,)), 240, "the second start")
    else:
        run.wait_for_output("the job still reports")
    open_gate(project)

    run.wait(ok=True)
    assert lines(project, "out/a") == WHOLE
    assert len(project.jobs()) == 1


@pytest.mark.site(fresh=True)
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        pytest.param("sh gate.sh a {output}", [], marks=pytest.mark.core),
        ("srun sh gate.sh a {output} 2>{log} || true", ["--oomaware-direct", "--oomaware-no-srun"]),
        ("srun sh gate.sh a {output}", ["--oomaware-direct", "--oomaware-pack=10m"]),
    ],
)
def test_a_node_failure_that_only_srun_hears_of_uses_no_retry(project, command, flags):
    lose_the_node(project, command, flags)


@pytest.mark.site(Site(enforcement="overmemorykill"), fresh=True)
def test_without_a_cgroup_the_step_that_srun_gave_up_on_is_ended_too(project):
    lose_the_node(project, "srun sh gate.sh a {output}", ["--oomaware-direct"])
