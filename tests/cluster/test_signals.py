"""Signals from SLURM reach the rule's command, through the script, the companion and Snakemake."""

import pytest

from tests.cluster.workloads import attempts, lines
from tests.lab import wait_until

# listen.py NAME SIGNAL: wait for the signal, take a moment to save the work, and exit with 0.
LISTEN = """
    import pathlib, signal, sys, time
    name, number = sys.argv[1], signal.Signals["SIG" + sys.argv[2]]
    heard = []
    signal.signal(number, lambda *_: heard.append(number))
    pathlib.Path(f"{name}.ready").touch()
    while not heard:
        time.sleep(0.05)
    time.sleep(2)
    pathlib.Path(f"{name}.saved").write_text(str(len(heard)))
    pathlib.Path(f"{name}.out").touch()
"""
FAST = ("--keep-going", "--oomaware-init-seconds-before-status-checks=2")


def start(project, rules, *flags):
    """Run these rules side by side until each has written its job's id and is ready."""
    project.write("listen.py", LISTEN)
    project.snakefile(
        "".join(
            f"rule {name}:\n output: '{name}.out'\n resources: runtime=30, {resources}\n"
            f" shell: {f'echo $SLURM_JOB_ID > {name}.id; {command}'!r}\n"
            for name, (resources, command) in rules.items()
        )
    )
    run = project.start(*rules, *FAST, *flags)
    wait_until(lambda: all(project.exists(f"{name}.ready") for name in rules) or not run.running)
    assert run.running, run.output
    return run, {name: lines(project, f"{name}.id")[0] for name in rules}


@pytest.mark.cgroups  # proctrack/linuxproc signals the shell too, which dies of it
def test_the_warning_before_the_time_limit_reaches_the_command_once(project):
    asked = {"steps": "USR1@300", "batch": "B:USR1@300"}
    runs = []
    for flags in ([], ["--oomaware-no-srun", "--nolock"]):
        rules = {
            f"{name}{len(flags)}": (
                f"slurm_extra='--signal={signal}'",
                f"python listen.py {name}{len(flags)} USR1; true",
            )
            for name, signal in asked.items()
        }
        runs.append(start(project, rules, *flags))

    for job in project.jobs():  # SLURM looks at time limits every 30 s
        project.cluster.admin("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")

    for run, ids in runs:
        run.wait(ok=True)
        assert [project.read(f"{name}.saved") for name in ids] == ["1", "1"]


@pytest.mark.parametrize("flags", [[], ["--oomaware-no-srun"]], ids=["srun", "no-srun"])
def test_sigterm_reaches_the_command_and_exiting_with_0_is_no_success(project, flags):
    trap = (
        "trap 'echo 1 > {0}.saved; touch {0}.out; exit 0' TERM; touch {0}.ready; sleep 600 & wait"
    )
    rules = {
        "cancelled": ("", "python listen.py cancelled TERM; true"),
        "warned": ("", trap.format("warned")),
    }
    run, ids = start(project, rules, *flags)

    project.run("scancel", ids["cancelled"])
    project.run("scancel", "--signal=TERM", *["--batch"] * len(flags), ids["warned"])

    run.wait(ok=False)
    found = {each["rule"]: (each["outcome"], each["evidence"]) for each in attempts(project)}
    assert [name for name in rules if project.exists(f"{name}.saved")] == list(rules)
    assert not any(project.exists(f"{name}.out") for name in rules)
    assert found["cancelled"][0] == "cancelled"
    assert found["warned"] == ("failed", "it was sent SIGTERM")
