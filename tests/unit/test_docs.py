"""The docs link to what exists, and show only flags and profiles that are real."""

import dataclasses
import re
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from snakemake_executor_plugin_oomaware import ExecutorSettings
from snakemake_executor_plugin_oomaware.engine import states

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(text):
    """Without fenced code, where `#` starts no heading and brackets make no link."""
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.MULTILINE | re.DOTALL)


def relative_links(text):
    targets = re.findall(r"\]\(([^)\s]+)", prose(text))
    return [target for target in targets if not urlsplit(target).scheme]


def anchors(text):
    """As GitHub makes them from the headings."""
    seen = Counter()
    for heading in re.findall(r"^#+ +(.*)", prose(text), flags=re.MULTILINE):
        words = re.sub(r"\]\(.*?\)", "", heading).strip().lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def broken_links(page):
    for link in relative_links(page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            yield link


@each_page
def test_links_and_their_anchors_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Use `--fit`, or not?\n## Again\n## Again\n```\n# code\n```\n"
        "[a](#use---fit-or-not) [b](page.md#again-1) [c](https://example.org/#x)\n"
        "[d](#code) [e](page.md#again-2) [f](gone.md)\n"
    )

    assert list(broken_links(page)) == ["#code", "page.md#again-2", "gone.md"]


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link for link in relative_links(PAGES[0].read_text())}

    assert set(PAGES[1:]) <= linked


def test_the_pages_that_the_package_names_exist():
    sources = (ROOT / "snakemake_executor_plugin_oomaware").rglob("*.py")
    named = {name for path in sources for name in re.findall(r"docs/\S+\.md", path.read_text())}

    assert named
    assert {ROOT / name for name in named} <= set(PAGES)


@pytest.mark.parametrize("page", ["intro.md", "further.md"])
def test_the_pages_that_the_plugin_catalog_inlines_have_no_relative_links(page):
    assert relative_links((ROOT / "docs" / page).read_text()) == []


@each_page
def test_each_flag_is_a_setting(page):
    settings = {field.name.replace("_", "-") for field in dataclasses.fields(ExecutorSettings)}

    assert set(re.findall(r"--oomaware-([a-z][a-z-]*[a-z])", page.read_text())) <= settings


@pytest.mark.parametrize("page", ["README.md", "docs/further.md"])
def test_the_profile_shown_is_the_one_that_is_tested(page):
    tested = (ROOT / "docs/examples/grow/profiles/default/config.yaml").read_text()

    assert tested in (ROOT / page).read_text()


def test_the_state_diagrams_are_the_transition_tables():
    diagrams = re.findall(r"```mermaid(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)

    for diagram, table in zip(
        diagrams, (states.JOB_TRANSITIONS, states.ATTEMPT_TRANSITIONS), strict=True
    ):
        written = {(old.name, new.name) for old in table for new in table[old]}
        assert set(re.findall(r"(\w+) --> (\w+)", diagram)) == written
