"""The one Snakemake inside a job. It runs exactly the Ticket's jobs, once, with their grant.

Snakemake's flags can't say that: a rule's `retries:` beats `--retries 0`, `--set-resources` can't
tell two members of one rule apart, and `--target-jobs` splits wildcards at commas and strips
their quotes. So this module starts Snakemake itself, and overrides those few things.
"""

import atexit
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NoReturn

from msgspec.structs import replace

from ..errors import UsageError
from ..jobstep import job_variables, nfs
from ..jobstep.outputs import note_markers
from ..jobstep.relay import Relay, holding_container, wait_for_writers, with_holder
from ..jobstep.spool import Ticket, add_note, read_ticket, say
from .launch import Launch, read_launch, scaled, with_grant
from .private import (
    CONTAINERS,
    Feature,
    before_dag,
    deployment_methods,
    do_nothing,
    is_flagged,
    load,
    marker_files,
    patch,
    patched,
    version,
    with_values,
    without_updates,
)

_MEMBER_OPTIONS = ("--mode=subprocess", "--force-use-threads", "--quiet", "progress", "rules")
LEAN_START = Feature(
    "starting a job without unused plugins",
    {
        "snakemake_interface_executor_plugins.registry:ExecutorPluginRegistry": "module_prefix",
        "snakemake_interface_report_plugins.registry:ReportPluginRegistry": "collect_plugins",
    },
)

# Starts the command of a container that is to be held. A group's rules run on threads.
_holder_prefix: ContextVar[str] = ContextVar("prefix", default="")


def main(claim: str, notes: str, member: str | None = None) -> int:
    """With `member`, run only that target: a group gives `run:` and `shadow:` their own process."""
    gc.disable()  # imports leave next to no garbage, and looking for it is an eighth of the start
    job_variables.hide_step(os.environ)
    try:
        ticket = read_ticket(claim)
        if ticket is None:
            raise UsageError("this attempt has been withdrawn")
        work = Work(claim, notes, ticket, read_launch(ticket.launch))
        succeeded = work.run_all() if member is None else work.run_member(int(member))
    except UsageError as error:
        say(str(error))
        return 1
    if work.has_snakefile_threads():  # such as one that feeds `from_queue`: Python would wait
        atexit._run_exitfuncs()
        _exit(0 if succeeded else 1)
    return 0 if succeeded else 1


class Work:
    """One process's part of an attempt. `_install_hooks` has Snakemake call it."""

    def __init__(self, claim: str, notes: str, ticket: Ticket, launch: Launch) -> None:
        self._claim, self._notes, self._ticket, self._launch = claim, notes, ticket, launch
        self._numbers = {_key(t.rule, t.wildcards): n for n, t in enumerate(launch.targets)}
        self._pulse = job_variables.describe(os.environ, ticket)
        self._relay = Relay(claim, notes, ticket)
        self._is_member = False  # if so, the parent process runs the relay
        self._snakefile_threads: list[threading.Thread] | None = None  # known once it is loaded
        self._started: list[Any] = []
        self._succeeded: list[Any] = []
        self._stopping = threading.Lock()

    def run_all(self) -> bool:
        launch = self._launch
        self._relay.start()
        succeeded = False
        try:
            nfs.renew([*launch.wait_for, *self._ticket.written, *self._ticket.logs])
            self._save_backups()
            add_note(self._notes, loading=True)
            succeeded = self._snakemake(launch)
        finally:
            self._relay.finish(succeeded=succeeded)
        return succeeded

    def run_member(self, number: int) -> bool:
        self._is_member, launch = True, self._launch
        argv, targets = [*launch.argv, *_MEMBER_OPTIONS], [launch.targets[number]]
        return self._snakemake(
            replace(launch, argv=argv, targets=targets, wait_for=[], unneeded_temp=[])
        )

    def has_snakefile_threads(self) -> bool:
        threads = _other_threads() if self._snakefile_threads is None else self._snakefile_threads
        return any(thread.is_alive() for thread in threads)

    def resources(self, rule: str, wildcards: Any, values: dict[str, Any]) -> dict[str, Any]:
        """The resources that a rule is to see, given those of the Snakefile."""
        number = self._numbers.get(_key(rule, wildcards))
        if number is None:
            return values
        target, pulse = self._launch.targets[number], self._pulse
        values |= target.declared
        grant = scaled(target.grant, pulse.request_mb or 1, self._ticket.mem_mb or 1)
        # A site may give less than was asked, and some memory is never asked for.
        mem_mb = grant.get("mem_mb", values.get("mem_mb"))
        if pulse.nodes == 1 and pulse.mem_mb and isinstance(mem_mb, int) and mem_mb > pulse.mem_mb:
            grant = scaled({**grant, "mem_mb": mem_mb}, pulse.mem_mb, mem_mb)
        return with_grant(values, grant)

    def starting(self) -> None:
        """Snakemake is about to mark a rule's outputs as incomplete, and to remove old ones."""
        self.exit_if_stopped()
        if self._snakefile_threads is None:
            self._snakefile_threads = _other_threads()
            add_note(self._notes, loading=False)

    def run(self, job: Any, call: Callable[[], None]) -> None:
        """Run a rule in this process, and wait until its outputs are whole."""
        self._started.append(job)
        note_markers(self._notes, marker_files(job))
        add_note(self._notes, rule_started=time.time())
        outputs = [path for path in job.output if not is_flagged(path, "pipe", "service")]
        written, logs = _as_written_by(job, outputs), _as_written_by(job, job.log)
        threads = _other_threads()
        try:
            with _containers_held(job, written, logs):
                call()
        except Exception as error:
            self._relay.note_failure(_exit_code(error), logs)
            raise
        if job.is_run:
            _join_new_threads(threads)
        wait_for_writers(written, logs)
        nfs.renew(written)  # the rule may have written them from another node
        self.exit_if_stopped()  # before a cut-off output can go into `--cache`

    def spawn(self, job: Any) -> bool:
        """Run a rule in a process of its own; True if it succeeded."""
        self.starting()
        number = self._numbers[_key(job.rule.name, job.wildcards_dict)]
        command = [sys.executable, "-m", __spec__.name, self._claim, self._notes, str(number)]
        return subprocess.call(command, cwd=self._ticket.workdir) == 0

    def concluded(self, job: Any, *, failed: bool) -> list[Any]:
        """A rule has ended. Return the jobs whose outputs are no longer to count as incomplete.

        A group with `update()` outputs is undone as a whole, so it is recorded as a whole.
        """
        if self._is_member:
            return []
        if not self._launch.backups:
            return [job]
        self._succeeded += [] if failed else [job]
        if len(self._succeeded) < len(self._launch.targets):
            return []
        for backup in self._launch.backups:
            backup.mark_succeeded()
        return self._succeeded

    def _snakemake(self, launch: Launch) -> bool:
        _skip_idle_plugins()
        _install_hooks(self, cores=launch.cores, keep_updates=bool(launch.backups))
        if not CONTAINERS.missing():  # else the submit host has refused a run that uses them
            _hold_containers()
        return _run_snakemake(launch)

    def _save_backups(self) -> None:
        for backup in self._launch.backups:
            self.exit_if_stopped()
            try:
                if message := backup.save():
                    say(message)
            except OSError as error:
                raise UsageError(f"could not back up {backup.path}: {error}") from None

    def exit_if_stopped(self, *, failed: bool = False) -> None:
        """A stopped attempt must neither mark nor remove outputs: they may be a later run's."""
        if not self._relay.is_stopped(failed=failed):
            return
        with self._stopping:
            say("this attempt was stopped, so its outputs stay marked as incomplete")
            if not self._is_member:
                self._relay.finish(succeeded=False)
            for job in self._started:
                _clear_shadow(job)
            _exit(128 + signal.SIGTERM)


def _exit_code(error: BaseException | None) -> int | None:
    """That of the rule's command, as a shell would give it. Snakemake itself exits with 1."""
    while error:
        if isinstance(error, subprocess.CalledProcessError):
            return 128 - error.returncode if error.returncode < 0 else error.returncode
        error = error.__context__
    return None


def _clear_shadow(job: Any) -> None:
    """The folder is this attempt's own. Its logs are saved unless that would replace a file."""
    if job.shadow_dir:
        for log, shadowed in zip(job.log, _as_written_by(job, job.log), strict=True):
            if not nfs.exists(log):
                with suppress(OSError):
                    shutil.move(shadowed, str(log))
        shutil.rmtree(job.shadow_dir, ignore_errors=True)


def _as_written_by(job: Any, paths: list[Any]) -> list[str]:
    return [os.path.abspath(str(job.shadowed_path(path))) for path in paths]


def _other_threads() -> list[threading.Thread]:
    """Those that Python waits for at its exit."""
    return [t for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()]


def _join_new_threads(before: list[threading.Thread]) -> None:
    """A local run waits for the threads of a `run:` block. Those of a pool never end by then."""
    for thread in _other_threads():
        if thread not in before and not thread.name.startswith(("ThreadPoolExecutor", "asyncio")):
            thread.join()


def _key(rule: str, wildcards: Any) -> tuple[str, frozenset[tuple[str, str]]]:
    return rule, frozenset(wildcards.items())


def _exit(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


async def _do_nothing_async(*_: object) -> None:
    pass


def _skip_idle_plugins() -> None:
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


def _install_hooks(hooks: Work, *, cores: int | None, keep_updates: bool) -> None:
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
        with without_updates([job] if error and keep_updates else []):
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
        patch(persistence, finished=_do_nothing_async)
        if keep_updates:
            patch(persistence, cleanup=do_nothing)
            if any("backup" in name for name in dir(persistence)):  # early releases make none
                patch(persistence, backup_output=do_nothing)

    before_dag(take_over_records)
    patch(rules, restart_times=property(lambda _: 0, do_nothing), expand_resources=expand_resources)
    patch(jobs, register=do_nothing, postprocess=conclude)
    patch(executors, job_args_and_prepare=mark_and_prepare, cached_or_run=run, spawn_job=spawn_job)
    if cores:
        patch(load("snakemake.workflow:Workflow"), cores=cores)


def _run_snakemake(launch: Launch) -> bool:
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


def _hold_containers() -> None:
    """Have a rule's container outlive its shell, so that a filter in it can finish an output.

    Only `shell()` is changed. Snakemake also starts containers to ask about their software.
    """
    shell = sys.modules["snakemake.shell"]
    singularity = shell.singularity

    def shellcmd(image: Any, *args: Any, **options: Any) -> str:
        plain: str = singularity.shellcmd(image, *args, **options)
        held, prefix = with_holder(plain, str(image)), _holder_prefix.get()
        return prefix + held if prefix and held != plain else plain

    patch(shell, singularity=SimpleNamespace(**(vars(singularity) | {"shellcmd": shellcmd})))


@contextmanager
def _containers_held(job: Any, outputs: Sequence[str], logs: Sequence[str]) -> Iterator[None]:
    """Until these files are written, keep alive the containers that this thread starts."""
    if "APPTAINER" not in deployment_methods(job.dag.workflow) or not job.container_img_url:
        yield
        return
    with holding_container(outputs, logs) as prefix:
        token = _holder_prefix.set(prefix)
        try:
            yield
        finally:
            _holder_prefix.reset(token)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
