"""Whether our reading of the cluster agrees with SLURM that a pending job can never start.

Neither is enough alone. SLURM's reason may be of one partition in a list, or a passing mistake,
and our reading knows nothing of the site's plugins.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from ...model.attempts import SlurmStatus
from ...model.cluster import Cluster, Partition, Quota, first_defined
from ...model.request import Request
from ...slurm.values import tres
from ...units import counted
from .limits import TRES_SCOPES, limits_in

# Each of our findings comes with a pattern for the pending reasons that it would explain.
_Finding = tuple[str, str]

_SHAPE = "PartitionConfig|BadConstraints|PartitionNodeLimit|MaxMemPerLimit"
# SLURM may add CPUs for memory, and then names a limit on CPUs.
_CPUS, _MEMORY, _TIME = (
    f"{_SHAPE}|Cpu",
    f"{_SHAPE}|Mem|Cpu",
    "PartitionTimeLimit|PartitionConfig|MaxWall",
)
_NAME_IN_REASON = {"cpu": "Cpu", "mem": "Mem", "node": "Node", "billing": "Billing"}


def objection(cluster: Cluster, request: Request, status: SlurmStatus) -> str:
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
            request = replace(request, cpus_per_task=status.cpus, cpus_per_gpu=None)
        if status.mem_mb > (request.node_mem_mb or 0) or request.mem_per == "node":
            request = replace(request, mem_mb=status.mem_mb, mem_per="node")
    return replace(
        request,
        runtime=status.runtime or request.runtime,
        partition=status.partition or request.partition,
        qos=status.qos or request.qos,
        account=status.account or request.account,
    )


def _findings(cluster: Cluster, name: str, job: Request, status: SlurmStatus) -> Iterator[_Finding]:
    partition = cluster.partitions.get(name)
    if partition is None:
        return
    quotas = cluster.quotas(name, job.account, job.qos) or ()
    # A QOS that we can't read might lift MaxTime, but then SLURM would not give that reason.
    known = cluster if quotas else replace(cluster, qos={}, default_qos=None)
    broken = limits_in(known, name, job if quotas else replace(job, qos=None)).broken(job)
    for reasons, limits in zip((_CPUS, _MEMORY, _TIME), broken, strict=True):
        if limits:
            yield reasons, min(limits, key=lambda limit: limit.value).text
    amounts = tres(status.tres)
    exempt = any("PartitionMaxNodes" in quota.flags for quota in quotas)
    if partition.max_nodes and amounts.get("node", 0) > partition.max_nodes and not exempt:
        most = counted(partition.max_nodes, "node")
        yield _SHAPE, f"partition {name} allows at most {most} (MaxNodes)"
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
