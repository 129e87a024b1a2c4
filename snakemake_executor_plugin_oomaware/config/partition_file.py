"""Read partition files: YAML that gives the limits of each partition."""

import difflib
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ..errors import UsageError
from ..policy.placement.partition_choice import PartitionFile, PartitionSpec
from ..units import parse_bool, parse_seconds, parse_size
from .yaml_text import invalid

_EXAMPLE = "`partitions: {short: {max_runtime: 4h, max_mem_mb: 64000}}`"
_NO_LIMIT = {"inf", ".inf", "+.inf", "infinite", "infinity", "unlimited", "none"}
_ALIASES = {"slurm_cluster": "cluster", "clusters": "cluster"}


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


def load(path: Path) -> PartitionFile:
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


_COUNTS = "cpus_per_task threads nodes tasks tasks_per_node mpi_tasks gpu cpus_per_gpu"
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
