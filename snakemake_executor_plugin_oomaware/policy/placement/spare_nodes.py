"""Which failed nodes a job can be kept off without being left to pend for ever."""

import math
from collections.abc import Collection, Sequence

from ...model.cluster import Cluster, Partition
from ...model.request import Request
from .limits import capable_nodes, node_memory


def dispensable(
    cluster: Cluster, partitions: Sequence[str], request: Request, nodes: Collection[str]
) -> tuple[str, ...]:
    """Those of `nodes` that can be excluded, earlier ones first; none in unknown partitions."""
    known = [cluster.partitions[name] for name in partitions if name in cluster.partitions]
    # SLURM may refuse a list of partitions for the sake of one member, so each keeps enough.
    pools = [
        pool for partition in known if nodes and (pool := _usable(cluster, partition, request))
    ]
    spare = [len(pool) - _needed(request, pool) for pool in pools]
    avoided = []
    for node in dict.fromkeys(nodes):
        within = [index for index, pool in enumerate(pools) if node in pool]
        if pools and _exists(cluster, node) and all(spare[index] > 0 for index in within):
            avoided.append(node)
            for index in within:
                spare[index] -= 1
    return tuple(avoided)


def _exists(cluster: Cluster, node: str) -> bool:
    """sbatch refuses to exclude a node that it does not know."""
    return any(node in kind.names for p in cluster.partitions.values() for kind in p.nodes)


def _usable(cluster: Cluster, partition: Partition, request: Request) -> dict[str, int]:
    """The CPUs of each working node of the partition that could run the request."""
    return {
        node: kind.cpus
        for kind in capable_nodes(partition, request)
        if node_memory(partition, kind.cpus, kind.mem_mb, request) >= (request.node_mem_mb or 0)
        for node in kind.names - cluster.down_nodes
    }


def _needed(request: Request, cpus_by_node: dict[str, int]) -> int:
    """How many nodes the job needs. Errs high: a bad node is better than pending for ever."""
    if request.nodes or not request.may_span_nodes:
        return request.nodes or 1
    shares = math.ceil(request.job_cpus / request.node_cpus)
    if request.tasks_per_node or request.gpus or request.mem_per != "node":
        return max(shares, request.gpus)
    return math.ceil(shares / (min(cpus_by_node.values()) // request.node_cpus))
