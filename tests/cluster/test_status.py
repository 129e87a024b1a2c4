"""Every job gets one outcome, whatever SLURM does or fails to say."""

import json

import pytest

from tests.cluster.gates import QUICK, WHOLE, await_runs, gated, id_of, open_gate, outs
from tests.cluster.workloads import attempts, install, lines, outcomes
from tests.lab import Site, wait_until

# Makes every later write of a Verdict fail, as a full disk would.
NO_VERDICTS = "chmod a-w .snakemake/oomaware/runs/*/spool/verdicts"


def begin_script_with(project, line):
    """As `--precommand` would, which Snakemake 8.30 does not pass on."""
    project.wrap("sbatch", f'sed "1a {line}" | $REAL "$@"')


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


@pytest.mark.site(Site(accounting=False), fresh=True)
@pytest.mark.parametrize(
    "requeue", [pytest.param("no-requeue", marks=pytest.mark.cgroups), "requeue"]
)
def test_a_job_that_outlives_its_nodes_failure_gets_no_second_copy(project, requeue):
    """Without srun, which would hear of the failure and end the job.

    With `oom_ignore`, as on cgroup v1 a kill in any other test would leave its success unproven.
    """
    gated(project, "oom_ignore=1")
    run = project.start("out/a", f"--oomaware-{requeue}", "--oomaware-no-srun", *QUICK)
    await_runs(project, 1)
    [node] = project.jobs()[0].nodes

    project.cluster.stop(node)
    project.cluster.admin("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=silent")
    if requeue == "requeue":
        wait_until(lambda: project.jobs()[0].nodes not in ((), (node,)), 240, "the second start")
    else:
        run.wait_for_output("the job still reports")
    open_gate(project)

    run.wait(ok=True)
    assert lines(project, "out/a") == WHOLE
    assert len(project.jobs()) == 1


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


def test_where_the_site_requeues_failures_an_oom_grows_and_a_bug_runs_once(project):
    project.cluster.reconfigure(slurm_conf=("RequeueExit=1-255",))
    project.write("hog.py", "import time; block = b'a' * (300 << 20); time.sleep(3)")
    project.snakefile("""
        rule greedy:
            output: "greedy"
            resources: mem_mb=250
            retries: 1
            shell: "echo {resources.mem_mb} >> sizes; python hog.py; touch {output}"
        rule bug:
            output: "bug"
            shell: "echo bug >> runs; false"
    """)

    project.snakemake("greedy", "bug", "--keep-going", *QUICK, ok=False)

    assert sorted(outcomes(project)) == ["failed", "oom", "success"]
    assert len(project.settled_jobs()) == 3
    assert (lines(project, "sizes"), lines(project)) == (["250", "500"], ["bug"])


@pytest.mark.cgroups
def test_a_requeue_that_hides_whether_a_job_succeeded_gets_it_submitted_anew(project):
    """On cgroup v1, a kill anywhere on the node leaves the last word on a success to SLURM."""
    gated(project)
    install(project)
    linger = "if mkdir ending; then sleep 600; fi"
    project.wrap("sbatch", f"sed 's/^exit/{linger}; exit/' | $REAL \"$@\"")
    run = project.start("out/a", "--oomaware-direct", *QUICK)
    await_runs(project, 1)
    project.run("srun", "--mem=50", "python", "hog.py", "200", ok=False)
    open_gate(project)
    wait_until(lambda: project.exists("ending"))

    project.run("scontrol", "requeue", id_of(run, "a"))

    run.wait(ok=True)
    records = attempts(project)
    assert [(r["attempt"], r["outcome"]) for r in records] == [(1, "preempted"), (1, "success")]
    assert (len(project.settled_jobs()), lines(project)) == (3, ["a", "a"])
    assert lines(project, "out/a") == WHOLE


@pytest.mark.core
def test_a_job_that_starts_while_slurmctld_is_down_runs_without_a_step(project):
    gated(project)
    open_gate(project)
    begin_script_with(project, "touch launched; until [ -e down ]; do sleep 0.2; done")
    run = project.start("out/a", "--oomaware-direct", "--oomaware-keep-successful-logs")
    wait_until(lambda: project.exists("launched"))

    project.cluster.stop("slurmctld")
    project.write("down", "")
    await_runs(project, 1)
    project.cluster.start("slurmctld")

    run.wait(ok=True)
    [record] = attempts(project)
    assert (record["outcome"], lines(project)) == ("success", ["a"])
    assert "so the job runs without one" in project.read(record["log"])


@pytest.mark.core
def test_a_job_that_is_requeued_before_it_hears_signals_starts_no_rule_and_uses_no_retry(project):
    gated(project)
    open_gate(project)
    deaf = "trap '' TERM; touch launched; until [ -e requeued ]; do sleep 0.1; done"
    begin_script_with(project, deaf)
    run = project.start("out/a", "--oomaware-direct", *QUICK)
    wait_until(lambda: project.exists("launched"))

    project.run("sh", "-c", f"scontrol requeue {id_of(run, 'a')} && touch requeued")

    run.wait(ok=True)
    assert (outcomes(project), lines(project)) == (["preempted", "success"], ["a"])


def test_a_rule_that_exits_as_a_failed_srun_does_is_not_run_again(project):
    project.snakefile("""
        rule work:
            output: "out"
            shell: "echo ${{SLURM_EXIT_ERROR-unset}} >> runs; exit 86"
    """)

    project.snakemake("--oomaware-direct", *QUICK, ok=False)

    assert lines(project) == ["unset"]


@pytest.mark.site(fresh=True)
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        pytest.param("sh gate.sh a {output}", [], marks=pytest.mark.core),
        ("srun sh gate.sh a {output} 2>{log} || true", ["--oomaware-direct", "--oomaware-no-srun"]),
        ("srun sh gate.sh a {output}", ["--oomaware-direct", "--oomaware-pack=10m"]),
    ],
)
def test_a_node_failure_that_only_srun_hears_of_uses_no_retry(project, command, flags):
    lose_the_node(project, command, flags)


@pytest.mark.site(Site(enforcement="overmemorykill"), fresh=True)
def test_without_a_cgroup_the_step_that_srun_gave_up_on_is_ended_too(project):
    lose_the_node(project, "srun sh gate.sh a {output}", ["--oomaware-direct"])


def lose_the_node(project, command, flags):
    """The job must run again, using no retry, and its first copy must write nothing more."""
    gated(project)
    project.snakefile(f"""
        rule work:
            output: "out/{{name}}"
            log: "{{name}}.log"
            resources: runtime=1
            shell: "{command}"
    """)
    run = project.start("out/a", "--retries=0", *flags, *QUICK)
    await_runs(project, 1)
    [node] = project.jobs()[0].nodes

    project.cluster.stop(node)
    project.cluster.admin("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=silent")
    await_runs(project, 2)
    open_gate(project)

    run.wait(ok=True)
    assert outcomes(project) == ["node_fail", "success"]
    assert lines(project, "out/a") == WHOLE
