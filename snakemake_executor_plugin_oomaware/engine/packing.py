"""Which jobs may be packed, and which packs they fit."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

from ..model.job import JobSpec, Request
from ..site.placer import Placer
from ..sizing.evidence import MEMORY
from ..sizing.plans import Plan

MOST_SPARE_MEMORY = 0.25  # of what a job asks for
SHORT_S = 4.0  # jobs that book no more may be lined up
_LEAST_BOOKED_S = 0.5
_LEAST_LINE_S = 2.0
_ACTS_ON_OWN_JOB = re.compile(r"\b(scancel|scontrol +(?!show)).*SLURM_JOB_?ID")
# These are about the SLURM job as a whole, and would not reach each job in a pack.
_PER_ALLOCATION = ("--mail", "--signal", "--time-min", "--deadline")


class Need(NamedTuple):
    """What a job needs of a pack."""

    request: Request  # of a pack that is made for it
    most_mb: float  # the memory of the largest pack that it may take
    seconds: float
    is_guess: bool  # it has neither a runtime nor a history

    def is_met_by(self, mem_mb: int | None) -> bool:
        asked_mb = self.request.node_mem_mb
        return asked_mb <= mem_mb <= self.most_mb if asked_mb and mem_mb else asked_mb == mem_mb


def need_of(plan: Plan, usual_s: float | None, minutes: int) -> Need:
    request = plan.request
    most_mb = (request.node_mem_mb or 0) * (1 + MOST_SPARE_MEMORY)
    return Need(
        replace(request, runtime=minutes, extra=(*request.extra, "--no-requeue")),
        most_mb=max(request.node_mem_mb or 0, min(most_mb, plan.ceilings.get(MEMORY, math.inf))),
        seconds=time_to_book(request.runtime, usual_s, minutes),
        is_guess=not (request.runtime or usual_s),
    )


def shape_of(request: Request) -> Request:
    """All that SLURM is told, but for memory and time. Jobs share a pack only if it is equal."""
    return replace(request, node_mem_mb=None, runtime=None, threads=1, mpi_tasks=None)


def in_pack_of(mem_mb: int | None, plan: Plan) -> Plan:
    """The plan with the memory that the job really has in such a pack."""
    if mem_mb == plan.request.node_mem_mb:
        return plan
    reason = "; ".join(filter(None, (plan.reason, "it joined a pack of that size")))
    return replace(plan, request=replace(plan.request, node_mem_mb=mem_mb), reason=reason)


def longest_line_s(lines: int) -> float:
    """How much may be booked in each of this many lines of short jobs.

    Each SLURM job takes a moment to start. So the more there are, the less another one helps.
    """
    return max(_LEAST_LINE_S, lines)


def acts_on_own_job(job: JobSpec) -> bool:
    return any(map(_ACTS_ON_OWN_JOB.search, job.commands))


def pack_minutes(wanted: int, request: Request, placer: Placer) -> int:
    """The time limit of a pack for this request. A pack is no reason to change partition."""
    minutes, own = wanted, request.runtime or 0
    while minutes > own:
        longest = placer.place(replace(request, runtime=minutes), request).request
        if longest.partition == request.partition:
            return min(minutes, longest.runtime or minutes)
        minutes //= 2
    return min(wanted, own)


def why_alone(job: JobSpec, plan: Plan, usual_s: float | None, minutes: int) -> str | None:
    """Why the job gets a SLURM job of its own; None if it may go into a pack of `minutes`.

    `usual_s` is its run time according to history.
    """
    request = plan.request
    whole = [word.partition("=")[0] for word in request.extra if word.startswith(_PER_ALLOCATION)]
    obstacles = {
        "it has oom_pack=0": not plan.declared.oom.pack,
        "it is a group": bool(job.group),
        "it is an MPI job": request.mpi,
        "it may span nodes": request.may_span_nodes,
        "it has an update() output": job.updates_in_place,
        "it has retries: 0, and a pack may have to run it again": not job.reruns_freely,
        "its command acts on its own SLURM job": acts_on_own_job(job),
        f"SLURM would apply {', '.join(whole)} to the whole pack": bool(whole),
        f"it may take too long for a pack of {minutes} min": (
            time_to_book(request.runtime, usual_s, minutes) >= 60 * minutes
        ),
    }
    return next((why for why, holds in obstacles.items() if holds), None)


def time_to_book(runtime: int | None, usual_s: float | None, minutes: int) -> float:
    """The seconds that a pack of `minutes` must have left for a job.

    That is twice its usual time or its own limit, whichever is less. With neither, it is a guess.
    """
    bounds = (usual_s and 2 * usual_s, runtime and 60 * runtime)
    return max(_LEAST_BOOKED_S, min(filter(None, bounds), default=60 * minutes / 2))
