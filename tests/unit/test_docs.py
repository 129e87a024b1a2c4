"""The docs link to what exists, and show only flags and profiles that are real."""

import dataclasses
import re
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware import ExecutorSettings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text()):
        assert (page.parent / target).exists(), target


@each_page
def test_each_flag_is_a_setting(page):
    settings = {field.name.replace("_", "-") for field in dataclasses.fields(ExecutorSettings)}

    assert set(re.findall(r"--oomaware-([a-z][a-z-]*[a-z])", page.read_text())) <= settings


@pytest.mark.parametrize("page", ["README.md", "docs/further.md"])
def test_the_profile_shown_is_the_one_that_is_tested(page):
    tested = (ROOT / "docs/examples/grow/profiles/default/config.yaml").read_text()

    assert tested in (ROOT / page).read_text()
