"""The real engine in scenes that the random simulation does not stage, one step at a time."""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from snakemake_executor_plugin_oomaware import Executor
from snakemake_executor_plugin_oomaware.engine import pool
from snakemake_executor_plugin_oomaware.engine.states import JobState
from snakemake_executor_plugin_oomaware.jobstep.spool import Pulse
from snakemake_executor_plugin_oomaware.model.job import Retries
from snakemake_executor_plugin_oomaware.slurm.sbatch import Refusal, Trouble
from tests.unit.engine.stage import OOM, Stage, spec


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path)


@pytest.fixture
def lines(stage, monkeypatch):
    """The jobs are known to be very short, and stay in their line however long one takes."""
    stage.remember("work", seconds=0.1)
    monkeypatch.setattr(pool, "_OVERDUE_S", math.inf)


def test_a_scout_that_snakemake_does_not_hand_back_is_replaced(stage):
    """Held jobs may fill --jobs, and after SIGTERM or another job's failure nothing is retried."""
    stage.begin(scouts=1)
    jobs = stage.add(spec("a"), spec("b"), spec("c"))
    stage.wait()
    stage.finish("1", **OOM)

    stage.wait(30)

    assert sorted(job.state.name for job in jobs) == ["ATTEMPTING", "HELD", "RETRYING"]


def test_a_scout_that_is_handed_back_stays_the_only_one(stage):
    stage.begin(scouts=1)
    jobs = stage.add(spec("a"), spec("b"))
    stage.wait()
    stage.finish("1", **OOM)
    stage.wait(1)

    stage.engine.retry(next(job for job in jobs if job.state is JobState.RETRYING))
    stage.wait(30)

    assert sorted(job.state.name for job in jobs) == ["ATTEMPTING", "HELD"]


def test_a_job_stops_waiting_for_an_old_group_that_another_job_has_withdrawn(stage):
    stage.begin()
    stage.add(spec("ab"))
    stage.wait()
    stage.begin()
    unchanged, _ = stage.add(spec("ax"), spec("b", b="edited"))
    stage.wait_until(lambda: len(stage.jobs) > 1)
    stage.finish(max(stage.jobs))

    stage.wait(60)

    assert stage.cancelled == ["1"]
    assert unchanged.state is JobState.ATTEMPTING


def test_an_adopted_group_that_also_serves_another_job_keeps_its_ticket(stage):
    stage.begin()
    stage.add(spec("ab"))
    stage.wait()
    stage.begin()
    adopter, other, *_ = stage.add(*map(spec, "abcde"))
    stage.wait(10)

    stage.finish("2_0", **OOM)
    stage.finish("2_1", **OOM)
    stage.wait(30)

    assert (adopter.state, other.state) == (JobState.ATTEMPTING, JobState.BLOCKED)
    assert stage.cancelled == ["2_2", "2_3"]  # with the array's spare task
    assert stage.jobs["1"].request.node_mem_mb == 300 < stage.jobs["3"].request.node_mem_mb


@pytest.mark.usefixtures("lines")
def test_what_a_pack_made_before_this_run_began_is_no_success_of_this_run(stage):
    """Snakemake has seen those outputs and wants them made again, as with --forcerun."""
    stage.begin(pack="10m")
    stage.add(spec("a"), spec("b"))
    stage.wait()
    stage.finish("1", 0)
    stage.claim("1", 1)
    stage.now += 5
    stage.begin(pack="10m")

    again, adopted = stage.add(spec("a"), spec("b"))
    stage.wait(10)

    assert (again.state, again.attempt.entry.slurm_id) == (JobState.ATTEMPTING, "2")
    assert (adopted.state, adopted.attempt.entry.slurm_id) == (JobState.ATTEMPTING, "1")


@pytest.mark.usefixtures("lines")
def test_an_old_packs_id_is_not_cancelled_unless_slurm_has_confirmed_it(stage):
    stage.begin(pack="10m")
    stage.add(spec("a"), spec("b"))
    stage.wait()
    stage.finish("1", 0)
    stage.claim("1", 1)
    stage.jobs["1"].become("RUNNING", name="another job by now")
    stage.begin(pack="10m")

    stage.add(spec("b", b="edited"))
    stage.wait(100)

    assert stage.cancelled == []


@pytest.mark.parametrize("state", ["FAILED", "CANCELLED"])
@pytest.mark.usefixtures("lines")
def test_a_kill_of_the_pack_counts_against_no_job_before_or_after(stage, state):
    """Without a cgroup, SLURM's line in the pack's log is all that shows a kill."""
    stage.begin(pack="10m")
    first, _, last = stage.add(*map(spec, "abc"))
    stage.wait()
    stage.finish("1", 0)
    stage.claim("1", 1)
    Path(first.attempt.allocation.log).write_text("Job 1 exceeded memory limit (400 > 300)")
    stage.jobs["1"].become(state)

    stage.wait(60)

    assert stage.outcomes() == [("a", "success"), ("b", "oom")]
    assert (last.attempt.entry.slurm_id, last.plan.attempt) == ("2", 1)


@pytest.mark.usefixtures("lines")
def test_scancel_ends_a_packs_waiting_jobs_also_if_the_work_dies_before_the_companion_hears(stage):
    stage.begin(pack="10m")
    stage.add(spec("a"), spec("b"))
    stage.wait()
    stage.finish("1", 0, exit_code=1, terminated=True, conclusive=False)
    stage.finish("1", exit_code=1, conclusive=False)
    stage.jobs["1"].become("CANCELLED")

    stage.wait(60)

    assert stage.outcomes() == [("a", "cancelled"), ("b", "cancelled")]


@pytest.mark.usefixtures("lines")
def test_a_step_that_ran_out_is_not_blamed_on_the_packs_next_job(stage):
    stage.begin(pack="10m")
    stage.add(spec("a"), spec("b"))
    stage.wait()
    stage.claim("1", 0)
    stage.jobs["1"].become("RUNNING", step_oom=True)
    stage.wait_until(lambda: stage.cancelled)
    stage.claim("1", 1)
    stage.jobs["1"].become("CANCELLED")

    stage.wait(60)

    assert stage.outcomes() == [("a", "oom")]


@pytest.mark.parametrize(("node_oom", "cause"), [(False, "oom"), (True, "node_fail")])
def test_a_poll_between_a_steps_end_and_its_verdict_hides_nothing(stage, node_oom, cause):
    stage.begin()
    stage.add(spec("a"))
    stage.wait()
    stage.claim("1")
    stage.jobs["1"].become("RUNNING", step_oom=True)
    stage.wait_until(lambda: stage.cancelled)
    stage.finish("1", **OOM, node_oom=node_oom, terminated=True, conclusive=False)
    stage.jobs["1"].become("CANCELLED")

    stage.wait(60)

    [record] = stage.records()
    assert (record.outcome, OOM["oom"] in record.evidence) == (cause, True)


@pytest.mark.usefixtures("lines")
def test_a_pack_that_reports_between_two_jobs_is_alive_whatever_slurm_says(stage):
    stage.begin(pack="10m")
    stage.add(spec("a"), spec("b"))
    stage.wait()
    stage.finish("1", 0)
    pack = stage.jobs.pop("1")

    for _ in range(10):
        pack.spool.write_pulse(pack.token, Pulse("1", heard=stage.now))
        stage.wait(20)

    assert stage.jobs == {}


def test_a_failure_counts_although_a_stuck_duplicate_of_its_job_was_cancelled(stage):
    stage.begin()
    [job] = stage.add(spec("a"))
    stage.wait()
    stuck = stage.jobs["1"]
    stage.jobs["9"] = replace(stuck, status=replace(stuck.status, slurm_id="9"))
    stage.claim("9")
    stuck.become("PENDING", reason="DependencyNeverSatisfied")
    stage.wait_until(lambda: stage.cancelled)

    stage.finish("9", exit_code=1, conclusive=False)
    stage.wait(30)

    assert stage.cancelled == ["1"]
    assert (job.state, stage.outcomes()) == (JobState.RETRYING, [("a", "failed")])


def test_a_success_that_slurm_requeues_is_one_success(stage):
    """A network file system may still show the claim that the job has given up."""
    stage.begin()
    [job] = stage.add(spec("a"))
    stage.wait()
    stage.finish("1", conclusive=False, release=False)
    stage.jobs["1"].become("PENDING", restarts=1)
    stage.wait(10)
    stage.jobs["1"].spool.release(stage.jobs["1"].token, "1")

    stage.wait(30)

    assert (job.state, stage.outcomes()) == (JobState.DONE, [("a", "success")])
    assert stage.cancelled == ["1"]


def test_a_job_that_was_with_sbatch_when_its_siblings_ran_out_is_resized_after_all(stage):
    stage.begin()
    stage.add(spec("a"), spec("b"))
    stage.wait()
    stage.slow = True
    stage.add(spec("c"))
    stage.wait()
    stage.finish("1", **OOM)
    stage.finish("2", **OOM)
    stage.wait()

    stage.answer()
    stage.wait(30)

    assert stage.cancelled == ["3"]
    assert stage.jobs["4"].request.node_mem_mb > 300


def test_when_a_refused_size_cannot_be_taken_back_the_error_says_so(stage):
    stage.refuses = lambda request: request.node_mem_mb > 300
    stage.begin()
    [job] = stage.add(spec("a"))
    stage.wait()
    stage.finish("1", **OOM)
    stage.wait()

    stage.engine.retry(job)
    stage.wait(60)

    assert job.state is JobState.FAILED
    assert "Not on this site" in stage.said[-1]
    assert "its memory can't grow" in stage.said[-1]


@pytest.mark.parametrize("remade_by_a_job", [False, True])
def test_a_deleted_journal_is_made_again_whole_whoever_writes_first(stage, remade_by_a_job):
    stage.begin()
    stage.add(spec("a"))
    stage.wait()
    stage.claim("1")
    shutil.rmtree(stage.files.journal.spool.folder)
    if remade_by_a_job:
        stage.files.journal.spool.create()

    stage.add(spec("b"))
    stage.wait(10)

    entries = stage.files.journal.open_entries()
    assert sorted((entry.outputs, entry.slurm_id) for entry in entries) == [
        (("a",), "1"),
        (("b",), "2"),
    ]
    assert sum("is made again" in line for line in stage.said) == 1


@pytest.mark.parametrize(
    ("raised", "cancels"), [(KeyboardInterrupt, True), (SystemExit, False), (OSError, False)]
)
def test_only_ctrl_c_cancels_the_jobs(raised, cancels):
    closed = []
    session = SimpleNamespace(close=lambda interrupted: closed.append(interrupted))

    try:
        raise raised
    except raised:
        Executor.cancel(SimpleNamespace(_session=session))

    assert closed == [cancels]


def test_requeued_jobs_do_not_each_list_the_spool(stage, monkeypatch):
    stage.begin()
    stage.add(*(spec(chr(0x100 + number)) for number in range(200)))
    stage.wait()
    for slurm_id, job in stage.jobs.items():
        stage.claim(slurm_id)
        job.become("PENDING", restarts=1)
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))

    stage.wait(60)

    assert len(listed) < 100
    assert len(stage.outcomes()) == 200


@pytest.mark.parametrize("seen_by_the_first", [True, False])
def test_a_successor_goes_on_with_the_count_of_attempts(stage, seen_by_the_first):
    sizes = []
    for number in "123":
        stage.begin(submitted=True, learn="off")
        stage.add(spec("a"))
        stage.wait(10)
        sizes.append(stage.jobs[number].request.node_mem_mb)
        stage.finish(number, **OOM)
        stage.wait(seen_by_the_first)

    stage.begin(submitted=True)
    [job] = stage.add(spec("a"))
    stage.wait(10)

    assert (sizes, len(stage.jobs), job.state) == ([300, 600, 1200], 3, JobState.FAILED)
    assert "That was its last attempt" in stage.said[-1]


def test_a_resumed_run_goes_on_with_the_count_of_oom_retries(stage):
    wanted = replace(spec("a"), retries=Retries(usual=0, after_oom=1))
    stage.begin()
    [job] = stage.add(wanted)
    stage.wait()
    stage.finish("1", **OOM)
    stage.wait()
    stage.engine.retry(job)
    stage.wait()
    stage.claim("2")

    stage.begin()
    [job] = stage.add(wanted)
    stage.wait()
    stage.finish("2", **OOM)
    stage.wait()

    assert job.state is JobState.FAILED
    assert [record.attempt for record in stage.records()] == [1, 2]


@pytest.mark.parametrize("cancel", [True, False])
def test_a_run_that_is_stopping_submits_nothing_wherever_it_waited(stage, cancel):
    stage.begin(scouts=1)
    scout, held, retried = stage.add(spec("a"), spec("b"), spec("c", rule="other"))
    stage.wait()
    stage.finish("2", **OOM)
    stage.wait()
    stage.submit = lambda *_: Refusal(Trouble.TOO_MANY, "QOSMaxSubmitJobPerUserLimit")
    [limited] = stage.add(spec("d", rule="third"))
    stage.wait()
    stage.engine.retry(retried)
    del stage.submit

    stage.engine.drain(cancel=cancel)
    stage.wait(60)

    assert [*stage.jobs] == ["1", "2"]
    assert {job.state for job in (held, retried, limited)} == {JobState.FAILED}
    assert (scout.state is JobState.FAILED, stage.cancelled) == (cancel, ["1"] * cancel)
