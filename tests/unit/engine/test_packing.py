from dataclasses import replace

import pytest

from snakemake_executor_plugin_oomaware.engine.packing import time_in_pack
from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause, Identity
from snakemake_executor_plugin_oomaware.model.job import JobSpec, OomOptions, Request
from snakemake_executor_plugin_oomaware.reports.summary import Overhead

JOB, SHORT = JobSpec(Identity("work", {"s": "a"}), {}), Request(runtime=5)


@pytest.mark.parametrize(
    ("runtime", "usual_s", "booked"),
    [(5, None, 300), (6, None, None), (None, None, None), (600, 20, 20), (1, 400, None)],
)
def test_a_job_is_short_by_its_history_or_else_by_its_limit(runtime, usual_s, booked):
    assert time_in_pack(JOB, OomOptions(), Request(runtime=runtime), usual_s, 10) == booked


@pytest.mark.parametrize(
    ("job", "oom", "request_"),
    [
        (JOB, OomOptions(pack=False), SHORT),
        (replace(JOB, group="g"), OomOptions(), SHORT),
        (replace(JOB, identity=Identity("work")), OomOptions(), SHORT),
        (JOB, OomOptions(), replace(SHORT, nodes=2)),
        (JOB, OomOptions(), replace(SHORT, extra=("--mail-type=END",))),
    ],
)
def test_what_needs_a_slurm_job_of_its_own_gets_one(job, oom, request_):
    assert time_in_pack(job, oom, request_, 1, 10) is None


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
