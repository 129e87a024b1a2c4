"""A private, real SLURM cluster for the tests and the demo. See docs/development.md."""

from tests.lab.cluster import Cluster
from tests.lab.host import LabError, wait_until
from tests.lab.jobs import Job
from tests.lab.process import Process, Result
from tests.lab.project import Project
from tests.lab.site import SITES, Partition, Site

__all__ = [
    "SITES",
    "Cluster",
    "Job",
    "LabError",
    "Partition",
    "Process",
    "Project",
    "Result",
    "Site",
    "wait_until",
]
