"""`explain` on failures: those of local rules and of adopted jobs, and the advice."""

import pytest

from snakemake_executor_plugin_oomaware.commands import main
from snakemake_executor_plugin_oomaware.model.advice import LOCAL_RULE
from snakemake_executor_plugin_oomaware.model.attempts import LOCAL, AttemptRecord, Cause, Identity
from snakemake_executor_plugin_oomaware.model.blocked import Blocked
from snakemake_executor_plugin_oomaware.store import runs
from snakemake_executor_plugin_oomaware.store.history import History
from tests.unit.made_up_history import attempt, store


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fail_locally(folder, run_id):
    state = runs.state_dir(folder)
    runs.end(state, runs.begin(state, run_id, state / "history"))
    (folder / "note.log").write_text("no such sheet\n")
    record = AttemptRecord(
        *(run_id, Identity("note", {"batch": "b"}), 1, Cause.FAILED, LOCAL_RULE),
        outputs=("b.txt",),
        rule_logs=("note.log",),
        gave_up=True,
        launch=LOCAL,
    )
    runs.write_blocked(state, run_id, Blocked(local=(record,)))


@pytest.mark.parametrize("history", [[], [attempt(run_id="r1")]])
@pytest.mark.parametrize(
    "words", ["note", "batch=b", "b.txt", "--run r2 note", "--failed", "--failed --run r2"]
)
def test_a_run_whose_only_failure_is_a_local_rules_is_found(words, history, tmp_path, capsys):
    store(tmp_path, history)
    fail_locally(tmp_path, "r2")
    assert main(["explain", *words.split()]) == 0
    out = capsys.readouterr().out
    assert "run r2" in out and "| no such sheet" in out and "Snakemake's output" in out
    assert "granted" not in out


def test_the_runs_around_it_keep_their_place(tmp_path, capsys):
    store(tmp_path, [attempt(run_id="r1")])
    fail_locally(tmp_path, "r2")
    store(tmp_path, [attempt("sort", run_id="r3")])
    assert [main(["explain", word]) for word in ("align", "note", "--failed")] == [0, 0, 1]
    assert "failed for good in run r3" in capsys.readouterr().err


def test_a_run_that_has_just_begun_does_not_inherit_the_failures_of_the_last(tmp_path, capsys):
    fail_locally(tmp_path, "r1")
    runs.begin(state := runs.state_dir(tmp_path), "r2", state / "history")
    assert main(["explain", "--failed"]) == 1
    assert "failed for good in run r2" in capsys.readouterr().err


@pytest.mark.parametrize("own", [[], [attempt("sort", run_id="r2")]])
def test_an_adopted_jobs_failure_is_the_resumed_runs(own, tmp_path, capsys):
    store(tmp_path, [attempt(sample="mended", run_id="r1", outcome=Cause.FAILED, gave_up=True)])
    state = runs.state_dir(tmp_path)
    runs.end(state, runs.begin(state, "r2", state / "history"))
    adopted = attempt(run_id="r1", outcome=Cause.FAILED, gave_up=True)
    for record in (adopted, *own):
        History(state / "history", "r2", pytest.fail).append(record)
    waiting = {"failed": {str(adopted.job): ("0",)}, "needed_by": {"0": ("1",)}}
    runs.write_blocked(state, "r2", Blocked(**waiting, rules={"1": "qc"}))

    for command in ("status", "explain --failed", "explain --failed --run r2"):
        assert main(command.split()) == 0
        out = capsys.readouterr().out
        assert "r2" in out and "align (sample=a)" in out and "mended" not in out
    assert "Kept from running: qc (1 job)" in out
    main(["report", "--all"])
    assert f"{2 + len(own)} attempts" in capsys.readouterr().out


def test_an_adopted_job_is_shown_with_its_earlier_attempts(tmp_path, capsys):
    store(tmp_path, [attempt(run_id="r1", outcome=Cause.OOM), attempt("sort", run_id="r2")])
    History(runs.state_dir(tmp_path) / "history", "r2", pytest.fail).append(
        attempt(run_id="r1", attempt=2)
    )
    assert main(["explain", "align"]) == 0
    assert capsys.readouterr().out.count("Attempt") == 2
    assert main(["explain", "align", "--run", "r2"]) == 0


def test_report_does_not_deny_a_run_that_has_no_history(tmp_path, capsys):
    fail_locally(tmp_path, "r2")
    assert main(["report", "--run", "r2"]) == 2
    assert "Run r2 has no jobs of its own" in capsys.readouterr().err


def test_one_job_gets_the_advice_that_the_list_of_failures_gives(tmp_path, capsys):
    refused = {"outcome": Cause.FAILED, "wall_s": None, "gave_up": True}
    store(tmp_path, [attempt(evidence="Invalid qos specification", hint="Hm.", **refused)])
    assert main(["explain", "align"]) == 0
    out = capsys.readouterr().out
    assert "Set the resource qos" in out and out.count("Hm.") == 1
