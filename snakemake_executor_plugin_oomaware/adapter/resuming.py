"""Having Snakemake decide again what is to run, once it is known what earlier runs' jobs did.

Snakemake builds its DAG before the executor starts, from files that those jobs may be writing.
"""

import os
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake_interface_executor_plugins.settings import SharedFSUsage

from ..jobstep import nfs
from ..store.chains import Ledger
from .job_files import as_file, backups, is_marked, keys_of, protected_outputs
from .private import cached, deployment_methods, is_flagged, once, patch, run_async
from .rules import has_checkpoints, may_ask_checkpoints


def continue_submission(workflow: Any, ledger: Ledger) -> None:
    """Make the workflow one controller's part of an `oomaware submit`."""
    cached(workflow, Ledger, lambda: ledger)


def ledger_of(workflow: Any) -> Ledger | None:
    return cached(workflow, Ledger, lambda: None)


def submission(workflow: Any) -> str:
    """The name of the `oomaware submit` that the run is part of; "" if there is none."""
    ledger = ledger_of(workflow)
    return ledger.name if ledger else ""


def is_forced(job: Any) -> bool:
    """Whether an option forces the job. `dag.forcefiles` also holds what is merely incomplete."""
    named = _named_as_forced(job.dag.workflow)
    return job.rule in job.dag.forcerules or any(
        str(path).endswith(tuple(named)) if path.is_storage else os.path.relpath(path) in named
        for path in (job.output if named else ())
    )


@once
def _named_as_forced(workflow: Any) -> set[str]:
    settings = workflow.dag_settings
    names = [*settings.forcerun, *(settings.targets if settings.forcetargets else ())]
    return {os.path.relpath(name) for name in names}


class Resumption:
    """Jobs go by their keys: their outputs, or for a job without any, its name and wildcards."""

    def __init__(self, workflow: Any) -> None:
        self._workflow, self._ledger = workflow, ledger_of(workflow)

    @cached_property
    def _jobs(self) -> dict[str, Any]:
        return {key: job for job in self._workflow.dag.jobs for key in keys_of(job)}

    @property
    def keys(self) -> Collection[str]:
        """Those of all jobs in the DAG, whether they are to run or not."""
        return self._jobs.keys()

    def is_marked(self, output: str) -> bool:
        """Whether it is marked as incomplete: a job was started for it, and none has finished."""
        own = self._jobs[output].output if output in self._jobs else ()
        path = next((each for each in own if each == output), None)
        return is_marked(self._workflow, path or as_file(self._workflow, output))

    def distrust(self, ran_out: Mapping[str, Mapping[str, int]]) -> None:
        """Mark as incomplete what a job took for a success, although it had run out of memory.

        `ran_out` has, for each output of such an attempt, the sizes that its Verdict tells.
        """
        for key, job in self._jobs.items():
            if (sizes := ran_out.get(key)) is not None:
                nfs.renew(sizes)
                unchanged = bool(sizes) and nfs.sizes(sizes) == sizes
                if unchanged or any(backup.succeeded for backup in backups(job)):
                    job.register()

    def decide_again(self, writing: Collection[str], ended: Collection[str]) -> set[str]:
        """Force what live jobs are `writing`. Snakemake's usual rules judge the `ended` outputs.

        Returns the files that a job reads, or a local job makes, and no submitted job will make.
        """
        nfs.renew([*ended, f"{self._workflow.persistence.path}/metadata"])
        unfinished = {key for key in ended if self.is_marked(key) and self._may_exist(key)}
        failed = self._ledger.failures if self._ledger else {}
        forced = {*writing, *unfinished, *failed}
        for job in {self._jobs[key] for key in forced & self._jobs.keys()}:
            if protected_outputs(job):  # a group's finished member, which Snakemake would refuse
                forced.difference_update(job.output)
        free = {key for key in ended if key not in forced and not self._is_still_forced(key)}
        if forced or not self._jobs.keys().isdisjoint(ended):
            _decide_again(self._workflow, force=forced, free=free, first=[*writing, *failed])
        return self._without_a_maker(forced)

    def tidy_up(self, succeeded: Collection[str]) -> None:
        """Remove the backups and `temp()` files that these jobs' successes have made needless."""
        dag, keys = self._workflow.dag, {*succeeded, *(self._ledger.made if self._ledger else ())}
        for job in [job for job in (dag.jobs if keys else ()) if not dag.needrun(job)]:
            if not keys.isdisjoint(keys_of(job)):
                for backup in backups(job):
                    if backup.succeeded:
                        backup.drop()
                _remove_temp_files(job)

    def _may_exist(self, key: str) -> bool:
        own = self._jobs[key].output if key in self._jobs else ()
        return os.path.lexists(key) or any(path.is_storage for path in own)

    def _is_still_forced(self, key: str) -> bool:
        made = self._ledger is not None and key in self._ledger.made
        return not made and (key not in self._jobs or is_forced(self._jobs[key]))

    def _without_a_maker(self, names: set[str]) -> set[str]:
        jobs = self._workflow.dag.jobs if names else ()
        submitted = {str(path) for job in jobs if not job.is_local for path in job.output}
        inputs = {Path(os.path.abspath(path)) for job in jobs for path in job.input}
        used = inputs | {folder for path in inputs for folder in path.parents}
        used |= {Path(os.path.abspath(path)) for job in jobs for path in job.output}
        return {name for name in names - submitted if Path(os.path.abspath(name)) in used}


def _decide_again(
    workflow: Any, force: Collection[str], free: Collection[str], first: Collection[str]
) -> None:
    """Decide anew what is to run. `force` also holds for jobs that a checkpoint has yet to reveal.

    The files in `free` are forced no longer. The jobs of those in `first` go before others.
    """
    dag = workflow.dag
    dag.forcefiles.difference_update(free)
    dag.forcefiles.update(force)
    dag.priorityfiles.update(first)
    dag._reason.clear()
    workflow.persistence.deactivate_cache()
    run_async(workflow, _rebuild(workflow))
    if SharedFSUsage.SOFTWARE_DEPLOYMENT in workflow.storage_settings.shared_fs_usage:
        if "APPTAINER" in deployment_methods(workflow):
            dag.pull_container_imgs()
        if "CONDA" in deployment_methods(workflow):
            dag.create_conda_envs()


def _remove_temp_files(job: Any) -> None:
    """Remove those that its success has made needless, once no checkpoint can ask for them."""
    dag = job.dag
    made = (path for other in (job, *dag._dependencies[job]) for path in other.output)
    if not any(is_flagged(path, "temp") and os.path.lexists(path) for path in made):
        return
    if any(dag.checkpoint_jobs):
        getattr(dag, "_deferred_temp_jobs", []).append(job)
    else:
        run_async(dag.workflow, dag.handle_temp(job))


async def _rebuild(workflow: Any) -> None:
    """Forget which checkpoints counted as done, and decide again what is to run."""
    dag = workflow.dag
    if has_checkpoints(workflow):
        checkpoints = workflow.globals["checkpoints"]
        if hasattr(checkpoints, "future_output"):  # Snakemake 8
            patch(checkpoints, future_output=None)
        else:
            checkpoints.created_output.clear()
        for job in list(filter(may_ask_checkpoints, dag.jobs)):
            await dag.replace_job(job, await job.updated(), recursive=False)
        dag.cleanup()
        await dag.update_needrun()
        seen: set[str] = set()
        # What one checkpoint reveals may lie behind another.
        while new := {path for job in dag.jobs if job.is_checkpoint for path in job.output} - seen:
            seen |= new
            await dag.update_checkpoint_dependencies()
    await dag.postprocess_after_update()
