"""Short jobs share allocations, and keep every promise that single jobs have."""

import pytest

from snakemake_executor_plugin_oomaware.model.job import Request
from tests.cluster import workloads
from tests.cluster.gates import QUICK, WHOLE, await_runs, gated, open_gate, outs
from tests.cluster.workloads import attempts, lines
from tests.lab import wait_until
from tests.lab.bare import BarePack

PACK = "--oomaware-pack=10m"
pytestmark = pytest.mark.usefixtures("quiet_node")


def by_name(project):
    """Each job's attempts, oldest first."""
    records = {}
    for record in attempts(project):
        records.setdefault(record["wildcards"]["name"], []).append(record)
    return records


@pytest.mark.core
@pytest.mark.parametrize("direct", [["--oomaware-direct"], []])
def test_the_first_oom_ends_the_pack_and_only_that_job_uses_a_retry(project, direct):
    """The third job to start runs out of memory, whichever that is."""
    workloads.install(project)
    project.snakefile("""
        rule work:
            output: "out/{name}"
            resources: mem_mb=300, runtime=1
            retries: 1
            shell:
                "echo {wildcards.name} >> runs; echo I am {wildcards.name}.; "
                "[ $(wc -l < runs) != 3 ] || python hog.py 400 || true; touch {output}"
    """)

    project.snakemake(*outs(*"abcde"), PACK, *direct, "--oomaware-keep-successful-logs", *QUICK)

    runs, jobs = lines(project), by_name(project)
    killed, retry = jobs.pop(runs[2])
    assert sorted(runs) == sorted([*"abcde", runs[2]])
    assert [(r["attempt"], r["outcome"], r["mem_mb"]) for r in (killed, retry)] == [
        (1, "oom", 300),
        (2, "success", 600),
    ]
    assert {(r["attempt"], r["outcome"]) for [r] in jobs.values()} == {(1, "success")}
    assert {name for name, [r] in jobs.items() if r["slurm_id"] == killed["slurm_id"]} == {
        *runs[:2]
    }
    assert len(project.settled_jobs()) == 3
    for name, [record] in jobs.items():
        assert [x for x in lines(project, record["log"]) if x[:4] == "I am"] == [f"I am {name}."]


def test_jobs_that_become_ready_join_a_running_pack_which_leaves_no_log(project):
    gated(project, "runtime=1")
    open_gate(project)

    project.snakemake(*outs(*"abcdefgh"), "-j3", PACK, "--oomaware-direct")

    assert sorted(lines(project)) == list("abcdefgh")
    assert [(job.state, job.runtime) for job in project.settled_jobs()] == [("COMPLETED", 10)]
    assert list(project.path.glob(".snakemake/slurm_logs/*/*")) == []


def test_a_pack_is_adopted_after_a_kill_and_scancel_ends_all_of_its_jobs(project):
    gated(project, "runtime=1")
    options = (*outs(*"abc"), PACK, "--oomaware-direct", "--retries=1", "--keep-going", *QUICK)
    first = project.start(*options)
    await_runs(project, 1)
    first.kill()
    first.wait()

    second = project.start(*options, "--nolock", "--rerun-incomplete")
    second.wait_for_output("adopts SLURM jobid", count=3)
    open_gate(project, lines(project)[0])
    await_runs(project, 2)
    project.run("scancel", project.jobs()[0].id)

    second.wait(ok=False)
    done, _ = lines(project)
    assert {name: r["outcome"] for name, [r] in by_name(project).items()} == {
        name: "success" if name == done else "cancelled" for name in "abc"
    }
    assert [path.name for path in project.path.glob("out/*")] == [done]
    assert lines(project, f"out/{done}") == WHOLE
    assert len(project.jobs()) == 1


def test_where_each_slurm_job_has_its_own_tmpdir_each_packed_job_has_one_until_it_ends(project):
    project.snakefile("""
        rule work:
            output: "out/{name}"
            resources: runtime=1, oom_direct=lambda wildcards: int(wildcards.name in "ab")
            shell:
                "mkdir $TMPDIR/locked; touch {resources.tmpdir}/locked/{wildcards.name}.x; "
                "chmod 500 $TMPDIR/locked; "
                "find /scratch/$SLURM_JOB_ID -name '*.x' -printf '%f\\\\n' >{output}"
    """)
    site = "--precommand=export TMPDIR=/scratch/$SLURM_JOB_ID && mkdir $TMPDIR"

    project.snakemake(*outs(*"abcd"), PACK, "--oomaware-direct", site, *QUICK)

    assert [lines(project, f"out/{name}") for name in "abcd"] == [[f"{n}.x"] for n in "abcd"]
    assert len(project.settled_jobs()) <= 2


def test_time_in_which_slurm_suspends_a_pack_is_not_its_jobs(project):
    """The companion's clocks jump by an hour while the job is suspended."""
    jumping = (
        "import os, runpy, sys, time;"
        "later = lambda real: lambda: real() + 3600 * os.path.exists('hour');"
        "time.time, time.monotonic = later(time.time), later(time.monotonic);"
        "sys.argv = sys.argv[4:]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    work = "touch ready; until [ -e hour ]; do sleep 0.1; done; sleep 1"
    members = {"first": (work, {"runtime": 5}), "next": "true"}
    prefix = ["python", "-I", "-S", "-c", jumping]
    pack = BarePack(project, members, Request(node_mem_mb=300, runtime=10), prefix=prefix)
    wait_until(lambda: project.exists("ready"))

    project.cluster.admin("scontrol", "suspend", pack.id)
    state = ("sh", "-c", "ps -u labuser -o stat=,args= | grep '^[TD].* companion '")
    wait_until(lambda: project.run(*state, ok=None).code == 0)
    project.write("hour", "")
    project.cluster.admin("scontrol", "resume", pack.id)

    assert pack.wait().state == "COMPLETED"
    assert pack.verdict_of("first").clean and pack.verdict_of("next").clean


@pytest.mark.cgroups
def test_a_pack_goes_on_until_a_kill_where_the_kernel_does_not_count_kills(project):
    """As before Linux 4.13. Page cache that fills the job's memory is no kill."""
    workloads.install(project)
    project.cluster.admin("sh", "-c", "grep -v '^oom_kill ' /proc/vmstat > /vmstat")
    blind = (
        "import os, sys; sys.path.append(os.path.dirname(os.path.dirname(sys.argv[4])));"
        "from jobstep import cgroup, companion; cgroup.JobCgroup.oom_kills = lambda _: 0;"
        "assert cgroup.node_oom_kills() is None; sys.exit(companion.main(*sys.argv[6:]))"
    )
    members = {
        "writes": "dd if=/dev/zero of=big bs=1M count=150 oflag=dsync",
        "fails": "exit 3",
        "hides": "python -I -S hog.py 300 || true",
        "unstarted": "true",
    }
    prefix = ["python", "-I", "-S", "-c", blind]

    pack = BarePack(project, members, Request(node_mem_mb=100, runtime=10), prefix=prefix)

    pack.wait()
    certain = [pack.verdict_of(name).conclusive for name in ("writes", "fails", "hides")]
    assert certain == [True, True, False]
    assert pack.spool.unclaimed() == {"unstarted"}
