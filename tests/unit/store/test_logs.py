import os
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snakemake_executor_plugin_oomaware.jobstep.spool import RUN_MARK
from snakemake_executor_plugin_oomaware.model.attempts import Identity
from snakemake_executor_plugin_oomaware.store.log_layout import LogLayout
from snakemake_executor_plugin_oomaware.store.logs import TAIL_BYTES, Logs, latest_run, tail

NAMING = Logs(LogLayout(Path("/logs")), Path("/runs/1"), keep_successful=False, max_age_days=10)


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "runs/1").mkdir(parents=True)
    return replace(NAMING, layout=LogLayout(tmp_path / "logs"), run_dir=tmp_path / "runs/1")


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

    os.utime(logs.run_dir / "logs.txt", (0, 0))
    replace(later, max_age_days=5).delete_old([logs.run_dir])
    assert set(logs.root.rglob("*.log")) == {foreign}
    assert list(logs.run_dir.iterdir()) == []


def test_a_log_that_appears_after_its_runs_end_is_deleted_too(logs):
    logs.keep(str(logs.root / "rule_a/.a.3"))
    logs.delete_old([logs.run_dir])
    late = log(logs, "rule_a/.a.3", 11)
    logs.delete_old([logs.run_dir])
    assert not late.exists()


JOB = Identity("a", {"s": "x/y", "n": "1"})


@pytest.mark.parametrize(
    ("template", "own", "shared", "in_pack"),
    [
        ("l", "l/rule_a/x_y_1", "l/rule_a", ""),
        ("l/{date}", "l/2027-01-31/rule_a/x_y_1", "l/2027-01-31/rule_a", ""),
        ("l/{date:%Y/%m}/{rule}", "l/2027/01/a", "l/2027/01/a", "x_y_1"),
        ("l/{rule}/{wildcards}", "l/a/s=x_y,n=1", "l/a", ""),
        ("l/{wildcards.s}/{rule}", "l/x_y/a", "l", "x_y_1"),
        ("/l/{rule}-{wildcards.s}/{wildcards.n}", "/l/a-x_y/1", "/l", ""),
        ("{wildcards.other}/l", "l", "", "rule_a/x_y_1"),
    ],
)
def test_fields_in_the_log_folder(monkeypatch, template, own, shared, in_pack):
    strftime, base = time.strftime, Path("/{work}")
    monkeypatch.setattr(time, "strftime", lambda form: strftime(form, (2027, 1, 31, *[0] * 6)))

    layout = LogLayout.parse(template, base)

    assert layout.folder(JOB) == base / own
    assert layout.shared_folder("a") == base / shared
    assert layout.folder_in_pack(JOB) == base / own / in_pack


@pytest.mark.parametrize("template", ["l/{sample}", "l/{rule", "l/{params.x}/{rule}", "${UNSET}"])
def test_an_unknown_field_is_refused(template):
    with pytest.raises(ValueError, match="such as logs/"):
        LogLayout.parse(template)


@given(
    st.sampled_from(["{wildcards.s}", ".{wildcards.s}", "{wildcards.s}" * 2, "{wildcards}"]),
    st.text(min_size=1) | st.sampled_from([".", "..", "/etc", "../..", "{rule}", "é" * 300]),
)
def test_any_wildcard_stays_one_name_in_a_template(name, value):
    folder = LogLayout.parse(f"/logs/{name}").folder(Identity("a", {"s": value}))

    assert Path(os.path.normpath(folder)).parent == Path("/logs")
    assert len(os.fsencode(folder.name)) <= 255


def under(logs, template):
    """The logs of a new run with this template."""
    return Logs(LogLayout.parse(template, logs.root), logs.run_dir, False, 10)


def job_log(logs, sample, days=0):
    job = Identity("a", {"s": sample})
    folder, _ = logs.folder(job, None), logs.shared_folder(job)
    return log(logs, Path(folder, "1.log"), days)


def contents(logs):
    return sorted(str(path.relative_to(logs.root)) for path in logs.root.rglob("*"))


def test_under_a_template_only_folders_that_were_made_for_logs_go(logs):
    (logs.root / "mine").mkdir(parents=True)
    (logs.root / "mine too/slurm").mkdir(parents=True)
    run = under(logs, "{wildcards.s}/slurm")
    for sample in ("mine", "mine too", "new"):
        run.succeeded(str(job_log(run, sample)))

    run.remove_empty_folders()

    assert contents(logs) == ["mine", "mine too", "mine too/slurm"]


def test_the_users_folder_stays_when_a_template_has_been_dropped(logs):
    (logs.root / "mine/slurm").mkdir(parents=True)
    earlier = under(logs, "{wildcards.s}/slurm")
    earlier.keep(str(job_log(earlier, "mine", days=11)))

    logs.delete_old([logs.run_dir])
    logs.remove_empty_folders()

    assert contents(logs) == ["mine", "mine/slurm"]


@pytest.mark.parametrize("failed", [True, False])
def test_an_earlier_dates_logs_and_folders_go_but_not_the_users(logs, failed):
    runs = [under(logs, f"{{date:{day}}}/{{rule}}/{{wildcards.s}}") for day in ("mon", "tue")]
    for run in runs:
        run.succeeded(str(log(run, Path(run.shared_folder(Identity("pack")), "3.log"))))
        (run.keep if failed else run.succeeded)(str(job_log(run, "x", days=11)))
        run.remove_empty_folders()
    log(logs, "tue/a/2.log", 99)
    os.utime(logs.run_dir / "logs.txt", (0, 0))
    later = under(logs, "{date}/{rule}")

    later.delete_old([logs.run_dir])
    later.remove_empty_folders()

    assert contents(logs) == ["tue", "tue/a", "tue/a/2.log"]


def test_a_job_shares_no_folder_from_which_its_log_could_not_be_moved(logs):
    logs.root.mkdir()
    (logs.root / "elsewhere").symlink_to("/proc")
    run = under(logs, "{wildcards.s}/slurm")

    shared = [run.shared_folder(Identity("a", {"s": sample})) for sample in ("new", "elsewhere")]

    assert shared == [str(logs.root), ""]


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
