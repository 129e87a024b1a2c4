"""What an attempt asks of SLURM."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

# A job holds one Snakemake, srun and SLURM's step daemons besides the rule's own command.
MEMORY_FLOOR_MB = 200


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

    @property
    def node_cpus(self) -> int:
        """The fewest CPUs that the job's fullest node must have."""
        if self.cpus_per_gpu:
            return self.cpus_per_gpu * max(1, self.node_gpus)
        tasks = (self.tasks_per_gpu or 0) * self.gpus or self.tasks or 1
        together = self.tasks_per_node or (math.ceil(tasks / self.nodes) if self.nodes else 1)
        return together * (self.cpus_per_task or 1)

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
        share = mem_mb / self._mem_shares
        return replace(self, mem_mb=max(1, math.floor(share) if at_most else math.ceil(share)))

    @property
    def _mem_shares(self) -> int:
        return {"node": 1, "cpu": self.node_cpus, "gpu": self.node_gpus or 1}[self.mem_per]
