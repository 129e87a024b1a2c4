"""Which mapped files count as a need, and when a job is starved of room for them."""

import pytest

from snakemake_executor_plugin_oomaware.jobstep.cgroup import Sample
from snakemake_executor_plugin_oomaware.jobstep.mappings import Mappings

ONE_PASS = list(range(0, 801, 20))


def followed(mapped, cache=None, faults=0, refaults=0, limit=1000):
    """A job with 50 MB of its own, sampled five times a second. The counters rise by each tick."""
    mappings = Mappings(limit, Sample(0, 0, 0, None))
    for tick, mb in enumerate([*mapped, 0], start=1):
        counters = tick * faults, refaults and tick * refaults
        mappings.add(tick * 0.2, Sample(50, mb if cache is None else cache, mb, None, *counters))
    return mappings


@pytest.mark.parametrize(
    ("mapped", "faults", "need"),
    [
        pytest.param([100, 300] + [400] * 20, 0, 450, id="an index that is held"),
        pytest.param(ONE_PASS, 0, 0, id="one pass"),
        pytest.param(ONE_PASS * 3, 0, 0, id="one file after another"),
        pytest.param([400] * 3, 0, 0, id="a quick pass"),
        pytest.param(ONE_PASS, 5, 850, id="read all over"),
        pytest.param([400], 100, 450, id="read all over before the first sample"),
        pytest.param([400] * 20 + ONE_PASS, 0, 450, id="an index and then a pass"),
        pytest.param([40] * 50, 5, 0, id="libraries"),
        pytest.param([3000] * 20, 0, 1000, id="another job pays for more than this one's limit"),
    ],
)
def test_the_need_holds_a_mapped_file_unless_it_is_streamed(mapped, faults, need):
    assert followed(mapped, faults=faults).need == need


@pytest.mark.parametrize(
    ("cache", "faults", "refaults", "starved"),
    [
        pytest.param(950, 20, 100, True, id="thrashing"),
        pytest.param(950, 900, None, True, id="the same where refaults are not counted"),
        pytest.param(950, 20, 0, False, id="reading for the first time"),
        pytest.param(950, 0, 100, False, id="a second pass with read()"),
        pytest.param(300, 20, 100, False, id="the node drops its pages"),
    ],
)
def test_a_full_job_that_faults_the_same_pages_in_is_starved(cache, faults, refaults, starved):
    mappings = followed([30] * 20, cache, faults, refaults)
    assert (mappings.starved, mappings.need) == (starved, 1000 if starved else 0)
