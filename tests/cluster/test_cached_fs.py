"""Each side sees the other's files at once, although both cache them for five minutes."""

import pytest

from tests.cluster.workloads import lines
from tests.lab import Site

pytestmark = pytest.mark.site(Site(cached_fs=300))


def test_updates_build_on_each_other_and_a_failed_one_is_undone(project):
    project.write("db", "old\n")
    project.snakefile("""
        rule work:
            output: update("db")
            shell: "echo {config[word]} >> db; [ {config[word]} != bad ]"
    """)

    for word in ("one", "bad", "two"):
        project.snakemake("--force", "--config", f"word={word}", ok=word != "bad")

    assert lines(project, "db") == ["old", "one", "two"]


@pytest.mark.parametrize("options", [[], ["--oomaware-direct", "--oomaware-pack=10m"]])
def test_outputs_are_judged_and_removed_as_they_are_now(project, options):
    project.write("stale/out", "")
    project.snakefile("""
        rule work:
            output: ensure("{folder}/out", non_empty=True)
            log: "logs/{folder}/log"
            resources: runtime=1
            shell: "echo result > {output}; [ {wildcards.folder} != bad ] || kill -9 $PPID"
    """)
    outputs = ("stale/out", "new/deep/out", "bad/out")

    result = project.snakemake(*outputs, *options, "--force", "-k", "--latency-wait=0", ok=False)

    assert "2 of 3 steps" in result.output
    assert lines(project, "stale/out") == lines(project, "new/deep/out") == ["result"]
    assert not project.exists("bad/out")
