"""The HTML report: one file with nothing to fetch, which opens with what to do."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import chain, islice, zip_longest

import jinja2
from markupsafe import Markup

from ..model import text
from ..model.attempts import AttemptRecord, Cause, by_rule, in_order, jobs_of
from ..model.text import ending_name, escape_controls
from ..sizing.suggestions import Suggestion, profile_block
from ..units import counted
from . import plots, tables
from .idle import Idle
from .summary import Summary, summarize, summarize_by, summarize_rules, summarize_values
from .waste import worst_first

_MOST_WASTEFUL = 5
_MOST_VALUES = 1000
_MOST_RULE_ROWS = 30
_MOST_SCATTER_PLOTS = 12
_MOST_CURVES = 6
_MOST_SETBACKS = 50


def render(
    records: Sequence[AttemptRecord],
    run_ids: Sequence[str],
    idle: Idle,
    suggestions: Sequence[Suggestion],
    by: str | None = None,
) -> str:
    """The whole page, for at least one record. `by` names a wildcard to sum the cost by."""
    records = in_order(records)
    rules, wasteful = summarize_rules(records), worst_first(records, suggestions)
    setbacks = [record for record in records if record.outcome is not Cause.SUCCESS]
    endings = {ending_name(record) for record in records if record.wall_s}
    script = (files(__package__) / "templates" / "sort.js").read_text(encoding="utf-8")
    with plots.style():
        drawn = _draw(records, rules)
    return _template().render(
        runs=text.run_names(run_ids),
        first=min(record.submitted for record in records),
        last=max(record.ended for record in records),
        total=summarize(records),
        idle=idle,
        packs=any(record.packed for record in records),
        unfinished=[rule for rule, summary in rules.items() if summary.succeeded < summary.jobs],
        wasteful=wasteful[:_MOST_WASTEFUL],
        wasteful_count=len(wasteful),
        block=Markup("\n").join(profile_block(suggestions).splitlines()),
        by=by,
        values=by and _value_rows(records, by),
        rules=list(rules.items()),
        endings=[ending for ending in plots.COLOURS if ending in endings],
        setback_count=len(setbacks),
        setbacks=in_order(_of_each_kind(setbacks)[:_MOST_SETBACKS]),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
        **drawn,
    )


def _value_rows(records: Sequence[AttemptRecord], wildcard: str) -> list[tuple[str, Summary]]:
    """The costliest values of the wildcard, and one row for all others."""
    values = summarize_values(records, wildcard)
    shown = dict(islice(values.items(), _MOST_VALUES))
    rows = [(tables.value_name(wildcard, value), summary) for value, summary in shown.items()]
    if others := len(values) - len(shown):
        parts = summarize_by(records, lambda record: record.job.wildcards.get(wildcard) in shown)
        rows.append((f"({counted(others, 'other')})", parts[False]))
    return rows


def _draw(records: Sequence[AttemptRecord], rules: Mapping[str, Summary]) -> dict[str, object]:
    attempts = by_rule(records)
    sized = [rule for rule, summary in rules.items() if summary.max_mem_mb or summary.max_peak_mb]
    shown = {rule: rules[rule] for rule in sized[:_MOST_RULE_ROWS]}
    with_input = [rule for rule in rules if _plottable_jobs(attempts[rule]) > 1]
    ran = [record for record in records if record.wall_s]
    killed = [record for record in records if ending_name(record) == plots.KILL and record.curve]
    return {
        "sized_count": len(sized),
        "shown_count": len(shown),
        "granted": shown and plots.granted_against_peak(shown, attempts),
        "scatter_count": len(with_input),
        "scatters": {
            rule: plots.peak_against_input(attempts[rule])
            for rule in with_input[:_MOST_SCATTER_PLOTS]
        },
        "timeline": ran and plots.timeline(ran),
        "curves": [
            (record, plots.memory_over_time(record))
            for record in _of_each_kind(killed)[:_MOST_CURVES]
        ],
    }


def _plottable_jobs(records: Sequence[AttemptRecord]) -> int:
    return len(jobs_of(r for r in records if r.job.input_mb is not None and plots.marked_mb(r)))


def _of_each_kind(records: Sequence[AttemptRecord]) -> list[AttemptRecord]:
    """Pick records from each rule and cause in turn, so that rare ones are shown too."""
    kinds: dict[tuple[str, str], list[AttemptRecord]] = {}
    for record in records:
        kinds.setdefault((record.job.rule, ending_name(record)), []).append(record)
    turns = zip_longest(*(kind[:_MOST_SETBACKS] for kind in kinds.values()))
    return list(filter(None, chain.from_iterable(turns)))


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else escape_controls(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        text=text,
        counted=counted,
        number="{:,}".format,
        tables=tables,
        plots=plots,
    )
    return environment.get_template("report.html")
