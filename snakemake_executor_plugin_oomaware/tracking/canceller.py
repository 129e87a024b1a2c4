"""Cancellations, batched, and repeated until SLURM has taken them."""

import shlex
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ..slurm.client import Slurm, on
from ..slurm.commands import CommandError
from .attempt import SlurmJob
from .background import Background, Backoff


class _Target(NamedTuple):
    cluster: str | None
    slurm_id: str
    name: str  # only without an id. scancel ANDs the two, so each name needs a call of its own


class Canceller:
    def __init__(self, slurm: Slurm, background: Background) -> None:
        self._slurm, self._background = slurm, background
        self._targets: set[_Target] = set()
        self._call: Future[set[_Target]] | None = None
        self._backoff = Backoff(first_s=5, longest_s=60)

    def add(self, job: SlurmJob) -> None:
        self._targets.add(_Target(job.cluster, job.slurm_id, "" if job.slurm_id else job.name))

    def step(self, now: float) -> None:
        if self._call and self._call.done():
            if self._collect():
                self._backoff.failed(now)
            else:
                self._backoff.reset()
        if self._call is None and now >= self._backoff.until:
            self._start()

    def flush(self) -> list[str]:
        """Try once more, and wait. Return the commands that would cancel what is left."""
        self._collect()
        self._start()
        self._collect()
        calls = [[*on(cluster), *ids] for cluster, ids in _ids(self._targets).items()]
        calls += [[*on(t.cluster), "--me", f"--name={t.name}"] for t in self._targets if t.name]
        return [shlex.join(["scancel", *call]) for call in calls]

    def _start(self) -> None:
        if self._targets:
            self._call = self._background.start(partial(_cancel, self._slurm, self._targets))
            self._targets = set()

    def _collect(self) -> bool:
        """True if the call has left something to cancel."""
        left, self._call = self._call.result() if self._call else set(), None
        self._targets |= left
        return bool(left)


def _cancel(slurm: Slurm, targets: set[_Target]) -> set[_Target]:
    """Return those that SLURM did not take."""
    left = set(targets)
    with suppress(CommandError):
        for cluster, ids in _ids(targets).items():
            slurm.cancel(ids, cluster)
            left -= {_Target(cluster, slurm_id, "") for slurm_id in ids}
        for target in sorted(left, key=str):
            slurm.cancel_named(target.name, target.cluster)
            left.remove(target)
    return left


def _ids(targets: set[_Target]) -> dict[str | None, list[str]]:
    ids: dict[str | None, list[str]] = {}
    for target in sorted(targets, key=lambda target: (target.cluster or "", target.slurm_id)):
        if target.slurm_id:
            ids.setdefault(target.cluster, []).append(target.slurm_id)
    return ids
