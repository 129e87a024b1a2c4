"""Writing memory as the site wants it, and counting the CPUs that bring memory with them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..model.cluster import NodeKind, Partition
from ..model.job import Request
from ..slurm.sbatch import take
from .limits import capable_nodes, cpu_step, mb_per_cpu, whole_nodes


def in_form(request: Request, partitions: Sequence[Partition]) -> Request:
    """A request as written, in the form of its `mem_as`, for a job in these partitions."""
    form = request.mem_as
    if form == "none":
        return replace(request, node_mem_mb=None, mem_per="node")
    if form == "cpus":
        return _as_cpus(request, partitions)
    if form == "node":
        return _per_node(request, partitions)
    if request.mem_per == "cpu":  # the CPUs that SLURM adds bring memory too
        return request.on_cpus(granted_cpus(request, partitions))
    if form == "per-cpu":
        return _per_cpu(request, partitions)
    if request.node_mem_mb:
        return request
    # It asks for no memory. If it must grow, that is written as the site's default is.
    default_is_per_cpu = any(each.default_mem_per_cpu for each in partitions)
    return (_per_cpu if default_is_per_cpu else _per_node)(request, partitions)


def _per_node(request: Request, partitions: Sequence[Partition]) -> Request:
    """For --mem: enough for all the tasks that SLURM may put on one node."""
    packed = request.on_cpus(_packed_cpus(request, partitions))
    return replace(request, node_mem_mb=packed.node_mem_mb, mem_per="node")


def _per_cpu(request: Request, partitions: Sequence[Partition]) -> Request:
    """For --mem-per-cpu: the total, shared among all the CPUs that the job gets on a node."""
    cpus = granted_cpus(request.on_cpus(_packed_cpus(request, partitions)), partitions)
    return replace(request, mem_per="cpu", granted_cpus=cpus).with_node_mem(request.node_mem_mb)


def _as_cpus(request: Request, partitions: Sequence[Partition]) -> Request:
    """Enough CPUs for its memory in any of the partitions; no memory if we can't tell how many."""
    per_cpu = min(filter(None, map(mb_per_cpu, partitions)), default=None)
    if not (per_cpu and request.node_mem_mb):
        return replace(request, node_mem_mb=None, mem_per="node", granted_cpus=None)
    step = cpu_step(request)
    enough = request.on_cpus(math.ceil(request.node_mem_mb / per_cpu / step) * step)
    given = enough.on_cpus(max(enough.mem_cpus, granted_cpus(enough, partitions) or 0))
    return replace(given, node_mem_mb=per_cpu * given.mem_cpus, mem_per="cpu")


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
    """The job's CPUs on such a node, rounded up to the core, socket or node that SLURM gives."""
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
