"""python -m nfs SECONDS FOLDER MOUNT_POINT...

Shows FOLDER at each MOUNT_POINT, through a cache of its own. Start it as root. It then acts as
FOLDER's owner, whoever asks.
"""

import os
import resource
import select
import sys
from contextlib import suppress

from .cache import Client, Export
from .fuse import Mount


def main(seconds: str, folder: str, *mount_points: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # every inode stays open
    with suppress(PermissionError):
        os.nice(-10)  # on a busy machine, each stat() would wait for our turn
    export = Export(folder)
    mounts = [Mount(Client(export, float(seconds)), point) for point in mount_points]
    owner = os.stat(folder)
    os.umask(0)
    os.setgroups([])
    os.setegid(owner.st_gid)
    os.seteuid(owner.st_uid)
    print("mounted", flush=True)
    while True:
        for mount in select.select(mounts, [], [])[0]:
            mount.answer()


if __name__ == "__main__":
    main(*sys.argv[1:])
