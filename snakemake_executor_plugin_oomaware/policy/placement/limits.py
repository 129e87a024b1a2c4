"""How much memory and time one partition has for a job of a given shape.

Only what is certain becomes a limit, because a false one would block a good workflow.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...model.cluster import Cluster, NodeKind, Partition, Quota, first_defined
from ...model.request import Request
from ...units import counted

# Each of these bounds a single job too, whatever else is running.
_TRES_SCOPES = {
    "MaxTRESPerNode": "per node",
    "MaxTRES": "per job",
    "MaxTRESPerUser": "per user",
    "MaxTRESPerAccount": "per account",
    "GrpTRES": "in all",
}


@dataclass(frozen=True, slots=True)
class Limit:
    value: int  # MB or CPUs on the job's fullest node, or minutes
    text: str  # a sentence that names the limit, its value and its source
    refused: bool = False  # sbatch refuses a job above it, instead of letting it pend


@dataclass(frozen=True, slots=True)
class PartitionLimits:
    """What a partition allows a job. Without any limits it holds every request."""

    memory: tuple[Limit, ...] = ()
    runtime: tuple[Limit, ...] = ()
    barriers: tuple[Limit, ...] = ()  # what keeps the job out at any memory and time

    def __and__(self, other: "PartitionLimits") -> "PartitionLimits":
        return PartitionLimits(
            self.memory + other.memory, self.runtime + other.runtime, self.barriers + other.barriers
        )

    def holds(self, request: Request) -> bool:
        return not any(self._broken(request))

    def refuses(self, request: Request) -> bool:
        return any(limit.refused for limits in self._broken(request) for limit in limits)

    def objections(self, request: Request) -> list[str]:
        """The tightest limit of each kind that the request breaks."""
        return [min(limits, key=_value).text for limits in self._broken(request) if limits]

    @property
    def max_mem_mb(self) -> int | None:
        return min(map(_value, self.memory), default=None)

    @property
    def max_runtime(self) -> int | None:
        return min(map(_value, self.runtime), default=None)

    def _broken(self, request: Request) -> list[list[Limit]]:
        return [
            list(self.barriers),
            [limit for limit in self.memory if limit.value < (request.node_mem_mb or 0)],
            [limit for limit in self.runtime if limit.value < (request.runtime or 0)],
        ]


def limits_in(cluster: Cluster, name: str, request: Request) -> PartitionLimits:
    """The limits for jobs like this one. The request's own memory and runtime play no part."""
    partition = cluster.partitions.get(name)
    if partition is None:
        return PartitionLimits()
    quotas = cluster.quotas(name, request.account, request.qos)
    of_quotas, of_partition = _quota_limits(quotas, "cpu", request), _cpu_limits(partition)
    barriers = [limit for limit in of_quotas + of_partition if limit.value < request.node_cpus]
    barriers += _node_barriers(partition, request)
    memory = _quota_limits(quotas, "mem", request)
    if not barriers:
        # SLURM 22.05 adds CPUs for memory beyond MaxCPUsPerNode; 24.11 does not.
        cpu_limits = of_quotas + (of_partition if cluster.version >= "24.11" else [])
        memory += _node_memory(partition, request, cpu_limits)
    if partition.max_mem_per_node and request.mem_per != "gpu":
        text = _allows(partition, f"{partition.max_mem_per_node} MB per node", "MaxMemPerNode")
        memory.append(Limit(partition.max_mem_per_node, text, cluster.enforces_partition_limits))
    runtime = _time_limits(cluster, partition, quotas, request)
    return PartitionLimits(tuple(memory), tuple(runtime), tuple(barriers))


def capable_nodes(partition: Partition, request: Request) -> list[NodeKind]:
    """The nodes that have the CPUs, features and GPUs for the job, whatever their memory."""
    return [
        kind
        for kind in partition.nodes
        if kind.cpus >= request.node_cpus
        and kind.gpu_count(request.gpu_model) >= request.node_gpus
        and _satisfies(kind.features, request.constraint)
    ]


def node_memory(partition: Partition, cpus: int, mem_mb: int, request: Request) -> int:
    """What a node can give the job. Above MaxMemPerCPU, SLURM adds CPUs while there are any."""
    if not partition.max_mem_per_cpu or request.mem_per == "gpu":
        return mem_mb
    if request.mem_per == "cpu":  # then every task gets a whole multiple of its CPUs
        cpus -= cpus % request.node_cpus
    return min(mem_mb, cpus * partition.max_mem_per_cpu)


def job_cpus(request: Request) -> int:
    """The fewest CPUs that the whole job has."""
    if request.cpus_per_gpu:
        return max(request.node_cpus, request.cpus_per_gpu * request.gpus)
    tasks = request.tasks or (request.tasks_per_node or 1) * (request.nodes or 1)
    return max(request.node_cpus, tasks * (request.cpus_per_task or 1))


def _value(limit: Limit) -> int:
    return limit.value


def _allows(partition: Partition, amount: str, source: str) -> str:
    return f"partition {partition.name} allows at most {amount} ({source})"


def _satisfies(features: frozenset[str], constraint: str | None) -> bool:
    """Judge `a&b`, `a,b` and `a|b`. Counts, brackets and mixtures are left to SLURM."""
    if constraint and re.fullmatch(r"[\w.-]+([&,][\w.-]+)*", constraint):
        return features.issuperset(re.split("[&,]", constraint))
    if constraint and re.fullmatch(r"[\w.-]+(\|[\w.-]+)+", constraint):
        return not features.isdisjoint(constraint.split("|"))
    return True


def _node_barriers(partition: Partition, request: Request) -> list[Limit]:
    if not partition.nodes or capable_nodes(partition, request):
        return []
    needs = [counted(request.node_cpus, "CPU")]
    if gpus := request.node_gpus:
        needs.append(counted(gpus, f"{request.gpu_model or ''} GPU".strip()))
    if request.constraint:
        needs.append(f"the features {request.constraint}")
    text = f"partition {partition.name} has no node with {' and '.join(needs)}"
    most = max(kind.cpus for kind in partition.nodes)
    if most < request.node_cpus:
        text += f" (the most is {counted(most, 'CPU')})"
    return [Limit(0, text, refused=True)]


def _node_memory(partition: Partition, request: Request, cpu_limits: list[Limit]) -> list[Limit]:
    """The limits that the nodes set: their size, and MaxMemPerCPU times the CPUs on offer."""
    kinds = capable_nodes(partition, request)
    if not kinds:
        return []
    largest = _last_needed(sorted(kinds, key=lambda kind: -kind.mem_mb), request)
    source = "RealMemory less MemSpecLimit" if largest.reserved_mb else "RealMemory"
    which = "" if len(kinds) == len(partition.nodes) else " that suit the job"
    text = f"the nodes of partition {partition.name}{which} have at most {largest.mem_mb} MB"
    limits = [Limit(largest.mem_mb, f"{text} ({source})", refused=True)]

    def grant(kind: NodeKind) -> int:
        cpus = min([kind.cpus, *map(_value, cpu_limits)])
        return node_memory(partition, cpus, kind.mem_mb, request)

    most = grant(_last_needed(sorted(kinds, key=grant, reverse=True), request))
    if most < largest.mem_mb:
        source = f"MaxMemPerCPU={partition.max_mem_per_cpu} for each CPU that the job can have"
        limits.append(Limit(most, _allows(partition, f"{most} MB per node", source)))
    return limits


def _last_needed(best_first: list[NodeKind], request: Request) -> NodeKind:
    """The weakest node that the job must make do with."""
    missing = (request.nodes or 1) if request.mem_per == "node" else 1
    for kind in best_first:
        missing -= len(kind.names)
        if missing <= 0:
            return kind
    return best_first[0]  # it will spread over nodes that we did not count


def _cpu_limits(partition: Partition) -> list[Limit]:
    if not (most := partition.max_cpus_per_node):
        return []
    return [Limit(most, _allows(partition, f"{counted(most, 'CPU')} per node", "MaxCPUsPerNode"))]


def _quota_limits(quotas: tuple[Quota, ...] | None, resource: str, request: Request) -> list[Limit]:
    limits = []
    for setting, scope in _TRES_SCOPES.items():
        if quotas and (quota := first_defined(quotas, setting, resource)):
            value = quota.limits[setting, resource]
            amount = f"{value} MB" if resource == "mem" else counted(value, "CPU")
            if setting != "MaxTRESPerNode":
                value = _node_share(value, resource, request)
            text = f"{quota.owner} allows at most {amount} {scope} ({setting})"
            limits.append(Limit(value, text, _denies(quotas)))
    return limits


def _node_share(total: int, resource: str, request: Request) -> int:
    """The part of a limit on the whole job that falls to its fullest node."""
    if resource == "cpu" or request.mem_per == "cpu":
        return total * request.node_cpus // job_cpus(request)
    return total // (request.nodes or 1)


def _denies(quotas: tuple[Quota, ...]) -> bool:
    return any("DenyOnLimit" in quota.flags for quota in quotas)


def _time_limits(
    cluster: Cluster, partition: Partition, quotas: tuple[Quota, ...] | None, request: Request
) -> Iterator[Limit]:
    if quotas and (quota := first_defined(quotas, "MaxWall")):
        minutes = quota.limits["MaxWall", ""]
        text = f"{quota.owner} allows at most {counted(minutes, 'minute')} (MaxWall)"
        yield Limit(minutes, text, _denies(quotas))
    if partition.max_runtime and not _may_exceed_max_time(cluster, quotas, request):
        text = _allows(partition, counted(partition.max_runtime, "minute"), "MaxTime")
        yield Limit(partition.max_runtime, text, cluster.enforces_partition_limits)


def _may_exceed_max_time(
    cluster: Cluster, quotas: tuple[Quota, ...] | None, request: Request
) -> bool:
    if quotas is not None:
        return any("PartitionTimeLimit" in quota.flags for quota in quotas)
    # A QOS that was chosen on purpose, and that we can't read, may have that flag.
    return bool(request.qos or cluster.default_qos) and cluster.has_accounting
