"""The page's plots, each as SVG. They do not grow with the number of attempts."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ..model import text
from ..model.attempts import AttemptRecord, Cause
from ..model.text import ENDINGS, REFUSED, TOOL_ERROR, ending_name, escape_controls, shorten
from .summary import Summary

_MOST_BARS = 150  # beyond this, the timeline counts attempts instead of drawing each
_MOST_CURVE_POINTS = 200
_TIME_SLICES = 300
_SCATTER_CELLS = 32  # along each side of a scatter plot; a cell shows one point at most

COLOURS = {each.name: each.colour for each in (*ENDINGS.values(), TOOL_ERROR, REFUSED)}
SUCCESS, KILL = ENDINGS[Cause.SUCCESS].name, ENDINGS[Cause.OOM].name
GRANT_COLOUR = "#c9d0da"
_INK = "#4a5260"
_MARKS = {SUCCESS: ("o", 5), KILL: ("X", 8), TOOL_ERROR.name: ("^", 7)}  # shape and size
_WIDE_INCHES = 10.5
_SMALL_INCHES = (3.5, 2.3)
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "oomaware",
    "text.parse_math": False,  # a wildcard may hold dollar signs
    "font.size": 9,
    "axes.axisbelow": True,
    "axes.edgecolor": GRANT_COLOUR,
    "axes.formatter.limits": (-99, 99),
    "axes.formatter.useoffset": False,
    "axes.labelcolor": _INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#eceff3",
    "lines.markeredgecolor": "white",
    "lines.markeredgewidth": 0.4,
    "xtick.color": GRANT_COLOUR,
    "xtick.labelcolor": _INK,
    "ytick.color": GRANT_COLOUR,
    "ytick.labelcolor": _INK,
}

_Point = tuple[float, float]


def granted_against_peak(
    rules: Mapping[str, Summary], attempts: Mapping[str, list[AttemptRecord]]
) -> Markup:
    """Plot a row for each rule: its grants as a band, its peaks and kills as marks."""
    axes = _axes(_WIDE_INCHES, 0.7 + 0.25 * len(rules))
    marks: dict[str, list[_Point]] = {ending: [] for ending in _MARKS}
    for row, (rule, summary) in enumerate(rules.items()):
        if summary.min_mem_mb and summary.max_mem_mb:
            band = (summary.min_mem_mb / 1.02, summary.max_mem_mb * 1.02)
            axes.plot(band, (row, row), color=GRANT_COLOUR, linewidth=12, solid_capstyle="butt")
            unused = (summary.max_peak_mb or summary.min_mem_mb, summary.min_mem_mb)
            axes.plot(unused, (row, row), color=GRANT_COLOUR, linewidth=1)
        for ending, points in marks.items():
            points += [
                (mb, row) for mb in _distinct(map(marked_mb, _with_ending(attempts[rule], ending)))
            ]
    _draw_marks(axes, marks)
    axes.set_xscale("log")
    axes.set_xlim(axes.get_xlim()[0] / 1.3, axes.get_xlim()[1] * 1.3)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 10_000 * low else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda mb, _: text.size(mb)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("memory, on a logarithmic scale")
    _name_rows(axes, list(rules))
    return _svg(axes)


def peak_against_input(records: Sequence[AttemptRecord]) -> Markup:
    axes = _axes(*_SMALL_INCHES)
    unit, mb = _size_unit(max(record.job.input_mb or 0 for record in records))
    peak_unit, peak_mb = _size_unit(max(marked_mb(record) or 0 for record in records))
    marks = {
        ending: _thinned((r.job.input_mb, marked_mb(r)) for r in _with_ending(records, ending))
        for ending in _MARKS
    }
    _draw_marks(
        axes,
        {ending: [(x / mb, y / peak_mb) for x, y in points] for ending, points in marks.items()},
    )
    _from_origin(axes, f"input, {unit}", f"peak, {peak_unit}")
    return _svg(axes)


def timeline(records: Sequence[AttemptRecord]) -> Markup:
    """Plot attempts that ran: a bar for each or, if they are many, how many ran at a time."""
    starts = np.array([r.ended - (r.wall_s or 0) for r in records])
    ends = np.array([r.ended for r in records])
    unit, seconds = _time_unit(ends.max() - starts.min())
    starts, ends = (starts - starts.min()) / seconds, (ends - starts.min()) / seconds
    draw = _draw_bars if len(records) <= _MOST_BARS else _draw_stack
    axes = draw(records, starts.tolist(), ends.tolist())
    axes.set_xlim(left=0)
    axes.set_xlabel(f"{unit} since the first start")
    return _svg(axes)


def memory_over_time(record: AttemptRecord) -> Markup:
    axes = _axes(*_SMALL_INCHES)
    pieces = np.array_split(np.array(record.curve), min(len(record.curve), _MOST_CURVE_POINTS))
    times, used = np.array([piece[piece[:, 1].argmax()] for piece in pieces]).T
    unit, seconds = _time_unit(times.max())
    size_unit, mb = _size_unit(max(used.max(), record.mem_mb or 1))
    used, colour = used / mb, COLOURS[KILL]
    axes.fill_between(times / seconds, used, color=colour, alpha=0.12, linewidth=0)
    axes.plot(times / seconds, used, color=colour, linewidth=1.5)
    _draw_marks(axes, {KILL: [(times[-1] / seconds, used[-1])]})
    if record.mem_mb:
        axes.axhline(record.mem_mb / mb, color=_INK, linewidth=1, linestyle="--")
        axes.set_ylim(top=1.12 * max(record.mem_mb / mb, used.max()))
    _from_origin(axes, unit, f"in use, {size_unit}")
    return _svg(axes)


def _draw_bars(records: Sequence[AttemptRecord], starts: list[float], ends: list[float]) -> Axes:
    """Draw a bar for each attempt, with a row for each job."""
    names = [str(record.job) for record in records]
    rows = list(dict.fromkeys(names))
    colours = [COLOURS[ending_name(record)] for record in records]
    axes = _axes(_WIDE_INCHES, 0.7 + min(0.26 * len(rows), 6))
    axes.barh(
        [rows.index(name) for name in names],
        np.subtract(ends, starts),
        left=starts,
        height=0.65,
        color=colours,
        edgecolor=colours,  # keeps a short one visible
        linewidth=0.6,
    )
    _name_rows(axes, rows)
    if len(rows) > 40:
        axes.set_yticks([])
        axes.set_ylabel("one row for each job")
    return axes


def _draw_stack(records: Sequence[AttemptRecord], starts: list[float], ends: list[float]) -> Axes:
    """Draw how many attempts ran at a time, failed ones at the bottom, where a few still show."""
    axes = _axes(_WIDE_INCHES, 2.8)
    edges = np.linspace(0, max(ends), _TIME_SLICES + 1)
    below = np.zeros(_TIME_SLICES)
    endings = np.array([ending_name(record) for record in records])
    for ending, colour in reversed(COLOURS.items()):
        chosen = endings == ending
        if chosen.any():
            busy = _time_since(np.array(starts)[chosen], edges)
            busy -= _time_since(np.array(ends)[chosen], edges)
            above = below + np.diff(busy) / np.diff(edges)
            axes.stairs(above, edges, baseline=below, fill=True, color=colour)
            below = above
    axes.set_ylabel("attempts running")
    axes.grid(axis="y")
    return axes


# What goes into a plot.


def marked_mb(record: AttemptRecord) -> float | None:
    """Where an attempt's mark goes: at a success's peak, or at the grant that was too little."""
    return {Cause.SUCCESS: record.peak_mb, Cause.OOM: record.mem_mb}.get(record.outcome)


def _time_since(events: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """For each moment, the time passed since each earlier event, summed."""
    events = np.sort(events)
    earlier = np.searchsorted(events, moments)
    return np.asarray(earlier * moments - np.concatenate(([0], events.cumsum()))[earlier])


def _with_ending(records: Iterable[AttemptRecord], ending: str) -> Iterator[AttemptRecord]:
    return (record for record in records if ending_name(record) == ending)


def _distinct(sizes: Iterable[float | None]) -> list[float]:
    """The sizes, from the largest down, without those within 4% of the one before."""
    kept: list[float] = []
    for mb in sorted(filter(None, sizes), reverse=True):
        if not kept or mb < 0.96 * kept[-1]:
            kept.append(mb)
    return kept


def _thinned(candidates: Iterable[tuple[float | None, float | None]]) -> list[_Point]:
    """The highest point in each cell of a grid. Unlike a sample, this keeps every outlier."""
    points = sorted(((x, y) for x, y in candidates if x is not None and y), key=lambda p: p[1])
    width = max((x for x, _ in points), default=0) or 1
    cells = {
        (int(_SCATTER_CELLS * x / width), int(_SCATTER_CELLS * y / points[-1][1])): (x, y)
        for x, y in points
    }
    return list(cells.values())


def _time_unit(span_s: float) -> tuple[str, int]:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    return next((unit for unit in units if span_s >= 3 * unit[1]), ("seconds", 1))


def _size_unit(largest_mb: float) -> tuple[str, float]:
    units = (("GB", 1000), ("MB", 1), ("kB", 1 / 1024))
    return next((unit for unit in units if largest_mb >= 3 * unit[1]), ("bytes", 1 / 1024**2))


# Drawing.


@contextmanager
def style() -> Iterator[None]:
    """Use our own plot style within this context, whatever the user's matplotlibrc says."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        yield


def _axes(width: float, height: float) -> Axes:
    return Figure(figsize=(width, height), layout="constrained").add_subplot()


def _draw_marks(axes: Axes, marks: Mapping[str, Sequence[_Point]]) -> None:
    for ending, points in marks.items():
        if points:
            shape, size = _MARKS[ending]
            axes.plot(*zip(*points, strict=True), shape, color=COLOURS[ending], markersize=size)


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [_label(escape_controls(name)) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _label(name: str) -> str:
    """Long names often differ only at their ends, so the middle is left out."""
    return name if len(name) <= 36 else shorten(name, 22) + name[-14:]


def _from_origin(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.03)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid()


def _svg(axes: Axes) -> Markup:
    """The `svg` element alone, without the ids that would repeat from plot to plot."""
    buffer = io.StringIO()
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(buffer, format="svg", metadata=blank, transparent=True)
    svg = buffer.getvalue()
    svg = re.sub(r'<g id="[\w.]+">', "<g>", svg[svg.index("<svg") :])
    return Markup(re.sub(r"\s*\n\s*", " ", svg))  # matplotlib has escaped the text
