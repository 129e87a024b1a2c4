"""The copy of an `update()` output that undoes an attempt which did not succeed.

The job makes it before the rule starts. It lasts until Snakemake accepts a success or the old
content is back, so it outlives the job and the controller. Snakemake's own does neither.

Only the companion, which sees the attempt end, knows that nobody else has touched the file.
Whoever finds a copy later deletes neither version without proof, and says where the other is.
"""

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import nfs

_ABSENT = ".absent"  # in place of a copy: there was no such file
_SUCCEEDED = ".succeeded"  # beside it: the job ended well, and left a file with this stamp
_DRAFT = ".draft"


@dataclass(frozen=True)
class Backup:
    """Methods that return text return a message for the user, or "" if there is nothing to say."""

    path: str
    copy: str
    is_directory: bool = False  # the output is flagged `directory()`

    @property
    def exists(self) -> bool:
        nfs.renew([self.copy, self.path])
        return os.path.lexists(self.copy) or os.path.exists(self.copy + _ABSENT)

    @property
    def succeeded(self) -> bool:
        return self.exists and os.path.exists(self.copy + _SUCCEEDED)

    def save(self) -> str:
        """Make the copy. A job that SLURM has requeued first undoes its earlier run."""
        message = self.restore()
        os.makedirs(os.path.dirname(self.copy), mode=0o770, exist_ok=True)
        _remove(self.copy + _SUCCEEDED)
        if os.path.lexists(self.path):
            os.rename(_copy(self.path, self.copy + _DRAFT), self.copy)
        else:
            Path(self.copy + _ABSENT).touch()
        return message

    def mark_succeeded(self) -> None:
        with suppress(OSError):
            Path(self.copy + _SUCCEEDED).write_text(_stamp(self.path))

    def recover(self, *, incomplete: bool) -> str:
        """Deal with a copy that an earlier attempt has left, before the next one is submitted.

        `incomplete`: Snakemake still marks the output as unfinished.
        """
        if not self.exists:
            return ""
        if incomplete and os.path.lexists(self.path):
            return self.restore()
        message = ""
        if os.path.lexists(self.copy) and not self.succeeded:
            message = (
                f"{self.path} was deleted or made anew after an update of it was cut off, and "
                f"stays so. What it held before that update is in {self._set_aside(self.copy)}."
            )
        self.drop()
        return message

    def restore(self, *, witnessed: bool = False) -> str:
        """Put the old content back. `witnessed`: the caller has just seen the attempt end."""
        if not self.exists:
            return ""
        message, had_content = "", os.path.lexists(self.copy)
        if had_content or self.is_directory or not _is_folder(self.path):
            if not (witnessed or self._is_expendable()):
                message = (
                    f"{self.path} is back to what it was before an update that was cut off. "
                    "In case you have changed it since, what it held until now is in "
                    f"{self._set_aside(self.path)}."
                )
            if had_content:
                self._put_back()
            else:
                _remove(self.path)
        self.drop()
        return message

    def drop(self) -> None:
        _remove(self.copy + _DRAFT)
        if nfs.exists(self.copy):
            os.rename(self.copy, self.copy + _DRAFT)  # half a folder must never pass for a copy
        for suffix in (_DRAFT, _ABSENT, _SUCCEEDED):
            _remove(self.copy + suffix)

    def _is_expendable(self) -> bool:
        """Whether the output is missing, untouched, or just as the job said that it left it."""
        known = ["", _stamp(self.copy)]
        with suppress(FileNotFoundError):
            known.append(Path(self.copy + _SUCCEEDED).read_text())
        return _stamp(self.path) in known

    def _set_aside(self, source: str) -> str:
        folder = tempfile.mkdtemp(prefix="kept-", dir=os.path.dirname(self.copy))
        return shutil.move(source, os.path.join(folder, os.path.basename(self.path)))

    def _put_back(self) -> None:
        """Restore it as a new file, so that no process with the old one open can spoil it."""
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        try:
            self._replace_with(self.copy)  # needs no free space, but fails between file systems
        except OSError:
            self._replace_with(_copy(self.copy, self._beside("new")))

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
    nfs.renew([str(path)])
    if path.exists() and not (path.is_file() or path.is_dir()):  # such as /dev/null
        return []
    copy = folder / hashlib.sha256(os.fsencode(output)).hexdigest()[:32]
    backups = [Backup(str(path), str(copy), is_directory)]
    if path.is_symlink():
        backups.append(Backup(os.path.realpath(path), f"{copy}-target", is_directory))
    return backups


def _stamp(path: str) -> str:
    """A digest of names, sizes and times, which any change of content changes; "" if missing."""
    if os.path.islink(path):
        facts: object = os.readlink(path)
    elif os.path.isdir(path):
        facts = [(name, _stamp(os.path.join(path, name))) for name in sorted(os.listdir(path))]
    elif os.path.exists(path):
        nfs.reopen(path)
        facts = (status := os.stat(path)).st_size, status.st_mtime_ns
    else:
        return ""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _copy(source: str, draft: str) -> str:
    """Copy a file or folder with its times, which tell Snakemake that the update is still due."""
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
