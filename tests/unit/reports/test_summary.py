"""Figures by rule, and the efficiency file."""

import csv

import pytest

from snakemake_executor_plugin_oomaware.model import text
from snakemake_executor_plugin_oomaware.model.attempts import Cause, jobs_of
from snakemake_executor_plugin_oomaware.reports.export import write_efficiency_report
from snakemake_executor_plugin_oomaware.reports.summary import Overhead, summarize, summarize_rules
from tests.unit.made_up_history import attempt


def test_gb_hours_are_split_into_granted_used_and_lost():
    summary = summarize(
        [
            attempt(outcome=Cause.OOM, peak_mb=1000, wall_s=1800, cpu_s=1),
            attempt(attempt=2, mem_mb=2000, peak_mb=1500, cpus=4, cpu_s=3600),
            attempt(sample="b", outcome=Cause.TIMEOUT, peak_mb=1900, mem_mb=2000, nodes=2),
            attempt(sample="c", outcome=Cause.FAILED, mem_mb=None, wall_s=None),
        ]
    )
    assert (summary.jobs, summary.succeeded, summary.attempts) == (3, 1, 4)
    assert (summary.kills, summary.timeouts, summary.other_failures) == (1, 1, 1)
    assert (summary.min_mem_mb, summary.max_mem_mb, summary.max_peak_mb) == (1000, 2000, 1500)
    assert summary.gb_hours_granted == 0.5 + 2 + 4
    assert (summary.gb_hours_used, summary.gb_hours_lost) == (1.5, 0.5)
    assert summary.cpu_efficiency == 0.25


def test_the_costliest_rule_comes_first():
    assert list(summarize_rules([attempt("a"), attempt("b", mem_mb=9000)])) == ["b", "a"]


def test_an_attempt_after_a_success_is_a_new_job():
    ends = (Cause.OOM, Cause.SUCCESS, Cause.OOM)
    records = [attempt(outcome=end, submitted=n) for n, end in enumerate(ends)]
    assert [job.attempts for job in jobs_of(reversed(records))] == [(*records[:2],), (records[2],)]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (None, "-"),
        (0, "0"),
        (0.00123, "0.0012"),
        (0.00999, "0.010"),
        (12.34, "12.3"),
        (1234.6, "1,235"),
    ],
)
def test_figures_keep_the_digits_that_matter(value, shown):
    assert text.figure(value) == shown


@pytest.mark.parametrize(
    ("write", "value", "shown"),
    [
        (text.size, 350.4, "350 MB"),
        (text.size, 999.7, "1 GB"),
        (text.size, 1250, "1.25 GB"),
        (text.size, 1_500_000, "1.5 TB"),
        (text.length, 0.001, "<0.01 s"),
        (text.length, 90, "1.5 min"),
        (text.length, 99.99 * 3600, "100 h"),
        (text.memory_time, 0, "0"),
        (text.memory_time, 0.0066, "23.8 GB-s"),
        (text.memory_time, 2870, "2.87 TB-h"),
        (text.cpu_time, 0.5, "30 CPU-min"),
        (text.cpu_time, 1234567, "1,234,567 CPU-h"),
    ],
)
def test_units_suit_the_size(write, value, shown):
    assert write(value) == shown


def test_packs_are_advised_for_a_chain_of_different_rules():
    overhead = Overhead()
    for rule in "abcde":
        overhead.add(attempt(rule, wall_s=10, queue_s=90), could_be_direct=False)
    (advice,) = overhead.advice(direct=False, packed=False)
    assert "90% of the jobs' time. --oomaware-pack" in advice


def test_the_efficiency_file_has_the_columns_of_the_slurm_executor(tmp_path):
    record = attempt(sample="x/y", slurm_id="7", peak_mb=250, cpus=2, cpu_s=45000, wall_s=90000)
    path, _ = write_efficiency_report([record], tmp_path / "new" / "folder", "r1", 0.8)
    assert path == tmp_path / "new" / "folder" / "efficiency_report_r1.csv"
    (row,) = csv.DictReader(path.read_text().splitlines())
    assert dict(list(row.items())[:18]) == {
        "": "0",
        "JobID": "7",
        "JobName": record.run_id,
        "RuleName": "rule_align_wildcards_x_y",
        "Elapsed": "1-01:00:00",
        "TotalCPU": "12:30:00",
        "NNodes": "1",
        "NCPUS": "2",
        "MaxRSS": "256000K",
        "ReqMem": "1000M",
        "Elapsed_sec": "90000",
        "TotalCPU_sec": "45000",
        "MaxRSS_MB": "250",
        "RequestedMem_MB": "1000",
        "MainJobID": "7",
        "CPU Efficiency (%)": "25.0",
        "Memory Usage (%)": "25.0",
        "rule": "align",
    }


def test_only_rules_measured_below_the_threshold_get_a_warning(tmp_path):
    records = [attempt("idle", cpu_s=1800), attempt("busy", cpu_s=3500), attempt("unmeasured")]
    records += [attempt(rule, "b", wall_s=4, cpu_s=0.1) for rule in ("brief", "idle")]
    _, warnings = write_efficiency_report(records, tmp_path, "r1", 0.8)
    assert warnings == ["idle used 50% of its CPU time over 1 job, below the threshold of 80%."]


def test_a_run_without_attempts_gets_a_header(tmp_path):
    path, warnings = write_efficiency_report([], tmp_path, "r1", 0.8)
    (header,) = path.read_text().splitlines()
    assert header.startswith(",JobID,")
    assert warnings == []
