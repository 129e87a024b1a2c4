"""`oomaware report`, `explain` and `forget`, on a stored history."""

import csv
import json
import sys
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.cli import main
from snakemake_executor_plugin_oomaware.model.attempts import Cause
from snakemake_executor_plugin_oomaware.store import runs
from tests.unit.made_up_history import attempt, store

OUTPUT = ("out/a.bam",)
KILLED = attempt(
    outcome=Cause.OOM,
    evidence="the kernel counted 1 OOM kill",
    peak_mb=990,
    slurm_id="812",
    log="812.log",
    outputs=OUTPUT,
    submitted=1,
)
RETRIED = attempt(
    attempt=2,
    mem_mb=2000,
    peak_mb=1500,
    reason="twice what was too little",
    slurm_id="813_4",
    outputs=OUTPUT,
    submitted=2,
)
DOCS = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def oomaware(capsys):
    def run(*argv, code=0):
        assert main([str(arg) for arg in argv]) == code
        out, err = capsys.readouterr()
        return err if code else out

    return run


@pytest.fixture
def reported_runs(oomaware):
    return lambda *argv: json.loads(oomaware("report", "--json", *argv))["runs"]


def test_the_table_has_a_row_for_each_rule(tmp_path, oomaware):
    store(tmp_path, [KILLED, RETRIED, attempt("sort", peak_mb=100, cpu_s=1800)])
    rows = [" ".join(line.split()) for line in oomaware("report").splitlines()]
    assert "align 1 1 1 0 0 1000-2000 1500 3.0 1.5 1.0 -" in rows
    assert "(all) 2 2 1 0 0 1000-2000 1500 4.0 1.6 1.0 50%" in rows


def test_json_lists_attempts_in_the_order_of_submission(tmp_path, oomaware):
    store(tmp_path, [RETRIED, KILLED])
    report = json.loads(oomaware("report", "--json"))
    assert [(a["rule"], a["mem_mb"], a["outcome"]) for a in report["attempts"]] == [
        ("align", 1000, "oom"),
        ("align", 2000, "success"),
    ]
    assert report["attempts"][0]["wildcards"] == {"sample": "a"}
    assert report["rules"] == [{"rule": "align"} | report["total"]]


def test_json_and_csv_have_the_documented_names(tmp_path, oomaware):
    store(tmp_path, [KILLED])
    report = json.loads(oomaware("report", "--json"))
    names = [*report, *report["total"], *report["attempts"][0]]
    assert [name for name in names if f"`{name}`" not in DOCS] == []
    assert oomaware("report", "--csv").splitlines()[0].split(",") == list(report["attempts"][0])


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1"])
def test_csv_holds_no_formula(text, tmp_path, oomaware):
    store(tmp_path, [attempt(sample='x,"\n=1', outputs=(text,), evidence=text)])
    (row,) = csv.DictReader(oomaware("report", "--csv").splitlines())
    assert row["outputs"] == row["evidence"] == f"'{text}"
    assert row["wildcards"] == r'sample=x,"\n=1'


def test_the_default_is_this_projects_latest_run_with_records(tmp_path, reported_runs):
    shared = tmp_path / "shared"
    store(tmp_path, [attempt(run_id="r1"), attempt(run_id="r2")], shared)
    store(tmp_path / "other", [attempt(run_id="r3")], shared)
    runs.begin(runs.state_dir(tmp_path), "r4", shared)
    assert reported_runs() == reported_runs("--history-dir", shared) == ["r2"]
    assert reported_runs("--all") == ["r1", "r2"]
    assert reported_runs("--run", "3") == reported_runs("-d", "other") == ["r3"]
    assert reported_runs("-d", shared, "--history-dir", shared, "--all") == ["r1", "r2", "r3"]


def test_another_projects_run_is_not_passed_off_as_ours(tmp_path, oomaware):
    store(tmp_path / "other", [attempt(run_id="r1")], tmp_path / "shared")
    runs.begin(runs.state_dir(tmp_path), "r2", tmp_path / "shared")
    assert "No history" in oomaware("report", code=1)


@pytest.mark.parametrize("wanted", ["r", "r9"])
def test_an_unclear_run_lists_the_candidates(wanted, tmp_path, oomaware):
    store(tmp_path, [attempt(run_id="r1"), attempt(run_id="r2")])
    assert "r1, r2" in oomaware("report", "--run", wanted, code=2)


def test_html_without_matplotlib_names_the_extra(tmp_path, oomaware, monkeypatch):
    store(tmp_path, [attempt()])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "`report` extra" in oomaware("report", "--html", "page.html", code=2)


@pytest.mark.parametrize("job", ["812", "813", "813_4", "align", "out/a.bam", "./out/../out/a.bam"])
def test_explain_shows_every_attempt_however_the_job_is_named(job, tmp_path, oomaware):
    store(tmp_path, [KILLED, RETRIED, attempt("sort", slurm_id="8120")])
    (tmp_path / "812.log").write_bytes(b"early\n" * 50_000 + b"\x1b[2JKilled \xff\n")
    out = oomaware("explain", job, "--lines", 2)
    assert "Attempt 1: out of memory" in out and "Attempt 2: succeeded" in out
    assert KILLED.evidence in out and RETRIED.reason in out and "at least 990 MB" in out
    assert out.rstrip().endswith(":\n    | early\n    | \\x1b[2JKilled \ufffd")
    assert "sort" not in out


def test_explain_puts_troubled_jobs_first_and_counts_the_rest(tmp_path, oomaware):
    store(tmp_path, [attempt(sample="b", submitted=0), KILLED, attempt(sample="c")])
    out = oomaware("explain", "align", "--limit", 1)
    assert out.startswith("align (sample=a)")
    assert "gone or unreadable: 812.log" in out and "2 more jobs" in out


def test_explain_looks_in_earlier_runs_and_in_groups(tmp_path, oomaware):
    store(tmp_path, [attempt("sort+trim", run_id="r1"), attempt(run_id="r2")])
    assert oomaware("explain", "trim").startswith("sort+trim (sample=a) in run r1")
    assert "No recorded job has 'nope'" in oomaware("explain", "nope", code=1)
    assert "No recorded job has ''" in oomaware("explain", "", code=1)


def test_forgotten_attempts_leave_suggestions_but_stay_in_reports(tmp_path, oomaware):
    store(tmp_path, [KILLED, RETRIED, attempt("sort", peak_mb=300)])
    assert "Forgot 2 attempts of rule 'align'" in oomaware("forget", "align")
    assert "align" not in oomaware("suggest") and "align" in oomaware("report")
    assert "Nothing is remembered of rule 'align'" in oomaware("forget", "align", code=1)
    assert "Forgot 1 attempt " in oomaware("forget")
    assert "forgotten" in oomaware("suggest", code=1)


def test_explain_shows_what_the_command_said_before_snakemakes_report(tmp_path, oomaware):
    store(tmp_path, [attempt(outcome=Cause.FAILED, log="1.log")])
    report = "RuleException:\nCalledProcessError in file\n" + "    shell text\n" * 30
    (tmp_path / "1.log").write_text(f"no such reference\n{report}srun: error: exit code 1\n")
    out = oomaware("explain", "align")
    assert "no such reference" in out and "32 lines left out" in out and "srun: error" in out
    assert "shell text" not in out


def test_explain_says_why_a_good_job_has_no_log(tmp_path, oomaware):
    store(tmp_path, [attempt(log="1.log")])
    assert "--oomaware-keep-successful-logs" in oomaware("explain", "align")


def test_a_refused_request_is_no_grant(tmp_path, oomaware):
    store(tmp_path, [attempt(outcome=Cause.FAILED, wall_s=None)])
    assert "granted" not in oomaware("explain", "align")
    assert json.loads(oomaware("report", "--json"))["total"]["max_mem_mb"] is None
