"""Direct jobs on the submit host: whether a job can be one, and what its runner is told."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..jobstep.cgroup import read_text
from ..jobstep.container import with_holder
from ..jobstep.direct import LONGEST_ARGUMENT, TMPDIR, DirectLaunch, File
from ..policy.direct import JobTraits, obstacle
from ..slurm.environment import not_passed_on
from . import compat
from .compat import CommandBuilder, ShellCall

_ACTIONS = ("shell", "script", "notebook", "wrapper", "cwl", "template_engine")
_SECRET_NAME = re.compile(r"TOKEN(?!IZ)|SECRET|PASSW|CREDENTIAL|_KEY$", re.I)
# In a resource's expression, from the command line or a profile:
_ASKS_THE_NODE = re.compile(r"[$~]|system_tmpdir|shutil|choose_|__import__")
_QUOTED = re.compile(r"""(['"])(?!~)([^'"\\]+)\1""")
_BARE_PATH = re.compile(r"(?!(wildcards|input|attempt|threads|system_tmpdir)\b)[\w/${}.~-]+")


class DirectLauncher:
    """One for a workflow. It reads a job as it is now, so with the grant that it was shown last."""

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
        """For a job without an obstacle. None if one has come up with this size or attempt."""
        traits, call = self._build(job, self._common)
        if call is None or obstacle(traits):
            return None
        tmpdir, expands = _tmpdir(job.rule) or (None, False)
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
            outputs=[_file(path, job) for path in job.output],
            logs=[_file(path, job) for path in job.log],
            folders=self._mounted_folders(job),
            markers=compat.marker_files(job),
            latency_wait=self._workflow.execution_settings.latency_wait,
            mem_mb=mem_mb if follows_mem and isinstance(mem_mb, int) else None,
            fallback=fallback,
            metadata=compat.metadata_files(job),
        )

    def _traits(self, job: Any) -> JobTraits:
        if job.is_group():
            return replace(self._common, action="group")
        return replace(
            compat.cached(job.rule, DirectLauncher, lambda: self._rule_traits(job)),
            input_flags=_flags(job.input),
            output_flags=_flags([*job.output, *job.log]),
        )

    def _rule_traits(self, job: Any) -> JobTraits:
        """Those that all jobs of its rule share."""
        rule = job.rule
        action = next((name for name in _ACTIONS if getattr(job, f"is_{name}")), "run")
        used = {
            "benchmark": rule.benchmark,
            "cache": compat.is_cached(rule),
            "shadow": job.is_shadow,
        }
        return replace(
            self._common,
            action=action,
            has_record_files=compat.has_record_files(self._workflow),
            directives=tuple(name for name, is_used in used.items() if is_used),
            node_resources=_node_resources(rule) if action == "shell" else (),
        )

    def _build(self, job: Any, traits: JobTraits) -> tuple[JobTraits, ShellCall | None]:
        """The command, and the traits with what is known of it."""
        try:
            values = dict(job.resources.items(), tmpdir=TMPDIR)
            call = self._builder.build(job, compat.with_values(job.resources, values))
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
        """Snakemake's own, which it binds into a container if they exist here."""
        paths = getattr(self._workflow, "runtime_paths", ()) if self._builder.container(job) else ()
        return [os.path.abspath(path) for path in paths if os.path.exists(path)]


def _set_since_start() -> list[str]:
    """The variables that this process has set, which is to say its Snakefile."""
    at_start = set(read_text("/proc/self/environ").split("\0"))
    return [name for name, value in os.environ.items() if f"{name}={value}" not in at_start]


def _flags(paths: Iterable[Any]) -> frozenset[str]:
    return frozenset(name for path in paths for name, value in path.flags.items() if value)


def _file(path: Any, job: Any) -> File:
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
    sees_all = compat.params_take_resources(rule)
    others = (
        name
        for name, resource in rule.resources.items()
        if name != "tmpdir" and _ASKS_THE_NODE.search(compat.expression(resource) or "")
        if sees_all or name in rule.shellcmd or name == "shell_exec"
    )
    return (*others, *([] if _tmpdir(rule) else ["tmpdir"]))


@compat.once
def _tmpdir(rule: Any) -> tuple[str | None, bool] | None:
    """The runner's `tmpdir` and `expand_tmpdir`; None if it takes Python to work the folder out."""
    resource = rule.resources.get("tmpdir")
    text = compat.expression(resource)
    if text is None:
        value = compat.constant(resource)
        return (value, False) if value and isinstance(value, str) else None
    if text == "system_tmpdir":
        return None, False
    expands = compat.expands_expressions()
    if not expands and re.search(r"[$~]", text):
        return None
    if quoted := _QUOTED.fullmatch(text):
        return quoted[2], expands
    return (text, expands) if _BARE_PATH.fullmatch(text) else None
