"""Every use of a name that Snakemake keeps private, and every difference between its releases.

Snakemake is imported only inside functions: an old release must reach `check`, and a job must
turn plugins off before the first import.
"""

import copy
import gc
import importlib
import inspect
import math
import os
import pkgutil
import queue
import re
import shlex
import signal
import sys
import threading
from collections.abc import (
    Callable,
    Collection,
    Container,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import product
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeVar

from ..errors import UsageError
from ..jobstep import nfs
from ..jobstep.spool import say
from .launch import Launch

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
                warn(f"{missing}. The run goes on without that.")
            return not missing

        return cached(workflow, self, check)

    def missing(self) -> str:
        """A sentence about the first name that Snakemake lacks; "" if it has all."""
        for owner, names in self.names.items():
            for name in names.split():
                if not any(_has(*pair) for pair in product(paths_of(owner), name.split("|"))):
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
            "basedir expand_resources is_checkpoint norun notebook params resources restart_times "
            "run_func script shellcmd workflow wrapper"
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
        "snakemake.io": "IOFile is_callable is_flagged",
        "snakemake.logging": "logger",
        "snakemake.resources:GroupResources": "basic_layered",
        "snakemake.settings.types:DAGSettings": "force_incomplete forcerun forcetargets targets",
        "snakemake.settings.types:ExecutionSettings": (
            "ignore_ambiguity keep_incomplete keep_metadata latency_wait"
        ),
        "snakemake.settings.types:OutputSettings": "quiet",
        "snakemake.settings.types:RemoteExecutionSettings": "immediate_submit",
        "snakemake.settings.types:StorageSettings": "notemp",
        "snakemake.settings.types:WorkflowSettings": "cache",
        "snakemake.shell": "singularity",
        "snakemake.spawn_jobs": "format_cli_arg",
        "snakemake.spawn_jobs:SpawnedJobArgsFactory": "envvars general_args precommand",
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
ADOPTING = Feature(
    "adopting an earlier run's jobs",
    {
        "Job": "format_wildcards is_wrapper non_derived_params params",
        "SourceCache": "cache_path open runtime_cache_path",
        "Workflow": "config included linemaps sourcecache",
        "snakemake.settings.types:ConfigSettings": "overwrite_config",
        "snakemake.settings.types:WorkflowSettings": "wrapper_prefix",
        "snakemake.shell:shell": "_process_prefix _process_suffix get_executable",
    },
)
DIRECT = Feature(
    "--oomaware-direct",
    {
        "Job": (
            "conda_env container_img_path env_modules is_cwl is_notebook is_script is_shadow "
            "is_shell is_template_engine is_wrapper params protected_output touch_output"
        ),
        "Persistence": "_io_write|_record _unmark_incomplete|_remove_incomplete_marker",
        "SourceCache": "cache_path runtime_cache_path",
        "Workflow": "conda_base_path sourcecache",
        "snakemake.rules:InputFiles": "_plainstrings",
        "snakemake.settings.types:ExecutionSettings": "cleanup_scripts",
        "snakemake.shell": "MAX_ARG_LEN inspect logger os shell sp",
    },
)
SUBMITTING = Feature(
    "`oomaware submit`",
    {
        "Arguments": "directory executor snakefile",
        "DAG": "finish omitforce",
        "Persistence": "all_inputfiles all_outputfiles input_checksums params_changed",
        "Scheduler": "_handle_error finish_callback run",
        "Workflow": "_onerror _onstart _onsuccess execute",
        "snakemake.cli": "main resolve_snakefile",
        "snakemake.logging:LoggerManager|snakemake.logging:Logger": "get_logfile",
        "snakemake.settings.types:ExecutionSettings": "no_hooks",
    },
)
LOOKING = Feature(
    "looking at a workflow without running it",
    {
        "Arguments": "dryrun executor nolock touch",
        "DAG": "get_job_group postprocess sanitize_local_storage_copies",
        "GroupJob": "finalize",
        "Rule": "benchmark wildcard_names",
        "Workflow": "execute executor_settings",
        "snakemake.api:DAGApi": "execute_workflow",
        "snakemake.cli": "OutputSettings get_argument_parser",
        "snakemake.io": "apply_wildcards glob_wildcards",
    },
)
LEAN_START = Feature(
    "starting a job without unused plugins",
    {
        "snakemake_interface_executor_plugins.registry:ExecutorPluginRegistry": "module_prefix",
        "snakemake_interface_report_plugins.registry:ReportPluginRegistry": "collect_plugins",
    },
)


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _installed())[:3]))


def _installed() -> str:
    from snakemake import __version__

    return str(__version__)


def paths_of(owner: str) -> list[str]:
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


# Jobs and their resources


def is_flagged(path: Any, *flags: str) -> bool:
    return any(load("snakemake.io:is_flagged")(path, flag) for flag in flags)


def members_of(job: Any) -> list[Any]:
    return list(job) if job.is_group() else [job]


def known(resources: Mapping[str, Any]) -> dict[str, int | str]:
    """Without values that wait for an input, and without the locks that guard `update()` files."""
    undecided = load("snakemake.common.tbdstring:TBDString")
    return {
        name: value
        for name, value in resources.items()
        if not isinstance(value, undecided) and not name.startswith("update_file_")
    }


def resources_at(job: Any, attempt: int) -> Any:
    """Call the Snakefile's functions for any attempt, and leave the job as it is."""
    wildcards = job.wildcards_dict
    return job.rule.expand_resources(wildcards, job.input, attempt, skip_evaluation={"tmpdir"})


def with_values(resources: Any, values: Mapping[str, Any]) -> Any:
    """Snakemake's kind of named list, whose home differs between releases."""
    return type(resources)(fromdict=values)


def set_resources(job: Any, resources: Any, *, changed: bool) -> None:
    patch(job, _resources=resources)
    if changed:
        patch(job, _params=None)  # they may be functions of the resources


@once
def depends_on_attempt(rule: Any) -> bool:
    return any(map(_takes_attempt, rule.resources.values()))


def _takes_attempt(resource: Any) -> bool:
    """True if in doubt."""
    function = _function(resource)
    if not callable(function):
        plain = function is None or isinstance(function, int | float | str)
        return not plain and not hasattr(resource, "_evaluator")
    function = inspect.unwrap(function)
    if inspect.isfunction(function) and function.__module__ == "snakemake.resources":
        # An expression from the command line or a profile is always given `attempt`.
        text = expression(resource)
        return text is None or "attempt" in os.path.expandvars(text)
    return _takes(function, "attempt")


def expression(resource: Any) -> str | None:
    """The text of a rule's resource that is an expression from the command line or a profile."""
    function = inspect.unwrap(_function(resource))
    if not inspect.isfunction(function) or function.__module__ != "snakemake.resources":
        return None
    closure = inspect.getclosurevars(function).nonlocals
    text = closure.get("value", closure.get("val"))
    return text if isinstance(text, str) else None


def expands_expressions() -> bool:
    """Whether `$VARIABLE` and `~` in such an expression are expanded where it is evaluated."""
    return version() >= (9, 14)


def constant(resource: Any) -> object:
    """The value of a rule's resource; None if it is a function."""
    return None if callable(_function(resource)) else getattr(resource, "value", resource)


def param_functions(rule: Any) -> list[Any]:
    return list(filter(callable, map(_function, rule.params)))


def params_take_resources(rule: Any) -> bool:
    return any(_takes(each, "resources") for each in param_functions(rule))


def _function(value: Any) -> Any:
    """Without the wrapping that some releases put around a Snakefile's function."""
    return getattr(value, "_evaluator", None) or getattr(value, "callable", value)


def _takes(function: Callable[..., object], name: str) -> bool:
    """True if in doubt."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return True
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


def group_total(group: Any, levels: Sequence[Sequence[Any]]) -> dict[str, Any]:
    adder = load("snakemake.resources:GroupResources")
    return dict(adder.basic_layered(levels, group.global_resources, run_local=False))


def excuses_missing_temp() -> bool:
    """Whether the submit host does without a group's spent `temp()` files in storage."""
    return version() >= (9, 13, 4)


def is_cached(rule: Any) -> bool:
    """Whether `--cache` is in effect for the rule."""
    workflow = rule.workflow
    if hasattr(workflow, "get_cache_mode"):
        return bool(workflow.get_cache_mode(rule))
    return workflow.workflow_settings.cache is not None and bool(rule.cache and rule.cache.output)


def is_marked(workflow: Any, path: Any) -> bool:
    """Whether the file is marked as incomplete. It need not exist."""
    persistence = workflow.persistence
    if has_record_files(workflow):
        [marker] = marker_files(SimpleNamespace(dag=workflow.dag, output=[path]))
        return nfs.exists(marker)
    persistence.deactivate_cache()
    return bool(persistence._filter_incomplete_keys([persistence._get_key(path)]))


def warn(message: str) -> None:
    if message:
        load("snakemake.logging:logger").warning(message)


def as_file(workflow: Any, path: str) -> Any:
    """Snakemake's object for a file that is not in the DAG."""
    return load("snakemake.io:IOFile")(path, rule=next(iter(workflow.rules)))


@contextmanager
def _without_updates(jobs: Sequence[Any]) -> Iterator[None]:
    """What Snakemake does not know to be an output, it does not remove."""
    outputs = [job.output for job in jobs]
    for job in jobs:
        job.output = [path for path in job.output if not is_flagged(path, "update")]
    try:
        yield
    finally:
        for job, output in zip(jobs, outputs, strict=True):
            job.output = output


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
            with _without_updates(members):
                await type(job).postprocess(job, error=True, **options)
            for member in members:
                if as_before:
                    await workflow.persistence.finished(member)  # only clears the marks
                else:
                    member.register()

    patch(job, postprocess=postprocess)


# The workflow


class IdleWork:
    """Stands in for the semaphore on which Snakemake's scheduler sleeps, and works meanwhile.

    `step` returns the seconds until it is due again. So the engine needs no thread of its own.
    """

    def __init__(self, workflow: Any, step: Callable[[], float]) -> None:
        self._step = step
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True: for the scheduler
        patch(workflow.scheduler, _open_jobs=self)
        self.release()  # in place of any that the semaphore still held

    def acquire(self) -> None:
        while True:
            pause = self._step()
            with suppress(queue.Empty):
                if self._wakeups.get(timeout=pause):
                    return

    def release(self) -> None:
        self._wakeups.put(True)

    def wake(self) -> None:
        """From any thread: take the next step now."""
        self._wakeups.put(False)


def handle_sigterm_aside(workflow: Any) -> None:
    """Snakemake's handler takes the scheduler's lock, so on the scheduler's thread it can hang."""
    handler = signal.getsignal(signal.SIGTERM)
    if callable(handler) and getattr(handler, "__self__", None) is workflow.scheduler:
        signal.signal(
            signal.SIGTERM, lambda *args: threading.Thread(target=handler, args=args).start()
        )


def finished_jobs(workflow: Any) -> int:
    return int(workflow.scheduler.finished_jobs) if workflow.scheduler else 0


def is_stopping(workflow: Any) -> bool:
    """Whether Snakemake has been told to start no more jobs, as by SIGTERM."""
    return bool(workflow.scheduler._user_kill)


def stop_scheduling(workflow: Any) -> None:
    workflow.scheduler.exit_gracefully()


def take_back(workflow: Any, job: Any) -> None:
    """Have a stopping Snakemake forget a job that never ran. A failure would remove its outputs."""
    scheduler = workflow.scheduler
    with scheduler._lock:
        scheduler.running.discard(job)
    scheduler._open_jobs.release()


def deployment_methods(workflow: Any) -> set[str]:
    return {method.name for method in workflow.deployment_settings.deployment_method}


def shell_settings() -> list[str]:
    """What `shell.executable`, `shell.prefix` and `shell.suffix` have set."""
    shell = load("snakemake.shell:shell")
    return [
        str(each) for each in (shell.get_executable(), shell._process_prefix, shell._process_suffix)
    ]


def is_forced_rule(job: Any) -> bool:
    return job.rule in job.dag.forcerules


def decide_again(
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
    if any(
        usage.name == "SOFTWARE_DEPLOYMENT" for usage in workflow.storage_settings.shared_fs_usage
    ):
        if "APPTAINER" in deployment_methods(workflow):
            dag.pull_container_imgs()
        if "CONDA" in deployment_methods(workflow):
            dag.create_conda_envs()


def remove_temp_files(job: Any) -> None:
    """As after the job's success. While a checkpoint is open, that has to wait."""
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
    if _has_checkpoints(workflow):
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


@once
def _has_checkpoints(workflow: Any) -> bool:
    return any(rule.is_checkpoint for rule in workflow.rules)


def may_ask_checkpoints(job: Any) -> bool:
    """Whether the job's inputs or params may have come from `checkpoints.<name>.get()`."""
    functions = map(load("snakemake.io:is_callable"), job.rule.input)
    return _has_checkpoints(job.dag.workflow) and (job.is_updated or any(functions))


def snakefiles(workflow: Any) -> Iterator[str]:
    """The text of each Snakefile, as it was loaded."""
    for source in workflow.included:
        with workflow.sourcecache.open(source, "rb") as file:
            yield file.read().decode(errors="replace")


def job_options(workflow: Any, common_settings: Any, quote: Callable[..., str]) -> list[str]:
    """The run's options, for a job's Snakemake. `quote` takes the place of Snakemake's `repr`."""
    with patched(load("snakemake.spawn_jobs"), format_cli_arg=quote):
        general = workflow.spawned_job_args_factory.general_args(common_settings)
    options = shlex.split(general)
    # These change a job's result, yet Snakemake does not pass them on. Old releases lack some.
    storage, config = workflow.storage_settings, workflow.config_settings
    switches = {
        "--allow-ambiguity": workflow.execution_settings.ignore_ambiguity,
        "--cache": workflow.workflow_settings.cache is not None,
        "--not-retrieve-storage": not getattr(storage, "retrieve_storage", True),
        "--notemp": storage.notemp,
        "--replace-workflow-config": getattr(config, "replace_workflow_config", False),
    }
    options += [flag for flag, is_on in switches.items() if is_on and flag not in options]
    if flags := getattr(storage, "omit_flags", None):
        options += ["--omit-flags", *sorted(flags)]
    return options


# Looking at a workflow without running it


class _DagBuilt(BaseException):
    """Ends `Workflow.execute` early."""


@contextmanager
def stopping_at_dag(look: Callable[[Any], None], refuse: Callable[..., None]) -> Iterator[None]:
    """A run calls `look` with its workflow and ends, before it locks, deploys or starts anything.

    Any action but a run calls `refuse`.
    """
    cli, api = load("snakemake.cli"), load("snakemake.api:DAGApi")
    workflows, dags = load("snakemake.workflow:Workflow"), load("snakemake.dag:DAG")
    execute, build, output_settings = workflows.execute, dags.init, cli.OutputSettings

    async def build_and_stop(dag: Any, *args: Any, **options: Any) -> None:
        await build(dag, *args, **options)
        await dag.update_checkpoint_dependencies()
        await dag.postprocess(update_needrun=False)
        raise _DagBuilt

    def look_instead(workflow: Any, *args: Any, **options: Any) -> None:
        with suppress(_DagBuilt):
            execute(workflow, *args, **options)
        look(workflow)

    async def keep_files(dag: Any) -> None:
        """A run removes local copies of outputs in storage. Another run may be using them."""

    def without_log_file(**settings: Any) -> Any:
        return output_settings(**settings | {"dryrun": True})

    actions = [name for name in vars(api) if name[0] != "_" and name != "execute_workflow"]
    with (
        patched(cli, OutputSettings=without_log_file),
        patched(workflows, execute=look_instead),
        patched(dags, init=build_and_stop, sanitize_local_storage_copies=keep_files),
        patched(api, **dict.fromkeys(actions, refuse)),
    ):
        yield


# The Snakemake in a controller job


def before_dag(prepare: Callable[[Any], None]) -> None:
    """Call `prepare` with the DAG, once the workflow is loaded and before the DAG is built."""
    dags = load("snakemake.dag:DAG")
    build = dags.init

    async def prepare_and_build(dag: Any, *args: Any, **options: Any) -> None:
        patch(dags, init=build)
        prepare(dag)
        await build(dag, *args, **options)

    patch(dags, init=prepare_and_build)


def mark_locks(dag: Any, mark: str) -> None:
    """Make `mark` the first line of the run's lock files."""
    persistence = dag.workflow.persistence
    inputs, outputs = persistence.all_inputfiles, persistence.all_outputfiles
    patch(persistence, all_inputfiles=lambda: [mark, *inputs()])
    patch(persistence, all_outputfiles=lambda: [mark, *outputs()])


def on_finish(dag: Any, note: Callable[[Any], None]) -> None:
    """Call `note` with each job that has succeeded, local ones included."""
    finish = dag.finish

    async def note_and_finish(job: Any, *args: Any, **options: Any) -> Any:
        note(job)
        return await finish(job, *args, **options)

    patch(dag, finish=note_and_finish)


def force_unless_made(
    dag: Any, made: Container[Any], files: Container[str], failed: Iterable[str]
) -> None:
    """No option forces the jobs that are `made`, or their `files`. What has `failed` is due."""
    patch(dag, omitforce=made)
    dag.forcefiles -= {file for file in dag.forcefiles if file in files}
    dag.forcefiles.update(failed)


def ignore_new_params(dag: Any, jobs: Container[Any]) -> None:
    persistence = dag.workflow.persistence
    changed = persistence.params_changed
    patch(persistence, params_changed=lambda job, **how: () if job in jobs else changed(job, **how))


def count_as_changed(dag: Any, files: Container[str]) -> None:
    """A job that reads one of these is redone if it is older, even if the checksum is the same."""
    persistence = dag.workflow.persistence
    recorded = persistence.input_checksums
    patch(persistence, input_checksums=lambda job, f: set() if f in files else recorded(job, f))


def after_handlers(workflow: Any, skip: Collection[str], note: Callable[[str], None]) -> None:
    """Call `note` when `onstart`, `onsuccess` or `onerror` has run, or skip it."""

    def run(name: str, handler: Callable[[Any], None], log: Any) -> None:
        if name not in skip:
            try:
                handler(log)
            finally:
                note(name)

    for name in ("onstart", "onsuccess", "onerror"):
        patch(workflow, **{f"_{name}": partial(run, name, getattr(workflow, f"_{name}"))})


def after_execution(conclude: Callable[[Any], None]) -> None:
    """Call `conclude` with the workflow when it has ended without an error."""
    workflows = load("snakemake.workflow:Workflow")
    execute = workflows.execute

    def execute_and_conclude(workflow: Any, *args: Any, **options: Any) -> None:
        execute(workflow, *args, **options)
        conclude(workflow)

    patch(workflows, execute=execute_and_conclude)


def run_onsuccess(workflow: Any) -> None:
    if not workflow.execution_settings.no_hooks:
        logs = getattr(workflow, "logger_manager", None) or _logging_of_old_releases()
        workflow._onsuccess(logs.get_logfile())


def _logging_of_old_releases() -> Any:
    module = load("snakemake.logging")
    return getattr(module, "logger_manager", module.logger)


def watch_scheduler(start: Callable[[Any], bool], failed: Callable[[Any], None]) -> None:
    """Ask `start` about each job before it is run, and tell `failed` of each failed attempt."""
    schedulers = load("snakemake.workflow:JobScheduler")
    run, handle_error = schedulers.run, schedulers._handle_error

    def run_some(scheduler: Any, jobs: Sequence[Any], *args: Any, **options: Any) -> None:
        run(scheduler, list(filter(start, jobs)), *args, **options)

    def note_and_handle(scheduler: Any, job: Any, *args: Any, **options: Any) -> None:
        failed(job)
        handle_error(scheduler, job, *args, **options)

    patch(schedulers, run=run_some, _handle_error=note_and_handle)


def conclude_without_running(job: Any, *, succeeded: bool) -> None:
    """Such a failure removes no file: the attempt that really failed has seen to that."""
    scheduler = job.dag.workflow.scheduler
    if succeeded:
        scheduler.finish_callback(job)
        return
    with scheduler._lock:
        scheduler._handle_error(job, postprocess_job=False)
    scheduler._open_jobs.release()


@contextmanager
def running_jobs(dag: Any) -> Iterator[Collection[Any]]:
    """From another thread. Meanwhile Snakemake neither starts nor concludes a job."""
    if (scheduler := dag.workflow.scheduler) is None:
        yield ()
        return
    with scheduler._lock:
        yield scheduler.running


# Direct jobs

# Snakemake removes these for conda. A node may have them although the submit host has not.
_SEARCH_PATHS = ("PERL5LIB", "PERLLIB", "PYTHONPATH", "R_LIBS")


class ShellCall(NamedTuple):
    """How Snakemake would have started the command."""

    command: str
    shell: str
    set_env: dict[str, str]
    unset_env: list[str]


class _Started(Exception):
    """Raised in place of starting a process."""


class CommandBuilder:
    """Has Snakemake build a job's shell command, without running it.

    The rule's function and Snakemake's `shell()` run as they would in the job, but as private
    copies whose `Popen` only reports what it was given. Nothing is patched: local rules may be
    calling the real `shell()` on other threads at the same moment.
    """

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self._module = importlib.import_module("snakemake.shell")
        # The names without their values, so that all that has a value was set by Snakemake.
        self._inherited = dict.fromkeys([*os.environ, *_SEARCH_PATHS])
        self._methods = deployment_methods(workflow)

    def build(self, job: Any, resources: Any) -> ShellCall:
        """Raises whatever the Snakefile's code or Snakemake raises."""
        function = job.rule.run_func
        if function.__globals__["shell"] is not self._module.shell or not self._is_safe:
            raise TypeError("`shell` is not the function that this executor knows")
        arguments = self._arguments(job, resources)
        code = function.__code__
        names = code.co_varnames[: code.co_argcount - len(function.__defaults__ or ())]
        rule = _copy(function, shell=self._shell)
        return self._capture(lambda: rule(*(arguments[name] for name in names)))

    def container(self, job: Any) -> str | None:
        return job.container_img_path if "APPTAINER" in self._methods else None

    @cached_property
    def _is_safe(self) -> bool:
        """Try a command that does nothing, lest a changed `shell()` run a real one here."""
        if self._module.shell.__new__.__globals__ is not vars(self._module):
            return False
        try:
            self._capture(lambda: self._shell(":"))
        except Exception:
            return False
        return True

    @cached_property
    def _shell(self) -> Callable[..., None]:
        def popen(command: str, *, env: Mapping[str, str | None], **options: Any) -> None:
            raise _Started(command, options.get("executable") or "/bin/sh", env)

        shell = self._module.shell
        private = _copy(
            shell.__new__,
            sp=_like(self._module.sp, Popen=popen),
            os=_like(os, environ=self._inherited),
            inspect=_like(inspect, stack=list),  # the real one reads every caller's source
            logger=SimpleNamespace(info=_ignore, debug=_ignore, shellcmd=_ignore),
            MAX_ARG_LEN=math.inf,  # the runner writes a long command's script, on the node
        )
        return partial(private, shell)  # adds no frame: `shell()` reads its caller's variables

    def _capture(self, call: Callable[[], None]) -> ShellCall:
        try:
            call()
        except _Started as started:
            command, shell, env = started.args
            changed = {name: str(value) for name, value in env.items() if value is not None}
            return ShellCall(command, shell, changed, sorted(self._inherited.keys() - env.keys()))
        raise TypeError("the rule started no command")

    def _arguments(self, job: Any, resources: Any) -> dict[str, Any]:
        """What Snakemake's local executor passes to a rule's function, by name."""
        workflow, methods = self._workflow, self._methods
        conda_env = job.conda_env if "CONDA" in methods else None
        return {
            "input": job.input._plainstrings(),
            "output": job.output._plainstrings(),
            "log": job.log._plainstrings(),
            "params": job.params,
            "wildcards": job.wildcards,
            "threads": job.threads,
            "resources": resources,
            "rule": job.rule.name,
            "jobid": job.jobid,
            "is_shell": True,
            "basedir": job.rule.basedir,
            "conda_env": conda_env.address if conda_env else None,
            "conda_base_path": workflow.conda_base_path if conda_env else None,
            "container_img": self.container(job),
            "use_singularity": "APPTAINER" in methods,
            "singularity_args": workflow.deployment_settings.apptainer_args,
            "env_modules": job.env_modules if "ENV_MODULES" in methods else None,
            "runtime_paths": getattr(workflow, "runtime_paths", None),
            "sourcecache_path": workflow.sourcecache.cache_path,
            "runtime_sourcecache_path": workflow.sourcecache.runtime_cache_path,
            "cleanup_scripts": workflow.execution_settings.cleanup_scripts,
            **dict.fromkeys(["bench_record", "bench_iteration", "shadow_dir", "edit_notebook"]),
        }


def _copy(function: FunctionType, **names: object) -> FunctionType:
    """The same function, but with other values for some of its global names."""
    space = function.__globals__ | names
    twin = FunctionType(function.__code__, space, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _like(module: object, **names: object) -> SimpleNamespace:
    return SimpleNamespace(**(vars(module) | names))


async def _ignore_async(*_: object) -> None:
    pass


def _ignore(*_: object, **__: object) -> None:
    pass


# The Snakemake inside a job


class JobHooks(Protocol):
    def resources(self, rule: str, wildcards: Any, values: dict[str, Any]) -> dict[str, Any]:
        """The resources that a rule is to see, given those of the Snakefile."""

    def starting(self) -> None:
        """Snakemake is about to mark a rule's outputs as incomplete, and to remove old ones."""

    def run(self, job: Any, call: Callable[[], None]) -> None:
        """Run a rule in this process."""

    def spawn(self, job: Any) -> bool:
        """Run a rule in a process of its own; True if it succeeded."""

    def concluded(self, job: Any, *, failed: bool) -> Sequence[Any]:
        """A rule has ended. Return the jobs whose outputs are no longer to count as incomplete."""

    def exit_if_stopped(self, *, failed: bool) -> None:
        """Called before Snakemake checks and marks a rule's outputs, or removes them."""


def skip_idle_plugins() -> None:
    """A job neither submits nor reports, and the plugins for that bring numpy, PIL or pandas.

    Snakemake's built-in executors stay. It looks for the others as soon as it is imported.
    """
    if missing := LEAN_START.missing():
        say(missing)
        return
    executors = load("snakemake_interface_executor_plugins.registry:ExecutorPluginRegistry")
    reports = load("snakemake_interface_report_plugins.registry:ReportPluginRegistry")
    patch(executors, module_prefix="no such package")
    patch(reports, collect_plugins=lambda registry: setattr(registry, "plugins", {}))


def install(hooks: JobHooks, *, cores: int | None, keep_updates: bool) -> None:
    """Make this process's Snakemake call the hooks, and never retry."""
    load("snakemake.cli")  # its modules import each other in a circle, which only this unwinds
    rules, jobs = load("snakemake.rules:Rule"), load("snakemake.jobs:Job")
    executors = load("snakemake.executors.local:Executor")
    expand, register, postprocess = rules.expand_resources, jobs.register, jobs.postprocess
    prepare, cached_or_run = executors.job_args_and_prepare, executors.cached_or_run

    to_upload: list[Any] = []  # jobs that stay incomplete until their outputs are in storage

    def expand_resources(rule: Any, wildcards: Any, *args: Any, **options: Any) -> Any:
        theirs = expand(rule, wildcards, *args, **options)
        return with_values(theirs, hooks.resources(rule.name, wildcards, dict(theirs.items())))

    def mark_and_prepare(executor: Any, job: Any) -> Any:
        hooks.starting()
        with suppress(OSError):
            register(job)  # Snakemake itself does so only once the command is running
        return prepare(executor, job)

    def run(executor: Any, job: Any, function: Callable[..., None], *args: Any) -> None:
        if function == executor.spawn_job:
            cached_or_run(executor, job, function, *args)
        else:
            cached_or_run(executor, job, hooks.run, job, lambda: function(*args))

    def spawn_job(_: Any, job: Any) -> None:
        if not hooks.spawn(job):
            raise load("snakemake.exceptions:SpawnedJobError")

    async def conclude(job: Any, error: bool = False, **options: Any) -> None:
        hooks.exit_if_stopped(failed=error)
        with _without_updates([job] if error and keep_updates else []):
            await postprocess(job, error=error, **options)
        for each in hooks.concluded(job, failed=error):
            if not error and any(path.is_storage for path in each.output):
                to_upload.append(each)
            else:
                await record(each, succeeded=not error)

    async def record(job: Any, *, succeeded: bool) -> None:
        workflow = job.dag.workflow
        # Later releases leave the metadata to the submit host, unless it does not wait.
        with patched(workflow.remote_execution_settings, immediate_submit=succeeded):
            await type(workflow.persistence).finished(workflow.persistence, job)

    def take_over_records(dag: Any) -> None:
        async def upload_and_record() -> None:
            await type(dag).store_storage_outputs(dag)
            while to_upload:
                await record(to_upload.pop(), succeeded=True)

        persistence = dag.workflow.persistence
        patch(dag, store_storage_outputs=upload_and_record)
        patch(persistence, finished=_ignore_async)
        if keep_updates:
            patch(persistence, cleanup=_ignore)
            if any("backup" in name for name in dir(persistence)):  # early releases make none
                patch(persistence, backup_output=_ignore)

    before_dag(take_over_records)
    patch(rules, restart_times=property(lambda _: 0, _ignore), expand_resources=expand_resources)
    patch(jobs, register=_ignore, postprocess=conclude)
    patch(executors, job_args_and_prepare=mark_and_prepare, cached_or_run=run, spawn_job=spawn_job)
    if cores:
        patch(load("snakemake.workflow:Workflow"), cores=cores)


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


def metadata_files(job: Any) -> dict[str, Any]:
    """What Snakemake would write if the job succeeded now, by path. Nothing is written."""
    workflow, records = job.dag.workflow, {}
    recorder = cached(workflow, metadata_files, lambda: copy.copy(workflow.persistence))

    def keep(folder: str, record: Any, key: Any) -> None:
        records[str(recorder._record_path(folder, key))] = record

    if hasattr(recorder, "_io_write"):
        patch(recorder, _io_write=keep, _unmark_incomplete=_ignore)
    else:
        patch(recorder, _record=keep, _remove_incomplete_marker=_ignore)
    run_async(workflow, recorder.finished(job))
    return records


def run_snakemake(launch: Launch) -> bool:
    """Run exactly its targets."""
    cli = load("snakemake.cli")
    target_spec = load("snakemake_interface_executor_plugins.utils:TargetSpec")
    # A Snakefile may read its command line. Only there are the targets given as text.
    specs = (f"{t.rule}:" + ",".join(map("=".join, t.wildcards.items())) for t in launch.targets)
    sys.argv = ["snakemake", "--target-jobs", *specs, *launch.argv]
    try:
        parser, args = cli.parse_args(launch.argv)
        gc.freeze()
        gc.enable()
        patch(
            args,
            target_jobs=[target_spec(each.rule, each.wildcards) for each in launch.targets],
            wait_for_files=set(launch.wait_for),
            unneeded_temp_files=set(launch.unneeded_temp),
            scheduler="greedy",  # there is next to nothing to choose, so start no solver
            max_jobs_per_timespan=None,  # its timer would hold the job for another second
        )
        # Before 9.6.2 this hides a checkpoint, and a rule behind it gets its output for an input.
        if not launch.asks_checkpoints or version() >= (9, 6, 2):
            patch(args, allowed_rules={each.rule for each in launch.targets})
        return bool(cli.args_to_api(args, parser))
    except Exception as error:
        load("snakemake.exceptions:print_exception")(error)
        return False
