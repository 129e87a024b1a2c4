"""`oomaware status`, on the files that a run and its jobs write."""

import json
import os
import re
import socket
import time

import pytest

from snakemake_executor_plugin_oomaware.commands import main
from snakemake_executor_plugin_oomaware.jobstep.spool import Pulse, Ticket
from snakemake_executor_plugin_oomaware.model.attempts import Cause, Identity
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.store import chains, journal, runs
from snakemake_executor_plugin_oomaware.store.history import History
from snakemake_executor_plugin_oomaware.store.journal import JournalEntry
from tests.unit.made_up_history import attempt, store

COMMAND = ("/env/bin/snakemake", "--config", "a=b c", "--", "out")


class LiveRun:
    def __init__(self, directory):
        self.state = runs.state_dir(directory)
        self.run = runs.begin(self.state, "r1", self.state / "history", COMMAND, "/my work")
        self.journal = journal.Journal(runs.run_dir(self.state, "r1"))

    def submit(self, rule, mem_mb, runtime=None):
        request = Request(node_mem_mb=mem_mb, runtime=runtime)
        entry = JournalEntry(rule, Identity(rule), 2, request, slurm_id="7", submitted=time.time())
        self.journal.opened([entry])

    def report(self, rule, used_mb, ago=0):
        then = time.time() - ago
        pulse = Pulse("7", node="n1", started=then, heard=then, used_mb=used_mb, peak_mb=used_mb)
        self.journal.spool.write_pulse(rule, pulse)


@pytest.fixture
def live(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # so that no SLURM command could be found
    return LiveRun(tmp_path)


def test_the_job_closest_to_its_limit_comes_first(live, capsys):
    for rule, mem_mb in {"waiting": 100, "roomy": 8000, "tight": 1000}.items():
        live.submit(rule, mem_mb)
    live.report("roomy", 2000)
    live.report("tight", 950)
    assert main(["status"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "2 running, 1 pending"
    assert [" ".join(line.split()[:7]) for line in lines[6:]] == [
        "tight 7 2 1000 MB 950 MB",
        "roomy 7 2 8000 MB 2000 MB",
        "waiting 7 2 100 MB - -",
    ]
    assert "95%" in lines[6]


def test_a_job_whose_files_cannot_be_read_is_unknown_and_not_pending(live, capsys):
    live.journal.spool.issue("1", Ticket([], "", {}))
    live.journal.path.write_text("ruined")
    (live.state / "runs/r1/run.json").write_text("ruined")
    assert main(["status"]) == 0
    out = capsys.readouterr().out
    assert "start unknown" in out and "1 job in an unknown state" in out
    assert out.splitlines()[-1].split() == ["(unknown)", *"-" * 8, "unknown"]


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o644), (0o027, 0o640), (0o077, 0o600)])
def test_progress_follows_the_umask_and_secrets_do_not(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        live = LiveRun(tmp_path)
        request = Request(extra=("--comment=a=b c",))
        live.journal.opened([JournalEntry("1", Identity("x"), 1, request, definitions={"": "a=b"})])
        live.report("1", 5)
        runs.write_progress(live.state, "r1", runs.Progress())
        chain = chains.Chain.create(chains.Order(COMMAND, request.extra, "", str(tmp_path)))
        chain.log.write_text("Command: snakemake --config a=b")
    finally:
        os.umask(before)

    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    secret = [path for path in files if "a=b" in path.read_text()]
    names = {"run.json", "journal.jsonl", "order.json", "controller.log"}
    assert {path.name for path in secret} == names
    assert {path.stat().st_mode & 0o777 for path in secret} == {0o600}
    assert {path.stat().st_mode & 0o777 for path in files if path not in secret} == {mode}


def test_old_figures_are_not_shown_as_current(live, capsys):
    live.submit("align", 1000)
    live.report("align", 500, ago=7200)
    runs.end(live.state, live.run)
    assert main(["status"]) == 0
    out = capsys.readouterr().out
    assert "silent for 2h" in out and "may still be running" in out


def test_it_has_the_progress_the_failures_the_reasons_and_both_limits(live, capsys):
    progress = runs.Progress(12, 40, 1, {"Resources": 1, "Priority": 2}, time.time())
    runs.write_progress(live.state, "r1", progress)
    history = History(live.state / "history", "r1", print)
    for gave_up in (False, True):
        history.append(attempt(run_id="r1", outcome=Cause.OOM, gave_up=gave_up))
    for rule, runtime in {"full": 600, "slow": 2, "waiting": 1}.items():
        live.submit(rule, 1000, runtime)
    live.report("full", 800, ago=100)
    live.report("slow", 100, ago=60)
    assert main(["status"]) == 0
    out = capsys.readouterr().out
    assert "12 of 40 jobs done, 1 failed" in out and "Retried: 1 out of memory" in out
    assert "Failed: align (sample=a): out of memory at 1000 MB" in out
    assert "1 pending (2 Priority, 1 Resources)" in out
    assert "memory limit: full, 800 MB of 1000 MB" in out
    assert re.search(r"time limit: slow, 1m\d\ds of 2 min", out)
    assert "resume" not in out


@pytest.mark.parametrize(
    ("host", "silent_s", "advice"),
    [
        (socket.gethostname(), 0, "To resume:"),
        ("login2", 7200, "If it has"),
        ("login2", 9, ""),
    ],
)
def test_a_run_that_died_gets_the_commands_that_resume_it(host, silent_s, advice, live, capsys):
    record = runs.run_dir(live.state, "r1") / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"host": host, "pid": 1 << 30}))
    runs.write_progress(live.state, "r1", runs.Progress(written=time.time() - silent_s))
    live.submit("align", 1000)
    assert main(["status"]) == 0
    out = capsys.readouterr().out
    commands = (
        "  cd '/my work'\n"
        "  snakemake --unlock --config 'a=b c' -- out\n"
        "  snakemake --rerun-incomplete --config 'a=b c' -- out\n"
    )
    assert advice in out and out.endswith(commands) == bool(advice)


def test_between_two_controllers_nobody_is_told_to_unlock(live, tmp_path, capsys):
    chain = chains.Chain.create(chains.Order((), (), str(tmp_path), str(tmp_path)))
    live.submit("align", 1000)
    runs.end(live.state, live.run)
    assert main(["status"]) == 0
    out = capsys.readouterr().out
    assert str(chain.log) in out and chain.job_name in out and "unlock" not in out


def test_after_a_run_it_points_to_the_report(live, capsys):
    runs.end(live.state, live.run)
    assert main(["status"]) == 0
    assert "oomaware report" in capsys.readouterr().out


def test_watch_follows_the_run_until_ctrl_c(live, monkeypatch, capsys):
    def between_frames(seconds):
        if runs.live_jobs(live.state):
            raise KeyboardInterrupt
        live.submit("align", 1000)

    monkeypatch.setattr(time, "sleep", between_frames)
    assert main(["status", "--watch"]) == 130
    out = capsys.readouterr().out
    assert out.index("No live jobs at the moment") < out.index("0 running, 1 pending")
    assert "\x1b" not in out


def test_explain_sends_a_live_job_to_status(live, capsys):
    live.submit("align", 1000)
    assert main(["explain", "7"]) == 1
    assert "oomaware status" in capsys.readouterr().err


def test_a_controller_that_failed_before_any_job_is_shown(tmp_path, capsys):
    chain = chains.Chain.create(chains.Order((), (), str(tmp_path), str(tmp_path)))
    chain.end("Snakemake exited with code 1.")
    assert main(["status", "-d", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "exited with code 1" in out and str(chain.log) in out


def test_the_runs_of_one_submit_count_as_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    state = runs.state_dir(tmp_path)
    chain = chains.Chain.create(chains.Order((), (), str(tmp_path), str(tmp_path)))
    chain.record(1, chains.Controller("7", socket.gethostname(), os.getpid()))
    failed = {"outcome": Cause.OOM, "gave_up": True}
    first = [attempt(sample=name, run_id="r1", **failed) for name in ("bad", "mended")]
    store(tmp_path, [*first, attempt(sample="mended", run_id="r2")])
    runs.write_progress(state, "r1", runs.Progress(4, 10))
    runs.write_progress(state, "r2", runs.Progress(2, 5))  # one job ended between the two

    said = []
    for command in (["status"], ["explain", "--failed"], ["report"]):
        assert main(command) == 0
        said.append(capsys.readouterr().out)

    assert "7 of 10 jobs done, 1 failed" in said[0]
    assert "1 job failed" in said[1] and "sample=bad" in said[1]
    assert "2 jobs, 3 attempts" in said[2]
