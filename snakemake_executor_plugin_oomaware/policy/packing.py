"""Which jobs may share an allocation."""

from ..model.job import JobSpec, OomOptions
from ..model.request import Request

_LEAST_S = 0.5
# These are about the SLURM job as a whole, and would not reach each job in a pack.
_PER_ALLOCATION = ("--mail", "--signal", "--time-min", "--deadline")


def time_in_pack(
    job: JobSpec, oom: OomOptions, request: Request, usual_s: float | None, pack_minutes: int
) -> float | None:
    """The seconds to book for the job in a pack of this length; None if it is to run alone.

    A job is short by its history, `usual_s`, or else by its time limit. Two must fit.
    """
    has_siblings = bool(job.identity.wildcards) and not job.group
    plain = not (request.mpi or request.may_span_nodes or job.updates_in_place)
    if not (oom.pack and has_siblings and plain):
        return None
    if any(word.startswith(_PER_ALLOCATION) for word in request.extra):
        return None
    seconds = 60.0 * (request.runtime or pack_minutes) if usual_s is None else usual_s
    return max(seconds, _LEAST_S) if 2 * seconds <= 60 * pack_minutes else None
