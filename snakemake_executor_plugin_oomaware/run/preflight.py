"""What is checked before anything is submitted."""

import shutil
from collections.abc import Callable

from ..adapter.job import read_ask
from ..adapter.workflow import WorkflowView
from ..config import Config
from ..errors import UsageError
from ..model import Request
from ..policy.resources import mistakes
from .sites import Sites

_SNAKEMAKES_DEFAULT_MB = 1000


def check(
    workflow: WorkflowView, config: Config, sites: Sites, warn: Callable[[str], None]
) -> None:
    if workflow.immediate_submit:
        raise UsageError(
            "The oomaware executor can't be used with --immediate-submit: Snakemake must keep "
            "running to resubmit a job that ran out of memory. Run it in tmux or in a small job."
        )
    for program in ("sbatch", "squeue", "scancel"):
        if not shutil.which(program):
            raise UsageError(f"{program} was not found on PATH: run this on a SLURM login node.")
    requests = {}
    for rule, resources in workflow.sample_resources():
        requests[rule] = config.complete(read_ask(resources, rule, resources).request)
        for mistake in mistakes(resources):
            warn(mistake)
        if resources.get("mem_mb_per_cpu") and resources.get("mem_mb") not in (
            None,
            0,
            _SNAKEMAKES_DEFAULT_MB,
        ):
            warn(
                f"Rule {rule} has both mem_mb and mem_mb_per_cpu. mem_mb_per_cpu counts, and "
                "mem_mb only once it has grown past that with `attempt`."
            )
    if not any(request.clusters for request in requests.values()):
        sites.placer(config.complete(Request())).check_names()
    for rule, request in requests.items():
        try:
            sites.placer(request).check(request)
        except UsageError as error:
            raise UsageError(f"Rule {rule}: {error}") from error
