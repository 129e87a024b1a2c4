import os
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snakemake_executor_plugin_oomaware.jobstep.spool import RUN_MARK
from snakemake_executor_plugin_oomaware.model.attempts import Identity
from snakemake_executor_plugin_oomaware.store.logs import TAIL_BYTES, Logs, latest_run, tail

NAMING = Logs(Path("/logs"), Path("/runs/1"), keep_successful=False, max_age_days=10)


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "runs/1").mkdir(parents=True)
    return replace(NAMING, root=tmp_path / "logs", run_dir=tmp_path / "runs/1")


def log(logs, name, days=0):
    path = logs.root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.utime(path, (time.time() - days * 86400,) * 2)
    return path


def test_the_layout_is_the_slurm_executors():
    assert NAMING.folder(Identity("a"), None) == "/logs/rule_a"
    assert NAMING.folder(Identity("a", {"s": "x/y", "n": "1"}), None) == "/logs/rule_a/x_y_1"
    assert NAMING.folder(Identity("a+b", {"s": "x"}), "g_a_b") == "/logs/group_g_a_b"


@given(st.text(min_size=1) | st.sampled_from([".", "..", "../..", "é" * 300]))
def test_any_wildcard_gives_one_valid_folder_below_the_rules(value):
    folder = Path(os.path.normpath(NAMING.folder(Identity("a", {"s": value}), None)))

    assert folder.parent == Path("/logs/rule_a")
    assert len(os.fsencode(folder.name)) <= 255


def test_long_wildcards_that_differ_at_the_end_stay_apart():
    one, other = (NAMING.folder(Identity("a", {"s": "x" * 300 + end}), None) for end in "12")

    assert one != other


def test_a_good_jobs_log_goes_with_its_folder_but_the_rules_folder_stays(logs):
    for name in ("rule_a/x/1.log", "rule_b/2.log"):
        logs.succeeded(str(log(logs, name)))

    logs.remove_empty_folders()

    assert sorted(path.name for path in logs.root.rglob("*")) == ["rule_a", "rule_b"]


def test_a_later_run_deletes_old_logs_that_we_wrote_and_no_others(logs):
    old, young = log(logs, "rule_a/x/1.log", 11), log(logs, "rule_a/y/2.log", 9)
    foreign = log(logs, "rule_a/x/3.log", 99)
    for path in (old, young):
        logs.keep(str(path))
    later = replace(logs, run_dir=logs.run_dir.with_name("2"))

    later.delete_old([logs.run_dir])
    assert set(logs.root.rglob("*.log")) == {young, foreign}

    replace(later, max_age_days=5).delete_old([logs.run_dir])
    assert set(logs.root.rglob("*.log")) == {foreign}
    assert list(logs.run_dir.iterdir()) == []


@pytest.mark.parametrize("setting", [{"keep_successful": True}, {"max_age_days": 0}])
def test_deletion_by_age_can_be_turned_off(logs, setting):
    old = log(logs, "rule_a/1.log", 99)
    logs.keep(str(old))

    replace(logs, **setting).delete_old([logs.run_dir])

    assert old.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "latin-1"])
def test_the_tail_is_bounded_and_readable_in_any_encoding(tmp_path, encoding):
    (tmp_path / "log").write_text("start" + "é" * TAIL_BYTES + " MemoryError", encoding)

    text = tail(str(tmp_path / "log"))

    assert text.endswith("MemoryError")
    assert "start" not in text


def test_what_is_not_a_regular_file_has_no_tail(tmp_path):
    os.mkfifo(tmp_path / "pipe")

    assert [tail(str(tmp_path / name)) for name in ("pipe", "missing", ".")] == ["", "", ""]


def test_only_the_last_run_of_a_requeued_job_counts():
    assert latest_run(f"{RUN_MARK} old {RUN_MARK} new") == " new"
    assert latest_run("never started") == "never started"
