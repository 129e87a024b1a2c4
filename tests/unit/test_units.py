import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from snakemake_executor_plugin_oomaware.units import as_unquoted_clock, parse_minutes, parse_size


@pytest.mark.parametrize(
    ("text", "mb"),
    [
        ("4000", 4000),
        ("16G", 16000),
        (" 16 gb ", 16000),
        ("1.5GiB", 1536),
        ("244Gi", 244 * 1024),
        ("1.1G", 1100),
        (".5T", 500_000),
        ("1k", 1),
    ],
)
def test_sizes(text, mb):
    assert parse_size(text) == mb


@pytest.mark.parametrize("text", ["", "G", "-1", "1,5G", "16 gigs", "1e3", "4G4G", "inf"])
def test_a_bad_size_comes_with_an_example(text):
    with pytest.raises(ValueError, match="such as 4000, 16G"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        ("90", 90),
        ("2h", 120),
        ("1.5 Hours", 90),
        ("2d12h", 3600),
        ("1h 30min", 90),
        ("61s", 2),
        ("1:30:00", 90),
        ("1-12", 2160),
        ("1-12:30", 2190),
        ("1-12:00:00", 2160),
    ],
)
def test_times(text, minutes):
    assert parse_minutes(text) == minutes


@pytest.mark.parametrize("text", ["", "h", "-5", "1:30", "2 fortnights", "2h30", "1:2:3:4"])
def test_a_bad_or_ambiguous_time_comes_with_an_example(text):
    with pytest.raises(ValueError, match="such as 90m, 2h"):
        parse_minutes(text)


@given(st.integers(1, 999), st.integers(0, 59), st.integers(0, 59))
def test_a_clock_is_recovered_from_what_yaml_makes_of_it(hours, minutes, seconds):
    clock = f"{hours}:{minutes:02}:{seconds:02}"

    assert as_unquoted_clock(str(yaml.safe_load(clock))) == clock


@pytest.mark.parametrize("text", ["3599", "5400m", "1:30:00"])
def test_other_times_are_not_taken_for_one(text):
    assert as_unquoted_clock(text) is None
