"""SLURM's ways of writing states, job ids, sizes and times."""

import re
from enum import StrEnum
from functools import lru_cache


class State(StrEnum):
    """The states that we act on. Any other means that the job may yet run or write."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    COMPLETING = "COMPLETING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    TIMEOUT = "TIMEOUT"
    NODE_FAIL = "NODE_FAIL"
    BOOT_FAIL = "BOOT_FAIL"
    PREEMPTED = "PREEMPTED"
    DEADLINE = "DEADLINE"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"


ENDED = frozenset(State) - {State.PENDING, State.RUNNING, State.COMPLETING}
_ID = re.compile(r"(\d+)(?:_(?:\d+|\[([\d,:-]+)(?:%\d+)?\]))?")


def split_id(slurm_id: str) -> tuple[str, str]:
    """The job and its array task, which is "" outside an array."""
    job, _, task = slurm_id.partition("_")
    return job, task


def expand_ids(text: str) -> list[str]:
    """`7`, `7_2` or `7_[0-8:2,11%4]`; none for other text."""
    match = _ID.fullmatch(text)
    if not match or not match[2]:
        return [text] if match else []
    return [
        f"{match[1]}_{index}"
        for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", match[2])
        for index in range(int(first), int(last or first) + 1, int(step or 1))
    ]


def number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def megabytes(text: str) -> float | None:
    """`500` or `1.5G`, where G is 1024 M."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(?:([KMGTP])I?B?)?", text.upper())
    return float(match[1]) * 1024.0 ** ("KMGTP".index(match[2] or "M") - 1) if match else None


def tres(text: str) -> dict[str, float]:
    """The amounts in `cpu=4,mem=2G,gres/gpu=1`, with memory in MB."""
    found = re.findall(r"(?:^|,)([^=,]+)=(\d+(?:\.\d+)?)([KMGTP]?)(?=,|$)", text)
    return {
        name: (megabytes(amount + unit) or 0) * (1024**2 if unit and name != "mem" else 1)
        for name, amount, unit in found
    }


@lru_cache  # thousands of rows share a few values
def seconds(text: str) -> int | None:
    """`[[D-]H:]M:S`; None for `UNLIMITED` and the like."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)
    if not match:
        return None
    days, hours, mins, secs = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + mins) * 60 + secs


def minutes(text: str) -> int | None:
    total = seconds(text)
    return None if total is None else -(-total // 60)
