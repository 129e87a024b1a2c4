"""The tools' messages here are written from their documentation and source, not captured."""

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import Cause, Diagnosis
from snakemake_executor_plugin_oomaware.model.job import OomMatchers
from snakemake_executor_plugin_oomaware.site import oom_patterns
from snakemake_executor_plugin_oomaware.site.oom_patterns import (
    parse_exit_codes,
    parse_patterns,
    refine,
)

FAILED = Diagnosis(Cause.FAILED, "its command exited with 1")
SAYINGS = [
    ("java", 'Exception in thread "main" java.lang.OutOfMemoryError: Java heap space'),
    ("java", "# There is insufficient memory for the Java Runtime Environment to continue."),
    ("python", "MemoryError"),
    ("python", "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 7.45 GiB"),
    ("cpp", "  what():  std::bad_alloc"),
    ("r", "Error: cannot allocate vector of size 7.5 Gb"),
    ("perl", "Out of memory!"),
    ("common", "sort: memory exhausted"),
]


def judge(log, patterns="", *, codes=(), exited=(1,), commands=(), outcome=FAILED):
    matchers = OomMatchers(parse_patterns(patterns) if patterns else (), frozenset(codes))
    return refine(outcome, matchers, exited, f"before\n{log}\nafter", commands)


@pytest.mark.parametrize(("preset", "saying"), SAYINGS)
def test_a_preset_counts_where_opted_in_and_is_a_hint_elsewhere(preset, saying):
    assert judge(saying, preset).cause == judge(saying, "common").cause == Cause.OOM
    unasked = judge(saying)
    assert unasked.cause == Cause.FAILED
    assert f'oom_patterns="{preset}"' in unasked.hint


def test_presets_combine_and_other_text_is_a_regular_expression():
    assert judge("std::bad_alloc", "Java, cpp").cause == Cause.OOM
    assert judge("std::bad_alloc", "java").cause == Cause.FAILED
    assert judge("the heap is full", "heap.{1,9}full").cause == Cause.OOM


def test_a_match_deep_inside_one_long_line_is_found():
    outcome = judge("x" * 100_999 + " MemoryError " + "x" * 100_000, "python")

    assert outcome == Diagnosis(Cause.OOM, "oom_patterns 'python' matches its log", by_tool=True)


@pytest.mark.parametrize(
    ("error", "patterns"),
    [
        ("MemoryError", ""),
        ("MemoryError", "python"),
        ("full", ".*full"),
        ("CUDA out of memory", ""),
    ],
)
def test_a_diagnosis_holds_no_text_from_the_log(error, patterns):
    outcome = judge(f"patient-42 {error} patient-43", patterns)

    assert outcome != FAILED
    assert "patient" not in repr(outcome)


@pytest.mark.parametrize("cause", sorted(set(Cause) - {Cause.FAILED}))
def test_only_a_plain_failure_is_reconsidered(cause):
    assert judge("MemoryError", "python", outcome=Diagnosis(cause)) == Diagnosis(cause)


def test_a_gpu_error_outranks_patterns_and_exit_codes():
    said = "torch.OutOfMemoryError: CUDA out of memory."

    assert judge(said, "[Oo]ut of memory", codes=[1]).cause == Cause.GPU_OOM


def test_the_echo_of_the_command_is_not_the_tools_word():
    command = "tool -Xmx400m 2>&1 | grep -v MemoryError"
    echo = "Command 'set -euo pipefail;  tool -Xmx800m 2>&1 | grep -v MemoryError' returned 1."

    assert judge(echo, "python", commands=[command]) == FAILED
    assert judge(f"MemoryError\n{echo}", "python", commands=[command]).cause == Cause.OOM


def test_a_pattern_that_backtracks_is_given_up_and_the_rest_still_counts(monkeypatch):
    monkeypatch.setattr(oom_patterns, "_SEARCH_S", 0.05)
    log, pattern = f"{'a' * 200}! b\n" * 50, r"^(a|aa)+\1 b"

    outcome = judge(log, pattern)

    assert outcome.cause == Cause.FAILED
    assert "took too long to match" in outcome.hint
    assert judge(log, pattern, codes=[1]).cause == Cause.OOM
    assert 'oom_patterns="python"' in judge(f"MemoryError\n{log}", pattern).hint
    assert "given up" in judge("aaa b", pattern).hint  # no longer tried


def test_exit_codes_count_only_if_listed():
    assert judge("", codes=parse_exit_codes("3, 137"), exited=[137]).cause == Cause.OOM
    assert judge("", codes=parse_exit_codes("3"), exited=[137]) == FAILED


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parse_patterns, "heap("),
        (parse_patterns, "a|"),
        (parse_patterns, "((a{999}){999}){999}"),
        (parse_exit_codes, "0"),
        (parse_exit_codes, "x"),
    ],
)
def test_bad_values_come_with_a_good_one(parse, text):
    with pytest.raises(ValueError, match="such as"):
        parse(text)
