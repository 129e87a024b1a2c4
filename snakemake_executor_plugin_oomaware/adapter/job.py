"""A Snakemake job or group, in our terms. It also undoes Snakemake's choices where we must."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from snakemake.common.tbdstring import TBDString
from snakemake.io import is_flagged

from ..model.attempts import Identity
from ..model.job import FAR_ATTEMPT, Declared, JobSpec, Resources
from ..model.request import Request
from ..policy.resources import read_declared
from . import digests, groups
from .grants import grant_for, with_grant


class JobView:
    """Made on Snakemake's main thread, as it reads the DAG. After that any thread may use it."""

    def __init__(self, job: Any, complete: Callable[[Request], Request]) -> None:
        self.job = job
        self.members: list[Any] = list(job) if job.is_group() else [job]
        self.group: str | None = job.name if job.is_group() else None
        self._complete = complete
        self._resources = {job.attempt: [_known(member.resources) for member in self.members]}
        self._asks: dict[int, Declared] = {}
        self.unneeded_temp = [str(path) for path in job.dag.get_unneeded_temp_files(job)]
        self.inputs, input_mb = _look_at(job.input)
        self.identity = _identify(job, self.members, input_mb)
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


def resources_at(member: Any, attempt: int) -> Resources:
    """Call the Snakefile's functions for any attempt, and leave the job as it is."""
    rule, wildcards = member.rule, member.wildcards_dict
    return _known(
        rule.expand_resources(wildcards, member.input, attempt, skip_evaluation={"tmpdir"})
    )


def keys_of(member: Any) -> list[str]:
    """What two copies of this job would fight over."""
    name = f"{member.rule.name}:{sorted(member.wildcards_dict.items())}"
    return [str(path) for path in member.output] or [name]


def _known(resources: Any) -> Resources:
    """Without the values that wait for an input that does not exist yet."""
    return {name: value for name, value in resources.items() if not isinstance(value, TBDString)}


def _identify(job: Any, members: Sequence[Any], input_mb: float | None) -> Identity:
    rules = {member.rule.name: member.rule for member in members}
    values: dict[str, set[str]] = {}
    for member in members:
        for name, value in member.wildcards_dict.items():
            values.setdefault(name, set()).add(str(value))
    order = sorted(values) if job.is_group() else job.wildcards.keys()
    return Identity(
        rule="+".join(sorted(rules)),
        wildcards={name: "+".join(sorted(values[name])) for name in order},
        code=digests.digest([digests.code(rules[name]) for name in sorted(rules)]),
        input_mb=input_mb,
    )


def _look_at(inputs: Collection[Any]) -> tuple[dict[str, float], float | None]:
    """When each input was changed, and their size in MB if each can be seen from here."""
    mtimes, size, complete = {}, 0, bool(inputs)
    for path in inputs:
        try:
            stat = os.stat(path)
        except OSError:
            complete = False
            continue
        mtimes[str(path)] = 0.0 if path.is_storage else stat.st_mtime
        size += stat.st_size
    return mtimes, size / (1 << 20) if complete else None
