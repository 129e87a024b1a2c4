"""The lab itself, shown with plain SLURM commands."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import Cluster, Project, Site, wait_until
from tests.lab.fixtures import Clusters
from tests.lab.host import CHECKOUT

GREEDY = "python -c 'import time; x = b\"a\" * (400 << 20); time.sleep(30)'"


@pytest.mark.core
def test_a_job_over_its_limit_is_really_killed(project: Project) -> None:
    project.run("sbatch", "--wait", "--mem=100", "--time=5", "--wrap", GREEDY, ok=None)

    [job] = project.settled_jobs()
    if project.cluster.site.enforcement == "cgroup":
        assert job.state == "OUT_OF_MEMORY"
    else:
        assert "exceeded memory limit" in project.job_logs()
    assert (job.mem_mb, job.runtime, job.partition, job.cpus) == (100, 5, "small", 1)


@pytest.mark.core
def test_an_ordinary_user_runs_on_two_distinct_nodes(project: Project) -> None:
    result = project.run("srun", "--nodes=2", "sh", "-c", "echo $(whoami)@$(hostname)")

    assert sorted(result.stdout.split()) == ["labuser@n1", "labuser@n2"]
    assert project.settled_jobs()[0].nodes == ("n1", "n2")


def test_open_mpi_spans_the_nodes(project: Project) -> None:
    result = project.run("srun", "--nodes=2", "--mpi=pmix", "mpi-hello")

    assert sorted(result.stdout.splitlines()) == [
        "rank 0 of 2 on n1, sum 1",
        "rank 1 of 2 on n2, sum 1",
    ]


def test_pending_array_tasks_are_listed_one_by_one(project: Project) -> None:
    array = project.run("sbatch", "--parsable", "--hold", "--array=1,3-4%2", "--wrap=true")

    assert [job.id for job in project.jobs()] == [f"{int(array.stdout)}_{n}" for n in (1, 3, 4)]


def test_wrappers_intercept_and_log_calls(project: Project) -> None:
    project.wrap("sinfo", 'echo banner; exec "$REAL" "$@"')
    project.log_calls()

    assert project.run("sinfo", "-ho", "%R x").stdout == "banner\nsmall x\nbig x\n"
    assert project.calls() == [["sinfo", "-ho", "%R x"]]


def test_ctrl_c_reaches_children_and_a_signal_does_not(project: Project) -> None:
    child = "trap 'echo interrupted; exit' INT; echo ready; while :; do sleep 0.1; done"
    process = project.popen("sh", "-c", 'trap : INT TERM; sh -c "$0"', child)
    process.wait_for_output("ready")

    process.signal(signal.SIGTERM)
    process.interrupt()

    assert process.wait().stdout == "ready\ninterrupted\n"


@pytest.mark.site(Site(accounting=False, gpus=2, features=("fast", "slow")), fresh=True)
def test_a_site_has_its_gpus_and_features_and_no_accounting(project: Project) -> None:
    show = "echo $(hostname) $CUDA_VISIBLE_DEVICES"
    result = project.run("srun", "--gpus=tesla:2", "--constraint=slow", "sh", "-c", show)

    assert result.stdout == "n2 0,1\n"
    assert "disabled" in project.run("sacct", ok=False).output


def test_a_submit_plugin_rewrites_and_refuses_requests(project: Project) -> None:
    project.cluster.reconfigure(
        job_submit="""
            job.partition = "big"
            if job.time_limit > 10 then slurm.log_user("too long") return slurm.ERROR end
        """
    )

    project.run("sbatch", "--hold", "--time=10", "--wrap=true")
    refusal = project.run("sbatch", "--time=11", "--wrap=true", ok=False)

    assert [job.partition for job in project.jobs()] == ["big"]
    assert "too long" in refusal.stderr


@pytest.mark.site(Site(apptainer=True, cached_fs=30))
def test_a_job_enters_a_container_without_privileges(project: Project) -> None:
    inside = "readlink /bin/ls; whoami; echo $BASH >out"
    result = project.run("srun", "apptainer", "exec", "/opt/image.sif", "bash", "-c", inside)

    assert result.stdout.split() == ["busybox", "labuser"]
    assert project.read("out") == "/bin/bash\n"


def test_a_shared_cluster_has_lmod_only_while_it_is_asked_for(clusters: Clusters) -> None:
    load = ("srun", "bash", "-c", "hello; module load hello/1.0 && hello")

    assert clusters.shared(Site(lmod=True)).run(*load).stdout == "hello 1.0\n"
    assert "module: command not found" in clusters.shared(Site()).run(*load, ok=False).stderr


@pytest.mark.site(Site(two_clusters=True), fresh=True)
def test_a_second_cluster_has_its_own_node_and_the_same_accounting(project: Project) -> None:
    for name in ("lab", "other"):
        project.run("sbatch", f"--clusters={name}", "--wrap=srun true")

    jobs = [(job.cluster, job.id, job.nodes, job.state) for job in project.settled_jobs()]
    assert jobs == [("lab", "1", ("n1",), "COMPLETED"), ("other", "1", ("o1",), "COMPLETED")]
    sacct = ("sacct", "--allclusters", "-nPX", "--format=cluster,state")
    ended = {"lab|COMPLETED", "other|COMPLETED"}
    wait_until(lambda: set(project.run(*sacct).stdout.split()) == ended)


def test_daemons_stop_and_start(cluster: Cluster) -> None:
    cluster.stop("slurmdbd", "n2", "slurmctld")
    assert "refused" in cluster.run("sacct", ok=False).output

    cluster.start("slurmdbd", "slurmctld", "n2")
    assert cluster.run("srun", "--nodelist=n2", "hostname").stdout == "n2\n"


@pytest.mark.site(fresh=True)
def test_a_controller_that_hangs_is_stopped_all_the_same(cluster: Cluster, monkeypatch) -> None:
    cluster.stop("slurmctld")  # which saves a state, without which 26.05 starts only once
    cluster.start("slurmctld")
    monkeypatch.setattr("tests.lab.cluster.SHUTDOWN_S", 3)
    cluster.admin("sh", "-c", "kill -STOP $(cat /run/slurmctld.pid)")

    cluster.stop("slurmctld")
    cluster.start("slurmctld")

    assert cluster.run("srun", "--nodelist=n2", "hostname").stdout == "n2\n"


OWNER = """
import time
from tests.lab import Cluster, Site
cluster = Cluster(Site(accounting=False, nodes=1))
cluster.popen("srun", "sh", "-c", "echo ready; sleep 600").wait_for_output("ready")
print(cluster.machine.state, *cluster.machine.cgroups, sep="\\t", flush=True)
time.sleep(600)
"""


@pytest.mark.usefixtures("cluster")  # skips where there can be none
@pytest.mark.parametrize("death", [signal.SIGINT, signal.SIGKILL], ids=lambda it: it.name)
def test_nothing_outlives_the_owner(death: signal.Signals) -> None:
    argv = ["env", "--default-signal", sys.executable, "-c", OWNER]
    with subprocess.Popen(argv, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True) as owner:
        assert owner.stdout
        state, *cgroups = map(Path, owner.stdout.readline().strip().split("\t"))
        # When process 1 of a namespace is gone, so are all the others.
        traces = [state, *cgroups, Path("/proc", (state / "pid").read_text().strip())]
        existed = all(path.exists() for path in traces)
        owner.send_signal(death)

    assert existed
    assert wait_until(lambda: not any(path.exists() for path in traces))
