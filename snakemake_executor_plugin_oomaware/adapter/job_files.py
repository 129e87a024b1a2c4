"""A Snakemake job's outputs: their kinds, their incomplete markers, and guarding `update()`."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..jobstep import nfs
from ..jobstep.backups import Backup, backups_of
from ..jobstep.outputs import is_protected
from ..store.runs import state_dir
from .private import (
    has_record_files,
    is_flagged,
    load,
    log_warning,
    marker_files,
    patch,
    patched,
    without_updates,
)
from .rules import members_of


def keys_of(job: Any) -> list[str]:
    """What two copies of a job would both make: its outputs, or else its name and wildcards."""
    if job.is_group():
        return [key for member in job for key in keys_of(member)]
    name = f"{job.rule.name}:{sorted(job.wildcards_dict.items())}"
    return [str(path) for path in job.output] or [name]


def local_outputs(members: Iterable[Any], *but: str) -> tuple[str, ...]:
    """The outputs that are not in storage and have none of these flags."""
    outputs = (path for member in members for path in member.output if not path.is_storage)
    return tuple(str(path) for path in outputs if not is_flagged(path, *but))


def protected_outputs(job: Any) -> list[str]:
    """Not those marked as incomplete: `cp` makes a read-only copy before it fills it."""
    workflow, paths = job.dag.workflow, local_outputs(members_of(job), "nodelocal")
    return [
        path
        for path in filter(is_protected, paths)
        if not is_marked(workflow, as_file(workflow, path))
    ]


def updates(member: Any) -> list[Any]:
    return [path for path in member.output if is_flagged(path, "update")]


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
        marked = any(is_marked(member.dag.workflow, path) for path in updates(member))
        log_warning(backup.recover(incomplete=marked))


def is_marked(workflow: Any, path: Any) -> bool:
    """Whether the file is marked as incomplete. It need not exist."""
    persistence = workflow.persistence
    if has_record_files(workflow):
        [marker] = marker_files(SimpleNamespace(dag=workflow.dag, output=[path]))
        return nfs.exists(marker)
    persistence.deactivate_cache()
    return bool(persistence._filter_incomplete_keys([persistence._get_key(path)]))


def as_file(workflow: Any, path: str) -> Any:
    """Snakemake's object for a file that is not in the DAG."""
    return load("snakemake.io:IOFile")(path, rule=next(iter(workflow.rules)))


def guard_updates(
    job: Any, members: Sequence[Any], accept: Callable[[], None], restore: Callable[[], bool]
) -> None:
    """Take the `update()` outputs out of Snakemake's hands when it concludes the job or group.

    After a failure it would remove them, or record the old content as the job's result.
    `restore` says whether files and metadata are as before the job. If not, they stay marked.
    """
    workflow = job.dag.workflow

    async def postprocess(error: bool = False, **options: Any) -> None:
        if not error:
            await type(job).postprocess(job, **options)
            accept()
            return
        as_before = restore()
        with patched(workflow.execution_settings, keep_metadata=False):
            with without_updates(members):
                await type(job).postprocess(job, error=True, **options)
            for member in members:
                if as_before:
                    await workflow.persistence.finished(member)  # only clears the marks
                else:
                    member.register()

    patch(job, postprocess=postprocess)
