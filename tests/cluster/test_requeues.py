"""Jobs that SLURM requeues, and jobs whose srun gets no step."""

import pytest

from tests.cluster.gates import QUICK, WHOLE, await_runs, gated, id_of, open_gate
from tests.cluster.workloads import attempts, install, lines, outcomes
from tests.lab import wait_until


def begin_script_with(project, line):
    """As `--precommand` would, which Snakemake 8.30 does not pass on."""
    project.wrap("sbatch", f'sed "1a {line}" | $REAL "$@"')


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


def test_a_rule_that_exits_as_a_failed_srun_does_is_not_run_again(project):
    project.snakefile("""
        rule work:
            output: "out"
            shell: "echo ${{SLURM_EXIT_ERROR-unset}} >> runs; exit 86"
    """)

    project.snakemake("--oomaware-direct", *QUICK, ok=False)

    assert lines(project) == ["unset"]
