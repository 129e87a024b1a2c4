"""The values that the parts pass to each other. Memory is in MB, `runtime` in minutes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal, Self


class Cause(StrEnum):
    """Why an attempt ended. SLURM's state is evidence for the cause, not the cause."""

    SUCCESS = "success"
    OOM = "oom"
    TIMEOUT = "timeout"
    PREEMPTED = "preempted"
    NODE_FAIL = "node_fail"
    CANCELLED = "cancelled"
    GPU_OOM = "gpu_oom"
    FAILED = "failed"
    LOST = "lost"


@dataclass(frozen=True, slots=True)
class Request:
    """What one attempt asks of SLURM. None leaves the choice to the site."""

    mem_mb: int | None = None
    mem_per: Literal["node", "cpu", "gpu"] = "node"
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

    @property
    def node_cpus(self) -> int:
        """The fewest CPUs that the job's fullest node must have."""
        if self.cpus_per_gpu:
            return self.cpus_per_gpu * self._node_gpus
        tasks = (self.tasks_per_gpu or 0) * self.gpus or self.tasks or 1
        together = self.tasks_per_node or (math.ceil(tasks / self.nodes) if self.nodes else 1)
        return together * (self.cpus_per_task or 1)

    @property
    def node_mem_mb(self) -> int | None:
        """The memory on that node, whichever way it is asked for."""
        return self.mem_mb * self._mem_shares if self.mem_mb else None

    @property
    def may_span_nodes(self) -> bool:
        if self.nodes:
            return self.nodes > 1
        return self.mpi or (self.tasks or 1) > 1 or (self.tasks_per_gpu or 1) > 1

    def with_node_mem(self, mem_mb: int | None, *, at_most: bool = False) -> Self:
        """The same request for another amount per node, rounded up unless `at_most`."""
        if mem_mb is None:
            return replace(self, mem_mb=None)
        share = mem_mb / self._mem_shares
        return replace(self, mem_mb=max(1, math.floor(share) if at_most else math.ceil(share)))

    @property
    def _node_gpus(self) -> int:
        return max(1, self.gpus if self.gres else math.ceil(self.gpus / (self.nodes or 1)))

    @property
    def _mem_shares(self) -> int:
        return {"node": 1, "cpu": self.node_cpus, "gpu": self._node_gpus}[self.mem_per]


@dataclass(frozen=True, slots=True)
class Identity:
    """Which job this is, in terms that hold from one run to the next."""

    rule: str  # for a group: its rules, sorted and joined by "+"
    wildcards: Mapping[str, str] = field(default_factory=dict)
    code: str = ""  # a digest that changes when the rule's code or software does
    input_mb: float | None = None  # None: no input, or its size is unknown

    def __str__(self) -> str:
        values = ", ".join(f"{name}={value}" for name, value in self.wildcards.items())
        return f"{self.rule} ({values})" if values else self.rule


@dataclass(frozen=True, slots=True)
class Status:
    """SLURM's word on one job, from squeue or sacct."""

    slurm_id: str
    state: str
    reason: str = ""
    exit_code: int | None = None  # None if a signal ended the script
    step_oom: bool = False  # one of its steps ran out of memory
    preempted: bool = False  # it was chosen for preemption, perhaps with a grace time
    restarts: int = 0
    nodes: str = ""  # a host list
    mem_mb: int | None = None  # per node
    runtime: int | None = None
    elapsed_s: float | None = None
    partition: str = ""
    cluster: str = ""
    raw_id: str = ""
    name: str = ""


@dataclass(frozen=True, slots=True)
class Outcome:
    """The cause of an attempt's end, and how we know."""

    cause: Cause
    evidence: str = ""
    hint: str = ""


@dataclass(frozen=True, slots=True)
class Record:
    """One ended attempt, as history keeps it. Memory is per node; times are Unix seconds."""

    run_id: str
    job: Identity
    attempt: int  # Snakemake's `attempt`; it repeats after an end that used no retry
    outcome: Cause
    evidence: str = ""
    asked_mb: int | None = None  # the Snakefile's value for this attempt
    mem_mb: int | None = None  # what SLURM granted
    reason: str = ""  # why this size was chosen
    runtime: int | None = None
    cpus: int = 1
    nodes: int = 1
    peak_mb: float | None = None  # only a lower bound unless the outcome is success
    cpu_s: float | None = None
    wall_s: float | None = None
    queue_s: float | None = None
    submitted: float = 0.0
    ended: float = 0.0
    slurm_id: str = ""  # "123", "123_4" for an array task, "" if sbatch refused the job
    node: str = ""
    partition: str = ""
    log: str = ""
    outputs: tuple[str, ...] = ()
    curve: tuple[tuple[float, float], ...] = ()  # (seconds, MB in use); kept for OOMs only


@dataclass(frozen=True, slots=True)
class Advice:
    """A size that history recommends, with a reason that a user can follow in the log."""

    mem_mb: int
    reason: str


@dataclass(frozen=True, slots=True)
class LiveJob:
    """An attempt that was submitted and has no outcome yet, as `oomaware status` shows it."""

    run_id: str
    job: Identity
    attempt: int
    slurm_id: str
    mem_mb: int | None
    submitted: float
    node: str = ""  # "" until it starts
    used_mb: float | None = None
    peak_mb: float | None = None
    elapsed_s: float | None = None
    heard: float | None = None  # when its companion last reported


# A job holds one Snakemake, srun and SLURM's step daemons besides the rule's own command.
MEMORY_FLOOR_MB = 200
