"""Jobs sent to a second cluster, whose job ids are also in use on the first."""

import pytest

from tests.cluster import workloads
from tests.cluster.gates import QUICK, await_runs, gated, open_gate, outs
from tests.cluster.workloads import lines, outcomes
from tests.lab import Site, wait_until

WAYS = {
    "ordinary": (),
    "direct": ("--oomaware-direct",),
    "packed": ("--oomaware-direct", "--oomaware-pack=10m"),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
pytestmark = pytest.mark.site(Site(two_clusters=True))


@pytest.fixture(autouse=True)
def namesakes(project):
    """Held jobs on the first cluster, with the ids that the second will give out next."""

    def hold(name):
        reply = project.run("sbatch", "--parsable", "--hold", f"-M{name}", "-Jheld", "--wrap=true")
        return int(reply.stdout.partition(";")[0])

    here, there = hold("lab"), hold("other")
    while there < here:
        there = hold("other")
    while here < there + 4:
        here = hold("lab")
    yield
    at_home = [job for job in project.jobs() if job.cluster == "lab"]
    assert {(job.name, job.state) for job in at_home} == {("held", "PENDING")}
    assert {job.id for job in sent(project)} <= {job.id for job in at_home}


def sent(project):
    return [job for job in project.jobs() if job.name != "held"]


def final_states(project):
    wait_until(lambda: all(job.ended for job in sent(project)))
    return [job.state for job in sent(project)]


@each_way
def test_a_killed_run_is_resumed_and_its_job_is_retried_after_an_oom(project, way):
    workloads.install(project)
    project.snakefile("""
        rule work:
            output: "out"
            resources: mem_mb=300, runtime=1, clusters="other"
            retries: 1
            shell:
                "echo $(hostname) {resources.mem_mb} >> runs; "
                "until [ -e go ]; do sleep 0.2; done; python hog.py 400; touch {output}"
    """)
    first = project.start(*way, *QUICK)
    await_runs(project, 1)
    first.kill()
    first.wait()

    second = project.start(*way, *QUICK, "--nolock", "--rerun-incomplete")
    second.wait_for_output("adopts SLURM jobid")
    open_gate(project)

    assert "ran out of memory at 300 MB" in second.wait(ok=True).output
    assert lines(project) == ["o1 300", "o1 600"]
    assert len(sent(project)) == 2


@each_way
def test_scancel_is_noticed_and_ctrl_c_cancels_on_the_right_cluster(project, way):
    gated(project, 'runtime=1, clusters="other"')
    run = project.start(*outs("a", "b"), *way, *QUICK, "--jobs=1", "--keep-going")
    await_runs(project, 1)

    project.run("scancel", "--clusters=other", sent(project)[0].id)
    await_runs(project, 2)
    run.interrupt()

    run.wait(ok=False)
    assert final_states(project) == ["CANCELLED"] * 2
    assert outcomes(project)[0] == "cancelled"
