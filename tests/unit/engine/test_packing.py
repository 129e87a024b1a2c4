from dataclasses import replace

import pytest

from snakemake_executor_plugin_oomaware.engine.packing import time_to_book, why_alone
from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause, Identity
from snakemake_executor_plugin_oomaware.model.job import Declared, JobSpec, OomOptions, Request
from snakemake_executor_plugin_oomaware.reports.summary import Overhead
from snakemake_executor_plugin_oomaware.sizing.plans import Plan

JOB, SHORT, USUAL = JobSpec(Identity("work"), {}), Request(runtime=5), OomOptions()


def plan(request, oom=USUAL):
    return Plan(1, 1, Declared(request, oom), request)


@pytest.mark.parametrize(
    ("runtime", "usual_s", "booked", "packed"),
    [
        (9, None, 540, True),
        (10, None, 600, False),
        (None, None, 300, True),
        (600, 20, 40, True),
        (600, 300, 600, False),
        (1, 50, 60, True),
    ],
)
def test_a_job_is_short_by_its_history_its_limit_or_a_guess(runtime, usual_s, booked, packed):
    assert time_to_book(runtime, usual_s, 10) == booked
    assert (why_alone(JOB, plan(Request(runtime=runtime)), usual_s, 10) is None) == packed


@pytest.mark.parametrize(
    ("job", "its_plan", "why"),
    [
        (JOB, plan(SHORT, OomOptions(pack=False)), "oom_pack=0"),
        (replace(JOB, group="g"), plan(SHORT), "group"),
        (replace(JOB, updates_in_place=True), plan(SHORT), "update()"),
        (replace(JOB, commands=("scancel $SLURM_JOB_ID",)), plan(SHORT), "own SLURM job"),
        (JOB, plan(replace(SHORT, mpi=True)), "MPI"),
        (JOB, plan(replace(SHORT, nodes=2)), "span nodes"),
        (JOB, plan(replace(SHORT, extra=("--mail-type=END",))), "apply --mail-type to"),
    ],
)
def test_what_needs_a_slurm_job_of_its_own_gets_one(job, its_plan, why):
    assert why in why_alone(job, its_plan, 1, 10)


def advice(jobs=5, direct=False, packed=False, **times):
    overhead = Overhead()
    for _ in range(jobs):
        record = AttemptRecord("run", JOB.identity, 1, Cause.SUCCESS, **times)
        overhead.add(record, could_be_direct=True)
    return " ".join(overhead.advice(direct=direct, packed=packed))


def test_a_run_names_the_setting_that_would_have_saved_much_of_its_time():
    assert "50% of the jobs' time. --oomaware-direct" in advice(wall_s=4, startup_s=2)
    assert "90% of the jobs' time. --oomaware-pack" in advice(wall_s=10, queue_s=90)


@pytest.mark.parametrize(
    "run",
    [
        {"wall_s": 100, "startup_s": 2, "queue_s": 5},
        {"wall_s": 3600, "queue_s": 36000},
        {"jobs": 2, "wall_s": 4, "startup_s": 2, "queue_s": 90},
        {"direct": True, "packed": True, "wall_s": 4, "startup_s": 2, "queue_s": 90},
    ],
)
def test_it_says_nothing_where_no_setting_would_help(run):
    assert advice(**run) == ""
