"""From SLURM's messages, its states and the Verdict to a cause."""

import pytest

from snakemake_executor_plugin_oomaware.engine.causes import Evidence, diagnose
from snakemake_executor_plugin_oomaware.jobstep.spool import EXIT_OOM, Pulse, Verdict
from snakemake_executor_plugin_oomaware.model.attempts import Cause, SlurmStatus
from snakemake_executor_plugin_oomaware.slurm.answers import (
    ENDED,
    STEP_KILLED,
    LogMessages,
    parse_messages,
    parse_sacct,
    parse_squeue,
)
from tests.unit.captured import captured, each_version

CAUSES = {
    "1": "preempted",
    "2": "success",
    "3": "failed",
    "4": "oom",
    "5": "oom",
    "6": "cancelled",
    "12": "node_fail",
    "13": "timeout",
}
KILL = LogMessages(kernel_kill="Detected 1 oom_kill event")
OWN_STEPS = Verdict(Pulse("7"), 0, kernel_quiet=True, check_steps=True)
STEP_GOT_SIGKILL = SlurmStatus("7", "COMPLETED", STEP_KILLED, exit_code=0)
NODE_LOST = Verdict(Pulse("7"), 1, terminated=True, node_failure="Node failure on n1")


def verdict(exit_code=0, **facts):
    return Verdict(Pulse("7"), exit_code, **facts)


def status(state, exit_code=0, **facts):
    return SlurmStatus("7", state, exit_code=exit_code, **facts)


@each_version
def test_a_captured_row_alone_gives_the_cause(version):
    queue = parse_squeue(captured(version, "squeue"))
    for rows in (queue, parse_sacct(captured(version, "sacct"), 0)):
        ended = (row for row in rows if row.state in ENDED)
        assert {row.slurm_id: diagnose(Evidence(status=row)).cause for row in ended} == CAUSES


@each_version
def test_a_captured_log_alone_gives_the_cause_of_its_own_job_only(version):
    log = captured(version, "logs")

    found = {job: diagnose(Evidence(messages=parse_messages(log, [job]))).cause for job in CAUSES}

    assert found == {**CAUSES, "2": "lost", "3": "lost"}


@each_version
def test_captured_kills_by_overmemorykill_are_oom_whatever_the_state(version):
    log = captured(version, "overmemorykill-logs")
    rows = parse_squeue(captured(version, "overmemorykill-squeue"))

    causes = [diagnose(Evidence(None, row, parse_messages(log, [row.slurm_id]))) for row in rows]

    assert [outcome.cause for outcome in causes] == ["oom", "oom"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("*** JOB 7 ON n1 CANCELLED AT T DUE to SIGNAL Terminated ***", "cancelled"),
        ("*** JOB 7 ON n1 CANCELLED AT T DUE TO TIME LIMIT ***", "timeout"),
        ("*** STEP 7.0 ON n1 CANCELLED AT T DUE TO TASK FAILURE ***", "lost"),
        ("Detected 2 oom_kill events in StepId=7.0. Some of the step tasks have been", "oom"),
        ("Detected 2 oom_kill events in StepId=77.0. Some of the step tasks have been", "lost"),
        ("StepId=7.0 exceeded virtual memory limit (9 > 8), being killed", "oom"),
    ],
)
def test_newer_messages_read_from_source(line, cause):
    messages = parse_messages(f"[2026-01-02T03:04:05.678] error: {line}\n", ["7", ""])

    assert diagnose(Evidence(messages=messages)).cause == cause


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [
        (Evidence(), Cause.LOST),
        (Evidence(verdict()), Cause.SUCCESS),
        (Evidence(status=status("BRAND_NEW")), Cause.FAILED),
        (Evidence(status=status("COMPLETED", None)), Cause.FAILED),
        (Evidence(status=status("COMPLETED"), unstarted=True), Cause.FAILED),
        (Evidence(status=status("BOOT_FAIL")), Cause.NODE_FAIL),
        (Evidence(status=status("DEADLINE")), Cause.FAILED),
        (Evidence(status=status("FAILED", 137)), Cause.FAILED),
        (Evidence(status=status("FAILED", EXIT_OOM)), Cause.OOM),
        (Evidence(verdict(1), status("COMPLETED")), Cause.FAILED),
        (Evidence(verdict(terminated=True), status("COMPLETED")), Cause.FAILED),
        (Evidence(verdict(terminated=True), status("FAILED", preempted=True)), Cause.PREEMPTED),
        (Evidence(verdict(), status("COMPLETED", step_oom=True)), Cause.OOM),
        (Evidence(verdict(), status("COMPLETED"), KILL, ignore_oom=True), Cause.SUCCESS),
        (Evidence(verdict(1, kernel_quiet=True), status("FAILED"), KILL), Cause.FAILED),
        (Evidence(verdict(conclusive=True), status("CANCELLED")), Cause.SUCCESS),
        (Evidence(None, status("TIMEOUT"), KILL), Cause.OOM),
        (Evidence(None, status("CANCELLED"), KILL), Cause.CANCELLED),
        (Evidence(verdict(1, terminated=True), requeued=True), Cause.PREEMPTED),
        (Evidence(requeued=True, reported=True), Cause.NODE_FAIL),
        (Evidence(requeued=True), Cause.PREEMPTED),
        (Evidence(None, SlurmStatus("1", "COMPLETED", exit_code=0), packed=True), Cause.LOST),
        (Evidence(verdict(1, terminated=True), status("TIMEOUT"), packed=True), Cause.PREEMPTED),
        (Evidence(verdict(1, timed_out=True), packed=True), Cause.TIMEOUT),
        (Evidence(verdict(87, oom="the counter", node_oom=True)), Cause.NODE_FAIL),
        (Evidence(verdict(1), requeued=True), Cause.FAILED),
        (Evidence(messages=KILL, requeued=True), Cause.OOM),
        (Evidence(OWN_STEPS, status("COMPLETED")), Cause.SUCCESS),
        (Evidence(OWN_STEPS, status("COMPLETED", step_oom=True)), Cause.OOM),
        (Evidence(OWN_STEPS, status("COMPLETED", step_oom=True), ignore_oom=True), Cause.SUCCESS),
        (Evidence(OWN_STEPS, STEP_GOT_SIGKILL), Cause.OOM),
        (Evidence(OWN_STEPS, STEP_GOT_SIGKILL, ignore_oom=True), Cause.SUCCESS),
        (Evidence(OWN_STEPS, STEP_GOT_SIGKILL, packed=True), Cause.PREEMPTED),
        (Evidence(verdict(), STEP_GOT_SIGKILL), Cause.SUCCESS),
        (Evidence(NODE_LOST, requeued=True), Cause.NODE_FAIL),
        (Evidence(NODE_LOST, status("NODE_FAIL"), packed=True), Cause.NODE_FAIL),
        (Evidence(NODE_LOST, status("FAILED", 1)), Cause.FAILED),
    ],
)
def test_how_evidence_is_weighed(evidence, cause):
    assert diagnose(evidence).cause == cause
