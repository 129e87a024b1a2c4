"""Which failures are tried again, and how often."""

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import Cause
from snakemake_executor_plugin_oomaware.model.job import Retries
from snakemake_executor_plugin_oomaware.sizing.plans import Stop
from tests.unit.sizing.test_growth import FAILED, OOM, TIMEOUT, Job, follow

BY_DEFAULT = Retries.of([None], of_run=0, oom_retries=3)


@pytest.mark.parametrize(
    ("rules", "of_run", "oom_retries", "usual", "after_oom"),
    [
        ([None], 0, 3, 0, 3),
        ([None], 0, 0, 0, 0),
        ([None], 1, 3, 1, 3),
        ([None], 5, 3, 5, 5),
        ([1], 5, 3, 1, 1),
        ([0], 5, 3, 0, 0),
        ([None, 1], 0, 3, 1, 1),
        ([None, 7], 0, 3, 7, 7),
        ([None, 7, 0], 5, 3, 0, 0),
    ],
)
def test_a_rules_own_number_is_exact(rules, of_run, oom_retries, usual, after_oom):
    retries = Retries.of(rules, of_run, oom_retries)

    assert (retries.after(FAILED), retries.after(OOM)) == (usual, after_oom)


@pytest.mark.parametrize(
    ("retries", "causes", "sizes", "advice"),
    [
        (BY_DEFAULT, [OOM] * 4, [400, 800, 1600, 3200], "raise --oomaware-oom-retries (now 3)"),
        (BY_DEFAULT, [OOM, FAILED], [400, 800], "To have it tried again, set `retries: 3`"),
        (BY_DEFAULT, [TIMEOUT], [400], "A timeout is not retried by default"),
        (Retries.of([1], 0, 3), [OOM] * 2, [400, 800], "raise `retries` (now 1)"),
        (Retries.of([0], 0, 3), [OOM], [400], "never runs twice"),
        (Retries.of([0], 0, 3), [Cause.PREEMPTED], [400], "never runs twice"),
    ],
)
def test_the_last_failure_names_the_setting_that_would_help(retries, causes, sizes, advice):
    *plans, stop = follow(Job(retries=retries), causes)

    assert [plan.request.node_mem_mb for plan in plans] == sizes
    assert isinstance(stop, Stop)
    assert advice in stop.reason
