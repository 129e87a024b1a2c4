"""Every job gets one outcome, whatever SLURM does or fails to say."""

import json

import pytest

from tests.cluster.gates import QUICK, WHOLE, await_runs, gated, id_of, open_gate, outs
from tests.cluster.workloads import attempts, lines, outcomes
from tests.lab import Site, wait_until

# Makes every later write of a Verdict fail, as a full disk would.
NO_VERDICTS = "chmod a-w .snakemake/oomaware/runs/*/spool/verdicts"


def by_rule(project):
    return {attempt["rule"]: attempt["outcome"] for attempt in attempts(project)}


@pytest.mark.site(Site(accounting=False, slurm_conf=("MinJobAge=2",)))
def test_no_accounting_and_a_controller_that_forgets_at_once(project):
    project.snakefile("""
        rule good:
            output: "good"
            shell: "touch {output}"
        rule bad:
            output: "bad"
            shell: "exit 3"
    """)
    project.run("sacct", ok=False)

    result = project.snakemake("good", "bad", "--keep-going", ok=False)

    assert by_rule(project) == {"good": "success", "bad": "failed"}
    assert "its command exited with 3" in result.output
    assert "does not answer" not in result.output


def test_an_outage_of_both_daemons_costs_one_warning_and_no_job(project):
    gated(project)
    run = project.start(*outs("during", "after"), *QUICK, "--oomaware-lost-after-seconds=1")
    await_runs(project, 2)

    project.cluster.stop("slurmctld", "slurmdbd")
    run.wait_for_output("SLURM does not answer")
    open_gate(project, "during")
    project.cluster.restore()
    open_gate(project, "after")

    assert run.wait(ok=True).output.count("SLURM does not answer") == 1
    assert outcomes(project) == ["success", "success"]
    assert sorted(lines(project)) == ["after", "during"]


def test_a_job_that_nobody_knows_is_lost_and_its_retry_is_the_only_copy(project):
    gated(project)
    open_gate(project)
    project.wrap("sbatch", 'mkdir once 2>/dev/null && echo 999999 || exec "$REAL" "$@"')
    project.cluster.stop("slurmdbd")

    result = project.snakemake("out/a", "--retries=1", *QUICK, "--oomaware-lost-after-seconds=2")

    assert outcomes(project) == ["lost", "success"]
    assert result.output.count("accounting does not answer") == 1
    assert lines(project, "out/a") == WHOLE


def test_an_unknown_state_an_empty_answer_and_a_failed_query_end_nothing(project):
    gated(project)
    project.wrap(
        "squeue",
        """
        [ -e runs ] || exec "$REAL" "$@"
        echo >> polls
        case $(wc -l < polls) in
            1|2) "$REAL" "$@" | sed 's/|RUNNING|/|BRAND_NEW|/' ;;
            3|4) echo "Welcome | to 2 clusters" ;;
            5) echo "squeue: error: out of order" >&2; exit 1 ;;
            *) exec "$REAL" "$@" ;;
        esac
        """,
    )
    run = project.start("out/a", *QUICK)

    wait_until(lambda: len(lines(project, "polls")) >= 6 or not run.running, 240)
    assert run.running
    open_gate(project)

    run.wait(ok=True)
    assert outcomes(project) == ["success"]


@pytest.mark.core
def test_a_job_cancelled_from_outside_stays_failed_and_a_held_one_is_announced(project):
    gated(project)
    run = project.start(*outs("held", "running"), "--retries=2", "--keep-going", *QUICK)
    await_runs(project, 1)
    run.wait_for_output("is held (JobHeldUser)")

    project.run("scancel", id_of(run, "held"), id_of(run, "running"))

    assert run.wait(ok=False).output.count("is held") == 1
    assert outcomes(project) == ["cancelled", "cancelled"]
    assert len(project.jobs()) == 2
    assert not project.exists("out/running")


def test_a_job_that_would_pend_for_ever_fails_with_the_reason(project):
    gated(project)
    project.cluster.reconfigure(slurm_conf=("EnforcePartLimits=NO",))
    project.wrap("sbatch", 'exec "$REAL" "$@" --time=120')  # as a site's submit filter might

    result = project.snakemake("out/a", "--retries=2", *QUICK, ok=False)

    assert "pend for ever, with the reason Partition" in result.output
    assert "(MaxTime)" in result.output
    assert [job.state for job in project.settled_jobs()] == ["CANCELLED"]


def test_without_verdicts_slurms_record_gives_the_same_outcomes(project):
    project.write("hog.py", "import time; block = b'a' * (500 << 20); time.sleep(3)")
    project.snakefile(f"""
        rule good:
            output: "good"
            shell: "{NO_VERDICTS}; touch {{output}}"
        rule bad:
            output: "bad"
            shell: "{NO_VERDICTS}; touch {{output}}; false"
        rule greedy:
            output: "greedy"
            resources: mem_mb=300
            shell: "{NO_VERDICTS}; python hog.py || true; touch {{output}}"
    """)

    project.snakemake(
        "good", "bad", "greedy", "--keep-going", "--oomaware-oom-retries=0", *QUICK, ok=False
    )

    assert by_rule(project) == {"good": "success", "bad": "failed", "greedy": "oom"}
    assert "could not write the verdict" in project.job_logs()


def test_half_written_and_stale_verdicts_end_nothing(project):
    gated(project)
    project.log_calls()
    run = project.start("out/a", *QUICK)
    await_runs(project, 1)
    [spool] = project.path.glob(".snakemake/oomaware/runs/*/spool")
    success = json.dumps({"pulse": {"slurm_id": "1"}, "exit_code": 0, "conclusive": True})

    project.write(spool / "verdicts/1.0", success[:-1])
    project.write(spool / "verdicts/1.0.77.tmp", success)
    project.write(spool.parent.with_name("20200101-000000-aaaaaa") / "spool/verdicts/1.0", success)
    polls = len(project.calls("squeue"))
    wait_until(lambda: len(project.calls("squeue")) >= polls + 2 or not run.running)
    assert run.running
    open_gate(project)

    run.wait(ok=True)
    assert lines(project, "out/a") == WHOLE


def test_an_output_that_shows_late_is_waited_for(project):
    """The job's node sees the file; the submit host does so only when the test has put it back."""
    gated(project)
    project.wrap("srun", '"$REAL" "$@" && mv out/a hidden')
    open_gate(project)
    run = project.start("out/a", "--latency-wait=0")

    history = project.path / ".snakemake/oomaware/history"
    wait_until(lambda: any("success" in f.read_text() for f in history.glob("*.jsonl")), 240)
    project.run("sh", "-c", "sleep 2; mv hidden out/a")

    run.wait(ok=True)
    assert lines(project) == ["a"]


def test_a_spool_that_is_deleted_is_made_again(project):
    gated(project)
    run = project.start(*outs("a", "b"), "-j1", *QUICK)
    await_runs(project, 1)

    project.run("sh", "-c", "mv .snakemake/oomaware/runs/*/spool deleted")
    run.wait_for_output("is made again")
    open_gate(project)

    run.wait(ok=True)
    assert sorted(lines(project)) == ["a", "b"]
