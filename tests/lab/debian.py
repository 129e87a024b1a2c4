"""Debian root file systems with SLURM in them, bootstrapped once per machine."""

import hashlib
import os
import shlex
import shutil
from pathlib import Path

from tests.lab.host import built_once, call, require_programs, require_root

SLURM = ("slurmctld", "slurmd", "slurm-client", "slurmdbd", "munge", "mariadb-server")
TOOLS = ("procps", "iproute2", "git", "time", "rsync", "lmod")
PYTHON_LIBRARIES = ("libsqlite3-0", "libffi8", "libbz2-1.0", "libexpat1")
SCIENCE = ("openmpi-bin", "bowtie2", "bowtie2-examples", "samtools", "r-base-core")
PACKAGES = {
    "trixie": (*SLURM, *TOOLS, *PYTHON_LIBRARIES, "libreadline8t64", *SCIENCE),
    "bookworm": (*SLURM, *TOOLS, *PYTHON_LIBRARIES, "libreadline8"),
    "forky": (*SLURM, *TOOLS, *PYTHON_LIBRARIES, "libreadline8t64"),
}

# No mount or process outlives a command that starts like this, nor the command its caller.
ISOLATED = (
    *("setpriv", "--pdeathsig=KILL"),
    *("unshare", "--mount", "--pid", "--kill-child", "--mount-proc"),
)

USER = "labuser"
UID = 1000


def root(suite: str) -> Path:
    """The root file system of `suite`. Clusters share it and must not write to it."""
    require_root()
    recipe = hashlib.sha256(" ".join(PACKAGES[suite]).encode()).hexdigest()[:8]
    return built_once(f"{suite}-{recipe}", lambda tree: _bootstrap(suite, tree))


def shell_in(tree: Path, script: str, layer: Path | None = None) -> str:
    """Run `script` with `tree` as its root. With a `layer`, changes go to its folder `upper`."""
    mount = "true"
    if layer:
        call("mkdir", "-p", layer / "upper", layer / "work")
        options = f"lowerdir={tree},upperdir={layer}/upper,workdir={layer}/work,volatile"
        mount = shlex.join(["mount", "-t", "overlay", "-o", options, "overlay", str(tree)])
    enter = f'{mount}; mount -t proc proc "$0/proc"; exec chroot "$0" sh -ec "$1"'
    return call(
        *(*ISOLATED, "sh", "-ec", enter, tree, script),
        env={
            "DEBIAN_FRONTEND": "noninteractive",
            "LC_ALL": "C.UTF-8",
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "TMPDIR": "/tmp",
        },
    )


def _bootstrap(suite: str, tree: Path) -> None:
    require_programs({"debootstrap": "debootstrap", "unshare": "util-linux", "mount": "mount"})
    mirror = os.environ.get("OOMAWARE_LAB_MIRROR", "")  # empty: debootstrap's own
    # Syncing each file would take longer than all the rest.
    _write(tree / "etc/dpkg/dpkg.cfg.d/lab", "force-unsafe-io\n")
    debootstrap = (*ISOLATED, "debootstrap", "--variant=minbase")
    if suite == "forky":
        # Unreleased, so apt refuses a mirror that lags by a week, and debootstrap has no script.
        include = f"--include={','.join(PACKAGES[suite])}"
        call(*debootstrap, include, suite, tree, mirror, "sid")
    else:
        call(*debootstrap, suite, tree, mirror)
        _install(tree, PACKAGES[suite])
    shell_in(tree, f"useradd --uid {UID} --create-home --shell /bin/bash {USER}; apt-get clean")
    if suite == "trixie":
        _use_older_mariadb_client(tree)
    if suite == "forky":  # the same fault
        [older] = root("trixie").glob("usr/lib/*/libmariadb.so.3")
        shutil.copy(older, tree / "usr/lib" / older.parent.name)


def _install(tree: Path, packages: tuple[str, ...]) -> None:
    shutil.copy("/etc/hosts", tree / "etc/hosts")
    _write(tree / "usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", mode=0o755)  # start no daemon
    shell_in(
        tree,
        f"""
        apt-get -qq update
        apt-get -qq install --no-install-recommends {" ".join(packages)}
        """,
    )


def _use_older_mariadb_client(tree: Path) -> None:
    """slurmdbd 24.11 dies on trixie's libmariadb3 3.4.10, and works with bookworm's."""
    shell_in(
        tree,
        """
        sed s/trixie/bookworm/ /etc/apt/sources.list >/etc/apt/sources.list.d/bookworm.list
        apt-get -qq update
        apt-get -qq install --allow-downgrades libmariadb3/bookworm
        rm /etc/apt/sources.list.d/bookworm.list
        """,
    )


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    call("mkdir", "-p", path.parent)
    path.write_text(text)
    path.chmod(mode)
