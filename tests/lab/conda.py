"""Programs from conda-forge: conda itself, for workflows with `conda:` rules, and Apptainer."""

import shutil
from pathlib import Path

from tests.lab.host import Unavailable, cache_folder, call, locked


def installation(package: str = "conda") -> Path:
    """An environment with `package` that the cluster can see, made on demand with micromamba."""
    folder = cache_folder("venvs") / package
    with locked(folder.name):
        if not (folder / "complete").exists():  # an environment cannot be renamed into place
            _create(folder, package)
            (folder / "complete").touch()
    return folder


def _create(folder: Path, package: str) -> None:
    if not shutil.which("micromamba"):
        raise Unavailable(f"{package} (put micromamba on PATH, and the lab installs it)")
    shutil.rmtree(folder, ignore_errors=True)
    channel = ("--override-channels", "--channel=conda-forge")
    call("micromamba", "create", "--yes", "--quiet", f"--prefix={folder}", *channel, package)
