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
    workflow: WorkflowView, config: Config, clusters: ClusterCache, warn: Callable[[str], None]
) -> None:
    _check_surroundings(workflow)
    for rule in sorted((config.array_rules or set()) - workflow.rule_names):
        warn(f"--oomaware-array-jobs names {rule}, which is not a rule of this workflow.")
    requests = {}
    for rule, written in workflow.sample_resources():
        resources = config.sbatch_options.apply(written, rule)
        requests[rule] = clusters.complete(read_declared(resources, rule, resources).request)
        for mistake in mistakes(resources, rule):
            warn(mistake)
    if all(request.clusters == config.default_clusters for request in requests.values()):
        clusters.placer(clusters.complete(Request())).check_fallbacks()
    for rule, request in requests.items():
        placer = clusters.placer(request)
        if unknown := placer.unknown_partition(request):
            warn(f"Rule {rule} may be refused by SLURM: {unknown}.")
        if mistake := _clock_as_runtime(request, placer):
            warn(f"Rule {rule} may be refused by SLURM: {mistake}.")


def _check_surroundings(workflow: WorkflowView) -> None:
    if workflow.immediate_submit:
        raise UsageError(
            "The oomaware executor can't be used with --immediate-submit: Snakemake must keep "
            "running to resubmit a job that ran out of memory. Run it in tmux or in a small job."
        )
    for program in ("sbatch", "squeue", "scancel"):
        if not shutil.which(program):
            raise UsageError(f"{program} was not found on PATH: run this on a SLURM login node.")


def _clock_as_runtime(request: Request, placer: Placer) -> str:
    """A runtime that fits the cluster only as seconds was most likely written as a clock."""
    minutes = request.runtime or 0
    clock = as_unquoted_clock(str(minutes))
    meant = replace(request, runtime=minutes // 60)
    if not (clock and placer.place(request).obstacle) or placer.place(meant).obstacle:
        return ""
    return (
        f"{placer.place(request).obstacle}. If a profile says {clock}, YAML has turned that into "
        f"seconds: write {meant.runtime}m"
    )
