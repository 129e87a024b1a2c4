"""A run, `plan` and `suggest` come to the same sizes from the same history."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from snakemake_executor_plugin_oomaware.model.attempts import Cause
from snakemake_executor_plugin_oomaware.model.job import LaunchKind
from snakemake_executor_plugin_oomaware.model.text import span
from snakemake_executor_plugin_oomaware.sizing.plans import SizingOptions
from snakemake_executor_plugin_oomaware.sizing.suggestions import suggest
from snakemake_executor_plugin_oomaware.store.history import History, decode_record
from tests.unit.sizing.test_planner import Site, job, needs, rising

FIT = SizingOptions(learn="fit", fit_runtime=True)
REASONS_FOR_MORE = ("kept from going lower", "rises with its grant")

rules = st.fixed_dictionaries(
    {
        "mem": st.sampled_from([None, 400, 3000, rising(500)]),
        "runtime": st.sampled_from([None, 20, 600]),
        "launch": st.sampled_from(LaunchKind),
        "updates_in_place": st.sampled_from([False, False, False, True]),
    }
)
# Each job that ran: its run's options, its sample, and its MB and minutes. Without MB, it crashes.
pasts = st.lists(
    st.tuples(
        st.sampled_from([SizingOptions(), FIT]),
        st.integers(0, 3),
        st.sampled_from([None, 90, 300, 390, 700, 2500]),
        st.sampled_from([1, 15, 30]),
    ),
    min_size=1,
    max_size=8,
)


def play(rule, past):
    site = Site()
    for site.options, sample, mb, minutes in past:
        work = needs(mb, minutes) if mb else lambda *_: {"outcome": Cause.FAILED, "wall_s": 5.0}
        site.new_run().sizes(job(sample, **rule), work)
    return site


@given(rules, pasts)
def test_plan_reads_from_the_stored_history_what_the_run_would_ask_for_next(rule, past):
    run = play(rule, past)
    plan = Site(run.options)
    with TemporaryDirectory() as folder:
        history = History(Path(folder), "run", pytest.fail)
        for line in run.history:
            history.append(decode_record(line))
        for record, typical in history.recall():
            plan.planner.observe(record, typical=typical)

    for spec in (job(sample, **rule) for sample in range(5)):
        assert plan.planner.first(spec, 1) == run.planner.first(spec, 1)


@given(rules, pasts)
def test_suggest_prints_what_fit_would_choose_or_says_why_not(rule, past):
    fit = Site(FIT, history=play(rule, past).history)
    records = list(map(decode_record, fit.history))

    def requests(outcomes):
        """For the jobs that have shown a need. The others are sized like new ones."""
        samples = {r.job.wildcards["sample"] for r in records if r.outcome in outcomes}
        return [fit.planner.first(job(sample, **rule), 1).request for sample in samples]

    memory = [each.node_mem_mb or 500 for each in requests({Cause.SUCCESS, Cause.OOM})]
    minutes = [each.runtime or 240 for each in requests({Cause.SUCCESS, Cause.TIMEOUT})]
    assume(memory and minutes)

    [suggestion] = suggest(records)

    notes = " ".join(suggestion.notes)
    printed = suggestion.resources.get("mem_mb")
    if printed is None:
        assert "Its memory stays, as" in notes
    elif printed != max(memory):
        assert printed > max(memory) and any(why in notes for why in REASONS_FOR_MORE)
    if printed and set(memory) != {printed}:
        assert f"these would get {span(min(memory), max(memory))} MB" in notes
    if max(minutes) != suggestion.resources.get("runtime", rule["runtime"] or 240):
        assert f"{max(minutes)} min would do, but" in notes
