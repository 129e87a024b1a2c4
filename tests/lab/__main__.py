"""Use a throw-away cluster by hand, as its ordinary user.

python -m tests.lab shell --site bookworm
python -m tests.lab run --copy docs/examples/demo -- snakemake --cores 2
python -m tests.lab prepare trixie oldest
"""

import argparse
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tests.lab import SITES, Cluster, LabError, Project, apptainer, conda, debian, venvs, vm
from tests.lab.container import Container
from tests.lab.host import IN_CI, Unavailable, require_programs, require_root

BROWSER = {"chromium": "chromium", "chromedriver": "chromium-driver"}
PREPARATIONS = {
    **dict.fromkeys(debian.PACKAGES, debian.root),
    **dict.fromkeys(venvs.REQUIREMENTS, venvs.environment),
    "vm": lambda _: vm.image("trixie"),
    "conda": lambda _: conda.installation(),
    "apptainer": lambda _: apptainer.files(),
    "browser": lambda _: require_programs(BROWSER),
}


def parser() -> argparse.ArgumentParser:
    site = argparse.ArgumentParser(add_help=False)
    site.add_argument("--site", choices=SITES, default="trixie")
    site.add_argument("--snakemake", choices=["locked", *venvs.REQUIREMENTS], default="locked")
    site.add_argument("--conf", action="append", default=[], help="a line for slurm.conf")
    site.add_argument("--cgroup-conf", action="append", default=[], help="one for cgroup.conf")
    site.add_argument("--gpus", type=int, default=0, help="dummy GPUs on each node")
    site.add_argument("--cached-fs", type=float, default=0, metavar="SECONDS")
    for part in ("--apptainer", "--lmod", "--two-clusters"):
        site.add_argument(part, action="store_true")
    site.add_argument("--copy", type=Path, help="start in a copy of this folder")
    site.add_argument("--admin", action="store_true", help="be root")

    top = argparse.ArgumentParser(
        "python -m tests.lab", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    verbs = top.add_subparsers(dest="verb", required=True)
    verbs.add_parser("shell", parents=[site], help="open a shell").set_defaults(command=["bash"])
    verbs.add_parser("run", parents=[site], help="run a command").add_argument("command", nargs="+")
    ahead = verbs.add_parser("prepare", help="fill the cache ahead of time, in parallel")
    ahead.add_argument("parts", nargs="+", choices=PREPARATIONS)
    return top


def visit(options: argparse.Namespace) -> int:
    site = replace(
        SITES[options.site],
        slurm_conf=tuple(options.conf),
        cgroup_conf=tuple(options.cgroup_conf),
        gpus=options.gpus,
        cached_fs=options.cached_fs,
        apptainer=options.apptainer,
        lmod=options.lmod,
        two_clusters=options.two_clusters,
    )
    with Cluster(site, options.snakemake) as cluster:
        if cluster.site != site:
            print("This machine has no cgroup v1, so SLURM enforces memory with OverMemoryKill.")
        project = Project(cluster)
        if options.copy:
            project.copy(options.copy)
        how = {"admin": options.admin, "cwd": project.path, "env": {"TERM": "xterm"}}
        if not isinstance(cluster.machine, Container):  # no terminal reaches into a VM
            result = cluster.run(*options.command, ok=None, **how)
            print(result.output, end="")
            return result.code
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
        inside = cluster.command_line(options.command, **how)
        return subprocess.call([*cluster.machine.entrance(), *inside])


def prepare(part: str) -> None:
    """Outside CI, what the machine lacks is no error: the tests that need it will say so."""
    try:
        require_root()
        PREPARATIONS[part](part)
    except LabError as error:
        if IN_CI:
            raise
        if not isinstance(error, Unavailable):
            print(error, file=sys.stderr)


def main() -> int | str:
    options = parser().parse_args()
    try:
        if options.verb != "prepare":
            return visit(options)
        with ThreadPoolExecutor(len(options.parts)) as pool:
            list(pool.map(prepare, options.parts))
    except LabError as error:
        return str(error)
    return 0


if __name__ == "__main__":
    sys.exit(main())
