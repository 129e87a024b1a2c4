"""A time limit that was read in base 60 or as a subtraction is refused, and no other."""

from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.adapter.loading import inspect_workflow
from snakemake_executor_plugin_oomaware.adapter.workflow import WorkflowView
from snakemake_executor_plugin_oomaware.errors import UsageError

SNAKEFILE = """
configfile: "config.yaml"
workdir: "results"
rule work:
    output: "out"
    resources: time=lambda wildcards: config.get("limit", 5)
    shell: "touch out"
rule behind_a_checkpoint:
    output: "later"
    shell: "touch later"
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def look(workflow):
        view = WorkflowView(workflow)
        view.refuse_unquoted({"runtime", "time"}, dict(view.sample_resources()).values())
        return dict(view.sample_resources())["work"].get("runtime")

    def check(profile, *args, config="{}"):
        files = {"Snakefile": SNAKEFILE, "site/config.yaml": profile}
        for name, text in (files | {"config.yaml": config, "sub/config.yaml": config}).items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)
        return inspect_workflow(["--profile=site", *args], look)

    return check


@pytest.mark.parametrize("args", [[], ["--directory=sub"]])
def test_the_error_quotes_the_line_and_says_what_to_write(check, args):
    said = r"site/config.yaml, line 2: YAML reads 12:00:00 as .* 43200 minutes. Write 12h\."
    with pytest.raises(UsageError, match=said):
        check("default-resources:\n  runtime: 12:00:00", *args)


@pytest.mark.parametrize(
    ("profile", "config", "said"),
    [
        ("set-resources: {behind_a_checkpoint: {runtime: 1:30:00}}", "{}", "Write 90m"),
        ("default-resources: {runtime: 30:00}", "{}", "Write 30h or 30m"),
        ("default-resources: {runtime: 1:12:00:00}", "{}", "Write 36h"),
        (
            "default-resources: {runtime: 2-00}",
            "{}",
            "reads 2-00 as a subtraction. Write 48h",
        ),
        ("set-resources: {work: {runtime: 7-1}}", "{}", "Rule work, runtime: .* Write 169h"),
        ("jobs: 1", "limit: 2:00:30", "config.yaml, line 1: .* Write 121m"),
    ],
)
def test_other_places_and_forms(check, profile, config, said):
    with pytest.raises(UsageError, match=said):
        check(profile, config=config)


@pytest.mark.parametrize(
    ("profile", "args", "minutes"),
    [
        ("default-resources: {runtime: 43200}  # not 12:00:00", [], 43200),
        ("default-resources: {runtime: 120-30}", [], 90),
        ("default-resources: {runtime: 12:00:00}", ["--default-resources", "runtime=90"], 90),
    ],
)
def test_real_minutes_pass(check, profile, args, minutes):
    assert check(profile, *args, config="dilution: 1:30") == minutes
