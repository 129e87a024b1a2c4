"""The caches of Linux's NFS 4.2 client, with default mount options and no delegations.

A client remembers each name that it looked up, also a missing one, until it learns that another
client changed the folder. It trusts a folder's attributes for `seconds` and a file's for a tenth
of that. Each time they prove unchanged the trust doubles, up to twice `seconds`. Opening or
changing a file or folder renews its attributes.

Only the clients' changes are hidden. What a test does to the exported folder shows at once.
"""

import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Inode:
    """A file or folder on the server. Like an NFS file handle, it outlasts its name."""

    id: int
    fd: int
    version: tuple[int, ...] = ()  # as the last change by a client left it
    changed_names: dict[bytes, "Inode | None"] = field(default_factory=dict)  # likewise
    changes: int = 0  # how many the clients have made

    @property
    def path(self) -> str:
        return f"/proc/self/fd/{self.fd}"


class Export:
    """The server's folder as it really is."""

    def __init__(self, folder: str) -> None:
        self.inodes = {1: Inode(1, os.open(folder, os.O_PATH))}  # FUSE's id for the root
        self._by_number: dict[int, Inode] = {}

    def find(self, folder: Inode, name: bytes) -> Inode | None:
        try:
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder.fd)
        except FileNotFoundError:
            return None
        number = os.fstat(fd).st_ino
        if number in self._by_number:
            os.close(fd)
        else:
            inode = Inode(len(self.inodes) + 1, fd)
            self.inodes[inode.id] = self._by_number[number] = inode
        return self._by_number[number]


@dataclass
class Cached:
    """What one client remembers of an inode."""

    attributes: os.stat_result
    changes: int
    trust: float  # seconds
    renewed: float
    trust_set: float
    names: dict[bytes, Inode | None] = field(default_factory=dict)


class Client:
    """One host's view of an export."""

    def __init__(self, export: Export, seconds: float) -> None:
        self.export = export
        self._seconds = seconds
        self._cache: dict[Inode, Cached] = {}

    def attributes(self, inode: Inode) -> os.stat_result:
        cached = self._recall(inode)
        real = os.fstat(inode.fd)
        if _version(real) != inode.version:  # the test changed it last
            cached.attributes = real
        return cached.attributes

    def look_up(self, folder: Inode, name: bytes) -> Inode | None:
        names = self._recall(folder).names
        real = self.export.find(folder, name)
        if folder.changed_names.get(name, real) is not real:  # the test changed it last
            del folder.changed_names[name]
        if name in names and (names[name] is real or name in folder.changed_names):
            remembered = names[name]
            if remembered is None or self.attributes(remembered).st_nlink:
                return remembered
        self._insist_on(folder)
        names[name] = real
        if real:
            self._renew(real)
        return real

    def open(self, inode: Inode) -> None:
        self._insist_on(inode)
        self._renew(inode)

    @contextmanager
    def changing(self, inode: Inode) -> Iterator[None]:
        """Around a change to a file's content or attributes."""
        self._renew(inode)
        yield
        self._note_change(inode)

    @contextmanager
    def changing_name(self, folder: Inode, name: bytes) -> Iterator[None]:
        """Around making, replacing or removing a name."""
        self.open(folder)
        self._cache[folder].names.pop(name, None)
        before = self.export.find(folder, name)
        yield
        after = self.export.find(folder, name)
        self._cache[folder].names[name] = folder.changed_names[name] = after
        for inode in filter(None, (folder, before, after)):
            self._note_change(inode)

    def _note_change(self, inode: Inode) -> None:
        """A client's own change leaves the names that it remembers valid."""
        inode.version = _version(os.fstat(inode.fd))
        inode.changes += 1
        if cached := self._cache.get(inode):
            cached.changes += 1
        self._renew(inode)

    def _insist_on(self, inode: Inode) -> None:
        """If `inode` was removed, have the kernel look up the whole path again."""
        if not os.fstat(inode.fd).st_nlink:
            self._renew(inode)
            raise OSError(errno.ESTALE, "Stale file handle")

    def _recall(self, inode: Inode) -> Cached:
        cached = self._cache.get(inode)
        if cached and time.monotonic() < cached.renewed + cached.trust:
            return cached
        return self._renew(inode)

    def _renew(self, inode: Inode) -> Cached:
        real, now = os.fstat(inode.fd), time.monotonic()
        least = self._seconds if stat.S_ISDIR(real.st_mode) else self._seconds / 10
        cached = self._cache.get(inode)
        if not cached or cached.changes != inode.changes:
            cached = self._cache[inode] = Cached(real, inode.changes, least, now, now)
        elif _version(real) != _version(cached.attributes):
            cached.trust, cached.trust_set = least, now
        elif now >= cached.trust_set + cached.trust:
            cached.trust, cached.trust_set = min(2 * cached.trust, 2 * self._seconds), now
        cached.attributes, cached.renewed = real, now
        return cached


def _version(attributes: os.stat_result) -> tuple[int, ...]:
    return attributes.st_ctime_ns, attributes.st_mtime_ns, attributes.st_size, attributes.st_nlink
