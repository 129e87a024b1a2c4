"""The runner of a direct job: it does around a ready shell command what Snakemake would do.

The submit host checks and touches the outputs once more, and removes `temp()` files.
All else happens here, so that a job also ends well if its controller is dead.
"""

import json
import os
import re
import signal
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from . import job_variables, nfs
from .benchmark import Benchmark, Run, measuring
from .late_values import TMPDIR, WIDTH, fill_in, with_memory
from .outputs import is_protected, note_markers, remove_outputs
from .relay import Relay, has_holder, holding_container, wait_for_writers
from .script import Script
from .spool import Ticket, add_note, decode, read_ticket, remove, say

DIRECT_VERSION = 2  # rises only if an older runner would do harm; a new field needs a default
LONGEST_ARGUMENT = (1 << 16) - 1  # Snakemake's limit, half of the kernel's

_TIMESTAMP = ".snakemake_timestamp"  # its time counts as that of a `directory()`


class File(NamedTuple):
    """An output or a log, with its flags."""

    path: str
    directory: bool = False
    touch: bool = False
    protected: bool = False
    non_empty: bool = False
    checksum: str = ""  # as in "sha256:9f86..."


class DirectLaunch(NamedTuple):
    """What the runner is told, under "direct" in its Ticket's `launch`."""

    rule: str
    command: str
    shell: str
    set_env: dict[str, str]
    unset_env: list[str]
    workdir: str  # relative paths start here
    tmpdir: str | None  # None for the system's
    expand_tmpdir: bool  # with the node's variables
    inputs: list[str]
    outputs: list[File]
    logs: list[File]
    folders: list[str]  # to be made, besides those of outputs and logs
    markers: list[str]  # the files with which Snakemake marks the outputs as incomplete
    latency_wait: float
    mem_mb: int | None  # the memory that the command was built for, if that matters to it
    fallback: list[str]  # starts Snakemake on the same Ticket
    metadata: dict[str, Any] | None = None  # Snakemake's records of a success, by their paths
    version: int = DIRECT_VERSION
    repeats: tuple[str, ...] = ()  # the commands of a benchmark's further runs
    script: Script | None = None
    benchmark: Benchmark | None = None
    needs: tuple[str, ...] = ()  # paths of the submit host's that the command counts on
    default_memory: dict[str, Any] | None = None  # by resource, if it has stand-ins for those

    def encode(self) -> dict[str, Any]:
        outputs, logs = ([file._asdict() for file in each] for each in (self.outputs, self.logs))
        script, benchmark = (each and each._asdict() for each in (self.script, self.benchmark))
        parts = {"outputs": outputs, "logs": logs, "script": script, "benchmark": benchmark}
        return self._asdict() | parts


class JobFailed(Exception):
    """The job has failed, for the reason in its text."""


def main(claim: str, notes: str) -> int:
    job_variables.hide_step(os.environ)
    ticket = read_ticket(claim)
    try:
        if ticket is None:
            raise JobFailed("this attempt has been withdrawn")
        launch = read_direct_launch(ticket.launch.get("direct"))
        os.chdir(launch.workdir)
        tmpdir = _tmpdir(launch)
        if reason := _why_not_direct(launch, ticket, tmpdir):
            say(f"starting Snakemake after all, since {reason}")
            os.chdir(ticket.workdir)
            os.execvp(launch.fallback[0], [*launch.fallback, claim, notes])
    except (JobFailed, OSError) as error:
        say(str(error))
        return 1
    return 0 if DirectRunner(launch, ticket, tmpdir, claim, notes).run() else 1


def read_direct_launch(fields: Any) -> DirectLaunch:
    try:
        launch: DirectLaunch = decode(DirectLaunch, fields)
    except ValueError as error:
        problem = f"this job's Ticket is damaged or from another release ({error})"
    else:
        if launch.version <= DIRECT_VERSION:
            return launch
        problem = "this job was submitted by a newer release than the one on its node"
    raise JobFailed(f"{problem}. Use the same release of oomaware on the submit host and the nodes")


def _why_not_direct(launch: DirectLaunch, ticket: Ticket, tmpdir: str) -> str:
    """Why the command that the submit host built is wrong on this node; "" if it is right."""
    pulse = job_variables.describe(os.environ, ticket)
    is_less = pulse.nodes == 1 and 0 < (pulse.mem_mb or 0) < (launch.mem_mb or 0)
    if launch.mem_mb and (is_less or pulse.request_mb != ticket.mem_mb):
        return "SLURM gave the job other memory than it asked for"
    cells = launch.benchmark.cells.values() if launch.benchmark else ()
    names_tmpdir = launch.script or any(TMPDIR in text for text in (launch.command, *cells))
    is_plain = len(tmpdir) <= WIDTH and re.fullmatch(r"[\w@%+=:,./-]*", tmpdir, re.A)
    if names_tmpdir and not is_plain:
        return f"its tmpdir {tmpdir!r} may need quoting"
    for path in (launch.shell, *launch.needs):
        if os.path.isabs(path) and not os.path.exists(path):
            return f"this node has no {path}"
    # The old text would give outputs that are newer than the edit, and so pass for its result.
    if launch.script and launch.script.is_edited():
        return f"{launch.script.origin} has been edited"
    return ""


def _tmpdir(launch: DirectLaunch) -> str:
    if launch.tmpdir is not None:
        expanded = os.path.expanduser(os.path.expandvars(launch.tmpdir))
        return expanded if launch.expand_tmpdir else launch.tmpdir
    # As `tempfile.gettempdir`, whose import would take a fifth of the runner's time.
    named = filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP")))
    folders = (*named, "/tmp", "/var/tmp", "/usr/tmp")
    usable = (path for path in folders if os.path.isdir(path) and os.access(path, os.W_OK))
    return os.path.abspath(next(usable, "."))


def _memory(launch: DirectLaunch, ticket: Ticket) -> dict[str, Any]:
    default, pulse = launch.default_memory or {}, job_variables.describe(os.environ, ticket)
    if default and pulse.nodes == 1 and pulse.mem_mb:
        return with_memory(default, min(default["mem_mb"], pulse.mem_mb))
    return default


class DirectRunner:
    def __init__(
        self, launch: DirectLaunch, ticket: Ticket, tmpdir: str, claim: str, notes: str
    ) -> None:
        self._launch, self._ticket, self._tmpdir = launch, ticket, tmpdir
        self._notes, self._relay = notes, Relay(claim, notes, ticket)
        self._late_values = {"tmpdir": tmpdir, **_memory(launch, ticket)}
        self._runs: list[Run] = []  # for the benchmark
        self._began = 0.0  # from then on, what is at the outputs' paths is this job's

    def run(self) -> bool:
        self._relay.start()
        succeeded = False
        try:
            self._prepare()
            self._execute()
            self._conclude()
            succeeded = True
        except (JobFailed, OSError, ValueError) as error:
            logs = ", ".join(log.path for log in self._launch.logs)
            say(f"error in rule {self._launch.rule}: {error}" + f". Its log: {logs}" * bool(logs))
            if self._began and not self._relay.is_stopped(failed=True):
                self._clean_up()
        self._relay.finish(succeeded=succeeded)
        return succeeded

    def _prepare(self) -> None:
        launch = self._launch
        files = [*launch.outputs, *launch.logs]
        made = [each.path for each in (*files, launch.benchmark, launch.script) if each]
        folders = {self._tmpdir, *launch.folders, *map(os.path.dirname, made)} - {""}
        nfs.renew([*launch.inputs, *launch.markers, *folders, *made])
        self._await(launch.inputs, "input")
        self._fail_if_stopped()
        if protected := [file.path for file in launch.outputs if is_protected(file.path)]:
            raise JobFailed(f"these outputs are write-protected: {', '.join(protected)}")
        for marker in launch.markers:
            with suppress(OSError):  # Snakemake too goes on without them
                _mark(marker)
        note_markers(self._notes, launch.markers)
        self._began = time.time()
        for file in files:
            _remove_old(file)
        for folder in folders:
            if not os.path.exists(folder):
                os.makedirs(folder, exist_ok=True)

    def _execute(self) -> None:
        launch, script = self._launch, self._launch.script
        add_note(self._notes, rule_started=time.time())
        for number, command in enumerate((launch.command, *launch.repeats)):
            if number:
                self._fail_if_stopped()
            preamble = self._localised(script.preambles[number]) if script else ""
            with script.written(preamble) if script else nullcontext():
                code = self._call(self._localised(command))
            if code:
                self._relay.note_failure(code, self._ticket.logs)
                raise JobFailed(f"its command exited with {code}")
        wait_for_writers(self._ticket.written, self._ticket.logs)
        nfs.renew(self._ticket.written)  # the rule may have written them from another node

    def _call(self, command: str) -> int:
        """The command's exit code; for a signal, the code that a shell would give."""
        launch, ticket = self._launch, self._ticket
        environ = {name: text for name, text in os.environ.items() if name not in launch.unset_env}
        environ |= {name: self._localised(text) for name, text in launch.set_env.items()}
        held = has_holder(command)
        with (
            holding_container(ticket.written, ticket.logs) if held else nullcontext("") as prefix,
            _shell_arguments(prefix + command) as arguments,
        ):
            argv, reset = [launch.shell, *arguments], (signal.SIGPIPE, signal.SIGXFSZ)
            pid = os.posix_spawnp(launch.shell, argv, environ, setsigdef=reset)
            with measuring(pid, self._runs) if launch.benchmark else nullcontext():
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return 128 - code if code < 0 else code

    def _conclude(self) -> None:
        launch = self._launch
        self._fail_if_stopped()
        if launch.benchmark:
            text = self._localised(launch.benchmark.text(self._runs))
            with open(launch.benchmark.path, "wb") as table:
                table.write(os.fsencode(text))
        for file in launch.outputs:
            if file.touch:
                _create(file)
        self._create_logs()
        self._await([file.path for file in launch.outputs], "output")
        for file in launch.outputs:
            _check(file)
        self._fail_if_stopped()
        for file in launch.outputs:
            _touch(file)
            if file.protected:
                _protect(file.path)
        for path, record in (launch.metadata or {}).items():
            _record(path, {**record, "starttime": self._began, "endtime": time.time()})
        for marker in launch.markers:
            remove(marker)

    def _clean_up(self) -> None:
        """Remove a failed job's outputs. Their incomplete markers stay, for whatever is left."""
        with suppress(OSError):
            self._create_logs()
        remove_outputs(self._ticket.outputs, self._ticket.directories)

    def _create_logs(self) -> None:
        for log in self._launch.logs:
            _create(log)

    def _await(self, paths: list[str], kind: str) -> None:
        patience = self._launch.latency_wait
        deadline = time.monotonic() + patience
        while paths := [path for path in paths if not os.path.exists(path)]:
            if time.monotonic() >= deadline:
                raise JobFailed(
                    f"missing {kind} files after {patience} seconds: {', '.join(paths)}. "
                    "If the file system is only slow, raise --latency-wait"
                )
            time.sleep(0.2)
            nfs.renew(paths)

    def _localised(self, text: str) -> str:
        return fill_in(text, self._late_values)

    def _fail_if_stopped(self) -> None:
        if self._relay.is_stopped():
            raise JobFailed("this attempt was stopped, so its outputs stay marked as incomplete")


@contextmanager
def _shell_arguments(command: str) -> Iterator[list[str]]:
    if len(os.fsencode(command)) <= LONGEST_ARGUMENT:
        yield ["-c", command]
        return
    import tempfile

    with tempfile.NamedTemporaryFile(dir=".snakemake", prefix="shell_tmp.") as script:
        script.write(os.fsencode(f"{command}\n"))
        script.flush()
        yield [script.name]


def _mark(marker: str) -> None:
    """Write an incomplete marker. The submit host does too, but only once sbatch has answered."""
    os.makedirs(os.path.dirname(marker), exist_ok=True)
    with suppress(FileExistsError), open(marker, "x") as file:
        file.write('{"external_jobid": null}')
    os.utime(marker)


def _record(path: str, metadata: dict[str, Any]) -> None:
    nfs.renew([path])
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o660)) as file:
        json.dump(metadata, file)


def _remove_old(file: File) -> None:
    path = file.path
    remove_outputs([path], [path] if file.directory else [])
    if not os.path.exists(path) or os.path.dirname(path) == "/dev":
        return
    if os.path.isdir(path) and not file.directory:
        with suppress(OSError):  # a folder with files in it is the user's
            os.rmdir(path)
    elif stat.S_IFMT(os.lstat(path).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
        os.unlink(path)
    else:  # it could pass for the result
        raise JobFailed(f"the old {path} could not be removed")


def _create(file: File) -> None:
    if not os.path.lexists(file.path):
        path = os.path.join(file.path, _TIMESTAMP) if file.directory else file.path
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        open(path, "a").close()


def _check(file: File) -> None:
    path = file.path
    if file.directory and not os.path.isdir(path):
        raise JobFailed(f"the output {path} is marked with directory(), but is not a folder")
    if os.path.isdir(path) and not file.directory:
        raise JobFailed(f"the output {path} is a folder, but is not marked with directory()")
    if file.non_empty and not os.path.getsize(path):
        raise JobFailed(f"the output {path} is empty, which its ensure() forbids")
    if file.checksum:
        import hashlib

        algorithm, _, expected = file.checksum.partition(":")
        with open(path if os.path.getsize(path) else os.devnull, "rb") as content:  # not a FIFO
            if hashlib.file_digest(content, algorithm).hexdigest() != expected:
                raise JobFailed(f"the output {path} does not have the checksum in its ensure()")


def _touch(file: File) -> None:
    """Set the output's time to now: one that was unpacked or copied may look too old."""
    path = file.path
    if file.directory and not os.path.islink(path):
        path = os.path.join(path, _TIMESTAMP)
        _create(File(path))
    os.utime(path, follow_symlinks=False)


def _protect(path: str) -> None:
    """All that a folder holds gets the folder's mode, as with Snakemake."""
    mode = stat.S_IMODE(os.lstat(path).st_mode) & ~0o222
    walk = os.walk(path, topdown=False)
    inside = [os.path.join(top, name) for top, folders, files in walk for name in folders + files]
    for each in (*inside, path):
        os.chmod(each, mode)
