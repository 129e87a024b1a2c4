"""What the Snakemake in a job is told, and how a rule comes to see what SLURM granted.

A job may wait in the queue while the package is upgraded. So a new field of `Launch` needs a
default that keeps the old behaviour. VERSION rises only if an older reader would do harm.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from ..errors import UsageError
from ..jobstep.backups import Backup
from ..jobstep.late_values import with_memory
from ..model.job import Request, Resources

VERSION = 2


class Target(msgspec.Struct, frozen=True):
    """A job, or one member of a group."""

    rule: str
    wildcards: dict[str, str]
    grant: dict[str, int | str]  # its share of what was asked of SLURM
    declared: dict[str, int | str] = {}  # resources that only the submit host works out rightly


class Launch(msgspec.Struct, frozen=True):
    argv: list[str]
    targets: list[Target]
    wait_for: list[str]
    unneeded_temp: list[str]
    version: int = 1  # 0.1.0 wrote none
    cores: int | None = None  # the run's `--cores`, which a Snakefile reads as `workflow.cores`
    asks_checkpoints: bool = True
    backups: list[Backup] = []


def read_launch(fields: dict[str, Any]) -> Launch:
    version = fields.get("version")
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            "This job was submitted by a newer snakemake-executor-plugin-oomaware than the one "
            "on its node. Install the same version on both."
        )
    try:
        return msgspec.convert(fields, Launch)
    except msgspec.ValidationError as error:
        raise UsageError(f"This job's Ticket is damaged: {error}.") from None


def grant_for(member: Request, asked: Request, granted: Request) -> dict[str, int | str]:
    """The resources of one member, in step with what its whole job was granted."""
    memory = _share(member.node_mem_mb, asked.node_mem_mb, granted.node_mem_mb)
    grant = {
        "mem_mb": memory,
        "runtime": _share(member.runtime, asked.runtime, granted.runtime),
        "slurm_partition": granted.partition,
    }
    if member == asked and member.mem_per == granted.mem_per == "cpu":
        grant["mem_mb_per_cpu"] = granted.unit_mem_mb
    elif member.mem_per == "cpu" and memory:
        grant["mem_mb_per_cpu"] = max(1, memory // member.node_cpus)
    return {name: value for name, value in grant.items() if value}


def scaled(grant: Resources, granted_mb: int, asked_mb: int) -> dict[str, int | str]:
    """The grant of a job that SLURM gave more or less memory than its Ticket says."""
    return {
        name: max(1, int(value) * granted_mb // asked_mb) if name.startswith("mem_mb") else value
        for name, value in grant.items()
    }


def with_grant(resources: Mapping[str, Any], grant: Resources) -> dict[str, Any]:
    """A copy of the resources, with every spelling of memory in step."""
    mem_mb = grant.get("mem_mb")
    values = with_memory(resources, mem_mb) if isinstance(mem_mb, int) else dict(resources.items())
    return {**values, **grant}


def _share(own: int | None, asked: int | None, granted: int | None) -> int | None:
    if not asked:  # it ran on the site's default, and has outgrown that
        return granted
    return max(1, own * granted // asked) if own and granted else own
