"""Memory in the form that the site wants, and the CPUs that really bring it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...model.cluster import NodeKind, Partition
from ...model.request import Request
from ...slurm.extra import take
from .limits import capable_nodes, cpu_step, mb_per_cpu, whole_nodes


def in_form(request: Request, partitions: Sequence[Partition]) -> Request:
    """A request as written, in the form of its `mem_as`, for a job in these partitions."""
    form = request.mem_as
    if form == "none":
        return replace(request, mem_mb=None, mem_per="node")
    if form == "cpus":
        return as_cpus(request, partitions)
    if request.mem_per == "cpu" and form != "node":
        return replace(request, granted_cpus=granted_cpus(request, partitions))
    if form is None and not request.mem_mb:
        form = "per-cpu" if any(each.default_mem_per_cpu for each in partitions) else "node"
    packed = replace(request, granted_cpus=_packed_cpus(request, partitions))
    if form == "node":
        return replace(request, mem_mb=packed.node_mem_mb, mem_per="node")
    if form == "per-cpu":
        per_cpu = replace(packed, mem_per="cpu", granted_cpus=granted_cpus(packed, partitions))
        return per_cpu.with_node_mem(request.node_mem_mb)
    return request


def as_cpus(request: Request, partitions: Sequence[Partition]) -> Request:
    """Enough CPUs for its memory in any of the partitions; no memory if we can't tell how many."""
    per_cpu = min(filter(None, map(mb_per_cpu, partitions)), default=None)
    if not (per_cpu and request.node_mem_mb):
        return replace(request, mem_mb=None, mem_per="node", granted_cpus=None)
    step = cpu_step(request)
    cpus = math.ceil(request.node_mem_mb / per_cpu / step) * step
    cpus = max(cpus, granted_cpus(replace(request, granted_cpus=cpus), partitions) or 0)
    more = cpus if cpus > request.node_cpus else None
    return replace(request, mem_mb=per_cpu, mem_per="cpu", granted_cpus=more)


def granted_cpus(request: Request, partitions: Sequence[Partition]) -> int | None:
    """The CPUs that SLURM is sure to give on a node, if more than the job asks for."""
    rounded = (
        _rounded_up(request, partition, kind)
        for partition in partitions
        for kind in capable_nodes(partition, request)
    )
    cpus = min(rounded, default=request.mem_cpus)
    return cpus if cpus > request.node_cpus else None


def default_mb(request: Request, partitions: Sequence[Partition]) -> int | None:
    """What a job that asks for no memory gets on its node, at the least."""
    cpus = max(request.mem_cpus, granted_cpus(request, partitions) or 0)
    defaults = [p.default_mem_per_node or cpus * (p.default_mem_per_cpu or 0) for p in partitions]
    return min(defaults, default=0) or None


def _rounded_up(request: Request, partition: Partition, kind: NodeKind) -> int:
    if whole_nodes(partition, request):
        return kind.cpus
    # With one thread per core, SLURM counts no memory for the others.
    options = (take(request.extra, flag)[0] for flag in ("--threads-per-core", "--hint"))
    if any(value in ("1", "nomultithread", "compute_bound") for value in options):
        return request.mem_cpus
    unit = {"core": kind.core_cpus, "socket": kind.socket_cpus}.get(partition.allocates, 1)
    return math.ceil(request.mem_cpus / unit) * unit


def _packed_cpus(request: Request, partitions: Sequence[Partition]) -> int | None:
    """The CPUs on one node if SLURM packs the tasks tightly; None if the job fixes its layout."""
    if request.nodes or request.tasks_per_node:
        return None
    sizes = [kind.cpus for partition in partitions for kind in capable_nodes(partition, request)]
    return min([request.job_cpus, *sizes])
