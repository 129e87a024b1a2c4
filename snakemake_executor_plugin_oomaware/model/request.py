"""What an attempt asks of SLURM."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

# A job holds one Snakemake, srun and SLURM's step daemons besides the rule's own command.
MEMORY_FLOOR_MB = 200

MemoryForm = Literal["node", "per-cpu", "cpus", "none"]


@dataclass(frozen=True, slots=True)
class Request:
    """What one attempt asks of SLURM. None leaves the choice to the site."""

    mem_mb: int | None = None
    mem_per: Literal["node", "cpu", "gpu"] = "node"
    runtime: int | None = None
    threads: int = 1
    cpus_per_task: int | None = None
    cpus_per_gpu: int | None = None
    nodes: int | None = None
    tasks: int | None = None
    tasks_per_node: int | None = None
    tasks_per_gpu: int | None = None
    mpi: bool = False
    mpi_tasks: int | None = None  # compared with a partition file, never passed to SLURM
    gpus: int = 0  # from the resource `gpu`, or counted in `gres`
    gpu_model: str | None = None
    gres: str | None = None
    partition: str | None = None  # may be a comma list
    clusters: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    extra: tuple[str, ...] = ()
    mem_as: MemoryForm | None = None  # --oomaware-memory-as; None keeps the form as written
    # The CPUs that bring memory on that node, if more than `node_cpus`: SLURM may give whole cores
    # or nodes. Only with `mem_as="cpus"` do we ask for them.
    granted_cpus: int | None = None

    @property
    def node_cpus(self) -> int:
        """The fewest CPUs that the job's fullest node must have."""
        if self.cpus_per_gpu:
            return self.cpus_per_gpu * max(1, self.node_gpus)
        return self.node_tasks * (self.cpus_per_task or 1)

    @property
    def node_tasks(self) -> int:
        tasks = (self.tasks_per_gpu or 0) * self.gpus or self.tasks or 1
        return self.tasks_per_node or (math.ceil(tasks / self.nodes) if self.nodes else 1)

    @property
    def job_cpus(self) -> int:
        """The fewest CPUs that the whole job has."""
        if self.cpus_per_gpu:
            return max(self.node_cpus, self.cpus_per_gpu * self.gpus)
        tasks = self.tasks or (self.tasks_per_node or 1) * (self.nodes or 1)
        return max(self.node_cpus, tasks * (self.cpus_per_task or 1))

    @property
    def mem_cpus(self) -> int:
        """What memory per CPU is multiplied by."""
        return max(self.node_cpus, self.granted_cpus or 0)

    @property
    def gpus_in_gres(self) -> bool:
        """Then `gpus` counts per node, and not for the whole job."""
        return any(entry.partition(":")[0] == "gpu" for entry in (self.gres or "").split(","))

    @property
    def node_gpus(self) -> int:
        """The fewest GPUs that the job's fullest node must have."""
        if self.gpus_in_gres or not self.may_span_nodes:
            return self.gpus
        return math.ceil(self.gpus / self.nodes) if self.nodes else min(self.gpus, 1)

    @property
    def node_mem_mb(self) -> int | None:
        """The memory on that node, whichever way it is asked for."""
        return self.mem_mb * self._mem_shares if self.mem_mb else None

    @property
    def may_span_nodes(self) -> bool:
        if self.nodes:
            return self.nodes > 1
        return self.mpi or (self.tasks or 1) > 1 or (self.tasks_per_gpu or 1) > 1

    def with_node_mem(self, mem_mb: int | None, *, at_most: bool = False) -> Self:
        """The same request for another amount per node, rounded up unless `at_most`."""
        if mem_mb is None:
            return replace(self, mem_mb=None)
        if self.mem_as == "cpus":  # how many CPUs that takes depends on the partition
            return replace(self, mem_mb=mem_mb, mem_per="node", granted_cpus=None)
        share = mem_mb / self._mem_shares
        return replace(self, mem_mb=max(1, math.floor(share) if at_most else math.ceil(share)))

    def as_granted(self, mem_mb: int | None) -> Self:
        """The same request, counting the CPUs for which SLURM gave it `mem_mb` on its node."""
        if not (mem_mb and self.mem_mb and self.mem_per == "cpu") or self.may_span_nodes:
            return self
        cpus = round(mem_mb / self.mem_mb)
        return replace(self, granted_cpus=cpus if cpus > self.node_cpus else None)

    @property
    def _mem_shares(self) -> int:
        return {"node": 1, "cpu": self.mem_cpus, "gpu": self.node_gpus or 1}[self.mem_per]
