"""How Snakemake would lay out a job's benchmark file, for jobstep/benchmark.py to fill in."""

import io
from typing import Any

from ..jobstep.benchmark import MEASURED, SAMPLED, Benchmark, Run
from .direct_commands import NeedsSnakemake
from .private import Feature, load, patch

BENCHMARKS = Feature(
    "running a rule with `benchmark:` directly",
    {
        "Job": "benchmark benchmark_repeats",
        "snakemake.benchmark": "print_benchmark_jsonl print_benchmark_tsv",
        "snakemake.benchmark:BenchmarkRecord": "data_collected get_benchmarks get_header",
        "snakemake.settings.types:OutputSettings": "benchmark_extended",
    },
)

# A made-up run, with another figure in each column.
_FIGURES = {name: number + 1 / 3 for number, name in enumerate((*SAMPLED, "cpu_usage"))}
_TRIAL = Run(200_000.123456, {name: x for name, x in _FIGURES.items() if name != "mean_load"})


def is_extended(rule: Any) -> bool:
    """Whether the rule has a benchmark that lists its params and resources."""
    return bool(rule.benchmark and rule.workflow.output_settings.benchmark_extended)


def benchmark_of(job: Any, resources: Any) -> Benchmark:
    """The layout is right only if it gives the same text as Snakemake for a made-up run."""
    extended, path = is_extended(job.rule), str(job.benchmark)
    record = load("snakemake.benchmark:BenchmarkRecord")(running_time=_TRIAL.seconds)
    patch(record, data_collected=True, input=[], **_TRIAL.figures)
    patch(record, jobid=job.jobid, rule_name=job.rule.name, threads=job.threads)
    patch(record, wildcards=job.wildcards, params=job.params, resources=resources)
    values = dict(zip(record.get_header(extended), record.get_benchmarks(extended), strict=True))

    layout = Benchmark(path, list(values), {}, [], seconds_as_text=isinstance(values["s"], str))
    cells = {name: layout.cell(value) for name, value in values.items() if name not in MEASURED}
    layout = layout._replace(cells=cells)

    kind, theirs = "jsonl" if path.endswith(".jsonl") else "tsv", io.StringIO()
    load(f"snakemake.benchmark:print_benchmark_{kind}")([record], theirs, extended)
    of_the_job = {"jobid", "rule_name", "wildcards", "params", "threads", "resources"}
    if cells.keys() - of_the_job or layout.text([_TRIAL]) != theirs.getvalue():
        raise NeedsSnakemake("this Snakemake writes benchmark files in a way of its own")
    return layout._replace(inputs=[str(each) for each in job.input] if extended else [])
