"""The limits that a partition, QOS or association sets, and which of them a job breaks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ..model.attempts import SlurmStatus
from ..model.cluster import Cluster, NodeKind, Partition, Quota, first_defined
from ..model.job import Request
from ..slurm.answers import tres
from ..units import counted

Source = Literal["partition", "quota", "file"]

# Each of these bounds a single job too, whatever else is running.
TRES_SCOPES = {
    "MaxTRESPerNode": "per node",
    "MaxTRES": "per job",
    "MaxTRESPerUser": "per user",
    "MaxTRESPerAccount": "per account",
    "GrpTRES": "in all",
}

# Each of our findings comes with a pattern for the pending reasons that it would explain.
_Finding = tuple[str, str]

_SHAPE_REASONS = "PartitionConfig|BadConstraints|PartitionNodeLimit|MaxMemPerLimit"
_CPU_REASONS = f"{_SHAPE_REASONS}|Cpu"
_MEMORY_REASONS = f"{_CPU_REASONS}|Mem"  # SLURM may add CPUs for memory, and then blame the CPUs
_TIME_REASONS = "PartitionTimeLimit|PartitionConfig|MaxWall"
_NAME_IN_REASON = {"cpu": "Cpu", "mem": "Mem", "node": "Node", "billing": "Billing"}


@dataclass(frozen=True, slots=True)
class Limit:
    value: int  # MB or CPUs on the job's fullest node, or minutes
    text: str  # a sentence that names the limit, its value and its source
    source: Source = "partition"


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

    def without(self, *sources: Source) -> "PartitionLimits":
        kinds = (self.memory, self.runtime, self.barriers)
        return PartitionLimits(*(tuple(x for x in k if x.source not in sources) for k in kinds))

    def holds(self, request: Request) -> bool:
        return not any(self.broken(request))

    def objections(self, request: Request) -> list[str]:
        """The tightest limit of each kind that the request breaks."""
        return [min(limits, key=_value).text for limits in self.broken(request) if limits]

    @property
    def max_mem_mb(self) -> int | None:
        return min(map(_value, self.memory), default=None)

    @property
    def max_runtime(self) -> int | None:
        return min(map(_value, self.runtime), default=None)

    def broken(self, request: Request) -> list[list[Limit]]:
        """The barriers, memory limits and time limits that keep the request out."""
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
        memory.append(Limit(partition.max_mem_per_node, text))
    if request.mem_as == "cpus" and (step := (mb_per_cpu(partition) or 0) * cpu_step(request)):
        memory = [replace(limit, value=limit.value // step * step) for limit in memory]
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
    per_cpu = mb_per_cpu(partition) if request.mem_as == "cpus" else partition.max_mem_per_cpu
    if not per_cpu or request.mem_per == "gpu":
        return mem_mb
    if request.mem_per == "cpu" and request.mem_as != "cpus":
        # Every task then gets a whole multiple of its CPUs.
        cpus = max(request.mem_cpus, cpus - cpus % request.mem_cpus)
    return min(mem_mb, cpus * per_cpu)


def mb_per_cpu(partition: Partition) -> int | None:
    """The memory that comes with a CPU. Without a setting, it is the CPU's share of its node."""
    shares = (kind.mem_mb // kind.cpus for kind in partition.nodes)
    return partition.default_mem_per_cpu or partition.max_mem_per_cpu or min(shares, default=None)


def cpu_step(request: Request) -> int:
    """The fewest CPUs that can be added on a node: one for each of its tasks or GPUs."""
    return max(1, request.node_gpus) if request.cpus_per_gpu else request.node_tasks


def whole_nodes(partition: Partition, request: Request) -> bool:
    """Whether the job gets all CPUs of its nodes."""
    return partition.allocates == "node" or "--exclusive" in request.extra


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
    return [Limit(0, text)]


def _node_memory(partition: Partition, request: Request, cpu_limits: list[Limit]) -> list[Limit]:
    """The limits that the nodes set: their size, and MaxMemPerCPU times the CPUs on offer."""
    kinds = capable_nodes(partition, request)
    if not kinds:
        return []
    largest = _last_needed(sorted(kinds, key=lambda kind: -kind.mem_mb), request)
    source = "RealMemory less MemSpecLimit" if largest.reserved_mb else "RealMemory"
    which = "" if len(kinds) == len(partition.nodes) else " that suit the job"
    text = f"the nodes of partition {partition.name}{which} have at most {largest.mem_mb} MB"
    limits = [Limit(largest.mem_mb, f"{text} ({source})")]

    def grant(kind: NodeKind) -> int:
        cpus = min([kind.cpus, *map(_value, cpu_limits)])
        mem_mb = kind.mem_mb
        if request.mem_per == "cpu" and request.granted_cpus and whole_nodes(partition, request):
            mem_mb = mem_mb * request.mem_cpus // kind.cpus  # each of its CPUs takes a share
        return node_memory(partition, cpus, mem_mb, request)

    most = grant(_last_needed(sorted(kinds, key=grant, reverse=True), request))
    if most < largest.mem_mb:
        source = "as each CPU of a whole node takes its share"
        if request.mem_as == "cpus":
            source = f"{mb_per_cpu(partition)} MB for each CPU that the job can have"
        elif partition.max_mem_per_cpu:
            source = f"MaxMemPerCPU={partition.max_mem_per_cpu} for each CPU that the job can have"
        limits.append(Limit(most, _allows(partition, f"{most} MB per node", source)))
    return limits


def _last_needed(best_first: list[NodeKind], request: Request) -> NodeKind:
    """The weakest of the nodes that the job would get if it were given the best ones."""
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
    for setting, scope in TRES_SCOPES.items():
        if quotas and (quota := first_defined(quotas, setting, resource)):
            value = quota.limits[setting, resource]
            amount = f"{value} MB" if resource == "mem" else counted(value, "CPU")
            if setting != "MaxTRESPerNode":
                value = _node_share(value, resource, request)
            text = f"{quota.owner} allows at most {amount} {scope} ({setting})"
            limits.append(Limit(value, text, "quota"))
    return limits


def _node_share(total: int, resource: str, request: Request) -> int:
    """The part of a limit on the whole job that falls to its fullest node."""
    if resource == "cpu" or request.mem_per == "cpu":
        return total * request.node_cpus // request.job_cpus
    return total // (request.nodes or 1)


def _time_limits(
    cluster: Cluster, partition: Partition, quotas: tuple[Quota, ...] | None, request: Request
) -> Iterator[Limit]:
    if quotas and (quota := first_defined(quotas, "MaxWall")):
        minutes = quota.limits["MaxWall", ""]
        text = f"{quota.owner} allows at most {counted(minutes, 'minute')} (MaxWall)"
        yield Limit(minutes, text, "quota")
    if partition.max_runtime and not _may_exceed_max_time(cluster, quotas, request):
        text = _allows(partition, counted(partition.max_runtime, "minute"), "MaxTime")
        yield Limit(partition.max_runtime, text)


def _may_exceed_max_time(
    cluster: Cluster, quotas: tuple[Quota, ...] | None, request: Request
) -> bool:
    if quotas is not None:
        return any("PartitionTimeLimit" in quota.flags for quota in quotas)
    # A QOS that was chosen on purpose, and that we can't read, may have that flag.
    return bool(request.qos or cluster.default_qos) and cluster.has_accounting


# Why a pending job can never start.


def pending_objection(cluster: Cluster, request: Request, status: SlurmStatus) -> str:
    """What keeps the job out of all its partitions, if that is also the reason SLURM gives."""
    if status.reason == "DependencyNeverSatisfied":
        return "a job that it depends on did not end as required"
    job = _as_shown(request, status)
    names = (job.partition or cluster.default_partition or "").split(",")
    findings = [list(_findings(cluster, name, job, status)) for name in names]
    agreeing = (re.search(reasons, status.reason) for some in findings for reasons, _ in some)
    if not (all(findings) and any(agreeing)):
        return ""
    texts = dict.fromkeys(text for some in findings for _, text in some)
    return f"{asks_for(job)}, but {'; '.join(texts)}"


def asks_for(request: Request) -> str:
    """The request in words, as in "it asks for 500 MB and 2 CPUs"."""
    amounts = [
        f"{request.node_mem_mb} MB" if request.node_mem_mb else "",
        counted(request.runtime, "minute") if request.runtime else "",
        counted(request.gpus, "GPU") if request.gpus else "",
    ]
    others, cpus = ", ".join(filter(None, amounts)), counted(request.mem_cpus, "CPU")
    return f"it asks for {others} and {cpus}" if others else f"it asks for {cpus}"


def _as_shown(request: Request, status: SlurmStatus) -> Request:
    """The request as SLURM shows it, after a wrapper or plugin has changed or completed it."""
    if status.mem_mb and not request.may_span_nodes:
        if status.cpus and status.cpus > request.node_cpus:
            shown = replace(request, cpus_per_task=status.cpus, cpus_per_gpu=None)
            request = replace(shown, node_mem_mb=request.on_cpus(shown.mem_cpus).node_mem_mb)
        if status.mem_mb > (request.node_mem_mb or 0) or request.mem_per == "node":
            request = replace(request, node_mem_mb=status.mem_mb, mem_per="node")
    return replace(
        request,
        runtime=status.runtime or request.runtime,
        partition=status.partition or request.partition,
        qos=status.qos or request.qos,
        account=status.account or request.account,
    )


def _findings(cluster: Cluster, name: str, job: Request, status: SlurmStatus) -> Iterator[_Finding]:
    """What keeps the job out of the partition `name`."""
    partition = cluster.partitions.get(name)
    if partition is None:
        return
    quotas = cluster.quotas(name, job.account, job.qos) or ()
    # A QOS that we can't read might lift MaxTime, but then SLURM would not give that reason.
    known = cluster if quotas else replace(cluster, qos={}, default_qos=None)
    broken = limits_in(known, name, job if quotas else replace(job, qos=None)).broken(job)
    for reasons, limits in zip((_CPU_REASONS, _MEMORY_REASONS, _TIME_REASONS), broken, strict=True):
        if limits:
            yield reasons, min(limits, key=lambda limit: limit.value).text
    amounts = tres(status.tres)
    exempt = any("PartitionMaxNodes" in quota.flags for quota in quotas)
    if partition.max_nodes and amounts.get("node", 0) > partition.max_nodes and not exempt:
        most = counted(partition.max_nodes, "node")
        yield _SHAPE_REASONS, f"partition {name} allows at most {most} (MaxNodes)"
    if not any(broken):
        yield from _other_quotas(quotas, amounts, job.runtime or 0)
    yield from _access(cluster, partition, job)


def _other_quotas(
    quotas: tuple[Quota, ...], amounts: dict[str, float], minutes: int
) -> Iterator[_Finding]:
    """The limits that play no part in sizing: on GPUs, nodes, CPU-minutes and the like."""
    for setting, resource in sorted({key for quota in quotas for key in quota.limits if key[1]}):
        quota = first_defined(quotas, setting, resource)
        if quota is None:
            continue
        limit, amount = quota.limits[setting, resource], amounts.get(resource, 0)
        if setting == "MaxTRESPerNode":
            amount /= amounts.get("node") or 1
        elif setting == "MaxTRESMins":
            amount *= minutes
        word = _NAME_IN_REASON.get(resource, "GRES|License|BB|Unknown")
        if setting == "MinTRES" and amounts and amount < limit:
            yield f"QOSMin({word})", f"{quota.owner} needs at least {resource}={limit} ({setting})"
        elif setting != "MinTRES" and amount > limit:
            scope = TRES_SCOPES.get(setting, "times minutes")
            text = f"{quota.owner} allows at most {resource}={limit} {scope} ({setting})"
            yield f"(Max|Grp)({word})" + (r"\w*Minutes" if setting == "MaxTRESMins" else ""), text


def _access(cluster: Cluster, partition: Partition, job: Request) -> Iterator[_Finding]:
    """Why the job's account or QOS may not use the partition."""
    account, qos = (job.account or "").lower(), (job.qos or "").lower()
    if account and cluster.associations and all(a.account != account for a in cluster.associations):
        yield "InvalidAccount", f"you are no member of account {account}"
    for restriction in partition.restrictions:
        setting, _, names = restriction.partition("=")
        noun, own = ("QOS", qos) if setting.endswith("Qos") else ("account", account)
        listed = own in names.lower().split(",")
        closed = {
            "AllowQos": not listed,
            "DenyQos": listed,
            # It admits sub-accounts too, which we can't see, so SLURM must mean this partition.
            "AllowAccounts": not listed and "," not in (job.partition or ""),
            "DenyAccounts": listed,
        }
        if own and closed.get(setting):
            text = f"partition {partition.name} is closed to {noun} {own} ({restriction})"
            yield f"(?i){noun}.?not.?(allowed|permitted)|Invalid{noun}|PartitionConfig", text
