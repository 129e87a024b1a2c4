"""Read `scontrol show config`, `partition` and `node`. Lines that make no sense are skipped."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from ..model.cluster import Cluster, NodeKind, Partition
from .values import minutes, number

_SETTING = re.compile(r"^(\w+) += ?(.*)$", re.MULTILINE)
_FIELD = re.compile(r"(?<!\S)(\w+)=(\S*)")
_NODE_SHAPE = (
    *("CPUEfctv", "CPUTot", "Sockets", "CoresPerSocket"),
    *("RealMemory", "MemSpecLimit", "AvailableFeatures", "Gres"),
)
_NODE_FIELD = re.compile(rf" ({'|'.join(_NODE_SHAPE)}|Partitions|State)=(\S*)")
_NODE_LINE = re.compile(r"^NodeName=(\S+)(.*)$", re.MULTILINE)
_FREE_TEXT = re.compile(r" (?:Reason|Comment|Extra)=")
_DOWN = re.compile(r"(?:^|\+)(?:DOWN|DRAIN|FAIL|FUTURE|INVAL)")
_ACCESS = ("AllowGroups", "AllowAccounts", "DenyAccounts", "AllowQos", "DenyQos", "ReqResv")


@dataclass(frozen=True, slots=True)
class Nodes:
    by_partition: Mapping[str, tuple[NodeKind, ...]]
    down: frozenset[str]


def parse_config(text: str) -> dict[str, str]:
    config: dict[str, str] = {}
    for key, value in _SETTING.findall(text):
        config.setdefault(key, value.strip())  # plugins' sections, further down, reuse names
    return config


def max_array_tasks(config: Mapping[str, str]) -> int:
    size = number(config.get("MaxArraySize"))
    if size is None:
        size = Cluster().max_array_tasks
    tasks = re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""), re.I)
    return min(size, int(tasks[1])) if tasks else size


def parse_nodes(text: str) -> Nodes:
    """Nodes that are alike share one record, so a large cluster costs little more than a small."""
    alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    down = set()
    for line in _NODE_LINE.finditer(text):
        fields = dict(_NODE_FIELD.findall(_FREE_TEXT.split(line[2], maxsplit=1)[0]))
        alike[tuple(fields.get(key, "") for key in ("Partitions", *_NODE_SHAPE))].append(line[1])
        if _DOWN.search(fields.get("State", "")):
            down.add(line[1])
    by_partition: defaultdict[str, list[NodeKind]] = defaultdict(list)
    for (partitions, *shape), names in alike.items():
        if kind := _node_kind(names, dict(zip(_NODE_SHAPE, shape, strict=True))):
            for partition in partitions.split(","):
                by_partition[partition].append(kind)
    return Nodes({name: tuple(kinds) for name, kinds in by_partition.items()}, frozenset(down))


def parse_partitions(text: str, nodes: Nodes, config: Mapping[str, str]) -> dict[str, Partition]:
    found = (_partition(fields, nodes, config) for fields in _partition_fields(text))
    return {partition.name: partition for partition in found}


def default_partition(text: str) -> str | None:
    starred = (fields for fields in _partition_fields(text) if fields.get("Default") == "YES")
    return next((fields["PartitionName"] for fields in starred), None)


def _partition_fields(text: str) -> Iterator[dict[str, str]]:
    for line in text.splitlines():
        if line.startswith("PartitionName="):
            yield dict(_FIELD.findall(line))


def _partition(fields: Mapping[str, str], nodes: Nodes, config: Mapping[str, str]) -> Partition:
    name = fields["PartitionName"]
    kinds = nodes.by_partition.get(name, ())
    # Cloud nodes that are powered down may go unlisted, and may be the largest.
    complete = sum(len(kind.names) for kind in kinds) >= (number(fields.get("TotalNodes")) or 0)
    max_per_node, max_per_cpu = _memory_setting("Max", fields, config)
    default_per_node, default_per_cpu = _memory_setting("Def", fields, config)
    shut = "YES" in (fields.get("Hidden"), fields.get("RootOnly"))
    return Partition(
        name=name,
        nodes=kinds if complete else (),
        max_runtime=minutes(fields.get("MaxTime", "")),
        max_mem_per_node=max_per_node,
        max_mem_per_cpu=max_per_cpu,
        max_cpus_per_node=number(fields.get("MaxCPUsPerNode")),
        max_nodes=number(fields.get("MaxNodes")),
        qos=None if fields.get("QoS", "N/A") == "N/A" else fields["QoS"],
        public=fields.get("State", "UP") == "UP" and not shut,
        restrictions=tuple(
            f"{key}={fields[key]}" for key in _ACCESS if fields.get(key, "ALL") not in ("ALL", "NO")
        ),
        # SLURM takes the maximum for the default, where there is none.
        default_mem_per_cpu=default_per_cpu or (None if default_per_node else max_per_cpu),
        default_mem_per_node=default_per_node or (None if default_per_cpu else max_per_node),
        allocates=_allocates(fields, config),
    )


def _memory_setting(
    kind: str, partition: Mapping[str, str], config: Mapping[str, str]
) -> tuple[int | None, int | None]:
    """Per node and per CPU. A partition that sets neither has the cluster's."""
    for source in (partition, config):
        per_node, per_cpu = (number(source.get(f"{kind}MemPer{unit}")) for unit in ("Node", "CPU"))
        if per_node or per_cpu:
            return per_node or None, per_cpu or None
    return None, None


def _allocates(
    partition: Mapping[str, str], config: Mapping[str, str]
) -> Literal["cpu", "core", "socket", "node"]:
    exclusive = partition.get("OverSubscribe") == "EXCLUSIVE"
    if exclusive or partition.get("Exclusive") in ("NODE", "TOPO"):  # the latter since 26.05
        return "node"
    if config.get("SelectType") == "select/linear":
        return "node"
    settings = (source.get("SelectTypeParameters", "") for source in (partition, config))
    unit = re.search(r"\bCR_(CPU|CORE|SOCKET)(_MEMORY)?\b", ",".join(settings).upper())
    return "cpu" if not unit or unit[1] == "CPU" else "core" if unit[1] == "CORE" else "socket"


def _node_kind(names: list[str], fields: Mapping[str, str]) -> NodeKind | None:
    cpus = number(fields["CPUEfctv"]) or number(fields["CPUTot"])
    memory = number(fields["RealMemory"])
    if not cpus or not memory:
        return None
    reserved = number(fields["MemSpecLimit"]) or 0
    socket_cpus = max(1, (number(fields["CPUTot"]) or cpus) // (number(fields["Sockets"]) or cpus))
    return NodeKind(
        names=frozenset(names),
        cpus=cpus,
        mem_mb=memory - reserved,
        reserved_mb=reserved,
        features=frozenset(fields["AvailableFeatures"].split(",")) - {"", "(null)"},
        gpus=tuple(_gpus(fields["Gres"])),
        core_cpus=max(1, socket_cpus // (number(fields["CoresPerSocket"]) or socket_cpus)),
        socket_cpus=socket_cpus,
    )


def _gpus(gres: str) -> Iterator[tuple[str, int]]:
    """Read `gpu:a100:4(S:0,1),gpu:2,shard:8`."""
    for entry in re.sub(r"\([^)]*\)", "", gres).split(","):
        name, *rest = (part for part in entry.split(":") if part != "no_consume")
        if name == "gpu":
            count = int(rest.pop()) if rest and rest[-1].isdecimal() else 1
            yield "".join(rest[:1]), count
