"""A Snakemake workflow, in our terms: its options, and how a job starts its own Snakemake."""

import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake import spawn_jobs
from snakemake_interface_common.utils import not_iterable
from snakemake_interface_executor_plugins.settings import SharedFSUsage
from snakemake_interface_executor_plugins.utils import format_cli_value

from .. import jobstep
from ..jobstep.spool import Ticket
from ..model.job import Resources
from ..model.request import Request
from ..settings import common_settings
from .job import JobView, keys_of, resources_at

_PACKAGE = jobstep.__name__.rpartition(".")[0]


class WorkflowView:
    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self._factory = workflow.spawned_job_args_factory
        self._shared = workflow.storage_settings.shared_fs_usage
        self.start_dir = Path(workflow.workdir_init)  # after --directory, before `workdir:`
        self.workdir = Path.cwd()
        self.immediate_submit: bool = workflow.remote_execution_settings.immediate_submit
        self.calls_per_second: float = (
            workflow.remote_execution_settings.max_status_checks_per_second
        )
        self.latency_wait: float = workflow.execution_settings.latency_wait
        self.shares_outputs = SharedFSUsage.INPUT_OUTPUT in self._shared
        quiet = {level.name for level in workflow.output_settings.quiet or ()}
        self.quiet = bool(quiet & {"PROGRESS", "ALL"})

    @cached_property
    def limits(self) -> dict[str, int]:
        """Snakemake's `--resources`."""
        given = self._workflow.resource_settings.resources
        values = {name: getattr(value, "value", value) for name, value in given.items()}
        return {n: value for n, value in values.items() if isinstance(value, int) and n[0] != "_"}

    @property
    def rule_names(self) -> set[str]:
        return {rule.name for rule in self._workflow.rules}

    def has_work(self) -> bool:
        return any(not job.rule.norun for job in self._workflow.dag.needrun_jobs())

    def sample_resources(self) -> Iterator[tuple[str, Resources]]:
        """One job's resources for each rule that will be submitted, as far as they are known."""
        jobs = {job.rule.name: job for job in self._remote_jobs()}
        for rule, job in jobs.items():
            resources = None
            with suppress(Exception):  # a function may need an input that is yet to be made
                resources = resources_at(job, job.attempt)
            if resources:
                yield rule, resources

    def wanted_outputs(self) -> set[str]:
        return {key for job in self._workflow.dag.needrun_jobs() for key in keys_of(job)}

    def environment(self) -> Mapping[str, str]:
        """`envvars` and the storage plugins' secrets."""
        return dict(self._factory.envvars())

    def companion(self) -> list[str]:
        if SharedFSUsage.SOFTWARE_DEPLOYMENT in self._shared:
            return [
                sys.executable,
                "-I",
                "-S",
                str(Path(jobstep.__file__).with_name("__main__.py")),
            ]
        return ["python", "-m", jobstep.__name__]

    def ticket(self, view: JobView, attempt: int, request: Request, **fields: Any) -> Ticket:
        grants = view.grants(attempt, request)
        # The Snakemake in the job has neither our `--cores` nor our `--resources` to cap these.
        capped = ["_cores", *(name for name in self.limits if not name.startswith("mem"))]
        seen = [{n: each[n] for n in capped if n in each} for each in view.resources(attempt)]
        launch = {
            "argv": [*self._general_arguments, *self._job_arguments(view, attempt, request)],
            "targets": [
                {
                    "rule": job.rule.name,
                    "wildcards": job.wildcards_dict,
                    "grant": {**own, **grant},
                }
                for job, grant, own in zip(view.members, grants, seen, strict=True)
            ],
            "wait_for": list(
                map(str, view.job.get_wait_for_files() if self.shares_outputs else ())
            ),
            "unneeded_temp": view.unneeded_temp,
        }
        keep_incomplete = self._workflow.execution_settings.keep_incomplete
        outputs = [] if keep_incomplete else view.disposable_outputs()
        return Ticket(
            command=self._command,
            workdir=str(self.start_dir),
            launch=launch,
            mem_mb=request.mem_mb,
            mem_per=request.mem_per,
            outputs=tuple(str(self.workdir / path) for path in outputs),
            **fields,
        )

    def _remote_jobs(self) -> Iterator[Any]:
        return (job for job in self._workflow.dag.needrun_jobs() if not job.is_local)

    @cached_property
    def _command(self) -> list[str]:
        command = [self.companion()[0], "-m", f"{_PACKAGE}.adapter.in_job"]
        if precommand := self._factory.precommand(executor_common_settings=common_settings):
            return ["bash", "-c", f'{precommand} && exec "$@"', "bash", *command]
        return command

    @cached_property
    def _general_arguments(self) -> list[str]:
        """Snakemake quotes these with `repr`, which no shell reads back rightly. So we quote."""
        theirs, spawn_jobs.format_cli_arg = spawn_jobs.format_cli_arg, _quoted_argument
        try:
            general = self._factory.general_args(executor_common_settings=common_settings)
        finally:
            spawn_jobs.format_cli_arg = theirs
        # --directory overrules a Snakefile's `workdir:`, and must do so in the job as well.
        directory = [f"--directory={self.start_dir}"] if self._workflow.overwrite_workdir else []
        snakefile = f"--snakefile={self._workflow.main_snakefile}"
        return [*shlex.split(general), *directory, snakefile, "--mode=remote"]

    def _job_arguments(self, view: JobView, attempt: int, request: Request) -> list[str]:
        arguments = [f"--cores={request.threads}", f"--attempt={attempt}"]
        if not view.group:
            return [*arguments, "--force-use-threads"]
        # The group's size assumes that its members take turns to stay within `--resources`.
        total = {**view.ask(attempt).other_resources, "mem_mb": request.node_mem_mb}
        turns = [f"{name}={total[name]}" for name in self.limits if total.get(name)]
        resources = ["--resources", *turns] if turns else []
        return [*arguments, *resources, f"--local-groupid={view.job.jobid}"]


def _quoted_argument(
    flag: str, value: Any, quote: bool = True, skip: bool = False, base64_encode: bool = False
) -> str:
    if skip or not value:
        return ""
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    words = [] if value is True else [value] if not_iterable(value) else list(value)
    return shlex.join([flag, *(_word(word, base64_encode) for word in words)])


def _word(value: object, base64_encode: bool) -> str:
    text = str(value) if isinstance(value, Path) else value
    return str(format_cli_value(text, quote=False, base64_encode=base64_encode))
