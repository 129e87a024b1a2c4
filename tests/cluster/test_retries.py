"""What is tried again when nobody has set `retries`."""

import pytest

from tests.cluster import workloads
from tests.cluster.gates import QUICK
from tests.cluster.workloads import lines


@pytest.mark.core
def test_only_a_job_that_ran_out_of_memory_comes_back(project):
    workloads.install(project)
    project.snakefile("""
        HOG = "echo {resources.mem_mb} >> {rule}.runs; python -I -S hog.py 350; touch {output}"
        rule packed:
            output: "packed{i}"
            resources: mem_mb=lambda wildcards, attempt: 100 + 180 * (attempt - 1), runtime=1
            shell: HOG
        rule grouped:
            output: "grouped"
            group: "g"
            resources: mem_mb=300
            shell: HOG
        rule once:
            output: "once"
            retries: 0
            resources: mem_mb=100
            shell: HOG
        rule bug:
            output: "bug"
            resources: mem_mb=100, oom_pack=0
            shell: "echo x >> bug.runs; false"
    """)
    flags = ("--keep-going", "--oomaware-direct", "--oomaware-pack=10m", *QUICK)

    result = project.snakemake("packed1", "grouped", "once", "bug", *flags, ok=False)

    runs = {rule: lines(project, f"{rule}.runs") for rule in ("packed", "grouped", "once", "bug")}
    assert runs == {
        "packed": ["100", "280", "460"],
        "grouped": ["300", "600"],
        "once": ["100"],
        "bug": ["x"],
    }
    assert [name for name in ("packed1", "grouped", "once") if not project.exists(name)] == ["once"]
    assert "never runs twice" in result.output
