"""Which rules the page opens with."""

from snakemake_executor_plugin_oomaware.model.attempts import Cause
from snakemake_executor_plugin_oomaware.reports.waste import worst_first
from snakemake_executor_plugin_oomaware.sizing.suggestions import Suggestion
from tests.unit.made_up_history import attempt


def ranked(*records):
    sized = [Suggestion(record.job.rule, resources={"mem_mb": 1}) for record in records]
    return [(w.rule, w.gb_hours, w.cpu_hours) for w in worst_first(records, sized)]


def test_idle_cpus_weigh_as_much_as_unused_memory():
    assert ranked(
        attempt("roomy", mem_mb=4000, peak_mb=2000, cpu_s=3600),
        attempt("costly", mem_mb=9000, peak_mb=8000, cpu_s=3600),
        attempt("idle", peak_mb=1000, cpus=8, cpu_s=3600),
    ) == [("idle", 0, 7), ("roomy", 2, 0), ("costly", 1, 0)]


def test_running_out_is_waste_but_an_error_or_a_missing_measurement_is_not():
    assert ranked(
        attempt("killed", outcome=Cause.OOM, peak_mb=1000, nodes=2),
        attempt("broken", outcome=Cause.FAILED, peak_mb=10, cpu_s=1),
        attempt("imported", mem_mb=None, peak_mb=500, cpus=4, cpu_s=1, imported="benchmarks"),
        attempt("unmeasured"),
    ) == [("killed", 2, 2), ("broken", 0, 0), ("imported", 0, 0), ("unmeasured", 0, 0)]


def test_without_a_size_to_suggest_only_a_very_wasteful_rule_is_named():
    records = [attempt("fits", mem_mb=90_000, peak_mb=80_000), attempt("a+b", peak_mb=100)]
    assert [waste.rule for waste in worst_first(records, [])] == ["a+b"]
