"""One outcome per attempt, never two live copies, no success without proof, and an end."""

import pytest

from snakemake_executor_plugin_oomaware.engine import causes, poller
from snakemake_executor_plugin_oomaware.engine.adoption import Adoption
from snakemake_executor_plugin_oomaware.engine.engine import Engine
from snakemake_executor_plugin_oomaware.engine.states import JobState
from snakemake_executor_plugin_oomaware.engine.tracker import Tracker
from snakemake_executor_plugin_oomaware.jobstep.spool import Spool
from snakemake_executor_plugin_oomaware.model.attempts import SlurmStatus
from snakemake_executor_plugin_oomaware.slurm import answers
from tests.unit.simulation import play_many

SEEDS = [*range(200), 1433]  # the last has a duplicate job on a site that requeues failures


def test_every_promise_is_kept():
    seen = play_many(SEEDS)

    causes = ("success", "failed", "oom", "timeout", "preempted", "node_fail", "cancelled", "lost")
    events = {"adopted", "Ctrl-C", "free retry", "resized"}
    events |= {"failure requeued", "packed with another rule", "in a larger pack", "cut off"}
    assert {f"outcome: {cause}" for cause in causes} | events <= seen.keys()


def completed(jobs, _):
    return {job: SlurmStatus(job.slurm_id or "1", "COMPLETED", exit_code=0) for job in jobs}


def replace_anyway(engine, attempt, _):
    if job := engine._owners.pop(attempt, None):
        engine._pool.left(attempt)
        engine._move(job, JobState.READY)


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        pytest.param(poller, "match_rows", completed, id="takes every job for completed"),
        pytest.param(Spool, "withdraw", lambda *_: True, id="assumes that it has not started"),
        pytest.param(poller, "ENDED", answers.ENDED | {"?"}, id="unknown means ended"),
        pytest.param(poller, "ENDED", answers.ENDED | {"COMPLETING"}, id="completing means ended"),
        pytest.param(Tracker, "_give_up_pending", lambda *_: (), id="waits for a hopeless job"),
        pytest.param(Tracker, "_check_pulse", lambda *_: (), id="ignores pulses"),
        pytest.param(causes, "_exited_cleanly", lambda *_: True, id="any end is a success"),
        pytest.param(Engine, "_replace", replace_anyway, id="replaces a job that still waits"),
        pytest.param(Adoption, "making", lambda *_: [], id="ignores earlier runs"),
    ],
)
def test_a_broken_engine_is_caught(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    promises = "two live|outcome|without proof|while its command runs|does not end|orphan"

    with pytest.raises(AssertionError, match=rf"^seed \d+: .*({promises})"):
        play_many(SEEDS)
