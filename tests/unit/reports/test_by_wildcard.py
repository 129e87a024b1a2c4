"""`oomaware report --by WILDCARD`, and the count of SLURM jobs and idle time."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.commands import main
from snakemake_executor_plugin_oomaware.model.attempts import Cause, Identity
from snakemake_executor_plugin_oomaware.store import runs
from snakemake_executor_plugin_oomaware.store.packs import PackRecord, write_pack
from tests.unit.made_up_history import RUN, START, attempt, store

ROOT = Path(__file__).parents[3]
FORMATS = (ROOT / "docs/formats.md").read_text()
SUMS = ("jobs", "slurm_jobs", "succeeded", "attempts", "kills", "timeouts", "other_failures")
RECORDS = [
    attempt(outcome=Cause.OOM, slurm_id="1"),
    attempt(attempt=2, mem_mb=2000, peak_mb=1500, slurm_id="2", submitted=START + 1),
    attempt("sort", slurm_id="3", packed=True),
    attempt("sort", "b", slurm_id="3", packed=True, submitted=START + 1),
    attempt("index+trim", "b", mem_mb=8000, slurm_id="4"),
    attempt("index+trim", "a+b", mem_mb=3000, slurm_id="5"),
    attempt("call", "=1", mem_mb=None, peak_mb=700, imported="benchmarks"),
    attempt("call", "", outcome=Cause.FAILED, wall_s=None),
    replace(attempt(slurm_id="6"), job=Identity("merge")),
    replace(attempt(slurm_id="7_1", imported="sacct"), job=Identity("call", {"array_task": "7_1"})),
]


@pytest.fixture
def report(tmp_path, capsys):
    store(tmp_path, RECORDS)

    def run(*argv, code=0):
        assert main(["report", "-d", str(tmp_path), *map(str, argv)]) == code
        out, err = capsys.readouterr()
        return err if code else out

    return run


def test_each_sample_is_summed_over_all_rules_and_the_costliest_is_first(report):
    rows = json.loads(report("--by", "sample", "--json"))["by"]
    assert [(r["value"], r["jobs"], r["slurm_jobs"], r["gb_hours_granted"]) for r in rows] == [
        ("b", 2, 1, 9),
        ("a", 2, 3, 4),
        ("a+b", 1, 1, 3),
        (None, 2, 2, 2),
        ("=1", 1, 0, 0),
        ("", 1, 0, 0),
    ]
    assert [name for name in ("by", *rows[0]) if f"`{name}`" not in FORMATS] == []


@pytest.mark.parametrize(
    "history", [(), ("--all", "--history-dir", ROOT / "tests/data/history-v1")]
)
def test_samples_and_rules_add_up_to_one_total(report, history):
    said = json.loads(report("--by", "sample", "--json", *history))
    assert len(said["by"]) > 2
    for name, total in said["total"].items():
        if name in SUMS or "_hours_" in name:
            sums = [sum(row[name] for row in said[rows]) for rows in ("by", "rules")]
            assert sums == pytest.approx([total, total]), name


def test_the_table_names_the_jobs_without_the_wildcard(report):
    rows = [" ".join(line.split()) for line in report("--by", "sample").splitlines()]
    assert "9 jobs, 10 attempts in 7 SLURM jobs" in rows[0]
    assert [row.split()[0] for row in rows[6:13]] == ["b", "a", "a+b", "(no", "=1", '""', "(all)"]
    assert rows[7].startswith("a 2 3 2 1 0 0 1500 4.0 1.5 1.0")


def test_the_idle_time_of_this_runs_packs_is_a_cost(report, tmp_path):
    history = runs.state_dir(tmp_path) / "history"
    pack = PackRecord(RUN, "3", mem_mb=1000, cpus=4, held_s=9000, idle_s=1800, ended=START)
    for each in (pack, replace(pack, slurm_id="9", mem_mb=None), replace(pack, run_id="other")):
        write_pack(history, RUN, each)
    write_pack(history, "a-later-run", pack)

    idle = json.loads(report("--json"))["idle"]

    assert idle == {"packs": 2, "empty_packs": 1, "seconds": 3600, "gb_hours": 0.5, "cpu_hours": 4}
    assert [name for name in idle if f"`{name}`" not in FORMATS] == []
    assert "adds 30 GB-min and 4 CPU-h. The cost in all is 18.5 GB-h and 12 CPU-h." in report()


def test_a_small_runs_table_counts_in_seconds(report, tmp_path):
    store(tmp_path, [attempt(run_id="2027", wall_s=12, peak_mb=250, cpus=2, cpu_s=9)])
    rows = [" ".join(line.split()) for line in report("--by", "sample").splitlines()]
    assert rows[3].endswith("GB-s GB-s GB-s CPU-s CPU-s")
    assert rows[6].endswith("250 12.0 3.0 0 24.0 9.0")


def test_csv_has_the_rows_and_no_formula(report):
    rows = list(csv.DictReader(report("--by", "sample", "--csv").splitlines()))
    assert [(row["wildcard"], row["value"]) for row in rows[3:]] == [
        ("", ""),
        ("sample", "'=1"),
        ("sample", ""),
    ]
    assert sum(float(row["gb_hours_granted"]) for row in rows) == 18


@pytest.mark.parametrize("name", ["Sample", ""])
def test_a_wildcard_that_no_job_has_is_refused(report, name):
    assert f"'{name}'. Theirs are: array_task, sample." in report("--by", name, code=2)
