"""A cluster's nodes, partitions and limits, from scontrol and sacctmgr."""

import contextlib
import os
import pwd
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from ..model.cluster import Association, Cluster, NodeKind, Partition, Quota, first_defined
from .answers import minutes, number, tres
from .client import CommandError

# scontrol's output.
_CONFIG_LINE = re.compile(r"^(\w+) += ?(.*)$", re.MULTILINE)
_PARTITION_FIELD = re.compile(r"(?<!\S)(\w+)=(\S*)")
_NODE_SHAPE = (
    *("CPUEfctv", "CPUTot", "Sockets", "CoresPerSocket"),
    *("RealMemory", "MemSpecLimit", "AvailableFeatures", "Gres"),
)
_NODE_FIELD = re.compile(rf" ({'|'.join(_NODE_SHAPE)}|Partitions|State)=(\S*)")
_NODE_LINE = re.compile(r"^NodeName=(\S+)(.*)$", re.MULTILINE)
_FREE_TEXT = re.compile(r" (?:Reason|Comment|Extra)=")
_DOWN_STATE = re.compile(r"(?:^|\+)(?:DOWN|DRAIN|FAIL|FUTURE|INVAL)")
_ACCESS_FIELDS = ("AllowGroups", "AllowAccounts", "DenyAccounts", "AllowQos", "DenyQos", "ReqResv")

# sacctmgr's columns.
_LIMIT_COLUMNS = ("MaxWall", "MaxTRES", "MaxTRESPerNode", "GrpTRES", "MaxTRESMins")
_QOS_COLUMNS = (
    *("Name", "Flags", "LimitFactor", "MaxSubmitJobsPerUser", *_LIMIT_COLUMNS),
    *("MaxTRESPerUser", "MaxTRESPerAccount", "MinTRES"),
)
_USER_COLUMNS = (
    "DefaultAccount",
    "Account",
    "Partition",
    "DefaultQOS",
    "QOS",
    "MaxSubmitJobs",
    *_LIMIT_COLUMNS,
)
_QOS_FORMAT = "format=" + ",".join(_QOS_COLUMNS)
_USER_FORMAT = "format=" + ",".join(_USER_COLUMNS)


class CommandRunner(Protocol):
    def run(self, argv: Sequence[str], /) -> str: ...


def survey(
    commands: CommandRunner, name: str | None = None, environ: Mapping[str, str] = os.environ
) -> Cluster:
    """Ask SLURM about the cluster `name`, or the local one. May raise CommandError.

    That takes three calls, or five where accounting limits are enforced.
    """
    scontrol = ["scontrol", *([f"--clusters={name}"] if name else [])]
    config = parse_config(commands.run([*scontrol, "show", "config"]))
    cluster = Cluster(
        name=config.get("ClusterName", ""),
        version=config.get("SLURM_VERSION", ""),
        config=config,
        max_array_tasks=max_array_tasks(config),
    )

    def show(entity: str) -> str:
        try:
            return commands.run([*scontrol, "--all", "--oneliner", "show", entity])
        except CommandError as error:
            if f"{entity}s" in cluster.options("PrivateData") or f"No {entity}s" in error.message:
                return ""
            raise

    partition_text = show("partition")
    nodes = parse_nodes(show("node"))
    cluster = replace(
        cluster,
        partitions=parse_partitions(partition_text, nodes, config),
        default_partition=default_partition(partition_text),
        down_nodes=nodes.down,
    )
    if cluster.options("AccountingStorageEnforce") & {"limits", "safe", "all"}:
        with contextlib.suppress(CommandError):
            cluster = _with_accounting(cluster, commands)
    cluster = _with_sbatch_defaults(cluster, environ)
    return replace(cluster, max_submit=_max_submit(cluster))


def _with_accounting(cluster: Cluster, commands: CommandRunner) -> Cluster:
    show = ["sacctmgr", "--noheader", "--parsable2", "show"]
    qos = parse_qos(commands.run([*show, "qos", _QOS_FORMAT]))
    try:
        whose = [f"name={pwd.getpwuid(os.getuid()).pw_name}", f"cluster={cluster.name}"]
        text = commands.run([*show, "user", "withassoc", *whose, _USER_FORMAT])
    except (CommandError, KeyError):
        text = ""
    default_account, associations = parse_user(text)
    return replace(cluster, qos=qos, associations=associations, default_account=default_account)


def _with_sbatch_defaults(cluster: Cluster, environ: Mapping[str, str]) -> Cluster:
    return replace(
        cluster,
        default_partition=environ.get("SBATCH_PARTITION") or cluster.default_partition,
        default_account=environ.get("SBATCH_ACCOUNT") or cluster.default_account,
        default_qos=environ.get("SBATCH_QOS") or None,
    )


def _max_submit(cluster: Cluster) -> int | None:
    """How many jobs the user may have in the queue; None if no limit is known."""
    quota = first_defined(cluster.quotas(cluster.default_partition) or (), "MaxSubmit")
    # Sites set 0 on the default account to make users name another, whose limit may differ.
    return (quota.limits["MaxSubmit", ""] or None) if quota else None


@dataclass(frozen=True, slots=True)
class Nodes:
    """The kinds of node in each partition, and the names of the nodes that take no jobs."""

    by_partition: Mapping[str, tuple[NodeKind, ...]]
    down: frozenset[str]


def parse_config(text: str) -> dict[str, str]:
    config: dict[str, str] = {}
    for key, value in _CONFIG_LINE.findall(text):
        config.setdefault(key, value.strip())  # plugins' sections, further down, reuse names
    return config


def max_array_tasks(config: Mapping[str, str]) -> int:
    size = number(config.get("MaxArraySize"))
    if size is None:
        size = Cluster().max_array_tasks
    tasks = re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""), re.I)
    return min(size, int(tasks[1])) if tasks else size


def parse_nodes(text: str) -> Nodes:
    """Read `scontrol show node`. Alike nodes share one NodeKind, to keep a large cluster cheap."""
    alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    down = set()
    for line in _NODE_LINE.finditer(text):
        fields = dict(_NODE_FIELD.findall(_FREE_TEXT.split(line[2], maxsplit=1)[0]))
        alike[tuple(fields.get(key, "") for key in ("Partitions", *_NODE_SHAPE))].append(line[1])
        if _DOWN_STATE.search(fields.get("State", "")):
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
            yield dict(_PARTITION_FIELD.findall(line))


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
        default_runtime=minutes(fields.get("DefaultTime", "")),
        max_mem_per_node=max_per_node,
        max_mem_per_cpu=max_per_cpu,
        max_cpus_per_node=number(fields.get("MaxCPUsPerNode")),
        max_nodes=number(fields.get("MaxNodes")),
        qos=None if fields.get("QoS", "N/A") == "N/A" else fields["QoS"],
        public=fields.get("State", "UP") == "UP" and not shut,
        restrictions=tuple(
            f"{key}={fields[key]}"
            for key in _ACCESS_FIELDS
            if fields.get(key, "ALL") not in ("ALL", "NO")
        ),
        # SLURM takes the maximum for the default, where there is none.
        default_mem_per_cpu=default_per_cpu or (None if default_per_node else max_per_cpu),
        default_mem_per_node=default_per_node or (None if default_per_cpu else max_per_node),
        allocates=_allocation_unit(fields, config),
    )


def _memory_setting(
    kind: str, partition: Mapping[str, str], config: Mapping[str, str]
) -> tuple[int | None, int | None]:
    """The "Max" or "Def" memory, per node and per CPU: the partition's, or else the cluster's."""
    for source in (partition, config):
        per_node, per_cpu = (number(source.get(f"{kind}MemPer{unit}")) for unit in ("Node", "CPU"))
        if per_node or per_cpu:
            return per_node or None, per_cpu or None
    return None, None


def _allocation_unit(
    partition: Mapping[str, str], config: Mapping[str, str]
) -> Literal["cpu", "core", "socket", "node"]:
    """The smallest part of a node that the partition gives to a job."""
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
        gpus=tuple(_gpus_in_gres(fields["Gres"])),
        core_cpus=max(1, socket_cpus // (number(fields["CoresPerSocket"]) or socket_cpus)),
        socket_cpus=socket_cpus,
    )


def _gpus_in_gres(gres: str) -> Iterator[tuple[str, int]]:
    """Read `gpu:a100:4(S:0,1),gpu:2,shard:8`."""
    for entry in re.sub(r"\([^)]*\)", "", gres).split(","):
        name, *rest = (part for part in entry.split(":") if part != "no_consume")
        if name == "gpu":
            count = int(rest.pop()) if rest and rest[-1].isdecimal() else 1
            yield "".join(rest[:1]), count


def parse_qos(text: str) -> dict[str, Quota]:
    return {row["Name"].lower(): _qos_quota(row) for row in _sacctmgr_rows(text, _QOS_COLUMNS)}


def parse_user(text: str) -> tuple[str | None, tuple[Association, ...]]:
    """Read the user's default account and associations, whose limits include inherited ones."""
    rows = [row for row in _sacctmgr_rows(text, _USER_COLUMNS) if row["Account"]]
    associations = tuple(
        Association(
            account=row["Account"].lower(),
            quota=Quota(f"account {row['Account']}", _row_limits(row)),
            partition=row["Partition"].lower() or None,
            default_qos=_default_qos(row),
        )
        for row in rows
    )
    return (rows[0]["DefaultAccount"] or None) if rows else None, associations


def _sacctmgr_rows(text: str, columns: Sequence[str]) -> Iterator[dict[str, str]]:
    for line in text.splitlines():
        cells = line.strip().split("|")
        if len(cells) == len(columns):
            yield dict(zip(columns, cells, strict=True))


def _qos_quota(row: Mapping[str, str]) -> Quota:
    limits, flags = _row_limits(row), frozenset(row["Flags"].split(",")) - {""}
    if "Relative" in flags:
        # These are percentages, which we leave to SLURM. They still override an association's.
        limits = {k: sys.maxsize if k[1] else n for k, n in limits.items() if k[0] != "MinTRES"}
    factor = re.fullmatch(r"\d+(\.\d+)?", row["LimitFactor"])
    return Quota(f"QOS {row['Name']}", limits, flags, float(factor[0]) if factor else None)


def _default_qos(row: Mapping[str, str]) -> str:
    only_one = row["QOS"] if "," not in row["QOS"] else ""
    return row["DefaultQOS"] or only_one or "normal"


def _row_limits(row: Mapping[str, str]) -> dict[tuple[str, str], int]:
    limits = {}
    for setting, text in row.items():
        if setting == "MaxWall" and (wall := minutes(text)) is not None:
            limits[setting, ""] = wall
        elif setting.startswith("MaxSubmit") and text.isdecimal():
            limits["MaxSubmit", ""] = int(text)
        elif "TRES" in setting:
            limits |= {(setting, name): int(n) for name, n in tres(text).items()}
    return limits
