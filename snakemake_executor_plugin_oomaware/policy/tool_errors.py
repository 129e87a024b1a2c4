"""A tool's own out-of-memory errors, which involve no kernel kill and nothing of SLURM's."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from ..model.attempts import Cause, Diagnosis
from ..model.job import OomMatchers

_LANGUAGES = {
    "java": r"java\.lang\.OutOfMemoryError|insufficient memory for the Java Runtime"
    r"|Could not reserve enough space for \w* ?object heap",
    "python": r"\b(?:_?Array)?MemoryError\b",
    "cpp": r"\bstd::bad_alloc\b|\bSt9bad_alloc\b",
    "r": r"cannot allocate (?:vector|memory block) of size|vector memory (?:exhausted|limit)",
    "perl": r"Out of memory(?:!| during | in perl)",
}
PRESETS = {
    **_LANGUAGES,
    "common": "|".join([*_LANGUAGES.values(), r"Cannot allocate memory|memory exhausted"]),
}
_GPU = re.compile(
    r"(?:CUDA|HIP)(?: error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|(?:torch\.(?:cuda\.)?|cupy\.cuda\.memory\.)OutOfMemoryError"
    r"|OOM when allocating tensor.*GPU"
)
_LONGEST_LINE = 2000  # bounds the work of a user's regular expression


def parse_patterns(text: str) -> tuple[str, ...]:
    """A list of presets, or else one regular expression. Raises ValueError."""
    names = re.split(r"[\s,|]+", text.strip().lower())
    if all(name in PRESETS for name in names):
        return tuple(PRESETS[name] for name in names)
    example = f"write presets ({', '.join(PRESETS)}) or a regular expression such as 'heap.*full'"
    try:
        matches_anything = re.search(text, "")
    except re.error as error:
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
    if line := _find(_GPU.pattern, lines):
        return Diagnosis(Cause.GPU_OOM, f"its log says {line!r}")
    for pattern in matchers.patterns:
        if line := _find(pattern, lines):
            return Diagnosis(Cause.OOM, f"oom_patterns matches {line!r} in its log")
    if codes := matchers.exit_codes.intersection(exit_codes):
        return Diagnosis(Cause.OOM, f"its command exited with {min(codes)}, one of oom_exit_codes")
    for name, pattern in PRESETS.items():
        if line := _find(pattern, lines):
            remedy = f'To have such a failure retried with more memory, set oom_patterns="{name}".'
            return replace(outcome, hint=f"Its log says {line!r}. {remedy}")
    return outcome


def _without_echoes(logs: str, commands: Iterable[str]) -> list[str]:
    """Snakemake repeats a failed command in the log, and a command may name an error."""

    def shape(line: str) -> str:
        return re.sub(r"\d+|\s+", "", line)

    spoken = {shape(line) for command in commands for line in command.splitlines()}
    echoes = [line for line in spoken if len(line) >= 12]
    lines = (
        line[start : start + _LONGEST_LINE]
        for line in logs.splitlines()
        for start in range(0, len(line), _LONGEST_LINE // 2)
    )
    shapes = ((line, shape(line)) for line in lines)
    return [line for line, shaped in shapes if not any(echo in shaped for echo in echoes)]


def _find(pattern: str, lines: list[str]) -> str:
    """The matching part of the last line that matches, with a little context."""
    search = re.compile(pattern).search
    for line in reversed(lines):
        if match := search(line):
            return line[max(0, match.start() - 60) : match.end() + 100].strip()
    return ""
