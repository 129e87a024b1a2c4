"""Each table that needs a row for every `Cause`. A failure names the table that lacks one."""

import re
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import Cause
from snakemake_executor_plugin_oomaware.model.text import ENDINGS, REFUSED, TOOL_ERROR
from snakemake_executor_plugin_oomaware.sizing.plans import RETRYABLE

MANUAL = Path(__file__).parents[3] / "docs" / "failures.md"
FAILURES = [cause for cause in Cause if cause is not Cause.SUCCESS]


def test_reports_have_a_name_and_a_colour_for_each_cause():
    assert set(ENDINGS) == set(Cause), "see ENDINGS in model/text.py"
    endings = [*ENDINGS.values(), TOOL_ERROR, REFUSED]
    assert len({each.name for each in endings}) == len(endings)
    assert len({each.colour for each in endings}) == len(endings)


@pytest.mark.parametrize("cause", FAILURES)
def test_the_manual_says_whether_each_failure_uses_a_retry(cause):
    row = re.search(rf"^\|[^|]*`{cause}`[^|]*\|([^|]*)\|", MANUAL.read_text(), re.MULTILINE)
    assert row, f"the table of causes in docs/failures.md lacks {cause}"
    assert (row[1].strip() == "yes") == (cause in RETRYABLE), "see RETRYABLE in sizing/plans.py"
