"""Whether text may be copied from one file to another without reaching more readers.

To read a file, a person must get past the permissions of each folder above it and then its own.
A copy is safe if each restriction on the way to the source is also on the way to the target.
Restrictions are only compared for equality, never interpreted, so a doubt counts as unsafe.
"""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# The target that stands for a pipe, whose text may end up in any file.
ANYWHERE = Path("/")
_DESCRIPTORS = Path("/proc/self/fd")
_STDOUT_AND_STDERR = ("1", "2")


class _Restriction(NamedTuple):
    """Who may read a file, or enter a folder."""

    owner: int
    group: int
    group_may: bool
    others_may: bool
    acl: tuple[object, ...]


def open_outputs() -> list[Path]:
    """Where this process's messages may land: its open files, such as Snakemake's own log."""
    try:
        links = list(_DESCRIPTORS.iterdir())
    except OSError:
        return [ANYWHERE]
    outputs = []
    for link in links:
        with suppress(FileNotFoundError):  # closed since it was listed
            file, is_written = link.stat(), link.lstat().st_mode & stat.S_IWUSR
            if stat.S_ISREG(file.st_mode):
                if is_written and file.st_nlink:
                    outputs.append(link.readlink())
            elif link.name in _STDOUT_AND_STDERR and not stat.S_ISCHR(file.st_mode):
                outputs.append(ANYWHERE)
    return outputs


def may_copy(source: Path, targets: Iterable[Path]) -> bool:
    """True only if everyone who can read one of the targets can also read the source."""
    try:
        source = Path(os.path.realpath(source, strict=True))
        return all(_is_ours_alone(to) or _is_as_restricted(to, source) for to in targets)
    except OSError:
        return False


def _is_ours_alone(path: Path) -> bool:
    own = _restriction(path)
    return own.owner == os.geteuid() and not (own.group_may or own.others_may or own.acl)


def _is_as_restricted(target: Path, source: Path) -> bool:
    """A folder above both counts for neither, so the copy stays safe if it is opened later."""
    to_source, to_target = {source, *source.parents}, {target, *target.parents}
    return _restrictions(to_source - to_target) <= _restrictions(to_target - to_source)


def _restrictions(paths: Iterable[Path]) -> set[_Restriction]:
    found = map(_restriction, paths)
    return {each for each in found if each.acl or not (each.group_may and each.others_may)}


def _restriction(path: Path) -> _Restriction:
    status = path.stat()
    is_folder = stat.S_ISDIR(status.st_mode)
    bit = stat.S_IXOTH if is_folder else stat.S_IROTH
    acl = _acl(path)
    return _Restriction(
        owner=status.st_uid,
        group=status.st_gid,
        group_may=bool(status.st_mode >> 3 & bit),
        others_may=bool(status.st_mode & bit),
        acl=acl and (is_folder, *acl),  # the same entries give other rights on a folder
    )


def _acl(path: Path) -> tuple[bytes, ...]:
    """The POSIX, NFSv4 or other access list. A folder's default list restricts only new files."""
    try:
        names = sorted(os.listxattr(path))
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return ()
        raise
    lists = (name for name in names if "acl" in name.lower() and not name.endswith("_default"))
    return tuple(os.getxattr(path, name) for name in lists)
