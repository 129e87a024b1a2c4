"""Direct jobs on the submit host: whether a job can be one, and the command for its runner.

A direct job runs its shell command with no Snakemake on the node. Its runner is jobstep/direct.py.
"""

import copy
import importlib
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from ..jobstep.cgroup import read_text
from ..jobstep.direct import LONGEST_ARGUMENT, TMPDIR, DirectLaunch, File
from ..jobstep.relay import with_holder
from ..slurm.environment import not_passed_on
from .private import (
    Feature,
    cached,
    deployment_methods,
    do_nothing,
    has_record_files,
    marker_files,
    once,
    patch,
    run_async,
    with_values,
)
from .rules import (
    expands_expressions,
    params_take_resources,
    resource_constant,
    resource_expression,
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

# Flags that the runner implements, or that mean nothing inside a job. Any other, also one that a
# later Snakemake brings, needs Snakemake.
_OUTPUT_FLAGS = {
    *("directory", "ensure", "protected", "touch"),
    *("access_pattern", "local", "multiext", "path_modified", "report", "temp"),
}
_INPUT_FLAGS = {
    *_OUTPUT_FLAGS,  # an input that is `rules.NAME.output` keeps them
    *("ancient", "before_update", "checkpoint_target", "from_queue", "unpack", "update"),
}
_FLAG_NAMES = {"storage_object": "storage", "sourcecache_entry": "workflow.source_path"}
# What --shared-fs-usage must list.
_NEEDED_SHARED = frozenset(
    ["input-output", "persistence", "software-deployment", "source-cache", "sources"]
)
# The directives that say what a rule runs, besides `run:`.
_ACTIONS = ("shell", "script", "notebook", "wrapper", "cwl", "template_engine")
_UNDECIDED = "<TBD>"  # how Snakemake writes a value that it has put off until the job runs

_SECRET_NAME = re.compile(r"TOKEN(?!IZ)|SECRET|PASSW|CREDENTIAL|_KEY$", re.I)
_SHORTEST_SECRET = 4  # a shorter value is found in any command by chance
# Snakemake removes these for conda. A node may have them although the submit host has not.
_SEARCH_PATHS = ("PERL5LIB", "PERLLIB", "PYTHONPATH", "R_LIBS")

# In a resource's expression, from the command line or a profile:
_ASKS_THE_NODE = re.compile(r"[$~]|system_tmpdir|shutil|choose_|__import__")
_QUOTED = re.compile(r"""(['"])(?!~)([^'"\\]+)\1""")
_BARE_PATH = re.compile(r"(?!(wildcards|input|attempt|threads|system_tmpdir)\b)[\w/${}.~-]+")


# Which jobs can run directly.


@dataclass(frozen=True, slots=True)
class JobTraits:
    """What decides whether a job can run directly. The defaults describe a plain `shell:` job."""

    wanted: bool = True  # False with `oom_direct=0`
    action: str = "shell"  # the directive that says what to run, or "group"
    directives: tuple[str, ...] = ()  # those in effect of benchmark, cache and shadow
    input_flags: frozenset[str] = frozenset()
    output_flags: frozenset[str] = frozenset()  # with those of its logs
    shared: frozenset[str] = _NEEDED_SHARED  # `--shared-fs-usage`
    has_record_files: bool = True  # Snakemake keeps its metadata in files, not in a database
    node_resources: tuple[str, ...] = ()  # those that it uses and that only its node can work out
    source_caches: tuple[str, ...] = ()
    secrets: Mapping[str, str] = field(default_factory=dict)  # environment variables
    lost_variables: tuple[str, ...] = ()  # the Snakefile sets them, and sbatch won't pass them on
    # Known once the command has been worked out:
    command: str = ""
    error: str = ""
    needs_script: bool = False  # it is too long for an argument, and wrapped in a special way


def obstacle(job: JobTraits) -> str:
    """Why the job needs Snakemake inside it; "" if it can run directly."""
    if not job.wanted:
        return "its rule has oom_direct=0"
    if job.action == "group":
        return "it is a group job"
    if job.action != "shell":
        return f"its rule has `{job.action}:`, not `shell:`"
    if job.directives:
        return f"its rule has `{job.directives[0]}:`"
    if flags := (job.input_flags - _INPUT_FLAGS) | (job.output_flags - _OUTPUT_FLAGS):
        return f"one of its files uses {_FLAG_NAMES.get(min(flags), min(flags))}()"
    if unshared := _NEEDED_SHARED - job.shared:
        return f"--shared-fs-usage leaves out {min(unshared)}"
    if not job.has_record_files:
        return "only Snakemake can write to the database of --persistence-backend"
    if job.node_resources:
        return f"its resource {job.node_resources[0]} is worked out on the node"
    if job.lost_variables:
        return f"the Snakefile sets ${job.lost_variables[0]}, which a job does not inherit"
    if job.error:
        return f"its command could not be worked out on the submit host ({job.error})"
    if _UNDECIDED in job.command:
        return "its params depend on a value that only the node knows, such as tmpdir"
    if any(folder in job.command for folder in job.source_caches):
        return "its command names a file from workflow.source_path()"
    if names := [name for name, value in job.secrets.items() if _holds_secret(job.command, value)]:
        return f"its command holds the value of ${min(names)}, which must not be written to disk"
    if job.needs_script:
        return "its command is very long, and runs in a container or under shell_exec"
    return ""


def _holds_secret(command: str, value: str) -> bool:
    """Whether the command holds the value, even quoted. Quoting changes only its apostrophes."""
    longest = max(value.split("'"), key=len)
    return len(value) >= _SHORTEST_SECRET and longest in command


# From Snakemake's job to what the runner needs.


class ShellCall(NamedTuple):
    """How Snakemake would have started the command."""

    command: str
    shell: str
    set_env: dict[str, str]
    unset_env: list[str]


class DirectLauncher:
    """Prepares a workflow's direct jobs, each with the resources that are set on it at the time."""

    def __init__(self, workflow: Any, passed_on: Mapping[str, str]) -> None:
        """`passed_on` are the variables that the workflow declares for its jobs."""
        self._workflow = workflow
        self._workdir = os.getcwd()
        self._builder = CommandBuilder(workflow)
        sources, shared = workflow.sourcecache, workflow.storage_settings.shared_fs_usage
        # Early releases leave the Snakefile's own `envvars:` out of `passed_on`.
        names = {*workflow.envvars, *filter(_SECRET_NAME.search, os.environ)}
        secrets = {name: os.environ.get(name, "") for name in names}
        self._common = JobTraits(
            shared=frozenset(usage.item_to_choice() for usage in shared),
            source_caches=(f"{sources.cache_path}/", f"{sources.runtime_cache_path}/"),
            secrets={**secrets, **passed_on},
            lost_variables=tuple(not_passed_on(os.environ, _set_since_start())),
        )

    def obstacle(self, job: Any, *, wanted: bool) -> str:
        """Why the job needs Snakemake inside it; "" if it can run directly."""
        traits = replace(self._traits(job), wanted=wanted)
        return obstacle(traits) or obstacle(self._build(job, traits)[0])

    def launch(self, job: Any, fallback: list[str], *, follows_mem: bool) -> DirectLaunch | None:
        """What the runner needs for a job that had no obstacle.

        None if its present size or attempt has brought one up.
        """
        traits, call = self._build(job, self._common)
        if call is None or obstacle(traits):
            return None
        tmpdir, expands = _rule_tmpdir(job.rule) or (None, False)
        mem_mb = job.resources.get("mem_mb")
        return DirectLaunch(
            rule=job.rule.name,
            command=call.command,
            shell=call.shell,
            set_env=call.set_env,
            unset_env=call.unset_env,
            workdir=self._workdir,
            tmpdir=tmpdir,
            expand_tmpdir=expands,
            inputs=[str(path) for path in job.get_wait_for_files()],
            outputs=[_runner_file(path, job) for path in job.output],
            logs=[_runner_file(path, job) for path in job.log],
            folders=self._mounted_folders(job),
            markers=marker_files(job),
            latency_wait=self._workflow.execution_settings.latency_wait,
            mem_mb=mem_mb if follows_mem and isinstance(mem_mb, int) else None,
            fallback=fallback,
            metadata=_metadata_files(job),
        )

    def _traits(self, job: Any) -> JobTraits:
        if job.is_group():
            return replace(self._common, action="group")
        return replace(
            cached(job.rule, DirectLauncher, lambda: self._rule_traits(job)),
            input_flags=_flags_of(job.input),
            output_flags=_flags_of([*job.output, *job.log]),
        )

    def _rule_traits(self, job: Any) -> JobTraits:
        """The traits that all jobs of this job's rule share."""
        rule = job.rule
        action = next((name for name in _ACTIONS if getattr(job, f"is_{name}")), "run")
        used = {
            "benchmark": rule.benchmark,
            "cache": _is_cached(rule),
            "shadow": job.is_shadow,
        }
        return replace(
            self._common,
            action=action,
            has_record_files=has_record_files(self._workflow),
            directives=tuple(name for name, is_used in used.items() if is_used),
            node_resources=_node_resources(rule) if action == "shell" else (),
        )

    def _build(self, job: Any, traits: JobTraits) -> tuple[JobTraits, ShellCall | None]:
        """Build the command. Return the traits with what that has shown, and the call if any."""
        try:
            values = dict(job.resources.items(), tmpdir=TMPDIR)
            call = self._builder.build(job, with_values(job.resources, values))
            if image := self._builder.container(job):
                call = call._replace(command=with_holder(call.command, str(image)))
            for path in job.output:
                _checksum(path, job)
        except Exception as error:  # the Snakefile's own code; the Snakemake in the job reports it
            return replace(traits, error=type(error).__name__), None
        is_long = len(os.fsencode(call.command)) > LONGEST_ARGUMENT
        needs_script = is_long and bool(self._builder.container(job) or "shell_exec" in values)
        return replace(traits, command=call.command, needs_script=needs_script), call

    def _mounted_folders(self, job: Any) -> list[str]:
        """Snakemake's own folders, which it binds into a container if they exist here."""
        paths = getattr(self._workflow, "runtime_paths", ()) if self._builder.container(job) else ()
        return [os.path.abspath(path) for path in paths if os.path.exists(path)]


def _is_cached(rule: Any) -> bool:
    """Whether `--cache` is in effect for the rule."""
    workflow = rule.workflow
    if hasattr(workflow, "get_cache_mode"):
        return bool(workflow.get_cache_mode(rule))
    return workflow.workflow_settings.cache is not None and bool(rule.cache and rule.cache.output)


def _metadata_files(job: Any) -> dict[str, Any]:
    """The metadata that Snakemake would write if the job succeeded now, by path. Writes nothing."""
    workflow, records = job.dag.workflow, {}
    recorder = cached(workflow, _metadata_files, lambda: copy.copy(workflow.persistence))

    def keep(folder: str, record: Any, key: Any) -> None:
        records[str(recorder._record_path(folder, key))] = record

    if hasattr(recorder, "_io_write"):
        patch(recorder, _io_write=keep, _unmark_incomplete=do_nothing)
    else:
        patch(recorder, _record=keep, _remove_incomplete_marker=do_nothing)
    run_async(workflow, recorder.finished(job))
    return records


def _set_since_start() -> list[str]:
    """The environment variables that the Snakefile has set since this process started."""
    at_start = set(read_text("/proc/self/environ").split("\0"))
    return [name for name, value in os.environ.items() if f"{name}={value}" not in at_start]


def _flags_of(paths: Iterable[Any]) -> frozenset[str]:
    return frozenset(name for path in paths for name, value in path.flags.items() if value)


def _runner_file(path: Any, job: Any) -> File:
    return File(
        path=str(path),
        directory=bool(path.is_directory),
        touch=path in job.touch_output,
        protected=path in job.protected_output,
        non_empty=bool(_ensured(path).get("non_empty")),
        checksum=_checksum(path, job),
    )


def _ensured(path: Any) -> Mapping[str, Any]:
    return path.flags.get("ensure") or {}


def _checksum(path: Any, job: Any) -> str:
    ensured = _ensured(path)
    expected = ensured.get("checksum") or ensured.get("sha256")  # early releases know only SHA-256
    if not expected:
        return ""
    algorithm = ensured.get("checksum_algorithm", "sha256")
    return f"{algorithm}:{expected(job.wildcards) if callable(expected) else expected}"


def _node_resources(rule: Any) -> tuple[str, ...]:
    """The resources that reach the command, and whose value may be another on the node."""
    sees_all = params_take_resources(rule)
    others = (
        name
        for name, resource in rule.resources.items()
        if name != "tmpdir" and _ASKS_THE_NODE.search(resource_expression(resource) or "")
        if sees_all or name in rule.shellcmd or name == "shell_exec"
    )
    return (*others, *([] if _rule_tmpdir(rule) else ["tmpdir"]))


@once
def _rule_tmpdir(rule: Any) -> tuple[str | None, bool] | None:
    """The runner's `tmpdir` and `expand_tmpdir`; None if it takes Python to work the folder out."""
    resource = rule.resources.get("tmpdir")
    text = resource_expression(resource)
    if text is None:
        value = resource_constant(resource)
        return (value, False) if value and isinstance(value, str) else None
    if text == "system_tmpdir":
        return None, False
    expands = expands_expressions()
    if not expands and re.search(r"[$~]", text):
        return None
    if quoted := _QUOTED.fullmatch(text):
        return quoted[2], expands
    return (text, expands) if _BARE_PATH.fullmatch(text) else None


# Getting the command out of Snakemake.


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
        """The job's command. Raises whatever the Snakefile's code or Snakemake raises."""
        function = job.rule.run_func
        if function.__globals__["shell"] is not self._module.shell or not self._is_safe:
            raise TypeError("`shell` is not the function that this executor knows")
        arguments = self._arguments(job, resources)
        code = function.__code__
        names = code.co_varnames[: code.co_argcount - len(function.__defaults__ or ())]
        rule = _with_globals(function, shell=self._shell)
        return self._capture(lambda: rule(*(arguments[name] for name in names)))

    def container(self, job: Any) -> str | None:
        return job.container_img_path if "APPTAINER" in self._methods else None

    @cached_property
    def _is_safe(self) -> bool:
        """Whether the copy of `shell()` starts no process. A harmless command tests that."""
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
        private = _with_globals(
            shell.__new__,
            sp=_module_with(self._module.sp, Popen=popen),
            os=_module_with(os, environ=self._inherited),
            inspect=_module_with(inspect, stack=list),  # the real one reads every caller's source
            logger=SimpleNamespace(info=do_nothing, debug=do_nothing, shellcmd=do_nothing),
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


def _with_globals(function: FunctionType, **names: object) -> FunctionType:
    """The same function, but with other values for some of its global names."""
    space = function.__globals__ | names
    twin = FunctionType(function.__code__, space, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _module_with(module: object, **names: object) -> SimpleNamespace:
    return SimpleNamespace(**(vars(module) | names))
