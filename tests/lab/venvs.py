"""The Python environments that workflows run in."""

import compileall
import functools
import hashlib
import shutil
import sys
from pathlib import Path

from tests.lab.host import CHECKOUT, LabError, cache_folder, call, locked

PLUGIN = ("--editable", str(CHECKOUT))
LOCK = CHECKOUT / "requirements.lock"
REQUIREMENTS = {
    "oldest": ("snakemake==8.30.0", "snakemake-storage-plugin-fs", *PLUGIN),
    "9.6.1": ("snakemake==9.6.1", "snakemake-storage-plugin-fs", *PLUGIN),
    "incumbent": ("snakemake", "snakemake-executor-plugin-slurm==2.8.0", f"--constraint={LOCK}"),
}
SNAKEMAKES = ("locked", "oldest", "9.6.1")  # the environments that have this plugin


@functools.cache
def environment(name: str) -> Path:
    """The environment `name`: "locked" is the one that runs this code, others are made on demand.

    Everything is byte-compiled, since the cluster's user can write no .pyc file.
    """
    compileall.compile_dir(CHECKOUT / "snakemake_executor_plugin_oomaware", quiet=2)
    if name == "locked":
        return Path(sys.prefix)
    files = [each.read_text() for each in (LOCK, CHECKOUT / "pyproject.toml")]
    recipe = f"{REQUIREMENTS[name]} {sys.base_prefix} {sys.version} {files}"
    folder = cache_folder("venvs") / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    with locked(folder.name):
        if not (folder / "complete").exists():  # an environment cannot be renamed into place
            _create(folder, REQUIREMENTS[name])
            (folder / "complete").touch()
    return folder


def _create(folder: Path, requirements: tuple[str, ...]) -> None:
    uv = shutil.which("uv", path=f"{sys.prefix}/bin") or shutil.which("uv")
    if not uv:
        raise LabError("uv is missing; run `make venv`.")
    shutil.rmtree(folder, ignore_errors=True)
    call(uv, "venv", "--python", Path(sys.executable).resolve(), folder)
    call(uv, "pip", "install", "--python", folder, "--compile-bytecode", *requirements)
