"""`oomaware report`: what a run ran into and what it cost, by rule or by a wildcard."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ..errors import UsageError
from ..model.attempts import AttemptRecord, in_order
from ..model.text import moment, run_names, shorten
from ..reports import export, tables
from ..reports.idle import Idle
from ..reports.summary import Summary, summarize, summarize_rules, summarize_values
from ..store.packs import read_packs
from ..units import counted
from . import project, terminal
from .terminal import Exit, Styled, Subparsers, add_command

_WIDEST_VALUE = 60  # a group's may list hundreds of samples


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "report",
        run,
        summary="show what ran out and what it cost, by rule or by sample",
        description="Show, by rule, what ran out, how the memory, CPUs and time granted compare "
        "with those used, and how long jobs waited. It reads this plugin's history, not "
        "SLURM's accounting.",
        example="oomaware report\noomaware report --by sample\n"
        "oomaware report --all --html report.html",
    )
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--run", dest="run_id", metavar="ID", help="this run instead of the latest")
    scope.add_argument("--all", action="store_true", help="all runs of this directory")
    parser.add_argument("--by", metavar="WILDCARD", help="sum over all rules by this wildcard")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print rules and attempts as JSON")
    form.add_argument("--csv", action="store_true", help="print attempts, or --by's rows, as CSV")
    form.add_argument("--html", type=Path, metavar="FILE", help="write one page with plots")
    project.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    here = project.Project.of(args)
    if args.run_id:
        records = here.records([here.find_run(args.run_id)])
    else:
        records = here.records(here.run_ids()) if args.all else here.latest_records()
    if not records:
        return here.say_no_history()
    run_ids = list(dict.fromkeys(record.run_id for record in records))
    if args.by is not None:
        _check_wildcard(args.by, records)
    idle = Idle.of(read_packs(here.history), records)
    if args.json:
        print(export.as_json(records, run_ids, idle, args.by))
    elif args.csv:
        attempts = map(export.attempt_fields, in_order(records))
        rows = export.value_fields(records, args.by) if args.by else list(attempts)
        export.write_csv(sys.stdout, rows[0], rows)
    elif args.html:
        evidence = records if args.run_id else here.remembered()  # as for `oomaware suggest`
        _write_page(args.html, _page(records, run_ids, idle, evidence, args.by))
    else:
        _print_tables(records, run_ids, idle, args.by)
    return Exit.OK


def _check_wildcard(wildcard: str, records: Sequence[AttemptRecord]) -> None:
    known = sorted({name for record in records for name in record.job.wildcards})
    if wildcard not in known:
        others = f"Theirs are: {', '.join(known)}." if known else "They have none."
        raise UsageError(f"No job in this report has the wildcard '{wildcard}'. {others}")


def _page(
    records: Sequence[AttemptRecord],
    run_ids: Sequence[str],
    idle: Idle,
    evidence: Sequence[AttemptRecord],
    by: str | None,
) -> str:
    if not find_spec("matplotlib"):
        raise UsageError(
            "--html needs matplotlib. Install this package's `report` extra, or run "
            "`pip install matplotlib`."
        )
    from ..reports.page import render
    from ..sizing.suggestions import suggest

    return render(records, run_ids, idle, suggest(evidence), by)


def _write_page(path: Path, page: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Can't write {path}: {error.strerror}.") from error
    terminal.note(f"Wrote {path}.")


def _print_tables(
    records: Sequence[AttemptRecord], run_ids: Sequence[str], idle: Idle, by: str | None
) -> None:
    total, packs = summarize(records), any(record.packed for record in records)
    terminal.say(
        Styled(f"Report on {run_names(run_ids)}", "bold"),
        f": {counted(total.jobs, 'job')}, {counted(total.attempts, 'attempt')}",
        f" in {counted(total.slurm_jobs, 'SLURM job')}" if total.slurm_jobs else "",
        f", the last of which ended {moment(max(record.ended for record in records))}",
    )
    if by:
        values = summarize_values(records, by).items()
        rows = [(shorten(tables.value_name(by, value), _WIDEST_VALUE), s) for value, s in values]
        shown = {f"Cost by {by}": tables.COST}
    else:
        rows = list(summarize_rules(records).items())
        shown = {"Memory": tables.MEMORY, "CPUs, time and queue wait": tables.TIME}
    for title, columns in shown.items():
        terminal.say()
        terminal.say(Styled(title, "bold"))
        _print_table(by or "rule", rows, total, tables.shown(columns, packs=packs))
    terminal.say()
    if idle.packs:
        terminal.say(idle.sentence(total))
    terminal.say(
        f"Next: `oomaware explain {f'{by}=VALUE' if by else 'RULE'}` for the evidence, "
        "`oomaware suggest` for sizes."
    )


def _print_table(
    kind: str, rows: Sequence[tuple[str, Summary]], total: Summary, columns: Sequence[tables.Column]
) -> None:
    if max(total.gb_hours_granted, total.gb_hours_used, total.cpu_hours_granted) < 1:
        columns = [column.in_seconds() for column in columns]
    lines: list[list[str | Styled]] = [
        [_name_cell(name, summary), *(column.plain(summary) for column in columns)]
        for name, summary in rows
    ]
    if len(rows) > 1:
        cells = ("(all)", *(column.plain(total) for column in columns))
        lines.append([Styled(cell, "bold") for cell in cells])
    terminal.table([f"\n{kind}", *(column.heading for column in columns)], lines)


def _name_cell(name: str, summary: Summary) -> str | Styled:
    return Styled(name, "red") if summary.attempts > summary.succeeded else name
