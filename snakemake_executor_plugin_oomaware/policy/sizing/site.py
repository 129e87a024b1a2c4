"""What a site does to each rule's requests that its configuration does not show."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from ...model.attempts import AttemptRecord
from ...model.request import Request
from ...units import parse_size
from .evidence import MEMORY, TIME, Advice, Resource

_LEAST_STEP = 1.05  # a smaller step up is not worth an attempt
_SIZE = re.compile(r"\b\d{1,9}(?:\.\d{1,3})? ?(?:[MGT]i?B?)?\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class _Cap:
    """A limit that lies between these two sizes."""

    accepted: int = 0
    refused: int = 0

    def best_above(self, size: int) -> int | None:
        """The next size to try; None if there is no room left."""
        best = self.accepted if self.accepted > size else (size + self.refused) // 2
        return best if size and best >= _LEAST_STEP * size else None


class SiteEvidence:
    def __init__(self) -> None:
        self._caps: dict[tuple[str, Resource], _Cap] = {}
        self._too_small: dict[tuple[str, Resource], int] = {}
        # By rule and CPUs asked for: the partition, and the CPUs that it granted.
        self._cpus: dict[tuple[str, int], tuple[str, int]] = {}

    def observe(self, record: AttemptRecord) -> None:
        rule, sizing = record.job.rule, record.sizing
        if not (sizing and record.slurm_id):
            return
        if sizing.mb_per_cpu and sizing.asked_cpus and record.mem_mb and record.nodes == 1:
            cpus = round(record.mem_mb / sizing.mb_per_cpu)
            self._cpus[rule, sizing.asked_cpus] = record.partition, cpus
        for resource, accepted, refused in (
            (MEMORY, record.mem_mb or 0, sizing.refused_mb),
            (TIME, record.runtime or 0, sizing.refused_runtime),
        ):
            cap = self._caps.pop((rule, resource), _Cap())
            cap = _Cap(max(accepted, cap.accepted), refused or cap.refused)
            if cap.accepted < cap.refused:
                self._caps[rule, resource] = cap

    def counting_cpus(self, rule: str, request: Request, last: Request | None) -> Request:
        """The request, noting any extra CPUs that SLURM was seen to grant: each brings memory."""
        if request.mem_per != "cpu" or request.mem_as == "cpus" or request.may_span_nodes:
            return request
        partition, cpus = self._cpus.get((rule, request.node_cpus), ("", 0))
        if last and last.mem_per == "cpu" and last.node_cpus == request.node_cpus:
            partition, cpus = last.partition or "", last.mem_cpus
        if cpus <= request.mem_cpus or (request.partition or partition) != partition:
            return request
        return replace(request, granted_cpus=cpus)

    def refused(self, rule: str, resource: Resource, size: int, least: int, words: str) -> Advice:
        """Note a refusal of `size`. The next size to try is `least` once there is no room left."""
        cap = self._caps[rule, resource] = _Cap(refused=size)
        named = _size_named(words, least, size) if resource is MEMORY and least else None
        reason = f"the site refused {size} {resource.unit}"
        return Advice(named or cap.best_above(least) or least, reason)

    def refused_as_small(self, rule: str, resource: Resource, size: int) -> None:
        self._too_small[rule, resource] = size

    def is_too_small(self, rule: str, resource: Resource, size: int) -> bool:
        return size <= self._too_small.get((rule, resource), 0)

    def forget_cap(self, rule: str, resource: Resource) -> None:
        self._caps.pop((rule, resource), None)

    def hold(self, rule: str, resource: Resource, wish: Advice, least: int) -> Advice:
        """The wish, or less if the site has refused as much; never less than `least`."""
        cap = self._caps.get((rule, resource))
        if cap is None or wish.size < cap.refused:
            return wish
        reason = f"the site has refused {cap.refused} {resource.unit}"
        return Advice(cap.best_above(least) or least, reason)


def _size_named(words: str, above: int, below: int) -> int | None:
    """The largest size in this range that a refusal mentions, which is most likely the limit."""
    sizes = []
    for text in _SIZE.findall(words):
        with suppress(ValueError):
            sizes.append(parse_size(text))
    return max((size for size in sizes if above < size < below), default=None)
