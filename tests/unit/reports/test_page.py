"""The page's text. tests/browser covers how it looks."""

from dataclasses import replace

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause, Identity
from snakemake_executor_plugin_oomaware.model.text import ENDINGS, TOOL_ERROR
from snakemake_executor_plugin_oomaware.reports.idle import Idle

pytest.importorskip("matplotlib")


def test_each_ending_is_shown_in_its_colour():
    from snakemake_executor_plugin_oomaware.reports.page import render

    killed = AttemptRecord(
        "run", Identity("work"), 1, Cause.OOM, mem_mb=400, wall_s=5.0, ended=9.0, slurm_id="7"
    )
    records = [replace(killed, by_tool=True), *(replace(killed, outcome=each) for each in Cause)]
    page = render(records, ["run"], Idle(), [])
    assert [each.name for each in (*ENDINGS.values(), TOOL_ERROR) if each.colour not in page] == []
    assert "Ending(" not in page
