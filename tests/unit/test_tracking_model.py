"""One outcome per attempt, never two live copies, no success without proof, and an end."""

import pytest

from snakemake_executor_plugin_oomaware.jobstep.spool import Spool
from snakemake_executor_plugin_oomaware.model.attempts import SlurmStatus
from snakemake_executor_plugin_oomaware.tracking import inheritance, moves, poller, tracker
from tests.unit.simulation import play_many

SEEDS = range(300)


def test_every_promise_is_kept():
    seen = play_many(SEEDS)

    causes = ("success", "failed", "oom", "timeout", "preempted", "node_fail", "cancelled", "lost")
    assert {f"outcome: {cause}" for cause in causes} | {"adopted", "Ctrl-C"} <= seen.keys()


def completed(attempt, *_):
    return SlurmStatus(attempt.entry.slurm_id, "COMPLETED", exit_code=0)


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        pytest.param(poller, "_explain_absence", completed, id="absent means completed"),
        pytest.param(Spool, "withdraw", lambda *_: True, id="assumes that it has not started"),
        pytest.param(moves, "ENDED", moves.ENDED | {"?"}, id="unknown means ended"),
        pytest.param(moves, "ENDED", moves.ENDED | {"COMPLETING"}, id="completing means ended"),
        pytest.param(moves, "is_hopeless", lambda _: False, id="waits for a hopeless job"),
        pytest.param(tracker.Tracker, "_still_beats", lambda *_: False, id="ignores pulses"),
        pytest.param(tracker.Tracker, "_drop", lambda *_: None, id="keeps ended attempts"),
        pytest.param(inheritance.Inheritance, "making", lambda *_: [], id="ignores earlier runs"),
    ],
)
def test_a_broken_tracker_is_caught(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    promises = "two live|two outcomes|without proof|while its command runs|does not end|orphan"

    with pytest.raises(AssertionError, match=rf"^seed \d+: .*({promises})"):
        play_many(SEEDS)
