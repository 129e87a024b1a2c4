"""A Snakemake job or group, in our terms. It also undoes Snakemake's choices where we must."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from stat import S_ISDIR
from typing import Any

from snakemake_interface_executor_plugins.settings import SharedFSUsage

from ..errors import UsageError
from ..jobstep import nfs
from ..jobstep.backups import Backup
from ..model.attempts import Identity
from ..model.job import (
    FAR_ATTEMPT,
    Declared,
    JobSpec,
    LaunchKind,
    OomOptions,
    Request,
    Resources,
    Retries,
)
from ..site.resources import read_declared, read_request
from ..site.sbatch_options import NO_OPTIONS, SbatchOptions
from .definitions import definition
from .direct_jobs import DirectLauncher
from .job_files import (
    backups,
    guard_updates,
    keys_of,
    local_outputs,
    protected_outputs,
    recover_updates,
    updates,
)
from .launch import grant_for, with_grant
from .private import cached, log_warning, marker_files, with_values
from .retries import allow_retries, retries_of
from .rules import (
    add_up_group,
    code_digest,
    depends_on_attempt,
    digest,
    known_resources,
    members_of,
    resources_at,
    set_resources,
)


class JobView:
    """Made once, when Snakemake first hands the job over, and used only on Snakemake's thread."""

    def __init__(
        self,
        job: Any,
        complete: Callable[[Request], Request],
        options: SbatchOptions = NO_OPTIONS,
        direct: DirectLauncher | None = None,
        oom_retries: int = 0,
        *,
        will_run: bool = True,
    ) -> None:
        self.job = job
        self.members = members_of(job)
        self.group: str | None = job.name if job.is_group() else None
        # The job would refuse them too, but then Snakemake removes the failed job's outputs.
        if will_run and (protected := protected_outputs(job)):
            raise UsageError(
                f"Rule {rule_of(job)} would replace write-protected files: {', '.join(protected)}. "
                "Remove them, or make them writable."
            )
        self._complete, self._options = complete, options
        self._varies = any(depends_on_attempt(member.rule) for member in self.members)
        self._shown = [member.resources for member in self.members]
        self._written = {int(job.attempt) if self._varies else 1: self._shown}
        self._backups: dict[Any, list[Backup]] = {}  # by member
        self._done: list[Any] = []
        self.spec = self._describe(direct, retries_of(job, oom_retries))
        if will_run and self.spec.updates_in_place:
            self._backups = {member: backups(member) for member in self.members}
            guard_updates(job, self.members, self._keep_updates, self.restore_updates)

    def resources(self, attempt: int) -> list[Resources]:
        """Each member's resources, as the Snakefile has them."""
        return [known_resources(each) for each in self._as_written(attempt)]

    def grant(self, attempt: int, request: Request) -> list[dict[str, int | str]]:
        """Each member's share of the request. From now on its command and params follow that."""
        asked = (self.spec.at(attempt) or self._declared(attempt)).request
        own = [each.request for each in self._each_declared(attempt)] if self.group else [asked]
        rows = zip(own, self._totals(attempt), strict=True)
        grants = (total | grant_for(member, asked, request) for member, total in rows)
        written = zip(self.resources(attempt), grants, strict=True)
        shares = [{**grant, **self._options.own_grant(each, grant)} for each, grant in written]
        self._show(attempt, shares)
        return shares

    def retry_as(self, attempt: int) -> None:
        """Have Snakemake hand the failed job back as this attempt, whatever its `retries`."""
        for member in self.members:
            allow_retries(member.rule, attempt - 1)
        self._count(attempt - 1)

    def forbid_retry(self) -> None:
        """Snakemake retries any failure while attempts are left, so leave none."""
        self._count(max(self.job.attempt, (self.job.restart_times or 0) + 1))

    def leave_out(self, done: Collection[str]) -> list[Any]:
        """The members that are to run, if an earlier run has made what `done` names."""
        self._done = [m for m in self.members if any(key in done for key in keys_of(m))]
        return [member for member in self.members if member not in self._done]

    def backups(self) -> list[Backup]:
        """Those of the members that are to run."""
        return [b for member, own in self._backups.items() if member not in self._done for b in own]

    def renew_records(self) -> None:
        """Let Snakemake see that the job has cleared its markers and written its metadata."""
        markers = (path for member in self.members for path in marker_files(member))
        nfs.renew([*markers, f"{self.job.dag.workflow.persistence.path}/metadata"])

    def recover_updates(self) -> None:
        for member, own in self._backups.items():
            recover_updates(member, () if member in self._done else own)

    def restore_updates(self) -> bool:
        """Undo an attempt, if its companion has not. True if all is now as before the attempt."""
        self._done = []  # Snakemake removes the outputs of every member
        as_before = True
        for backup in self.backups():
            as_before &= not backup.succeeded  # such a job has written metadata
            try:
                log_warning(backup.restore())
            except OSError as error:
                log_warning(f"{backup.path} could not be restored from {backup.copy}: {error}")
                as_before = False
        return as_before

    def _count(self, attempt: int) -> None:
        """Set Snakemake's count. The job goes on showing the grant that it had last."""
        self.job.attempt = attempt
        for member, shown in zip(self.members, self._shown, strict=True):
            set_resources(member, shown, changed=False)

    def _describe(self, direct: DirectLauncher | None, retries: Retries) -> JobSpec:
        job, members = self.job, self.members
        inputs, input_mb = look_at(job.input)
        self._identity = _identify(job, members, input_mb)
        attempt = int(job.attempt)
        declared = self._by_attempt(attempt, retries.after_oom)
        with suppress(UsageError):  # `declared` tells of a bad resource
            self._show(attempt, self._totals(attempt))
        wanted = all(each.oom.direct for each in declared.values() if isinstance(each, Declared))
        obstacle = direct.obstacle(job, wanted=wanted) if direct else ""
        return JobSpec(
            identity=self._identity,
            declared=declared,
            number=job.jobid,
            attempt=attempt,
            retries=retries,
            group=self.group,
            launch=LaunchKind.DIRECT if direct and not obstacle else LaunchKind.SNAKEMAKE,
            launch_reason=obstacle,
            follows_mem=any(_follows_mem(member, self._options) for member in members),
            definitions=self._definitions(),
            inputs=inputs,
            outputs=tuple(str(path) for member in members for path in member.output),
            awaited_outputs=self._awaited_outputs(),
            updates_in_place=any(updates(member) for member in members),
            logs=tuple(str(path) for member in members for path in member.log),
            commands=tuple(member.shellcmd for member in members if member.rule.shellcmd),
        )

    def _awaited_outputs(self) -> tuple[str, ...]:
        if SharedFSUsage.INPUT_OUTPUT not in self.job.dag.workflow.storage_settings.shared_fs_usage:
            return ()
        spent = ["temp"] if self.group else []  # a group may remove these itself
        benchmarks = (member.benchmark for member in self.members if member.benchmark)
        return (
            *local_outputs(self.members, "pipe", "service", "nodelocal", *spent),
            *(str(path) for path in benchmarks if not path.is_storage),
        )

    def _by_attempt(self, current: int, retries: int) -> dict[int, Declared | str]:
        far = max(FAR_ATTEMPT, retries)
        attempts = {*range(1, retries + 2), current, far, far + 1}
        if not self._varies:
            return dict.fromkeys(sorted(attempts), self._try_declared(1))
        declared = {attempt: self._try_declared(attempt) for attempt in attempts}
        first, last = (getattr(declared[n], "other_resources", None) for n in (1, far))
        if first != last:  # a job may start with a later attempt's values, and keep its retries
            later = set(range(2, max(4, 2 * retries + 2) + 1)) - attempts
            declared |= {attempt: self._try_declared(attempt) for attempt in later}
        for unlikely in {far, far + 1} - {current}:
            self._written.pop(unlikely, None)
        return dict(sorted(declared.items()))

    def _try_declared(self, attempt: int) -> Declared | str:
        try:
            return self._declared(attempt)
        except Exception as error:  # the Snakefile's own code, for an attempt that may never come
            return str(error)

    def _declared(self, attempt: int) -> Declared:
        each = self._each_declared(attempt)
        whole = each[0]
        if self.group:
            by_member = dict(zip(self.members, each, strict=True))
            written = dict(zip(self.members, self.resources(attempt), strict=True))
            whole = add_up_group(self.job, by_member, written, self._options, self._identity.rule)
        others = tuple(whole.other_resources.items())
        return _shared(self._complete(whole.request), whole.oom, others)

    def _each_declared(self, attempt: int) -> list[Declared]:
        rows = zip(self.members, self._renamed(attempt), self._renamed(1), strict=True)
        return [read_declared(now, member.rule.name, first) for member, now, first in rows]

    def _renamed(self, attempt: int) -> list[Resources]:
        rows = zip(self.members, self.resources(attempt), strict=True)
        return [self._options.apply(each, member.rule.name) for member, each in rows]

    def _as_written(self, attempt: int) -> list[Any]:
        attempt = attempt if self._varies else 1
        if attempt not in self._written:
            self._written[attempt] = [resources_at(each, attempt) for each in self.members]
        return self._written[attempt]

    def _show(self, attempt: int, grants: Sequence[Resources]) -> None:
        before, self._shown = self._shown, []
        for member, old, written, grant in zip(
            self.members, before, self._as_written(attempt), grants, strict=True
        ):
            values = with_grant(written, grant)
            changed = values != dict(old.items())
            self._shown.append(with_values(written, values) if changed else old)
            set_resources(member, self._shown[-1], changed=changed)

    def _totals(self, attempt: int) -> list[dict[str, int | str]]:
        """A command may name `resources.mem_mb` although its rule has only `mem_mb_per_cpu`."""
        return [
            {"mem_mb": read_request(each, member.rule.name).node_mem_mb or 0}
            if "mem_mb_per_cpu" in each and "mem_mb" not in each
            else {}
            for member, each in zip(self.members, self.resources(attempt), strict=True)
        ]

    def _definitions(self) -> dict[str, str]:
        resources = None if self.group else self.resources(1)[0]
        texts = ((member, str(definition(member, resources))) for member in self.members)
        return {key: text for member, text in texts for key in keys_of(member)}

    def _keep_updates(self) -> None:
        self._done = []
        for backup in self.backups():
            with suppress(OSError):
                backup.drop()


def rule_of(job: Any) -> str:
    """A group goes by the names of its members' rules."""
    return "+".join(sorted({member.rule.name for member in members_of(job)}))


def look_at(inputs: Collection[Any]) -> tuple[dict[str, float], float | None]:
    """When each input was changed, and their size in MB if each can be seen from here."""
    mtimes, size, complete = {}, 0, bool(inputs)
    for path in inputs:
        try:
            stat = os.stat(path)
        except OSError:
            complete = False
            continue
        size += stat.st_size
        if S_ISDIR(stat.st_mode):
            with suppress(OSError):  # as for Snakemake, a new index in a `directory()` is no change
                stat = os.stat(f"{path}/.snakemake_timestamp")
        mtimes[str(path)] = 0.0 if path.is_storage or path.is_ancient else stat.st_mtime
    return mtimes, size / (1 << 20) if complete else None


def _identify(job: Any, members: Sequence[Any], input_mb: float | None) -> Identity:
    rules = {member.rule.name: member.rule for member in members}
    values: dict[str, set[str]] = {}
    for member in members:
        for name, value in member.wildcards_dict.items():
            values.setdefault(name, set()).add(str(value))
    order = sorted(values) if job.is_group() else job.wildcards.keys()
    return Identity(
        rule=rule_of(job),
        wildcards={name: "+".join(sorted(values[name])) for name in order},
        code=digest([code_digest(rules[name]) for name in sorted(rules)]),
        input_mb=input_mb,
    )


@lru_cache(maxsize=1024)
def _shared(request: Request, oom: OomOptions, others: tuple[tuple[str, Any], ...]) -> Declared:
    """One object for equal values, to save memory: most jobs of a rule declare the same."""
    return Declared(request, oom, dict(others))


def _follows_mem(member: Any, options: SbatchOptions) -> bool:
    """Whether the command may depend on the memory. A rule's first job answers for all."""
    return cached(member.rule, _follows_mem, lambda: _changes_with_memory(member, options))


def _changes_with_memory(member: Any, options: SbatchOptions) -> bool:
    if not member.rule.shellcmd or "SLURM_MEM_" in member.shellcmd:
        return True
    written, commands = member.resources, set()
    try:
        for mem_mb in (1000, 64000):
            grant = {"mem_mb": mem_mb, "mem_mb_per_cpu": mem_mb}
            own = options.own_grant(known_resources(written), grant)
            values = with_grant(written, {**grant, **own})
            set_resources(member, with_values(written, values), changed=True)
            commands.add(member.shellcmd)
    except Exception:  # a params function that has no answer for such a size
        return True
    finally:
        set_resources(member, written, changed=True)
    return len(commands) > 1
