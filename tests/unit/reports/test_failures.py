"""The summary of what failed, and the logs that it quotes."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from snakemake_executor_plugin_oomaware.engine.messages import advice_after_refusal
from snakemake_executor_plugin_oomaware.model.attempts import Cause, Sizing
from snakemake_executor_plugin_oomaware.reports import failures
from snakemake_executor_plugin_oomaware.reports.failures import (
    closing_summary,
    final_failures,
    full_summary,
)
from tests.unit.made_up_history import START, attempt

# Captured from Snakemake 9.27.2 on SLURM 24.11, with most lines of the banner left out.
BANNER = """\
oomaware: starting on node n1

SNAKEMAKE
=========
  Date: 2026-12-25 16:57:19
  Config file(s): []

Building DAG of jobs...
Using shell: /usr/bin/bash
Provided cores: 1 (use --cores to define parallelism)
Rules claiming more threads will be scaled down.
Select jobs to execute...
Execute 1 jobs...

[Fri Dec 25 16:57:19 2026]
localrule f:
    output: f
    jobid: 0
"""
COMMAND_FAILED = """\
RuleException:
CalledProcessError in file "Snakefile", line 11:
Command 'set -euo pipefail;  echo no such ref >&2; exit 3' returned non-zero exit status 3.
"""
REPORT = """\
[Fri Dec 25 16:57:19 2026]
Error in rule f:
    message: None
    jobid: 0
Shutting down, this might take some time.
Exiting because a job execution failed. Look above for error messages
WorkflowError:
At least one job did not complete successfully.
srun: error: n1: task 0: Exited with exit code 1
"""


@pytest.fixture(autouse=True)
def own_log(tmp_path, monkeypatch):
    """The one file that the closing summary goes to."""
    path = tmp_path / "snakemake.log"
    path.touch()
    monkeypatch.setattr(failures, "open_outputs", lambda: [path])
    return path


@pytest.fixture
def failed(tmp_path):
    def failed(sample, said="", slurm_log="", written=START + 100, **fields):
        for name, text in ((f"{sample}.log", said), (f"{sample}.slurm", slurm_log)):
            (tmp_path / name).write_text(text)
            os.utime(tmp_path / name, (written, written))
        usual = {"outcome": Cause.FAILED, "evidence": "its command exited with 1", "slurm_id": "7"}
        logs = {"rule_logs": (f"{sample}.log", "missing.log"), "log": f"{sample}.slurm"}
        return attempt(sample=sample, gave_up=True, **(usual | logs | fields))

    return failed


def quoted(summary):
    return [line.partition("| ")[2] for line in summary.splitlines() if "| " in line]


def test_an_entry_has_the_job_its_cause_its_log_and_what_to_do(failed, tmp_path):
    record = failed("S1", "a\n\nheap\n", BANNER, outcome=Cause.OOM, evidence="1 kill", hint="Hm.")
    assert closing_summary([replace(record, next_step="Raise it.")], tmp_path).splitlines() == [
        "1 job failed:",
        "",
        "  align (sample=S1), SLURM job 7: out of memory at 1000 MB",
        "    Cause: 1 kill",
        "    S1.log ends:",
        "      | a",
        "      | heap",
        "    Next: Hm. Raise it.",
        "",
        "`oomaware explain --failed` shows this again, in full.",
    ]
    assert closing_summary([], tmp_path) == ""


def test_failures_that_differ_only_in_names_and_numbers_are_folded(failed, tmp_path):
    alike = [failed(s, f"12:0{n} no reads/{s}_R1.fq") for n, s in enumerate(["liver", "gut", "S3"])]
    others = [failed("x", "disk full"), failed("y", "disk full", evidence="it exited with 2")]
    summary = closing_summary([*alike, *others], tmp_path)
    assert summary.startswith("5 jobs failed:")
    assert "Likewise 2 more jobs: sample=gut; sample=S3\n" in summary
    assert quoted(summary) == ["12:00 no reads/liver_R1.fq", "disk full", "disk full"]


@pytest.mark.parametrize("sample", ["command", "reads", "bwa-mem", "no reads", "=1"])
def test_a_wildcard_that_is_also_in_the_shared_message_splits_nothing(sample, failed, tmp_path):
    alike = [failed(s, f"bwa-mem: no reads for {s}") for s in (sample, "liver", "gut")]
    summary = closing_summary([*alike, failed("lung", "bwa-mem: no index for lung")], tmp_path)
    assert "Likewise 2 more jobs: sample=liver; sample=gut\n" in summary
    assert len(quoted(summary)) == 2


def test_a_thousand_failures_stay_short_and_are_all_counted(failed, tmp_path):
    refused = [attempt(sample=f"S{n}", outcome=Cause.FAILED, wall_s=None) for n in range(1000)]
    unlike = [failed(f"T{n}", "x" * (n + 1)) for n in range(30)]
    summary = closing_summary([*refused, *unlike], tmp_path)
    assert summary.startswith("1030 jobs failed:\n\n  align (sample=S0): not submitted\n")
    assert "Likewise 999 more jobs" in summary and "And 21 more jobs, of align." in summary
    assert len(summary) < 3000


@pytest.mark.parametrize(
    ("middle", "shown"),
    [
        (f"no such ref\n    indented\n{COMMAND_FAILED}", ["no such ref", "    indented"]),
        ("RuleException:\nValueError in x\nbad\n", ["RuleException:", "ValueError in x", "bad"]),
    ],
)
def test_without_a_rule_log_slurms_is_shown_less_snakemakes_part(middle, shown, failed, tmp_path):
    summary = closing_summary([failed("a", slurm_log=BANNER + middle + REPORT)], tmp_path)
    assert quoted(summary) == [*shown, REPORT.splitlines()[-1]]


def test_another_runs_log_is_not_passed_off_as_this_jobs(failed, tmp_path):
    assert quoted(closing_summary([failed("a", "old", written=START - 999)], tmp_path)) == []
    assert quoted(closing_summary([failed("a", "old", slurm_id="", wall_s=None)], tmp_path)) == []
    assert "written again" in closing_summary([failed("a", "new", written=START + 9999)], tmp_path)


def test_a_log_that_only_the_node_saw_is_shown_as_text(tmp_path):
    record = attempt(sample="\x1b[2J", outcome=Cause.FAILED, log_tail="\x1b[31mbad\n")
    summary = full_summary([record], tmp_path, 8)
    assert quoted(summary) == [r"\x1b[31mbad"] and "\x1b" not in summary
    assert quoted(closing_summary([record], tmp_path)) == []


@pytest.mark.parametrize(
    ("texts", "private", "named"),
    [
        ({"said": "secret"}, "a.log", "a.log"),
        ({"slurm_log": "secret"}, "a.slurm", "a.slurm"),
        ({}, "copy", "The rule's log on the node"),
    ],
)
def test_a_private_log_is_named_at_the_end_and_quoted_on_request(
    failed, tmp_path, own_log, texts, private, named
):
    (tmp_path / "copy").write_text("" if texts else "secret")
    records = [failed("a", log_tail_file=str(tmp_path / "copy"), **texts)]
    (tmp_path / private).chmod(0o600)
    own_log.chmod(0o644)

    summary = closing_summary(records, tmp_path)

    assert "secret" not in summary
    assert f"Cause: its command exited with 1\n    {named} is not quoted" in summary
    assert quoted(full_summary(records, tmp_path, 8)) == ["secret"]
    own_log.chmod(0o600)
    assert quoted(closing_summary(records, tmp_path)) == ["secret"]


def test_only_jobs_that_were_given_up_count_also_in_old_records():
    ends = {"a": [Cause.OOM, Cause.SUCCESS], "b": [Cause.OOM], "c": [Cause.CANCELLED]}
    old = [
        attempt(sample=s, outcome=end, submitted=n) for s in ends for n, end in enumerate(ends[s])
    ]
    assert final_failures(old) == [old[2]]
    assert final_failures(replace(record, sizing=Sizing()) for record in old) == []


@pytest.mark.parametrize("group", ["pair", None])
def test_a_refusal_says_when_a_groups_members_were_added_up(group):
    said = advice_after_refusal(SimpleNamespace(group=group), "No.", "", "it asks for 9000 MB")
    assert "it asks for 9000 MB" in said
    assert ("sum of the group's members" in said) == bool(group)
