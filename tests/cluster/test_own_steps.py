"""A kill for memory in a rule's own srun step, which the rule hides."""

import pytest

from tests.cluster import workloads
from tests.cluster.gates import await_runs, gated, open_gate
from tests.cluster.patient_packs import keep_packs_waiting
from tests.cluster.workloads import attempts
from tests.lab import Site

POLLED = Site(enforcement="overmemorykill")
FAST = ("--oomaware-direct", "--keep-going", "--oomaware-oom-retries=0")
COMMANDS = {
    # The failure of the second step hides the first from squeue's DerivedEC.
    "masked": "srun --mem=50 python -I -S hog.py 90 || srun false || true",
    "killed": "srun --mem=50 python -I -S hog.py 90 || true",
    "stopped": "srun sh -c 'touch up; sleep 600' & until [ -e up ]; do sleep 0.1; done; "
    "kill $!; wait",
    "fine": "srun true",
    "stepless": "true",
}


def run(project, names, *flags, resources=""):
    workloads.install(project)
    for name, command in COMMANDS.items():
        project.write(f"{name}.sh", command)
    project.snakefile(f"""
        rule work:
            output: "out/{{name}}"
            resources: mem_mb=300, runtime=1, {resources}
            shell: "sh {{wildcards.name}}.sh 2>/dev/null; touch {{output}}"
    """)
    project.snakemake(*(f"out/{name}" for name in names), *FAST, *flags, ok=None)
    outcomes = {each["wildcards"]["name"]: each["outcome"] for each in attempts(project)}
    for name, outcome in outcomes.items():
        assert project.exists(f"out/{name}") == (outcome == "success")
    return outcomes


@pytest.mark.core
@pytest.mark.parametrize("flags", [[], ["--oomaware-pack=10m", "--oomaware-no-srun"]])
def test_accounting_shows_the_kill_and_blames_no_other_job(project, flags):
    outcomes = run(project, ["masked", "stopped", "fine"], *flags)

    assert outcomes == {"masked": "oom", "stopped": "success", "fine": "success"}


@pytest.mark.site(POLLED)
def test_only_jobs_with_steps_cost_a_call_and_a_slow_database_is_waited_for(project):
    project.wrap("sacct", 'echo "$1" >>asked; [ $(wc -l <asked) -lt 3 ] || exec "$REAL" "$@"')

    outcomes = run(project, ["masked", "stepless"])

    assert outcomes == {"masked": "oom", "stepless": "success"}
    [killed] = [each["slurm_id"] for each in attempts(project) if each["outcome"] == "oom"]
    assert set(workloads.lines(project, "asked")) == {f"--jobs={killed}"}


@pytest.mark.site(POLLED)
@pytest.mark.parametrize(("resources", "outcome"), [("", "oom"), ("oom_ignore=1", "success")])
def test_without_accounting_the_controller_shows_the_kill(project, resources, outcome):
    flag = "--oomaware-status-command=squeue"

    outcomes = run(project, ["killed", "fine"], flag, resources=resources)

    assert outcomes == {"killed": outcome, "fine": "success"}


@pytest.mark.cgroups
def test_a_neighbours_kill_does_not_end_a_pack_whose_job_made_no_step(project):
    workloads.install(project)
    keep_packs_waiting(project)
    gated(
        project,
        "mem_mb=300",
        more="""
        rule after:
            input: "out/a"
            output: "after"
            resources: mem_mb=300
            shell: "touch {output}"
        """,
    )
    running = project.start("after", "--oomaware-direct", "--oomaware-pack=10m")
    await_runs(project, 1)

    project.run("srun", "--mem=50", "python", "-I", "-S", "hog.py", "90", ok=False)
    open_gate(project)

    running.wait(ok=True)
    assert [each["outcome"] for each in attempts(project)] == ["success"] * 2
    assert len({each["slurm_id"] for each in attempts(project)}) == 1
