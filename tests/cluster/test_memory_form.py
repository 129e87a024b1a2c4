"""The memory that we expect a request to get is what real SLURM gives it."""

import pytest

from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.site.placer import Placer
from snakemake_executor_plugin_oomaware.slurm.sbatch import Submission, arguments
from snakemake_executor_plugin_oomaware.slurm.survey import survey
from tests.lab import Partition, Site

TWO_THREADS_A_CORE = Site(
    accounting=False,
    nodes=1,
    cpus=8,
    features=("plain Sockets=2 CoresPerSocket=2 ThreadsPerCore=2",),  # the end of the node's line
    slurm_conf=("SelectTypeParameters=CR_Core_Memory",),
    partitions=(
        Partition("cores", "Default=YES"),
        Partition("rich", "DefMemPerCPU=700"),
        Partition("fixed", "DefMemPerNode=900"),
        Partition("whole", "OverSubscribe=EXCLUSIVE"),
    ),
)
REQUESTS = [
    (None, Request(), 1000),
    (None, Request(partition="rich", cpus_per_task=3), 2800),
    (None, Request(partition="fixed"), 900),
    (None, Request(partition="whole"), 4000),
    (None, Request(900, "cpu", cpus_per_task=3), 1200),
    (None, Request(300, "cpu", extra=("--exclusive",)), 2400),
    (None, Request(300, "cpu", extra=("--threads-per-core=1",)), 300),
    ("node", Request(900, "cpu", cpus_per_task=3), 900),
    ("per-cpu", Request(1000), 1000),
    ("per-cpu", Request(1000, partition="whole"), 1000),
    ("cpus", Request(2000, partition="rich"), 2800),
    ("none", Request(300), 1000),
]


class AsUser:
    def __init__(self, project):
        self.project = project

    def run(self, argv):
        return self.project.run(*argv).stdout


@pytest.mark.site(TWO_THREADS_A_CORE)
def test_expected_memory_is_granted(project):
    cluster, expected = survey(AsUser(project), environ={}), []
    for form, written, _ in REQUESTS:
        placer = Placer(cluster, memory_as=form)
        request = placer.place(placer.shaped(written)).request
        expected.append(placer.expected_mb(request))
        submission = Submission("sized", request, ["token"], str(project.path))
        project.run("sbatch", *arguments(submission, str(project.path)), "--wrap=true")

    granted = [job.mem_mb for job in project.settled_jobs()]

    assert granted == expected == [mem_mb for _, _, mem_mb in REQUESTS]
