"""A Snakemake job's outputs, by kind."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..jobstep.backups import Backup, backups_of
from ..jobstep.outputs import is_protected
from ..store.runs import state_dir
from . import compat


def keys_of(job: Any) -> list[str]:
    """What two copies of a job would both make: its outputs, or else its name and wildcards."""
    if job.is_group():
        return [key for member in job for key in keys_of(member)]
    name = f"{job.rule.name}:{sorted(job.wildcards_dict.items())}"
    return [str(path) for path in job.output] or [name]


def local_outputs(members: Iterable[Any], *but: str) -> tuple[str, ...]:
    """The outputs that are not in storage and have none of these flags."""
    outputs = (path for member in members for path in member.output if not path.is_storage)
    return tuple(str(path) for path in outputs if not compat.is_flagged(path, *but))


def protected_outputs(job: Any) -> list[str]:
    """Not those marked as incomplete: `cp` makes a read-only copy before it fills it."""
    workflow, paths = job.dag.workflow, local_outputs(compat.members_of(job), "nodelocal")
    return [
        path
        for path in filter(is_protected, paths)
        if not compat.is_marked(workflow, compat.as_file(workflow, path))
    ]


def updates(member: Any) -> list[Any]:
    return [path for path in member.output if compat.is_flagged(path, "update")]


def backups(member: Any) -> list[Backup]:
    """A file in storage needs none: only a success uploads it."""
    workdir = Path.cwd()
    folder = state_dir(workdir) / "backups"
    return [
        backup
        for path in updates(member)
        if not path.is_storage
        for backup in backups_of(str(path), workdir, folder, is_directory=bool(path.is_directory))
    ]


def recover_updates(member: Any, own: Iterable[Backup]) -> None:
    """Deal with what an earlier attempt has left of these backups. That attempt must be gone."""
    for backup in own:
        marked = any(compat.is_marked(member.dag.workflow, path) for path in updates(member))
        compat.warn(backup.recover(incomplete=marked))
