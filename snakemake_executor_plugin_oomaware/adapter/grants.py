"""Making a rule see what SLURM granted, rather than what the Snakefile asked for."""

import math
from collections.abc import Mapping
from typing import Any

from ..model.request import Request

RuleResources = Mapping[str, int | str]


def grant_for(member: Request, asked: Request, granted: Request) -> RuleResources:
    """The resources of one member, in step with what its whole job was granted."""
    memory = _share(member.node_mem_mb, asked.node_mem_mb, granted.node_mem_mb)
    grant = {
        "mem_mb": memory,
        "runtime": _share(member.runtime, asked.runtime, granted.runtime),
        "slurm_partition": granted.partition,
    }
    if member.mem_per == "cpu":
        grant["mem_mb_per_cpu"] = member.with_node_mem(memory, at_most=True).mem_mb
    return {name: value for name, value in grant.items() if value}


def scaled(grant: RuleResources, granted_mb: int, asked_mb: int) -> RuleResources:
    """For a job whose memory was raised while it was pending."""
    return {
        name: int(value) * granted_mb // asked_mb if name.startswith("mem_mb") else value
        for name, value in grant.items()
    }


def with_grant(resources: Any, grant: RuleResources) -> Any:
    """A copy of Snakemake's named list of resources, with every spelling of memory in step."""
    values = dict(resources.items())
    mem_mb = grant.get("mem_mb")
    if isinstance(mem_mb, int) and mem_mb != values.get("mem_mb"):
        values["mem_mib"] = math.ceil(mem_mb * 1e6 / (1 << 20))
        if isinstance(mem := values.get("mem"), str):
            # Snakemake 9.9 keeps the rule's own text, which may be bound for `java -Xmx`.
            values["mem"] = f"{mem_mb} MB" if " " in mem else f"{mem_mb}M"
    return type(resources)(fromdict={**values, **grant})


def _share(own: int | None, asked: int | None, granted: int | None) -> int | None:
    if not asked:  # it ran on the site's default, and has outgrown that
        return granted
    return max(1, own * granted // asked) if own and granted else own
