"""What --oomaware-sbatch-options makes of the resources of a group's members."""

from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.adapter.job_view import JobView
from snakemake_executor_plugin_oomaware.adapter.loading import Upcoming, inspect_workflow
from snakemake_executor_plugin_oomaware.site.sbatch_options import SbatchOptions

SNAKEFILE = """
rule join:
    input: "a.part", "b.part"
    output: "out"
    group: "g"
    resources: {join}
    shell: "true"
rule part:
    output: "{{s}}.part"
    group: "g"
    resources: {part}
    shell: "true"
"""


@pytest.fixture
def request_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def request_of(templates, **resources):
        def look(workflow):
            (group,) = Upcoming(workflow).remote()
            options = SbatchOptions.parse(templates)
            return JobView(group, lambda request: request, options, will_run=False).spec.at(1)

        Path("Snakefile").write_text(SNAKEFILE.format(**resources))
        return inspect_workflow(["--executor=oomaware", "--jobs=4"], look).request

    return request_of


def test_one_members_own_options_join_the_profiles(request_of):
    request = request_of(["exclude=n1"], join="slurm_extra='--exclude=n2'", part="mem_mb=500")
    assert request.extra == ("--exclude=n1", "--exclude=n2")


@pytest.mark.parametrize("template", ["gres=gpu:{resources.n}", "gpus=a100:{resources.n}"])
@pytest.mark.parametrize(("last", "gpus"), [(0, 2), (1, 2), (3, 3)])
def test_members_that_run_side_by_side_each_get_their_gpu(request_of, template, last, gpus):
    assert request_of([template], join=f"n={last}", part="n=1").gpus == gpus


def test_an_amount_in_another_option_is_added_up_like_memory(request_of):
    templates = ["tmp={resources.scratch}G", "mem={resources.gb}G"]
    request = request_of(templates, join="scratch=5, gb=1", part="scratch=10, gb=2")
    assert (request.extra, request.node_mem_mb) == (("--tmp=20G",), 4096)
