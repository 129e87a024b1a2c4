"""What is known of an attempt: its job, its size, what SLURM says, and how it ended."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

_MB_SECONDS_PER_GB_HOUR = 1000 * 3600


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
class SlurmStatus:
    """What squeue or sacct says about one job."""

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
    cpus: int | None = None  # per node
    tres: str = ""  # what it has or waits for, as in "cpu=2,mem=1G,node=1"
    qos: str = ""
    account: str = ""


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """The cause of an attempt's end, and how we know."""

    cause: Cause
    evidence: str = ""
    hint: str = ""
    by_tool: bool = False  # a tool's own memory error, with no kill


@dataclass(frozen=True, slots=True)
class Sizing:
    """How an attempt's size came about. It travels from the plan to the journal and to history."""

    lowered: bool = False  # by us, below the Snakefile's memory
    lowered_runtime: bool = False
    fixed_mem: bool = False  # `fit` may not lower it
    fixed_runtime: bool = False
    asked_runtime: int | None = None  # the Snakefile's value for this attempt
    values_of: int | None = (
        None  # the attempt whose Snakefile values it had, if earlier ones failed
    )
    follows_mem: bool = True  # its command may depend on the memory that it is granted
    mem_per: str = "node"  # how the rule states its memory
    asked_cpus: int | None = None  # on its node
    mb_per_cpu: int | None = None  # if SLURM was asked for memory in that form
    max_mem_mb: int | None = None  # the lowest ceiling that was known
    max_runtime: int | None = None
    refused_mb: int | None = None  # the site had refused this size
    refused_runtime: int | None = None
    definition: str = ""  # a digest of the job, if its other resources may change with `attempt`

    @classmethod
    def guessed(cls, attempt: int, mem_mb: int | None, asked_mb: int | None) -> Self:
        """Work out the sizing of an attempt of 0.1.0, which did not store it."""
        return cls(lowered=attempt == 1 and 0 < (mem_mb or 0) < (asked_mb or 0))


LOCAL = "local"  # the `launch` of a local rule's failure, which is listed but is not history


@dataclass(frozen=True, slots=True)
class AttemptRecord:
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
    sizing: Sizing | None = None  # None in records of 0.1.0
    hint: str = ""
    next_step: str = ""  # after a failure: what the executor did, or what the user can do
    gave_up: bool = False  # the job failed for good with this attempt
    rule_logs: tuple[str, ...] = ()  # the rule's `log:` files
    log_tail: str = ""  # after a failure, their ends. Only 0.2.0 wrote this to history
    log_tail_file: str = ""  # holds that text instead, and only its owner can read it
    launch: str = "snakemake"  # a LaunchKind; the peak of a "direct" job holds no Snakemake
    launch_reason: str = ""  # why it was not launched directly
    startup_s: float | None = None  # until the rule's command began
    by_tool: bool = False  # a tool's own memory error, with no kill
    loading: bool = False  # it ended while the Snakefile was still loading
    packed: bool = False  # it shared its allocation with other jobs
    threads: int | None = None
    project: str = ""  # the working directory
    imported: str = ""  # where `oomaware import` found it
    starved: bool = False  # for lack of memory, it read a mapped file again and again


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
    runtime: int | None = None
    reason: str = ""  # why it is pending
    unknown: bool = False  # its files can't be read, so it may be pending or running


@dataclass(frozen=True, slots=True)
class JobAttempts:
    """The attempts at one job, in order, up to its success if it had one."""

    attempts: tuple[AttemptRecord, ...]

    @property
    def identity(self) -> Identity:
        return self.attempts[-1].job

    @property
    def success(self) -> AttemptRecord | None:
        last = self.attempts[-1]
        return last if last.outcome is Cause.SUCCESS else None

    @property
    def setbacks(self) -> tuple[AttemptRecord, ...]:
        """The attempts that did not succeed."""
        return self.attempts[:-1] if self.success else self.attempts


def was_refused(record: AttemptRecord) -> bool:
    """Whether SLURM never accepted the job, in which case its sizes are only a request."""
    return not record.slurm_id and record.wall_s is None and record.launch != LOCAL


def in_order(records: Iterable[AttemptRecord]) -> list[AttemptRecord]:
    """Sort by submission. History has records in the order in which they ended."""
    return sorted(records, key=lambda record: record.submitted)


def by_rule(records: Iterable[AttemptRecord]) -> dict[str, list[AttemptRecord]]:
    rules = defaultdict(list)
    for record in records:
        rules[record.job.rule].append(record)
    return dict(rules)


def job_key(record: AttemptRecord) -> object:
    """A key that is equal for attempts at the same rule and wildcards."""
    return record.job.rule, frozenset(record.job.wildcards.items())


def jobs_of(records: Iterable[AttemptRecord]) -> list[JobAttempts]:
    """Group attempts into jobs by rule and wildcards. After a success, a new job begins."""
    jobs: list[list[AttemptRecord]] = []
    unfinished: dict[object, list[AttemptRecord]] = {}
    for record in in_order(records):
        key = job_key(record)
        if key not in unfinished:
            jobs.append(unfinished.setdefault(key, []))
        unfinished[key].append(record)
        if record.outcome is Cause.SUCCESS:
            del unfinished[key]
    return [JobAttempts(tuple(attempts)) for attempts in jobs]


def gb_hours(record: AttemptRecord, mem_mb: float | None) -> float:
    """What holding `mem_mb` on each of an attempt's nodes costs, for as long as it ran."""
    return (mem_mb or 0) * record.nodes * (record.wall_s or 0) / _MB_SECONDS_PER_GB_HOUR
