"""A Snakemake job or group, described once, so that nothing else need touch Snakemake's objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from .attempts import Identity
from .request import MEMORY_FLOOR_MB, Request

Resources = Mapping[str, int | str]

FAR_ATTEMPT = 30  # by then, a value that rises with `attempt` has levelled off if it ever does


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
class JobSpec:
    identity: Identity
    # By attempt: the first, each retry and a few far ones. A text says why there is no value.
    declared: Mapping[int, Declared | str]
    number: int | str = 0  # Snakemake's jobid
    attempt: int = 1  # the one that Snakemake starts with
    retries: int = 0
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

    def at(self, attempt: int) -> Declared | None:
        """What the Snakefile declares for an attempt; None if its functions give no answer."""
        declared = self.declared.get(attempt)
        return declared if isinstance(declared, Declared) else None
