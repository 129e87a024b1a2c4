"""The wait for processes that outlive a rule's shell, without SLURM or a cgroup."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware import jobstep
from snakemake_executor_plugin_oomaware.jobstep import processes

JOB = """
import subprocess, sys
from jobstep import processes, relay
processes.mark_offspring()
relay.GRACE_S, relay.LOG_WAIT_S = float(sys.argv[2]), 1.5
subprocess.run(["bash", "-c", sys.argv[1]], check=True)
relay.wait_for_writers(["out", "folder", "both", "/dev/null"], ["log", "folder/log", "both"])
assert relay.end_leftovers()
"""
UNTIL_LEFT = "until [ -e left ]; do sleep 0.05; done"


@pytest.fixture
def job(tmp_path):
    def run(command, grace_s=0.1):
        prelude = f"import sys; sys.path.append({str(Path(jobstep.__file__).parents[1])!r})"
        return subprocess.run(
            [sys.executable, "-I", "-S", "-c", prelude + JOB, command, str(grace_s)],
            cwd=tmp_path,
            env={**os.environ, "SLURM_JOB_ID": str(tmp_path.stat().st_ino)},
            start_new_session=True,
            capture_output=True,
            text=True,
            check=True,
            timeout=60,
        ).stderr

    return run


@pytest.mark.parametrize("path", ["out", "folder/sub/part", "log"])
def test_a_late_writer_finishes_and_is_named(job, tmp_path, path):
    log = job(f"mkdir -p folder/sub; exec 3>{path}; setsid sh -c 'sleep 0.5; echo END >&3' &")

    assert (tmp_path / path).read_text() == "END\n"
    assert f"still has {path.partition('/')[0]} open for writing" in log


def test_a_writer_is_found_without_its_process_group_and_environment(job, tmp_path):
    job("exec 3>out; setsid env -i sh -c 'touch left; sleep 1; echo END >&3' & " + UNTIL_LEFT)

    assert (tmp_path / "out").read_text() == "END\n"


def test_a_filter_that_has_yet_to_open_its_output_is_waited_for(job, tmp_path):
    job("echo whole > >(sleep 0.3; cat >out)", grace_s=30)

    assert (tmp_path / "out").read_text() == "whole\n"


@pytest.mark.parametrize("holds", [">log", ">folder/log", "<out", ">/dev/null"])
def test_a_daemon_that_writes_no_output_is_named_and_ended(job, tmp_path, holds):
    log = job(f"mkdir folder; touch out; setsid sleep 600 {holds} & echo $! >pid")

    pid = int((tmp_path / "pid").read_text())
    assert f"({pid})" in log.partition("left running: ")[2]
    assert not processes.alive(pid)


def test_a_filter_that_reopens_its_output_for_each_line_is_waited_for(job, tmp_path):
    append = "while read n; do echo $n >>out; sleep 0.1; done"

    log = job(f"seq 30 > >({append})", grace_s=2)

    assert len((tmp_path / "out").read_text().split()) == 30
    assert "left running" not in log


def test_an_output_that_is_also_a_log_is_waited_for_as_an_output(job, tmp_path):
    job("exec 3>both; (sleep 2.5; echo END >&3) &")

    assert (tmp_path / "both").read_text() == "END\n"
