"""conda-forge's build of conda, for workflows with `conda:` rules."""

import shutil
from pathlib import Path

from tests.lab.host import Unavailable, cache_folder, call, locked


def installation() -> Path:
    """A base environment that the cluster can see, made on demand with micromamba."""
    folder = cache_folder("venvs") / "conda"
    with locked(folder.name):
        if not (folder / "complete").exists():  # an environment cannot be renamed into place
            _create(folder)
            (folder / "complete").touch()
    return folder


def _create(folder: Path) -> None:
    if not shutil.which("micromamba"):
        raise Unavailable("conda (put micromamba on PATH, and the lab installs it)")
    shutil.rmtree(folder, ignore_errors=True)
    channel = ("--override-channels", "--channel=conda-forge")
    call("micromamba", "create", "--yes", "--quiet", f"--prefix={folder}", *channel, "conda")
