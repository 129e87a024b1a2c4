"""A Snakemake job or group, in our terms. It also undoes Snakemake's choices where we must."""

import os
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from snakemake.common.tbdstring import TBDString
from snakemake.io import is_flagged
from snakemake.resources import GroupResources

from ..model import Identity, Request
from ..policy.resources import Ask, Guard, Resources, read_guard, read_levers, read_request
from ..policy.tool_errors import Signs
from . import digests
from .grants import grant_for, with_grant


class JobView:
    """Made on Snakemake's main thread, as it reads the DAG. After that any thread may use it."""

    def __init__(self, job: Any, complete: Callable[[Request], Request]) -> None:
        self.job = job
        self.members: list[Any] = list(job) if job.is_group() else [job]
        self.group: str | None = job.name if job.is_group() else None
        self._complete = complete
        self._resources = {job.attempt: [known(member.resources) for member in self.members]}
        self._asks: dict[int, Ask] = {}
        self.unneeded_temp = [str(path) for path in job.dag.get_unneeded_temp_files(job)]
        self.inputs, input_mb = _look_at(job.input)
        self.identity = self._identify(input_mb)
        self.definitions = {
            key: digest
            for member, resources in zip(self.members, self.resources(1), strict=True)
            for digest in [digests.definition(member, None if self.group else resources)]
            for key in keys_of(member)
        }

    @property
    def retries(self) -> int:
        return int(self.job.restart_times or 0)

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
            self._resources[attempt] = [evaluate(member, attempt) for member in self.members]
        return self._resources[attempt]

    def ask(self, attempt: int) -> Ask:
        if attempt not in self._asks:
            each = self._member_asks(attempt)
            ask = self._sum(each, attempt) if self.group else each[0]
            self._asks[attempt] = replace(ask, request=self._complete(ask.request))
        return self._asks[attempt]

    def try_ask(self, attempt: int) -> Ask | None:
        try:
            return self.ask(attempt)
        except Exception:  # the Snakefile's own code, called for an attempt that may never come
            return None

    def grants(self, attempt: int, request: Request) -> list[Resources]:
        """What each member is to see of the request."""
        whole = self.ask(attempt).request
        return [grant_for(ask.request, whole, request) for ask in self._member_asks(attempt)]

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

    def _identify(self, input_mb: float | None) -> Identity:
        rules = {member.rule.name: member.rule for member in self.members}
        values: dict[str, set[str]] = {}
        for member in self.members:
            for name, value in member.wildcards_dict.items():
                values.setdefault(name, set()).add(str(value))
        order = sorted(values) if self.group else self.job.wildcards.keys()
        return Identity(
            rule="+".join(sorted(rules)),
            wildcards={name: "+".join(sorted(values[name])) for name in order},
            code=digests.digest([digests.code(rules[name]) for name in sorted(rules)]),
            input_mb=input_mb,
        )

    def _member_asks(self, attempt: int) -> list[Ask]:
        return [
            read_ask(now, member.rule.name, first)
            for member, now, first in zip(
                self.members, self.resources(attempt), self.resources(1), strict=True
            )
        ]

    def _sum(self, asks: list[Ask], attempt: int) -> Ask:
        """Let Snakemake add up the group, once each member's memory is per node."""
        stand_ins = {}
        for member, resources, ask in zip(self.members, self.resources(attempt), asks, strict=True):
            summed = dict(read_levers(resources))
            summed |= {name: str(summed[name]) for name in _NAMES_NOT_AMOUNTS & summed.keys()}
            amounts = {"mem_mb": ask.request.node_mem_mb, "runtime": ask.request.runtime}
            summed |= {name: amount for name, amount in amounts.items() if amount}
            stand_ins[member] = SimpleNamespace(resources=summed, pipe_group=member.pipe_group)
        levels = [[stand_ins[member] for member in level] for level in self.job.toposorted]
        total = GroupResources.basic_layered(levels, self.job.global_resources, run_local=False)
        guards = [ask.guard for ask in asks]
        ceilings = [guard.max_mem_mb for guard in guards if guard.max_mem_mb]
        guard = Guard(
            ignore=all(guard.ignore for guard in guards),
            max_mem_mb=_group_ceiling(asks, total.get("mem_mb")) if ceilings else None,
            signs=sum((guard.signs for guard in guards), Signs()),
        )
        return Ask(read_request(total, self.identity.rule), guard, read_levers(total))


_NAMES_NOT_AMOUNTS = {"slurm_account", "slurm_partition", "qos", "constraint", "gpu_model"}


def read_ask(resources: Resources, rule: str, first: Resources) -> Ask:
    first_mem_mb = first.get("mem_mb")
    request = read_request(resources, rule, first_mem_mb if isinstance(first_mem_mb, int) else None)
    return Ask(request, read_guard(resources, rule), read_levers(resources))


def evaluate(member: Any, attempt: int) -> Resources:
    rule, wildcards = member.rule, member.wildcards_dict
    return known(
        rule.expand_resources(wildcards, member.input, attempt, skip_evaluation={"tmpdir"})
    )


def known(resources: Any) -> Resources:
    """Without the values that wait for an input that does not exist yet."""
    return {name: value for name, value in resources.items() if not isinstance(value, TBDString)}


def keys_of(member: Any) -> list[str]:
    """What two copies of this job would fight over."""
    name = f"{member.rule.name}:{sorted(member.wildcards_dict.items())}"
    return [str(path) for path in member.output] or [name]


def _group_ceiling(asks: list[Ask], total_mb: int | None) -> int | None:
    """Members grow in step, so the group is at its ceiling when the first of them is."""
    return min(
        ask.guard.max_mem_mb * (total_mb or 1) // (ask.request.node_mem_mb or total_mb or 1)
        for ask in asks
        if ask.guard.max_mem_mb
    )


def _look_at(paths: Any) -> tuple[dict[str, float], float | None]:
    """When each input was changed, and their size in all if each can be seen from here."""
    mtimes, size, complete = {}, 0, bool(paths)
    for path in paths:
        try:
            stat = os.stat(path)
        except OSError:
            complete = False
            continue
        mtimes[str(path)] = 0.0 if path.is_storage else stat.st_mtime
        size += stat.st_size
    return mtimes, size / (1 << 20) if complete else None
