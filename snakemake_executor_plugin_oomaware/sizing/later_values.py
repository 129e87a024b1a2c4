"""Which jobs start with the threads and other resources of a later attempt."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..model.attempts import AttemptRecord, Cause, Identity, Sizing
from ..model.job import Definition, JobSpec, Request


def definition_of(job: JobSpec) -> str:
    """A digest of the job's command, files, params and first resources."""
    members = sorted(Definition.parse(text).ordered for text in job.definitions.values())
    others = sorted(first.other_resources.items()) if (first := job.at(1)) else []
    return hashlib.sha256(repr((members, others)).encode()).hexdigest()[:16]


class _Setup(NamedTuple):
    """What a job ran with at its first attempt."""

    definition: str
    code: str
    input_mb: float | None
    mem_mb: int | None
    runtime: int | None
    cpus: int | None

    @classmethod
    def recorded(cls, record: AttemptRecord, sizing: Sizing) -> Self:
        sizes = record.asked_mb, sizing.asked_runtime, sizing.asked_cpus
        return cls(sizing.definition, record.job.code, record.job.input_mb, *sizes)

    @classmethod
    def wanted(cls, job: JobSpec, request: Request) -> Self:
        sizes = request.node_mem_mb, request.runtime, request.node_cpus
        return cls(definition_of(job), job.identity.code, job.identity.input_mb, *sizes)


@dataclass(slots=True)
class _Tries:
    """A job's attempts since it last ran out with the values of attempt 1."""

    setup: _Setup
    began: float
    ran_out_up_to: int = 1  # it has run out with the values of this attempt and all before it
    passed_with: int = 1


class LaterValues:
    """Learns which jobs need the threads or other resources of a later attempt.

    Give it this project's own records, oldest first.
    """

    def __init__(self) -> None:
        self._tries: dict[tuple[str, frozenset[tuple[str, str]]], _Tries] = {}

    def observe(self, record: AttemptRecord) -> None:
        if not (sizing := record.sizing):
            return
        key, values_of = _job_key(record.job), sizing.values_of or record.attempt
        ran_out = _ran_out_by_itself(record, sizing)
        if ran_out and values_of == 1:
            self._tries[key] = _Tries(_Setup.recorded(record, sizing), record.submitted)
        elif (tries := self._tries.get(key)) and tries.setup.code == record.job.code:
            if ran_out and values_of == tries.ran_out_up_to + 1:
                tries.ran_out_up_to = values_of
            elif record.outcome is Cause.SUCCESS:
                tries.passed_with = values_of

    def attempt_for(self, job: JobSpec, first: Request) -> int:
        """The attempt whose values the job may start with. `first` is attempt 1's request."""
        tries = self._tries.get(_job_key(job.identity))
        if tries is None or tries.setup != _Setup.wanted(job, first):
            return 1
        if any(changed > tries.began for changed in job.inputs.values()):
            return 1
        return min(tries.passed_with, tries.ran_out_up_to + 1)


def _ran_out_by_itself(record: AttemptRecord, sizing: Sizing) -> bool:
    """Whether it ran out in the rule's own work, at a size that we had not lowered."""
    if sizing.lowered or record.loading:
        return False
    timed_out = record.outcome is Cause.TIMEOUT and not sizing.lowered_runtime
    return timed_out or record.outcome is Cause.OOM


def _job_key(job: Identity) -> tuple[str, frozenset[tuple[str, str]]]:
    return job.rule, frozenset(job.wildcards.items())
