"""`oomaware report`: what a run ran into and what it cost, by rule."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ..errors import UsageError
from ..model.attempts import AttemptRecord, in_order
from ..model.text import moment, run_names
from ..reports import export
from ..reports.summary import TABLES, Summary, summarize, summarize_rules
from ..units import counted
from . import project, terminal
from .terminal import Exit, Styled, Subparsers, add_command


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "report",
        run,
        summary="show by rule what ran out, and the memory, CPUs and time used",
        description="Show, by rule, what ran out, how the memory, CPUs and time granted compare "
        "with those used, and how long jobs waited. It reads this plugin's history, not "
        "SLURM's accounting.",
        example="oomaware report\noomaware report --all --html report.html",
    )
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--run", dest="run_id", metavar="ID", help="this run instead of the latest")
    scope.add_argument("--all", action="store_true", help="all runs of this directory")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print rules and attempts as JSON")
    form.add_argument("--csv", action="store_true", help="print the attempts as CSV")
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
    if args.json:
        print(export.as_json(records, run_ids))
    elif args.csv:
        rows = [export.attempt_fields(record) for record in in_order(records)]
        export.write_csv(sys.stdout, rows[0], rows)
    elif args.html:
        _write_page(args.html, records, run_ids)
    else:
        _print_table(records, run_ids)
    return Exit.OK


def _write_page(path: Path, records: Sequence[AttemptRecord], run_ids: Sequence[str]) -> None:
    if not find_spec("matplotlib"):
        raise UsageError(
            "--html needs matplotlib. Install this package's `report` extra, or run "
            "`pip install matplotlib`."
        )
    from ..reports.page import render

    page = render(records, run_ids)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Can't write {path}: {error.strerror}.") from error
    terminal.note(f"Wrote {path}.")


def _print_table(records: Sequence[AttemptRecord], run_ids: Sequence[str]) -> None:
    total, rules = summarize(records), summarize_rules(records)
    terminal.say(
        Styled(f"Report on {run_names(run_ids)}", "bold"),
        f": {counted(total.jobs, 'job')}, {counted(total.attempts, 'attempt')}",
        f", the last of which ended {moment(max(record.ended for record in records))}",
    )
    for title, row in TABLES.items():
        rows = [
            [_rule_cell(rule, summary), *row(summary).values()] for rule, summary in rules.items()
        ]
        if len(rules) > 1:
            rows.append([Styled(cell, "bold") for cell in ("(all)", *row(total).values())])
        terminal.say()
        terminal.say(Styled(title, "bold"))
        terminal.table(["\nrule", *row(total)], rows)
    terminal.say()
    terminal.say("Next: `oomaware explain RULE` for the evidence, `oomaware suggest` for sizes.")


def _rule_cell(rule: str, summary: Summary) -> str | Styled:
    return Styled(rule, "red") if summary.attempts > summary.succeeded else rule
