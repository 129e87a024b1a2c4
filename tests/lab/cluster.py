"""SLURM's daemons on a machine, and commands run beside them."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from signal import SIGTERM
from typing import Any, Self

from tests.lab import apptainer, config, venvs
from tests.lab.container import Container, own_cgroups
from tests.lab.debian import UID, USER
from tests.lab.host import LAB, LabError, Unavailable, require_root
from tests.lab.machine import Machine
from tests.lab.process import Process, Result
from tests.lab.site import Site
from tests.lab.vm import VirtualMachine

Environment = Mapping[str, str | None]  # None removes a variable

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/usr/sbin"
# For an admin command: another user of the same group, who has no name.
AS_COLLEAGUE = ("/usr/bin/setpriv", f"--reuid={UID + 1}", f"--regid={UID}", "--clear-groups")
AS_USER = ("/usr/bin/setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups")
DAEMONS = {
    "munged": "setpriv --reuid=munge --regid=munge --clear-groups munged --foreground",
    "mariadbd": "mariadbd --user=mysql --skip-networking --innodb-flush-log-at-trx-commit=0",
    "slurmdbd": "slurmdbd -D",
    "slurmctld": "slurmctld -D",
    "other": "slurmctld -D",
}
# Before 24.11.6, a race can make slurmctld hang for ever in its shutdown (SLURM's changelog).
CONTROLLERS, SHUTDOWN_S = ("slurmctld", "other"), 15
# Each node has a host name and a /scratch of its own, and the nodes' view of cached folders.
SLURMD = (
    "unshare --uts --mount --propagation=slave sh -ec 'hostname {node};"
    " install -d -m 1777 /var/scratch/{node}; mount --bind /var/scratch/{node} /scratch;"
    " mount --rbind /mnt/nodes {cached}; exec slurmd -D -N {node}'"
)
PROBES = {
    "munged": "munge --no-input",
    "mariadbd": "mariadb-admin ping",
    "slurmdbd": "ss -Hltn sport = 6819 | grep -q . && sacctmgr -n list cluster",
    "slurmctld": "ss -Hltn sport = 6817 | grep -q . && scontrol ping | grep -q UP",
    "other": "ss -Hltn sport = 6827 | grep -q . && sinfo --clusters=other",
}
OPEN_MPI = "pml=ob1 btl=self,tcp btl_tcp_if_include=lo"  # it shuns loopback unless told
# What a login shell does at a site with Lmod. The site's one module is hello/1.0.
LMOD_LOGIN = r"""
mkdir -p /opt/modules/hello /opt/hello
echo 'prepend_path("PATH", "/opt/hello")' >/opt/modules/hello/1.0.lua
printf '#!/bin/sh\necho hello 1.0\n' | install /dev/stdin /opt/hello/hello
export MODULEPATH=/opt/modules
source /usr/share/lmod/lmod/init/bash
env --null --unset=PATH --unset=PWD --unset=SHLVL --unset=_
"""
SLURMD_PROBE = "ss -Hltn sport = {0} | grep -q ."


class Cluster:
    """A running cluster. Close it, or use it as a context manager."""

    def __init__(self, site: Site, snakemake: str = "locked", env: Mapping[str, str] = {}) -> None:
        require_root()
        self.site = feasible(site)
        self._env = env  # for every command
        self.venv = venvs.environment(snakemake)
        self.machine = _boot(self.site)
        self.logs = self.machine.share / "logs"
        self.cached = self.machine.share / "cached"  # see `serve_cached`
        self._login: dict[str, str] = {}  # what the user's login shell would export
        self._links: dict[str, Path] = {}
        self._daemons: dict[str, Process] = {}
        try:
            self._set_up()
            self.equip(site)
        except BaseException as error:
            said = "".join(f"\n{name}:\n{it.output[-2000:]}" for name, it in self._daemons.items())
            self.close()
            if isinstance(error, AssertionError | TimeoutError):
                raise LabError(f"The test cluster did not start: {error}{said}") from error
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.machine.stop()

    def command_line(
        self,
        argv: Sequence[str | Path],
        *,
        admin: bool = False,
        cwd: str | Path = "/",
        env: Environment | None = None,
    ) -> list[str]:
        """What root must run inside to give `argv` its user, folder and whole environment."""
        name, home = ("root", "/root") if admin else (USER, f"/home/{USER}")
        variables = {
            "PATH": f"{self.venv}/bin:{SYSTEM_PATH}",
            "HOME": home,
            "USER": name,
            "LOGNAME": name,
            "LANG": "C.UTF-8",
            "OPENBLAS_NUM_THREADS": "1",  # or numpy's idle threads spin in each Snakemake start
            **({} if admin else self._login),
            **self._env,
            **(env or {}),
        }
        settings = [f"{key}={value}" for key, value in variables.items() if value is not None]
        user = () if admin else AS_USER
        return ["env", "-i", f"--chdir={cwd}", *settings, *user, *map(str, argv)]

    def popen(self, *argv: str | Path, stdin: str = "", **how: Any) -> Process:
        """Start a command as the ordinary user. `how` is `admin`, `cwd` and `env`."""
        title = shlex.join(map(str, argv))
        return self.machine.spawn(self.command_line(argv, **how), stdin=stdin, title=title)

    def run(
        self, *argv: str | Path, ok: bool | None = True, timeout: float | None = None, **how: Any
    ) -> Result:
        """Run a command to its end. It must succeed; `ok=False`: must fail; `None`: either."""
        __tracebackhide__ = True
        return self.popen(*argv, **how).wait(timeout, ok)

    def admin(self, *argv: str | Path, **how: Any) -> Result:
        """`run` as root."""
        __tracebackhide__ = True
        return self.run(*argv, admin=True, **how)

    def stop(self, *daemons: str) -> None:
        """Stop "slurmctld", "slurmdbd", "other" (the second slurmctld), or a node by its name."""
        for name in daemons:
            daemon = self._daemons.pop(name)
            daemon.signal(SIGTERM)
            if name in CONTROLLERS and not daemon.ends_within(SHUTDOWN_S):
                daemon.kill()
            daemon.wait()

    def start(self, *daemons: str) -> None:
        """Start those of `daemons` that are not running, and wait until they answer."""
        stopped = [name for name in daemons if name not in self._daemons]
        for name in stopped:
            command = DAEMONS.get(name) or SLURMD.format(node=name, cached=self.cached)
            env = {"SLURM_CONF": config.OTHER_CONF} if name in self.site.other_daemons else {}
            self._daemons[name] = self.popen(*shlex.split(command), admin=True, env=env)
        for name in stopped:
            probe = PROBES.get(name) or SLURMD_PROBE.format(config.port(self.site, name))
            self._wait_for(probe, self._daemons[name].pid)

    def restore(self) -> None:
        """Start whatever was stopped."""
        if self.site.accounting:
            self.start("slurmdbd")
        self.start("slurmctld", *self.site.node_names, *self.site.other_daemons)

    def reconfigure(
        self,
        *,
        slurm_conf: tuple[str, ...] = (),
        cgroup_conf: tuple[str, ...] = (),
        job_submit: str = "",
    ) -> None:
        """Restart SLURM with these in place of the site's present ones."""
        site = replace(
            self.site, slurm_conf=slurm_conf, cgroup_conf=cgroup_conf, job_submit=job_submit
        )
        if site != self.site:
            self.stop(*self.site.node_names, "slurmctld", *reversed(self.site.other_daemons))
            self.site = site
            self._write_config()
            self._start_slurm()

    def equip(self, site: Site) -> None:
        """Take on those parts of `site` that need no restart. See `Site.bare`."""
        if site.apptainer:
            self._require_fuse("Apptainer")
        self._link(apptainer.files() if site.apptainer else {})
        self._login = self._lmod_variables() if site.lmod else {}
        self.site = replace(
            self.site, cached_fs=site.cached_fs, apptainer=site.apptainer, lmod=site.lmod
        )

    def serve_cached(self, folder: Path) -> Process:
        """Put a folder in `cached` behind two NFS caches: the submit host's, and the nodes'."""
        self._require_fuse("a cached file system")
        views = (folder, f"/mnt/nodes/{folder.name}")
        self.admin("mkdir", views[1])
        python = (self.venv / "bin/python", "-BESm", "nfs", str(self.site.cached_fs))
        server = self.popen(*python, f"/mnt/server/{folder.name}", *views, admin=True, cwd=LAB)
        server.wait_for_output("mounted")
        return server

    def _require_fuse(self, purpose: str) -> None:
        if self.site.vm or not Path("/dev/fuse").exists():
            raise Unavailable(f"/dev/fuse, for {purpose}")

    def _link(self, links: dict[str, Path]) -> None:
        """Make these symbolic links, in place of those made before."""
        if links != self._links:
            commands = [("rm", path) for path in self._links]
            commands += [("ln", "-s", str(target), path) for path, target in links.items()]
            self._script("\n".join(map(shlex.join, commands)))
            self._links = links

    def _lmod_variables(self) -> dict[str, str]:
        settings = self.admin("env", "-i", "bash", "-ec", LMOD_LOGIN).stdout.split("\0")[:-1]
        return dict(setting.split("=", 1) for setting in settings)

    def _set_up(self) -> None:
        self.logs.mkdir()
        self.cached.mkdir()
        self.cached.chmod(0o755)
        self._prepare_machine()
        self._write_config()
        self.start("munged", *(["mariadbd"] if self.site.accounting else []))
        if self.site.accounting:
            self.start("slurmdbd")
            names = "lab,other" if self.site.two_clusters else "lab"
            records = (f"cluster {names}", "account lab", f"user {USER} account=lab")
            self._script("\n".join(f"sacctmgr -i add {record}" for record in records))
        self._start_slurm()

    def _prepare_machine(self) -> None:
        devices = config.gpu_devices(self.site)
        self._script(
            f"""
            echo 127.0.0.1 localhost login {" ".join(self.site.node_names)} o1 >/etc/hosts
            touch /etc/localtime /etc/resolv.conf  # Apptainer binds them
            install -d /scratch /var/spool/slurmctld /var/spool/other
            mount --mkdir --bind {self.cached} /mnt/server
            mount --mkdir -t tmpfs -o mode=755 --make-shared tmpfs /mnt/nodes
            [ -e /dev/fuse ] || mknod -m 666 /dev/fuse c 10 229
            install -d -o munge /run/munge
            install -d -o mysql /run/mysqld
            install {shlex.quote(str(LAB / "mpi_hello.py"))} /usr/bin/mpi-hello
            install -d /etc/openmpi
            printf '%s\\n' {OPEN_MPI} >/etc/openmpi/openmpi-mca-params.conf
            {"; ".join(f"mknod {path} c 240 {minor}" for minor, path in enumerate(devices))}
            """
        )
        self.run(self.venv / "bin/python", "-c", "import ctypes, sqlite3, ssl")

    def _write_config(self) -> None:
        folder = self.machine.share / "etc"
        folder.mkdir(exist_ok=True)
        for name, text in config.render(self.site, self.logs).items():
            (folder / name).write_text(text)
        self._script("install -m 644 * /etc/slurm; chmod 600 /etc/slurm/slurmdbd.conf", folder)

    def _start_slurm(self) -> None:
        self.start("slurmctld")
        self.start(*self.site.node_names)
        ready = "scontrol -o show node | grep -cE 'State=(IDLE|MIXED|ALLOCATED) '"
        self._wait_for(f"[ $({ready}) = {self.site.nodes} ]", self._daemons["slurmctld"].pid)
        if self.site.two_clusters:
            self.start("other")
            self.start("o1")
            self._wait_for("sinfo -M other -ho %T | grep -qx idle", self._daemons["other"].pid)

    def _wait_for(self, probe: str, daemon: int) -> None:
        """Repeat a shell command until it succeeds, or fail once `daemon` is dead."""
        self._script(f"until {probe}; do kill -0 {daemon}; sleep 0.05; done >/dev/null 2>&1")

    def _script(self, text: str, cwd: str | Path = "/") -> None:
        self.admin("sh", "-ec", text, cwd=cwd)


def feasible(site: Site) -> Site:
    """`site`, with OverMemoryKill if this machine has no writable cgroup v1 memory controller."""
    return site if site.vm or own_cgroups() else replace(site, enforcement="overmemorykill")


def _boot(site: Site) -> Machine:
    if site.vm:
        return VirtualMachine(site.suite)
    return Container(site.suite, with_cgroups=site.enforcement == "cgroup")
