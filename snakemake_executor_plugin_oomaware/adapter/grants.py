"""Making a rule see what SLURM granted, rather than what the Snakefile asked for."""

import math
from collections.abc import Mapping
from typing import Any

from ..model.job import Resources
from ..model.request import Request


def grant_for(member: Request, asked: Request, granted: Request) -> dict[str, int | str]:
    """The resources of one member, in step with what its whole job was granted."""
    memory = _share(member.node_mem_mb, asked.node_mem_mb, granted.node_mem_mb)
    grant = {
        "mem_mb": memory,
        "runtime": _share(member.runtime, asked.runtime, granted.runtime),
        "slurm_partition": granted.partition,
    }
    if member == asked and member.mem_per == granted.mem_per == "cpu":
        grant["mem_mb_per_cpu"] = granted.mem_mb
    elif member.mem_per == "cpu" and memory:
        grant["mem_mb_per_cpu"] = max(1, memory // member.node_cpus)
    return {name: value for name, value in grant.items() if value}


def scaled(grant: Resources, granted_mb: int, asked_mb: int) -> dict[str, int | str]:
    """For a job that SLURM gave more or less memory than its Ticket says."""
    return {
        name: max(1, int(value) * granted_mb // asked_mb) if name.startswith("mem_mb") else value
        for name, value in grant.items()
    }


def with_grant(resources: Mapping[str, Any], grant: Resources) -> dict[str, Any]:
    """A copy of the resources, with every spelling of memory in step."""
    values = dict(resources.items())
    mem_mb = grant.get("mem_mb")
    if isinstance(mem_mb, int) and mem_mb != values.get("mem_mb"):
        values["mem_mib"] = math.ceil(mem_mb * 1e6 / (1 << 20))
        if isinstance(mem := values.get("mem"), str):
            # Snakemake 9.9 keeps the rule's own text, which may be bound for `java -Xmx`.
            values["mem"] = f"{mem_mb} MB" if " " in mem else f"{mem_mb}M"
    return {**values, **grant}


def _share(own: int | None, asked: int | None, granted: int | None) -> int | None:
    if not asked:  # it ran on the site's default, and has outgrown that
        return granted
    return max(1, own * granted // asked) if own and granted else own
