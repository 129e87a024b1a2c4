"""Cancellations, batched, and repeated until SLURM has taken them."""

import shlex

from ..slurm.client import Slurm, on
from ..slurm.commands import CommandError
from ..store.runs import JournalEntry
from .attempt import Backoff


class Canceller:
    def __init__(self, slurm: Slurm) -> None:
        self._slurm = slurm
        self._ids: dict[str | None, set[str]] = {}
        self._names: set[tuple[str, str | None]] = set()
        self._backoff = Backoff(first_s=5, longest_s=60)

    def add(self, slurm_id: str, cluster: str | None) -> None:
        self._ids.setdefault(cluster, set()).add(slurm_id)

    def add_entry(self, entry: JournalEntry) -> None:
        if entry.slurm_id:
            self.add(entry.slurm_id, entry.cluster)
        else:
            self._names.add((entry.name, entry.cluster))

    def step(self, now: float) -> None:
        if (self._ids or self._names) and now >= self._backoff.until:
            if self.flush():
                self._backoff.failed(now)
            else:
                self._backoff.succeeded()

    def flush(self) -> list[str]:
        """Try now. Return the commands that would cancel what is left."""
        try:
            for cluster, ids in list(self._ids.items()):
                self._slurm.cancel(ids, cluster)
                del self._ids[cluster]
            for name, clusters in list(self._names):
                self._slurm.cancel_named(name, clusters)
                self._names.remove((name, clusters))
        except CommandError:
            return self._by_hand()
        return []

    def _by_hand(self) -> list[str]:
        """scancel ANDs ids with a name, so each name needs a call of its own."""
        calls = [[*on(cluster), *sorted(ids)] for cluster, ids in self._ids.items()]
        calls += [[*on(cluster), "--me", f"--name={name}"] for name, cluster in self._names]
        return [shlex.join(["scancel", *call]) for call in calls]
