"""Reaching into Snakemake: checking for its private names, patching them, and shared helpers.

Snakemake is imported only inside functions: an old release must get as far as the check, and a
job must turn plugins off before the first import.
"""

import inspect
import pkgutil
import re
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, TypeVar

from ..errors import UsageError

_T = TypeVar("_T")

OLDEST = (8, 30)

# Short names for the modules, classes and functions of Snakemake's that a Feature may list.
_OWNERS = {
    "Arguments": "snakemake.cli:args_to_api",
    "DAG": "snakemake.dag:DAG",
    "Executor": "snakemake.executors.local:Executor",
    "File": "snakemake.io:_IOFile",
    "GroupJob": "snakemake.jobs:GroupJob",
    "Job": "snakemake.jobs:Job",
    "Persistence": "snakemake.workflow:FilePersistence|snakemake.workflow:Persistence",
    "Rule": "snakemake.rules:Rule",
    "Scheduler": "snakemake.workflow:JobScheduler",
    "SourceCache": "snakemake.sourcecache:SourceCache",
    "Workflow": "snakemake.workflow:Workflow",
}


@dataclass(frozen=True, eq=False)
class Feature:
    """Something that the executor does, and what it needs of Snakemake beyond the plugin interface.

    `names` has, for each owner, the names that it must have. `a|b` stands for either.
    """

    title: str
    names: Mapping[str, str]

    def require(self) -> None:
        """For a feature without which the work can't be done, or could give another result."""
        if (1,) < version() < OLDEST:  # a checkout without tags calls itself 0.1
            raise UsageError(
                f"The oomaware executor needs Snakemake {OLDEST[0]}.{OLDEST[1]} or newer, "
                f"but this is {_installed()}."
            )
        if missing := self.missing():
            raise UsageError(f"{missing}: upgrade the executor, or install an earlier Snakemake.")

    def is_available(self, workflow: Any) -> bool:
        """If not, the user is told once."""

        def check() -> bool:
            if missing := self.missing():
                log_warning(f"{missing}. The run goes on without that.")
            return not missing

        return cached(workflow, self, check)

    def missing(self) -> str:
        """A sentence about the first name that Snakemake lacks; "" if it has all."""
        for owner, names in self.names.items():
            for name in names.split():
                if not any(_has(*pair) for pair in product(_paths_of(owner), name.split("|"))):
                    return (
                        f"Snakemake {_installed()} has no `{name}` in {owner}, "
                        f"which the oomaware executor needs for {self.title}"
                    )
        return ""


RUNNING = Feature(
    "running jobs",
    {
        "Arguments": (
            "allowed_rules max_jobs_per_timespan scheduler target_jobs unneeded_temp_files"
        ),
        "DAG": (
            "_dependencies _reason checkpoint_jobs cleanup create_conda_envs forcefiles forcerules "
            "get_unneeded_temp_files handle_temp init jobs needrun needrun_jobs "
            "postprocess_after_update priorityfiles pull_container_imgs replace_job "
            "store_storage_outputs update_checkpoint_dependencies update_needrun workflow"
        ),
        "Executor": "cached_or_run job_args_and_prepare spawn_job",
        "File": "flags is_ancient is_directory is_storage",
        "GroupJob": "attempt global_resources postprocess toposorted",
        "Job": (
            "_params _resources attempt dag get_wait_for_files is_checkpoint is_run is_updated "
            "pipe_group postprocess register restart_times shadow_dir shadowed_path shellcmd "
            "updated wildcards wildcards_dict"
        ),
        "Persistence": ("_incomplete_path _record_path cleanup deactivate_cache finished path"),
        "Rule": (
            "_restart_times basedir expand_resources is_checkpoint norun notebook params resources "
            "restart_times run_func script shellcmd workflow wrapper"
        ),
        "Scheduler": "_lock _open_jobs _user_kill exit_gracefully finished_jobs running",
        "Workflow": (
            "config_settings cores dag dag_settings globals output_settings overwrite_workdir "
            "resource_settings workflow_settings"
        ),
        "snakemake.checkpoints:Checkpoints": "created_output|future_output",
        "snakemake.cli": "args_to_api parse_args",
        "snakemake.cli:parse_wait_for_files": "wait_for_files",
        "snakemake.common.tbdstring": "TBDString",
        "snakemake.exceptions": "SpawnedJobError print_exception",
        "snakemake.settings.types:PreemptibleRules": "is_preemptible",
        "snakemake.io": "IOFile is_callable is_flagged",
        "snakemake.logging": "logger",
        "snakemake.resources:GroupResources": "basic_layered",
        "snakemake.settings.types:DAGSettings": "force_incomplete forcerun forcetargets targets",
        "snakemake.settings.types:ExecutionSettings": (
            "ignore_ambiguity keep_incomplete keep_metadata latency_wait"
        ),
        "snakemake.settings.types:OutputSettings": "quiet",
        "snakemake.settings.types:RemoteExecutionSettings": "immediate_submit preemptible_rules",
        "snakemake.settings.types:StorageSettings": "notemp",
        "snakemake.settings.types:WorkflowSettings": "cache",
        "snakemake.spawn_jobs": "format_cli_arg",
        "snakemake.spawn_jobs:SpawnedJobArgsFactory": "envvars general_args precommand",
    },
)
CONTAINERS = Feature(
    "keeping a container until its outputs are whole",
    {
        "Job": "container_img_url",
        "snakemake.deployment.singularity": "shellcmd",
        "snakemake.shell": "singularity",
    },
)
SOFTWARE = Feature(
    "noticing that a rule's software has changed",
    {
        "Job": "conda_env container_img_url env_modules",
        "Rule": "conda_env container_img env_modules",
        "snakemake.deployment.conda:Env": "address",
        "snakemake.deployment.env_modules:EnvModules": "names",
        "snakemake.settings.types:DeploymentSettings": (
            "apptainer_args conda_not_block_search_path_envvars"
        ),
    },
)


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _installed())[:3]))


def _installed() -> str:
    from snakemake import __version__

    return str(__version__)


def _paths_of(owner: str) -> list[str]:
    return _OWNERS.get(owner, owner).split("|")


def _has(path: str, name: str) -> bool:
    """A function must use the name. A class may also set it when an object is made."""
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    if inspect.isfunction(owner):
        return name in inspect.unwrap(owner).__code__.co_names
    classes = owner.__mro__ if inspect.isclass(owner) else ()
    methods = (vars(each).get(name) for each in classes for name in ("__init__", "__post_init__"))
    makers = filter(inspect.isfunction, methods)
    return name in dir(owner) or any(name in maker.__code__.co_names for maker in makers)


@cache
def load(path: str) -> Any:
    return pkgutil.resolve_name(path)


def patch(owner: Any, **values: object) -> None:
    """Replace attributes of Snakemake's. A plain write to a dropped one would fail silently."""
    for name, value in values.items():
        if name not in getattr(owner, "__dict__", ()) and not hasattr(owner, name):
            raise UsageError(f"This Snakemake has no `{name}` that the executor could replace.")
        setattr(owner, name, value)


@contextmanager
def patched(owner: Any, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name, None) for name in values}
    patch(owner, **values)
    try:
        yield
    finally:
        patch(owner, **before)


def run_async(workflow: Any, coroutine: Coroutine[Any, Any, _T]) -> _T:
    run = getattr(workflow, "async_run", None) or load("snakemake.common:async_run")
    result: _T = run(coroutine)
    return result


def cached(owner: Any, key: object, compute: Callable[[], _T]) -> _T:
    """Kept on its owner: a workflow has no hash, and rules of two workflows can be equal."""
    results: dict[object, _T] = vars(owner).setdefault("_oomaware", {})
    if key not in results:
        results[key] = compute()
    return results[key]


def once(compute: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Cache a function of one rule or workflow."""
    return lambda owner: cached(owner, compute, lambda: compute(owner))


def is_flagged(path: Any, *flags: str) -> bool:
    return any(load("snakemake.io:is_flagged")(path, flag) for flag in flags)


def with_values(resources: Any, values: Mapping[str, Any]) -> Any:
    """Snakemake's kind of named list, whose home differs between releases."""
    return type(resources)(fromdict=values)


def log_warning(message: str) -> None:
    if message:
        load("snakemake.logging:logger").warning(message)


@contextmanager
def without_updates(jobs: Sequence[Any]) -> Iterator[None]:
    """What Snakemake does not know to be an output, it does not remove."""
    outputs = [job.output for job in jobs]
    for job in jobs:
        job.output = [path for path in job.output if not is_flagged(path, "update")]
    try:
        yield
    finally:
        for job, output in zip(jobs, outputs, strict=True):
            job.output = output


def deployment_methods(workflow: Any) -> set[str]:
    return {method.name for method in workflow.deployment_settings.deployment_method}


def before_dag(prepare: Callable[[Any], None]) -> None:
    """Call `prepare` with the DAG, once the workflow is loaded and before the DAG is built."""
    dags = load("snakemake.dag:DAG")
    build = dags.init

    async def prepare_and_build(dag: Any, *args: Any, **options: Any) -> None:
        patch(dags, init=build)
        prepare(dag)
        await build(dag, *args, **options)

    patch(dags, init=prepare_and_build)


def do_nothing(*_: object, **__: object) -> None:
    pass


def has_record_files(workflow: Any) -> bool:
    """False if a database holds the metadata and the incomplete markers."""
    return hasattr(workflow.persistence, "_incomplete_path")


def marker_files(job: Any) -> list[str]:
    """The files that mark the job's outputs as incomplete."""
    persistence = job.dag.workflow.persistence
    if not has_record_files(job.dag.workflow):
        return []
    keys = map(getattr(persistence, "_get_key", lambda path: path), job.output)
    return [str(persistence._record_path(persistence._incomplete_path, key)) for key in keys]
