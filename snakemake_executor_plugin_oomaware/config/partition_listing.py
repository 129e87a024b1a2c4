"""Describe clusters as a partition file."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import yaml

from ..model.cluster import Cluster, Partition
from ..model.request import Request
from ..policy.placement.limits import limits_in


def listing(sites: Mapping[str | None, Cluster]) -> str:
    """The YAML for all public partitions. The key None stands for the local cluster."""
    rows = [
        (cluster, site, partition)
        for cluster, site in sites.items()
        for partition in site.partitions.values()
        if partition.public
    ]
    uses = Counter(partition.name for _, _, partition in rows)
    text = "partitions:\n"
    for cluster, site, partition in rows:
        name = f"{cluster}_{partition.name}" if uses[partition.name] > 1 else partition.name
        if partition.restrictions:
            text += (
                f"  # Remove this one unless you may use it: {' '.join(partition.restrictions)}\n"
            )
        entry = {name: _limits(cluster, site, partition)}
        text += textwrap.indent(yaml.safe_dump(entry, sort_keys=False), "  ")
    return text


def _limits(cluster: str | None, site: Cluster, partition: Partition) -> dict[str, object]:
    # QOS limits depend on the job's QOS and account, so the executor applies them job by job.
    allowed = limits_in(replace(site, qos={}), partition.name, Request())
    kinds = partition.nodes
    cpus = _least(max((kind.cpus for kind in kinds), default=None), partition.max_cpus_per_node)
    limits = {
        "cluster": cluster,
        "max_runtime": partition.max_runtime,
        "max_mem_mb": allowed.max_mem_mb,
        "max_mem_mb_per_cpu": partition.max_mem_per_cpu,
        "max_cpus_per_task": cpus,
        "max_threads": cpus,
        "max_nodes": _least(sum(len(kind.names) for kind in kinds), partition.max_nodes),
        "max_gpu": sum(kind.gpu_count() * len(kind.names) for kind in kinds),
        "available_gpu_models": sorted({m for kind in kinds for m, _ in kind.gpus if m}),
        "available_constraints": sorted({f for kind in kinds for f in kind.features}),
    }
    return {key: value for key, value in limits.items() if value}


def _least(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)
