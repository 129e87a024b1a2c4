"""The copy of an `update()` output that undoes an attempt which did not succeed.

The job makes it before the rule starts. It lasts until Snakemake accepts a success or the old
content is back, so it outlives the job and the controller. Snakemake's own does neither.
"""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

_ABSENT = ".absent"  # in place of a copy: there was no such file
_SUCCEEDED = ".succeeded"  # beside it: the job ended well
_DRAFT = ".draft"


class Backup(msgspec.Struct, frozen=True):
    path: str
    copy: str
    is_directory: bool = False  # the output is flagged `directory()`

    @property
    def exists(self) -> bool:
        return os.path.lexists(self.copy) or os.path.exists(self.copy + _ABSENT)

    @property
    def succeeded(self) -> bool:
        return os.path.exists(self.copy + _SUCCEEDED)

    def save(self) -> None:
        """Make the copy. If an earlier attempt has left one, start from that."""
        os.makedirs(os.path.dirname(self.copy), exist_ok=True)
        _remove(self.copy + _SUCCEEDED)
        if self.exists:
            self.restore(keep=True)
        elif os.path.lexists(self.path):
            os.rename(_copy(self.path, self.copy + _DRAFT), self.copy)
        else:
            Path(self.copy + _ABSENT).touch()

    def mark_succeeded(self) -> None:
        with suppress(OSError):
            Path(self.copy + _SUCCEEDED).touch()

    def restore(self, *, keep: bool = False) -> None:
        """Put a new file in place, so that a process which has the old one open can't spoil it."""
        if os.path.lexists(self.copy):
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            if keep or not self._move_back():
                self._replace_with(_copy(self.copy, self._beside("new")))
        elif self.exists and (self.is_directory or not _is_folder(self.path)):
            _remove(self.path)
        if not keep:
            self.drop()

    def drop(self) -> None:
        _remove(self.copy + _DRAFT)
        with suppress(FileNotFoundError):
            os.rename(self.copy, self.copy + _DRAFT)  # half a folder must never pass for a copy
        for suffix in (_DRAFT, _ABSENT, _SUCCEEDED):
            _remove(self.copy + suffix)

    def _move_back(self) -> bool:
        """It needs no free space, but fails between file systems."""
        try:
            self._replace_with(self.copy)
        except OSError:
            return False
        return True

    def _replace_with(self, source: str) -> None:
        old = self._beside("old")
        if os.path.lexists(self.path) and (_is_folder(source) or _is_folder(self.path)):
            _remove(old)
            os.rename(self.path, old)
        os.replace(source, self.path)
        _remove(old)

    def _beside(self, kind: str) -> str:
        name = f".oomaware-{os.path.basename(self.copy)}.{kind}"
        return os.path.join(os.path.dirname(self.path), name)


def backups_of(output: str, workdir: Path, folder: Path, *, is_directory: bool) -> list[Backup]:
    """A rule may replace a symbolic link or write through it, so its target is kept as well."""
    path = workdir / output
    if path.exists() and not (path.is_file() or path.is_dir()):  # such as /dev/null
        return []
    copy = folder / hashlib.sha256(os.fsencode(output)).hexdigest()[:32]
    backups = [Backup(str(path), str(copy), is_directory)]
    if path.is_symlink():
        backups.append(Backup(os.path.realpath(path), f"{copy}-target", is_directory))
    return backups


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _copy(source: str, draft: str) -> str:
    """With its times, by which Snakemake sees that the update is still to be made."""
    _remove(draft)
    if _is_folder(source):
        shutil.copytree(source, draft, symlinks=True)
    else:
        shutil.copy2(source, draft, follow_symlinks=False)
    return draft


def _remove(path: str) -> None:
    if _is_folder(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)
