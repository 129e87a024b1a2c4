"""Partition files: reading one, writing one for a cluster, and choosing a partition by it."""

import difflib
import math
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from ..errors import UsageError
from ..model.cluster import Cluster, Partition
from ..model.job import Request
from ..units import counted, parse_bool, parse_seconds, parse_size
from .limits import Limit, PartitionLimits, limits_in

_EXAMPLE = "`partitions: {short: {max_runtime: 4h, max_mem_mb: 64000}}`"
_NO_LIMIT = {"inf", ".inf", "+.inf", "infinite", "infinity", "unlimited", "none"}
_ALIASES = {"slurm_cluster": "cluster", "clusters": "cluster"}

_COUNTS = "cpus_per_task threads nodes tasks tasks_per_node mpi_tasks gpu cpus_per_gpu"


@dataclass(frozen=True, slots=True)
class PartitionSpec:
    """One partition of the file. The fields are named as its keys are; None is no limit."""

    name: str
    cluster: str | None = None
    max_runtime: int | None = None
    max_mem_mb: int | None = None
    max_mem_mb_per_cpu: int | None = None
    max_cpus_per_task: int | None = None
    max_threads: int | None = None
    max_nodes: int | None = None
    max_tasks: int | None = None
    max_tasks_per_node: int | None = None
    max_mpi_tasks: int | None = None
    max_gpu: int | None = 0
    available_gpu_models: tuple[str, ...] | None = None
    max_cpus_per_gpu: int | None = None
    supports_mpi: bool = True
    available_constraints: tuple[str, ...] | None = None


@dataclass(frozen=True, slots=True)
class PartitionFile:
    path: str
    entries: tuple[PartitionSpec, ...]

    def ranked(self, request: Request) -> list[PartitionSpec]:
        """The entries of the request's cluster: the tightest first, the earlier on a tie."""
        entries = (entry for entry in self.entries if _same(entry.cluster, request.clusters))
        return sorted(entries, key=lambda entry: -_tightness(entry, request))

    def puts_elsewhere(self, request: Request) -> bool:
        """Whether the file has the request's own partition, but only on other clusters."""
        clusters = [entry.cluster for entry in self.entries if entry.name == request.partition]
        elsewhere = (cluster and not _same(cluster, request.clusters) for cluster in clusters)
        return bool(request.clusters and clusters) and all(elsewhere)

    def limits(self, entry: PartitionSpec, request: Request) -> PartitionLimits:
        def limit(key: str, amount: str, times: int = 1) -> tuple[Limit, ...]:
            value = getattr(entry, key)
            text = f"partition {entry.name} allows at most {amount} ({key} in {self.path})"
            return () if value is None else (Limit(value * times, text, "file"),)

        per_node = limit("max_mem_mb", f"{entry.max_mem_mb} MB")
        per_cpu = limit(
            "max_mem_mb_per_cpu", f"{entry.max_mem_mb_per_cpu} MB per CPU", request.mem_cpus
        )
        misfit = f"partition {entry.name} does not suit the job"
        return PartitionLimits(
            memory=per_node + per_cpu,
            runtime=limit("max_runtime", counted(entry.max_runtime or 0, "minute")),
            barriers=tuple(
                Limit(0, f"{misfit} ({key} in {self.path})", "file")
                for key in _misfits(entry, request)
            ),
        )


def _same(cluster: str | None, other: str | None) -> bool:
    return (cluster or "").lower() == (other or "").lower()


def _counts(entry: PartitionSpec, request: Request) -> list[tuple[str, int, int | None]]:
    """(key, what the request needs, what the entry allows)"""
    cpus = request.cpus_per_task or 0
    needs = [
        ("max_threads", request.threads),
        ("max_threads", cpus),
        ("max_cpus_per_task", cpus),
        ("max_nodes", request.nodes),
        ("max_tasks", request.tasks),
        ("max_tasks_per_node", request.tasks_per_node),
        ("max_mpi_tasks", request.mpi_tasks),
        ("max_gpu", request.gpus),
        ("max_cpus_per_gpu", request.cpus_per_gpu),
    ]
    return [(key, need, getattr(entry, key)) for key, need in needs if need]


def _misfits(entry: PartitionSpec, request: Request) -> Iterator[str]:
    """The keys, other than memory and time, that rule the entry out."""
    for key, need, most in _counts(entry, request):
        if most is not None and need > most:
            yield key
    if request.mpi and not entry.supports_mpi:
        yield "supports_mpi"
    model = request.gpu_model
    if model and entry.available_gpu_models and model not in entry.available_gpu_models:
        yield "available_gpu_models"
    if request.constraint and entry.available_constraints:
        offered = set(entry.available_constraints)
        for part in re.split("[,&]", request.constraint.replace(" ", "")):
            if part not in offered and offered.isdisjoint(part.split("|")):
                yield "available_constraints"


def _tightness(entry: PartitionSpec, request: Request) -> float:
    """The sum of request / limit, less 1 for GPUs that the job would leave idle."""
    memory = request.node_mem_mb or 0
    pairs = [
        *((need, most) for _, need, most in _counts(entry, request)),
        (request.runtime or 0, entry.max_runtime),
        (memory, entry.max_mem_mb),
        (math.ceil(memory / request.node_cpus), entry.max_mem_mb_per_cpu),
    ]
    idle_gpus = entry.max_gpu != 0 and not request.gpus
    return sum(need / most for need, most in pairs if most) - idle_gpus


class _Loader(yaml.SafeLoader):
    """Keeps values as text: YAML would read `12:00:00` as 43200, and a partition `on` as True."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines = {str(key.value): key.start_mark for key, _ in node.value}
        for key, _ in node.value:
            if (last := lines[str(key.value)]) is not key.start_mark and key.value != "<<":
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is given twice", last)
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_partitions(path: Path) -> PartitionFile:
    """Raise UsageError, naming the file and the key, for anything that is not understood."""
    try:
        top = yaml.load(path.read_bytes().replace("\N{NO-BREAK SPACE}".encode(), b" "), _Loader)
        partitions = isinstance(top, dict) and _mapping(top.get("partitions"), "partitions")
        if not partitions:
            raise ValueError(f"no entries under the key `partitions`; write for example {_EXAMPLE}")
        return PartitionFile(str(path), tuple(_entry(*each) for each in partitions.items()))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise invalid(error, path) from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _entry(name: str, limits: object) -> PartitionSpec:
    if _ALIASES.get(name, name) in _READERS and not isinstance(limits, dict):
        raise ValueError(f"partitions.{name}: indent it below a partition's name")
    values: dict[str, Any] = {}
    for written, value in _mapping(limits, f"partitions.{name}").items():
        key, where = _ALIASES.get(written, written), f"partitions.{name}.{written}"
        if key not in _READERS:
            close = difflib.get_close_matches(key.lower(), _READERS, n=1)
            advice = f"did you mean {close[0]}?" if close else f"use {', '.join(_READERS)}"
            raise ValueError(f"{where}: unknown key; {advice}")
        items = value if isinstance(value, list) and _READERS[key] is _names else [value or ""]
        if not all(isinstance(item, str) for item in items):
            raise ValueError(f"{where}: write a single value")
        try:
            if text := " ".join(items).strip():
                values[key] = _READERS[key](text)
        except ValueError as error:
            raise ValueError(f"{where}: can't read {text!r}; {error}") from None
    return PartitionSpec(name, **values)


def _mapping(value: object, where: str) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise ValueError(f"{where}: expected keys with values, as in {_EXAMPLE}")
    return {str(k).strip(): v for k, v in value.items()} if isinstance(value, dict) else {}


def _limit(parse: Callable[[str], int]) -> Callable[[str], int | None]:
    def read(text: str) -> int | None:
        if text.lower() in _NO_LIMIT:
            return None
        if parse is parse_size and re.fullmatch(r"\d{1,3}\.\d{3}", text):  # 64.000: MB or GB?
            raise ValueError("write it without a separator, as in 64000, or with a unit: 64G")
        with suppress(ValueError):
            text = f"{float(text):f}".removesuffix(".000000")  # 64_000, 1e6, 16.0
        return parse(text)

    return read


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("write a whole number such as 16")
    return int(text)


def _minutes(text: str) -> int:
    """As in the `slurm` executor's files: `1:30` is hours and minutes, and halves round up."""
    return math.floor(parse_seconds(re.sub(r"^(\d+:\d+)$", r"\1:00", text)) / 60 + 0.5)


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


_READERS: dict[str, Callable[[str], object]] = {
    "cluster": str,
    "max_runtime": _limit(_minutes),
    "max_mem_mb": _limit(parse_size),
    "max_mem_mb_per_cpu": _limit(parse_size),
    **{f"max_{name}": _limit(_count) for name in _COUNTS.split()},
    "available_gpu_models": _names,
    "available_constraints": _names,
    "supports_mpi": parse_bool,
}


def compose(source: str | bytes, path: Path) -> yaml.Node | None:
    """The file's tree, with each value as text and its position. None if the file is empty."""
    try:
        node: yaml.Node | None = yaml.compose(source, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise invalid(error, path) from None
    return node


def invalid(error: yaml.YAMLError | UnicodeError, path: Path) -> UsageError:
    if not isinstance(error, yaml.MarkedYAMLError):
        cause = str(error).splitlines()[0]
        return UsageError(f"{path}: not valid YAML: {cause}; save it as plain text in UTF-8")
    line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
    problem = " ".join(filter(None, (error.context, error.problem)))
    if r"'\t'" in problem:
        problem += "; use spaces, not tabs"
    if error.problem_mark and "\N{NO-BREAK SPACE}" in (error.problem_mark.buffer or ""):
        problem += "; the file holds a no-break space, which YAML does not take for a space"
    return UsageError(f"{path}{line}: not valid YAML: {problem}")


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
