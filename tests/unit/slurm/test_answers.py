"""squeue and sacct: captured rows, and wordings that were only read from SLURM's source."""

import time

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import SlurmStatus
from snakemake_executor_plugin_oomaware.slurm.answers import (
    ENDED,
    is_held,
    lasting_reason,
    may_wait_long,
    parse_sacct,
    parse_squeue,
)
from tests.unit.captured import captured, each_version

STATES = {
    "1": "PREEMPTED",
    "2": "COMPLETED",
    "3": "FAILED",
    "4": "FAILED",
    "5": "OUT_OF_MEMORY",
    "6": "CANCELLED",
    "7": "RUNNING",
    "12": "NODE_FAIL",
    "13": "TIMEOUT",
    "14_0": "RUNNING",
    **dict.fromkeys(["8", "9", "11", "10_0", "10_1", "10_3", "14_1", "14_3"], "PENDING"),
}


def rows(version, command):
    text = f"Welcome to node 7 | 3 users\n{captured(version, command)}"
    found = parse_squeue(text) if command == "squeue" else parse_sacct(text, 0)
    return {row.slurm_id: row for row in found}


@each_version
@pytest.mark.parametrize("command", ["squeue", "sacct"])
def test_captured_rows(version, command):
    jobs = rows(version, command)

    assert {slurm_id: row.state for slurm_id, row in jobs.items()} == STATES
    assert [jobs[each].exit_code for each in "2345"] == [0, 3, 87, None]
    assert [jobs[each].step_oom for each in "234"] == [False, False, True]
    assert (jobs["7"].mem_mb, jobs["7"].runtime, jobs["7"].nodes) == (2048, 5, "n1")
    assert (jobs["9"].runtime, jobs["9"].nodes) == (120, "")
    assert jobs["14_0"].raw_id == "15"


@each_version
def test_what_only_squeue_tells(version):
    jobs = rows(version, "squeue")

    def those(test):
        return {row.name for row in jobs.values() if test(row)}

    assert those(lambda row: row.preempted) == {"preempted"}
    assert those(lambda row: row.restarts) == {"requeued"}
    assert those(is_held) == {"held", "requeued"}
    assert those(lasting_reason) == {"hopeless"}
    assert (jobs["7"].name, jobs["7"].cluster) == ("running|odd", "lab")


@each_version
def test_sacct_names_who_cancelled_and_leaves_out_older_jobs_with_the_same_id(version):
    assert rows(version, "sacct")["6"].reason == "by 1000"
    new_year = time.mktime((2027, 1, 1, 0, 0, 0, 0, 0, -1))
    assert parse_sacct(captured(version, "sacct"), submitted_after=new_year) == []


@pytest.mark.parametrize(
    "state",
    [
        *("SUSPENDED", "COMPLETING", "STAGE_OUT", "CONFIGURING", "EXPEDITING", "RESIZING"),
        *("REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "SPECIAL_EXIT", "STOPPED", "REVOKED"),
        *("RESV_DEL_HOLD", "SIGNALING", "?"),
    ],
)
def test_states_read_from_source_that_are_no_end(state):
    [row] = parse_squeue(f"5|5|{state}|None|0:0|0:0|0|N/A|n1||UNLIMITED|1-02:03:04|p|c|name|")

    assert (row.state, row.runtime, row.elapsed_s) == (state, None, 93784)
    assert row.state not in ENDED
    assert is_held(row) == (state in ("REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"))


REASONS = {
    is_held: (
        *("JobHeldAdmin", "JobHoldMaxRequeue", "ReservationDeleted", "launch failed requeued held"),
        *("job requeued in special exit state", "launch failure limit exceeded requeued held"),
        "user env retrieval failed requeued held",
    ),
    lasting_reason: (
        *("DependencyNeverSatisfied", "PartitionConfig", "MaxMemPerLimit", "BadConstraints"),
        *("InvalidAccount", "InvalidQOS", "QOSNotAllowed", "AccountNotAllowed", "QOSMinGRES"),
        *("QOSMaxMemoryPerJob", "AssocMaxMemPerJob", "QOSMaxWallDurationPerJobLimit"),
        "QOSMaxMemoryPerNode",
        "Job's QOS not permitted to use this partition (vip allows short not normal)",
        "Job's account not permitted to use this partition (vip denies lab including lab)",
    ),
    may_wait_long: ("PartitionNodeLimit", "PartitionDown", "ReqNodeNotAvail, UnavailableNodes:n1"),
    None: ("Priority", "Resources", "QOSGrpMemLimit", "QOSMaxMemoryPerUser", "AssocMaxJobsLimit"),
}


@pytest.mark.parametrize(
    ("kind", "reason"), [(kind, reason) for kind in REASONS for reason in REASONS[kind]]
)
def test_pending_reasons_read_from_source(kind, reason):
    status = SlurmStatus("1", "PENDING", reason)

    assert {test for test in REASONS if test and test(status)} == {kind} - {None}


@pytest.mark.parametrize(
    ("state", "used", "ran_out"),
    [
        ("CANCELLED by 0", "258684K", True),
        ("CANCELLED by 0", "1652K", False),
        ("CANCELLED by 1000", "258684K", False),
        ("COMPLETED", "258684K", False),
    ],
)
def test_a_step_ran_out_if_root_cancelled_it_above_its_limit(state, used, ran_out):
    rows = (
        "1|1|COMPLETED|0:0|0:9|n1|cpu=1,mem=400M,node=1|||p|Unknown|\n"
        f"1.0|1.0|{state}|0:9||n1|cpu=1,mem=200M,node=1||||Unknown|cpu=00:00:00,mem={used},vmem=9G"
    )

    assert [each.step_oom for each in parse_sacct(rows, 0)] == [ran_out]


def test_a_range_of_tasks_with_a_step_read_from_source():
    row = "7_[0-4:2,9%2]|7|CANCELLED by 0|0:0|0:0|None assigned|mem=3G,node=2|||p|Unknown|"

    found = [(each.slurm_id, each.mem_mb) for each in parse_sacct(row, 0)]

    assert found == [(f"7_{task}", 1536) for task in (0, 2, 4, 9)]


@pytest.mark.parametrize("range_first", [False, True])
def test_a_tasks_own_row_beats_the_range_of_its_cancelled_array(range_first):
    """Captured on SLURM 26.05, less the TRES."""
    own = [
        "9_0|10|COMPLETED|0:0|1:0|n1||00:01:00|00:00:02|small|2026-12-30T11:11:41|",
        "9_0.1|10.1|OUT_OF_MEMORY|0:125||n1|||00:00:00||2026-12-30T11:11:42|",
    ]
    rest = (
        "9_[0-3%3]|9|CANCELLED by 1000|0:0|0:0|None assigned||00:01:00|00:00:00|small|"
        "2026-12-30T11:11:41|"
    )

    rows = parse_sacct("\n".join([rest, *own] if range_first else [*own, rest]), 0)

    ends = {row.slurm_id: (row.state, row.step_oom) for row in rows}
    assert (ends["9_0"], ends["9_3"]) == (("COMPLETED", True), ("CANCELLED", False))
