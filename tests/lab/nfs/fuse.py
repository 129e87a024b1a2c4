"""Shows a `Client` as a mounted file system, in the kernel's FUSE protocol (linux/fuse.h, 7.31).

The kernel is told to cache nothing, so the client's cache is the only one.
"""

import errno
import os
import struct
import subprocess
from collections.abc import Callable
from contextlib import nullcontext, suppress

from .cache import Client, Inode

REQUEST = struct.Struct("IIQQ16x")  # length, operation, request id, inode id
MAX_WRITE = 128 * 1024
UNANSWERED = {2, 36, 42}  # FORGET, INTERRUPT, BATCH_FORGET
ATOMIC_O_TRUNC, BIG_WRITES, DIRECT_IO = 1 << 3, 1 << 5, 1
SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME, BY_HANDLE = (1 << n for n in range(7))
ATIME_NOW, MTIME_NOW = 1 << 7, 1 << 8
PASSED_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_TRUNC
UNKNOWN_INODE = 0xFFFFFFFF
SECOND = 10**9


class Mount:
    """Each operation takes the inode and the request's body, and returns the reply's body."""

    def __init__(self, client: Client, folder: str) -> None:
        self._client = client
        self._listings: dict[int, list[bytes]] = {}
        self._device = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
        options = f"fd={self._device},rootmode=40000,user_id=0,group_id=0,allow_other"
        mount = ["mount", "--internal-only", "-t", "fuse", "-o", options, "cached", folder]
        subprocess.run(mount, pass_fds=[self._device], check=True)

    def fileno(self) -> int:
        return self._device

    def answer(self) -> None:
        """Answer the next request, if there is one."""
        try:
            request = os.read(self._device, 2 * MAX_WRITE)
        except BlockingIOError:
            return
        _, code, request_id, inode_id = REQUEST.unpack_from(request)
        if code in UNANSWERED:
            return
        inode = self._client.export.inodes[inode_id or 1]
        try:
            operation = OPERATIONS.get(code, Mount._unsupported)
            error, body = 0, operation(self, inode, request[REQUEST.size :]) or b""
        except OSError as failure:
            error, body = failure.errno or errno.EIO, b""
        with suppress(FileNotFoundError):  # the caller was killed
            os.write(self._device, struct.pack("IiQ", 16 + len(body), -error, request_id) + body)

    def _unsupported(self, *_: object) -> None:
        raise OSError(errno.ENOSYS, "")

    def _init(self, *_: object) -> bytes:
        return struct.pack("4I4xII36x", 7, 31, 0, ATOMIC_O_TRUNC | BIG_WRITES, MAX_WRITE, 1)

    def _lookup(self, folder: Inode, body: bytes) -> bytes:
        return self._entry(folder, _name(body))

    def _getattr(self, inode: Inode, _: bytes) -> bytes:
        return bytes(16) + self._attributes(inode)

    def _setattr(self, inode: Inode, body: bytes) -> bytes:
        fields = struct.unpack_from("I4xQQ8xqq8xII4xI4xII", body)
        what, handle, size, atime, mtime, atime_ns, mtime_ns, mode, uid, gid = fields
        with self._client.changing(inode):
            if what & SET_MODE:
                os.chmod(inode.path, mode)
            if what & (SET_UID | SET_GID):
                os.chown(inode.path, uid if what & SET_UID else -1, gid if what & SET_GID else -1)
            if what & SET_SIZE:
                os.truncate(handle if what & BY_HANDLE else inode.path, size)
            if what & ATIME_NOW and what & MTIME_NOW:
                os.utime(inode.path)
            elif what & (SET_ATIME | SET_MTIME):
                old = os.fstat(inode.fd)
                accessed = atime * SECOND + atime_ns if what & SET_ATIME else old.st_atime_ns
                modified = mtime * SECOND + mtime_ns if what & SET_MTIME else old.st_mtime_ns
                os.utime(inode.path, ns=(accessed, modified))
        return self._getattr(inode, b"")

    def _access(self, inode: Inode, body: bytes) -> None:
        if not os.access(inode.path, *struct.unpack_from("I", body), effective_ids=True):
            raise OSError(errno.EACCES, "")

    def _statfs(self, inode: Inode, _: bytes) -> bytes:
        it = os.statvfs(inode.path)
        counts = (it.f_blocks, it.f_bfree, it.f_bavail, it.f_files, it.f_ffree)
        return struct.pack("5Q3I28x", *counts, it.f_bsize, it.f_namemax, it.f_frsize)

    def _readlink(self, inode: Inode, _: bytes) -> bytes:
        return os.readlink(b"", dir_fd=inode.fd)

    def _symlink(self, folder: Inode, body: bytes) -> bytes:
        name, target, *_ = body.split(b"\0")
        with self._client.changing_name(folder, name):
            os.symlink(target, name, dir_fd=folder.fd)
        return self._entry(folder, name)

    def _mknod(self, folder: Inode, body: bytes) -> bytes:
        name = _name(body[16:])
        with self._client.changing_name(folder, name):
            os.mknod(name, *struct.unpack_from("II", body), dir_fd=folder.fd)
        return self._entry(folder, name)

    def _mkdir(self, folder: Inode, body: bytes) -> bytes:
        name = _name(body[8:])
        with self._client.changing_name(folder, name):
            os.mkdir(name, *struct.unpack_from("I", body), dir_fd=folder.fd)
        return self._entry(folder, name)

    def _link(self, folder: Inode, body: bytes) -> bytes:
        source, name = self._named_inode(body), _name(body[8:])
        with self._client.changing_name(folder, name):
            os.link(source.path, name, dst_dir_fd=folder.fd)
        return self._entry(folder, name)

    def _unlink(self, folder: Inode, body: bytes) -> None:
        with self._client.changing_name(folder, _name(body)):
            os.unlink(_name(body), dir_fd=folder.fd)

    def _rmdir(self, folder: Inode, body: bytes) -> None:
        with self._client.changing_name(folder, _name(body)):
            os.rmdir(_name(body), dir_fd=folder.fd)

    def _rename(self, folder: Inode, body: bytes) -> None:
        target, (old, new, *_) = self._named_inode(body), body[8:].split(b"\0")
        with self._client.changing_name(folder, old), self._client.changing_name(target, new):
            os.rename(old, new, src_dir_fd=folder.fd, dst_dir_fd=target.fd)

    def _create(self, folder: Inode, body: bytes) -> bytes:
        (flags, mode), name = struct.unpack_from("II", body), _name(body[16:])
        flags &= PASSED_FLAGS | os.O_EXCL
        with self._client.changing_name(folder, name):
            handle = os.open(name, flags | os.O_CREAT | os.O_NOFOLLOW, mode, dir_fd=folder.fd)
        return self._entry(folder, name) + struct.pack("QI4x", handle, DIRECT_IO)

    def _open(self, inode: Inode, body: bytes) -> bytes:
        flags = struct.unpack_from("I", body)[0] & PASSED_FLAGS
        self._client.open(inode)
        with self._client.changing(inode) if flags & os.O_TRUNC else nullcontext():
            return struct.pack("QI4x", os.open(inode.path, flags), DIRECT_IO)

    def _read(self, _: Inode, body: bytes) -> bytes:
        handle, offset, size = struct.unpack_from("QQI", body)
        return os.pread(handle, size, offset)

    def _write(self, inode: Inode, body: bytes) -> bytes:
        handle, offset = struct.unpack_from("QQ", body)
        with self._client.changing(inode):
            return struct.pack("I4x", os.pwrite(handle, body[40:], offset))

    def _release(self, _: Inode, body: bytes) -> None:
        [handle] = struct.unpack_from("Q", body)
        self._listings.pop(handle, None)
        os.close(handle)

    def _readdir(self, _: Inode, body: bytes) -> bytes:
        handle, offset, size = struct.unpack_from("QQI", body)
        if offset == 0:
            self._listings[handle] = [b".", b"..", *map(os.fsencode, os.listdir(handle))]
        reply = b""
        for following, name in enumerate(self._listings[handle][offset:], offset + 1):
            entry = struct.pack("QQII", UNKNOWN_INODE, following, len(name), 0) + name
            entry += bytes(-len(entry) % 8)
            if len(reply) + len(entry) > size:
                break
            reply += entry
        return reply

    def _named_inode(self, body: bytes) -> Inode:
        return self._client.export.inodes[struct.unpack_from("Q", body)[0]]

    def _entry(self, folder: Inode, name: bytes) -> bytes:
        if not (inode := self._client.look_up(folder, name)):
            raise OSError(errno.ENOENT, "")
        return struct.pack("Q32x", inode.id) + self._attributes(inode)

    def _attributes(self, inode: Inode) -> bytes:
        it = self._client.attributes(inode)
        times = [divmod(ns, SECOND) for ns in (it.st_atime_ns, it.st_mtime_ns, it.st_ctime_ns)]
        return struct.pack(
            "3Q3q9I4x",
            *(it.st_ino, it.st_size, it.st_blocks),
            *(seconds for seconds, _ in times),
            *(nanoseconds for _, nanoseconds in times),
            *(it.st_mode, it.st_nlink, it.st_uid, it.st_gid, it.st_rdev, it.st_blksize),
        )


OPERATIONS: dict[int, Callable[[Mount, Inode, bytes], bytes | None]] = {
    1: Mount._lookup,
    3: Mount._getattr,
    4: Mount._setattr,
    5: Mount._readlink,
    6: Mount._symlink,
    8: Mount._mknod,
    9: Mount._mkdir,
    10: Mount._unlink,
    11: Mount._rmdir,
    12: Mount._rename,
    13: Mount._link,
    14: Mount._open,
    15: Mount._read,
    16: Mount._write,
    17: Mount._statfs,
    18: Mount._release,
    26: Mount._init,
    27: Mount._open,  # a folder
    28: Mount._readdir,
    29: Mount._release,  # a folder
    34: Mount._access,
    35: Mount._create,
}


def _name(body: bytes) -> bytes:
    return body.partition(b"\0")[0]
