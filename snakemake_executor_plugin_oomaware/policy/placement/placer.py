"""Where a request goes, and how much of it the cluster can grant."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ...errors import UsageError
from ...model.cluster import Cluster
from ...model.request import Request
from .limits import PartitionLimits, limits_in
from .partition_choice import PartitionFile, PartitionSpec
from .spare_nodes import dispensable

_MOST_SUGGESTED = 3


@dataclass(frozen=True, slots=True)
class Placement:
    request: Request
    note: str = ""  # for the log: why the request moved or was held to a limit
    obstacle: str = ""  # why it can never run
    slurm_refuses: bool = False  # sbatch is sure to say so itself


class _Origin(Enum):
    """Why a partition is open to a job, in order of preference."""

    FILE = auto()
    HOME = auto()  # the job's own choice, or the site's default
    FALLBACK = auto()
    SITE_PLUGIN = auto()  # the site may send a job there that names no partition


@dataclass(frozen=True, slots=True)
class _Option:
    name: str
    origin: _Origin
    limits: PartitionLimits


class Placer:
    """Pure: the same request always gets the same placement."""

    def __init__(
        self, cluster: Cluster, fallbacks: Sequence[str] = (), file: PartitionFile | None = None
    ) -> None:
        self._cluster = cluster
        self._fallbacks = tuple(fallbacks)
        self._file = file
        self._cached_place = functools.lru_cache(maxsize=4096)(self._place)

    def check(self, request: Request) -> None:
        """Raise UsageError if the request names a partition that the site lacks."""
        if not self._file_chooses(request):
            self._require(_members(request.partition), "slurm_partition", "slurm_partition={}")

    def check_names(self) -> None:
        """The same for the fallbacks."""
        flag = "--oomaware-fallback-partitions"
        self._require(self._fallbacks, flag, flag + " {}")

    def place(self, request: Request, previous: Request | None = None) -> Placement:
        """With `previous`, a request that fits nowhere is lowered, but never below that."""
        return self._cached_place(request, previous)

    def avoidable(self, request: Request, nodes: Collection[str]) -> tuple[str, ...]:
        """Those of `nodes` that the placed request can do without; earlier ones go first."""
        return dispensable(self._cluster, self._home(request), request, nodes)

    def _place(self, request: Request, previous: Request | None) -> Placement:
        options = list(self._options(request, growing=previous is not None))
        if previous is None:
            return self._first_fit(request, options, None) or self._blocked(request, options)
        floor = _lowered(request, previous.node_mem_mb, previous.runtime, at_most=False)
        certain = [option for option in options if option.origin is not _Origin.SITE_PLUGIN]
        if any(option.limits.holds(floor) for option in certain):
            options = certain  # nothing shows that the site would move the job, so don't bet on it
        if placement := self._first_fit(request, options, previous):
            return placement
        held = [
            (smaller, option)
            for option in options
            for smaller in [_lowered(request, option.limits.max_mem_mb, option.limits.max_runtime)]
            if option.limits.holds(smaller) and _reaches(smaller, floor, previous)
        ]
        if not held:
            return replace(self._place(floor, None), note=self._explain(request, options))
        smaller, best = max(held, key=lambda pair: _gain(pair[0], previous))
        placement = self._first_fit(smaller, options, previous) or Placement(smaller)
        return replace(placement, note=self._explain(request, [best]))

    def _options(self, request: Request, *, growing: bool) -> Iterator[_Option]:
        cluster = self._cluster
        entries = self._file.ranked(request) if self._file and self._file_chooses(request) else []
        yield from self._file_options(entries, request)
        for name in self._home(request) or [""]:
            limits = limits_in(cluster, name, request)
            for entry in entries:
                # The file may know of limits that the site hides. A first request is let try.
                if growing and self._file and entry.name == name:
                    stated = PartitionSpec(
                        name, max_mem_mb=entry.max_mem_mb, max_runtime=entry.max_runtime
                    )
                    limits &= replace(self._file.limits(stated, request), barriers=())
            yield _Option(name, _Origin.HOME, limits)
        for name in self._fallbacks:
            if name in cluster.partitions or not cluster.partitions:
                yield _Option(name, _Origin.FALLBACK, limits_in(cluster, name, request))
        if cluster.may_reroute and not request.partition and not entries:
            for name in cluster.partitions:
                yield _Option(name, _Origin.SITE_PLUGIN, limits_in(cluster, name, request))

    def _file_options(self, entries: list[PartitionSpec], request: Request) -> Iterator[_Option]:
        """The entries as written; then again those where SLURM would add CPUs for the memory."""
        if not self._file:
            return
        known = self._cluster.partitions
        named = [replace(entry, name=self._real_name(entry)) for entry in entries]
        present = [entry for entry in named if entry.name in known or not known]
        stretched = [
            replace(entry, max_mem_mb_per_cpu=None)
            for entry in present
            if known and entry.max_mem_mb_per_cpu
            if entry.max_mem_mb_per_cpu == known[entry.name].max_mem_per_cpu
        ]
        for entry in present + stretched:
            limits = limits_in(self._cluster, entry.name, request) & self._file.limits(
                entry, request
            )
            yield _Option(entry.name, _Origin.FILE, limits)

    def _real_name(self, entry: PartitionSpec) -> str:
        """A name that several clusters use is written `<cluster>_<name>` in the file."""
        bare = entry.name.removeprefix(f"{entry.cluster}_")
        known = self._cluster.partitions
        return bare if entry.name not in known and bare in known else entry.name

    def _first_fit(
        self, request: Request, options: list[_Option], previous: Request | None
    ) -> Placement | None:
        chosen = next((option for option in options if option.limits.holds(request)), None)
        if chosen is None:
            return None
        home = [option for option in options if option.origin is _Origin.HOME]
        partition: str | None = chosen.name
        note = ""
        if chosen.origin is _Origin.FILE:
            if previous and previous.partition not in (None, partition):
                note = f"the partition file moves it from {previous.partition} to {partition}"
        elif chosen.origin is _Origin.FALLBACK:
            note = f"{_objections(request, home)}, so it goes to partition {partition}"
        elif chosen.origin is _Origin.HOME and (misfits := self._must_drop(request, home)):
            partition = ",".join(option.name for option in home if option not in misfits)
            note = f"{_objections(request, misfits)}, so it goes to partition {partition}"
        else:
            partition = request.partition
            if self._file and self._file_chooses(request):
                where = f"partition {partition}" if partition else "the default partition"
                note = f"no partition in {self._file.path} fits, so it goes to {where}"
        notes = filter(None, (self._passed_over(request), note))
        return Placement(replace(request, partition=partition), "; ".join(notes))

    def _passed_over(self, request: Request) -> str:
        """A file may be older than the cluster's partitions. That is worth a word, not a stop."""
        if not (self._file and self._file_chooses(request) and self._cluster.partitions):
            return ""
        file = self._file
        best = next(
            (e for e in file.ranked(request) if file.limits(e, request).holds(request)), None
        )
        if best is None or self._real_name(best) in self._cluster.partitions:
            return ""
        return f"{file.path} lists partition {best.name}, which the cluster does not have"

    def _must_drop(self, request: Request, home: list[_Option]) -> list[_Option]:
        if "all" not in self._cluster.options("EnforcePartLimits"):
            return []
        return [option for option in home if not option.limits.holds(request)]

    def _blocked(self, request: Request, options: list[_Option]) -> Placement:
        refusals = [o.limits.refuses(request) for o in options if o.origin is _Origin.HOME]
        return Placement(
            request, obstacle=self._explain(request, options), slurm_refuses=all(refusals)
        )

    def _explain(self, request: Request, options: list[_Option]) -> str:
        """What these options have against the request, and where else it would fit."""
        named = [option for option in options if option.origin is not _Origin.SITE_PLUGIN]
        # A file may list dozens of partitions; its roomiest says enough.
        of_file = [o for o in named if o.origin is _Origin.FILE and not o.limits.barriers]
        roomiest = sorted(of_file, key=lambda option: option.limits.max_mem_mb or float("inf"))[-1:]
        shown = [option for option in named if option.origin is not _Origin.FILE] + roomiest
        text = _objections(request, shown or options[:1])
        tried = {option.name for option in options}
        fitting = [
            name
            for name, partition in self._cluster.partitions.items()
            if partition.public and partition.nodes and name not in tried
            if limits_in(self._cluster, name, request).holds(request)
        ]
        fitting.sort(key=lambda name: bool(self._cluster.partitions[name].restrictions))
        if fitting:
            text += f"; partition {' or '.join(fitting[:_MOST_SUGGESTED])} would fit"
            text += " (see slurm_partition and --oomaware-fallback-partitions)"
        return text

    def _file_chooses(self, request: Request) -> bool:
        return bool(self._file and (not request.partition or self._file.puts_elsewhere(request)))

    def _home(self, request: Request) -> list[str]:
        return _members(request.partition or self._cluster.default_partition)

    def _require(self, names: Sequence[str], setting: str, example: str) -> None:
        known = self._cluster.partitions
        unknown = [name for name in names if name not in known]
        if known and unknown:
            offered = [name for name in known if known[name].public] or list(known)
            cluster = f"cluster {self._cluster.name}" if self._cluster.name else "the cluster"
            raise UsageError(
                f"{setting}: {cluster} has no partition {unknown[0]!r}. It has "
                f"{', '.join(offered)}. Write for example {example.format(offered[-1])}"
            )


def _members(partitions: str | None) -> list[str]:
    return [name.strip() for name in (partitions or "").split(",") if name.strip()]


def _objections(request: Request, options: list[_Option]) -> str:
    texts = (text for option in options for text in option.limits.objections(request))
    return "; ".join(dict.fromkeys(texts))


def _lowered(
    request: Request, mem_mb: int | None, runtime: int | None, *, at_most: bool = True
) -> Request:
    if mem_mb and mem_mb < (request.node_mem_mb or 0):
        request = request.with_node_mem(mem_mb, at_most=at_most)
    if runtime and runtime < (request.runtime or 0):
        request = replace(request, runtime=runtime)
    return request


def _reaches(request: Request, floor: Request, previous: Request) -> bool:
    """What the previous request left to the site sets no floor."""
    memory = not previous.mem_mb or (request.mem_mb or 0) >= (floor.mem_mb or 0)
    return memory and (not previous.runtime or (request.runtime or 0) >= (floor.runtime or 0))


def _gain(request: Request, previous: Request) -> tuple[int, int, int]:
    """Growth in both memory and time beats growth in one; then more memory beats more time."""
    memory, runtime = request.node_mem_mb or 0, request.runtime or 0
    grown = (memory > (previous.node_mem_mb or 0)) + (runtime > (previous.runtime or 0))
    return grown, memory, runtime
