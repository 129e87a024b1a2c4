"""What a run starts from: its settings, checked and read, and each cluster's limits."""

import functools
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, get_args

from ..errors import UsageError
from ..model.attempts import Cause, SlurmStatus
from ..model.cluster import Cluster
from ..model.job import MEMORY_FLOOR_MB, MemoryForm, Request
from ..settings import ExecutorSettings
from ..site import partition_file
from ..site.limits import pending_objection
from ..site.oom_patterns import parse_patterns
from ..site.partition_file import PartitionFile
from ..site.placer import Placer
from ..site.sbatch_options import NO_OPTIONS, SbatchOptions
from ..sizing.plans import RETRYABLE, Ceiling, SizingOptions
from ..slurm.answers import State, expand_hosts, number
from ..slurm.client import CommandError, Commands
from ..slurm.sbatch import JobName
from ..slurm.survey import survey
from ..store.log_layout import LogLayout
from ..units import OFF, as_unquoted_clock, parse_minutes, parse_seconds, parse_size
from .poller import Timing

_T = TypeVar("_T")

_ASK_AGAIN_S = 300.0  # after SLURM has failed to tell a cluster's limits
# On 22.05, `scancel $SLURM_JOB_ID` in an array task does nothing. This release is known to obey.
_INVISIBLE_ARRAYS_SINCE = (24, 11)


@dataclass(frozen=True)
class Config:
    """A run's settings, checked and parsed."""

    settings: ExecutorSettings  # for the switches, numbers and plain values
    sizing: SizingOptions
    timing: Timing
    fallbacks: tuple[str, ...]
    partitions: PartitionFile | None
    array_rules: frozenset[str] | None  # None: all
    exclude: tuple[str, ...]
    job_name: JobName
    sbatch_options: SbatchOptions
    memory_as: MemoryForm | None
    oom_patterns: tuple[str, ...]
    scout_wait_s: float
    pack_minutes: int | None
    default_clusters: str | None

    def complete(self, request: Request) -> Request:
        """Apply the run's settings for QOS, account and cluster to a job's request."""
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


def read_config(settings: ExecutorSettings, limits: Mapping[str, int], base: Path) -> Config:
    """Check the settings. `limits` are Snakemake's `--resources`; paths start at `base`."""

    def read(name: str, parse: Callable[[str], _T]) -> _T | None:
        return _read(settings, name, parse)

    numbers: dict[str, Any] = {name: read(name, parse) for name, parse in _NUMBERS.items()}
    settings = replace(settings, **numbers)
    read("logdir", LogLayout.parse)
    read("status_command", _one_of("sacct", "squeue"))
    if settings.requeue and settings.no_requeue:
        raise UsageError("Set only one of --oomaware-requeue and --oomaware-no-requeue.")
    sizing = SizingOptions(
        growth=settings.growth,
        grow_by_cause=settings.grow_by_cause,
        retry_on=RETRYABLE if (causes := read("retry_on", _causes)) is None else causes,
        learn=read("learn", _learning) or "raise",
        fit_runtime=settings.fit_runtime,
        mem_ceilings=_ceilings(read("max_mem", _size), "--oomaware-max-mem", limits.get("mem_mb")),
        runtime_ceilings=_ceilings(
            read("max_runtime", _time), "--oomaware-max-runtime", limits.get("runtime")
        ),
    )
    file, listed = settings.partition_config, settings.sbatch_options
    return Config(
        settings,
        sizing,
        Timing(
            poll=settings.init_seconds_before_status_checks, lost_after=settings.lost_after_seconds
        ),
        fallbacks=read("fallback_partitions", _names) or (),
        partitions=partition_file.read_partitions(base / file) if file else None,
        array_rules=read("array_jobs", _array_rules),
        exclude=read("exclude_failed_nodes", _nodes) or (),
        job_name=replace(
            read("jobname", JobName.parse) or JobName(),
            prefix=read("jobname_prefix", _prefix) or "",
        ),
        sbatch_options=read("sbatch_options", lambda _: SbatchOptions.parse(listed)) or NO_OPTIONS,
        memory_as=read("memory_as", _one_of(*get_args(MemoryForm))),
        oom_patterns=read("oom_patterns", parse_patterns) or (),
        scout_wait_s=read("scout_wait", _wait) or math.inf,
        pack_minutes=read(
            "pack", lambda text: None if text.lower() in (*OFF, "0") else _time(text)
        ),
        default_clusters=os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS"),
    )


class ClusterCache:
    """What the run knows of each cluster it uses. SLURM is asked when that is first needed."""

    def __init__(self, config: Config, commands: Commands, warn: Callable[[str], None]) -> None:
        self._config, self._commands, self._warn = config, commands, warn
        self._known: dict[str | None, tuple[Cluster, Placer, float]] = {}
        self._failed_nodes: dict[str, None] = {}  # in order of failure
        self._cached_objection = functools.lru_cache(maxsize=1024)(self._objection)

    def placer(self, request: Request) -> Placer:
        return self._look_up(request.clusters)[1]

    def complete(self, request: Request) -> Request:
        """A request as written, with what the run says for every job, in the site's form."""
        request = self._config.complete(request)
        return self.placer(request).shaped(request)

    def accepted(self, request: Request) -> None:
        """Note that a job with this request has started, so that no limit of ours denies it."""
        self.placer(request).accepted(request)

    def doubt(self, request: Request) -> str:
        """Our own reading of why SLURM refused a request; "" if we have none."""
        return self.placer(request).doubt(request)

    def objection(self, request: Request, status: SlurmStatus) -> str:
        """Why a pending job can never start, if SLURM's reason and our reading agree on that."""
        if status.state != State.PENDING or status.reason in ("", "Priority", "Resources"):
            return ""
        return self._cached_objection(request, replace(status, slurm_id="", raw_id="", name=""))

    @property
    def home(self) -> Cluster:
        return self._look_up(self._config.default_clusters)[0]

    def array_limit(self, request: Request) -> int:
        """The most tasks that a job array may have on the request's cluster; 0 for no arrays."""
        cluster = self._look_up(request.clusters)[0]
        release = re.match(r"(\d+)\.(\d+)", cluster.version)
        too_old = release and (int(release[1]), int(release[2])) < _INVISIBLE_ARRAYS_SINCE
        if too_old and not self._config.settings.array_jobs:
            return 0
        limit = min(self._config.settings.array_limit, cluster.max_array_tasks)
        ignored = self._config.settings.ignore_site_limits
        return limit if ignored else min(limit, cluster.max_submit or limit)

    def polls_memory(self, request: Request) -> bool:
        """Whether SLURM itself kills a step that it finds above its memory."""
        return "overmemorykill" in self._look_up(request.clusters)[0].options("JobAcctGatherParams")

    def may_requeue_failures(self, request: Request) -> bool:
        """False if the site is known to requeue no job for its exit code."""
        cluster = self._look_up(request.clusters)[0]
        keys = ("RequeueExit", "RequeueExitHold")
        return any(key not in cluster.config or cluster.options(key) for key in keys)

    def avoid(self, nodes: str) -> None:
        """Note the nodes of this host list as failed."""
        self._failed_nodes |= dict.fromkeys(expand_hosts(nodes))

    def exclude(self, request: Request) -> tuple[str, ...]:
        """For --exclude: the user's nodes, and failed ones that the request can do without."""
        failed = list(self._failed_nodes)
        return self._config.exclude + (
            self.placer(request).avoidable(request, failed) if failed else ()
        )

    @property
    def has_accounting(self) -> bool:
        return self._config.settings.status_command != "squeue" and self.home.has_accounting

    @property
    def longest_poll_s(self) -> float:
        """The longest safe gap between polls: without accounting, SLURM soon forgets an end."""
        kept_s = number(self.home.config.get("MinJobAge", "").partition(" ")[0])
        return max(5.0, kept_s / 2) if kept_s and not self.has_accounting else math.inf

    def _objection(self, request: Request, status: SlurmStatus) -> str:
        ignored = self._config.settings.ignore_site_limits
        cluster = Cluster() if ignored else self._look_up(request.clusters)[0]
        return pending_objection(cluster, request, status)

    def _look_up(self, clusters: str | None) -> tuple[Cluster, Placer]:
        known = self._known.get(clusters)
        if known is None or time.monotonic() >= known[2]:
            cluster, good_for_s = self._survey(clusters)
            placer = Placer(
                cluster,
                self._config.fallbacks,
                self._config.partitions,
                memory_as=self._config.memory_as,
                ignore_limits=self._config.settings.ignore_site_limits,
            )
            known = self._known[clusters] = (cluster, placer, time.monotonic() + good_for_s)
        return known[:2]

    def _survey(self, clusters: str | None) -> tuple[Cluster, float]:
        """Ask SLURM about a cluster. Also return the seconds for which the answer is kept."""
        if clusters and ("," in clusters or clusters == "all"):
            return Cluster(), math.inf  # SLURM picks the cluster, so no one's limits hold
        try:
            return survey(self._commands, clusters), math.inf
        except CommandError as error:
            self._warn(f"Going on without knowing the cluster's limits ({error}).")
            return Cluster(), _ASK_AGAIN_S


# Reading one setting. Each parser raises ValueError with what to write instead.


def _read(settings: ExecutorSettings, name: str, parse: Callable[[str], _T]) -> _T | None:
    value = getattr(settings, name)
    if value in (None, "") and name not in _NUMBERS:
        return None
    try:
        return parse(str(value).strip())
    except ValueError as error:
        flag = f"--oomaware-{name.replace('_', '-')}"
        shown = str(value) if isinstance(value, Path) else value
        raise UsageError(f"Bad {flag} {shown!r}: {error}.") from error


def _number(
    read: Callable[[str], float], lowest: float, highest: float, remedy: str
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError, OverflowError):
            if lowest <= (number := read(text.lower())) <= highest:
                return number
        raise ValueError(remedy)

    return parse


def _factor(text: str) -> float:
    return 1.0 if text in OFF else float(text.removesuffix("x"))


def _fraction(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _seconds(text: str) -> int:
    return math.ceil(parse_seconds(f"{text}s" if text[-1:].isdecimal() else text))


def _count(text: str) -> int:
    return 0 if text in OFF else int(text)


def _days(text: str) -> int:
    if text in OFF:
        return 0
    return int(text) if text[-1:].isdecimal() else math.ceil(parse_seconds(text) / 86400)


_NUMBERS = {
    "oom_retries": _number(_count, 0, 100, "write a number from 0 to 100, such as 3"),
    "growth": _number(_factor, 1, 1000, "write a factor of 1 or more, such as 1.5"),
    "scouts": _number(_count, 0, math.inf, "write a number of jobs, such as 3"),
    "array_limit": _number(int, 2, math.inf, "write 2 or more, such as 500"),
    "init_seconds_before_status_checks": _number(
        _seconds, 1, math.inf, "write seconds, such as 20"
    ),
    "lost_after_seconds": _number(_seconds, 1, math.inf, "write seconds, such as 60"),
    "delete_logfiles_older_than": _number(_days, -math.inf, math.inf, "write days, such as 10"),
    "efficiency_threshold": _number(_fraction, 1e-9, 1, "write a fraction, such as 0.8"),
}


def _one_of(*words: str) -> Callable[[str], Any]:
    def parse(text: str) -> str:
        if (word := text.lower().replace("_", "-")) not in words:
            raise ValueError(f"write {', '.join(words[:-1])} or {words[-1]}")
        return word

    return parse


def _wait(text: str) -> float:
    _time(text)
    return parse_seconds(text)


def _ceilings(own: int | None, flag: str, snakemakes: int | None) -> tuple[Ceiling, ...]:
    named = ((own, flag), (snakemakes, "--resources"))
    return tuple(Ceiling(amount, source) for amount, source in named if amount)


def _size(text: str) -> int:
    if (size := parse_size(text)) < MEMORY_FLOOR_MB:
        raise ValueError(f"no job can start in {size} MB; write a size with its unit, as in 244GiB")
    return size


def _time(text: str) -> int:
    if clock := as_unquoted_clock(text):
        raise ValueError(
            f"that may be minutes, or the seconds that YAML makes of {clock} in a profile; "
            f'write {text}m, or "{clock}" in quotes'
        )
    if minutes := parse_minutes(text):
        return minutes
    raise ValueError("write a time above 0, such as 2h")


def _nodes(text: str) -> tuple[str, ...]:
    """Join node names into one host list. SLURM expands any ranges in it."""
    return (",".join(_names(text)),)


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
    return _one_of("raise", "fit", "off")("off" if text.lower() in OFF else text)


def _array_rules(text: str) -> frozenset[str] | None:
    if text.lower() in ("all", "on", "true"):
        return None
    return frozenset() if text.lower() in OFF else frozenset(_names(text))


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[\w-]{1,50}", text, re.ASCII):
        raise ValueError("write up to 50 letters, digits, _ or -, such as rnaseq")
    return f"{text}_"
