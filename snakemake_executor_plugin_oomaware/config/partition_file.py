"""Read partition files: YAML that gives the limits of each partition."""

import difflib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from ..errors import UsageError
from ..policy.placement.partition_choice import PartitionFile, PartitionSpec
from ..units import parse_seconds, parse_size
from .yaml_text import compose

__all__ = ["PartitionFile", "PartitionSpec", "load"]

_EXAMPLE = "`partitions: {short: {max_runtime: 4h, max_mem_mb: 64000}}`"
_NO_LIMIT = {"inf", ".inf", "+.inf", "infinite", "infinity", "unlimited", "none"}
_ALIASES = {"slurm_cluster": "cluster", "clusters": "cluster"}


def load(path: Path) -> PartitionFile:
    """Raise UsageError, naming the file and the key, for anything that is not understood."""
    try:
        root = compose(path.read_bytes(), path)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    top = _mapping(root, path, "the file") if isinstance(root, yaml.MappingNode) else {}
    partitions = _mapping(top["partitions"], path, "partitions") if "partitions" in top else {}
    if not partitions:
        raise UsageError(
            f"{path}: no entries under the key `partitions`; write for example {_EXAMPLE}"
        )
    entries = (_entry(name, node, path) for name, node in partitions.items())
    return PartitionFile(str(path), tuple(entries))


def _entry(name: str, node: yaml.Node, path: Path) -> PartitionSpec:
    if _ALIASES.get(name, name) in _READERS and not isinstance(node, yaml.MappingNode):
        raise _mistake(path, node, f"partitions.{name}", "indent it below a partition's name")
    values: dict[str, Any] = {}
    for written, value in _mapping(node, path, f"partitions.{name}").items():
        key, where = _ALIASES.get(written, written), f"partitions.{name}.{written}"
        if key not in _READERS:
            close = difflib.get_close_matches(key.lower(), _READERS, n=1)
            advice = f"did you mean {close[0]}?" if close else f"use {', '.join(_READERS)}"
            raise _mistake(path, value, where, f"unknown key; {advice}")
        try:
            if not _is_null(value):
                values[key] = _READERS[key](value)
        except ValueError as error:
            got = f"can't read {value.value!r}; " if isinstance(value, yaml.ScalarNode) else ""
            raise _mistake(path, value, where, f"{got}{error}") from None
    return PartitionSpec(name, **values)


def _mapping(node: yaml.Node, path: Path, where: str) -> dict[str, yaml.Node]:
    """Values stay as text: YAML itself would read `12:00:00` as 43200 and `010` as 8."""
    if _is_null(node):
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise _mistake(path, node, where, f"expected keys with values, as in {_EXAMPLE}")
    own: dict[str, yaml.Node] = {}
    merged: dict[str, yaml.Node] = {}
    for key, value in node.value:
        name = str(key.value).strip()
        if name == "<<":
            for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = _mapping(base, path, where) | merged
        elif name in own:
            raise _mistake(path, key, where, f"{name} is given twice; remove one")
        else:
            own[name] = value
    return merged | own


def _mistake(path: Path, node: yaml.Node, where: str, problem: str) -> UsageError:
    return UsageError(f"{path}, line {node.start_mark.line + 1}: {where}: {problem}")


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null") or node.value == ""


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("write a single value")
    return str(node.value).strip()


def _limit(parse: Callable[[str], int]) -> Callable[[yaml.Node], int | None]:
    def read(node: yaml.Node) -> int | None:
        text = re.sub(r"(?<=\d)_(?=\d)", "", _text(node))
        if re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", text):
            text = f"{float(text):f}"
        return None if text.lower() in _NO_LIMIT else parse(text)

    return read


def _count(text: str) -> int:
    if not re.fullmatch(r"\d+(\.0*)?", text):
        raise ValueError("write a whole number such as 16")
    return int(text.partition(".")[0])


def _megabytes(text: str) -> int:
    if re.fullmatch(r"\d{1,3}\.\d{3}", text):  # 64.000 is 64 MB to some and 64 GB to others
        raise ValueError("write it without a separator, as in 64000, or with a unit, as in 64G")
    return parse_size(text)


def _minutes(text: str) -> int:
    """As in the `slurm` executor's files: `1:30` is hours and minutes, and halves round up."""
    if re.fullmatch(r"\d+:\d+", text):
        text += ":00"
    return math.floor(parse_seconds(text) / 60 + 0.5)


def _flag(node: yaml.Node) -> bool:
    word = _text(node).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("write true or false")
    return word in ("true", "yes", "on", "1")


def _names(node: yaml.Node) -> tuple[str, ...]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise ValueError("write a list such as [a100, v100]")
    return tuple(name for item in items for name in _text(item).replace(",", " ").split())


_READERS: dict[str, Callable[[yaml.Node], object]] = {
    "cluster": _text,
    "max_runtime": _limit(_minutes),
    "max_mem_mb": _limit(_megabytes),
    "max_mem_mb_per_cpu": _limit(_megabytes),
    "max_cpus_per_task": _limit(_count),
    "max_threads": _limit(_count),
    "max_nodes": _limit(_count),
    "max_tasks": _limit(_count),
    "max_tasks_per_node": _limit(_count),
    "max_mpi_tasks": _limit(_count),
    "max_gpu": _limit(_count),
    "available_gpu_models": _names,
    "max_cpus_per_gpu": _limit(_count),
    "supports_mpi": _flag,
    "available_constraints": _names,
}
