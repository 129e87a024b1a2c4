"""The settings, checked and read into values, before anything is submitted."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from . import partition_file
from .errors import UsageError
from .model import Cause, Request
from .policy.partition_choice import PartitionFile
from .policy.sizing import RETRYABLE, Ceiling, Rules
from .settings import ExecutorSettings
from .tracking.moves import Timing
from .units import parse_minutes, parse_size

_T = TypeVar("_T")


@dataclass(frozen=True)
class Config:
    settings: ExecutorSettings  # for the switches and plain values, which need no reading
    rules: Rules
    timing: Timing
    fallbacks: tuple[str, ...]
    partitions: PartitionFile | None
    array_rules: frozenset[str] | None  # None: all
    exclude: tuple[str, ...]
    name_prefix: str
    default_clusters: str | None

    def complete(self, request: Request) -> Request:
        """The request with what the run says for every job."""
        return replace(
            request,
            qos=request.qos or self.settings.qos,
            account=None if self.settings.no_account else request.account,
            clusters=request.clusters or self.default_clusters,
        )

    def allows_array(self, rule: str) -> bool:
        return self.array_rules is None or rule in self.array_rules

    @property
    def sbatch_arguments(self) -> list[str]:
        flags = {
            "--requeue": self.settings.requeue,
            "--no-requeue": self.settings.no_requeue,
            f"--reservation={self.settings.reservation}": self.settings.reservation,
        }
        return [flag for flag, wanted in flags.items() if wanted]


def load(settings: ExecutorSettings, limits: Mapping[str, int], base: Path) -> Config:
    """`limits` are Snakemake's `--resources`; relative paths start at `base`."""

    def read(name: str, parse: Callable[[str], _T]) -> _T | None:
        value = getattr(settings, name)
        try:
            return None if value in (None, "") else parse(str(value))
        except ValueError as error:
            raise UsageError(
                f"Bad --oomaware-{name.replace('_', '-')} {value!r}: {error}."
            ) from error

    for name, check in _CHECKS.items():
        read(name, check)
    if settings.requeue and settings.no_requeue:
        raise UsageError("Set only one of --oomaware-requeue and --oomaware-no-requeue.")
    rules = Rules(
        growth=settings.growth,
        grow_by_cause=settings.grow_by_cause,
        retry_on=RETRYABLE if (causes := read("retry_on", _causes)) is None else causes,
        learn=read("learn", _learning) or "raise",
        mem_ceilings=_ceilings(read("max_mem", _size), "--oomaware-max-mem", limits.get("mem_mb")),
        runtime_ceilings=_ceilings(
            read("max_runtime", _time), "--oomaware-max-runtime", limits.get("runtime")
        ),
    )
    file = settings.partition_config or os.environ.get("SNAKEMAKE_SLURM_PARTITIONS")
    return Config(
        settings,
        rules,
        Timing(
            poll=settings.init_seconds_before_status_checks, lost_after=settings.lost_after_seconds
        ),
        fallbacks=read("fallback_partitions", _names) or (),
        partitions=partition_file.load(base / Path(file).expanduser()) if file else None,
        array_rules=read("array_jobs", _array_rules),
        exclude=read("exclude_failed_nodes", lambda text: (re.sub(r"\s", "", text),)) or (),
        name_prefix=read("jobname_prefix", _prefix) or "",
        default_clusters=os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS"),
    )


def _must(holds: Callable[[str], object], remedy: str) -> Callable[[str], None]:
    def check(text: str) -> None:
        if not holds(text):
            raise ValueError(remedy)

    return check


_CHECKS = {
    "growth": _must(lambda n: 1 <= float(n) < math.inf, "write a factor of 1 or more, such as 1.5"),
    "array_limit": _must(lambda n: int(n) >= 2, "write 2 or more, such as 500"),
    "init_seconds_before_status_checks": _must(lambda n: int(n) >= 1, "write seconds, such as 20"),
    "lost_after_seconds": _must(lambda n: int(n) >= 1, "write seconds, such as 60"),
    "efficiency_threshold": _must(lambda n: 0 < float(n) <= 1, "write a fraction, such as 0.8"),
    "status_command": _must(lambda name: name in ("sacct", "squeue"), "write sacct or squeue"),
}


def _ceilings(own: int | None, flag: str, snakemakes: int | None) -> tuple[Ceiling, ...]:
    named = ((own, flag), (snakemakes, "--resources"))
    return tuple(Ceiling(amount, source) for amount, source in named if amount)


def _size(text: str) -> int:
    if size := parse_size(text):
        return size
    raise ValueError("write a size above 0, such as 244GiB")


def _time(text: str) -> int:
    if minutes := parse_minutes(text):
        return minutes
    raise ValueError("write a time above 0, such as 2h")


def _names(text: str) -> tuple[str, ...]:
    return tuple(name for name in re.split(r"[\s,;]+", text) if name)


def _causes(text: str) -> frozenset[Cause]:
    names = set(_names(text.lower()))
    if names == {"all"}:
        return RETRYABLE
    if not names <= {*RETRYABLE, Cause.PREEMPTED, Cause.NODE_FAIL}:
        raise ValueError(f"write some of {', '.join(sorted(RETRYABLE))}, such as oom,timeout")
    return frozenset(map(Cause, names))


def _learning(text: str) -> Any:
    mode = {"false": "off"}.get(text.lower(), text.lower())  # YAML reads a bare `off` as false
    if mode not in ("raise", "fit", "off"):
        raise ValueError("write raise, fit or off")
    return mode


def _array_rules(text: str) -> frozenset[str] | None:
    if text.lower() in ("all", "true"):
        return None
    return frozenset() if text.lower() in ("none", "false") else frozenset(_names(text))


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[\w-]{1,50}", text, re.ASCII):
        raise ValueError("write up to 50 letters, digits, _ or -, such as rnaseq")
    return f"{text}_"
