"""The HTML report: one file, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest

import jinja2
from markupsafe import Markup

from ..model.attempts import AttemptRecord, Cause
from ..units import counted
from . import plots, text
from .jobs import by_rule, in_order
from .suggestions import profile_block, suggest
from .summary import Summary, summarize, summarize_rules, table_row

_MOST_RULE_ROWS = 100
_MOST_SCATTER_PLOTS = 12
_MOST_CURVES = 6
_MOST_SETBACKS = 50


def render(records: Sequence[AttemptRecord], run_ids: Sequence[str]) -> str:
    records = in_order(records)
    rules, attempts = summarize_rules(records), by_rule(records)
    setbacks = [record for record in records if record.outcome is not Cause.SUCCESS]
    outcomes = {record.outcome for record in records}
    with plots.style():
        drawn = _draw(records, rules, attempts)
    return _template().render(
        runs=text.run_names(run_ids),
        first=min(record.submitted for record in records),
        last=max(record.ended for record in records),
        total=summarize(records),
        rules=rules,
        causes=[cause for cause in plots.COLOURS if cause in outcomes],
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
    """Matplotlib has escaped the text in the plots, so they pass as markup."""
    sized = [rule for rule, summary in rules.items() if summary.max_mem_mb or summary.max_peak_mb]
    shown = {rule: rules[rule] for rule in sized[:_MOST_RULE_ROWS]}
    with_input = [rule for rule in rules if any(map(_has_input_and_peak, attempts[rule]))]
    ran = [record for record in records if record.wall_s]
    killed = [record for record in records if record.outcome is Cause.OOM and record.curve]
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


def _has_input_and_peak(record: AttemptRecord) -> bool:
    size = {Cause.SUCCESS: record.peak_mb, Cause.OOM: record.mem_mb}.get(record.outcome)
    return record.job.input_mb is not None and bool(size)


def _of_each_kind(records: Sequence[AttemptRecord]) -> list[AttemptRecord]:
    """Take turns among rules and causes, so that a common one does not crowd out a rare one."""
    kinds: dict[tuple[str, Cause], list[AttemptRecord]] = {}
    for record in records:
        kinds.setdefault((record.job.rule, record.outcome), []).append(record)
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
        table_row=table_row,
        colours=plots.COLOURS,
        grant_colour=plots.GRANT_COLOUR,
    )
    return environment.get_template("report.html")
