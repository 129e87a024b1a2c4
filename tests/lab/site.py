"""What tells one test cluster from another."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Partition:
    name: str
    options: str = ""  # as in slurm.conf, such as "Default=YES MaxTime=60"
    nodes: str = "ALL"


@dataclass(frozen=True)
class Site:
    """A cluster's set-up. Tests whose sites are equal when `bare` share one cluster."""

    suite: Literal["bookworm", "trixie", "forky"] = "trixie"  # SLURM 22.05, 24.11 and 26.05
    accounting: bool = True
    enforcement: Literal["cgroup", "overmemorykill"] = "cgroup"
    nodes: int = 2
    cpus: int = 16
    mem_mb: int = 16000
    partitions: tuple[Partition, ...] = (
        Partition("small", "Default=YES MaxMemPerNode=4000 MaxTime=60"),
        Partition("big", "MaxTime=1-0"),
    )
    gpus: int = 0  # dummy devices on each node
    gpu_type: str = "tesla"
    features: tuple[str, ...] = ()  # one entry per node, such as ("fast,ssd", "slow")
    slurm_conf: tuple[str, ...] = ()  # "Key=Value" lines; each replaces the lab's own for that key
    cgroup_conf: tuple[str, ...] = ()  # likewise
    job_submit: str = ""  # the body of a Lua submit plugin, with the request in `job`
    vm: bool = False  # in qemu, on cgroup v2
    cached_fs: float = 0  # seconds for which a model of NFS trusts a folder; Linux's default is 30
    apptainer: bool = False  # with /opt/image.sif, which has bash and BusyBox
    lmod: bool = False  # the user has `module`, and hello/1.0 brings the command `hello`
    two_clusters: bool = False  # with the cluster `other` and its node `o1`, in the same slurmdbd

    @property
    def bare(self) -> "Site":
        """Without the parts that a running cluster can be given, and can lose again."""
        return replace(self, cached_fs=0, apptainer=False, lmod=False)

    @property
    def node_names(self) -> tuple[str, ...]:
        return tuple(f"n{number}" for number in range(1, self.nodes + 1))

    @property
    def other_daemons(self) -> tuple[str, ...]:
        """The second cluster's slurmctld and node, by the names that `Cluster.stop` takes."""
        return ("other", "o1") if self.two_clusters else ()


SITES = {
    "trixie": Site(),
    "bookworm": Site(suite="bookworm"),
    "forky": Site(suite="forky"),
    "overmemorykill": Site(enforcement="overmemorykill"),
    "no-accounting": Site(accounting=False),
    "vm": Site(vm=True, accounting=False, nodes=1),
}
