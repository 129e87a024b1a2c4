"""Workflows whose jobs wait for the test, so that a fault can strike at a known moment."""

from tests.cluster.workloads import lines
from tests.lab import wait_until

QUICK = ("--oomaware-init-seconds-before-status-checks=2",)
SUBMITTED = "has been submitted with SLURM jobid"

# gate.sh NAME OUTPUT: a second copy, or a deletion on the way, shows in the output.
_GATE = """
    echo "$1" >> runs
    echo start >> "$2"
    until [ -e go ] || [ -e "go.$1" ]; do sleep 0.2; done
    echo end >> "$2"
"""
WHOLE = ["start", "end"]


def gated(project, resources="", more=""):
    """The rule `work` makes `out/NAME`. Names that start with `held` are submitted on hold."""
    project.write("gate.sh", _GATE)
    project.snakefile(f"""
        rule work:
            output: "out/{{name}}"
            resources:
                slurm_extra=lambda wildcards: "--hold" if wildcards.name[:4] == "held" else "",
                {resources}
            shell: "sh gate.sh {{wildcards.name}} {{output}}"
        {more}
    """)


def outs(*names):
    return [f"out/{name}" for name in names]


def await_runs(project, count):
    wait_until(lambda: len(lines(project)) >= count, 240, f"{count} commands to start")


def open_gate(project, name=None):
    project.write(f"go.{name}" if name else "go", "")


def id_of(process, name):
    """The SLURM id of the latest job with this wildcard value."""
    process.wait_for_output(f"/rule_work/{name}/")
    ours = [x for x in process.output.splitlines() if SUBMITTED in x and f"/rule_work/{name}/" in x]
    return ours[-1].partition(SUBMITTED)[2].split()[0]


def release_all(project):
    held = [job.id for job in project.jobs() if job.state == "PENDING"]
    project.run("scontrol", "release", ",".join(held))
