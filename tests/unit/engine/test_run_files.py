"""What the end of a run removes, when it is not the only run."""

import os
import shutil
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware import ExecutorSettings
from snakemake_executor_plugin_oomaware.engine.run_files import RunFiles
from snakemake_executor_plugin_oomaware.model.attempts import Identity


def begin(run_id, folder):
    return RunFiles(run_id, folder, folder, ExecutorSettings(), pytest.fail)


def write_log(files):
    folder = Path(files.logs.folder(Identity("work", {"s": "a"}), None))
    folder.mkdir(parents=True)
    (folder / "1.log").touch()
    return folder / "1.log"


@pytest.mark.parametrize("alone", [True, False])
def test_an_emptied_log_folder_goes_only_if_no_other_run_could_log_there(tmp_path, alone):
    files = begin("1", tmp_path)
    if not alone:
        begin("2", tmp_path)
    log = write_log(files)
    files.logs.succeeded(str(log))

    files.close()

    assert log.parent.exists() != alone


def test_a_copy_of_the_folder_deletes_none_of_the_originals_old_logs(tmp_path):
    files = begin("1", tmp_path / "a")
    log = write_log(files)
    files.logs.keep(str(log))
    files.close()
    os.utime(log, (0, 0))
    shutil.copytree(tmp_path / "a", tmp_path / "b")

    begin("2", tmp_path / "b").close()
    assert log.exists()

    begin("3", tmp_path / "a").close()
    assert not log.exists()
