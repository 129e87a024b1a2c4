"""What is checked before anything is submitted."""

import shutil
from collections.abc import Callable
from dataclasses import replace

from ..adapter.workflow import WorkflowView
from ..config.options import Config
from ..errors import UsageError
from ..model.request import Request
from ..policy.mistakes import mistakes
from ..policy.placement.placer import Placer
from ..policy.resources import read_declared
from ..units import as_unquoted_clock
from .clusters import ClusterCache


def check(
    workflow: WorkflowView, config: Config, sites: ClusterCache, warn: Callable[[str], None]
) -> None:
    _check_surroundings(workflow)
    for rule in sorted((config.array_rules or set()) - workflow.rule_names):
        warn(f"--oomaware-array-jobs names {rule}, which is not a rule of this workflow.")
    requests = {}
    for rule, resources in workflow.sample_resources():
        requests[rule] = config.complete(read_declared(resources, rule, resources).request)
        for mistake in mistakes(resources, rule):
            warn(mistake)
    if all(request.clusters == config.default_clusters for request in requests.values()):
        sites.placer(config.complete(Request())).check_names()
    for rule, request in requests.items():
        placer = sites.placer(request)
        try:
            placer.check(request)
            _check_runtime(request, placer)
        except UsageError as error:
            raise UsageError(f"Rule {rule}: {error}") from error


def _check_surroundings(workflow: WorkflowView) -> None:
    if workflow.immediate_submit:
        raise UsageError(
            "The oomaware executor can't be used with --immediate-submit: Snakemake must keep "
            "running to resubmit a job that ran out of memory. Run it in tmux or in a small job."
        )
    for program in ("sbatch", "squeue", "scancel"):
        if not shutil.which(program):
            raise UsageError(f"{program} was not found on PATH: run this on a SLURM login node.")


def _check_runtime(request: Request, placer: Placer) -> None:
    """A runtime that fits the cluster only as seconds was most likely written as a clock."""
    minutes = request.runtime or 0
    clock = as_unquoted_clock(str(minutes))
    if not (clock and placer.place(request).obstacle):
        return
    meant = minutes // 60
    if not placer.place(replace(request, runtime=meant)).obstacle:
        raise UsageError(
            f"bad resource runtime={minutes}: {placer.place(request).obstacle}. If a profile says "
            f"{clock}, YAML has turned that into seconds: write {meant}m."
        )
