"""The sizes that `oomaware suggest` chooses, and that Snakemake takes them."""

import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from snakemake_executor_plugin_oomaware.commands import main
from snakemake_executor_plugin_oomaware.model.attempts import Cause, Sizing
from snakemake_executor_plugin_oomaware.model.job import MEMORY_FLOOR_MB
from snakemake_executor_plugin_oomaware.sizing.suggestions import profile_block, suggest
from tests.unit.made_up_history import attempt, store

SNAKEFILE = """
rule all:
    input: expand("{sample}.{step}", sample=list("abcd"), step=["align", "sort"])

rule align:
    input: "{sample}.copy"
    output: "{sample}.align"
    params: heap=lambda wildcards, resources: int(resources.mem_mb * 0.8)
    resources: mem="50G"
    shell: "echo {resources.mem_mb} > {output}"

rule copy:
    input: "{sample}.in"
    output: "{sample}.copy"
    shell: "cp {input} {output}"

rule sort:
    input: "{sample}.align"
    output: "{sample}.sort"
    shell: "echo {resources.mem_mb} {resources.runtime} > {output}"
"""


def block(*records):
    return profile_block(suggest(records))


def resources(*records):
    return (yaml.safe_load(block(*records)) or {}).get("set-resources", {}).get("align")


def generous(inputs_and_peaks):
    return [
        attempt(sample=str(n), input_mb=input_mb, peak_mb=peak, mem_mb=50000, asked_mb=50000)
        for n, (input_mb, peak) in enumerate(inputs_and_peaks)
    ]


class Input(list):
    size_mb = 0


def evaluate(value, input_mb, files=()):
    given = Input(files)
    given.size_mb = input_mb
    return eval(str(value), {"input": given})


def test_a_generous_request_is_lowered_to_the_peak_and_a_margin():
    records = attempt(peak_mb=300), attempt(sample="b", peak_mb=400)
    assert resources(*records) == {"mem_mb": 450}
    assert "54 GB-min instead of 2 GB-h, a saving of 55%" in block(*records)
    assert "these would get 350-450 MB, and a new one 650 MB" in block(*records)


def test_nothing_goes_below_the_floor():
    assert resources(attempt(peak_mb=20)) == {"mem_mb": MEMORY_FLOOR_MB}


def test_a_rule_that_fits_or_fills_whatever_it_gets_is_left_alone():
    assert resources(attempt(peak_mb=995)) is None
    assert "align is left as it is" in block(attempt(peak_mb=995))


def test_a_size_that_history_had_to_raise_is_written_down():
    assert resources(attempt(asked_mb=500, peak_mb=900, reason="history")) == {"mem_mb": 1000}


def test_a_site_default_that_fits_is_left_alone_unless_it_was_raised():
    assert resources(attempt(asked_mb=None, peak_mb=900)) is None
    assert resources(attempt(asked_mb=None, peak_mb=900, reason="history")) == {"mem_mb": 1000}


def test_a_peak_above_a_limit_that_is_not_enforced_raises_the_request():
    assert resources(attempt(peak_mb=2000)) == {"mem_mb": 2200}


def test_the_size_is_above_any_that_killed_a_job_whatever_the_peaks_say():
    killed = attempt(outcome=Cause.OOM, peak_mb=300)
    assert resources(killed, attempt(mem_mb=2000, peak_mb=400)) == {"mem_mb": 2000}


def test_a_grant_that_worked_is_not_exceeded_for_it_may_be_the_ceiling():
    killed = attempt(outcome=Cause.OOM)
    assert resources(killed, attempt(mem_mb=1024, peak_mb=1010)) == {"mem_mb": 1024}


def test_a_job_that_never_finished_makes_the_size_a_guess():
    killed = attempt(outcome=Cause.OOM, peak_mb=1000)
    assert resources(killed) == {"mem_mb": 2000}
    assert "A guess" in block(killed)
    assert "A guess" not in block(killed, attempt(run_id="later", mem_mb=4000, peak_mb=1200))


def test_a_job_that_fails_at_the_snakefile_s_size_is_only_mentioned():
    crash = attempt(sample="b", outcome=Cause.FAILED, peak_mb=900)
    assert resources(crash) is None
    assert resources(crash, attempt(peak_mb=200)) == {"mem_mb": 250}
    assert "1 job never finished" in block(crash, attempt(peak_mb=200))


def test_it_never_returns_to_a_size_at_which_the_tool_failed():
    pasted = attempt(outcome=Cause.FAILED, asked_mb=450, mem_mb=450, peak_mb=380, submitted=2)
    before, after = (attempt(peak_mb=400, submitted=when) for when in (1, 3))
    assert resources(before, pasted, after) is None
    assert resources(before, pasted) != {"mem_mb": 450}


def test_the_peaks_and_not_the_kind_of_rule_tell_whether_a_tool_fills_its_memory():
    script = attempt(peak_mb=400, sizing=Sizing(follows_mem=True))
    steady, filling = (attempt(mem_mb=500, peak_mb=peak, submitted=2e9) for peak in (390, 200))
    assert resources(script) == resources(script, steady) == {"mem_mb": 450}
    assert resources(script, filling) == {"mem_mb": 500}
    assert "Its peak rises with its grant" in block(script, filling)


def test_a_rule_that_fit_may_not_lower_is_not_lowered():
    record = attempt(peak_mb=100, runtime=1440, sizing=Sizing(fixed_mem=True, fixed_runtime=True))
    assert resources(record) is None and "never lowered" in block(record)


def test_a_guess_keeps_to_the_ceiling_that_a_run_met():
    killed = attempt(outcome=Cause.OOM, sizing=Sizing(max_mem_mb=1500))
    assert resources(killed) == {"mem_mb": 1500}
    assert "more than 1500 MB" in block(killed)


def test_memory_per_cpu_stays_in_that_form():
    sizing = Sizing(follows_mem=False, mem_per="cpu", mb_per_cpu=250)
    assert resources(attempt(peak_mb=350, cpus=4, sizing=sizing)) == {"mem_mb_per_cpu": 100}


def test_idle_threads_and_a_generous_runtime_are_cut_and_the_memory_is_pinned():
    idle = attempt(peak_mb=990, threads=16, cpus=16, cpu_s=2 * 3600, runtime=1440)
    assert yaml.safe_load(block(idle)) == {
        "set-resources": {"align": {"mem_mb": 1000, "runtime": 180}},
        "set-threads": {"align": 3},
    }
    assert not yaml.safe_load(block(attempt(peak_mb=990, threads=4, cpu_s=3 * 3600, runtime=240)))


def test_imported_jobs_count_until_they_have_run_here():
    old = attempt(imported="benchmarks", mem_mb=None, asked_mb=None, peak_mb=2000, submitted=0)
    assert resources(old) == {"mem_mb": 2200}
    assert resources(old, attempt(code="v1", peak_mb=400)) == {"mem_mb": 450}


def test_a_timeout_adds_a_runtime():
    late = attempt(outcome=Cause.TIMEOUT, runtime=30, wall_s=1800)
    assert resources(late, attempt(runtime=120, peak_mb=990)) == {"runtime": 120}


def test_a_kill_under_older_code_counts_until_that_size_has_passed():
    old = attempt(code="old", outcome=Cause.OOM, submitted=1)
    larger = attempt(code="new", peak_mb=400, mem_mb=2000, asked_mb=2000, submitted=2)
    assert resources(larger, old) is None
    assert resources(attempt(code="new", peak_mb=400, submitted=2), old) == {"mem_mb": 450}


def test_an_outlier_is_covered_and_pointed_out():
    records = generous([(None, 400)] * 9 + [(None, 8000)])
    assert resources(*records) == {"mem_mb": 9000}
    assert "Half of the jobs would do with 450 MB" in block(*records)


@pytest.mark.parametrize(
    ("points", "is_expression"),
    [
        ([(100, 700), (400, 1300), (900, 2300), (2000, 4500)], True),
        ([(100, 700), (2000, 4500)], False),
        ([(100, 900), (400, 4000), (900, 700), (2000, 1500)], False),
        ([(100, 4000), (400, 4010), (900, 4030), (2000, 4070)], False),
        ([(100, 700), (101, 1300), (102, 2300), (103, 4500)], False),
        ([(None, 700), (400, 1300), (900, 2300), (2000, 4500)], False),
    ],
)
def test_an_expression_needs_a_clear_and_useful_trend(points, is_expression):
    assert isinstance(resources(*generous(points))["mem_mb"], str) == is_expression


@given(
    slope=st.floats(0, 8),
    points=st.lists(st.tuples(st.floats(0, 4000), st.floats(1, 3000)), min_size=1, max_size=12),
)
def test_the_printed_value_covers_every_recorded_peak(slope, points):
    points = [(round(input_mb, 3), rest + slope * input_mb) for input_mb, rest in points]
    value = resources(*generous(points))["mem_mb"]
    assert all(evaluate(value, input_mb) >= 1.099 * peak for input_mb, peak in points)
    assert all(evaluate(value, None, ["missing"]) >= 1.099 * peak for _, peak in points)
    assert evaluate(value, 0) >= MEMORY_FLOOR_MB


def test_odd_names_and_groups_leave_the_yaml_intact():
    parsed = yaml.safe_load(block(*(attempt(r, peak_mb=400) for r in ("no", "a\nb: c", "x+y"))))
    assert parsed == {"set-resources": {"no": {"mem_mb": 450}, "a\nb: c": {"mem_mb": 450}}}


def test_snakemake_runs_with_the_output_as_its_profile(tmp_path, capsys):
    sizes = dict(zip("abcd", (1, 2, 4, 8), strict=True))
    late = attempt("sort", outcome=Cause.TIMEOUT, runtime=30)
    store(tmp_path, [*generous((mb, 500 * mb) for mb in sizes.values()), late])
    store(tmp_path, [attempt("sort", "b", peak_mb=400, wall_s=60, run_id="later")])
    assert main(["suggest", "-d", str(tmp_path)]) == 0
    (tmp_path / "profile").mkdir()
    (tmp_path / "profile" / "config.yaml").write_text(capsys.readouterr().out)
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    for sample, mb in sizes.items():
        (tmp_path / f"{sample}.in").write_bytes(bytes(mb << 20))

    command = [sys.executable, "-m", "snakemake", "--cores", "1", "--profile", "profile"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)

    for sample, mb in sizes.items():
        assert 500 * mb < int((tmp_path / f"{sample}.align").read_text()) <= 550 * mb + 400
    assert (tmp_path / "a.sort").read_text().split() == ["450", "60"]
