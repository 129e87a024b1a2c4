"""Learning with bad samples, mapped files, a site's defaults and a shared history."""

from dataclasses import replace

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import Cause
from snakemake_executor_plugin_oomaware.model.cluster import Cluster, Partition
from snakemake_executor_plugin_oomaware.model.job import Declared, Request
from snakemake_executor_plugin_oomaware.site.placer import Placer
from snakemake_executor_plugin_oomaware.sizing.plans import Ceiling, SizingOptions
from snakemake_executor_plugin_oomaware.sizing.suggestions import suggest
from snakemake_executor_plugin_oomaware.store.history import decode_record
from tests.unit.sizing.test_planner import Site, fitting, job, needs, no_memory_flags

CRASH = {"outcome": Cause.FAILED, "wall_s": 5.0}


def crashes(plan, granted_mb):
    return CRASH | {"peak_mb": 0.9 * granted_mb}


def runs_away(plan, granted_mb):
    return CRASH if granted_mb >= 3000 else {"outcome": Cause.OOM}


def taught(site, mem=3000):
    for sample in range(3):
        site.sizes(job(sample, mem=mem), needs(200))
    return site


def advice(site):
    """What a new sample gets, and what `suggest` prints."""
    [suggestion] = suggest(list(map(decode_record, site.history)))
    plan = site.planner.first(job("new", mem=3000), 1)
    return plan.request.node_mem_mb, suggestion.resources["mem_mb"]


@pytest.mark.parametrize("work", [crashes, runs_away])
@pytest.mark.parametrize("sample", ["bad", 0], ids=["new", "it once passed"])
@pytest.mark.parametrize("retries", [0, 2])
def test_a_sample_that_fails_at_the_snakefile_s_size_too_raises_nothing(work, sample, retries):
    site = taught(fitting())
    assert advice(site) == (250, 250)
    for _ in range(2):
        sizes = site.sizes(job(sample, mem=3000, retries=retries), work)
        assert (sizes[0], sizes[-1]) == (250, 3000)
        assert advice(site) == advice(site.new_run()) == (250, 250)


def test_a_job_keeps_what_it_had_shown_at_a_lowered_size_before_its_input_went_bad():
    site, spec = fitting(), job(mem=3000)
    assert site.runs(2, spec, needs(200)) == [[3000], [250]]
    site.sizes(spec, crashes)
    assert site.new_run().sizes(spec, needs(200)) == [250]


def test_a_failure_at_a_lowered_size_counts_once_the_job_has_passed_with_more():
    site, spec = taught(fitting()), job("picky", mem=3000)
    site.attempt(spec, site.planner.first(spec, 1), crashes)
    assert advice(site) == (250, 250)
    site.sizes(spec, lambda plan, mb: CRASH if mb < 3000 else {"peak_mb": 200})
    assert min(advice(site)) > 250
    assert site.new_run().sizes(spec, needs(200)) == [3000]


def test_a_job_that_was_starved_at_a_lowered_size_gets_more_next_time():
    def reads_an_index(plan, granted_mb):
        return {"peak_mb": min(granted_mb, 900), "starved": granted_mb < 900}

    site = taught(fitting())
    [starved], [higher], *later = site.runs(4, job("index", mem=3000), reads_an_index)
    assert (starved, later) == (250, [[1000]] * 2) and higher >= 2 * starved
    assert Site().runs(2, job(mem=500), reads_an_index) == [[500]] * 2


def test_fit_lowers_the_site_s_default_and_goes_back_to_it_for_free():
    site = taught(fitting(), mem=None)
    assert site.sizes(job("usual", mem=None), needs(200)) == [250]
    assert site.sizes(job("large", mem=None, retries=0), needs(450)) == [250, 500]
    assert (site.end.attempt, site.end.request.node_mem_mb) == (1, None)
    assert taught(Site(), mem=None).sizes(job("usual", mem=None), needs(200)) == [500]


def test_a_default_is_not_lowered_where_the_site_takes_no_size():
    site = taught(Site(SizingOptions(learn="fit"), objection=no_memory_flags), mem=None)
    assert site.sizes(job("larger", mem=None), needs(400)) == [500]
    assert site.sizes(job("larger", mem=None), needs(400)) == [500]
    assert site.refusals == 1


@pytest.mark.parametrize("form", ["cpus", "none"])
def test_a_default_that_comes_with_the_cpus_is_left_alone(form):
    spec = replace(job("new"), declared={1: Declared(Request(mem_as=form))})
    plan = taught(fitting(), mem=None).planner.first(spec, 1)
    assert (plan.request, plan.reason) == (Request(mem_as=form), "")


def test_fit_runtime_lowers_the_site_s_default_and_goes_back_to_it_for_free():
    site = Site(SizingOptions(fit_runtime=True))
    limits = [site.limits(job(n, runtime=None), needs(minutes=5)) for n in range(4)]
    assert limits == [[240], [60], [30], [15]]
    assert site.limits(job("slow", runtime=None, retries=0), needs(minutes=99)) == [15, 240]
    assert site.end.request.runtime is None


def test_a_ceiling_does_not_cut_the_site_s_default_time_in_a_retry():
    site = Site(SizingOptions(runtime_ceilings=(Ceiling(60, "--oomaware-max-runtime"),)))
    site.sizes(job(runtime=None), needs())
    site.sizes(job(1, runtime=None), lambda *_: CRASH | {"runtime": None})
    assert {record.reason for record in site.ran} == {""}


@pytest.mark.parametrize(
    ("default", "most", "expected"), [(30, 60, 30), (None, 60, 60), (None, None, 525_600)]
)
def test_the_time_limit_of_a_job_that_names_none(default, most, expected):
    partition = Partition("main", max_runtime=most, default_runtime=default)
    assert Placer(Cluster(partitions={"main": partition})).expected_runtime(Request()) == expected


def after(*theirs, **options):
    """Our site, whose history holds one project for each list of (job, need)."""
    history = []
    for number, jobs in enumerate(theirs):
        site = Site(SizingOptions(learn="off"), project=f"/theirs/{number}", history=history)
        for spec, mb in jobs:
            site.sizes(spec, needs(mb))
    return Site(SizingOptions(**options), project="/ours", history=history)


@pytest.mark.parametrize("learn", ["raise", "fit"])
def test_a_rule_s_only_job_does_not_die_where_it_died_in_another_project(learn):
    small = [[(job("yeast"), 100)]] * 9
    site = after([(job("human"), 1400)], *small, learn=learn)
    assert site.sizes(job("mouse"), needs(1300)) == [1600]
    assert "in another project" in site.end.reason


@pytest.mark.parametrize(
    ("ours", "also_theirs"),
    [
        pytest.param(job(input=1000), [(job(1, input=1000), 100)], id="one of several samples"),
        pytest.param(job(input=10), [], id="a far smaller input"),
        pytest.param(job(input=1000, code="other"), [], id="another rule of that name"),
    ],
)
def test_what_one_kill_in_another_project_does_not_raise(ours, also_theirs):
    assert after([(job(input=1000), 700), *also_theirs]).sizes(ours, needs()) == [400]


def test_two_samples_of_another_project_are_siblings_and_our_own_past_beats_one():
    assert after([(job(0), 700), (job(1), 700)]).sizes(job(), needs()) == [800]
    site = after([(job(), 1400)], learn="fit")
    assert site.runs(2, job(), needs(100)) == [[1600], [200]]


@pytest.mark.parametrize("learn", ["raise", "fit"])
def test_a_few_samples_that_run_out_at_any_size_raise_neither_the_rest_nor_each_other(learn):
    site = Site(SizingOptions(learn=learn))
    for sample in range(30):
        site.sizes(job(sample, mem=1000), needs(500))
    usual = site.planner.first(job("new", mem=1000), 1).request
    leaks = [site.sizes(job(f"leak{n}", mem=1000), needs(10**9)) for n in range(4)]
    assert [sizes[-1] for sizes in leaks] == [8000] * 4
    assert site.planner.first(job("new", mem=1000), 1).request == usual
    assert site.sizes(job("larger", mem=1000), needs(1500))[-1] == 2000
