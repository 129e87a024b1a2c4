"""`oomaware submit` and `oomaware cancel`."""

import json
import re

import pytest

from tests.cluster import workloads
from tests.cluster.gates import QUICK, WHOLE, await_runs, gated, open_gate, outs
from tests.cluster.submitted import Submitted
from tests.cluster.workloads import attempts, lines, outcomes, without_spares
from tests.lab import wait_until

pytestmark = pytest.mark.cached_fs


def locks(project):
    return sorted(path.name for path in project.path.glob(".snakemake/locks/*"))


def test_a_forced_run_outlasts_its_controllers_and_mails_once(project):
    mailer = project.write("mailer", f'#!/bin/sh\necho "$*" >> {project.path}/mails\n', mode=0o755)
    project.write("mails", "", mode=0o666)
    project.cluster.reconfigure(slurm_conf=(f"MailProg={mailer}",))
    gated(project, more='\n        onstart: shell("echo >> starts")')
    names = ("early", "between", "long")
    for name in names:
        project.write(f"out/{name}", "old")
    open_gate(project, "early")
    run = Submitted(project, *outs(*names), "--forceall", options=("--mail", "me@example.org"))
    run.await_log("1 of 3 steps")
    await_runs(project, 3)

    successor = run.pause_after(1)
    open_gate(project, "between")
    wait_until(
        lambda: [job.state for job in without_spares(project.jobs())].count("COMPLETED") == 3,
        240,
        "a job",
    )
    project.run("scontrol", "release", successor)
    run.await_log("adopts SLURM jobid")

    foreign = project.write(".snakemake/locks/7.output.lock", "another/run\n")
    controller = f"engine.controller {run.path.parent} 2$"
    pid = project.run("pgrep", "-f", controller).stdout.strip()
    project.run("kill", "-KILL", pid)
    run.await_log("adopts SLURM jobid", 2)
    assert foreign.exists()
    open_gate(project)

    jobs = run.await_end()
    assert "Snakemake exited with code 0" in run.log
    assert sorted(lines(project)) == sorted(names)
    assert [lines(project, f"out/{name}") for name in names] == [WHOLE] * 3
    assert project.read("starts") == "\n"
    assert [job.state for job in jobs][-2:] == ["COMPLETED", "CANCELLED"]
    wait_until(lambda: project.read("mails"), 60, "the mail")
    (mail,) = project.read("mails").splitlines()
    assert re.search(rf"Job_id={run.controller(3)} .*COMPLETED.* me@example.org", mail)


def test_a_hand_over_waits_for_a_local_rule_and_a_failure_is_not_run_again(project):
    more = """
        rule bad:
            output: "bad"
            shell: "echo bad >> runs; false"
        rule after:
            input: "bad"
            output: "after"
            shell: "touch {output}"
        rule here:
            output: "here"
            localrule: True
            shell: "sh gate.sh here {output}"
    """
    gated(project, more=more)
    run = Submitted(project, "out/long", "after", "here", "--keep-going")
    await_runs(project, 3)
    run.await_log("Error in rule bad")

    run.hand_over(1)
    open_gate(project, "here")
    run.await_log("adopts SLURM jobid")
    open_gate(project)

    run.await_end()
    assert "Snakemake exited with code 1" in run.log
    later = project.run("oomaware", "explain", "--failed").stdout
    for summary in (run.log.partition("Under all controllers,")[2], later):
        assert "1 job failed" in summary and "Kept from running: after (1 job)" in summary
    assert sorted(lines(project)) == ["bad", "here", "long"]
    assert lines(project, "here") == lines(project, "out/long") == WHOLE


@pytest.mark.core
@pytest.mark.parametrize(("last", "handler"), [("true", "onsuccess"), ("false", "onerror")])
def test_nothing_is_repeated_or_skipped_if_the_last_job_ends_in_the_gap(project, last, handler):
    project.snakefile(f"""
        onstart: shell("echo onstart >> runs")
        onsuccess: shell("echo onsuccess >> runs")
        onerror: shell("echo onerror >> runs")
        rule work:
            output: "out"
            resources: number=lambda wildcards, attempt: attempt
            retries: 1
            shell:
                "echo attempt{{resources.number}} >> runs; [ {{resources.number}} = 2 ];"
                "until [ -e go ]; do sleep 0.2; done; touch out; {last}"
        rule upload:
            shell: "echo upload >> runs"
    """)
    run = Submitted(project, "out", *["upload"] * (last == "false"))
    wait_until(lambda: "attempt2" in lines(project), 240, "the retry")

    successor = run.pause_after(1)
    open_gate(project)
    wait_until(lambda: sum(not job.ended for job in project.jobs()) == 1, 240, "the jobs' ends")
    project.run("scontrol", "release", successor)

    run.await_end()
    assert f"Snakemake exited with code {int(last == 'false')}" in run.log
    once = ["attempt1", "attempt2", "onstart", handler, *["upload"] * (last == "false")]
    assert sorted(lines(project)) == sorted(once)


def test_the_count_of_oom_retries_outlasts_a_kill_in_the_gap(project):
    workloads.install(project)
    project.snakefile("""
        rule work:
            output: "out"
            resources: mem_mb=lambda wildcards, attempt: 100 * attempt
            shell:
                "echo {resources.mem_mb} >> runs;"
                "until [ -e go -o {resources.mem_mb} = 100 ]; do sleep 0.2; done;"
                "python -I -S hog.py 500"
    """)
    run = Submitted(project, "out", "--oomaware-direct", "--oomaware-oom-retries=2")
    await_runs(project, 2)

    successor = run.pause_after(1)
    open_gate(project)
    wait_until(lambda: sum(not job.ended for job in project.jobs()) == 1, 240, "the job's end")
    project.run("scontrol", "release", successor)

    run.await_end()
    assert lines(project) == ["100", "200", "300"]
    assert "raise --oomaware-oom-retries (now 2)" in run.log


def test_scancel_ends_the_chain_and_cancel_the_jobs_of_the_dead_run(project):
    gated(project)
    run = Submitted(project, *outs("a", "held"))
    await_runs(project, 1)
    run.await_log("submitted with SLURM jobid", 2)

    project.run("scancel", run.controller(1))

    run.await_log("is the last.")
    assert f"Job {run.controller(1)} was cancelled" in run.log
    assert locks(project) == []
    assert "Cancelled 2 jobs" in project.run("oomaware", "cancel").stdout
    others = [job.state for job in project.settled_jobs() if job.id != run.controller(2)]
    assert others == ["CANCELLED"] * 4
    assert outcomes(project) == ["cancelled"] * 2


def test_cancel_ends_everything_but_not_from_a_copy(project):
    gated(project)
    run = Submitted(project, *outs("a", "held1", "held2", "held3"))  # an array, with its spare
    await_runs(project, 1)
    run.await_log("submitted with SLURM jobid", 4)
    second = project.run("oomaware", "submit", "--", "--jobs=1", ok=False)
    assert "already controls a workflow" in second.output

    project.run("cp", "-a", ".", "../copy")
    assert project.run("oomaware", "cancel", "-d", "../copy", ok=False).code == 1
    assert not any(job.ended for job in project.jobs())

    assert "the controller and 4 jobs" in project.run("oomaware", "cancel").stdout
    assert {job.state for job in project.settled_jobs()} <= {"CANCELLED", "FAILED"}
    assert "Controller 2" not in run.log
    assert locks(project) == []
    # A cancelled job touches no file, and what it has begun must not pass for done.
    assert lines(project, "out/a") == ["start"]
    assert "seem to be incomplete" in project.snakemake("out/a", "--dry-run", ok=False).output


@pytest.mark.parametrize("flags", [(), ("--oomaware-pack=10m",)], ids=["alone", "packed"])
def test_what_cancel_has_ended_is_in_the_report_once(project, flags):
    gated(project, "runtime=1")
    Submitted(project, "out/a", *flags)
    await_runs(project, 1)

    project.run("oomaware", "cancel")
    project.run("oomaware", "cancel", ok=None)

    [stopped] = attempts(project)
    assert (stopped["outcome"], stopped["packed"]) == ("cancelled", bool(flags))
    assert stopped["node"] and stopped["wall_s"] > 0
    open_gate(project)
    project.snakemake("out/a", "--rerun-incomplete", *flags, *QUICK)
    report = project.run("oomaware", "report", "--all", "--json").stdout
    assert [each["outcome"] for each in json.loads(report)["attempts"]] == ["cancelled", "success"]


def test_the_chain_ends_when_nothing_progresses(project):
    project.snakefile("""
        import os
        os.kill(os.getpid(), 9)
    """)
    run = Submitted(project)

    run.await_end()

    assert run.log.count("lost Snakemake to signal 9") == 3
    assert "Nothing has progressed under 3 controllers" in run.log


@pytest.mark.parametrize(
    ("option", "words"), [("--partition=nowhere", "nvalid partition"), ("--time=2h", "TimeLimit")]
)
def test_a_controller_that_could_never_start_leaves_nothing(project, option, words):
    project.cluster.reconfigure(slurm_conf=("EnforcePartLimits=NO",))
    gated(project)
    refused = project.run("oomaware", "submit", option, "--", "--jobs=1", ok=False)
    assert refused.code == 1
    assert words in refused.output
    assert list(project.path.glob(".snakemake/oomaware/controllers/*")) == []
    assert all(job.ended for job in project.jobs())


def test_cancel_ends_a_snakemake_that_was_started_by_hand_and_its_unsent_jobs(project):
    gated(project)
    for name in "abc":
        project.write(f"out/{name}", "old")
    full = "echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1"
    project.wrap("sbatch", f'[ "$(squeue -h)" ] && {{ {full}; }}; exec "$REAL" "$@"')
    options = ("--jobs=2", "--force", "--keep-going", "--oomaware-array-jobs=none", *QUICK)
    run = project.start(*outs(*"abc"), *options)
    await_runs(project, 1)

    project.run("oomaware", "cancel")

    run.wait(ok=False)
    assert [job.state for job in project.settled_jobs()] == ["CANCELLED"]
    assert outcomes(project) == ["cancelled"]
    unsent = {*"abc"} - {*lines(project)}
    assert [project.read(path) for path in outs(*unsent)] == ["old"] * 2


@pytest.mark.slow
def test_a_job_outlasts_the_controllers_time_limit_and_its_preemption(project):
    urgent = "PartitionName=urgent Nodes=n2 PriorityTier=10"
    preemption = ("PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE", urgent)
    project.cluster.reconfigure(slurm_conf=preemption)
    gated(project)
    options = ("--time=1", "--nodelist=n2")
    run = Submitted(project, "out/long", "--oomaware-exclude-failed-nodes=n2", options=options)
    run.await_log("adopts SLURM jobid")

    project.run("srun", "--partition=urgent", "--exclusive", "--mem=100", "true")
    run.await_log("adopts SLURM jobid", 2)
    open_gate(project)

    states = {job.id: job.state for job in run.await_end()}
    assert [states[run.controller(n)] for n in (1, 2, 3)] == ["COMPLETED", "PREEMPTED", "COMPLETED"]
    assert (lines(project), lines(project, "out/long")) == (["long"], WHOLE)
