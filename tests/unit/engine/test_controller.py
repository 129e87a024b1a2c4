"""The files and decisions of `oomaware submit`, without a cluster."""

import os
import shutil
import socket
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from snakemake_executor_plugin_oomaware.commands import main
from snakemake_executor_plugin_oomaware.engine import controller
from snakemake_executor_plugin_oomaware.engine.controller import idle_after, runs_or_waits
from snakemake_executor_plugin_oomaware.model.attempts import SlurmStatus
from snakemake_executor_plugin_oomaware.model.cluster import Cluster, Partition
from snakemake_executor_plugin_oomaware.slurm.client import is_moving
from snakemake_executor_plugin_oomaware.slurm.sbatch import Accepted
from snakemake_executor_plugin_oomaware.store import chains, runs
from snakemake_executor_plugin_oomaware.store.chains import Chain, Controller, Order


@pytest.fixture
def chain(tmp_path):
    project = str(tmp_path / "project")
    return Chain.create(Order(("--jobs=1",), (), project, project))


def test_it_releases_only_its_own_locks_and_runs(chain):
    locks, state = chain.workdir / ".snakemake" / "locks", runs.state_dir(chain.workdir)
    locks.mkdir()
    (locks / "0.output.lock").write_text("out/a\n")
    (locks / "1.output.lock").write_text(f"{chain.lock_mark}\nout/a\n")
    (locks / "2.output.lock").write_text("locked by oomaware.another\nout/a\n")
    runs.begin(state, "run", state / "history")

    chain.record(1, Controller("7", "another-host", os.getpid()))
    chain.release()
    assert sorted(path.name for path in locks.iterdir()) == ["0.output.lock", "2.output.lock"]
    assert runs.runs(state)[0].ended is None

    chain.record(2, Controller("8", socket.gethostname(), os.getpid()))
    chain.release()
    assert runs.runs(state)[0].ended


def test_it_is_found_by_any_path_and_from_its_workdir_but_not_in_a_copy(chain, tmp_path):
    chain.work_in(tmp_path / "work")
    (tmp_path / "link").symlink_to(tmp_path / "project")
    for name in ("project", "work"):
        shutil.copytree(tmp_path / name, tmp_path / f"{name}-copy", symlinks=True)

    found = [path.name for path in sorted(tmp_path.iterdir()) if chains.unfinished(path)]

    assert found == ["link", "project", "work"]


def test_each_number_is_claimed_once(chain):
    assert [chain.claim(number) for number in (1, 2, 2)] == [True, True, False]


def test_damaged_files_count_as_absent(chain):
    (chain.folder / "finished").write_text('"a"\n5\n"tor')
    chain.ledger().succeeded(["b\n\udcff"])
    (chain.folder / "1.json").write_text('{"slurm_id": [], "host": "h"}')
    assert (chain.ledger().made.keys(), chain.controller(1)) == ({"a", "b\n\udcff"}, None)


@pytest.mark.parametrize(
    ("progress", "moving", "handed_over", "idle"),
    [("more", False, False, 0), ("", True, True, 0), ("", True, False, 3), ("", False, True, 3)],
)
def test_what_counts_as_progress(progress, moving, handed_over, idle):
    predecessor = Controller("7", "host", idle=2, handed_over=handed_over)
    assert idle_after(predecessor, progress, jobs_are_moving=moving) == idle


@pytest.mark.parametrize(
    ("state", "reason", "moving"),
    [
        ("RUNNING", "", True),
        ("PENDING", "Priority", True),
        ("PENDING", "QOSMaxJobsPerUserLimit", True),
        ("PENDING", "JobHeldUser", False),
        ("PENDING", "PartitionDown", True),
        ("PENDING", "Nodes required for job are DOWN, DRAINED or reserved", True),
        ("PENDING", "AReasonOfALaterRelease", True),
        ("PENDING", "DependencyNeverSatisfied", False),
        ("FAILED", "", False),
    ],
)
def test_which_jobs_are_moving(state, reason, moving):
    assert is_moving(SlurmStatus("7", state, reason)) == moving


@pytest.mark.parametrize(
    ("submitted_ago", "heard_ago", "waits"),
    [(9000, None, True), (90000, None, False), (90000, 5, True), (9000, 5000, False)],
)
def test_a_job_that_squeue_does_not_list_may_wait_elsewhere(submitted_ago, heard_ago, waits):
    now = time.time()
    job = Mock(submitted=now - submitted_ago, heard=heard_ago and now - heard_ago)

    assert runs_or_waits(job, None, chain_began=now - 10000) == waits


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--time soon -- -j1", "Bad --time 'soon'"),
        ("--mail-type=END -- -j1", "use --mail"),
        ("-J name -- -j1", "found by name"),
        ("--job=name -- -j1", "can't have --job-name"),
        ("all", "options go after `--`"),
        ("--profile cluster", "options go after `--`"),
        ("--", "--jobs 100"),
        ("-- -j1 --executor local", "The executor is local"),
        ("-- -j1 --ignore-incomplete", "unfinished outputs"),
        ("-- -j1 -n", "oomaware plan"),
        ("-- -j1 --no-such-option", "Snakemake refuses"),
        ("-- -j1", "no Snakefile"),
    ],
)
def test_what_submit_refuses(tmp_path, monkeypatch, capsys, words, complaint):
    monkeypatch.chdir(tmp_path)
    assert main(["submit", *words.split()]) == 2
    assert complaint in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("reason", "cancelled"), [("PartitionTimeLimit", 1), ("InvalidAccount", 0)]
)
def test_a_controller_is_cancelled_only_on_two_witnesses(chain, monkeypatch, reason, cancelled):
    site = Cluster(partitions={"short": Partition("short", max_runtime=60)})
    monkeypatch.setattr(controller, "survey", lambda commands: site)
    monkeypatch.setattr(chains.Chain, "create", lambda order: chain)
    monkeypatch.setattr(controller.chains, "unfinished", lambda directory: [])
    slurm, warnings = Mock(), []
    facts = {"partition": "short", "runtime": 120, "name": chain.job_name}
    slurm.queue.return_value = [SlurmStatus("7", "PENDING", reason, **facts)]
    monkeypatch.setattr(controller, "Slurm", lambda *_: slurm)
    monkeypatch.setattr(controller, "queue_controller", lambda *_: Accepted("7"))

    started = controller.submit(replace(chain.order, sbatch=("--mem=1G",)), warnings.append)

    assert (slurm.cancel.call_count, len(warnings)) == (cancelled, 1 - cancelled)
    assert "at most 60 minutes" in started.words if cancelled else started == (chain, "7")
