"""The batch script and the companion on real SLURM, with shell commands in place of Snakemake."""

import pytest

from snakemake_executor_plugin_oomaware.jobstep.spool import EXIT_OOM
from snakemake_executor_plugin_oomaware.model.attempts import Cause
from snakemake_executor_plugin_oomaware.model.job import Request
from tests.cluster import workloads
from tests.cluster.workloads import lines
from tests.lab import wait_until
from tests.lab.bare import TOKEN, BareJob, BarePack, shell_ticket

SMALL = Request(node_mem_mb=300, runtime=10)
HOG = "python -I -S hog.py"
WAIT = "until [ -e {} ]; do sleep 0.1; done".format


@pytest.fixture(autouse=True)
def programs(project):
    workloads.install(project)


@pytest.mark.core
def test_each_member_of_a_pack_stands_alone_and_an_oom_ends_the_pack(project, quiet_node):
    burn = "python -I -S -c 'import time\nwhile time.process_time() < 1: pass'"
    members = {
        "large": f"echo first; {burn}; {HOG} 150 1; cd /; setsid sleep 600 & echo $! >$OLDPWD/pid",
        "small": "echo second; ! grep -q '^State:.[RSD]' /proc/$(cat pid)/status",
        "broken": "exit 3",
        "greedy": (f"touch out; {HOG} 500 5 || true", {"outputs": (f"{project.path}/out",)}),
        "unstarted": "true",
    }
    pack = BarePack(project, members, SMALL)

    job = pack.wait()

    large, small, broken, greedy, unstarted = map(pack.verdict_of, members)
    assert greedy, (large, small, broken, pack.log.read_text())
    assert [(each.clean, each.conclusive) for each in (large, small, broken)] == [
        (True, True),
        (True, True),
        (False, True),
    ]
    assert "first" in pack.log_of("large") and "second" not in pack.log_of("large")
    assert unstarted is None and pack.spool.unclaimed() == {"unstarted"}
    assert pack.verdict.exit_code == greedy.exit_code != 0 and job.state != "COMPLETED"
    if project.cluster.site.enforcement == "cgroup":
        assert "left running: " in pack.log_of("large")
        assert large.pulse.peak_mb > 150 and small.pulse.peak_mb < 60
        assert large.pulse.cpu_s >= 1 and small.pulse.cpu_s < 0.5
        assert greedy.exit_code == EXIT_OOM and greedy.conclusive and not greedy.node_oom
        assert not project.exists("out")
    else:
        assert not greedy.conclusive and "exceeded memory limit" in pack.log_of("greedy")


def test_a_pack_takes_new_members_while_they_fit(project, quiet_node):
    pack = BarePack(
        project, {"long": (WAIT("go"), {"expected_s": 9999}), "withdrawn": "true"}, SMALL
    )
    pack.spool.withdraw("withdrawn")
    wait_until(lambda: pack.spool.pulse("long"))

    pack.add({"late": "true", "too_long": ("true", {"expected_s": 601}), "behind": "true"})
    project.write("go", "")

    assert pack.wait().state == "COMPLETED" and pack.verdict.conclusive
    assert {token for token, _ in pack.spool.verdicts()} == {TOKEN, "long", "late"}
    assert pack.spool.unclaimed() == {"too_long", "behind"}


@pytest.mark.cgroups
def test_what_else_ends_a_pack(project, quiet_node):
    shm = "/dev/shm/left$SLURM_JOB_ID"
    first = {
        "cancelled": "trap 'exit 0' TERM; touch ready; sleep 600 & wait",
        "orphaned": f"""{WAIT("$(dirname $1)/first.pulse")}; kill -KILL $PPID; {WAIT("go")};"""
        """ echo '{"succeeded": true}' >>$2""",
        "littered": f"head -c 50M /dev/zero >{shm}",
    }
    packs = {
        name: BarePack(project, {"first": command, "second": "true"}, SMALL)
        for name, command in first.items()
    }
    cancelled, orphaned, littered = packs.values()

    wait_until(lambda: project.exists("ready") and orphaned.spool.pulse("first"))
    project.run("scancel", cancelled.id)
    wait_until(lambda: "another takes over" in orphaned.log_of("first"))
    project.write("go", "")

    for pack in packs.values():
        pack.wait()
        assert pack.verdict and pack.spool.unclaimed() == {"second"}
    project.cluster.admin("rm", "-f", f"/dev/shm/left{littered.id}")
    assert cancelled.verdict_of("first").terminated and cancelled.verdict.terminated
    assert orphaned.verdict_of("first").clean and littered.verdict_of("first").clean


@pytest.mark.cgroups
def test_an_aborted_job_keeps_a_folder_that_is_not_its_own(project):
    project.write("data/raw", "precious")
    fields = {"outputs": (f"{project.path}/data",), "directories": (f"{project.path}/made",)}
    job = BareJob(project, f"mkdir made; touch made/part; {HOG} 500; sleep 600", SMALL, **fields)

    assert job.outcome().cause == Cause.OOM
    assert project.read("data/raw") == "precious" and not project.exists("made")


@pytest.mark.cgroups
def test_a_kill_from_above_the_job_is_the_nodes(project):
    """A limit on the cgroup above the job's kills as a full node does: far below the job's own."""
    job = BareJob(
        project,
        f"grep :memory: /proc/self/cgroup >own; mv own cgroup; {WAIT('go')}; {HOG} 600; sleep 600",
        Request(node_mem_mb=2000),
    )
    wait_until(lambda: project.exists("cgroup"))
    above = project.read("cgroup").split(":")[2].partition("/job_")[0]
    limit = f"/sys/fs/cgroup/memory{above}/memory.limit_in_bytes"
    before = project.cluster.admin("cat", limit).stdout.strip()
    project.cluster.admin("sh", "-c", f"echo 300M >{limit}")
    try:
        project.write("go", "")
        job.wait()
    finally:
        project.cluster.admin("sh", "-c", f"echo {before} >{limit}", ok=None)

    assert job.verdict.node_oom and "of its 2000 MB" in job.verdict.oom


@pytest.mark.parametrize("use_srun", [True, False])
def test_exported_functions_reach_the_precommand_and_the_rule(project, use_srun):
    function = "() { echo \"it's\" $1 '\\n'\n}"
    job = BareJob(
        project,
        "",
        SMALL,
        prepare=lambda spool: spool.issue(
            TOKEN,
            shell_ticket(project, "", SMALL, use_srun=use_srun)._replace(
                command=["bash", "-c", "module rule >>said"]
            ),
        ),
        prefix=["bash", "-c", 'module first >>said && exec "$@"', "bash"],
        env={"BASH_FUNC_module%%": function},
    )

    assert job.outcome().cause == Cause.SUCCESS
    assert lines(project, "said") == ["it's first \\n", "it's rule \\n"]


def test_a_missing_srun_is_named(project):
    job = BareJob(project, "true", SMALL, prefix=["env", "PATH=/nowhere"])

    assert job.outcome().cause == Cause.FAILED
    assert "--oomaware-no-srun" in job.verdict.start_error


def test_a_job_that_is_cancelled_from_outside_removes_only_what_is_still_its_own(project):
    note = (
        "python -c 'import sys; from snakemake_executor_plugin_oomaware.jobstep.outputs import"
        ' note_markers; note_markers(sys.argv[1], sys.argv[2:])\' "$2"'
    )
    jobs = {
        name: BareJob(
            project,
            f"touch {name}.marker; {note} {name}.marker; echo half >{name}; exec sleep 600",
            SMALL,
            use_srun=False,
            outputs=(f"{project.path}/{name}",),
        )
        for name in ("untouched", "remade", "withdrawn")
    }
    wait_until(lambda: all(map(project.exists, jobs)))
    project.write("remade", "whole")
    (project.path / "remade.marker").unlink()
    jobs["withdrawn"].spool.release(TOKEN, jobs["withdrawn"].id)

    project.run("scancel", *(job.id for job in jobs.values()))

    project.settled_jobs()
    wait_until(lambda: all(job.verdict for job in jobs.values()))
    assert all(job.verdict.terminated for job in jobs.values())
    assert list(filter(project.exists, jobs)) == ["remade", "withdrawn"]


def test_a_member_at_its_time_limit_is_ended_and_the_pack_goes_on(project, quiet_node):
    """A limit is whole minutes, so this companion's clock runs 60 times as fast."""
    fast = (
        "import runpy, sys, time; real = time.time; began = real();"
        "time.time = lambda: began + 60 * (real() - began);"
        "sys.argv = sys.argv[4:]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    fields = {"runtime": 1, "outputs": (f"{project.path}/out",)}
    members = {"slow": ("trap '' TERM; touch out; sleep 600", fields), "next": "true"}
    request = Request(node_mem_mb=300, runtime=60)
    pack = BarePack(project, members, request, prefix=["python", "-I", "-S", "-c", fast])

    assert pack.wait().state == "COMPLETED"
    slow = pack.verdict_of("slow")
    assert slow.timed_out and slow.conclusive and not slow.terminated and not slow.clean
    assert pack.verdict_of("next").clean and not project.exists("out")


def test_a_filter_that_outlives_the_shell_finishes_its_output(project):
    project.snakefile("""
        rule count:
            input: "filtered"
            output: "count"
            group: "g"
            shell: "wc -l < {input} > {output}"
        rule filter:
            output: protected("filtered")
            group: "g"
            shell: "seq 3 > >(exec > {output}; cat; sleep 3; echo END); setsid sleep 600 &"
    """)

    project.snakemake("--oomaware-keep-successful-logs")

    assert lines(project, "count") == ["4"]
    assert "filtered open for writing" in project.job_logs()
    assert "left running: sleep" in project.job_logs()


def test_a_job_that_is_slow_to_stop_leaves_a_later_runs_output_alone(project):
    project.cluster.reconfigure(slurm_conf=("KillWait=120",))
    project.snakefile("""
        rule work:
            output: "out"
            shell:
                "if [ ! -e started ]; then"
                "  trap 'until [ -e go ]; do sleep 0.1; done; exit 1' TERM;"
                "  touch started; sleep 600 & wait;"
                "fi; echo whole > {output}"
    """)
    run = project.start()
    wait_until(lambda: project.exists("started"))
    run.interrupt()
    run.wait(ok=None)

    project.snakemake("--cores=1", "--rerun-incomplete", executor=None)
    project.write("go", "")

    project.settled_jobs()
    assert lines(project, "out") == ["whole"]
