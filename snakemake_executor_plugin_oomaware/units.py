"""Sizes and times, as people type them and as we print them.

One MB here is one unit of Snakemake's `mem_mb`, which is also one unit of `sbatch --mem`.
Decimal units are read as Snakemake reads them (16G is 16000) and binary units as SLURM counts
them (16GiB is 16384), so a ceiling holds whichever of the two its author had in mind.
"""

import math
import re

OFF = ("off", "false", "no", "none", "never")  # YAML turns a bare `off` or `no` into False
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(i?)b?)?")
_SPAN = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_SECONDS_IN = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}


def parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "0", *OFF):
        raise ValueError("write true or false")
    return text.lower() not in ("0", *OFF)


def parse_size(text: str) -> int:
    """Read `4000`, `16G`, `16 gb` or `1.5GiB` as MB, or raise ValueError."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise ValueError("write a size such as 4000, 16G or 1.5GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix or "m") - 1
    return math.ceil(round(float(number) * math.pow(1024 if binary else 1000, power), 6))


def parse_minutes(text: str) -> int:
    """Read `90`, `2h`, `2d12h`, `1:30:00` or `1-12:00:00` as minutes, or raise ValueError."""
    return math.ceil(parse_seconds(text) / 60)


def parse_seconds(text: str) -> float:
    """Like `parse_minutes`, unrounded. A bare `1:30` is refused: it has two readings."""
    text = text.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text) * 60
    clock = _CLOCK.fullmatch(text)
    if clock and (clock[1] or clock[4]):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    spans = _SPAN.findall(text)
    if spans and not _SPAN.sub("", text) and all(unit in _SECONDS_IN for _, unit in spans):
        return sum(float(number) * _SECONDS_IN[unit] for number, unit in spans)
    raise ValueError("write a time such as 90m, 2h or 1-12:00:00")


def as_unquoted_clock(text: str) -> str | None:
    """YAML reads a bare `1:30:00` as 5400. Return the clock that `text` may have been."""
    if not text.isdecimal() or int(text) < 3600:
        return None
    minutes, seconds = divmod(int(text), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """`1 job`, `2 jobs`."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
