"""A Snakemake job or group, described once, so that nothing else need touch Snakemake's objects."""

from collections.abc import Callable, Mapping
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
    """Digests of a job's code, files, params and resources. The journal stores them as one text.

    A list that was made from a set has another order in each process. So a new order counts as a
    change only if the Snakefile or the config was edited as well.
    """

    unordered: str
    ordered: str
    source: str  # of what the user wrote

    def __str__(self) -> str:
        return ":".join(self)


def _is_same_definition(one: str, other: str) -> bool:
    if one.count(":") != 2 or other.count(":") != 2:
        return one == other
    a, b = Definition(*one.split(":")), Definition(*other.split(":"))
    return a.unordered == b.unordered and (a.ordered == b.ordered or a.source == b.source)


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
    # By output file, or by name for a job without any: its Definition. Compare with `unchanged`.
    definitions: Mapping[str, str] = field(default_factory=dict)
    # The same as 0.1.0 wrote them, which can be slow and is needed only after an upgrade.
    old_definitions: Callable[[], Mapping[str, str]] = field(default=dict, compare=False)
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

    def unchanged(self, stored: Mapping[str, str]) -> bool:
        """Whether an earlier run defined alike each member that it has in common with this job."""
        shared = [key for key in self.definitions if key in stored]
        if all(_is_same_definition(self.definitions[key], stored[key]) for key in shared):
            return True
        old = {} if ":" in stored[shared[0]] else self.old_definitions()
        return all(old.get(key) == stored[key] for key in shared)
