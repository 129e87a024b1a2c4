"""docs/examples/demo, as `make demo` runs it."""

from tests.cluster.workloads import without_spares
from tests.lab import Project
from tests.lab.host import CHECKOUT

DEMO = CHECKOUT / "docs/examples/demo"


def results(project: Project, folder: str) -> dict[str, str]:
    """Every table and alignment. BAM headers are left out: they hold command lines."""
    return {
        path.name: path.read_text()
        if path.suffix == ".txt"
        else project.run("samtools", "view", path).stdout
        for path in (project.path / folder / "results").iterdir()
    }


def test_the_demo_survives_an_oom_and_equals_a_local_run(project: Project) -> None:
    project.copy(DEMO, "cluster")
    project.copy(DEMO, "local")

    demo = project.run("bash", "demo.sh", cwd="cluster", timeout=600)
    project.snakemake("--cores=2", executor=None, cwd="local", timeout=600)

    assert "out of memory" in demo.output
    jobs = without_spares(project.settled_jobs())
    failed = [job for job in jobs if job.state != "COMPLETED"]
    [grown] = [job for job in jobs if job.state == "COMPLETED" and job.mem_mb > 300]
    assert failed[0].mem_mb == 300
    assert all("align" in job.name for job in [*failed, grown])
    assert grown.mem_mb > failed[-1].mem_mb
    assert len(results(project, "local")) == 6
    assert results(project, "cluster") == results(project, "local")
