import errno
import os
import shutil

import pytest

from snakemake_executor_plugin_oomaware.adapter.backups import backups_of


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
        backup.restore(keep=True)
        dying.write(" half")

    assert (out.read_text(), out.stat().st_mtime) == ("old", 5)
    assert backup.exists


def test_the_next_attempt_starts_from_the_first_ones_copy(tmp_path):
    (tmp_path / "out").write_text("old")
    saved(tmp_path)
    (tmp_path / "out").write_text("half")

    saved(tmp_path)

    assert (tmp_path / "out").read_text() == "old"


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
    backup.restore()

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
