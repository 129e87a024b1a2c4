"""What a group asks for, given what each of its members does."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from ..model.job import Declared, OomMatchers, OomOptions, Resources
from ..policy.resources import read_other_resources, read_request
from . import compat

# Snakemake would add these up if they happened to be numbers.
_NAMES = {"slurm_account", "slurm_partition", "qos", "constraint", "gpu_model"}


def add_up(group: Any, members: Mapping[Any, Declared], rule: str) -> Declared:
    """Snakemake knows which members run side by side, so it adds up stand-ins for them."""
    levels = [
        [
            SimpleNamespace(resources=_addable(members[member]), pipe_group=member.pipe_group)
            for member in level
        ]
        for level in group.toposorted
    ]
    total = compat.group_total(group, levels)
    oom = _oom_options(list(members.values()), total.get("mem_mb"))
    request = read_request(total, rule)
    if {each.request.mem_per for each in members.values() if each.request.mem_mb} == {"cpu"}:
        request = replace(request, mem_per="cpu").with_node_mem(request.node_mem_mb)
    return Declared(request, oom, read_other_resources(total))


def _addable(declared: Declared) -> Resources:
    """With memory per node: the sum of two amounts per CPU would mean nothing."""
    own = {
        name: str(value) if name in _NAMES else value
        for name, value in declared.other_resources.items()
    }
    amounts = {"mem_mb": declared.request.node_mem_mb, "runtime": declared.request.runtime}
    return own | {name: amount for name, amount in amounts.items() if amount}


def _oom_options(members: Sequence[Declared], total_mb: int | None) -> OomOptions:
    """Members grow in step, so the group is at its ceiling when the first of them is."""
    whole = total_mb or 1
    ceilings = [
        declared.oom.max_mem_mb * whole // (declared.request.node_mem_mb or whole)
        for declared in members
        if declared.oom.max_mem_mb
    ]
    return OomOptions(
        ignore=all(declared.oom.ignore for declared in members),
        max_mem_mb=min(ceilings, default=None),
        matchers=sum((declared.oom.matchers for declared in members), OomMatchers()),
    )
