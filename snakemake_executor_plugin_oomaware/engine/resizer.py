"""Changing the size of jobs that wait in SLURM's queue, so that they keep their turn."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from ..model.request import Request
from ..policy.sizing.planner import Plan
from ..slurm.client import Slurm, can_resize
from ..slurm.commands import CommandError
from ..store.journal import JournalEntry
from ..tracking.attempt import Attempt
from ..tracking.background import Background


@dataclass(frozen=True, slots=True)
class Resize:
    attempt: Attempt
    plan: Plan
    entry: JournalEntry  # as it would be submitted now


class Resizer:
    """One call of scontrol at a time, for all jobs that get the same size."""

    def __init__(self, slurm: Slurm, background: Background) -> None:
        self._slurm, self._background = slurm, background
        self._waiting: dict[tuple[str | None, Request, Request], list[Resize]] = {}
        self._call: tuple[Future[None], list[Resize]] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._call)

    def add(self, resize: Resize) -> bool:
        """False if SLURM can't change the job in place."""
        old, new = resize.attempt.entry, resize.entry.request
        if not (old.slurm_id and can_resize(old.request, new)):
            return False
        self._waiting.setdefault((old.cluster, old.request, new), []).append(resize)
        return True

    def step(self) -> Iterator[tuple[Resize, bool]]:
        """Each resize that SLURM has answered, and whether it was allowed."""
        if self._call and self._call[0].done():
            (call, resizes), self._call = self._call, None
            try:
                call.result()
            except CommandError:
                yield from ((resize, False) for resize in resizes)
            else:
                _note_in_journals([resize for resize in resizes if not resize.attempt.is_over])
                yield from ((resize, True) for resize in resizes)
        if self._waiting and self._call is None:
            change, resizes = self._waiting.popitem()
            ids = [resize.attempt.entry.slurm_id for resize in resizes]
            update = partial(self._slurm.resize, ids, *change)
            self._call = (self._background.start(update), resizes)


def _note_in_journals(resizes: list[Resize]) -> None:
    for resize in resizes:
        attempt, new = resize.attempt, resize.entry
        attempt.allocation.request = new.request
        attempt.entry = replace(
            attempt.entry, request=new.request, reason=new.reason, sizing=new.sizing
        )
    for journal in {resize.attempt.allocation.journal for resize in resizes}:
        journal.opened(
            [r.attempt.entry for r in resizes if r.attempt.allocation.journal is journal]
        )
