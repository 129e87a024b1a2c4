"""The HTML report: one file, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest

import jinja2
from markupsafe import Markup

from ..model.attempts import AttemptRecord, Cause
from ..units import counted
from . import plots, text
from .jobs import by_rule, in_order, jobs_of
from .suggestions import profile_block, suggest
from .summary import TABLES, Summary, summarize, summarize_rules

_MOST_RULE_ROWS = 100
_MOST_SCATTER_PLOTS = 12
_MOST_CURVES = 6
_MOST_SETBACKS = 50


def render(records: Sequence[AttemptRecord], run_ids: Sequence[str]) -> str:
    records = in_order(records)
    rules, attempts = summarize_rules(records), by_rule(records)
    setbacks = [record for record in records if record.outcome is not Cause.SUCCESS]
    endings = {text.ending_name(record) for record in records if record.wall_s}
    with plots.style():
        drawn = _draw(records, rules, attempts)
    return _template().render(
        runs=text.run_names(run_ids),
        first=min(record.submitted for record in records),
        last=max(record.ended for record in records),
        total=summarize(records),
        rules=rules,
        endings=[ending for ending in plots.COLOURS if ending in endings],
        setback_count=len(setbacks),
        setbacks=in_order(_of_each_kind(setbacks)[:_MOST_SETBACKS]),
        block=Markup("\n").join(profile_block(suggest(records)).splitlines()),
        **drawn,
    )


def _draw(
    records: Sequence[AttemptRecord],
    rules: Mapping[str, Summary],
    attempts: Mapping[str, list[AttemptRecord]],
) -> dict[str, object]:
    """Draw the plots. Matplotlib has escaped their text, so they can go into HTML as they are."""
    sized = [rule for rule, summary in rules.items() if summary.max_mem_mb or summary.max_peak_mb]
    shown = {rule: rules[rule] for rule in sized[:_MOST_RULE_ROWS]}
    with_input = [rule for rule in rules if _plottable_jobs(attempts[rule]) > 1]
    ran = [record for record in records if record.wall_s]
    killed = [
        record for record in records if text.ending_name(record) == plots.KILL and record.curve
    ]
    return {
        "sized_count": len(sized),
        "shown_count": len(shown),
        "granted": shown and Markup(plots.granted_against_peak(shown, attempts)),
        "scatter_count": len(with_input),
        "scatters": {
            rule: Markup(plots.peak_against_input(attempts[rule]))
            for rule in with_input[:_MOST_SCATTER_PLOTS]
        },
        "timeline": ran and Markup(plots.timeline(ran)),
        "curves": [
            (record, Markup(plots.memory_over_time(record)))
            for record in _of_each_kind(killed)[:_MOST_CURVES]
        ],
    }


def _plottable_jobs(records: Sequence[AttemptRecord]) -> int:
    return len(jobs_of(r for r in records if r.job.input_mb is not None and plots.marked_mb(r)))


def _of_each_kind(records: Sequence[AttemptRecord]) -> list[AttemptRecord]:
    """Pick records from each rule and cause in turn, so that rare ones are shown too."""
    kinds: dict[tuple[str, str], list[AttemptRecord]] = {}
    for record in records:
        kinds.setdefault((record.job.rule, text.ending_name(record)), []).append(record)
    turns = zip_longest(*(kind[:_MOST_SETBACKS] for kind in kinds.values()))
    return list(filter(None, chain.from_iterable(turns)))


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: (
            value if isinstance(value, Markup) else text.escape_controls(str(value))
        ),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        text=text,
        counted=counted,
        tables=TABLES,
        colours=plots.COLOURS,
        plots=plots,
    )
    return environment.get_template("report.html")
