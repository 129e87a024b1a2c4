"""Advice fits the cause. The evidence comes from the code that writes it, or from SLURM."""

import json
from dataclasses import replace

import pytest

from snakemake_executor_plugin_oomaware.engine.causes import Evidence, diagnose
from snakemake_executor_plugin_oomaware.engine.messages import describe_failure
from snakemake_executor_plugin_oomaware.jobstep import supervisor
from snakemake_executor_plugin_oomaware.jobstep.spool import FORMAT, Pulse, Spool, Verdict
from snakemake_executor_plugin_oomaware.model import advice
from snakemake_executor_plugin_oomaware.model.advice import what_next
from snakemake_executor_plugin_oomaware.model.attempts import Cause, SlurmStatus
from tests.unit.engine.stage import Stage, spec
from tests.unit.made_up_history import attempt

POLICY = (
    "Batch job submission failed: Job violates accounting/QOS policy "
    "(job submit limit, user's size and/or time limits)"
)


def exited(**how):
    return Evidence(Verdict(Pulse("7"), 1, **how))


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        (exited(rule_exit_codes=(1,)), "Fix what the log shows"),
        (exited(rule_exit_codes=(126,)), "can't execute"),
        (exited(rule_exit_codes=(127,)), "can't find"),
        (exited(terminated=True), "Something other than this run"),
        (exited(start_error=str(FileNotFoundError(2, "No such file", "/x"))), "use that path"),
        (exited(start_error=supervisor._NO_SRUN), "Then run Snakemake again"),
        (Evidence(status=SlurmStatus("7", "FAILED"), unstarted=True), "the nodes can see"),
        (Evidence(status=SlurmStatus("7", "DEADLINE"), unstarted=True), "--deadline"),
        (Evidence(status=SlurmStatus("7", "PREEMPTED")), "not preempted"),
        (Evidence(status=SlurmStatus("7", "NODE_FAIL")), "node keeps failing"),
        (Evidence(), "quota"),
    ],
)
def test_after_an_attempt(evidence, expected):
    found = diagnose(evidence)
    record = attempt(outcome=found.cause, evidence=found.evidence, slurm_id="7", gave_up=True)
    assert expected in what_next(record) and expected in describe_failure(record)


@pytest.mark.parametrize(
    ("ticket", "expected"),
    [(json.dumps({"format": FORMAT + 1}), "Then run Snakemake again"), ("{", "use that path")],
)
def test_after_a_ticket_that_the_node_cannot_read(ticket, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    spool = Spool(str(tmp_path))
    spool.create()
    (tmp_path / "tickets/a").write_text(ticket)
    supervisor.claim(spool, "a")
    found = diagnose(Evidence(spool.verdict("a", 0)))
    assert expected in what_next(attempt(outcome=found.cause, evidence=found.evidence))


def test_after_requeues_of_a_job_that_never_started(tmp_path):
    stage = Stage(tmp_path)
    stage.begin()
    stage.add(spec("a"))
    stage.wait()
    stage.jobs["1"].become("PENDING", restarts=5)
    stage.wait_until(lambda: ("a", Cause.FAILED) in stage.outcomes())
    assert "nodes could not start it" in what_next(replace(stage.records()[-1], gave_up=True))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("Invalid account or account/partition combination specified", "slurm_account"),
        ("Invalid qos specification", "Set the resource qos to"),
        ("invalid partition specified: mem; Invalid partition name specified", "slurm_partition"),
        ("Invalid feature specification", "constraint"),
        ("Invalid generic resource (gres) specification", "gpu_model"),
        ("Requested reservation is invalid", "reservation of yours"),
        ("sbatch: unrecognized option '--mem-per-moon'", "slurm_extra"),
        ("Job dependency problem", "slurm_extra"),
        (f"AssocGrpCPUMinutesLimit; {POLICY}", "budget"),
        (f"QOSMaxWallDurationPerJobLimit; {POLICY}", "rule's resources"),
        ("Memory required by task is not available", "rule's resources"),
        ("Requested node configuration is not available", "rule's resources"),
        ("You are no member of a project", "admins"),
        (f"{advice.NO_LOG_FOLDER}: /mem/reservation (Permission denied)", "--oomaware-logdir"),
        (f"{advice.NO_ORDERS} to /x (Disk quota exceeded)", "quota"),
        (f"{advice.BAD_RESOURCES}: bad resource runtime='soon'", "that resource"),
        (f"{advice.CANNOT_LAUNCH}: KeyError 'memory'", "that error"),
    ],
)
def test_after_a_refusal_resources_are_blamed_only_for_a_size(words, expected):
    said = what_next(attempt(outcome=Cause.FAILED, evidence=words, wall_s=None, gave_up=True))
    assert expected in said
    assert ("rule's resources" in said) == (expected == "rule's resources")


def test_a_job_that_would_pend_for_ever_has_no_log_to_look_at():
    why = f"{advice.NEVER_STARTS}, with the reason PartitionTimeLimit: it asks for 90 min"
    record = attempt(outcome=Cause.FAILED, evidence=why, slurm_id="7", gave_up=True)
    assert "rule's resources" in what_next(record)


@pytest.mark.parametrize(
    ("cause", "gave_up", "advised"),
    [(Cause.GPU_OOM, True, True), (Cause.GPU_OOM, False, False), (Cause.OOM, True, False)],
)
def test_nothing_is_added_to_a_retry_or_to_what_sizing_says(cause, gave_up, advised):
    said = what_next(attempt(outcome=cause, gave_up=gave_up, next_step="So it goes."))
    assert said.endswith("So it goes.") and (said != "So it goes.") == advised
