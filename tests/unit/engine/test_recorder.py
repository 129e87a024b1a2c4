"""From a job's Verdict to the stored record, and from there to the next run's sizes."""

from dataclasses import replace

import pytest

from snakemake_executor_plugin_oomaware import ExecutorSettings
from snakemake_executor_plugin_oomaware.engine.config import read_config
from snakemake_executor_plugin_oomaware.engine.ends import Recorder, record_of, with_measurements
from snakemake_executor_plugin_oomaware.engine.messages import describe_failure
from snakemake_executor_plugin_oomaware.engine.states import (
    ActiveJob,
    Allocation,
    Attempt,
    EndEvent,
)
from snakemake_executor_plugin_oomaware.jobstep.spool import Pulse, Verdict
from snakemake_executor_plugin_oomaware.model.attempts import Cause
from snakemake_executor_plugin_oomaware.model.job import OomMatchers, OomOptions
from snakemake_executor_plugin_oomaware.store.journal import JournalEntry
from tests.unit.sizing.test_planner import Site, job


def recorded(tmp_path, own_patterns=(), default=None, **seen):
    spec = job()
    plan = Site().planner.first(spec, 1)
    declared = replace(plan.declared, oom=OomOptions(matchers=OomMatchers(own_patterns)))
    active = ActiveJob(spec, plan=replace(plan, declared=declared))
    entry = JournalEntry("1", spec.identity, 1, plan.request, 400, sizing=plan.sizing, slurm_id="7")
    pulse = Pulse("7", mem_mb=400, peak_mb=390, heard=5)
    attempt = Attempt(entry, Allocation(None, plan.request, spec.identity, ""))
    end = EndEvent(attempt, Verdict(pulse, 1, conclusive=True, **seen), pulse)
    config = read_config(ExecutorSettings(oom_patterns=default), {}, tmp_path)
    diagnosis = Recorder(config, *[None] * 5).diagnose(end, active)
    return with_measurements(record_of("run", entry, diagnosis, 5), end)


def next_run_mb(record, spec):
    site = Site()
    site.remember(record)
    return site.new_run().planner.first(spec, 1).request.node_mem_mb


@pytest.mark.parametrize(
    ("own", "default", "cause", "next_mb"),
    [
        ((), None, Cause.FAILED, 400),
        ((), "java", Cause.OOM, 800),
        (("other words",), "java", Cause.FAILED, 400),
    ],
)
def test_default_patterns_search_a_log_that_only_the_node_saw(
    tmp_path, own, default, cause, next_mb
):
    record = recorded(tmp_path, own, default, log_tail="java.lang.OutOfMemoryError\n")
    assert (record.outcome, next_run_mb(record, job())) == (cause, next_mb)


def test_a_kill_while_loading_is_named_and_raises_other_rules_in_the_next_run(tmp_path):
    record = recorded(tmp_path, oom="the kernel counted 1 OOM kill", loading=True)
    assert "while the Snakefile was still loading" in describe_failure(record)
    assert next_run_mb(record, job(rule="other")) == 800
