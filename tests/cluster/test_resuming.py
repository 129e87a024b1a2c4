"""What a later run makes of jobs that ended, or were overtaken, while Snakemake was dead."""

import pytest

from tests.cluster.gates import QUICK, SUBMITTED, await_runs, gated, open_gate
from tests.cluster.workloads import lines

pytestmark = pytest.mark.cached_fs

RESUME = ("--nolock", "--rerun-incomplete", *QUICK)


def kill(run):
    run.kill()
    run.wait()


@pytest.mark.core
def test_jobs_that_end_in_the_gap_count_with_what_they_ran_with(project):
    project.write("gate.sh", "echo $1 >> runs; until [ -e go ]; do sleep 0.2; done")
    project.write("ledger", "jan\n")
    project.snakefile("""
        rule upload:
            shell: "sh gate.sh upload"
        rule add:
            input: "spent"
            output: update("ledger")
            shell: "sh gate.sh add; echo feb >> ledger"
        rule prepare:
            output: temp(touch("spent"))
            localrule: True
        rule filter:
            output: "{how}/filtered"
            params: config["cutoff"]
            resources: oom_direct=lambda wildcards: int(wildcards.how == "direct")
            shell: "sh gate.sh {wildcards.how}; echo {params} > {output}"
    """)
    targets = ("upload", "ledger", "direct/filtered", "usual/filtered", "--oomaware-direct")
    first = project.start(*targets, "--forcerun=prepare", "--config", "cutoff=old")
    await_runs(project, 4)
    kill(first)
    open_gate(project)
    project.settled_jobs()

    project.snakemake(*targets, *RESUME, "--config", "cutoff=new")

    assert sorted(lines(project)) == ["add", "direct", "direct", "upload", "usual", "usual"]
    assert lines(project, "direct/filtered") == lines(project, "usual/filtered") == ["new"]
    assert lines(project, "ledger") == ["jan", "feb"]
    assert not project.exists("spent")
    assert not list(project.path.glob(".snakemake/oomaware/backups/*"))


def test_a_dead_run_forces_nothing_and_its_needless_job_is_withdrawn(project):
    gated(project)
    outputs = ("out/held1", "out/held2")
    first = project.start(*outputs)
    first.wait_for_output(SUBMITTED, count=2)
    kill(first)
    project.run("scancel", project.jobs()[0].id)
    open_gate(project)
    project.snakemake(*outputs, "--nolock", "--cores=2", executor=None)

    assert "Nothing to be done" in project.snakemake(*outputs, "--nolock", *QUICK).output

    assert sorted(lines(project)) == ["held1", "held2"]
    assert {job.state for job in project.settled_jobs()} == {"CANCELLED"}


def test_a_repair_survives_the_backup_of_a_job_that_could_not_undo_its_update(project):
    project.write("ledger", "old\n")
    project.snakefile("""
        rule add:
            output: update("ledger")
            shell:
                "echo half >> ledger; echo $SLURM_JOB_ID >> runs;"
                "until [ -e go ]; do sleep 0.2; done; echo whole >> ledger"
    """)
    first = project.start("--force")
    await_runs(project, 1)
    kill(first)
    project.run("sh", "-c", "touch .snakemake/incomplete/*")  # so the companion leaves it alone
    project.run("scancel", lines(project)[0])
    project.settled_jobs()
    project.run("sh", "-c", "echo repaired > ledger")
    open_gate(project)

    output = project.snakemake(*RESUME).output

    [kept] = project.path.glob(".snakemake/oomaware/backups/kept-*/ledger")
    assert (kept.read_text(), str(kept) in output) == ("repaired\n", True)
    assert lines(project, "ledger") == ["old", "half", "whole"]
