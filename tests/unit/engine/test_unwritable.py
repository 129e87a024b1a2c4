"""A job whose files can't be written fails for that reason, and no size is blamed."""

import shutil

from tests.unit.engine.test_engine import OOM, Stage, spec


def test_a_retry_that_has_lost_its_log_folder_is_not_taken_for_too_large(tmp_path):
    stage, logs = Stage(tmp_path), tmp_path / ".snakemake/slurm_logs"
    stage.begin()
    [job] = stage.add(spec("a"))
    stage.wait()
    stage.finish("1", **OOM)
    stage.wait_until(lambda: any("Retrying with 600 MB" in line for line in stage.said))
    shutil.rmtree(logs)
    logs.touch()
    stage.said.clear()

    stage.engine.retry(job)
    stage.wait()

    assert stage.said == [
        f"Rule work (name=a) could not be submitted: its log folder can't be made: {logs}/rule_work"
        "/a (Not a directory). Make that folder writable, or choose another with --oomaware-logdir."
    ]
