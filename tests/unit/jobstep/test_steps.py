from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.jobstep.steps import SLURMD_SPOOL, StepCounter

BATCH, EXTERN = 4294967291, 4294967292


@pytest.fixture
def counter(tmp_path):
    (tmp_path / f"n1_7.{BATCH}").touch()
    return StepCounter({"SLURM_JOB_ID": "7", SLURMD_SPOOL: str(tmp_path)})


def come_and_go(folder, *names):
    for name in names:
        (folder / name).touch()
        (folder / name).unlink()


def test_steps_that_ended_before_anyone_looked_are_counted_once(counter, tmp_path):
    come_and_go(tmp_path, "n1_7.0", "n1_7.1.0", "n1_7.1.1", f"n1_7.{EXTERN}", "n1_17.2", "job00007")

    assert [counter.take(), counter.take()] == [2, 0]


def test_the_count_is_unknown_if_the_kernel_lost_events(counter, tmp_path):
    room = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    if room > 100_000:
        pytest.skip("needs an inotify queue that is quick to fill")
    come_and_go(tmp_path, *(f"n1_8.{step}" for step in range(room + 1)), "n1_7.0")

    assert [counter.take(), counter.take()] == [None, 0]


@pytest.mark.parametrize("folder", [".", "missing"])
def test_the_count_is_unknown_in_a_folder_without_the_batch_steps_socket(tmp_path, folder):
    counter = StepCounter({"SLURM_JOB_ID": "7", SLURMD_SPOOL: str(tmp_path / folder)})

    assert counter.take() is None
