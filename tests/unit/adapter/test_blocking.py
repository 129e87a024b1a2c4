"""What failures keep from running, from a real DAG to the list that the user reads."""

import pytest

from snakemake_executor_plugin_oomaware.adapter.blocking import blocked_by
from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause
from snakemake_executor_plugin_oomaware.reports import failures
from snakemake_executor_plugin_oomaware.reports.failures import closing_summary, full_summary
from snakemake_executor_plugin_oomaware.store import runs
from tests.unit.adapter.stand_in import Run, pretend

SNAKEFILE = """
    rule all:
        input: "joint", expand("{s}.qc", s=[*"abc"])
    rule align:
        output: "{s}.bam"
        shell: "true"
    rule sort:
        input: "{s}.bam"
        output: "{s}.sorted"
        shell: "true"
    rule qc:
        input: "{s}.bam", "{s}.sorted"
        output: "{s}.qc"
        shell: "true"
    rule merge:
        input: expand("{s}.sorted", s=[*"abc"])
        output: "joint"
        shell: "true"
"""


@pytest.fixture
def summary(play, monkeypatch, tmp_path):
    """The lines on what was not run, after the jobs with these names have failed."""

    def summary(snakefile, names, *args, **how):
        failed, state = [], runs.state_dir(tmp_path)

        def act(run, view):
            if str(view.spec.identity) not in names:
                return pretend(run, view)
            failed.append(view)
            return False

        def close(run, **_):
            jobs = {str(view.spec.identity): view.job for view in failed}
            blocked = blocked_by(run._host.workflow, "r1", jobs, ran_its_course=True)
            runs.write_blocked(state, "r1", blocked)

        monkeypatch.setattr(Run, "close", close)
        runs.begin(state, "r1", state / "history")
        play(snakefile, *args, act=act, **how)
        records = [AttemptRecord("r1", view.spec.identity, 1, Cause.FAILED) for view in failed]
        blocked = runs.blocked(state, ["r1", "a later controller without failures"])
        records += blocked.local
        text = full_summary(records, tmp_path, 8, blocked)
        assert closing_summary(records, tmp_path, blocked).startswith(text)
        return [line.strip() for line in text.splitlines() if " run:" in line or "Kept" in line]

    return summary


def test_a_job_that_needs_several_failed_ones_counts_once(summary):
    [line] = summary(SNAKEFILE, {"align (s=a)", "align (s=b)"})
    counts = line.removeprefix("Kept from running: ").split(", ")
    assert sorted(counts) == ["merge (1 job)", "qc (2 jobs)", "sort (2 jobs)"]


def test_each_kind_of_failure_has_its_own_count(summary):
    assert sorted(summary(SNAKEFILE, {"qc (s=a)", "sort (s=b)"}, "b.qc", "a.qc")) == [
        "Kept from running: no other job",
        "Kept from running: qc (1 job)",
    ]


def test_the_end_of_a_long_list_is_counted_together(summary, monkeypatch):
    monkeypatch.setattr(failures, "_MOST_COUNTED_APART", 0)
    assert summary(SNAKEFILE, {"qc (s=a)", "sort (s=b)"}, "b.qc", "a.qc") == [
        "Kept from running: qc (1 job)"
    ]


def test_a_failed_groups_members_are_not_among_the_jobs_that_wait(summary):
    groups = ("a.qc", "--groups", "align=g", "sort=g")
    assert summary(SNAKEFILE, {"align+sort (s=a)"}, *groups) == ["Kept from running: qc (1 job)"]


def test_what_a_checkpoint_would_add_is_said_to_be_unknown(summary):
    with_checkpoint = SNAKEFILE.replace("rule sort", "checkpoint sort")
    assert summary(with_checkpoint, {"align (s=a)"}, "a.sorted") == [
        "Kept from running: sort (1 job), and any jobs that a checkpoint would add"
    ]


def test_without_keep_going_the_other_jobs_that_were_left_are_named(summary):
    assert summary(SNAKEFILE, {"align (s=a)"}, "a.sorted", "b.qc", keep_going=False) == [
        "Kept from running: sort (1 job)",
        "Snakemake then stopped. With --keep-going it would also run: qc (1 job), sort (1 job)",
    ]


def test_a_local_rules_failure_is_listed_with_what_it_kept_from_running(summary):
    local = SNAKEFILE.replace('shell: "true"', 'shell: "false"', 1) + "    localrules: align"
    assert summary(local, set(), "a.sorted", "b.sorted", "--local-cores=2") == [
        "Kept from running: sort (2 jobs)"
    ]
