"""Apptainer without setuid, and an image for it that needs no registry."""

import hashlib
import os
import shutil
from pathlib import Path

from tests.lab import conda, debian
from tests.lab.host import built_once, call

PROGRAMS = ("apptainer", "singularity", "squashfuse_ll", "unsquashfs")

# Runs in a throw-away layer over trixie's root.
MAKE_TREE = """
cd /opt
apt-get -qq update
apt-get -qq download bash-static busybox-static
for package in *.deb; do dpkg-deb --extract $package unpacked; done
mkdir -p tree/bin tree/etc
touch tree/etc/passwd tree/etc/group
cp unpacked/usr/bin/busybox tree/bin
cp unpacked/usr/bin/bash-static tree/bin/bash
for applet in $(tree/bin/busybox --list); do
    [ -e tree/bin/$applet ] || ln -s busybox tree/bin/$applet
done
"""


def files() -> dict[str, Path]:
    """What to link to in a cluster, by the link's path."""
    prefix = conda.installation("apptainer")
    recipe = hashlib.sha256(MAKE_TREE.encode()).hexdigest()[:8]
    images = built_once(f"sif-{recipe}", lambda folder: _build(prefix, folder), within="venvs")
    programs = {f"/usr/bin/{name}": prefix / "bin" / name for name in PROGRAMS}
    return {**programs, "/opt/image.sif": images / "image.sif"}


def _build(prefix: Path, folder: Path) -> None:
    layer = folder / "layer"
    debian.shell_in(debian.root("trixie"), MAKE_TREE, layer)
    env = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "APPTAINER_CONFIGDIR": str(layer)}
    call(prefix / "bin/apptainer", "build", folder / "image.sif", layer / "upper/opt/tree", env=env)
    shutil.rmtree(layer)
