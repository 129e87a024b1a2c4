"""Looking at a workflow or a profile as a run would, for the commands that run nothing.

Snakemake's own command line does the work, so that profiles and every option mean what they
mean in a run. It is stopped when the DAG is built.
"""

import io
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from snakemake import cli
from snakemake.io import apply_wildcards, glob_wildcards
from snakemake.settings.enums import Quietness
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from ..errors import UsageError
from ..model.attempts import Identity
from ..model.job import JobSpec
from ..slurm.sbatch import job_comment
from .job_view import JobView, look_at
from .private import RUNNING, Feature, load, patch, patched
from .rules import known_resources, members_of

_T = TypeVar("_T")
_NOT_A_RUN = "After `--`, give the options of a run, and no other action such as --unlock."
LOOKING = Feature(
    "looking at a workflow without running it",
    {
        "Arguments": "dryrun executor nolock touch",
        "DAG": "get_job_group postprocess sanitize_local_storage_copies",
        "GroupJob": "finalize",
        "Job": "reset_params_and_resources",
        "Rule": "benchmark wildcard_names",
        "Workflow": "execute executor_settings",
        "snakemake.api:DAGApi": "execute_workflow",
        "snakemake.cli": "OutputSettings get_argument_parser",
        "snakemake.io": "apply_wildcards glob_wildcards",
    },
)


class _OurError(BaseException):
    """Carries an error of ours past Snakemake's error handling."""


class _DagBuilt(BaseException):
    """Ends `Workflow.execute` early."""


def inspect_workflow(argv: Sequence[str], look: Callable[[Any], _T]) -> _T:
    """Call `look` with the workflow that `snakemake ARGV` would run, in its working directory.

    Meanwhile all that is printed goes to stderr. Snakemake prints its own errors.
    """
    RUNNING.require()
    LOOKING.require()
    results: list[_T] = []

    def keep_result(workflow: Any) -> None:
        try:
            results.append(look(workflow))
        except (UsageError, OSError) as error:
            raise _OurError(error) from None

    try:
        with redirect_stdout(sys.stderr), _stopping_at_dag(keep_result, _refuse):
            no_error = cli.args_to_api(*_parse_as_run(argv))
    except _OurError as leave:
        raise leave.args[0] from None
    except SystemExit as stop:  # argparse, or the Snakefile itself
        said = stop.code if isinstance(stop.code, str) else "see its message above"
        raise UsageError(f"Snakemake stopped before it had built the DAG: {said}.") from None
    except Exception as error:
        raise UsageError(f"Snakemake can't use these options: {error}") from error
    if not results:
        raise UsageError(
            _NOT_A_RUN if no_error else "Snakemake can't load the workflow; see above."
        )
    return results[0]


def _parse_as_run(argv: Sequence[str]) -> tuple[Any, Any]:
    """Parse the options as those of a real run. A dry run would cap threads and ignore groups."""
    parser, args = cli.parse_args(list(argv))
    patch(args, executor="oomaware", jobs=args.jobs or sys.maxsize)
    patch(args, dryrun=False, touch=False, nolock=True)
    if hasattr(args, "logger"):  # plugins for that came with Snakemake 9
        patch(args, logger=[])
    return args, parser


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise _OurError(UsageError(_NOT_A_RUN))


@contextmanager
def _stopping_at_dag(look: Callable[[Any], None], refuse: Callable[..., None]) -> Iterator[None]:
    """Patch Snakemake so that a run builds its DAG, calls `look` with its workflow, and ends.

    It does not lock, deploy or start anything. Any action but a run calls `refuse`.
    """
    api = load("snakemake.api:DAGApi")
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
        """Leave the local copies of outputs in storage, which another run may be using."""

    def without_log_file_or_banner(**settings: Any) -> Any:
        quiet = {*(settings.get("quiet") or ()), Quietness.HOST}
        dry = {"dryrun": True} if "dryrun" in settings else {}  # Snakemake 8 has no such setting
        return output_settings(**settings | dry | {"quiet": quiet})

    actions = [name for name in vars(api) if name[0] != "_" and name != "execute_workflow"]
    with (
        patched(cli, OutputSettings=without_log_file_or_banner),
        patched(workflows, execute=look_instead),
        patched(dags, init=build_and_stop, sanitize_local_storage_copies=keep_files),
        patched(api, **dict.fromkeys(actions, refuse)),
    ):
        yield


def read_profile(text: str) -> tuple[Any, list[str]]:
    """Read a profile's text into our settings and the keys that Snakemake does not know.

    Raises ValueError if Snakemake can't parse it.
    """
    said = io.StringIO()
    try:
        with redirect_stderr(said), redirect_stdout(said):
            parser = cli.get_argument_parser()
            args, unknown = parser.parse_known_args([], config_file_contents=text, env_vars={})
        settings = ExecutorPluginRegistry().get_plugin("oomaware").get_settings(args)
    except SystemExit:
        raise ValueError(said.getvalue().rpartition("error: ")[2].strip()) from None
    except Exception as error:  # its parsers of single options raise many kinds
        raise ValueError(str(error)) from error
    keys = (word.partition("=")[0] for word in unknown if word.startswith("--"))
    return settings, list(dict.fromkeys(key.removeprefix("--") for key in keys))


class Upcoming:
    """The jobs that a run of the workflow would start, for `oomaware plan`."""

    def __init__(self, workflow: Any) -> None:
        self._dag = workflow.dag
        order = {rule.name: place for place, rule in enumerate(workflow.rules)}
        jobs = (job for job in self._dag.needrun_jobs() if not job.rule.norun)
        self._jobs = sorted(jobs, key=lambda job: (order[job.rule.name], job.jobid))
        self.local_count = sum(job.is_local for job in self._jobs)
        self.checkpoints = sorted({job.rule.name for job in self._jobs if job.is_checkpoint})

    def remote(self) -> Iterator[Any]:
        """Each job or group that would be submitted, in the Snakefile's order."""
        jobs = (self._dag.get_job_group(job) or job for job in self._jobs if not job.is_local)
        for job in dict.fromkeys(jobs):
            if job.is_group():
                job.finalize()
            job.reset_params_and_resources()  # until then, older releases skip their functions
            yield job

    def lacks_input(self, job: Any) -> bool:
        return not all(map(os.path.exists, job.input))

    def unknown_resources(self, job: Any) -> set[str]:
        """The resources that depend on an input that does not exist yet, except disk space."""
        return {
            name
            for member in members_of(job)
            for name in {*member.resources.keys()} - known_resources(member.resources).keys()
            if not name.startswith(("disk", "tmpdir", "update_file_"))
        }


class JobLookup:
    """Finds the job that a benchmark file or a past SLURM job belongs to, for `oomaware import`.

    The identities have no code digest, since nothing says which code ran then.
    """

    def __init__(self, workflow: Any) -> None:
        self._rules = {rule.name: rule for rule in workflow.rules}
        self._jobs = list(workflow.dag.jobs)

    def benchmarks(self) -> Iterator[tuple[Path, Identity]]:
        """Each benchmark file with its job: the DAG's, then others that fit exactly one rule."""
        jobs = {str(job.benchmark): job for job in self._jobs if job.benchmark}
        for path, job in jobs.items():
            if os.path.isfile(path):
                yield Path(path), _identity(job)
        others = defaultdict(list)
        for rule in self._rules.values():
            for path, wildcards in _files_like(rule.benchmark):
                others[path].append(Identity(rule.name, wildcards))
        for path, owners in sorted(others.items()):
            if path not in jobs and len(owners) == 1 and os.path.isfile(path):
                yield Path(path), owners[0]

    def by_comment(self, comment: str, array_task: str = "") -> Identity | None:
        """The job that a SLURM comment names; None if it names no rule.

        If the DAG has no single such job, the wildcards are made from the comment. All tasks of an
        array have the first one's comment, so they are told apart by `array_task`.
        """
        rule, values = next(
            (each for each in _rules_in_comment(comment) if each[0] in self._rules), ("", "")
        )
        if not rule:
            return None
        if array_task:
            return Identity(rule, {"array_task": array_task})
        jobs = self._by_comment.get(comment, ())
        if len(jobs) == 1:
            return _identity(jobs[0])
        names = list(self._rules[rule].wildcard_names)
        name = names[0] if len(names) == 1 else "wildcards"
        return Identity(rule, {name: values} if values else {})

    def spec(self, rule: str) -> JobSpec | None:
        """One of the rule's jobs. None if the DAG has none, or its params need a missing input."""
        try:
            job = next(job for job in self._jobs if job.rule.name == rule)
            return JobView(job, lambda request: request, will_run=False).spec
        except Exception:  # also from the Snakefile's own code
            return None

    @cached_property
    def _by_comment(self) -> dict[str, list[Any]]:
        jobs = defaultdict(list)
        for job in self._jobs:
            jobs[job_comment(Identity(job.rule.name, _wildcards_of(job)))].append(job)
        return jobs


def _rules_in_comment(comment: str) -> Iterator[tuple[str, str]]:
    """Each rule that a comment may name, the longest first, with the joined wildcard values."""
    text = rule = comment.removeprefix("rule_") if comment.startswith("rule_") else ""
    while rule:
        yield rule, text.removeprefix(rule).removeprefix("_wildcards_")
        rule = rule.rpartition("_wildcards_")[0]


def _identity(job: Any) -> Identity:
    return Identity(job.rule.name, _wildcards_of(job), input_mb=look_at(job.input)[1])


def _wildcards_of(job: Any) -> dict[str, str]:
    return {name: str(value) for name, value in job.wildcards.items()}


def _files_like(pattern: Any) -> Iterator[tuple[str, dict[str, str]]]:
    """The files that fit a pattern, with their wildcards.

    Values with a slash are left out, as they would reach into the folders of other rules.
    """
    if not isinstance(pattern, str) or not pattern or callable(pattern):
        return
    found = glob_wildcards(str(pattern))._asdict()
    for values in zip(*found.values(), strict=True) if found else [()]:
        if not any("/" in value for value in values):
            wildcards = dict(zip(found, values, strict=True))
            yield str(apply_wildcards(str(pattern), wildcards)), wildcards
