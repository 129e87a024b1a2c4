"""SLURM's short form for lists of nodes."""

import itertools
import re

_HOST = re.compile(r"(?:[^,\s\[\]]|\[[^\]]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_RANGE = re.compile(r"([0-9]+)-([0-9]+)")
_NO_NODES = {"", "(null)", "None", "None assigned", "n/a"}


def expand(text: str) -> list[str]:
    """`n[01-03,7],m1` gives n01, n02, n03, n7, m1. SLURM's words for no nodes give none."""
    if text.strip() in _NO_NODES:
        return []
    return [name for host in _HOST.findall(text) for name in _names(host)]


def _names(host: str) -> list[str]:
    parts = _BRACKETS.split(host)  # what stood in brackets is at the odd positions
    choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(pieces) for pieces in itertools.product(*choices)]


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.replace(" ", "").split(","):
        if match := _RANGE.fullmatch(item):
            first, last = match.groups()
            numbers += (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
        else:
            numbers.append(item)
    return numbers
