"""The package as a user gets it: outside the checkout, and judged by Snakemake's own tests."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.cluster import gates, workloads
from tests.cluster.submitted import Submitted
from tests.lab import LabError
from tests.lab.debian import UID
from tests.lab.host import CHECKOUT, call
from tests.lab.venvs import LOCK

PACKAGE = "snakemake_executor_plugin_oomaware"
RELEASES = {"0.1.0": "a69450c", "0.2.0": "48956eb"}
UV = Path(sys.prefix, "bin/uv")


def clone(folder):
    """A repository with the working tree's files in it, committed or not."""
    shutil.copytree(CHECKOUT / PACKAGE, folder / PACKAGE)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git = ("git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@localhost")
    call(*git, "init")
    call(*git, "add", ".")
    call(*git, "commit", "--no-gpg-sign", "--message=Copy")
    return folder


def from_a_wheel(source):
    """Built from the source distribution, as a release is."""
    call(UV, "build", "--python", sys.executable, source)
    return next((source / "dist").glob("*.whl")).as_uri()


def from_git(source):
    return f"git+{source.as_uri()}"


def from_history(commit, folder):
    archive = folder / "release.tar.gz"
    try:
        call("git", "-C", CHECKOUT, "archive", "--prefix=release/", f"--output={archive}", commit)
    except LabError:
        pytest.skip(f"needs commit {commit} (use a full clone)")
    return archive.as_uri()


def install(project, url, extras=""):
    """Put Snakemake and the package into the user's environment, which is made if need be."""
    venv = project.home / "venv"
    if not venv.exists():
        call(UV, "venv", "--python", Path(sys.executable).resolve(), venv)
    wanted = ("snakemake", f"{PACKAGE}{extras} @ {url}")
    call(UV, "pip", "install", "--python", venv, f"--constraint={LOCK}", *wanted)
    for folder, _, _ in os.walk(venv):  # so that Python can keep what it compiles
        os.chown(folder, UID, UID)
    return venv


@pytest.mark.parametrize("url", [from_a_wheel, from_git])
def test_installed_afresh_it_retries_an_oom_and_writes_the_page(project, tmp_path, url):
    venv = install(project, url(clone(tmp_path / "source")), "[report]")
    workloads.install(project)
    project.snakefile(f"""
        rule work:
            output: "out"
            resources: mem_mb=300
            retries: 1
            shell: "python hog.py 350 3; python -c 'import {PACKAGE} as p; print(p.__file__)' > out"
    """)

    project.snakemake(venv=venv)
    project.run("oomaware", "report", "--html", "page.html", venv=venv)

    assert workloads.sizes(project) == [300, 600]
    assert Path(project.read("out")).is_relative_to(venv)
    assert "<svg" in project.read("page.html")


@pytest.mark.parametrize("release", RELEASES)
def test_an_upgrade_in_a_run_replaces_its_jobs_and_keeps_its_history(project, tmp_path, release):
    venv = install(project, from_history(RELEASES[release], tmp_path))
    [package] = venv.glob(f"lib/*/site-packages/{PACKAGE}")
    assert not list(package.rglob("nfs.py"))
    workloads.install(project)
    gates.gated(
        project,
        more="""
        rule greedy:
            output: "greedy"
            resources: mem_mb=300
            shell: "python hog.py 350 3; touch {output}"
        """,
    )
    outputs = gates.outs("running", "held")
    before = project.start("greedy", *outputs, "--retries=1", venv=venv)
    before.wait_for_output("1 of 3 steps")
    gates.await_runs(project, 1)
    before.kill()
    before.wait()
    old_jobs = project.jobs()
    assert sorted(job.state for job in old_jobs if "work" in job.name) == ["PENDING", "RUNNING"]
    assert [job.mem_mb for job in old_jobs if "greedy" in job.name] == [300, 600]

    install(project, clone(tmp_path / "source").as_uri())
    assert list(package.rglob("nfs.py"))
    (project.path / "greedy").unlink()
    after = project.start("greedy", *outputs, "--nolock", "--rerun-incomplete", venv=venv)
    after.wait_for_output(gates.SUBMITTED, count=3)
    gates.release_all(project)
    gates.open_gate(project)

    after.wait(ok=True)
    assert sorted(workloads.lines(project)) == ["held", "running", "running"]
    assert [workloads.lines(project, path) for path in outputs] == [gates.WHOLE] * 2
    assert after.output.count("Cancelling SLURM job") == 2
    assert [job.mem_mb > 350 for job in project.jobs() if "greedy" in job.name] == [
        False,
        True,
        True,
    ]


def test_a_submitted_workflow_of_0_2_0_goes_on_under_the_next_controller(project, tmp_path):
    venv = install(project, from_history(RELEASES["0.2.0"], tmp_path))
    gates.gated(project, "mem_mb=300")
    gates.open_gate(project, "done")
    outputs = gates.outs("done", "running")
    run = Submitted(project, *outputs, "--forceall", venv=venv)
    run.await_log("1 of 2 steps")
    gates.await_runs(project, 2)
    successor = run.pause_after(1)

    install(project, clone(tmp_path / "source").as_uri())
    project.run("scontrol", "release", successor)
    gates.await_runs(project, 3)
    gates.open_gate(project)

    run.await_end()
    assert "exited with code 0" in run.log
    assert sorted(workloads.lines(project)) == ["done", "running", "running"]
    assert [workloads.lines(project, path) for path in outputs] == [gates.WHOLE] * 2
    assert run.log.count("Cancelling SLURM job") == 1


def test_snakemakes_own_executor_tests_pass(project):
    project.write(
        "test_theirs.py",
        f"""
        import snakemake.common.tests
        from {PACKAGE} import ExecutorSettings

        class TestWorkflows(snakemake.common.tests.TestWorkflowsLocalStorageBase):
            __test__ = True

            def get_executor(self):
                return "oomaware"

            def get_executor_settings(self):
                return ExecutorSettings()
        """,
    )

    result = project.run("pytest", "--basetemp=runs", "test_theirs.py")

    assert "2 passed" in result.stdout
    assert {job.state for job in workloads.without_spares(project.settled_jobs())} == {"COMPLETED"}
