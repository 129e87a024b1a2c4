"""A tool's own out-of-memory errors, which involve no kernel kill and nothing of SLURM's.

A diagnosis names the pattern and never quotes the log: it goes to history and to Snakemake's log,
which more people may be able to read.
"""

import math
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

import regex

from ..model.attempts import Cause, Diagnosis
from ..model.job import OomMatchers

_LANGUAGES = {
    "java": r"java\.lang\.OutOfMemoryError|insufficient memory for the Java Runtime"
    r"|Could not reserve enough space for \w{0,30} ?object heap",
    "python": r"\b(?:_?Array)?MemoryError\b",
    "cpp": r"\bstd::bad_alloc\b|\bSt9bad_alloc\b",
    "r": r"cannot allocate (?:vector|memory block) of size|vector memory (?:exhausted|limit)",
    "perl": r"Out of memory(?:!| during | in perl)",
}
PRESETS = {
    **_LANGUAGES,
    "common": "|".join([*_LANGUAGES.values(), r"Cannot allocate memory|memory exhausted"]),
}
_PRESET_NAMES = {pattern: name for name, pattern in PRESETS.items()}
_GPU = (
    r"(?:CUDA|HIP)(?: error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|(?:torch\.(?:cuda\.)?|cupy\.cuda\.memory\.)OutOfMemoryError"
    r"|OOM when allocating tensor.{0,300}GPU"
)
_LONGEST_LINE = 2000
_ECHO = (12, 60)  # a command's line is recognised by this many of its first characters
_MOST_REPEATS = 100_000  # the library writes out each repeat when it compiles a pattern
_SEARCH_S = 1.0  # for one pattern, in all of a job's logs
_MOST_TIMEOUTS = 3  # then a pattern is given up for the rest of the run
_timeouts: Counter[str] = Counter()


def parse_patterns(text: str) -> tuple[str, ...]:
    """Read `oom_patterns`: a list of presets, or one regular expression. Raise ValueError."""
    names = re.split(r"[\s,|]+", text.strip().lower())
    if all(name in PRESETS for name in names):
        return tuple(PRESETS[name] for name in names)
    example = f"write presets ({', '.join(PRESETS)}) or a regular expression such as 'heap.*full'"
    repeats = (int(count) or 1 for count in re.findall(r"(?<!\\)\{(\d+)[,}]", text))
    if math.prod(repeats) > _MOST_REPEATS:
        raise ValueError(f"its counts in braces are too large; {example}")
    try:
        matches_anything = regex.search(text, "", timeout=_SEARCH_S)
    except (regex.error, TimeoutError, RecursionError, OverflowError) as error:
        raise ValueError(f"{error}; {example}") from error
    if matches_anything:
        raise ValueError(f"it would match any log; {example}")
    return (text,)


def parse_exit_codes(text: str) -> frozenset[int]:
    codes = re.split(r"[\s,]+", text.strip())
    if not all(code.isdecimal() and 0 < int(code) < 256 for code in codes):
        raise ValueError("write exit codes from 1 to 255, such as 137 or '3,137'")
    return frozenset(map(int, codes))


def refine(
    outcome: Diagnosis,
    matchers: OomMatchers,
    exit_codes: Collection[int],
    logs: str,
    commands: Iterable[str],
) -> Diagnosis:
    """Look for a more precise cause of a plain failure in what the tool itself said."""
    if outcome.cause != Cause.FAILED:
        return outcome
    lines = _without_echoes(logs, commands)
    if _matches(_GPU, lines):
        return Diagnosis(Cause.GPU_OOM, "its log has a GPU's out-of-memory error")
    for pattern in dict.fromkeys(matchers.patterns):
        preset = _PRESET_NAMES.get(pattern)
        found = _matches(pattern, lines) if preset else _matches_in_time(pattern, lines)
        if found:
            evidence = f"oom_patterns {preset or pattern!r} matches its log"
            return Diagnosis(Cause.OOM, evidence, by_tool=True)
        if found is None:
            advice = "Write one without nested repeats, such as 'heap.*full'."
            hint = f"oom_patterns {pattern!r} took too long to match, and was given up. {advice}"
            outcome = replace(outcome, hint=hint)
    if codes := matchers.exit_codes.intersection(exit_codes):
        return Diagnosis(
            Cause.OOM, f"its command exited with {min(codes)}, one of oom_exit_codes", by_tool=True
        )
    for name, pattern in PRESETS.items():
        if _matches(pattern, lines):
            seen = "Its log has an out-of-memory error."
            remedy = f'To have such a failure retried with more memory, set oom_patterns="{name}".'
            return replace(outcome, hint=f"{outcome.hint} {seen} {remedy}".lstrip())
    return outcome


def _without_echoes(logs: str, commands: Iterable[str]) -> list[str]:
    """The logs' lines, without those that repeat the command, which may itself name an error."""

    def shape(line: str) -> str:
        return re.sub(r"\d+|\s+", "", line)

    shortest, longest = _ECHO
    spoken = {shape(line)[:longest] for command in commands for line in command.splitlines()}
    starts = {line[:shortest] for line in spoken if len(line) >= shortest}

    def is_echo(line: str) -> bool:
        return any(
            line[at : at + length] in spoken
            for at in range(len(line))
            if line[at : at + shortest] in starts
            for length in range(shortest, longest + 1)
        )

    lines = (
        line[start : start + _LONGEST_LINE]
        for line in logs.splitlines()
        for start in range(0, len(line), _LONGEST_LINE // 2)
    )
    return [line for line in lines if not (starts and is_echo(shape(line)))]


def _matches_in_time(pattern: str, lines: list[str]) -> bool | None:
    """Whether a user's pattern matches any line; None if finding out takes too long."""
    if _timeouts[pattern] < _MOST_TIMEOUTS:
        try:
            return _matches(pattern, lines, time.monotonic() + _SEARCH_S)
        except (TimeoutError, MemoryError):
            _timeouts[pattern] += 1
    return None


def _matches(pattern: str, lines: list[str], deadline: float | None = None) -> bool:
    search = regex.compile(pattern).search
    for line in reversed(lines):
        left = deadline and deadline - time.monotonic()
        if left is not None and left <= 0:
            raise TimeoutError
        if search(line, timeout=left):
            return True
    return False
