"""Short jobs share allocations, and keep every promise that single jobs have."""

import pytest

from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.store.history import encode_record
from snakemake_executor_plugin_oomaware.store.packs import read_packs
from tests.cluster import workloads
from tests.cluster.gates import (
    QUICK,
    SUBMITTED,
    WHOLE,
    await_runs,
    gated,
    open_gate,
    outs,
    release_all,
)
from tests.cluster.patient_packs import keep_packs_waiting
from tests.cluster.workloads import attempts, lines
from tests.lab import wait_until
from tests.lab.bare import BarePack
from tests.unit import made_up_history

PACK = "--oomaware-pack=10m"
pytestmark = pytest.mark.usefixtures("quiet_node")


def by_name(project):
    """Each job's attempts, oldest first."""
    records = {}
    for record in attempts(project):
        records.setdefault(record["wildcards"].get("name", record["rule"]), []).append(record)
    return records


@pytest.mark.core
@pytest.mark.parametrize("direct", [1, 0])
def test_rules_share_a_pack_until_the_first_oom_and_only_that_job_uses_a_retry(project, direct):
    """The rule `c` runs out of memory, directly or under a Snakemake."""
    workloads.install(project)
    keep_packs_waiting(project)
    project.snakefile(f"""
        MEMORY = dict(a=300, b=250, c=300, d=300, e=200)
        for name, before in zip(MEMORY, [[], *MEMORY]):
            rule:
                name: name
                input: before
                output: name
                resources: mem_mb=MEMORY[name], oom_direct={{"b": 0, "c": {direct}}}.get(name, 1)
                shell:
                    "echo {{rule}} has {{resources.mem_mb}}. | tee -a runs; "
                    "[ {{rule}} != c ] || python hog.py 400 || true; touch {{output}}"
    """)

    project.snakemake("e", PACK, "--oomaware-direct", "--oomaware-keep-successful-logs", *QUICK)

    sizes = zip("abccde", (300, 300, 300, 600, 300, 200), strict=True)
    assert lines(project) == [f"{name} has {mem_mb}." for name, mem_mb in sizes]
    records = attempts(project)
    assert [(r["attempt"], r["outcome"]) for r in records[2:4]] == [(1, "oom"), (2, "success")]
    packs = [job.id for job in project.settled_jobs()]
    assert [packs.index(record["slurm_id"]) for record in records] == [0, 0, 0, 1, 2, 3]
    for record, said in zip(records, lines(project), strict=True):
        assert [line for line in lines(project, record["log"]) if line[1:6] == " has "] == [said]


def test_jobs_start_side_by_side_and_a_free_pack_takes_one_that_is_still_queued(project):
    """The cluster has room for two. Nothing is left in the queue, and no log."""
    gated(project, "cpus_per_task=16, slurm_partition='big'")
    keep_packs_waiting(project)
    run = project.start(*outs(*"abcd"), PACK, "--oomaware-direct")
    await_runs(project, 2)

    for started in (2, 3):
        open_gate(project, lines(project)[-1])
        await_runs(project, started + 1)
    wait_until(lambda: all(job.state != "PENDING" for job in project.jobs()))
    open_gate(project)
    run.wait(ok=True)

    packs = [by_name(project)[name][0]["slurm_id"] for name in lines(project)]
    assert packs[0] != packs[1] == packs[2] == packs[3]
    assert list(project.path.glob(".snakemake/slurm_logs/*/*")) == []
    idle = list(read_packs(project.path / ".snakemake/oomaware/history"))
    assert {each.slurm_id for each in idle} == set(packs)
    assert all(0 < each.idle_s < each.held_s and each.cpus == 16 for each in idle)


def test_a_pack_is_adopted_after_a_kill_and_scancel_ends_all_of_its_jobs(project):
    """History says that they are very short, so they are lined up."""
    gated(project, "runtime=1")
    earlier = encode_record(made_up_history.attempt("work", wall_s=0.1)).decode()
    project.write(f".snakemake/oomaware/history/{made_up_history.RUN}.jsonl", earlier)
    names = ["held1", "held2", "held3"]
    options = (*outs(*names), PACK, "--oomaware-direct", "--retries=1", "--keep-going", *QUICK)
    first = project.start(*options)
    first.wait_for_output(SUBMITTED, count=3)
    first.kill()
    first.wait()
    release_all(project)
    await_runs(project, 1)

    second = project.start(*options, "--nolock", "--rerun-incomplete")
    second.wait_for_output("adopts SLURM jobid", count=3)
    open_gate(project, lines(project)[0])
    await_runs(project, 2)
    project.run("scancel", project.jobs()[0].id)

    second.wait(ok=False)
    done, _ = lines(project)
    assert {name: [r["outcome"] for r in by_name(project)[name]] for name in names} == {
        name: ["success" if name == done else "cancelled"] for name in names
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
    keep_packs_waiting(project)

    project.snakemake(*outs(*"abcd"), "-j1", PACK, "--oomaware-direct", site, *QUICK)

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


def test_a_job_of_unknown_length_that_outlasts_its_pack_runs_again_alone(project):
    gated(project)
    run = project.start(*outs("long"), "--oomaware-pack=1m", "--oomaware-direct", *QUICK)
    await_runs(project, 2)
    open_gate(project)

    run.wait(ok=True)

    ends = [(each["attempt"], each["outcome"], each["packed"]) for each in attempts(project)]
    assert ends == [(1, "preempted", True), (1, "success", False)]
    assert lines(project, "out/long") == WHOLE
