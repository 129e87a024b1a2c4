"""Running SLURM's commands, with shell scripts in their place."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.engine.poller import Canceller, Threads
from snakemake_executor_plugin_oomaware.engine.states import SlurmJob
from snakemake_executor_plugin_oomaware.slurm.client import Abandoned, CommandError, Commands, Slurm
from tests.lab import wait_until


@pytest.fixture
def slurm():
    return Slurm(Commands(per_second=1000), "/", ["companion"])


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return install


def test_a_command_that_hangs_is_given_up_with_its_children(tmp_path):
    child = tmp_path / "child"
    with pytest.raises(CommandError, match="no answer") as raised:
        Commands().run(["sh", "-c", f"sleep 600 & echo $! >{child}; wait"], timeout=1)

    assert raised.value.timed_out
    assert not isinstance(raised.value, Abandoned)
    wait_until(lambda: not Path(f"/proc/{int(child.read_text())}/exe").exists(), 10, "its end")


def test_a_long_script_reaches_a_command_that_is_slow_to_read():
    assert int(Commands().run(["sh", "-c", "sleep 0.5; wc -c"], stdin="x" * 300_000)) == 300_000


def test_a_script_arrives_although_the_first_wait_times_out_at_once(monkeypatch):
    communicate, timeouts = subprocess.Popen.communicate, iter([0])

    def hurried(self, *args, timeout):
        return communicate(self, *args, timeout=next(timeouts, timeout))

    monkeypatch.setattr(subprocess.Popen, "communicate", hurried)

    assert Commands().run(["cat"], stdin="script", timeout=20) == "script"


def test_only_status_checks_wait_for_their_turn_and_the_wait_can_be_ended(fake):
    for name in ("squeue", "sacct", "sbatch", "scontrol", "scancel"):
        fake(name, f"echo {name}")
    commands = Commands(per_second=1 / 30)
    commands.run(["squeue"])

    with ThreadPoolExecutor() as pool:
        paced = [pool.submit(commands.run, [name]) for name in ("sacct", "squeue")]
        others = [commands.run([name]) for name in ("sbatch", "scontrol", "scancel", "sbatch")]
        commands.abort_queries(0)

    assert "".join(others).split() == ["sbatch", "scontrol", "scancel", "sbatch"]
    assert [type(each.exception()) for each in paced] == [Abandoned, Abandoned]


def test_a_query_is_abandoned_when_the_run_ends_but_scancel_is_not(tmp_path, fake):
    fake("scancel", "sleep 0.3; echo done")
    commands, started = Commands(), tmp_path / "started"
    os.mkfifo(started)
    threading.Thread(target=lambda: (started.read_text(), commands.abort_queries(600))).start()

    with pytest.raises(Abandoned):
        commands.run(["sh", "-c", f"echo > {started}; sleep 600"])
    assert commands.run(["scancel"]) == "done\n"


def test_the_users_filters_never_reach_a_query(monkeypatch):
    for name in ("SQUEUE_STATES", "SACCT_FORMAT", "SCANCEL_INTERACTIVE", "SLURM_TIME_FORMAT"):
        monkeypatch.setenv(name, "meddling")

    assert "meddling" not in Commands().run(["env"])


def test_a_banner_does_not_turn_too_late_into_a_failure(slurm, fake):
    error = "echo 'scancel: error: Kill job error on job id"
    late = f"echo 'Note: errors go to 555'; {error} 2: Job/step already completing or completed'"
    fake("scancel", f"({late}) >&2; exit 1")
    slurm.cancel(["2"], None)

    fake("scancel", f"({late}; {error} 3: Access/permission denied') >&2; exit 1")
    with pytest.raises(CommandError, match="denied"):
        slurm.cancel(["2", "3"], None)


def test_what_could_not_be_cancelled_comes_as_commands_that_would_work(slurm, fake):
    canceller = Canceller(slurm, Threads())
    canceller.add(SlurmJob(slurm_id="8"))
    canceller.add(SlurmJob(slurm_id="9_1", cluster="north"))
    canceller.add(SlurmJob("work.abc.1"))

    fake("scancel", "echo 'Welcome' >&2; exit 1")
    assert canceller.flush() == [
        "scancel 8",
        "scancel --clusters=north 9_1",
        "scancel --me --name=work.abc.1",
    ]
    fake("scancel", "true")
    assert canceller.flush() == []
