"""What `fit` would give recorded jobs if they ran again. The planner of a run is asked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..model.attempts import AttemptRecord, Identity, Sizing
from ..model.cluster import Cluster
from ..model.job import Declared, JobSpec, LaunchKind, Request
from ..site.placer import Placer
from .evidence import RESOURCES, Bounds, Resource, asked_cpus
from .learning import Learner
from .planner import Planner
from .plans import Ceiling, Plan, SizingOptions

_AMPLE = 10**9  # stands for a Snakefile's value that no record tells


@dataclass(frozen=True, slots=True)
class Fitted:
    """One resource of one job. A size of 0 is unknown."""

    written: int  # the Snakefile's value, or the site's default
    size: int
    bounds: Bounds | None  # what the job has shown itself


class Hindsight:
    """Sizes the jobs of one rule. Its `latest` record stands for the Snakefile."""

    def __init__(
        self, records: Sequence[AttemptRecord], latest: AttemptRecord, launch: LaunchKind
    ) -> None:
        self._code, self._launch = latest.job.code, launch
        self._learner, placer = Learner(), Placer(Cluster())
        self._planner = Planner(
            _options(latest.sizing or Sizing()), self._learner, lambda _: placer
        )
        for record in records:
            self._planner.observe(record)

    def again(self, attempts: Sequence[AttemptRecord]) -> dict[Resource, Fitted]:
        """The sizes of the job that made these attempts."""
        return self._fit(attempts[-1].job, attempts)

    def another(self, attempts: Sequence[AttemptRecord]) -> dict[Resource, Fitted]:
        """The sizes of a new job that is like the one that made these attempts."""
        return self._fit(replace(attempts[-1].job, wildcards={"": ""}), attempts)

    def _fit(self, job: Identity, attempts: Sequence[AttemptRecord]) -> dict[Resource, Fitted]:
        job = replace(job, code=self._code)
        first = next(filter(_has_first_values, reversed(attempts)), attempts[0])
        request = Request()
        for each in RESOURCES:
            request = each.put(request, self._written(job, first, each))
        plan = self._planner.first(JobSpec(job, {1: Declared(request)}, launch=self._launch), 1)
        assert isinstance(plan, Plan)
        return {
            each: Fitted(
                written=_known(each.of(request)),
                size=_known(each.of(plan.request)),
                bounds=self._learner.about(job, each, self._launch).own,
            )
            for each in RESOURCES
        }

    def _written(self, job: Identity, record: AttemptRecord, resource: Resource) -> int:
        if record.imported:
            return _AMPLE
        default = self._learner.about(job, resource).default(asked_cpus(record), None)
        known = default or (None if resource.was_lowered(record) else resource.granted(record))
        return Bounds.of(record, resource).asked or known or _AMPLE


def _options(sizing: Sizing) -> SizingOptions:
    def ceilings(amount: int | None) -> tuple[Ceiling, ...]:
        return (Ceiling(amount, "a run"),) if amount else ()

    return SizingOptions(
        learn="raise" if sizing.fixed_mem else "fit",
        fit_runtime=not sizing.fixed_runtime,
        mem_ceilings=ceilings(sizing.max_mem_mb),
        runtime_ceilings=ceilings(sizing.max_runtime),
    )


def _has_first_values(record: AttemptRecord) -> bool:
    return record.attempt == 1 and not (record.sizing and record.sizing.values_of)


def _known(size: int | None) -> int:
    return size if size and size != _AMPLE else 0
