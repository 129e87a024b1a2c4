"""The entries of a partition file, and which of them suits a request best."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...model.request import Request
from ...units import counted
from .limits import Limit, PartitionLimits


@dataclass(frozen=True, slots=True)
class PartitionSpec:
    """One partition of the file. The fields are named as its keys are; None is no limit."""

    name: str
    cluster: str | None = None
    max_runtime: int | None = None
    max_mem_mb: int | None = None
    max_mem_mb_per_cpu: int | None = None
    max_cpus_per_task: int | None = None
    max_threads: int | None = None
    max_nodes: int | None = None
    max_tasks: int | None = None
    max_tasks_per_node: int | None = None
    max_mpi_tasks: int | None = None
    max_gpu: int | None = 0
    available_gpu_models: tuple[str, ...] | None = None
    max_cpus_per_gpu: int | None = None
    supports_mpi: bool = True
    available_constraints: tuple[str, ...] | None = None


@dataclass(frozen=True, slots=True)
class PartitionFile:
    path: str
    entries: tuple[PartitionSpec, ...]

    def ranked(self, request: Request) -> list[PartitionSpec]:
        """The entries of the request's cluster: the tightest first, the earlier on a tie."""
        entries = (entry for entry in self.entries if _same(entry.cluster, request.clusters))
        return sorted(entries, key=lambda entry: -_tightness(entry, request))

    def puts_elsewhere(self, request: Request) -> bool:
        """Whether the file has the request's own partition, but only on other clusters."""
        clusters = [entry.cluster for entry in self.entries if entry.name == request.partition]
        elsewhere = (cluster and not _same(cluster, request.clusters) for cluster in clusters)
        return bool(request.clusters and clusters) and all(elsewhere)

    def limits(self, entry: PartitionSpec, request: Request) -> PartitionLimits:
        def limit(key: str, amount: str, times: int = 1) -> tuple[Limit, ...]:
            value = getattr(entry, key)
            text = f"partition {entry.name} allows at most {amount} ({key} in {self.path})"
            return () if value is None else (Limit(value * times, text, "file"),)

        per_node = limit("max_mem_mb", f"{entry.max_mem_mb} MB")
        per_cpu = limit(
            "max_mem_mb_per_cpu", f"{entry.max_mem_mb_per_cpu} MB per CPU", request.mem_cpus
        )
        misfit = f"partition {entry.name} does not suit the job"
        return PartitionLimits(
            memory=per_node + per_cpu,
            runtime=limit("max_runtime", counted(entry.max_runtime or 0, "minute")),
            barriers=tuple(
                Limit(0, f"{misfit} ({key} in {self.path})", "file")
                for key in _misfits(entry, request)
            ),
        )


def _same(cluster: str | None, other: str | None) -> bool:
    return (cluster or "").lower() == (other or "").lower()


def _counts(entry: PartitionSpec, request: Request) -> list[tuple[str, int, int | None]]:
    """(key, what the request needs, what the entry allows)"""
    cpus = request.cpus_per_task or 0
    needs = [
        ("max_threads", request.threads),
        ("max_threads", cpus),
        ("max_cpus_per_task", cpus),
        ("max_nodes", request.nodes),
        ("max_tasks", request.tasks),
        ("max_tasks_per_node", request.tasks_per_node),
        ("max_mpi_tasks", request.mpi_tasks),
        ("max_gpu", request.gpus),
        ("max_cpus_per_gpu", request.cpus_per_gpu),
    ]
    return [(key, need, getattr(entry, key)) for key, need in needs if need]


def _misfits(entry: PartitionSpec, request: Request) -> Iterator[str]:
    """The keys, other than memory and time, that rule the entry out."""
    for key, need, most in _counts(entry, request):
        if most is not None and need > most:
            yield key
    if request.mpi and not entry.supports_mpi:
        yield "supports_mpi"
    model = request.gpu_model
    if model and entry.available_gpu_models and model not in entry.available_gpu_models:
        yield "available_gpu_models"
    if request.constraint and entry.available_constraints:
        offered = set(entry.available_constraints)
        for part in re.split("[,&]", request.constraint.replace(" ", "")):
            if part not in offered and offered.isdisjoint(part.split("|")):
                yield "available_constraints"


def _tightness(entry: PartitionSpec, request: Request) -> float:
    """The sum of request / limit, less 1 for GPUs that the job would leave idle."""
    memory = request.node_mem_mb or 0
    pairs = [
        *((need, most) for _, need, most in _counts(entry, request)),
        (request.runtime or 0, entry.max_runtime),
        (memory, entry.max_mem_mb),
        (math.ceil(memory / request.node_cpus), entry.max_mem_mb_per_cpu),
    ]
    idle_gpus = entry.max_gpu != 0 and not request.gpus
    return sum(need / most for need, most in pairs if most) - idle_gpus
