"""Getting a job's shell command out of Snakemake, without running it."""

import importlib
import inspect
import math
import os
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from .private import deployment_methods, do_nothing, load

# Snakemake removes these for conda. A node may have them although the submit host has not.
_SEARCH_PATHS = ("PERL5LIB", "PERLLIB", "PYTHONPATH", "R_LIBS")


class NeedsSnakemake(Exception):
    """The job can't run directly, for the reason in its text."""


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

    def build(self, job: Any, arguments: Mapping[str, Any]) -> ShellCall:
        """The job's command. Raises whatever the Snakefile's code or Snakemake raises."""
        return self.capture(partial(call_rule, job, arguments, "shell", self.shell))

    def container(self, job: Any) -> str | None:
        return job.container_img_path if "APPTAINER" in self._methods else None

    @cached_property
    def shell(self) -> Callable[..., None]:
        """The copy of `shell()`, for use under `capture`."""

        def popen(command: str, *, env: Mapping[str, str | None], **options: Any) -> None:
            raise _Started(command, options.get("executable") or "/bin/sh", env)

        shell = self._module.shell
        if shell.__new__.__globals__ is not vars(self._module):
            raise TypeError("`shell` is not the function that this executor knows")
        private = with_globals(
            shell.__new__,
            sp=_module_with(self._module.sp, Popen=popen),
            os=_module_with(os, environ=self._inherited),
            inspect=_module_with(inspect, stack=list),  # the real one reads every caller's source
            logger=SimpleNamespace(info=do_nothing, debug=do_nothing, shellcmd=do_nothing),
            MAX_ARG_LEN=math.inf,  # the runner writes a long command's script, on the node
        )
        copy = partial(private, shell)  # adds no frame: `shell()` reads its caller's variables
        self.capture(lambda: copy(":"))  # a harmless command proves that it starts no process
        return copy

    def capture(self, call: Callable[[], None]) -> ShellCall:
        try:
            call()
        except _Started as started:
            command, shell, env = started.args
            changed = {name: str(value) for name, value in env.items() if value is not None}
            return ShellCall(command, shell, changed, sorted(self._inherited.keys() - env.keys()))
        raise TypeError("the rule started no command")

    def arguments(self, job: Any, resources: Any) -> dict[str, Any]:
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
            "is_shell": job.is_shell,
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


def call_rule(
    job: Any, arguments: Mapping[str, Any], directive: str, stand_in: Callable[..., None]
) -> None:
    """Call the rule's function, with a stand-in for `shell`, `script` or `wrapper`."""
    function = job.rule.run_func
    code, real = function.__code__, load(f"snakemake.{directive}:{directive}")
    if directive not in code.co_names or function.__globals__[directive] is not real:
        raise NeedsSnakemake(f"`{directive}` is not Snakemake's own function in its Snakefile")
    names = code.co_varnames[: code.co_argcount - len(function.__defaults__ or ())]
    with_globals(function, **{directive: stand_in})(*(arguments[name] for name in names))


def with_globals(function: FunctionType, **names: object) -> FunctionType:
    """The same function, but with other values for some of its global names."""
    space = function.__globals__ | names
    twin = FunctionType(function.__code__, space, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _module_with(module: object, **names: object) -> SimpleNamespace:
    return SimpleNamespace(**(vars(module) | names))
