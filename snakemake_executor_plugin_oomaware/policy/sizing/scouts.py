"""Let a few jobs of an unknown rule go first, so that the rest can be sized from them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ...model.job import JobSpec
from ...units import counted

Key = TypeVar("Key", bound=Hashable)


@dataclass(slots=True)
class _Rule(Generic[Key]):
    since: float
    held: dict[Key, JobSpec] = field(default_factory=dict)
    scouts: set[Key] = field(default_factory=set)
    by_input: list[Key] | None = None  # the held jobs, the largest last; None until sorted


class Scouts(Generic[Key]):
    """A job is held only while a scout of its rule is out, so waiting always has an end.

    A group is one job here, so nothing is held that a scout's pipe or service waits for.
    """

    def __init__(self, count: int, wait_s: float | None, needed: Callable[[JobSpec], bool]) -> None:
        self._count, self._wait_s, self._needed = count, wait_s, needed
        self._rules: dict[str, _Rule[Key]] = {}
        self._open: set[str] = set()  # rules that have waited long enough
        self._free: list[Key] = []

    def add(self, key: Key, job: JobSpec, now: float) -> None:
        name = job.identity.rule
        if not self._count or name in self._open or not self._needed(job):
            self._free.append(key)
            return
        rule = self._rules.setdefault(name, _Rule(now))
        if not rule.held:
            rule.since = now
        rule.held[key], rule.by_input = job, None

    def ended(self, key: Key) -> None:
        """The job is over for good. If it was a scout and failed, another takes its place."""
        for rule in self._rules.values():
            rule.scouts.discard(key)

    def release(self, now: float) -> list[Key]:
        """The jobs that may be submitted now."""
        released, self._free = self._free, []
        for name, rule in list(self._rules.items()):
            if not rule.held:
                continue
            overdue = self._wait_s is not None and now >= rule.since + self._wait_s
            if overdue or not self._needed(next(iter(rule.held.values()))):
                released += self._rules.pop(name).held
                self._open.add(name)
            else:
                released += self._send(rule)
        return released

    @property
    def due_at(self) -> float | None:
        """When the first rule's wait is over."""
        since = [rule.since for rule in self._rules.values() if rule.held]
        return min(since) + self._wait_s if since and self._wait_s is not None else None

    def waiting(self) -> dict[str, int]:
        return {name: len(rule.held) for name, rule in self._rules.items() if rule.held}

    def why(self, name: str) -> str:
        limit = f", for at most {self._wait_s / 60:g} min" if self._wait_s is not None else ""
        return (
            f"Rule {name}: nothing shows yet what its jobs need, so only "
            f"{counted(self._count, 'job')} may start. The rest wait until one has succeeded"
            f"{limit} (--oomaware-scouts)."
        )

    def _send(self, rule: _Rule[Key]) -> list[Key]:
        """The largest inputs: no job is lowered on the word of much smaller ones."""
        sent = []
        while rule.held and len(rule.scouts) < self._count:
            if rule.by_input is None:
                sizes = {key: job.identity.input_mb or 0 for key, job in rule.held.items()}
                rule.by_input = sorted(sizes, key=sizes.__getitem__, reverse=True)[::-1]
            sent.append(key := rule.by_input.pop())
            rule.scouts.add(key)
            del rule.held[key]
        return sent
