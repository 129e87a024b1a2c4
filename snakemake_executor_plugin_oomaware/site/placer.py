"""Fitting a request to the cluster: its partition, its form of memory, and nodes to avoid."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..errors import UsageError
from ..model.cluster import Cluster, Partition
from ..model.job import MemoryForm, Request
from .limits import (
    PartitionLimits,
    Source,
    asks_for,
    capable_nodes,
    limits_in,
    node_memory,
)
from .memory_form import default_mb, granted_cpus, in_form
from .partition_file import PartitionFile, PartitionSpec

_MOST_SUGGESTED = 3  # partitions, in one message
_NO_LIMIT = 365 * 24 * 60  # minutes; SLURM's backfill plans with a year too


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
    """A partition that a job could go to, with the limits that it would have there."""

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
        self._cached_place = functools.lru_cache(maxsize=4096)(self._place)

    @property
    def may_reroute(self) -> bool:
        """Whether a plugin of the site may pick the partition or QOS of a job that names none."""
        return self._cluster.may_reroute

    def shaped(self, request: Request) -> Request:
        """A request as written, with its memory in the site's form."""
        request = replace(request, mem_as=self._memory_as)
        return in_form(request, self._partitions(request))

    def expected_mb(self, request: Request) -> int | None:
        """The memory per node that a placed request gets, also if it asks for none."""
        return request.node_mem_mb or default_mb(request, self._partitions(request))

    def expected_runtime(self, request: Request) -> int | None:
        """The time limit that a request gets, also if it asks for none."""
        partitions = self._partitions(request)
        limits = (each.default_runtime or each.max_runtime or _NO_LIMIT for each in partitions)
        return request.runtime or min(limits, default=None)

    def place(self, request: Request, previous: Request | None = None) -> Placement:
        """The request with its partition chosen.

        Pass `previous` for a request that has grown from it. If that fits nowhere, it is made
        smaller, but never smaller than `previous`.
        """
        return self._cached_place(request, previous)

    def accepted(self, request: Request) -> None:
        """Note that a job with this request has started, and ignore the limits that it breaks."""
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
        """Why we would expect SLURM to refuse this request, or "" if we see no reason."""
        if unknown := self.unknown_partition(request):
            return unknown
        options = list(self._options(request, growing=False))
        home = [option for option in options if option.origin is _Origin.HOME]
        fits = any(option.limits.holds(request) for option in home)
        return "" if fits else self._blocked(request, options).obstacle

    def unknown_partition(self, request: Request) -> str:
        """A warning if the request names a partition that SLURM does not list, or no text."""
        if self._file_chooses(request):
            return ""
        return self._unlisted_note(_split_names(request.partition))

    def check_fallbacks(self) -> None:
        """Raise UsageError for an unknown fallback partition, unless a site plugin may know it."""
        if not self._cluster.may_reroute and (text := self._unlisted_note(self._fallbacks)):
            raise UsageError(f"--oomaware-fallback-partitions: {text}.")

    def avoidable(self, request: Request, nodes: Collection[str]) -> tuple[str, ...]:
        """Those of `nodes` that the placed request can do without; earlier ones go first."""
        return _dispensable(self._cluster, self._home(request), request, nodes)

    # Placing a request.

    def _place(self, request: Request, previous: Request | None) -> Placement:
        """Choose the partition first, since the way to write the memory depends on it."""
        if request.mem_as in ("cpus", "none"):
            return self._place_without_memory_flag(request, previous)
        placement = self._choose_partition(request, previous)
        return replace(placement, request=self._recount_cpus(request, placement.request, previous))

    def _place_without_memory_flag(self, request: Request, previous: Request | None) -> Placement:
        """For a site where memory is asked for as a number of CPUs, or not at all."""
        total = request.with_node_mem(request.node_mem_mb if request.mem_as == "cpus" else None)
        placement = self._choose_partition(total, previous)
        placed = in_form(placement.request, self._partitions(placement.request))
        if request.node_mem_mb and not placed.node_mem_mb:
            note = f"with --oomaware-memory-as {request.mem_as}, the site chooses its memory"
            placement = replace(placement, note=note)
        return replace(placement, request=placed)

    def _recount_cpus(self, request: Request, placed: Request, previous: Request | None) -> Request:
        """Count the CPUs again for a job with memory per CPU that has moved to another partition.

        That partition may hand out whole cores or nodes where the first did not, or the reverse.
        """
        if placed.mem_per != "cpu" or placed.partition == request.partition:
            return placed
        before, after = (
            granted_cpus(each.on_cpus(None), self._partitions(each)) for each in (request, placed)
        )
        if request.granted_cpus != before:  # a count that SLURM was seen to grant beats our own
            return placed
        if not (previous or request.mem_as):  # the rule's own amount per CPU stays
            return placed.on_cpus(after)
        return placed.on_cpus(after).with_node_mem(placed.node_mem_mb, at_most=bool(previous))

    def _choose_partition(self, request: Request, previous: Request | None) -> Placement:
        """The first partition that fits. If none does, only a grown request is made smaller."""
        options = list(self._options(request, growing=previous is not None))
        if previous is None:
            return self._first_fit(request, options, None) or self._blocked(request, options)
        if not self._plugin_may_help:
            options = [option for option in options if option.origin is not _Origin.SITE_PLUGIN]
        fit = self._first_fit(request, options, previous)
        return fit or self._largest_fit(request, options, previous)

    def _first_fit(
        self, request: Request, options: list[_Option], previous: Request | None
    ) -> Placement | None:
        """The whole request in the first of the options that holds it, if any does."""
        chosen = next((option for option in options if option.limits.holds(request)), None)
        if chosen is None:
            return None
        partition, note = self._destination(request, chosen, options, previous)
        notes = filter(None, (self._outdated_file_note(request), note))
        return Placement(replace(request, partition=partition), "; ".join(notes))

    def _largest_fit(
        self, request: Request, options: list[_Option], previous: Request
    ) -> Placement:
        """As much of the request as any partition allows, but no less than `previous`."""
        floor = _cut_to(request, previous.node_mem_mb, previous.runtime, at_most=False)
        held = [
            (smaller, option)
            for option in options
            for smaller in [_cut_to(request, option.limits.max_mem_mb, option.limits.max_runtime)]
            if option.limits.holds(smaller) and _reaches(smaller, floor, previous)
        ]
        if not held:
            placement = self._choose_partition(floor, None)
            return replace(placement, note=self._explain(request, options))
        smaller, best = max(held, key=lambda pair: _gain(pair[0], previous))
        placement = self._first_fit(smaller, options, previous) or Placement(smaller)
        return replace(placement, note=self._explain(request, [best]))

    def _destination(
        self, request: Request, chosen: _Option, options: list[_Option], previous: Request | None
    ) -> tuple[str | None, str]:
        """The partition to name to sbatch for the chosen option, and a note for the log."""
        home = [option for option in options if option.origin is _Origin.HOME]
        name, own = chosen.name, request.partition
        # The partition file has picked it.
        if chosen.origin is _Origin.FILE:
            if previous and previous.partition not in (None, name):
                return name, f"the partition file moves it from {previous.partition} to {name}"
            return name, ""
        # The job's own partitions are too small.
        if chosen.origin is _Origin.FALLBACK:
            return name, f"{_objections(request, home)}, so it goes to partition {name}"
        # Some of its own are, and SLURM would refuse the whole list for them.
        if chosen.origin is _Origin.HOME and (misfits := self._must_drop(request, home)):
            rest = ",".join(option.name for option in home if option not in misfits)
            return rest, f"{_objections(request, misfits)}, so it goes to partition {rest}"
        # It stays where it is.
        if self._file and self._file_chooses(request):
            where = f"partition {own}" if own else "the default partition"
            return own, f"no partition in {self._file.path} fits, so it goes to {where}"
        return own, ""

    def _must_drop(self, request: Request, home: list[_Option]) -> list[_Option]:
        """Under EnforcePartLimits=ALL, SLURM refuses a list with a partition that does not fit."""
        if "all" not in self._cluster.options("EnforcePartLimits"):
            return []
        return [option for option in home if not option.limits.holds(request)]

    # The partitions that are open to a request.

    def _options(self, request: Request, *, growing: bool) -> Iterator[_Option]:
        """The partitions that the request may go to, in order of preference."""
        entries = self._file.ranked(request) if self._file and self._file_chooses(request) else []
        yield from self._file_options(entries, request)
        yield from self._home_options(entries if growing else [], request)
        yield from self._fallback_options(request)
        if self._cluster.may_reroute and not entries:
            yield from self._plugin_options(request)

    def _home_options(self, entries: list[PartitionSpec], request: Request) -> Iterator[_Option]:
        """The job's own partitions. The file's `entries` may add limits that the site hides."""
        for name in self._home(request) or [""]:
            limits = self._limits(name, request)
            for entry in entries:
                if self._file and entry.name == name:
                    stated = PartitionSpec(
                        name, max_mem_mb=entry.max_mem_mb, max_runtime=entry.max_runtime
                    )
                    limits &= replace(self._file.limits(stated, request), barriers=())
            yield _Option(name, _Origin.HOME, limits)

    def _fallback_options(self, request: Request) -> Iterator[_Option]:
        """Those of --oomaware-fallback-partitions that the cluster may have."""
        cluster = self._cluster
        for name in self._fallbacks:
            if name in cluster.partitions or not cluster.partitions or cluster.may_reroute:
                yield _Option(name, _Origin.FALLBACK, self._limits(name, request))

    def _plugin_options(self, request: Request) -> Iterator[_Option]:
        """Where a submit plugin may send the job: any partition or QOS that it leaves open."""
        for name in self._home(request) if request.partition else self._cluster.partitions:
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

    # Telling the user why.

    def _outdated_file_note(self, request: Request) -> str:
        """A note if the partition file's best entry names a partition that the cluster lacks."""
        if not (self._file and self._file_chooses(request) and self._cluster.partitions):
            return ""
        file = self._file
        best = next(
            (e for e in file.ranked(request) if file.limits(e, request).holds(request)), None
        )
        if best is None or self._real_name(best) in self._cluster.partitions:
            return ""
        return f"{file.path} lists partition {best.name}, which the cluster does not have"

    def _blocked(self, request: Request, options: list[_Option]) -> Placement:
        """The request as it is, with the reason why none of the options holds it."""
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

    # Looking up partitions.

    def _file_chooses(self, request: Request) -> bool:
        """Whether the partition file picks this request's partition."""
        return bool(self._file and (not request.partition or self._file.puts_elsewhere(request)))

    def _home(self, request: Request) -> list[str]:
        """The partitions that the request names, or else the site's default."""
        return _split_names(request.partition or self._cluster.default_partition)

    def _partitions(self, request: Request) -> list[Partition]:
        """The partitions that it may run in: all of them, if SLURM lists none of its own."""
        known = self._cluster.partitions
        return [known[name] for name in self._home(request) if name in known] or [*known.values()]

    def _unlisted_note(self, names: Sequence[str]) -> str:
        known = self._cluster.partitions
        unknown = [name for name in names if name not in known]
        if self._ignore_limits or not (known and unknown):
            return ""
        offered = [name for name in known if known[name].public] or list(known)
        return f"the cluster lists no partition {unknown[0]!r}, only {', '.join(offered)}"


def _split_names(partitions: str | None) -> list[str]:
    return [name.strip() for name in (partitions or "").split(",") if name.strip()]


def _objections(request: Request, options: list[_Option]) -> str:
    texts = (text for option in options for text in option.limits.objections(request))
    return "; ".join(dict.fromkeys(texts))


def _cut_to(
    request: Request, mem_mb: int | None, runtime: int | None, *, at_most: bool = True
) -> Request:
    """The request with no more than this memory and time. `at_most` says how memory is rounded."""
    if mem_mb and mem_mb < (request.node_mem_mb or 0):
        request = request.with_node_mem(mem_mb, at_most=at_most)
    if runtime and runtime < (request.runtime or 0):
        request = replace(request, runtime=runtime)
    return request


def _reaches(request: Request, floor: Request, previous: Request) -> bool:
    """Whether it has at least the `floor`'s size of each resource that `previous` named."""
    memory = not previous.node_mem_mb or (request.node_mem_mb or 0) >= (floor.node_mem_mb or 0)
    return memory and (not previous.runtime or (request.runtime or 0) >= (floor.runtime or 0))


def _gain(request: Request, previous: Request) -> tuple[int, int, int]:
    """A sort key: growth in both memory and time first, then more memory, then more time."""
    memory, runtime = request.node_mem_mb or 0, request.runtime or 0
    grown = (memory > (previous.node_mem_mb or 0)) + (runtime > (previous.runtime or 0))
    return grown, memory, runtime


# Avoiding nodes on which jobs have failed.


def _dispensable(
    cluster: Cluster, partitions: Sequence[str], request: Request, nodes: Collection[str]
) -> tuple[str, ...]:
    """Those of `nodes` that can be excluded, earlier ones first; none in unknown partitions."""
    known = [cluster.partitions[name] for name in partitions if name in cluster.partitions]
    # SLURM may refuse a list of partitions for the sake of one member, so each keeps enough.
    pools = [
        pool for partition in known if nodes and (pool := _usable(cluster, partition, request))
    ]
    spare = [len(pool) - _needed(request, pool) for pool in pools]
    avoided = []
    for node in dict.fromkeys(nodes):
        within = [index for index, pool in enumerate(pools) if node in pool]
        if pools and _exists(cluster, node) and all(spare[index] > 0 for index in within):
            avoided.append(node)
            for index in within:
                spare[index] -= 1
    return tuple(avoided)


def _exists(cluster: Cluster, node: str) -> bool:
    """sbatch refuses to exclude a node that it does not know."""
    return any(node in kind.names for p in cluster.partitions.values() for kind in p.nodes)


def _usable(cluster: Cluster, partition: Partition, request: Request) -> dict[str, int]:
    """The CPUs of each working node of the partition that could run the request."""
    return {
        node: kind.cpus
        for kind in capable_nodes(partition, request)
        if node_memory(partition, kind.cpus, kind.mem_mb, request) >= (request.node_mem_mb or 0)
        for node in kind.names - cluster.down_nodes
    }


def _needed(request: Request, cpus_by_node: dict[str, int]) -> int:
    """How many nodes the job needs. Errs high: a bad node is better than pending for ever."""
    if request.nodes or not request.may_span_nodes:
        return request.nodes or 1
    shares = math.ceil(request.job_cpus / request.node_cpus)
    if request.tasks_per_node or request.gpus or request.mem_per != "node":
        return max(shares, request.gpus)
    return math.ceil(shares / (min(cpus_by_node.values()) // request.node_cpus))
