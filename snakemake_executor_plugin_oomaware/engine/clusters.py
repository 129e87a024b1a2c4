"""Each cluster's limits, asked for once per run."""

import functools
import math
import re
import time
from collections.abc import Callable
from dataclasses import replace

from ..config.options import Config
from ..model.attempts import SlurmStatus
from ..model.cluster import Cluster
from ..model.request import Request
from ..policy.placement import pending
from ..policy.placement.placer import Placer
from ..slurm import hostlist
from ..slurm.commands import CommandError, Commands
from ..slurm.survey import survey
from ..slurm.values import State, number

_ASK_AGAIN_S = 300.0
# On 22.05, `scancel $SLURM_JOB_ID` in an array task does nothing. This release is known to obey.
_INVISIBLE_ARRAYS_SINCE = (24, 11)


class ClusterCache:
    def __init__(self, config: Config, commands: Commands, warn: Callable[[str], None]) -> None:
        self._config, self._commands, self._warn = config, commands, warn
        self._known: dict[str | None, tuple[Cluster, Placer, float]] = {}
        self._failed_nodes: dict[str, None] = {}  # in order of failure
        self._cached_objection = functools.lru_cache(maxsize=1024)(self._objection)

    def placer(self, request: Request) -> Placer:
        return self._look_up(request.clusters)[1]

    def complete(self, request: Request) -> Request:
        """A request as written, with what the run says for every job, in the site's form."""
        request = self._config.complete(request)
        return self.placer(request).shaped(request)

    def accepted(self, request: Request) -> None:
        """A job with this request has started."""
        self.placer(request).accepted(request)

    def doubt(self, request: Request) -> str:
        """Our own reading of why SLURM refused a request; "" if we have none."""
        return self.placer(request).doubt(request)

    def objection(self, request: Request, status: SlurmStatus) -> str:
        """Why a pending job can never start, if SLURM's reason and our reading agree on that."""
        if status.state != State.PENDING or status.reason in ("", "Priority", "Resources"):
            return ""
        return self._cached_objection(request, replace(status, slurm_id="", raw_id="", name=""))

    @property
    def home(self) -> Cluster:
        return self._look_up(self._config.default_clusters)[0]

    def array_limit(self, request: Request) -> int:
        cluster = self._look_up(request.clusters)[0]
        release = re.match(r"(\d+)\.(\d+)", cluster.version)
        too_old = release and (int(release[1]), int(release[2])) < _INVISIBLE_ARRAYS_SINCE
        if too_old and not self._config.settings.array_jobs:
            return 0
        limit = min(self._config.settings.array_limit, cluster.max_array_tasks)
        ignored = self._config.settings.ignore_site_limits
        return limit if ignored else min(limit, cluster.max_submit or limit)

    def polls_memory(self, request: Request) -> bool:
        """Whether SLURM itself kills a step that it finds above its memory."""
        return "overmemorykill" in self._look_up(request.clusters)[0].options("JobAcctGatherParams")

    def may_requeue_failures(self, request: Request) -> bool:
        """False if the site is known to requeue no job for its exit code."""
        cluster = self._look_up(request.clusters)[0]
        keys = ("RequeueExit", "RequeueExitHold")
        return any(key not in cluster.config or cluster.options(key) for key in keys)

    def avoid(self, nodes: str) -> None:
        self._failed_nodes |= dict.fromkeys(hostlist.expand(nodes))

    def exclude(self, request: Request) -> tuple[str, ...]:
        failed = list(self._failed_nodes)
        return self._config.exclude + (
            self.placer(request).avoidable(request, failed) if failed else ()
        )

    @property
    def has_accounting(self) -> bool:
        return self._config.settings.status_command != "squeue" and self.home.has_accounting

    @property
    def longest_poll_s(self) -> float:
        """Without accounting, an end that no poll saw is gone once the controller purges it."""
        kept_s = number(self.home.config.get("MinJobAge", "").partition(" ")[0])
        return max(5.0, kept_s / 2) if kept_s and not self.has_accounting else math.inf

    def _objection(self, request: Request, status: SlurmStatus) -> str:
        ignored = self._config.settings.ignore_site_limits
        cluster = Cluster() if ignored else self._look_up(request.clusters)[0]
        return pending.objection(cluster, request, status)

    def _look_up(self, clusters: str | None) -> tuple[Cluster, Placer]:
        known = self._known.get(clusters)
        if known is None or time.monotonic() >= known[2]:
            cluster, good_for_s = self._survey(clusters)
            placer = Placer(
                cluster,
                self._config.fallbacks,
                self._config.partitions,
                memory_as=self._config.memory_as,
                ignore_limits=self._config.settings.ignore_site_limits,
            )
            known = self._known[clusters] = (cluster, placer, time.monotonic() + good_for_s)
        return known[:2]

    def _survey(self, clusters: str | None) -> tuple[Cluster, float]:
        if clusters and ("," in clusters or clusters == "all"):
            return Cluster(), math.inf  # SLURM picks the cluster, so no one's limits hold
        try:
            return survey(self._commands, clusters), math.inf
        except CommandError as error:
            self._warn(f"Going on without knowing the cluster's limits ({error}).")
            return Cluster(), _ASK_AGAIN_S
