"""The figures of `oomaware plan`."""

import pytest

from snakemake_executor_plugin_oomaware.adapter.dry_run import PlannedJob, Reach, forecast_rule
from snakemake_executor_plugin_oomaware.model.job import Request


@pytest.mark.parametrize(
    ("asked", "cpu_hours", "gb_hours"),
    [
        (Request(4000, cpus_per_task=2), 2, 4),
        (Request(4000, nodes=2, tasks=8), 8, 8),
        (Request(500, "cpu", tasks=8), 8, 4),
        (Request(3000, "cpu", mem_as="cpus", granted_cpus=6), 6, 3),
        (Request(), 1, None),
    ],
)
def test_the_cost_of_an_hour(asked, cpu_hours, gb_hours):
    rule = forecast_rule("a", [PlannedJob("a", asked, expected_s=3600)])
    assert (rule.cpu_hours, rule.gb_hours) == (cpu_hours, gb_hours)


@pytest.mark.parametrize(
    ("asked", "cpus", "gpus"),
    [
        (Request(cpus_per_task=4), 4, 0),
        (Request(gpus=2, cpus_per_gpu=3), 6, 2),
        (Request(nodes=2, tasks=8, gpus=4), 8, 4),
        (Request(nodes=2, tasks=8, gpus=4, gres="gpu:a100:4"), 8, 8),
    ],
)
def test_cpus_and_gpus_are_those_of_the_whole_job(asked, cpus, gpus):
    rule = forecast_rule("a", [PlannedJob("a", asked), PlannedJob("a", Request())])
    assert (rule.min_cpus, rule.max_cpus, rule.min_gpus, rule.max_gpus) == (1, cpus, 0, gpus)


def test_jobs_that_differ_in_how_they_would_run_are_counted():
    jobs = [PlannedJob("a", why_not_direct=why) for why in ("", "", "it is odd", None)]
    rule = forecast_rule("a", jobs, direct=True)
    assert rule.direct == Reach(jobs=2, unknown_jobs=1, reasons=["1 of 4 jobs: it is odd"])
    assert rule.packed is None


def test_one_job_without_evidence_makes_the_hours_unknown():
    jobs = [PlannedJob("a", Request(100), expected_s=60), PlannedJob("a", problem="too large")]
    rule = forecast_rule("a", jobs)
    assert (rule.cpu_hours, rule.problems) == (None, ["at least 1 of 2 jobs: too large"])
