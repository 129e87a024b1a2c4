"""`oomaware plan`: what a run would ask SLURM for, and whether it can start."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from ..model.text import figure, span
from ..units import counted
from . import terminal
from .terminal import Exit, Styled, Subparsers, add_command

if TYPE_CHECKING:
    from ..adapter.dry_run import Forecast, RuleForecast

_UNKNOWN = "unknown"
_RULE_HEADERS = ("Rule", "Jobs", "Memory (MB)", "Time (min)", "Partition", "CPU-hours", "GB-hours")


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "plan",
        run,
        summary="show what a run would ask for and cost, and submit nothing",
        description="Show by rule the jobs that would run, the memory, time and partition that "
        "they would get and why, and the hours to expect. Checks the settings, and asks "
        "`sbatch --test-only` about each rule's largest requests. Exits with 1 if a job could "
        "never start. Snakemake's options go after `--`.",
        example="oomaware plan -- --profile cluster\noomaware plan --json -- --forcerun align",
        snakemake_options=True,
    )
    parser.usage = "%(prog)s [--json] -- SNAKEMAKE_OPTIONS"
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    from ..adapter.dry_run import forecast
    from ..adapter.loading import inspect_workflow

    plan = inspect_workflow(["--rerun-incomplete", *args.snakemake], forecast)
    if args.json:
        print(json.dumps({"version": 1, "can_start": plan.can_start, **asdict(plan)}, indent=2))
    else:
        _print_plan(plan)
    return Exit.OK if plan.can_start else Exit.NO


def _print_plan(plan: "Forecast") -> None:
    if plan.rules:
        terminal.table(_RULE_HEADERS, map(_forecast_row, plan.rules), left=(0, 4))
        terminal.say()
    terminal.say(_total(plan))
    if plan.checkpoints:
        names = ", ".join(plan.checkpoints)
        terminal.say(f"The jobs behind checkpoint {names} are unknown until it has run.")
    for rule in plan.rules:
        for reason in rule.reasons:
            terminal.say(f"{rule.rule}: {reason.rstrip('.')}.")
    for warning in plan.warnings:
        terminal.say(Styled(warning, "yellow"))
    for rule in plan.rules:
        for problem in rule.problems:
            terminal.say(Styled(f"Rule {rule.rule} can't start: {problem.rstrip('.')}.", "red"))


def _forecast_row(rule: "RuleForecast") -> list[str]:
    def amount(name: str, low: int | None, high: int | None) -> str:
        known = [span(low, high)] if low else []
        return ", ".join(known + [_UNKNOWN] * (name in rule.unknown)) or "default"

    return [
        rule.rule,
        str(rule.jobs),
        amount("mem_mb", rule.min_mem_mb, rule.max_mem_mb),
        amount("runtime", rule.min_runtime_min, rule.max_runtime_min),
        ", ".join(rule.partitions) or "default",
        *(_UNKNOWN if each is None else figure(each) for each in (rule.cpu_hours, rule.gb_hours)),
    ]


def _total(plan: "Forecast") -> str:
    local = f", and {plan.local_jobs} would run on this host" if plan.local_jobs else ""
    jobs = f"{counted(sum(rule.jobs for rule in plan.rules), 'job')} would be submitted{local}."
    cpu_hours = sum(rule.cpu_hours or 0 for rule in plan.rules)
    gb_hours = sum(rule.gb_hours or 0 for rule in plan.rules)
    if not cpu_hours:
        return f"{jobs} Their hours are unknown until the rules have run." if plan.rules else jobs
    hours = f"{figure(cpu_hours)} CPU-hours and {figure(gb_hours)} GB-hours"
    return f"{jobs} Expect {hours}{'' if plan.is_complete else ', besides what is unknown'}."
