"""Capture all that a release keeps in a project, in the midst of a run on a test cluster.

    python -m tests.data.capture_project VERSION COMMIT

The run is one of `oomaware submit`, with a `workdir:`, direct jobs and packs. One job is done, one
has failed and blocks another, one is running and one is held. Paths are renamed.
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.cluster import gates
from tests.cluster.test_installed import from_history, install
from tests.lab import Cluster, Project, Site, wait_until

MORE = """
        workdir: "work"
        rule quick:
            output: "quick"
            resources: mem_mb=200, runtime=5
            shell: "touch {output}"
        rule broken:
            output: "broken"
            resources: oom_direct=0, oom_pack=0
            shell: "exit 3"
        rule behind:
            input: "broken"
            output: "behind"
            shell: "touch {output}"
"""
FLAGS = ("--keep-going", "--jobs=8", "--oomaware-direct", "--oomaware-pack=10m", *gates.QUICK)


def start_run(project, venv):
    gates.gated(project, "mem_mb=300, runtime=5", MORE)
    project.write("work/gate.sh", project.read("gate.sh"))
    targets = ("quick", "behind", *gates.outs("running", "held"))
    project.run("oomaware", "submit", "--mem=500", "--", *targets, *FLAGS, venv=venv)

    states = ["COMPLETED", "FAILED", "PENDING", "PENDING", "RUNNING", "RUNNING"]  # with controllers
    wait_until(lambda: sorted(job.state for job in project.jobs()) == states, 120, "the jobs")
    time.sleep(5)  # for the run to note that


def kept_files(project):
    """Each file's name in the sample and its text. Links and the controller's log are left out."""
    renamed = {str(project.path): "/data/project", str(project.home): "/home/user"}
    for name, folder in (("started", project.path), ("work", project.path / "work")):
        state = folder / ".snakemake/oomaware"
        for path in filter(Path.is_file, state.rglob("*")):
            text = path.read_text()
            for old, new in renamed.items():
                text = text.replace(old, new)
            if path.suffix != ".log":
                yield Path(name, path.relative_to(state)), text


def main(version, commit):
    with (
        Cluster(Site()) as cluster,
        closing(Project(cluster)) as project,
        tempfile.TemporaryDirectory() as scratch,
    ):
        start_run(project, install(project, from_history(commit, Path(scratch))))
        for name, text in kept_files(project):
            path = Path(__file__).parent / f"project-{version}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
