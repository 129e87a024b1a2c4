"""A Snakemake job or group in plain values: what it declares, and what is asked of SLURM."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal, NamedTuple, Self

from .attempts import Cause, Identity

# A job holds one Snakemake, srun and SLURM's step daemons besides the rule's own command.
MEMORY_FLOOR_MB = 200

MemoryForm = Literal["node", "per-cpu", "cpus", "none"]

Resources = Mapping[str, int | str]

FAR_ATTEMPT = 30  # by then, a value that rises with `attempt` has levelled off if it ever does


@dataclass(frozen=True, slots=True)
class Request:
    """What one attempt asks of SLURM. None leaves the choice to the site.

    Memory is the total on the job's fullest node, however sbatch is told of it.
    """

    node_mem_mb: int | None = None  # a multiple of `mem_units`
    mem_per: Literal["node", "cpu", "gpu"] = "node"  # --mem, --mem-per-cpu or --mem-per-gpu
    runtime: int | None = None
    threads: int = 1
    cpus_per_task: int | None = None
    cpus_per_gpu: int | None = None
    nodes: int | None = None
    tasks: int | None = None
    tasks_per_node: int | None = None
    tasks_per_gpu: int | None = None
    mpi: bool = False
    mpi_tasks: int | None = None  # compared with a partition file, never passed to SLURM
    gpus: int = 0  # from the resource `gpu`, or counted in `gres`
    gpu_model: str | None = None
    gres: str | None = None
    partition: str | None = None  # may be a comma list
    clusters: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    extra: tuple[str, ...] = ()
    mem_as: MemoryForm | None = None  # --oomaware-memory-as; None keeps the form as written
    # The CPUs that bring memory on that node, if more than `node_cpus`: SLURM may give whole cores
    # or nodes. Only with `mem_as="cpus"` do we ask for them.
    granted_cpus: int | None = None

    @property
    def node_cpus(self) -> int:
        """The fewest CPUs that the job's fullest node must have."""
        if self.cpus_per_gpu:
            return self.cpus_per_gpu * max(1, self.node_gpus)
        return self.node_tasks * (self.cpus_per_task or 1)

    @property
    def node_tasks(self) -> int:
        tasks = (self.tasks_per_gpu or 0) * self.gpus or self.tasks or 1
        return self.tasks_per_node or (math.ceil(tasks / self.nodes) if self.nodes else 1)

    @property
    def job_cpus(self) -> int:
        """The fewest CPUs that the whole job has."""
        if self.cpus_per_gpu:
            return max(self.node_cpus, self.cpus_per_gpu * self.gpus)
        tasks = self.tasks or (self.tasks_per_node or 1) * (self.nodes or 1)
        return max(self.node_cpus, tasks * (self.cpus_per_task or 1))

    @property
    def mem_cpus(self) -> int:
        """The CPUs on the fullest node, with those that SLURM adds. Each may bring memory."""
        return max(self.node_cpus, self.granted_cpus or 0)

    @property
    def gpus_in_gres(self) -> bool:
        """Then `gpus` counts per node, and not for the whole job."""
        return any(entry.partition(":")[0] == "gpu" for entry in (self.gres or "").split(","))

    @property
    def node_gpus(self) -> int:
        """The fewest GPUs that the job's fullest node must have."""
        if self.gpus_in_gres or not self.may_span_nodes:
            return self.gpus
        return math.ceil(self.gpus / self.nodes) if self.nodes else min(self.gpus, 1)

    @property
    def may_span_nodes(self) -> bool:
        if self.nodes:
            return self.nodes > 1
        return self.mpi or (self.tasks or 1) > 1 or (self.tasks_per_gpu or 1) > 1

    @property
    def mem_units(self) -> int:
        """How many of what `mem_per` names the fullest node has. They get equal parts."""
        return {"node": 1, "cpu": self.mem_cpus, "gpu": self.node_gpus}[self.mem_per] or 1

    @property
    def unit_mem_mb(self) -> int | None:
        """The memory as sbatch is told of it: for each node, CPU or GPU, as `mem_per` says."""
        return math.ceil(self.node_mem_mb / self.mem_units) if self.node_mem_mb else None

    def with_node_mem(self, mem_mb: int | None, *, at_most: bool = False) -> Self:
        """The same request for another total, rounded to equal parts: up, unless `at_most`."""
        if mem_mb is None:
            return replace(self, node_mem_mb=None)
        if self.mem_as == "cpus":  # how many CPUs that takes depends on the partition
            return replace(self, node_mem_mb=mem_mb, mem_per="node", granted_cpus=None)
        part = (math.floor if at_most else math.ceil)(mem_mb / self.mem_units)
        return replace(self, node_mem_mb=max(1, part) * self.mem_units)

    def on_cpus(self, cpus: int | None) -> Self:
        """The request if SLURM gives it `cpus` on a node. Memory per CPU rises with them."""
        given = replace(self, granted_cpus=cpus if cpus and cpus > self.node_cpus else None)
        total = self.node_mem_mb and self.node_mem_mb * given.mem_units // self.mem_units
        return replace(given, node_mem_mb=total)

    def as_granted(self, mem_mb: int | None) -> Self:
        """The same request, counting the CPUs for which SLURM gave it `mem_mb` on its node."""
        if not (mem_mb and self.node_mem_mb and self.mem_per == "cpu") or self.may_span_nodes:
            return self
        return self.on_cpus(round(self.mem_cpus * mem_mb / self.node_mem_mb))


class LaunchKind(StrEnum):
    """How a job's work is started inside its allocation."""

    SNAKEMAKE = "snakemake"
    DIRECT = "direct"  # a shell command that was worked out on the submit host

    @property
    def floor_mb(self) -> int:
        """The least memory in which it can start."""
        return 64 if self is LaunchKind.DIRECT else MEMORY_FLOOR_MB


@dataclass(frozen=True, slots=True)
class OomMatchers:
    """What a rule has opted in to having taken for running out of memory."""

    patterns: tuple[str, ...] = ()
    exit_codes: frozenset[int] = frozenset()

    def __add__(self, other: "OomMatchers") -> "OomMatchers":
        return OomMatchers(self.patterns + other.patterns, self.exit_codes | other.exit_codes)


@dataclass(frozen=True, slots=True)
class OomOptions:
    """A rule's own say in how its OOMs are treated."""

    ignore: bool = False
    max_mem_mb: int | None = None
    matchers: OomMatchers = field(default_factory=OomMatchers)
    direct: bool = True  # it may run without a Snakemake in the job
    pack: bool = True  # it may share an allocation


@dataclass(frozen=True, slots=True)
class Declared:
    """What the Snakefile declares for one attempt."""

    request: Request
    oom: OomOptions = field(default_factory=OomOptions)
    other_resources: Resources = field(default_factory=dict)  # threads, and the rule's own


class Definition(NamedTuple):
    """Digests of a job's code, software, files, params and resources. Stored as one text."""

    unordered: str  # blind to the order of lists
    ordered: str
    causes: str  # of all that could change that order: code, config and the files that they read
    forced_by: str = ""  # which command forced the job, if one did

    def __str__(self) -> str:
        return ":".join(self)

    @classmethod
    def parse(cls, text: str) -> "Definition":
        """A text of another form is a definition that is equal only to itself."""
        parts = text.split(":")
        return cls(*parts) if len(parts) == len(cls._fields) else cls(text, text, text)


@dataclass(frozen=True, slots=True)
class Retries:
    """The last attempt after which a job is tried again. All causes share the one count."""

    usual: int = 0
    after_oom: int = 0  # never less than `usual`
    own: bool = False  # a rule's own `retries:` has decided

    @classmethod
    def of(cls, rules: Collection[int | None], of_run: int, oom_retries: int) -> Self:
        """For a job, or a group, whose `rules` each have their own `retries:` or None."""
        if 0 in rules:
            return cls(0, 0, own=True)
        usual = max(of_run if own is None else own for own in rules)  # as Snakemake counts
        allowed = min(oom_retries if own is None else own for own in rules)
        return cls(usual, max(usual, allowed), own=any(rules))

    def after(self, cause: Cause) -> int:
        return self.after_oom if cause == Cause.OOM else self.usual


@dataclass(frozen=True, slots=True)
class JobSpec:
    identity: Identity
    # By attempt: the first, each retry and a few far ones. A text says why there is no value.
    declared: Mapping[int, Declared | str]
    number: int | str = 0  # Snakemake's jobid
    attempt: int = 1  # the one that Snakemake starts with
    retries: Retries = field(default_factory=Retries)
    group: str | None = None
    launch: LaunchKind = LaunchKind.SNAKEMAKE
    launch_reason: str = ""  # why it can't be launched directly
    follows_mem: bool = True  # its command may depend on the memory that it is granted
    # By output file, or by name for a job without any: its Definition.
    definitions: Mapping[str, str] = field(default_factory=dict)
    inputs: Mapping[str, float] = field(default_factory=dict)  # when each was last changed
    outputs: tuple[str, ...] = ()
    awaited_outputs: tuple[str, ...] = ()  # those that the submit host must see after a success
    updates_in_place: bool = False  # it has an `update()` output
    logs: tuple[str, ...] = ()  # the rule's `log:` files
    commands: tuple[str, ...] = ()  # its shell commands, which an error in its log may quote

    @property
    def reruns_freely(self) -> bool:
        """Whether it may run again without using a retry, as after preemption or a bad guess."""
        return not (self.updates_in_place or (self.retries.own and not self.retries.usual))

    def at(self, attempt: int) -> Declared | None:
        """What the Snakefile declares for an attempt; None if its functions give no answer."""
        declared = self.declared.get(attempt)
        return declared if isinstance(declared, Declared) else None
