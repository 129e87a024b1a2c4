"""A controller's Snakemake, with local rules that kill it, and so without SLURM."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.adapter import controlled
from snakemake_executor_plugin_oomaware.store.chains import Chain, Order

CRASH = """
    localrules: first, crash, last
    onsuccess: shell("echo onsuccess >> runs")
    rule last:
        input: "first.txt"
        output: "last.txt"
        shell: "echo last >> runs; cp {input} {output}"
    rule crash:
        output: update("crash.txt")
        priority: -1
        shell:
            "echo whole >> {output}; [ -e crashed ] || {{ touch crashed; kill -9 $PPID; }}"
"""


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Returns the exit code of the second controller's Snakemake."""
    monkeypatch.chdir(tmp_path)
    for program in ("sbatch", "squeue", "scancel", "scontrol"):
        Path(program).symlink_to("/bin/false")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def submit(first, *options):
        Path("Snakefile").write_text(textwrap.dedent(CRASH) + f"rule first:\n{first}\n")
        order = ("last.txt", "crash.txt", "--jobs=1", "--local-cores=1", "--cores=1", *options)
        chain = Chain.create(Order(order, (), str(tmp_path), str(tmp_path)))
        command = [sys.executable, "-m", controlled.__name__, chain.folder]
        assert subprocess.run([*command, "1"]).returncode == -9
        chain.release()
        return subprocess.run([*command, "2"]).returncode

    return submit


def test_a_failure_is_kept_although_its_output_looks_complete(submit):
    first = ' output: "first.txt"\n shell: "echo first >> runs; echo half > {output}; false"'

    code = submit(first, "--keep-going", "--keep-incomplete")

    assert (code, Path("runs").read_text()) == (1, "first\n")


def test_a_date_in_params_repeats_no_job_and_a_cut_off_update_is_undone(submit):
    now = '__import__("time").time()'

    code = submit(f' output: touch("first.txt")\n params: {now}\n shell: "echo first >> runs"')

    assert (code, Path("runs").read_text().split()) == (0, ["first", "last", "onsuccess"])
    assert Path("crash.txt").read_text() == "whole\n"
