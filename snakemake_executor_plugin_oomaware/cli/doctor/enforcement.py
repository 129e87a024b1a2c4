"""How a site holds jobs to their memory, as far as its configuration tells."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from ...model.cluster import Cluster

_DEFAULT_POLL_S = 30


class Means(Enum):
    CGROUP = auto()
    POLLING = auto()  # OverMemoryKill
    NOTHING = auto()
    UNKNOWN = auto()  # task/cgroup is on, but this host shows no cgroup.conf


@dataclass(frozen=True, slots=True)
class Enforcement:
    means: Means
    poll_s: int = 0  # OverMemoryKill's interval, also where a cgroup comes first
    ram_percent: float = 100.0  # of the request, before the kernel kills
    swap_percent: float | None = 0.0  # on top of that; None: any amount
    kills_whole_step: bool = False
    scheduled: bool = True  # memory is a consumable resource; if not, jobs are given no limit


def enforcement_of(cluster: Cluster) -> Enforcement:
    consumable = cluster.options("SelectTypeParameters")
    if "SelectTypeParameters" in cluster.config and not any("memory" in x for x in consumable):
        return Enforcement(Means.NOTHING, scheduled=False)
    poll_s = _poll_s(cluster) if "overmemorykill" in cluster.options("JobAcctGatherParams") else 0
    has_plugin = bool(cluster.options("TaskPlugin") & {"task/cgroup", "cgroup"})
    ram, swap = ("yes" in cluster.options(f"Constrain{kind}Space") for kind in ("RAM", "Swap"))
    if has_plugin and (ram or swap):
        return Enforcement(
            Means.CGROUP,
            poll_s,
            ram_percent=_percent(cluster, "AllowedRAMSpace") or 100.0,
            swap_percent=_percent(cluster, "AllowedSwapSpace") if swap else None,
            kills_whole_step="oomkillstep" in cluster.options("TaskPluginParam"),
        )
    if poll_s:
        return Enforcement(Means.POLLING, poll_s)
    hidden = has_plugin and "ConstrainRAMSpace" not in cluster.config
    return Enforcement(Means.UNKNOWN if hidden else Means.NOTHING)


def _poll_s(cluster: Cluster) -> int:
    """Seconds between SLURM's memory samples; 0 if it takes none, and so kills nothing."""
    if not cluster.options("JobAcctGatherType") - {"jobacct_gather/none"}:
        return 0
    found = re.search(r"(?:^|task=)(\d+)", cluster.config.get("JobAcctGatherFrequency", ""), re.I)
    return int(found[1]) if found else _DEFAULT_POLL_S


def _percent(cluster: Cluster, key: str) -> float:
    found = re.match(r"\d+(\.\d+)?", cluster.config.get(key, ""))
    return float(found[0]) if found else 0.0
