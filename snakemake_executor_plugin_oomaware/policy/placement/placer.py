"""Where a request goes, and how much of it the cluster can grant."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ...errors import UsageError
from ...model.cluster import Cluster, Partition
from ...model.request import MemoryForm, Request
from . import memory_form
from .limits import PartitionLimits, Source, limits_in
from .partition_choice import PartitionFile, PartitionSpec
from .pending import asks_for
from .spare_nodes import dispensable

_MOST_SUGGESTED = 3


@dataclass(frozen=True, slots=True)
class Placement:
    request: Request
    note: str = ""  # for the log: why the request moved or was held to a limit
    obstacle: str = ""  # why we expect that it can't run; SLURM has the last word


class _Origin(Enum):
    """Why a partition is open to a job, in order of preference."""

    FILE = auto()
    HOME = auto()  # the job's own choice, or the site's default
    FALLBACK = auto()
    SITE_PLUGIN = auto()  # the site may pick the partition or QOS of a job that names none


@dataclass(frozen=True, slots=True)
class _Option:
    name: str
    origin: _Origin
    limits: PartitionLimits


class Placer:
    """Our reading of one cluster's limits. It gives way to what SLURM accepts and refuses."""

    def __init__(
        self,
        cluster: Cluster,
        fallbacks: Sequence[str] = (),
        file: PartitionFile | None = None,
        *,
        memory_as: MemoryForm | None = None,
        ignore_limits: bool = False,
    ) -> None:
        self._cluster, self._fallbacks, self._file = cluster, tuple(fallbacks), file
        self._memory_as, self._ignore_limits = memory_as, ignore_limits
        self._plugin_may_help = cluster.may_reroute
        self._disproved: dict[str, set[Source]] = {}  # by partition
        self._cached_place = functools.lru_cache(maxsize=4096)(self._place_in_form)

    @property
    def may_reroute(self) -> bool:
        return self._cluster.may_reroute

    def shaped(self, request: Request) -> Request:
        """A request as written, with its memory in the site's form."""
        request = replace(request, mem_as=self._memory_as)
        return memory_form.in_form(request, self._partitions(request))

    def expected_mb(self, request: Request) -> int | None:
        """The memory per node that a placed request gets, also if it asks for none."""
        return request.node_mem_mb or memory_form.default_mb(request, self._partitions(request))

    def place(self, request: Request, previous: Request | None = None) -> Placement:
        """With `previous`, a request that fits nowhere is lowered, but never below that."""
        return self._cached_place(request, previous)

    def accepted(self, request: Request) -> None:
        """A job with this request has started, so limits that it breaks were misread."""
        limits = {name: self._limits(name, request) for name in self._home(request)}
        if not any(each.holds(request) for each in limits.values()):
            for name, each in limits.items():
                sources = {limit.source for some in each.broken(request) for limit in some}
                self._disproved.setdefault(name, set()).update(sources)
            self._cached_place.cache_clear()

    def refused(self, request: Request) -> bool:
        """SLURM refused the request. True if the limits explain that; growth then keeps to them."""
        limits = [self._limits(name, request) for name in self._home(request)]
        explained = bool(limits) and not any(each.holds(request) for each in limits)
        if explained:
            self._plugin_may_help = False
            self._cached_place.cache_clear()
        return explained

    def doubt(self, request: Request) -> str:
        """What we have against a request, to be said if SLURM refuses it."""
        if unknown := self.unknown_partition(request):
            return unknown
        options = list(self._options(request, growing=False))
        home = [option for option in options if option.origin is _Origin.HOME]
        fits = any(option.limits.holds(request) for option in home)
        return "" if fits else self._blocked(request, options).obstacle

    def unknown_partition(self, request: Request) -> str:
        """Says so if the request names one that SLURM does not list. The site may still take it."""
        return "" if self._file_chooses(request) else self._lacks(_members(request.partition))

    def check_fallbacks(self) -> None:
        """Raise UsageError for an unknown one, unless a plugin of the site may know it."""
        if not self._cluster.may_reroute and (text := self._lacks(self._fallbacks)):
            raise UsageError(f"--oomaware-fallback-partitions: {text}.")

    def avoidable(self, request: Request, nodes: Collection[str]) -> tuple[str, ...]:
        """Those of `nodes` that the placed request can do without; earlier ones go first."""
        return dispensable(self._cluster, self._home(request), request, nodes)

    def _place_in_form(self, request: Request, previous: Request | None) -> Placement:
        """How memory is written depends on the partition, so that comes last."""
        if request.mem_as in ("cpus", "none"):
            total = request.with_node_mem(request.node_mem_mb if request.mem_as == "cpus" else None)
            placement = self._place(total, previous)
            placed = memory_form.in_form(placement.request, self._partitions(placement.request))
            if request.mem_mb and not placed.mem_mb:
                note = f"with --oomaware-memory-as {request.mem_as}, the site chooses its memory"
                placement = replace(placement, note=note)
            return replace(placement, request=placed)
        placement = self._place(request, previous)
        placed = placement.request
        if placed.mem_per != "cpu" or placed.partition == request.partition:
            return placement
        before, after = (
            memory_form.granted_cpus(replace(each, granted_cpus=None), self._partitions(each))
            for each in (request, placed)
        )
        if request.granted_cpus != before:  # it was seen, which beats what we would work out
            return placement
        moved = replace(placed, granted_cpus=after)
        if previous or request.mem_as:  # the total is what was meant
            moved = moved.with_node_mem(placed.node_mem_mb, at_most=bool(previous))
        return replace(placement, request=moved)

    def _place(self, request: Request, previous: Request | None) -> Placement:
        options = list(self._options(request, growing=previous is not None))
        if previous is None:
            return self._first_fit(request, options, None) or self._blocked(request, options)
        floor = _lowered(request, previous.node_mem_mb, previous.runtime, at_most=False)
        if not self._plugin_may_help:
            options = [option for option in options if option.origin is not _Origin.SITE_PLUGIN]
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
            limits = self._limits(name, request)
            for entry in entries:
                # The file may know of limits that the site hides. They bound only growth.
                if growing and self._file and entry.name == name:
                    stated = PartitionSpec(
                        name, max_mem_mb=entry.max_mem_mb, max_runtime=entry.max_runtime
                    )
                    limits &= replace(self._file.limits(stated, request), barriers=())
            yield _Option(name, _Origin.HOME, limits)
        for name in self._fallbacks:
            if name in cluster.partitions or not cluster.partitions or cluster.may_reroute:
                yield _Option(name, _Origin.FALLBACK, self._limits(name, request))
        if cluster.may_reroute and not entries:
            for name in self._home(request) if request.partition else cluster.partitions:
                limits = self._limits(name, request)
                yield _Option(
                    name, _Origin.SITE_PLUGIN, limits if request.qos else limits.without("quota")
                )

    def _limits(self, name: str, request: Request) -> PartitionLimits:
        if self._ignore_limits:
            return PartitionLimits()
        return limits_in(self._cluster, name, request).without(*self._disproved.get(name, ()))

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
            limits = self._limits(entry.name, request) & self._file.limits(entry, request)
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
        why = self._explain(request, options)
        return Placement(request, obstacle=f"{asks_for(request)}, but {why}")

    def _explain(self, request: Request, options: list[_Option]) -> str:
        """What these options have against the request, and where else it would fit."""
        named = [option for option in options if option.origin is not _Origin.SITE_PLUGIN]
        # A file may list dozens of partitions; its roomiest says enough.
        of_file = [o for o in named if o.origin is _Origin.FILE and not o.limits.barriers]
        roomiest = sorted(of_file, key=lambda option: option.limits.max_mem_mb or float("inf"))[-1:]
        shown = [option for option in named if option.origin is not _Origin.FILE] + roomiest
        text = _objections(request, shown or options[:1])
        tried = {option.name for option in named or options}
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

    def _partitions(self, request: Request) -> list[Partition]:
        """Those that it may run in. For a name that SLURM does not list, that could be any."""
        known = self._cluster.partitions
        return [known[name] for name in self._home(request) if name in known] or [*known.values()]

    def _lacks(self, names: Sequence[str]) -> str:
        known = self._cluster.partitions
        unknown = [name for name in names if name not in known]
        if self._ignore_limits or not (known and unknown):
            return ""
        offered = [name for name in known if known[name].public] or list(known)
        return f"the cluster lists no partition {unknown[0]!r}, only {', '.join(offered)}"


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
