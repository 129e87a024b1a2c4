"""Loading a workflow to look at it."""

import subprocess
import sys

import pytest

from snakemake_executor_plugin_oomaware.adapter.loading import inspect_workflow
from snakemake_executor_plugin_oomaware.errors import UsageError

SNAKEFILE = """
print("loading")
onstart: open("started", "w")
rule all:
    input: "b"
rule first:
    output: "a"
    threads: 64
    group: "g"
    shell: "touch {output}"
rule second:
    input: "a"
    output: "b"
    group: "g"
    shell: "touch {output}"
"""


@pytest.fixture(autouse=True)
def workflow(tmp_path, monkeypatch):
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("options", [[], ["-n"], ["--touch"]])
def test_jobs_are_as_in_a_real_run_and_nothing_is_started(options, tmp_path, capsys):
    def look(workflow):
        (job,) = (job for job in workflow.dag.needrun_jobs() if job.rule.name == "first")
        locks = list(tmp_path.glob(".snakemake/locks/*"))
        return job.threads, job.group, locks, str(workflow.executor_settings.history_dir)

    seen = inspect_workflow([*options, "--oomaware-history-dir", "h"], look)
    assert seen == (64, "g", [], "h")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".snakemake", "Snakefile"]
    assert not list(tmp_path.glob(".snakemake/log/*"))
    assert capsys.readouterr().out == ""


def test_the_snakefile_is_heard_but_not_snakemakes_banner():
    code = f"from {inspect_workflow.__module__} import *; inspect_workflow([], repr)"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert said.stderr.splitlines() == ["loading", "Building DAG of jobs..."]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--delete-all-output"], "no other action"),
        (["--list-rules"], "no other action"),
        (["--no-such-option"], "Snakemake stopped"),
        (["no-such-target"], "can't load the workflow"),
        (["--snakefile", "missing"], "can't load the workflow"),
    ],
)
def test_what_is_no_run_is_refused(options, words, tmp_path):
    (tmp_path / "a").touch()
    with pytest.raises(UsageError, match=words):
        inspect_workflow(options, repr)
    assert (tmp_path / "a").exists()


def test_our_own_error_comes_through_unchanged():
    def look(workflow):
        raise UsageError("Bad setting.")

    with pytest.raises(UsageError, match=r"^Bad setting\.$"):
        inspect_workflow([], look)
