"""The runner of direct jobs, as a plain process. Its results are compared in tests/cluster."""

import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware import jobstep
from snakemake_executor_plugin_oomaware.jobstep.direct import (
    DIRECT_VERSION,
    TMPDIR,
    File,
    read_direct_launch,
)
from snakemake_executor_plugin_oomaware.jobstep.spool import Spool, Ticket, read_notes
from tests.lab import wait_until

SAMPLE = Path(__file__).parents[2] / "data/launch/direct-v1.json"
ENTRY = [sys.executable, "-I", "-S", str(Path(jobstep.__file__).with_name("__main__.py"))]
GATE = "echo half > out; until [ -e go ]; do sleep 0.02; done"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Job:
    """Started when made, as the companion would. `changes` apply to the stored sample."""

    def __init__(self, command, env=None, python=(), **changes):
        launch = read_direct_launch(json.loads(SAMPLE.read_text()))
        launch = launch._replace(command=command, workdir=os.getcwd(), **changes)
        outputs = tuple(os.path.abspath(file.path) for file in launch.outputs)
        direct = {"direct": launch.encode()}
        ticket = Ticket([], os.getcwd(), direct, mem_mb=500, outputs=outputs, written=outputs)
        spool = Spool(os.path.abspath("spool"))
        spool.issue("1", ticket)
        spool.claim("1", "1")
        self.claim, self.notes = Path(spool.claim_path("1", "1")), spool.notes_path("1")
        job_id = str(os.stat(".").st_ino)  # its own, or it would end other tests' orphans
        self.process = subprocess.Popen(
            [ENTRY[0], *python, *ENTRY[1:], "direct", self.claim, self.notes],
            env={**os.environ, "SLURM_JOB_ID": job_id, "SLURM_MEM_PER_NODE": "500", **(env or {})},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def succeeds(self):
        self.log = self.process.communicate(timeout=60)[1]
        return self.process.returncode == 0


def is_marked():
    return Path("incomplete/out").exists()


def test_an_output_is_marked_as_incomplete_until_its_last_writer_is_done():
    job = Job("echo first > >(exec > out; until [ -e go ]; do sleep 0.02; done; cat)")
    assert "waiting for" in job.process.stderr.readline()
    assert is_marked()

    Path("go").touch()

    assert job.succeeds()
    assert Path("out").read_text() == "first\n"
    assert not is_marked()


def test_a_failure_leaves_its_exit_code_and_no_output():
    job = Job("echo half > out; kill -KILL $$")

    assert not job.succeeds()
    assert read_notes(job.notes).rule_exit_code == (137,)
    assert "error in rule work: its command exited with 137. Its log: logs/work" in job.log
    assert not Path("out").exists()


@pytest.mark.parametrize("code", [0, 1])
def test_a_job_that_lost_its_claim_removes_and_marks_nothing(code):
    job = Job(f"{GATE}; exit {code}", outputs=[File("out"), File("flag", touch=True)])
    wait_until(Path("out").exists)

    job.claim.unlink()
    Path("go").touch()

    assert not job.succeeds()
    assert Path("out").exists()
    assert is_marked()
    assert not Path("flag").exists()


def test_a_job_that_is_withdrawn_while_it_waits_for_an_input_keeps_the_old_output():
    Path("out").write_text("a later run's")
    job = Job("true", inputs=["late"], latency_wait=60)
    wait_until(lambda: read_notes(job.notes).pid)

    job.claim.unlink()
    Path("late").touch()

    assert not job.succeeds()
    assert Path("out").read_text() == "a later run's"


def test_after_sigterm_exiting_with_0_is_no_success():
    job = Job(f"trap 'exit 0' TERM; {GATE}")
    wait_until(Path("out").exists)

    job.process.send_signal(signal.SIGTERM)

    assert not job.succeeds()
    assert is_marked()


def test_a_missing_input_fails_the_job_before_it_touches_anything():
    Path("out").write_text("old")
    job = Job("touch ran", inputs=["never"], latency_wait=0)

    assert not job.succeeds()
    assert "missing input files after 0 seconds: never" in job.log
    assert Path("out").read_text() == "old"
    assert not Path("ran").exists()


@pytest.mark.parametrize("kind", [stat.S_IFIFO, stat.S_IFSOCK])
def test_an_old_pipe_or_socket_makes_way_for_the_output(kind):
    os.mknod("out", kind | 0o600)

    assert Job("echo new > out").succeeds()
    assert Path("out").read_text() == "new\n"


@pytest.mark.parametrize(
    ("tmpdir", "expands", "expected"),
    [(None, False, "{}/node"), ("at/$NAME", True, "at/n1"), ("at/NAME", False, "at/NAME")],
)
def test_tmpdir_is_the_nodes(tmpdir, expands, expected):
    os.mkdir("node")
    env = {"TMPDIR": "/missing", "TEMP": "node", "NAME": "n1"}
    job = Job(f"echo {TMPDIR} $TMPDIR > out", env, tmpdir=tmpdir, expand_tmpdir=expands)

    assert job.succeeds()
    assert Path("out").read_text().split() == [expected.format(os.getcwd())] * 2
    assert Path(expected.format(os.getcwd())).is_dir()


@pytest.mark.parametrize(
    ("env", "changes", "reason"),
    [
        ({"SLURM_MEM_PER_NODE": "400"}, {"mem_mb": 500}, "other memory"),
        ({"SLURM_MEM_PER_NODE": "800"}, {"mem_mb": 500}, "other memory"),
        ({}, {"tmpdir": "two words"}, "may need quoting"),
        ({}, {"shell": "/missing/bash"}, "has no /missing/bash"),
    ],
)
def test_snakemake_takes_over_where_the_command_does_not_fit(env, changes, reason):
    fallback = ["sh", "-c", 'echo "$1" > instead', "sh"]
    job = Job(f"echo {TMPDIR} > out", env, fallback=fallback, **changes)

    assert job.succeeds()
    assert reason in job.log
    assert Path("instead").read_text() == f"{job.claim}\n"
    assert not Path("out").exists()


@pytest.mark.parametrize("changes", [{"version": DIRECT_VERSION + 1}, {"inputs": "one"}])
def test_launch_data_that_it_cannot_read_is_refused_in_one_line(changes):
    job = Job("touch out", **changes)

    assert not job.succeeds()
    assert job.log.count("\n") == 1
    assert "Use the same release" in job.log
    assert not Path("out").exists()


def test_it_imports_no_heavy_module():
    job = Job("touch out", python=["-X", "importtime"])

    assert job.succeeds()
    imported = {line.rpartition("|")[2].strip() for line in job.log.splitlines()}
    assert "json" in imported
    assert imported.isdisjoint({"dataclasses", "hashlib", "shutil", "subprocess", "tempfile"})
