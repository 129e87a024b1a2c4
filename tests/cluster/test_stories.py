"""A few stories, most of which 0.2.0 ended wrongly. `python -m tests.stories 300` plays more."""

import pytest

from tests.stories.comparison import fault
from tests.stories.story import make_up

# A change of the generator gives each seed another story. Then choose them anew, with --tell.
SEEDS = {
    "samples are swapped while a job runs": 121,
    "a job ends in the gap, and then its params change": 21,
    "an update() ends in the gap": 453,
    "the last job ends between two controllers": 111,
    "a job without outputs needs a retry across hand-overs": 46,
    "packs go from rule to rule, and Snakemake is killed": 30,
}


@pytest.mark.slow
@pytest.mark.cached_fs
@pytest.mark.parametrize("seed", SEEDS.values(), ids=list(SEEDS))
def test_a_story_ends_as_it_does_locally(cluster, seed):
    if report := fault(cluster, make_up(seed)):
        pytest.fail(report, pytrace=False)
