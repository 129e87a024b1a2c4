"""The package as a user gets it: outside the checkout, and judged by Snakemake's own tests."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.cluster import workloads
from tests.lab.debian import UID
from tests.lab.host import CHECKOUT, call
from tests.lab.venvs import LOCK

PACKAGE = "snakemake_executor_plugin_oomaware"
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


@pytest.mark.parametrize("url", [pytest.param(from_a_wheel, marks=pytest.mark.slow), from_git])
def test_installed_afresh_it_retries_an_oom_and_writes_the_page(project, tmp_path, url):
    venv = project.home / "venv"
    wanted = f"{PACKAGE}[report] @ {url(clone(tmp_path / 'source'))}"
    call(UV, "venv", "--python", Path(sys.executable).resolve(), venv)
    call(UV, "pip", "install", "--python", venv, f"--constraint={LOCK}", "snakemake", wanted)
    for folder, _, _ in os.walk(venv):  # so that Python can keep what it compiles
        os.chown(folder, UID, UID)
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
    assert {job.state for job in project.settled_jobs()} == {"COMPLETED"}
