"""Short jobs share allocations, and keep every promise that single jobs have."""

import pytest

from tests.cluster import workloads
from tests.cluster.gates import QUICK, WHOLE, await_runs, gated, open_gate, outs
from tests.cluster.workloads import attempts, lines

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


def test_where_each_slurm_job_has_its_own_tmpdir_each_packed_job_has_one(project):
    project.snakefile("""
        rule work:
            output: "out/{name}"
            resources: runtime=1, oom_direct=lambda wildcards: int(wildcards.name in "ab")
            shell:
                "touch $TMPDIR/{wildcards.name}.x; ls {resources.tmpdir} | grep '[.]x$' >{output}"
    """)
    site = "--precommand=export TMPDIR=/scratch/$SLURM_JOB_ID && mkdir $TMPDIR"

    project.snakemake(*outs(*"abcd"), PACK, "--oomaware-direct", site, *QUICK)

    assert [lines(project, f"out/{name}") for name in "abcd"] == [[f"{n}.x"] for n in "abcd"]
    assert len(project.settled_jobs()) <= 2
