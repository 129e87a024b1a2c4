import errno
import os
import shutil

import pytest

from snakemake_executor_plugin_oomaware.jobstep.backups import backups_of


def saved(tmp_path, name="out", is_directory=False):
    backups = backups_of(name, tmp_path, tmp_path / "backups", is_directory=is_directory)
    for backup in backups:
        backup.save()
    return backups


def test_a_writer_that_is_still_alive_does_not_reach_the_restored_file(tmp_path):
    out = tmp_path / "out"
    out.write_text("old")
    os.utime(out, (5, 5))
    (backup,) = saved(tmp_path)

    with out.open("a") as dying:
        backup.restore(witnessed=True)
        dying.write(" half")

    assert (out.read_text(), out.stat().st_mtime) == ("old", 5)


def kept(tmp_path):
    return [path.read_text() for path in tmp_path.glob("backups/kept-*/out")]


def test_a_requeued_job_starts_from_its_first_runs_copy(tmp_path):
    (tmp_path / "out").write_text("old")
    saved(tmp_path)
    (tmp_path / "out").write_text("half")

    saved(tmp_path)

    assert ((tmp_path / "out").read_text(), kept(tmp_path)) == ("old", ["half"])


@pytest.mark.parametrize(
    ("attempt", "user", "incomplete", "stays", "aside"),
    [
        pytest.param("never began", None, True, "old", [], id="untouched"),
        pytest.param("died", None, True, "old", ["new"], id="nobody saw what it left"),
        pytest.param("died", "repaired", True, "old", ["repaired"], id="repaired"),
        pytest.param("died", "repaired", False, "repaired", ["old"], id="declared good"),
        pytest.param("died", "deleted", True, None, ["old"], id="started afresh"),
        pytest.param("succeeded", None, False, "new", [], id="done"),
        pytest.param("succeeded", "deleted", False, None, [], id="done, then deleted"),
        pytest.param("succeeded", None, True, "old", [], id="its success was not accepted"),
        pytest.param("succeeded", "repaired", True, "old", ["repaired"], id="nor is it the same"),
    ],
)
def test_an_old_backup_destroys_nothing(tmp_path, attempt, user, incomplete, stays, aside):
    out = tmp_path / "out"
    out.write_text("old")
    os.utime(out, (5, 5))
    (backup,) = saved(tmp_path)
    if attempt != "never began":
        out.write_text("new")
    if attempt == "succeeded":
        backup.mark_succeeded()
    if user:
        out.unlink() if user == "deleted" else out.write_text(user)

    message = backup.recover(incomplete=incomplete)

    assert (out.read_text() if out.exists() else None, kept(tmp_path)) == (stays, aside)
    assert all(str(path) in message for path in tmp_path.glob("backups/kept-*/out"))
    assert bool(message) == bool(aside) and not backup.exists


@pytest.mark.parametrize("other_file_system", [False, True])
def test_a_folder_comes_back_and_nothing_else_stays(tmp_path, monkeypatch, other_file_system):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/kept").write_text("old")
    (backup,) = saved(tmp_path, is_directory=True)
    (tmp_path / "out/kept").rename(tmp_path / "out/moved")

    def replace(source, target):
        if other_file_system and source == backup.copy:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        os.rename(source, target)

    monkeypatch.setattr(os, "replace", replace)
    backup.restore(witnessed=True)

    left = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert left == {"backups", "out", "out/kept"}


def test_a_link_and_its_target_both_come_back(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "out").symlink_to("real")
    backups = saved(tmp_path)
    (tmp_path / "out").write_text("through the link")
    (tmp_path / "out").unlink()

    for backup in backups:
        backup.restore()

    assert (tmp_path / "out").is_symlink() and (tmp_path / "real").read_text() == "old"


@pytest.mark.parametrize("is_directory", [True, False])
def test_a_new_folder_goes_only_if_it_was_declared_as_one(tmp_path, is_directory):
    (backup,) = saved(tmp_path, is_directory=is_directory)
    shutil.copytree(tmp_path / "backups", tmp_path / "out")

    backup.restore()

    assert (tmp_path / "out").exists() != is_directory


def test_without_a_backup_nothing_is_touched(tmp_path):
    (tmp_path / "out").write_text("old")

    backups_of("out", tmp_path, tmp_path / "backups", is_directory=False)[0].restore()

    assert (tmp_path / "out").read_text() == "old"
    assert saved(tmp_path, os.devnull) == []
