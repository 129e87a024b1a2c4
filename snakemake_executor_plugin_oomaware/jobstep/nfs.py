"""Seeing what another host has done to a file, in spite of a network file system's caches.

An NFS client trusts what it last saw of a file for up to a minute, even that it was missing.
Opening a file renews its size and times. Opening a folder renews which names it holds.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress


def renew(paths: Iterable[str]) -> None:
    """Make `stat` tell the truth about these paths, the folders above them, and links' targets."""
    seen: set[str] = set()

    def visit(path: str) -> None:
        if path not in seen:
            seen.add(path)
            visit(os.path.dirname(path) or ".")
            if os.path.islink(path):
                visit(os.path.realpath(path))
            else:
                reopen(path)

    for path in paths:
        visit(str(path))


def exists(path: str | os.PathLike[str]) -> bool:
    """Whether it exists now, for a name in a folder that this host has seen."""
    reopen(os.path.dirname(path) or ".")
    return os.path.lexists(path)


def reopen(path: str) -> None:
    """Renew one file or folder. Pipes and devices are left alone, as opening them has effects."""
    with suppress(OSError):
        if stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFREG, stat.S_IFDIR):
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


def sizes(paths: Iterable[str]) -> dict[str, int]:
    """The size of each that is a plain file, as this host sees it."""
    found = {}
    for path in paths:
        with suppress(OSError):
            if stat.S_ISREG((status := os.lstat(path)).st_mode):
                found[path] = status.st_size
    return found
