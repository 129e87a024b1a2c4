"""`oomaware report`, `explain` and `forget`, on a stored history."""

import csv
import json
import os
import sys
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.commands import main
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
DOCS = (Path(__file__).parents[3] / "docs" / "formats.md").read_text()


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
    assert "align 1 1 1 0 0 1000-2000 1500 3.0 1.5 1.0" in rows
    assert "(all) 2 2 1 0 0 1000-2000 1500 4.0 1.6 1.0" in rows


def test_the_second_table_has_cpus_time_and_queue_wait(tmp_path, oomaware):
    usual = {"threads": 4, "cpus": 4, "runtime": 120}
    good = attempt(cpu_s=5400, queue_s=30, **usual)
    late = attempt(sample="b", outcome=Cause.TIMEOUT, wall_s=7200, cpu_s=1800, queue_s=90, **usual)
    refused = attempt(sample="c", outcome=Cause.FAILED, wall_s=None, cpus=99, runtime=9999)
    store(tmp_path, [good, late, refused])
    rows = [" ".join(line.split()) for line in oomaware("report").splitlines()]
    assert "align 4 4 1.5 38% 12.0 2.0 1h00m 120 50% 1m00s 1m30s" in rows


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


@pytest.mark.parametrize(
    "job", ["812", "813", "813_4", "align", "out/a.bam", "./out/../out/a.bam", "a", "sample=a"]
)
def test_explain_shows_every_attempt_however_the_job_is_named(job, tmp_path, oomaware):
    store(tmp_path, [KILLED, RETRIED, attempt("sort", "b", slurm_id="8120")])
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
    assert "is gone: 812.log" in out and "2 more jobs" in out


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


def test_explain_shows_the_rules_log_the_hint_and_the_launch(tmp_path, oomaware):
    told = {"hint": "Raise -Xmx.", "next_step": "No retry is left.", "launch_reason": "a script"}
    store(tmp_path, [attempt(outcome=Cause.FAILED, log="1.log", rule_logs=("tool.log",), **told)])
    (tmp_path / "1.log").write_text("Building DAG of jobs...\nsrun: error: exit code 1\n")
    (tmp_path / "tool.log").write_text("no such reference\n")
    out = oomaware("explain", "align")
    assert "| no such reference" in out and "| srun: error" in out and "DAG" not in out
    assert "Raise -Xmx." in out and "No retry is left." in out
    assert "through Snakemake: a script" in out


@pytest.mark.parametrize("job", ["out/a.bam", "bucket/p/out/a.bam", "s3://bucket/p/out/a.bam"])
def test_explain_finds_an_output_under_a_storage_prefix(job, tmp_path, oomaware):
    copy = ".snakemake/storage/s3/bucket/p/"
    stored = [attempt(sample=s, outputs=(f"{copy}{s}/a.bam",)) for s in ("out", "checkout")]
    store(tmp_path, stored)
    out = oomaware("explain", job)
    assert "sample=out" in out and "checkout" not in out


def test_explain_takes_a_number_as_an_id_before_a_wildcard(tmp_path, oomaware):
    store(tmp_path, [attempt(sample="1", slurm_id="2"), attempt(sample="2+3", slurm_id="4")])
    assert "sample=2" not in oomaware("explain", "2")
    assert "sample=2+3" in oomaware("explain", "sample=2")


def test_explain_lists_the_failures_of_the_latest_run_only(tmp_path, oomaware):
    failed = [attempt(sample=s, outcome=Cause.FAILED, gave_up=True, run_id="r1") for s in "ab"]
    store(tmp_path, [*failed, attempt(run_id="r2"), attempt(run_id="r3-import")])
    assert "No job has failed for good in run r2" in oomaware("explain", "--failed", code=1)
    assert "2 jobs failed" in oomaware("explain", "--failed", "--run", "r1")
    assert "1 job failed" in oomaware("explain", "--failed", "--run", "r1", "b")
    assert "--failed" in oomaware("explain", code=2)


@pytest.mark.parametrize("command", [("report", "--all"), ("explain", "oldest")], ids=" ".join)
def test_folders_are_listed_no_more_often_for_more_runs(command, tmp_path, oomaware, monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))

    def listings(more_runs):
        store(tmp_path, more_runs)
        listed.clear()
        oomaware(*command)
        return sum(Path(path).name in ("history", "runs") for path in listed)

    few = listings([attempt("oldest", run_id="r0")])
    assert listings([attempt(run_id=f"r{n}") for n in range(1, 30)]) == few > 0


@pytest.mark.parametrize("command", ["status", "report", "explain align", "suggest", "forget"])
def test_a_wrongly_typed_run_record_draws_one_warning(command, tmp_path, capsys):
    store(tmp_path, [attempt(run_id="r1", peak_mb=300), attempt(run_id="r2", peak_mb=300)])
    record = runs.run_dir(runs.state_dir(tmp_path), "r1") / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"started": "yesterday"}))
    assert main(command.split()) == 0
    assert capsys.readouterr().err.count("oomaware: warning: ") == 1


def test_explain_says_why_a_good_job_has_no_log(tmp_path, oomaware):
    store(tmp_path, [attempt(log="1.log")])
    assert "--oomaware-keep-successful-logs" in oomaware("explain", "align")


def test_a_refused_request_is_no_grant(tmp_path, oomaware):
    store(tmp_path, [attempt(outcome=Cause.FAILED, wall_s=None)])
    assert "granted" not in oomaware("explain", "align")
    assert json.loads(oomaware("report", "--json"))["total"]["max_mem_mb"] is None
