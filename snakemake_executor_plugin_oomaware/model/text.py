"""Words, colours and figures as every report shows them."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .attempts import AttemptRecord, Cause, was_refused

MISSING = "-"


class Ending(NamedTuple):
    """The words and the colour for one way in which an attempt can end."""

    name: str
    colour: str
    happened: str  # completes "The job ..."
    remedy: str = "Run Snakemake again."  # unless `advice.py` can tell more from the evidence


# In the order of the page's legend. The colours are after Okabe and Ito, and can be told apart
# with any kind of colour blindness.
ENDINGS = {
    Cause.SUCCESS: Ending("succeeded", "#0072b2", "succeeded"),
    Cause.OOM: Ending(
        *("out of memory", "#d55e00", "ran out of memory"),
        "Give the rule more memory, then run Snakemake again.",
    ),
    Cause.TIMEOUT: Ending(
        *("out of time", "#e69f00", "reached its time limit"),
        "Give the rule a longer runtime, then run Snakemake again.",
    ),
    Cause.GPU_OOM: Ending(
        "out of GPU memory",
        "#cc79a7",
        "ran out of GPU memory, which more host memory would not mend",
        "Ask for a larger GPU with gpu_model, or have the tool use less, as with smaller batches.",
    ),
    Cause.PREEMPTED: Ending(
        *("preempted", "#56b4e9", "was preempted"),
        "Run Snakemake again, if possible in a partition or QOS whose jobs are not preempted.",
    ),
    Cause.NODE_FAIL: Ending(
        *("node failed", "#009e73", "lost its node"),
        "Run Snakemake again, and tell the cluster's admins if the same node keeps failing.",
    ),
    Cause.FAILED: Ending(
        "failed", "#30343b", "failed", "Fix what the log shows, then run Snakemake again."
    ),
    Cause.CANCELLED: Ending("cancelled", "#8a919c", "was cancelled"),
    Cause.LOST: Ending(
        *("lost", "#b5a642", "is lost"),
        "Check that the disk and your quota have room for its result, then run Snakemake again.",
    ),
}
TOOL_ERROR = ENDINGS[Cause.OOM]._replace(name="tool's own memory error", colour="#7b4fa6")
REFUSED = Ending(
    *("not submitted", "#6b4a2b", "could not be submitted"),
    "Do what that message asks, or show it to the cluster's admins.",
)


def ending_name(record: AttemptRecord) -> str:
    """Name how an attempt ended. A tool's memory error and a refusal have names of their own."""
    if record.outcome is Cause.OOM and record.by_tool:
        return TOOL_ERROR.name
    if record.outcome is Cause.FAILED and was_refused(record):
        return REFUSED.name
    return ENDINGS[record.outcome].name


def escape_controls(text: str) -> str:
    """Spell out whatever a terminal would obey or hide: escapes, line breaks, bidi marks."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def megabytes(mb: float | None) -> str:
    return MISSING if mb is None else f"{mb:.0f} MB"


def span(low: float | None, high: float | None) -> str:
    """A range such as `500-2000`, or `500` where both ends agree."""
    if low is None or high is None:
        return MISSING
    return "-".join(dict.fromkeys((f"{low:.0f}", f"{high:.0f}")))


def figure(value: float | None) -> str:
    """A number rounded for reading: `1,234`, `12.3`, `0.0012`."""
    if value is None:
        return MISSING
    if not value or value >= 100:
        return f"{value:,.0f}"
    magnitude = math.floor(math.log10(abs(float(f"{value:.2g}"))))  # 0.00999 counts as 0.01
    return f"{value:.{max(1, 1 - magnitude)}f}"


def size(mb: float) -> str:
    """`350 MB`, `1.5 GB`."""
    return _scaled(mb, {"MB": 1, "GB": 1e3, "TB": 1e6})


def length(seconds: float) -> str:
    """`42 s`, `3.1 min`, `26.2 h`."""
    return _scaled(seconds, {"s": 1, "min": 60, "h": 3600})


def memory_time(gb_hours: float) -> str:
    """`24 GB-s`, `5.5 GB-min`, `120 GB-h`, `3.2 TB-h`."""
    return _scaled(gb_hours, {"GB-s": 1 / 3600, "GB-min": 1 / 60, "GB-h": 1, "TB-h": 1000})


def cpu_time(cpu_hours: float) -> str:
    """`24 CPU-s`, `5.5 CPU-min`, `12,000 CPU-h`."""
    return _scaled(cpu_hours, {"CPU-s": 1 / 3600, "CPU-min": 1 / 60, "CPU-h": 1})


def _scaled(value: float, units: Mapping[str, float]) -> str:
    """The value in the largest of the units that it fills. They come in ascending order."""
    if not value:
        return "0"
    filled = (unit for unit in reversed(list(units)) if round(value / units[unit], 2) >= 1)
    unit = next(filled, next(iter(units)))
    number = value / units[unit]
    digits = f"{number:,.0f}" if number >= 100 else f"{round(number, 2):.3g}"
    return f"{'<0.01' if digits == '0' else digits} {unit}"


def percent(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{fraction:.0%}"


def duration(seconds: float | None) -> str:
    """A length of time: `42s`, `3m05s`, `26h10m`."""
    if seconds is None:
        return MISSING
    minutes, rest = divmod(max(0, round(seconds)), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def moment(unix_seconds: float) -> str:
    """Local time, to the minute."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(unix_seconds))


def run_names(run_ids: Sequence[str]) -> str:
    if len(run_ids) == 1:
        return f"run {run_ids[0]}"
    return f"{len(run_ids)} runs, {run_ids[0]} to {run_ids[-1]}"
