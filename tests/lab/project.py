"""A user's folder on a cluster, with everything a test does in it."""

import os
import shlex
import shutil
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from tests.lab import venvs
from tests.lab.cluster import AS_COLLEAGUE, SYSTEM_PATH, Cluster, Environment
from tests.lab.debian import UID
from tests.lab.host import wait_until
from tests.lab.jobs import Job, addressing, all_jobs
from tests.lab.process import Process, Result

SLURM_COMMANDS = ("sbatch", "srun", "squeue", "sacct", "scancel", "scontrol", "sinfo", "sacctmgr")
# Appends a record for each call, with ASCII unit and record separators, which no argument holds.
LOG_CALL = r"""
words=$(printf '%s\037' "${0##*/}" "$@")
printf '%s\036' "$words" >>"${0%/*}/calls"
"""


class Project:
    """The folder `path`, a home folder and a folder of wrappers, all the ordinary user's.

    On a site with `cached_fs`, the first two lie on the cached file system. The test itself has no
    cache: it reads what is really there, and the cluster sees its changes at once.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        local = Path(tempfile.mkdtemp(prefix="user-", dir=cluster.machine.share))
        self._base = cluster.cached / local.name if cluster.site.cached_fs else local
        self.path = self._base / "project"
        self.home = self._base / "home"
        self.bin = local / "bin"  # first on PATH
        self.env: dict[str, str | None] = {}  # for every command
        self._wrappers: dict[str, str] = {}
        self._logging = False
        os.chown(local, UID, UID)
        for folder in (self.path, self.home, self.bin):
            _make_folder(folder)
        self._file_server = cluster.serve_cached(self._base) if cluster.site.cached_fs else None

    def write(self, name: str | Path, text: str, mode: int = 0o644) -> Path:
        """Write `text`, dedented and without a leading blank line, making folders as needed."""
        path = self.path / name
        _make_folder(path.parent)
        path.write_text(textwrap.dedent(text).removeprefix("\n"))
        path.chmod(mode)
        os.chown(path, UID, UID)
        return path

    def copy(self, source: Path, name: str | Path = ".") -> None:
        """Copy the contents of the host's folder `source` into the folder `name`."""
        target = self.path / name
        _make_folder(target)
        shutil.copytree(source, target, dirs_exist_ok=True)
        for path in (target, *target.rglob("*")):
            os.chown(path, UID, UID)

    def read(self, name: str | Path) -> str:
        return (self.path / name).read_text()

    def exists(self, name: str | Path) -> bool:
        return (self.path / name).exists()

    def snakefile(self, text: str) -> Path:
        return self.write("Snakefile", text)

    def popen(
        self,
        *argv: str | Path,
        env: Environment | None = None,
        cwd: str | Path = ".",
        venv: Path | None = None,
        stdin: str = "",
    ) -> Process:
        """Start any command in the project's folder."""
        path = f"{self.bin}:{venv or self.cluster.venv}/bin:{SYSTEM_PATH}"
        env = {"PATH": path, "HOME": str(self.home), **self.env, **(env or {})}
        process = self.cluster.popen(*argv, cwd=self.path / cwd, env=env, stdin=stdin)
        process.explain = self.job_logs
        return process

    def run(
        self, *argv: str | Path, ok: bool | None = True, timeout: float | None = None, **how: Any
    ) -> Result:
        """Run any command to its end. It must succeed; `ok=False`: must fail; `None`: either."""
        __tracebackhide__ = True
        return self.popen(*argv, **how).wait(timeout, ok)

    def as_colleague(self, *argv: str | Path, ok: bool | None = True) -> Result:
        """Run a command here as another user of the owner's group."""
        self.path.parent.chmod(0o750)
        env = {"PATH": f"{self.cluster.venv}/bin:{SYSTEM_PATH}", "HOME": "/nonexistent"}
        return self.cluster.admin(*AS_COLLEAGUE, *argv, cwd=self.path, env=env, ok=ok)

    def start(self, *args: str | Path, executor: str | None = "oomaware", **how: Any) -> Process:
        """Start Snakemake. `executor="slurm"` is the incumbent; `None` adds no options."""
        given = {str(arg).partition("=")[0] for arg in args}
        defaults = []
        if executor and not given & {"--executor", "-e"}:
            defaults.append(f"--executor={executor}")
        if executor and not any(arg == "--jobs" or arg.startswith("-j") for arg in given):
            defaults.append("--jobs=8")
        if executor == "slurm":
            how.setdefault("venv", venvs.environment("incumbent"))
        return self.popen("snakemake", *defaults, *args, **how)

    def snakemake(
        self, *args: str | Path, ok: bool | None = True, timeout: float | None = None, **how: Any
    ) -> Result:
        """`start`, then wait as `run` does."""
        __tracebackhide__ = True
        return self.start(*args, **how).wait(timeout, ok)

    def jobs(self) -> list[Job]:
        """The jobs submitted from here, oldest first, array tasks one by one."""
        return [
            job
            for job in all_jobs(self.cluster)
            if Path(job.raw.get("WorkDir", "")).is_relative_to(self._base)
        ]

    def settled_jobs(self) -> list[Job]:
        """`jobs`, once all have ended: SLURM learns of an end a moment after Snakemake may."""
        patience = self.cluster.machine.patience
        wait_until(lambda: all(job.ended for job in self.jobs()), patience, "the jobs to end")
        return self.jobs()

    def job_logs(self) -> str:
        """The ends of the newest job logs, for a failure message."""
        logs = [*self.path.rglob("slurm-*.out"), *self.path.rglob("slurm_logs/**/*.log")]
        newest = sorted(filter(Path.is_file, logs), key=os.path.getmtime)[-8:]
        return "".join(
            f"\n--- {log.relative_to(self.path)}\n{log.read_text(errors='replace')[-3000:]}"
            for log in newest
        )

    def wrap(self, command: str, script: str) -> None:
        """Run the bash `script` in place of `command`. It finds the real one in `$REAL`."""
        self._wrappers[command] = textwrap.dedent(script)
        header = f"#!/bin/bash\nREAL=/usr/bin/{shlex.quote(command)}\n"
        text = header + (LOG_CALL if self._logging else "") + self._wrappers[command]
        self.write(self.bin / ".draft", text, mode=0o755).replace(self.bin / command)

    def unwrap(self, command: str) -> None:
        self.wrap(command, 'exec "$REAL" "$@"')

    def log_calls(self) -> None:
        """From now on, note each SLURM command called through PATH, also by jobs."""
        self._logging = True
        for command in SLURM_COMMANDS:
            self.wrap(command, self._wrappers.get(command, 'exec "$REAL" "$@"'))

    def calls(self, command: str | None = None) -> list[list[str]]:
        """The argument lists, name first, of all calls since `log_calls`, or of one command's."""
        assert self._logging, "call project.log_calls() first"
        log = self.bin / "calls"
        records = log.read_text().split("\x1e")[:-1] if log.exists() else []
        calls = [record.split("\x1f")[:-1] for record in records]
        return [call for call in calls if command in (None, call[0])]

    def close(self) -> None:
        """End the project's processes and jobs, so that the next test finds an idle cluster."""
        search = 'grep -lszxF "HOME=$0" /proc/[0-9]*/environ | cut -d/ -f3'
        if pids := self.cluster.admin("sh", "-c", search, self.home).stdout.split():
            self.cluster.admin("kill", "-KILL", *pids, ok=None)
        self.cluster.restore()
        wait_until(self._cancel_jobs, self.cluster.machine.patience, "the jobs to be cancelled")
        if self._file_server:
            self._file_server.kill()

    def _cancel_jobs(self) -> bool:
        """Return whether there was nothing left to cancel."""
        live = [job for job in self.jobs() if not job.ended]
        for name in {job.cluster for job in live}:
            ids = [job.id for job in live if job.cluster == name]
            self.cluster.admin("scancel", *ids, env=addressing(name), ok=None)
        return not live


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir()
        os.chown(folder, UID, UID)
