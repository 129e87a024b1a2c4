"""Which jobs run directly."""

import pytest

from snakemake_executor_plugin_oomaware.adapter.direct_jobs import JobTraits, obstacle


@pytest.mark.parametrize(
    "job",
    [
        JobTraits(command="sort a > b"),
        JobTraits(action="script", benchmark_flags=frozenset({"repeat"})),
        JobTraits(action="wrapper"),
        JobTraits(output_flags=frozenset({"temp", "directory", "ensure", "touch"})),
        JobTraits(input_flags=frozenset({"ancient", "update", "protected"})),
        JobTraits(command="head -n 1 a", secrets={"DEBUG": "1", "EMPTY": ""}),
        JobTraits(command='login "$TOKEN"', secrets={"TOKEN": "hunter2"}),
    ],
)
def test_plain_jobs_run_directly(job):
    assert obstacle(job) == ""


@pytest.mark.parametrize(
    ("traits", "words"),
    [
        ({"wanted": False}, "oom_direct=0"),
        ({"action": "group"}, "group job"),
        ({"action": "notebook"}, "`notebook:`"),
        ({"directives": ("shadow",)}, "`shadow:`"),
        ({"benchmark_flags": frozenset({"repeat", "ensure"})}, "ensure()"),
        ({"output_flags": frozenset({"temp", "update"})}, "update()"),
        ({"output_flags": frozenset({"from_a_later_release"})}, "from_a_later_release()"),
        ({"input_flags": frozenset({"storage_object"})}, "storage()"),
        ({"shared": JobTraits().shared - {"persistence"}}, "leaves out persistence"),
        ({"node_resources": ("tmpdir",)}, "tmpdir is worked out on the node"),
        ({"error": "NameError"}, "NameError"),
        ({"command": "sort -T <TBD>/x"}, "only the node knows"),
        ({"command": "sh /cache/x.sh", "source_caches": ("/cache/",)}, "source_path"),
        ({"command": "login hunter2", "secrets": {"TOKEN": "hunter2"}}, "$TOKEN"),
        ({"command": "login 'hun'\"'\"'ter2'", "secrets": {"TOKEN": "hun'ter2"}}, "$TOKEN"),
        ({"needs_script": True}, "very long"),
    ],
)
def test_any_other_job_gets_a_reason(traits, words):
    reason = obstacle(JobTraits(**traits))

    assert words in reason
    assert "ter2" not in reason
