"""From the kernel's readings to a peak, and to the finding that a job is throttled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snakemake_executor_plugin_oomaware.jobstep.cgroup import MemoryHigh, Sample
from snakemake_executor_plugin_oomaware.jobstep.watch import CURVE_POINTS, Meter, ThrottleWatch


def metered(*readings):
    """Each reading is (needed, cache, mapped, high water)."""
    meter = Meter()
    for tick, reading in enumerate(readings):
        meter.add(tick * 0.2, Sample(*reading))
    return meter


@pytest.mark.parametrize(
    ("readings", "peak"),
    [
        pytest.param([(50, 10, 0, 60), (50, 10, 0, 460)], 450, id="a spike between samples"),
        pytest.param([(50, 10, 0, 60), (50, 600, 0, 650)], 50, id="growing cache"),
        pytest.param([(50, 300, 0, 350), (50, 0, 0, 550)], 50, id="a file grew and was deleted"),
        pytest.param(
            [(50, 300, 0, 350), (50, 310, 0, 550), (50, 0, 0, 550)], 50, id="a sample during that"
        ),
        pytest.param([(50, 0, 0, None), (90, 0, 0, None), (60, 0, 0, None)], 90, id="old kernel"),
    ],
)
def test_the_peak_of_samples(readings, peak):
    """As in a job, whose last look follows the end of its work."""
    assert metered(*readings, readings[-1]).peak == peak


@pytest.mark.parametrize(
    ("readings", "peak"),
    [
        pytest.param([(50, 650, 0, 700), (50, 250, 0, 700)], 400, id="a spike evicted cache"),
        pytest.param([(50, 350, 350, 400), (50, 0, 0, 400)], 50, id="a mapped file"),
        pytest.param([(50, 350, 0, 400)] * 2, 50, id="mapped between two samples"),
        pytest.param([(50, 0, 0, 90)], 50, id="a mapped file that another job pays for"),
        pytest.param([], 400, id="no cgroup"),
    ],
)
def test_a_process_reports_a_peak_of_400(readings, peak):
    meter = metered(*readings)
    meter.add_process_peak(400)
    assert meter.peak == peak


@given(st.lists(st.integers(1, 9999), min_size=1, max_size=8), st.integers(1, 200))
def test_the_curve_stays_short_and_in_order_and_keeps_its_top(sizes, repeats):
    curve = metered(*((mb, 0, 0, None) for mb in sizes for _ in range(repeats))).curve

    assert len(curve) <= CURVE_POINTS
    assert list(curve) == sorted(curve)
    assert max(mb for _, mb in curve) == max(sizes)


def first_alarm(events=lambda t: t + 1, needed=lambda t: 105, stalled=lambda t: 90, cache=0):
    watch = ThrottleWatch()
    for t in range(0, 120, 2):
        high = MemoryHigh(100, events(t), stalled(t))
        if watch.throttled(t, high, Sample(needed(t), cache, 0, None)):
            return t
    return None


@pytest.mark.parametrize(
    ("needed", "cache", "alarm"), [(93, 7, None), (97, 3, None), (98, 1, 20), (105, 6, 20)]
)
def test_without_pressure_figures_the_cache_must_be_gone(needed, cache, alarm):
    assert first_alarm(needed=lambda t: needed, stalled=lambda t: None, cache=cache) == alarm


def test_throttling_counts_once_it_has_lasted():
    assert first_alarm() == 20
    assert first_alarm(stalled=lambda t: None) == 20  # a kernel without pressure figures
    assert first_alarm(needed=lambda t: 40 if t == 10 else 105) == 32


def test_what_is_not_throttling():
    assert first_alarm(needed=lambda t: 40) is None  # page cache
    assert first_alarm(stalled=lambda t: 5) is None  # nearly full, and reading at full speed
    assert first_alarm(events=lambda t: min(t, 10)) is None  # it stopped growing
    assert first_alarm(events=lambda t: 0) is None
