"""The columns of the report's tables. The terminal has a unit for each, the page for each cell."""

from collections.abc import Callable
from typing import NamedTuple, Self

from ..model import text
from .summary import Summary


class Quantity(NamedTuple):
    """How to write a figure: in the unit of its column's heading, and in one that suits it."""

    plain: Callable[[float], str]
    scaled: Callable[[float], str]


_COUNT = Quantity("{:.0f}".format, "{:,.0f}".format)
_FIGURE = Quantity(text.figure, text.figure)
_PERCENT = Quantity(text.percent, text.percent)
_MB = Quantity(_COUNT.plain, text.size)
_GB_HOURS = Quantity(text.figure, text.memory_time)
_CPU_HOURS = Quantity(text.figure, text.cpu_time)
_SECONDS = Quantity(text.duration, text.length)
_MINUTES = Quantity(_COUNT.plain, lambda minutes: text.length(60 * minutes))


class Column(NamedTuple):
    heading: str  # in the terminal, on two lines
    title: str  # on the page
    quantity: Quantity
    field: str  # of a Summary
    least: str = ""  # the field with the other end, if the column shows a range

    def value(self, summary: Summary) -> float | None:
        value: float | None = getattr(summary, self.field)
        return value

    def plain(self, summary: Summary) -> str:
        return "-".join(self._ends(summary, self.quantity.plain))

    def scaled(self, summary: Summary) -> str:
        return " \N{EN DASH} ".join(self._ends(summary, self.quantity.scaled))

    def in_seconds(self) -> Self:
        """For the terminal, the same column with GB-seconds or CPU-seconds in place of hours."""
        if self.quantity not in (_GB_HOURS, _CPU_HOURS):
            return self
        quantity = self.quantity._replace(plain=lambda hours: text.figure(3600 * hours))
        return self._replace(heading=self.heading.replace("-h", "-s"), quantity=quantity)

    def _ends(self, summary: Summary, write: Callable[[float], str]) -> dict[str, None]:
        ends = (getattr(summary, self.least or self.field), self.value(summary))
        return dict.fromkeys(text.MISSING if end is None else write(end) for end in ends)


Table = tuple[Column, ...]

_ENDS = (
    Column("\njobs", "jobs", _COUNT, "jobs"),
    Column("SLURM\njobs", "SLURM jobs", _COUNT, "slurm_jobs"),
    Column("\ndone", "done", _COUNT, "succeeded"),
    Column("out of\nmemory", "out of memory", _COUNT, "kills"),
    Column("out of\ntime", "out of time", _COUNT, "timeouts"),
    Column("other\nfails", "other fails", _COUNT, "other_failures"),
)
_MEMORY_COST = (
    Column("max peak\nMB", "largest peak", _MB, "max_peak_mb"),
    Column("GB-h\ngranted", "memory granted", _GB_HOURS, "gb_hours_granted"),
    Column("GB-h\nused", "memory used", _GB_HOURS, "gb_hours_used"),
    Column("GB-h\nlost", "memory lost", _GB_HOURS, "gb_hours_lost"),
)
_CPU_COST = (
    Column("CPU-h\ngranted", "CPU granted", _CPU_HOURS, "cpu_hours_granted"),
    Column("CPU-h\nused", "CPU used", _CPU_HOURS, "cpu_hours_used"),
)
MEMORY: Table = (
    *_ENDS,
    Column("granted\nMB", "size", _MB, "max_mem_mb", "min_mem_mb"),
    *_MEMORY_COST,
)
TIME: Table = (
    Column("\nthreads", "threads", _COUNT, "max_threads"),
    Column("CPUs\ngranted", "CPUs", _COUNT, "max_cpus"),
    Column("CPUs\nused", "CPUs busy", _FIGURE, "mean_cpus_used"),
    Column("CPU\neff.", "CPU efficiency", _PERCENT, "cpu_efficiency"),
    *_CPU_COST,
    Column("max\ntime", "longest job", _SECONDS, "max_wall_s"),
    Column("limit,\nminutes", "time limit", _MINUTES, "max_runtime_min", "min_runtime_min"),
    Column("max of\nlimit", "most of limit", _PERCENT, "max_time_fraction"),
    Column("median\nwait", "median wait", _SECONDS, "median_queue_s"),
    Column("max\nwait", "longest wait", _SECONDS, "max_queue_s"),
)
COST: Table = (*_ENDS, *_MEMORY_COST, *_CPU_COST)


def shown(columns: Table, *, packs: bool) -> list[Column]:
    """Without packs, each attempt is a SLURM job, and that column would say nothing."""
    return [column for column in columns if packs or column.field != "slurm_jobs"]


def value_name(wildcard: str, value: str | None) -> str:
    """What the row of `report --by WILDCARD` for this value is called."""
    return f"(no {wildcard})" if value is None else value or '""'
