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
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from msgspec.structs import replace

from ..errors import UsageError
from ..jobstep import allocation, nfs
from ..jobstep.leftovers import wait_for_writers
from ..jobstep.outputs import note_markers
from ..jobstep.relay import Relay
from ..jobstep.spool import Ticket, add_note, read_ticket, say
from . import compat, containers
from .grants import scaled, with_grant
from .launch import Launch, read_launch

_MEMBER_OPTIONS = ("--mode=subprocess", "--force-use-threads", "--quiet", "progress", "rules")


def main(claim: str, notes: str, member: str | None = None) -> int:
    """With `member`, run only that target: a group gives `run:` and `shadow:` their own process."""
    gc.disable()  # imports leave next to no garbage, and looking for it is an eighth of the start
    allocation.hide_step(os.environ)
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
    """One process's part of an attempt. Snakemake calls it as `compat.JobHooks`."""

    def __init__(self, claim: str, notes: str, ticket: Ticket, launch: Launch) -> None:
        self._claim, self._notes, self._ticket, self._launch = claim, notes, ticket, launch
        self._numbers = {_key(t.rule, t.wildcards): n for n, t in enumerate(launch.targets)}
        self._pulse = allocation.describe(os.environ, ticket)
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
        self.exit_if_stopped()
        if self._snakefile_threads is None:
            self._snakefile_threads = _other_threads()
            add_note(self._notes, loading=False)

    def run(self, job: Any, call: Callable[[], None]) -> None:
        self._started.append(job)
        note_markers(self._notes, compat.marker_files(job))
        add_note(self._notes, rule_started=time.time())
        outputs = [path for path in job.output if not compat.is_flagged(path, "pipe", "service")]
        written, logs = _as_written_by(job, outputs), _as_written_by(job, job.log)
        threads = _other_threads()
        try:
            with containers.held(job, written, logs):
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
        self.starting()
        number = self._numbers[_key(job.rule.name, job.wildcards_dict)]
        command = [sys.executable, "-m", __spec__.name, self._claim, self._notes, str(number)]
        return subprocess.call(command, cwd=self._ticket.workdir) == 0

    def concluded(self, job: Any, *, failed: bool) -> list[Any]:
        """A job with `update()` outputs is undone as a whole, so it is recorded as a whole."""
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
        compat.skip_idle_plugins()
        compat.install(self, cores=launch.cores, keep_updates=bool(launch.backups))
        containers.install()
        return compat.run_snakemake(launch)

    def _save_backups(self) -> None:
        for backup in self._launch.backups:
            self.exit_if_stopped()
            try:
                if message := backup.save():
                    say(message)
            except OSError as error:
                raise UsageError(f"could not back up {backup.path}: {error}") from None

    def exit_if_stopped(self, *, failed: bool = False) -> None:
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


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
