"""A machine made of namespaces: it starts at once and shares the host's kernel and cgroup v1."""

import os
import stat
import sys
import sysconfig
from pathlib import Path

from tests.lab import debian
from tests.lab.host import CHECKOUT, LAB, cache_folder
from tests.lab.machine import Machine

CONTROLLERS = {"memory", "freezer", "cpuacct"}


class Container(Machine):
    def __init__(self, suite: str, with_cgroups: bool) -> None:
        image = debian.root(suite)
        super().__init__()
        parents = own_cgroups() if with_cgroups else {}
        self.cgroups = [parent / f"oomaware-{self.state.name}" for parent in parents.values()]
        self._boot(
            ["bash", LAB / "container.sh", self.state, image, *host_paths()],
            self.cgroups,
            {"LAB_HIERARCHIES": " ".join(parents)},
        )

    def entrance(self) -> list[str]:
        """The start of a host command line that runs its rest inside, on the caller's terminal."""
        pid = (self.state / "pid").read_text().strip()
        spaces = ["--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup", "--root", "--wd"]
        return ["nsenter", f"--target={pid}", *spaces]


def own_cgroups() -> dict[str, Path]:
    """This process's cgroup in each v1 hierarchy that SLURM needs; none unless all are writable."""
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, hierarchy, path = line.split(":", 2)
        folder = Path(f"/sys/fs/cgroup/{hierarchy}{path}")
        if CONTROLLERS & set(hierarchy.split(",")) and os.access(folder, os.W_OK):
            found[hierarchy] = folder
    return found if set(",".join(found).split(",")) >= CONTROLLERS else {}


def host_paths() -> list[Path]:
    """What a machine sees of the host: the checkout, the environments and their Python."""
    wanted = {CHECKOUT, cache_folder("venvs"), Path(sys.prefix), Path(sys.base_prefix)}
    if Path("/usr") in wanted:  # the machine has a /usr of its own
        wanted.remove(Path("/usr"))
        wanted |= {Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))}
    outermost = sorted(path for path in wanted if wanted.isdisjoint(path.parents))
    return [part for path in outermost for part in _open_parts(path)]


def _open_parts(path: Path) -> list[Path]:
    """`path`, or its entries if it is closed to other users."""
    if path.stat().st_mode & stat.S_IXOTH:
        return [path]
    return sorted(entry for entry in path.iterdir() if entry.exists())
