"""`oomaware plan`: what a run would ask SLURM for, and whether it can start."""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING

from ..model.text import figure, span
from ..units import counted
from . import terminal
from .terminal import Exit, Styled, Subparsers, add_command

if TYPE_CHECKING:
    from ..adapter.dry_run import Forecast, Reach, RuleForecast

_UNKNOWN = "unknown"
_WORDS = ("Rule", "Partition", "Direct", "Packed")  # the columns that are aligned left


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "plan",
        run,
        summary="show what a run would ask for and cost, and submit nothing",
        description="Show by rule the jobs that would run, the CPUs, GPUs, memory, time and "
        "partition that they would get and why, and the hours to expect. With --oomaware-direct "
        "or --oomaware-pack, also show which rules would run that way. Checks the settings, and "
        "asks `sbatch --test-only` about each rule's largest requests. Exits with 1 if a job "
        "could never start. Snakemake's options go after `--`.",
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
        rows = [_forecast_row(rule) for rule in plan.rules]
        left = [column for column, heading in enumerate(rows[0]) if heading in _WORDS]
        terminal.table(list(rows[0]), (list(row.values()) for row in rows), left=left)
        terminal.say()
    terminal.say(_total(plan))
    if plan.checkpoints:
        names = ", ".join(plan.checkpoints)
        terminal.say(f"The jobs behind checkpoint {names} are unknown until it has run.")
    for rule in plan.rules:
        for reason in rule.reasons:
            terminal.say(f"{rule.rule}: {reason.rstrip('.')}.")
    for line in _obstacles(plan):
        terminal.say(line)
    for warning in plan.warnings:
        terminal.say(Styled(warning, "yellow"))
    for rule in plan.rules:
        for problem in rule.problems:
            terminal.say(Styled(f"Rule {rule.rule} can't start: {problem.rstrip('.')}.", "red"))


def _forecast_row(rule: "RuleForecast") -> dict[str, str]:
    def amount(name: str, low: int | None, high: int | None) -> str:
        known = [span(low, high)] if low is not None else []
        return ", ".join(known + [_UNKNOWN] * (name in rule.unknown)) or "default"

    return {
        "Rule": rule.rule,
        "Jobs": str(rule.jobs),
        "CPUs": amount("cpus", rule.min_cpus, rule.max_cpus),
        "GPUs": amount("gpus", rule.min_gpus, rule.max_gpus),
        "Memory (MB)": amount("mem_mb", rule.min_mem_mb, rule.max_mem_mb),
        "Time (min)": amount("runtime", rule.min_runtime_min, rule.max_runtime_min),
        "Partition": ", ".join(rule.partitions) or "default",
        "CPU-hours": _UNKNOWN if rule.cpu_hours is None else figure(rule.cpu_hours),
        "GB-hours": _UNKNOWN if rule.gb_hours is None else figure(rule.gb_hours),
        **{way: _share(reach, rule.jobs) for way, reach in _ways(rule).items()},
    }


def _ways(rule: "RuleForecast") -> dict[str, "Reach"]:
    ways = {"Direct": rule.direct, "Packed": rule.packed}
    return {way: reach for way, reach in ways.items() if reach}


def _share(reach: "Reach", jobs: int) -> str:
    if reach.unknown_jobs == jobs:
        return _UNKNOWN
    known = {0: "no", jobs: "yes"}.get(reach.jobs, f"{reach.jobs} of {jobs}")
    return f"{known}, {reach.unknown_jobs} {_UNKNOWN}" if reach.unknown_jobs else known


def _obstacles(plan: "Forecast") -> list[str]:
    """A line for each reason not to run directly or packed, with all the rules that have it."""
    rules = defaultdict(list)
    for rule in plan.rules:
        for way, reach in _ways(rule).items():
            for reason in reach.reasons:
                rules[way.lower(), reason].append(rule.rule)
    lines = (f"Not {way} ({', '.join(names)}): {why}." for (way, why), names in rules.items())
    return sorted(lines)


def _total(plan: "Forecast") -> str:
    local = f", and {plan.local_jobs} would run on this host" if plan.local_jobs else ""
    jobs = f"{counted(sum(rule.jobs for rule in plan.rules), 'job')} would be submitted{local}."
    cpu_hours = sum(rule.cpu_hours or 0 for rule in plan.rules)
    gb_hours = sum(rule.gb_hours or 0 for rule in plan.rules)
    if not cpu_hours:
        return f"{jobs} Their hours are unknown until the rules have run." if plan.rules else jobs
    hours = f"{figure(cpu_hours)} CPU-hours and {figure(gb_hours)} GB-hours"
    return f"{jobs} Expect {hours}{'' if plan.is_complete else ', besides what is unknown'}."
