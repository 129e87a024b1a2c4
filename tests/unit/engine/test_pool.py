"""Which job goes into which pack, with the real engine."""

from dataclasses import replace

import pytest

from snakemake_executor_plugin_oomaware.engine.cancelling import cancel_runs
from snakemake_executor_plugin_oomaware.engine.states import JobState
from snakemake_executor_plugin_oomaware.jobstep.spool import Pulse, Verdict
from snakemake_executor_plugin_oomaware.model.job import Declared, OomOptions, Request
from snakemake_executor_plugin_oomaware.store.packs import read_packs
from snakemake_executor_plugin_oomaware.store.runs import state_dir
from tests.unit.engine.stage import OOM, Stage, spec

USUAL = OomOptions()


def job(name, rule=None, after="", oom=USUAL, **request):
    """Of a rule of its own by default, and with no runtime."""
    plain = spec(name, rule or name)
    declared = Declared(Request(**{"node_mem_mb": 1000} | request), oom)
    return replace(
        plain,
        declared=dict.fromkeys(plain.declared, declared),
        inputs=dict.fromkeys(after, 0.0),
        definitions={name: ""},
        outputs=(name,),
    )


def places(*jobs):
    return [each.attempt.entry.slurm_id for each in jobs]


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path)


@pytest.fixture
def idle(stage):
    """Pack 1 has 1000 MB and 10 minutes, and has just finished the job `a`."""
    stage.begin(pack="10m")
    stage.add(job("a"))
    stage.wait()
    stage.finish("1", 0)
    stage.wait(1)
    return stage


@pytest.mark.parametrize(
    ("asked", "fits"),
    [
        ({}, True),
        ({"node_mem_mb": 800}, True),
        ({"node_mem_mb": 799}, False),
        ({"node_mem_mb": 1001}, False),
        ({"node_mem_mb": None}, False),
        ({"node_mem_mb": 900, "oom": OomOptions(max_mem_mb=950)}, False),
        ({"runtime": 9}, True),
        ({"runtime": 10}, False),
        ({"cpus_per_task": 2}, False),
        ({"partition": "other"}, False),
        ({"account": "other"}, False),
        ({"qos": "other"}, False),
        ({"gpus": 1}, False),
        ({"constraint": "other"}, False),
        ({"extra": ("--nice=5",)}, False),
    ],
    ids=str,
)
def test_an_idle_pack_takes_a_job_of_another_rule_if_it_fits(idle, asked, fits):
    [other] = idle.add(job("b", **asked))
    idle.wait()

    assert places(other) == ["1" if fits else "2"]


def test_a_job_is_told_the_memory_that_it_has_and_grows_from_that(idle):
    [smaller] = idle.add(job("b", node_mem_mb=800))
    idle.wait(1)
    assert idle.jobs["1"].spool.ticket(smaller.attempt.entry.token).mem_mb == 1000

    idle.finish("1", 1, **OOM)
    idle.wait(1)

    killed = idle.records()[-1]
    assert (killed.asked_mb, killed.mem_mb, smaller.plan.request.node_mem_mb) == (800, 1000, 2000)


def test_a_pack_with_under_half_of_its_time_left_takes_no_job_on_a_guess(idle):
    idle.now += 300
    guessed, short = idle.add(job("b"), job("c", runtime=4))
    idle.wait()

    assert places(guessed, short) == ["2", "1"]


def test_a_pack_prefers_the_job_that_its_last_one_made_ready(stage):
    stage.begin(pack="10m")
    *_, waiting = stage.add(job("a"), job("b"), job("c"))
    stage.wait()
    stage.finish("1_0", 0)
    stage.finish("1_1", 0)
    handed_over = list(stage.engine.step())
    for event in handed_over:
        stage.engine.accepted(event.job)

    stranger, after_b, after_a = stage.add(job("x"), job("y", after="b"), job("z", after="a"))
    stage.wait()

    assert places(after_a, after_b, waiting, stranger) == ["1_0", "1_1", "1_2", "2"]


def test_an_idle_pack_takes_jobs_out_of_the_queue_and_their_packs_are_cancelled_together(stage):
    stage.begin(pack="10m")
    jobs = stage.add(*map(job, "abc"))
    stage.wait()

    stage.finish("1_0", 0)
    stage.wait()
    assert (places(*jobs), stage.cancelled) == (["1_0", "1_1", "1_0"], [])

    stage.finish("1_0", 1)
    stage.wait()
    assert (places(*jobs), stage.cancelled[:2]) == (["1_0"] * 3, ["1_1", "1_2"])


def test_a_queued_job_is_taken_if_its_rule_has_since_proved_short_enough(stage):
    stage.begin(pack="10m")
    jobs = stage.add(job("a", "work", runtime=9), job("b", "work", runtime=9))
    stage.wait()
    stage.claim("1", 0)
    jobs[0].attempt.allocation.started = stage.now - 300

    stage.finish("1", 0)
    stage.wait()

    assert places(*jobs) == ["1", "1"]


def test_an_emptied_pack_keeps_its_place_in_the_queue_for_a_new_job_until_the_run_ends(stage):
    stage.begin(pack="10m")
    stage.add(*map(job, "abcd"))
    stage.wait()
    for member in (0, 1):
        stage.finish("1_0", member)
        stage.wait()

    [new] = stage.add(job("e"))
    stage.wait()
    assert places(new) == ["1_3"]

    list(stage.engine.stop(cancel=True))
    assert {"1_1", "1_2", "1_3"} <= set(stage.cancelled)


def test_cancelling_a_killed_run_leaves_no_emptied_pack_in_the_queue(stage):
    stage.begin(pack="10m")
    stage.add(*map(job, "abc"))
    stage.wait()
    stage.finish("1_0", 0)
    stage.wait()

    assert cancel_runs(state_dir(stage.folder), stage)[0] == ["1_0", "1_1", "1_2"]


def test_a_job_is_not_retried_in_the_pack_where_it_failed(idle):
    [failing] = idle.add(job("b"))
    idle.wait(1)
    idle.finish("1", 1, exit_code=1)
    idle.wait(1)

    idle.engine.retry(failing)
    idle.wait(10)

    assert places(failing) == ["2"]


@pytest.mark.parametrize(("seconds", "packs"), [(0.1, 10), (1, 22), (20, 200)])
def test_only_very_short_jobs_are_lined_up(stage, seconds, packs):
    stage.remember("work", seconds=seconds)
    stage.begin(pack="10m")
    stage.add(*(job(str(n), "work", node_mem_mb=300) for n in range(200)))
    stage.wait()

    assert len(stage.jobs) == packs


def test_jobs_do_not_stay_behind_one_that_takes_longer_than_it_used_to(stage):
    stage.remember("work", seconds=0.1)
    stage.begin(pack="10m")
    jobs = stage.add(*map(spec, "abc"))
    stage.wait(30)
    assert places(*jobs) == ["1"] * 3

    stage.claim("1", 0)
    stage.wait(6)

    assert places(*jobs) == ["1", "2", "3"]


@pytest.mark.parametrize(("first_job", "seconds"), [("ends", 3), ("runs on", 4), ("pends", 6)])
def test_many_jobs_of_unknown_length_wait_a_moment_for_the_first(stage, first_job, seconds):
    stage.begin(pack="10m")
    jobs = stage.add(*(job(str(n), "work") for n in range(20)))
    stage.wait(1)
    assert [each.state for each in jobs].count(JobState.HELD) == 4

    if first_job == "ends":
        stage.finish("1_0", 0)
    elif first_job == "runs on":
        stage.claim("1_0", 0)
    stage.wait(seconds)

    assert JobState.HELD not in [each.state for each in jobs]
    assert (len(stage.jobs) < len(jobs)) == (first_job == "ends")


def test_a_guess_that_is_cut_off_runs_again_alone_and_is_not_made_again(stage):
    stage.begin(pack="10m")
    cut, waiting = stage.add(job("a", "work"), job("b", "work"))
    stage.wait()
    stage.finish("1", 0, exit_code=1, terminated=True, conclusive=False)
    stage.jobs["1"].become("TIMEOUT")
    stage.wait(30)
    later, unrelated = stage.add(job("c", "work"), job("d"))
    stage.wait()

    limits = [stage.jobs[each].request.runtime for each in places(cut, waiting, later, unrelated)]
    assert limits == [None, None, None, 10]
    assert (cut.plan.attempt, stage.outcomes()) == (1, [("a", "preempted")])


@pytest.mark.parametrize("seen_by_the_first", [0, 30], ids=["between them", "sent again already"])
def test_the_next_controller_does_not_repeat_a_guess_that_was_cut_off(stage, seen_by_the_first):
    stage.begin(submitted=True, pack="10m")
    stage.add(job("a", "work"))
    stage.wait()
    stage.finish("1", 0, exit_code=1, terminated=True, conclusive=False)
    stage.jobs["1"].become("TIMEOUT")
    stage.wait(seen_by_the_first)

    stage.begin(submitted=True, pack="10m")
    jobs = stage.add(job("b", "work"), job("a", "work"))
    stage.wait(30)

    assert [stage.jobs[each].request.runtime for each in places(*jobs)] == [None, None]


def test_after_three_rules_were_cut_off_none_is_packed_on_a_guess(stage):
    stage.begin(pack="10m")
    stage.add(*map(job, "abc"))
    stage.wait()
    for slurm_id in list(stage.jobs):
        stage.finish(slurm_id, 0, exit_code=1, terminated=True, conclusive=False)
        stage.jobs[slurm_id].become("TIMEOUT")
    stage.wait(30)

    later = stage.add(job("d"), job("e", runtime=1))
    stage.wait()

    assert [stage.jobs[each].request.runtime for each in places(*later)] == [None, 10]


def test_a_packs_idle_time_is_recorded_when_it_ends(idle):
    pack = idle.jobs["1"]
    pulse = Pulse("1", mem_mb=1000, cpus=2, started=990, heard=1007)
    pack.spool.write_verdict(pack.token, Verdict(pulse, 0, conclusive=True, idle_s=3.25))
    idle.wait()

    [record] = read_packs(idle.files.history_dir)
    assert (record.mem_mb, record.cpus, record.held_s, record.idle_s) == (1000, 2, 17, 3.25)
