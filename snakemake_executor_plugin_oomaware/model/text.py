"""Words and figures as every report prints them."""

import math
import time
from collections.abc import Sequence

from .attempts import AttemptRecord, Cause, was_refused

MISSING = "-"
CAUSE_NAMES = {
    Cause.SUCCESS: "succeeded",
    Cause.OOM: "out of memory",
    Cause.TIMEOUT: "out of time",
    Cause.PREEMPTED: "preempted",
    Cause.NODE_FAIL: "node failed",
    Cause.CANCELLED: "cancelled",
    Cause.GPU_OOM: "out of GPU memory",
    Cause.FAILED: "failed",
    Cause.LOST: "lost",
}
TOOL_ERROR = "tool's own memory error"
REFUSED = "not submitted"


def ending_name(record: AttemptRecord) -> str:
    """Name how an attempt ended. A tool's memory error and a refusal have names of their own."""
    if record.outcome is Cause.OOM and record.by_tool:
        return TOOL_ERROR
    if record.outcome is Cause.FAILED and was_refused(record):
        return REFUSED
    return CAUSE_NAMES[record.outcome]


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
