"""A Snakemake workflow in our terms: its options, checks before the first job, and Tickets."""

import re
import shlex
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from snakemake_interface_common.utils import not_iterable
from snakemake_interface_executor_plugins.settings import SharedFSUsage
from snakemake_interface_executor_plugins.utils import format_cli_value

from .. import jobstep
from ..engine.config import ClusterCache, Config
from ..errors import UsageError
from ..jobstep.spool import Ticket
from ..model.job import LaunchKind, Request, Resources
from ..settings import common_settings
from ..site.placer import Placer
from ..site.resources import mistakes, read_declared
from ..units import as_unquoted_clock
from . import clocks
from .direct_jobs import DIRECT, DirectLauncher
from .job_files import keys_of, local_outputs
from .job_view import JobView
from .launch import VERSION, Launch, Target
from .private import RUNNING, load, patched, version
from .rules import known_resources, may_ask_checkpoints, resources_at

_PACKAGE = jobstep.__name__.rpartition(".")[0]
_SIZE = re.compile(r"(mem|disk)(_mb|_mib)?")
# The arguments are put aside, or a script that the precommand sources would take them for its own.
_PRECOMMAND = 'oomaware=("$@"); set --; {{ {}\n}} && exec "${{oomaware[@]}}"'


class WorkflowView:
    def __init__(self, workflow: Any, *, direct: bool = False) -> None:
        RUNNING.require()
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
        self.reruns_incomplete: bool = workflow.dag_settings.force_incomplete
        quiet = {level.name for level in workflow.output_settings.quiet or ()}
        self.quiet = bool(quiet & {"PROGRESS", "ALL"})
        direct = direct and DIRECT.is_available(workflow)
        self.direct = DirectLauncher(workflow, self.environment()) if direct else None

    @cached_property
    def limits(self) -> dict[str, int]:
        """Snakemake's `--resources`."""
        given = self._workflow.resource_settings.resources
        values = {name: getattr(value, "value", value) for name, value in given.items()}
        return {n: value for n, value in values.items() if isinstance(value, int) and n[0] != "_"}

    @property
    def rule_names(self) -> set[str]:
        return {rule.name for rule in self._workflow.rules}

    def has_jobs(self) -> bool:
        return len(self._workflow.dag) > 0

    def has_work(self) -> bool:
        return any(not job.rule.norun for job in self._workflow.dag.needrun_jobs())

    def progress(self) -> tuple[int, int]:
        """Jobs done and jobs in all, as Snakemake counts them."""
        return finished_jobs(self._workflow), len(self._workflow.dag)

    def sample_resources(self) -> Iterator[tuple[str, Resources]]:
        """One job's resources for each rule that will be submitted, as far as they are known."""
        remote = (job for job in self._workflow.dag.needrun_jobs() if not job.is_local)
        for rule, job in {job.rule.name: job for job in remote}.items():
            resources = None
            with suppress(Exception):  # a function may need an input that is yet to be made
                resources = known_resources(resources_at(job, job.attempt))
            if resources:
                yield rule, resources

    def refuse_unquoted(self, names: Collection[str], jobs: Iterable[Resources]) -> None:
        clocks.refuse_unquoted(self._workflow, names, jobs)

    def wanted_outputs(self) -> set[str]:
        return {key for job in self._workflow.dag.needrun_jobs() for key in keys_of(job)}

    def environment(self) -> Mapping[str, str]:
        """`envvars` and the storage plugins' secrets."""
        return dict(self._factory.envvars())

    def companion(self) -> list[str]:
        """The start of the batch script's command. `--precommand` may be what provides Python."""
        if precommand := self._factory.precommand(executor_common_settings=common_settings):
            return ["bash", "-c", _PRECOMMAND.format(precommand), "bash", *self.jobstep()]
        return self.jobstep()

    def jobstep(self) -> list[str]:
        """The command that starts jobstep/ in a job."""
        if SharedFSUsage.SOFTWARE_DEPLOYMENT not in self._shared:
            return ["python", "-m", jobstep.__name__]
        return [sys.executable, "-I", "-S", str(Path(jobstep.__file__).with_name("__main__.py"))]

    def ticket(
        self, view: JobView, attempt: int, request: Request, done: Collection[str] = ()
    ) -> Ticket:
        """What a job needs to run an attempt. `done` names the outputs that are already made."""
        members = view.leave_out(done)
        view.recover_updates()
        keep_incomplete = self._workflow.execution_settings.keep_incomplete
        disposable = [] if keep_incomplete else members
        files = local_outputs(disposable, "update", "directory")
        logs = (str(path) for member in members for path in member.log if not path.is_storage)
        ticket = Ticket(
            command=[self.jobstep()[0], "-m", f"{_PACKAGE}.adapter.in_job"],
            workdir=str(self.start_dir),
            launch=msgspec.to_builtins(self._launch(view, members, attempt, request)),
            mem_mb=request.unit_mem_mb,
            mem_per=request.mem_per,
            outputs=self._absolute(files),
            directories=self._absolute({*local_outputs(disposable, "update")} - {*files}),
            written=self._absolute(local_outputs(members, "pipe", "service")),
            logs=self._absolute(logs),
        )
        if not self.direct or view.spec.launch is not LaunchKind.DIRECT:
            return ticket
        direct = self.direct.launch(view.job, ticket.command, follows_mem=view.spec.follows_mem)
        if direct is None:
            return ticket
        launch = {**ticket.launch, "direct": direct.encode()}
        return ticket._replace(command=[*self.jobstep(), "direct"], launch=launch)

    def _absolute(self, paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(str(self.workdir / path) for path in paths))

    def _launch(self, view: JobView, members: list[Any], attempt: int, request: Request) -> Launch:
        rows = zip(view.members, view.grant(attempt, request), view.resources(attempt), strict=True)
        inputs = view.job.get_wait_for_files() if self.shares_outputs else ()
        return Launch(
            version=VERSION,
            argv=[*self._options, *self._job_options(view, attempt, request)],
            targets=[
                Target(job.rule.name, job.wildcards_dict, grant, self._not_passed_on(resources))
                for job, grant, resources in rows
                if job in members
            ],
            wait_for=list(self._absolute(inputs)),
            unneeded_temp=self._unneeded_temp(view),
            cores=self._workflow.resource_settings.cores,
            asks_checkpoints=any(map(may_ask_checkpoints, members)),
            backups=view.backups(),
        )

    def _not_passed_on(self, resources: Resources) -> dict[str, int | str]:
        """The resources that the Snakemake in a job can't work out rightly by itself.

        It has other limits than the run, and gets overridden sizes in the wrong unit.
        """
        return {
            name: value
            for name, value in resources.items()
            if name == "_cores" or name in self.limits or _SIZE.fullmatch(name)
        }

    def _unneeded_temp(self, view: JobView) -> list[str]:
        """The `temp()` files that a group may remove itself. A single job may remove none."""
        workflow = self._workflow
        # A job that a checkpoint has yet to reveal may need them too.
        if not view.group or workflow.storage_settings.notemp or any(workflow.dag.checkpoint_jobs):
            return []
        if not self.shares_outputs and not excuses_missing_temp():
            return []
        return [str(path) for path in workflow.dag.get_unneeded_temp_files(view.job)]

    @cached_property
    def _options(self) -> list[str]:
        general = job_options(self._workflow, common_settings, _quoted_argument)
        # --directory overrules a Snakefile's `workdir:`, and must do so in the job as well.
        directory = ["--directory", str(self.start_dir)] if self._workflow.overwrite_workdir else []
        snakefile = ["--snakefile", str(self._workflow.main_snakefile)]
        return [*general, *directory, *snakefile, "--mode", "remote"]

    def _job_options(self, view: JobView, attempt: int, request: Request) -> list[str]:
        options = ["--cores", str(request.threads), "--attempt", str(attempt)]
        declared = view.spec.at(attempt)
        needs = {**(declared.other_resources if declared else {}), "mem_mb": request.node_mem_mb}
        limits = dict(self.limits)
        if view.group:  # its size assumes that its members take turns to stay within these
            limits |= {name: int(needs[name] or 0) for name in limits if needs.get(name)}
            options.append(f"--local-groupid={view.job.jobid}")
        else:
            if "mem_mb" in limits:
                limits["mem_mb"] = max(limits["mem_mb"], request.node_mem_mb or 0)
            groupid = self._workflow.group_settings.local_groupid
            options += ["--force-use-threads", f"--local-groupid={groupid}"]
        resources = [f"{name}={limit}" for name, limit in limits.items()]
        return [*options, "--resources", *resources] if resources else options


def _quoted_argument(
    flag: str, value: Any, quote: bool = True, skip: bool = False, base64_encode: bool = False
) -> str:
    """Snakemake quotes with `repr`, which no shell reads back rightly."""
    if skip or not value:
        return ""
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    words = [] if value is True else [value] if not_iterable(value) else list(value)
    return shlex.join([flag, *(_word(word, base64_encode) for word in words)])


def _word(value: object, base64_encode: bool) -> str:
    text = str(value) if isinstance(value, Path) else value
    return str(format_cli_value(text, quote=False, base64_encode=base64_encode))


def excuses_missing_temp() -> bool:
    """Whether the submit host does without a group's spent `temp()` files in storage."""
    return version() >= (9, 13, 4)


def finished_jobs(workflow: Any) -> int:
    return int(workflow.scheduler.finished_jobs) if workflow.scheduler else 0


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


def check_before_submitting(
    workflow: WorkflowView, config: Config, clusters: ClusterCache, warn: Callable[[str], None]
) -> None:
    _check_surroundings(workflow)
    for rule in sorted((config.array_rules or set()) - workflow.rule_names):
        warn(f"--oomaware-array-jobs names {rule}, which is not a rule of this workflow.")
    requests = {}
    samples = dict(workflow.sample_resources())
    workflow.refuse_unquoted(config.sbatch_options.time_resources(), samples.values())
    for rule, written in samples.items():
        resources = config.sbatch_options.apply(written, rule)
        requests[rule] = clusters.complete(read_declared(resources, rule, resources).request)
        for mistake in mistakes(resources, rule):
            warn(mistake)
    if all(request.clusters == config.default_clusters for request in requests.values()):
        clusters.placer(clusters.complete(Request())).check_fallbacks()
    for rule, request in requests.items():
        placer = clusters.placer(request)
        if unknown := placer.unknown_partition(request):
            warn(f"Rule {rule} may be refused by SLURM: {unknown}.")
        if mistake := _clock_as_runtime(request, placer):
            warn(f"Rule {rule} may be refused by SLURM: {mistake}.")


def _check_surroundings(workflow: WorkflowView) -> None:
    if workflow.immediate_submit:
        raise UsageError(
            "The oomaware executor can't be used with --immediate-submit: Snakemake must keep "
            "running to resubmit a job that ran out of memory. `oomaware submit` runs it as a job."
        )
    for program in ("sbatch", "squeue", "scancel"):
        if not shutil.which(program):
            raise UsageError(f"{program} was not found on PATH: run this on a SLURM login node.")


def _clock_as_runtime(request: Request, placer: Placer) -> str:
    """A runtime that fits the cluster only as seconds was most likely written as a clock."""
    minutes = request.runtime or 0
    clock = as_unquoted_clock(str(minutes))
    meant = replace(request, runtime=minutes // 60)
    if not (clock and placer.place(request).obstacle) or placer.place(meant).obstacle:
        return ""
    return (
        f"{placer.place(request).obstacle}. If a profile says {clock}, YAML has turned that into "
        f"seconds: write {meant.runtime}m"
    )
