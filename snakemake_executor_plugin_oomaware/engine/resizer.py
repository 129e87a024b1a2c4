"""Changing the size of jobs that wait in SLURM's queue, so that they keep their turn."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from ..jobstep.spool import Ticket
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
    entry: JournalEntry  # the attempt's, with the new size and the number of this revision


class Resizer:
    """One call of scontrol at a time, for all jobs that go from one size to another."""

    def __init__(self, slurm: Slurm, background: Background) -> None:
        self._slurm, self._background = slurm, background
        self._waiting: dict[tuple[str | None, Request, Request], list[Resize]] = {}
        self._call: tuple[Future[None], list[Resize]] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._call)

    def add(self, resize: Resize, ticket: Ticket) -> bool:
        """False if SLURM can't change the job in place.

        The revised Ticket comes first, so that the job finds one for the size that it gets.
        """
        allocation, old, new = resize.attempt.allocation, resize.attempt.entry, resize.entry
        if allocation.pack or not (old.slurm_id and can_resize(old.request, new.request)):
            return False
        try:
            allocation.spool.revise(old.token, new.revision, ticket)
        except OSError:
            return False
        self._waiting.setdefault((old.cluster, old.request, new.request), []).append(resize)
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


def with_size(entry: JournalEntry, planned: JournalEntry, revision: int) -> JournalEntry:
    return replace(
        entry,
        request=planned.request,
        asked_mb=planned.asked_mb,
        reason=planned.reason,
        sizing=planned.sizing,
        revision=revision,
    )


def _note_in_journals(resizes: list[Resize]) -> None:
    attempts = [resize.attempt for resize in resizes]
    for attempt, resize in zip(attempts, resizes, strict=True):
        attempt.entry = with_size(attempt.entry, resize.entry, resize.entry.revision)
        attempt.allocation.request = resize.entry.request
    for journal in {attempt.allocation.journal for attempt in attempts}:
        journal.opened(a.entry for a in attempts if a.allocation.journal is journal)
