"""Direct jobs on the submit host: whether a job can be one, and the command for its runner.

A direct job runs its command or script with no Snakemake on the node: see jobstep/direct.py.
"""

import copy
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..jobstep.benchmark import Benchmark
from ..jobstep.cgroup import read_text
from ..jobstep.direct import LONGEST_ARGUMENT, DirectLaunch, File
from ..jobstep.late_values import MEMORY, TMPDIR
from ..jobstep.relay import with_holder
from ..jobstep.script import Script
from ..slurm.environment import not_passed_on
from . import late_defaults
from .direct_benchmarks import BENCHMARKS, benchmark_of, is_extended
from .direct_commands import CommandBuilder, NeedsSnakemake, ShellCall
from .direct_scripts import SCRIPTS, build_script
from .private import (
    Feature,
    cached,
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
    known_resources,
    params_take_resources,
    resource_constant,
    resource_expression,
)

DIRECT = Feature(
    "--oomaware-direct",
    {
        "Job": (
            "benchmark conda_env container_img_path env_modules is_cwl is_notebook is_script "
            "is_shadow is_shell is_template_engine is_wrapper params protected_output touch_output"
        ),
        "Persistence": "_io_write|_record _unmark_incomplete|_remove_incomplete_marker",
        "SourceCache": "cache_path runtime_cache_path",
        "Workflow": "conda_base_path sourcecache",
        "snakemake.rules:InputFiles": "_plainstrings",
        "snakemake.settings.types:ExecutionSettings": "cleanup_scripts",
        "snakemake.resources": "DefaultResources|Resources",
        "snakemake.shell": "MAX_ARG_LEN inspect logger os shell sp",
    },
)

# Flags that the runner implements, or that mean nothing inside a job. Any other, also one that a
# later Snakemake brings, needs Snakemake.
_IDLE_FLAGS = {"access_pattern", "local", "multiext", "path_modified", "report", "temp"}
_OUTPUT_FLAGS = {*_IDLE_FLAGS, "directory", "ensure", "protected", "touch"}
_BENCHMARK_FLAGS = {*_IDLE_FLAGS, "repeat"}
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
_DIRECT_ACTIONS = ("shell", "script", "wrapper")
_MOST_DATA = 2 << 20  # characters; the runner holds a few copies, within the job's memory
# In a Python script's preamble. It lists the folder of Snakemake's copy, which need not last.
_SEARCH_PATH = re.compile(r"sys\.path\.extend\(.*?\);")
_UNDECIDED = "<TBD>"  # how Snakemake writes a value that it has put off until the job runs
# Before the run, an input that is yet to be made can cause these two obstacles.
NO_COMMAND = "its command could not be worked out on the submit host"
UNDECIDED_PARAMS = "its params depend on a value that only the node knows, such as tmpdir"

_SECRET_NAME = re.compile(r"TOKEN(?!IZ)|SECRET|PASSW|CREDENTIAL|_KEY$", re.I)
_SHORTEST_SECRET = 4  # a shorter value is found in any command by chance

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
    directives: tuple[str, ...] = ()  # those in effect of cache and shadow
    input_flags: frozenset[str] = frozenset()
    output_flags: frozenset[str] = frozenset()  # with those of its logs
    benchmark_flags: frozenset[str] = frozenset()
    shared: frozenset[str] = _NEEDED_SHARED  # `--shared-fs-usage`
    has_record_files: bool = True  # Snakemake keeps its metadata in files, not in a database
    node_resources: tuple[str, ...] = ()  # those that it uses and that only its node can work out
    source_caches: tuple[str, ...] = ()
    secrets: Mapping[str, str] = field(default_factory=dict)  # environment variables
    lost_variables: tuple[str, ...] = ()  # the Snakefile sets them, and sbatch won't pass them on
    refusal: str = ""  # a reason that lies in Snakemake's code for its kind of rule
    # Known once the command has been worked out:
    command: str = ""
    data: str = ""  # what else is stored: a script's preamble, the columns of a benchmark
    is_edited: bool = False  # its script's file differs from the run's copy
    error: str = ""
    needs_script: bool = False  # it is too long for an argument, and wrapped in a special way


def obstacle(job: JobTraits) -> str:
    """Why the job needs Snakemake inside it; "" if it can run directly."""
    if not job.wanted:
        return "its rule has oom_direct=0"
    if job.action == "group":
        return "it is a group job"
    if job.action not in _DIRECT_ACTIONS:
        return f"its rule has `{job.action}:`"
    if job.directives:
        return f"its rule has `{job.directives[0]}:`"
    flags = (job.input_flags - _INPUT_FLAGS) | (job.output_flags - _OUTPUT_FLAGS)
    if flags := flags | (job.benchmark_flags - _BENCHMARK_FLAGS):
        return f"one of its files uses {_FLAG_NAMES.get(min(flags), min(flags))}()"
    if unshared := _NEEDED_SHARED - job.shared:
        return f"--shared-fs-usage leaves out {min(unshared)}"
    if not job.has_record_files:
        return "only Snakemake can write to the database of --persistence-backend"
    if job.node_resources:
        return f"its resource {job.node_resources[0]} is worked out on the node"
    if job.lost_variables:
        return f"the Snakefile sets ${job.lost_variables[0]}, which a job does not inherit"
    return job.refusal or _obstacle_in_work(job)


def _obstacle_in_work(job: JobTraits) -> str:
    text = f"{job.command}\n{job.data}"
    if job.error:
        return f"{NO_COMMAND} ({job.error})"
    if job.is_edited:
        return "its script has been edited since the run read it"
    if len(job.data) > _MOST_DATA:
        return "its config and params are too large to store for each job"
    if _UNDECIDED in text:
        return UNDECIDED_PARAMS
    if any(folder in text for folder in job.source_caches):
        return "it names a file from workflow.source_path()"
    for holder, held in (("command holds", job.command), ("config or params hold", job.data)):
        if names := [name for name, value in job.secrets.items() if _holds_secret(held, value)]:
            return f"its {holder} the value of ${min(names)}, which must not be written to disk"
    if job.needs_script:
        return "its command is very long, and runs in a container or under shell_exec"
    return ""


def _holds_secret(text: str, value: str) -> bool:
    """Whether the text holds the value, even as a shell, R, a pickle or JSON has it."""
    piece = max(value.split("'"), key=len)  # a shell's quoting changes only the apostrophes
    literals = (repr(piece), repr(os.fsencode(piece))[1:], json.dumps(piece))
    forms = (piece, *(literal[1:-1] for literal in literals))
    return len(value) >= _SHORTEST_SECRET and any(form in text for form in forms)


# From Snakemake's job to what the runner needs.


class _Work(NamedTuple):
    call: ShellCall
    commands: list[str]  # one for each run: a benchmark may `repeat()`
    script: Script | None
    benchmark: Benchmark | None
    default_memory: dict[str, Any]
    bound_paths: tuple[str, ...]  # this Python's folders, which a script's container gets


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
        if reason := obstacle(traits):
            return reason
        # In a dry run, a resource may wait for the size of an input that is yet to be made.
        values = dict.fromkeys(job.resources.keys(), 1) | known_resources(job.resources)
        return obstacle(self._build(job, traits, values)[0])

    def launch(self, job: Any, fallback: list[str], *, follows_mem: bool) -> DirectLaunch | None:
        """What the runner needs for a job that had no obstacle.

        None if its present size or attempt has brought one up.
        """
        traits, work = self._build(job, self._common, job.resources)
        if work is None or obstacle(traits):
            return None
        tmpdir, expands = _rule_tmpdir(job.rule) or (None, False)
        call, mem_mb = work.call, job.resources.get("mem_mb")
        follows_mem = follows_mem or _sees_all_resources(job.rule)
        return DirectLaunch(
            rule=job.rule.name,
            command=work.commands[0],
            shell=call.shell,
            set_env=call.set_env,
            unset_env=call.unset_env,
            workdir=self._workdir,
            tmpdir=tmpdir,
            expand_tmpdir=expands,
            inputs=self._inputs(job),
            outputs=[_runner_file(path, job) for path in job.output],
            logs=[_runner_file(path, job) for path in job.log],
            folders=self._mounted_folders(job),
            markers=marker_files(job),
            latency_wait=self._workflow.execution_settings.latency_wait,
            mem_mb=mem_mb if follows_mem and isinstance(mem_mb, int) else None,
            fallback=fallback,
            metadata=_metadata_files(job),
            repeats=tuple(work.commands[1:]),
            script=work.script,
            benchmark=work.benchmark,
            default_memory=work.default_memory,
            needs=work.bound_paths,
        )

    def _traits(self, job: Any) -> JobTraits:
        if job.is_group():
            return replace(self._common, action="group")
        return replace(
            cached(job.rule, DirectLauncher, lambda: self._rule_traits(job)),
            input_flags=_flags_of(job.input),
            output_flags=_flags_of([*job.output, *job.log]),
            benchmark_flags=_flags_of([job.benchmark] if job.benchmark else []),
        )

    def _rule_traits(self, job: Any) -> JobTraits:
        """The traits that all jobs of this job's rule share."""
        rule = job.rule
        action = next((name for name in _ACTIONS if getattr(job, f"is_{name}")), "run")
        used = {"cache": _is_cached(rule), "shadow": job.is_shadow}
        features = [SCRIPTS] * (not job.is_shell) + [BENCHMARKS] * bool(job.benchmark)
        refusal = next(filter(None, (feature.missing() for feature in features)), "")
        return replace(
            self._common,
            action=action,
            has_record_files=has_record_files(self._workflow),
            directives=tuple(name for name, is_used in used.items() if is_used),
            node_resources=() if refusal else _node_resources(rule),
            refusal=refusal,
        )

    def _build(self, job: Any, traits: JobTraits, values: Any) -> tuple[JobTraits, _Work | None]:
        """Build the work for these resources. Return the traits with what that has shown."""
        try:
            work = self._work(job, dict(values.items(), tmpdir=TMPDIR))
            for path in job.output:
                _checksum(path, job)
        except NeedsSnakemake as reason:
            return replace(traits, refusal=str(reason)), None
        except Exception as error:  # the Snakefile's own code; the Snakemake in the job reports it
            return replace(traits, error=type(error).__name__), None
        is_long = max(len(os.fsencode(each)) for each in work.commands) > LONGEST_ARGUMENT
        is_wrapped = bool(self._builder.container(job) or values.get("shell_exec"))
        preambles = work.script.preambles if work.script else ()
        cells = work.benchmark.cells.values() if work.benchmark else ()
        return replace(
            traits,
            command="\n".join(work.commands),
            data="\n".join([*(_SEARCH_PATH.sub("", each, count=1) for each in preambles), *cells]),
            needs_script=is_long and is_wrapped,
            is_edited=bool(work.script and work.script.is_edited()),
        ), work

    def _work(self, job: Any, own: dict[str, Any]) -> _Work:
        if late_defaults.change_params(job):
            raise NeedsSnakemake("its params read memory or disk, which its rule does not set")
        values = late_defaults.added_to(own, job) if _sees_all_resources(job.rule) else own
        memory = {} if "mem_mb" in own else {n: values[n] for n in MEMORY if n in values}
        resources = with_values(job.resources, values | {name: MEMORY[name] for name in memory})
        arguments = self._builder.arguments(job, resources)
        numbers = range(job.benchmark_repeats) if job.benchmark else [None]
        runs = [{**arguments, "bench_iteration": number} for number in numbers]
        bound: tuple[str, ...]
        if job.is_shell:
            calls, script, bound = [self._builder.build(job, each) for each in runs], None, ()
        else:
            with _importable(str(self._workflow.workdir_init)):
                call, script = build_script(job, runs, self._builder)
                bound = tuple(path for path in sys.path if f"--bind {path!r}:" in call.command)
            calls = [call] * len(runs)
        commands = [call.command for call in calls]
        if image := self._builder.container(job):
            commands = [with_holder(command, str(image)) for command in commands]
        benchmark = benchmark_of(job, resources) if job.benchmark else None
        return _Work(calls[0], commands, script, benchmark, memory, bound)

    def _inputs(self, job: Any) -> list[str]:
        """Without Snakemake's copies of a wrapper's files, whose text the runner has."""
        paths = map(str, job.get_wait_for_files())
        return [path for path in paths if not path.startswith(self._common.source_caches)]

    def _mounted_folders(self, job: Any) -> list[str]:
        """Snakemake's own folders, which it binds into a container if they exist here."""
        paths = getattr(self._workflow, "runtime_paths", ()) if self._builder.container(job) else ()
        return [os.path.abspath(path) for path in paths if os.path.exists(path)]


@contextmanager
def _importable(folder: str) -> Iterator[None]:
    """A script inherits Snakemake's `sys.path`. In a job, `python -m` adds its folder to that."""
    is_new = folder not in sys.path
    if is_new:
        sys.path.append(folder)
    try:
        yield
    finally:
        if is_new:
            sys.path.remove(folder)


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


def _sees_all_resources(rule: Any) -> bool:
    return not rule.shellcmd or is_extended(rule)


def _node_resources(rule: Any) -> tuple[str, ...]:
    """The resources that reach the command, and whose value may be another on the node."""
    sees_all = _sees_all_resources(rule) or params_take_resources(rule)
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
