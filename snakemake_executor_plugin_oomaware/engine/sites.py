"""Each cluster's limits, asked for once per run."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from ..config.options import Config
from ..model.cluster import Cluster
from ..model.request import Request
from ..policy.placement.placer import Placer
from ..slurm import hostlist
from ..slurm.commands import CommandError, Commands
from ..slurm.survey import survey
from ..tracking.moves import Timing

_ASK_AGAIN_S = 300.0


class Sites:
    def __init__(self, config: Config, commands: Commands, warn: Callable[[str], None]) -> None:
        self._config, self._commands, self._warn = config, commands, warn
        self._lock = threading.Lock()
        self._known: dict[str | None, tuple[Cluster, Placer, float]] = {}
        self._failed_nodes: dict[str, None] = {}  # in order of failure

    def placer(self, request: Request) -> Placer:
        return self._look_up(request.clusters)[1]

    @property
    def home(self) -> Cluster:
        return self._look_up(self._config.default_clusters)[0]

    def array_limit(self, request: Request) -> int:
        site = self._look_up(request.clusters)[0]
        limit = min(self._config.settings.array_limit, site.max_array_tasks)
        return min(limit, site.max_submit or limit)

    def avoid(self, nodes: str) -> None:
        self._failed_nodes |= dict.fromkeys(hostlist.expand(nodes))

    def exclude(self, request: Request) -> tuple[str, ...]:
        failed = list(self._failed_nodes)
        return self._config.exclude + (
            self.placer(request).avoidable(request, failed) if failed else ()
        )

    @property
    def has_accounting(self) -> bool:
        if self._config.settings.status_command == "squeue":
            return False
        stores = self.home.options("AccountingStorageType") - {"accounting_storage/none"}
        return bool(stores or not self.home.config)

    @property
    def timing(self) -> Timing:
        """Without accounting, an end that no poll saw is gone once the controller purges it."""
        timing = self._config.timing
        kept_s = self.home.config.get("MinJobAge", "").partition(" ")[0]
        if self.has_accounting or not kept_s.isdecimal() or kept_s == "0":
            return timing
        return replace(timing, poll=min(timing.poll, max(5.0, int(kept_s) / 2)))

    def _look_up(self, clusters: str | None) -> tuple[Cluster, Placer]:
        with self._lock:
            known = self._known.get(clusters)
            if known is None or time.monotonic() >= known[2]:
                site, good_for_s = self._survey(clusters)
                placer = Placer(site, self._config.fallbacks, self._config.partitions)
                known = self._known[clusters] = (site, placer, time.monotonic() + good_for_s)
            return known[:2]

    def _survey(self, clusters: str | None) -> tuple[Cluster, float]:
        if clusters and ("," in clusters or clusters == "all"):
            return Cluster(), float("inf")  # SLURM picks the cluster, so no one's limits hold
        try:
            return survey(self._commands, clusters), float("inf")
        except CommandError as error:
            self._warn(f"Going on without knowing the cluster's limits ({error}).")
            return Cluster(), _ASK_AGAIN_S
