"""A run that is stopped leaves no job behind, and one that is killed leaves them to the next."""

import pytest

from tests.cluster.gates import (
    QUICK,
    SUBMITTED,
    WHOLE,
    await_runs,
    gated,
    id_of,
    open_gate,
    outs,
    release_all,
)
from tests.cluster.workloads import lines, without_spares
from tests.lab import wait_until

pytestmark = pytest.mark.cached_fs

ADOPTS = "adopts SLURM jobid"
AFTER_A_KILL = ("--nolock", "--rerun-incomplete", *QUICK)  # saves the start that --unlock takes


def states(project):
    return [job.state for job in project.settled_jobs()]


def await_file(project, name):
    wait_until(lambda: project.exists(name), 240, name)


def kill(run):
    run.kill()
    run.wait()


@pytest.mark.core
def test_ctrl_c_during_a_poll_cancels_running_and_pending_jobs(project):
    gated(project)
    project.wrap("squeue", '[ -e runs ] && touch polling && sleep 600; exec "$REAL" "$@"')
    project.wrap("scancel", 'echo "Mind the error in the 2 manuals" >&2; exec "$REAL" "$@"')
    run = project.start(*outs("a", "held1", "held2"), *QUICK)
    await_file(project, "polling")

    run.interrupt()

    output = run.wait(ok=False).output
    assert states(project) == ["CANCELLED"] * 3
    assert "Cancelled SLURM job" in output
    assert "does not answer" not in output


@pytest.mark.parametrize("then", ["sleep 3", "sleep 600"])
def test_ctrl_c_during_a_slow_sbatch_with_more_queued_leaves_nothing(project, then):
    gated(project)
    project.wrap("sbatch", f'id=$("$REAL" "$@"); touch accepted; {then}; echo $id')
    run = project.start(*outs(*(f"held{n}" for n in range(8))), "--oomaware-array-jobs=none")
    await_file(project, "accepted")

    run.interrupt()
    run.interrupt()

    run.wait(ok=False)
    assert set(states(project)) == {"CANCELLED"}
    assert len(project.jobs()) < 8


def test_what_ctrl_c_could_not_cancel_is_listed_and_never_adopted(project):
    gated(project)
    first = project.start("out/a")
    await_runs(project, 1)
    old = id_of(first, "a")

    project.cluster.stop("slurmctld")
    first.interrupt()
    assert f"Run: scancel {old}\n" in first.wait(ok=False).output
    project.cluster.restore()

    second = project.start("out/a", "--rerun-incomplete", *QUICK)
    await_runs(project, 2)
    open_gate(project)
    assert f"Cancelling SLURM job {old}" in second.wait(ok=True).output
    assert lines(project, "out/a") == WHOLE


def test_a_rerun_right_after_ctrl_c_waits_until_the_old_job_is_gone(project):
    project.cluster.reconfigure(slurm_conf=("KillWait=300",))
    project.snakefile("""
        rule work:
            output: "out"
            shell:
                "trap '' TERM; echo start >> runs; "
                "until [ -e go ]; do sleep 0.2; done; echo end >> runs; touch {output}"
    """)
    first = project.start("--oomaware-no-srun")
    await_runs(project, 1)
    first.interrupt()
    first.wait(ok=False)

    project.log_calls()
    second = project.start("--rerun-incomplete", *QUICK)
    second.wait_for_output("of an earlier run to end")
    assert project.calls("sbatch") == []
    open_gate(project)

    second.wait(ok=True)
    assert lines(project) == WHOLE * 2


def test_an_internal_error_leaves_the_jobs_to_the_next_run(project):
    gated(
        project,
        more="""
        if config:
            from snakemake_executor_plugin_oomaware.slurm import client
            client.parse_squeue = lambda text: 1 / 0
        """,
    )
    broken = project.snakemake(*outs("a", "held"), *QUICK, "--config", "bug=1", ok=False)
    assert "division by zero" in broken.output
    assert "may still be running" in broken.output
    assert list(project.home.glob(".cache/**/snakemake-runtime-cache/*/**/Snakefile"))

    second = project.start(*outs("a", "held"), "--rerun-incomplete", *QUICK)
    second.wait_for_output(ADOPTS, count=2)
    release_all(project)
    open_gate(project)

    second.wait(ok=True)
    assert states(project) == ["COMPLETED"] * 2


@pytest.mark.core
def test_sigterm_finishes_what_runs_and_starts_nothing_more(project):
    """It comes at the worst moment: Snakemake's handler needs a lock that its scheduler has."""
    terminate = """
        import os, signal
        def finish_jobs_and_terminate():
            type(workflow.scheduler)._finish_jobs(workflow.scheduler)
            if os.path.exists("runs"):
                del workflow.scheduler._finish_jobs
                signal.raise_signal(signal.SIGTERM)
        onstart: workflow.scheduler._finish_jobs = finish_jobs_and_terminate
    """
    gated(project, more=terminate)
    run = project.start(*outs("a", "b"), "-j1", "--max-jobs-per-timespan=9/1s")

    run.wait_for_output("Will exit after finishing")
    open_gate(project)

    run.wait()
    assert states(project) == ["COMPLETED"]
    assert lines(project, f"out/{lines(project)[0]}") == WHOLE


@pytest.mark.core
def test_after_a_kill_the_next_run_adopts_running_and_pending_array_tasks(project):
    gated(project)
    names = ["a", "b", "done", "held1", "held2"]
    first = project.start(*outs(*names))
    await_runs(project, 3)
    first.wait_for_output(SUBMITTED, count=5)
    kill(first)
    open_gate(project, "done")  # it ends while no Snakemake is watching
    wait_until(lambda: any(job.ended for job in without_spares(project.jobs())))

    project.snakemake("--unlock", *outs(*names))
    second = project.start(*outs(*names), "--rerun-incomplete", *QUICK)
    second.wait_for_output(ADOPTS, count=4)
    release_all(project)
    open_gate(project)

    second.wait(ok=True)
    assert sorted(lines(project)) == names
    assert [lines(project, path) for path in outs(*names)] == [WHOLE] * 5
    assert len(without_spares(project.jobs())) == 5
    assert not list(project.path.glob(".snakemake/oomaware/runs/*/spool"))


def test_a_job_whose_sbatch_was_under_way_at_the_kill_is_adopted(project):
    gated(project)
    project.wrap("sbatch", '"$REAL" "$@" >/dev/null; touch accepted; sleep 600')
    first = project.start("out/held")
    await_file(project, "accepted")
    kill(first)
    project.unwrap("sbatch")

    second = project.start("out/held", "--nolock", *QUICK)  # no output yet, so none is incomplete
    second.wait_for_output(ADOPTS)
    release_all(project)
    open_gate(project)

    second.wait(ok=True)
    assert len(project.jobs()) == 1


def test_a_group_that_is_half_done_is_adopted(project):
    project.write("gate.sh", "echo last >> runs; until [ -e go ]; do sleep 0.2; done")
    project.snakefile("""
        rule last:
            input: "middle"
            output: "out"
            group: "g"
            shell: "sh gate.sh; cat {input} > {output}"
        rule first:
            output: "middle"
            group: "g"
            shell: "echo first >> runs; echo data > {output}"
    """)
    first = project.start()
    await_runs(project, 2)
    kill(first)

    second = project.start(*AFTER_A_KILL)
    second.wait_for_output(ADOPTS)
    open_gate(project)

    second.wait(ok=True)
    assert lines(project) == ["first", "last"]
    assert lines(project, "out") == ["data"]


def test_a_job_that_has_changed_is_cancelled_before_its_successor_starts(project):
    gated(project)
    first = project.start("out/a")
    await_runs(project, 1)
    kill(first)

    project.snakefile(project.read("Snakefile").replace("{wildcards.name}", "new"))
    open_gate(project, "new")
    result = project.snakemake("out/a", *AFTER_A_KILL)

    assert "has changed since" in result.output
    old, new = project.settled_jobs()
    assert (old.state, new.state) == ("CANCELLED", "COMPLETED")
    assert lines(project, "out/a") == WHOLE


def test_a_second_run_leaves_a_live_runs_job_without_output_alone(project):
    project.snakefile("""
        rule upload:
            params: to=config["to"]
            shell: "touch {params.to}; until [ -e here -a -e there ]; do sleep 0.2; done"
    """)
    first = project.start("--config", "to=here")
    wait_until(lambda: project.exists("here"))

    project.snakemake("--config", "to=there")

    first.wait(ok=True)
    assert [job.state for job in project.settled_jobs()] == ["COMPLETED"] * 2


def test_a_copy_of_the_folder_has_no_claim_on_the_originals_jobs(project):
    gated(project)
    original = project.start("out/a")
    await_runs(project, 1)
    project.run("sh", "-c", "cp -r . ../copy; sed -i s/{wildcards.name}/new/ ../copy/Snakefile")
    project.write("../copy/go", "")

    copy = project.snakemake("out/a", *AFTER_A_KILL, cwd="../copy")
    open_gate(project)

    original.wait(ok=True)
    assert "earlier run" not in copy.output
    assert lines(project, "out/a") == lines(project, "../copy/out/a") == WHOLE
    assert states(project) == ["COMPLETED"] * 2


def test_while_we_cannot_tell_whether_the_old_job_lives_no_second_copy_starts(project):
    gated(project)
    first = project.start("out/a")
    await_runs(project, 1)
    old = id_of(first, "a")
    kill(first)

    project.wrap("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    second = project.start("out/a", *AFTER_A_KILL)
    second.wait_for_output("Can't tell whether the jobs of run")
    second.interrupt()
    assert f"SLURM job {old} may still be running" in second.wait(ok=False).output

    project.unwrap("squeue")
    project.log_calls()
    [journal] = project.path.glob(".snakemake/oomaware/runs/*/spool/journal.jsonl")
    project.write(journal, '{"open": 7}')
    third = project.start("out/a", *AFTER_A_KILL, "--oomaware-init-seconds-before-status-checks=1")
    third.wait_for_output("as its journal is damaged")
    wait_until(lambda: len(project.calls("squeue")) >= 2)
    assert [job.state for job in project.jobs()] == ["RUNNING"]
    open_gate(project)

    third.wait(ok=True)
    assert lines(project, "out/a") == WHOLE
