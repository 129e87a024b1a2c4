"""A Snakemake job or group, in our terms. It also undoes Snakemake's choices where we must."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from snakemake.io import is_flagged

from ..model.job import FAR_ATTEMPT, Declared, JobSpec, Resources
from ..model.request import Request
from ..policy.resources import read_declared
from . import digests, groups
from .grants import grant_for, with_grant
from .identity import identify, look_at
from .members import current_resources, keys_of, resources_at


class JobView:
    """Made on Snakemake's main thread, as it reads the DAG. After that any thread may use it."""

    def __init__(self, job: Any, complete: Callable[[Request], Request]) -> None:
        self.job = job
        self.members: list[Any] = list(job) if job.is_group() else [job]
        self.group: str | None = job.name if job.is_group() else None
        self._complete = complete
        self._resources = {job.attempt: [current_resources(member) for member in self.members]}
        self._asks: dict[int, Declared] = {}
        self.unneeded_temp = [str(path) for path in job.dag.get_unneeded_temp_files(job)]
        self.inputs, input_mb = look_at(job.input)
        self.identity = identify(job, self.members, input_mb)
        self.definitions = {
            key: digest
            for member, resources in zip(self.members, self.resources(1), strict=True)
            for digest in [digests.definition(member, None if self.group else resources)]
            for key in keys_of(member)
        }

    @cached_property
    def spec(self) -> JobSpec:
        far = max(FAR_ATTEMPT, self.retries)
        attempts = {*range(1, self.retries + 2), self.attempt, far, far + 1}
        return JobSpec(
            identity=self.identity,
            declared={attempt: self._declared(attempt) for attempt in sorted(attempts)},
            number=self.job.jobid,
            attempt=self.attempt,
            retries=self.retries,
            group=self.group,
            definitions=self.definitions,
            inputs=self.inputs,
            outputs=tuple(self.outputs),
            awaited_outputs=tuple(p for p in self.lasting_outputs() if p not in self.unneeded_temp),
            updates_in_place=self.updates_in_place,
            logs=tuple(self.logs),
            commands=tuple(self.commands()),
        )

    def _declared(self, attempt: int) -> Declared | str:
        try:
            return self.ask(attempt)
        except Exception as error:  # the Snakefile's own code, for an attempt that may never come
            return str(error)

    @property
    def retries(self) -> int:
        return int(self.job.restart_times or 0)

    @property
    def updates_in_place(self) -> bool:
        outputs = (path for member in self.members for path in member.output)
        return any(is_flagged(path, "update") for path in outputs)

    @property
    def attempt(self) -> int:
        return int(self.job.attempt)

    def continue_at(self, attempt: int) -> None:
        self.job.attempt = attempt

    def forbid_retry(self) -> None:
        """Snakemake retries any failure while attempts are left, so leave none."""
        self.job.attempt = max(self.attempt, self.retries + 1)

    def resources(self, attempt: int) -> list[Resources]:
        """Each member's, as the Snakefile has them."""
        if attempt not in self._resources:
            self._resources[attempt] = [resources_at(member, attempt) for member in self.members]
        return self._resources[attempt]

    def ask(self, attempt: int) -> Declared:
        if attempt not in self._asks:
            each = self._member_asks(attempt)
            ask = (
                groups.add_up(self.job, each, self.identity.rule) if self.group else each[self.job]
            )
            self._asks[attempt] = replace(ask, request=self._complete(ask.request))
        return self._asks[attempt]

    def try_ask(self, attempt: int) -> Declared | None:
        try:
            return self.ask(attempt)
        except Exception:  # the Snakefile's own code, called for an attempt that may never come
            return None

    def grants(self, attempt: int, request: Request) -> list[Resources]:
        """What each member is to see of the request."""
        whole, each = self.ask(attempt).request, self._member_asks(attempt)
        return [grant_for(ask.request, whole, request) for ask in each.values()]

    def show_grant(self, attempt: int, request: Request) -> None:
        """Make what Snakemake prints of the job, its command above all, what will run."""
        for member, grant in zip(self.members, self.grants(attempt, request), strict=True):
            if any(member.resources.get(name) != value for name, value in grant.items()):
                member._resources, member._params = with_grant(member.resources, grant), None

    @property
    def outputs(self) -> list[str]:
        return [str(path) for member in self.members for path in member.output]

    def disposable_outputs(self) -> list[str]:
        """Those that Snakemake itself would remove after a failure."""
        return self._local_outputs("update")

    def lasting_outputs(self) -> list[str]:
        """Those that the submit host must be able to see after a success."""
        return self._local_outputs("pipe", "service", "nodelocal", *["temp"] * bool(self.group))

    @property
    def logs(self) -> list[str]:
        return [str(path) for member in self.members for path in member.log]

    def commands(self) -> list[str]:
        return [member.shellcmd for member in self.members if member.rule.shellcmd]

    def _local_outputs(self, *but: str) -> list[str]:
        outputs = (path for member in self.members for path in member.output)
        return [
            str(path)
            for path in outputs
            if not path.is_storage and not any(is_flagged(path, flag) for flag in but)
        ]

    def _member_asks(self, attempt: int) -> dict[Any, Declared]:
        return {
            member: read_declared(now, member.rule.name, first)
            for member, now, first in zip(
                self.members, self.resources(attempt), self.resources(1), strict=True
            )
        }
