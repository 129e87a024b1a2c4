"""What becomes of files when Snakemake is killed or interrupted while a job writes them."""

import pytest

from tests.cluster.gates import QUICK, await_runs, open_gate
from tests.cluster.workloads import lines
from tests.lab import wait_until

pytestmark = pytest.mark.cached_fs


def test_a_resume_adopts_a_job_behind_a_checkpoint_whatever_the_order_of_its_set(project):
    project.snakefile("""
        NAMES = set("abcdefgh")
        def revealed(wildcards):
            checkpoints.plan.get()
            return "long"

        rule here:
            input: revealed
            output: "copy"
            localrule: True
            shell: "cp {input} {output}"
        checkpoint plan:
            output: touch(expand("{name}.in", name=sorted(NAMES)))
            localrule: True
        rule work:
            input: expand("{name}.in", name=NAMES)
            output: "long"
            params: ",".join(NAMES)
            shell:
                "echo {params} > long; echo run >> runs;"
                "until [ -e go ]; do sleep 0.2; done; echo end >> long"
    """)
    first = project.start(*QUICK, env={"PYTHONHASHSEED": "1"})
    await_runs(project, 1)
    first.kill()
    first.wait()

    second = project.start(*QUICK, "--nolock", "--rerun-incomplete", env={"PYTHONHASHSEED": "2"})
    second.wait_for_output("adopts")
    open_gate(project)
    second.wait(ok=True)

    assert lines(project, "copy")[1:] == ["end"]
    assert lines(project) == ["run"]


def test_an_update_is_undone_after_ctrl_c_and_after_a_kill_of_everything(project):
    project.write("db", "old\n")
    project.write(
        "update.sh",
        """
        trap 'sleep 1; echo dying >> db; exit' TERM
        echo half >> db; echo run >> runs
        until [ -e go ]; do sleep 0.2; done
        echo whole >> db
        """,
    )
    project.snakefile('rule work:\n    output: update("db")\n    shell: "sh update.sh"')
    options = (*QUICK, "--force", "--nolock", "--rerun-incomplete")

    interrupted = project.start(*options)
    await_runs(project, 1)
    interrupted.interrupt()
    interrupted.wait(ok=False)
    project.settled_jobs()
    assert lines(project, "db") == ["old"]

    killed = project.start(*options)
    await_runs(project, 2)
    killed.kill()
    killed.wait()
    project.run("scancel", project.jobs()[-1].id)
    wait_until(lambda: project.jobs()[-1].ended, 120, "the job to end")
    open_gate(project)
    project.snakemake(*options, "--retries=1")

    assert lines(project, "db") == ["old", "half", "whole"]
