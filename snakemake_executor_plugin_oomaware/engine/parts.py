"""What a run is made of."""

from dataclasses import dataclass
from typing import Any, Protocol

from ..adapter.workflow import WorkflowView
from ..config.options import Config
from ..slurm.client import Slurm
from ..store.logs import Logs
from ..store.runs import Journal
from .narrator import Narrator
from .planner import Planner
from .sites import Sites


class Host(Protocol):
    """The executor, as the run sees it."""

    workflow: Any
    logger: Any

    def printjob(self, job: Any) -> None: ...
    def job_submitted(self, job: Any, slurm_id: str) -> None: ...
    def job_succeeded(self, job: Any) -> None: ...
    def job_failed(self, job: Any, message: str, slurm_id: str = "", log: str = "") -> None: ...
    def crashed(self, error: Exception) -> None: ...


@dataclass(frozen=True)
class Parts:
    host: Host
    workflow: WorkflowView
    config: Config
    sites: Sites
    planner: Planner
    narrator: Narrator
    logs: Logs
    slurm: Slurm
    journal: Journal
