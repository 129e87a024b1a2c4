"""What a job removes when it is aborted, and what it leaves."""

import os
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.jobstep.outputs import (
    note_markers,
    remove_outputs,
    still_ours,
)
from snakemake_executor_plugin_oomaware.jobstep.spool import add_note, read_notes


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "work/data/sub").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    Path("data/raw").write_text("precious")
    yield
    assert (tmp_path / "work/data/raw").read_text() == "precious"


def test_files_and_directories_go_and_of_a_symlink_only_the_link():
    Path("made/sub").mkdir(parents=True)
    Path("file").touch()
    for link in ("link", "folder_link", "made/sub/link"):
        Path(link).symlink_to(Path("data").absolute())
    Path("dangling").symlink_to("nowhere")
    for protected in ("made/sub", "made"):
        Path(protected).chmod(0o555)

    remove_outputs(["file", "link", "dangling", "missing"], ["made", "folder_link/", "missing"])

    assert os.listdir() == ["data"]


def test_a_folder_that_the_user_made_read_only_is_not_unlocked(monkeypatch):
    Path("made/kept").mkdir(parents=True)
    Path("made/kept").chmod(0o555)
    monkeypatch.setattr("shutil.rmtree", lambda *_, **__: None)  # root could remove it anyway

    remove_outputs([], ["made"])

    assert Path("made/kept").stat().st_mode & 0o777 == 0o555


def test_other_folders_and_special_files_stay():
    os.mkfifo("pipe")
    Path("link").symlink_to("data")

    remove_outputs(["data", "data/", "pipe"], ["pipe", "link/.", "data/sub/..", os.getcwd()])

    assert sorted(os.listdir()) == ["data", "link", "pipe"]


@pytest.mark.parametrize(
    ("later_run", "ours"),
    [
        pytest.param(lambda: None, True, id="none"),
        pytest.param(lambda: os.utime("marker", (1, 1)), False, id="has begun"),
        pytest.param(lambda: os.remove("marker"), False, id="is done"),
    ],
)
def test_outputs_are_the_jobs_own_until_a_later_run_touches_their_markers(later_run, ours):
    Path("marker").touch()
    note_markers("notes", ["marker"])
    later_run()

    assert still_ours(read_notes("notes")) == ours


def test_without_markers_only_a_job_that_has_just_finished_owns_its_outputs():
    assert not still_ours(read_notes("notes"))
    add_note("notes", succeeded=True)
    assert still_ours(read_notes("notes"))
