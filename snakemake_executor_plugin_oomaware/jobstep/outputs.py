"""Undoing a job that did not succeed. No more is removed than Snakemake would remove."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from .spool import Notes, Ticket, add_note, remove, say


def remove_outputs(files: Iterable[str], directories: Iterable[str] = ()) -> None:
    """Remove these. A folder goes only if among `directories`, and a link without its target."""
    for path in files:
        _remove_file(path.rstrip("/"))
    for each in directories:
        path = each.rstrip("/")  # with the slash, a symlink would stand for its target
        if not _remove_file(path) and _is_own_folder(path):
            _remove_tree(path)


def undo_updates(ticket: Ticket, log: int) -> None:
    """Give `update()` outputs their old content. Call it when the job's last process has ended."""
    for fields in ticket.launch.get("backups", ()):
        from .backups import Backup  # only for such a job, and now that its memory is free again

        try:
            if not (backup := Backup(**fields)).succeeded:
                backup.restore(witnessed=True)
        except (OSError, TypeError) as error:
            say(f"could not undo an update, which is left to the submit host: {error}", log)


def is_protected(path: str) -> bool:
    """Whether Snakemake would call the output write-protected. No job may replace it then."""
    return os.path.exists(path) and not os.access(path, os.W_OK) and not os.path.islink(path)


def note_markers(notes: str, markers: Iterable[str]) -> None:
    """Note the state of Snakemake's incomplete markers, once this job has written them."""
    add_note(notes, markers={os.path.abspath(path): _changed(path) for path in markers})


def still_ours(notes: Notes) -> bool:
    """Whether it is certain that no later run has begun to make the outputs again.

    Such a run rewrites their incomplete markers when it starts, and removes them when it is done.
    """
    if any(notes.succeeded):  # the job itself has just marked them complete
        return True
    markers = {path: changed for note in notes.markers for path, changed in note.items()}
    return bool(markers) and all(then and _changed(path) == then for path, then in markers.items())


def _changed(path: str) -> int:
    """When the file was last written; 0 if it is gone. It is opened to get past NFS's cache."""
    try:
        with open(path, "rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
    except OSError:
        return 0


def _remove_file(path: str) -> bool:
    """Remove a plain file or a link, but no device, pipe, socket or link such as /dev/stdout."""
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        return False
    link = stat.S_ISLNK(mode) and os.path.realpath(os.path.dirname(path)) != "/dev"
    return (stat.S_ISREG(mode) or link) and remove(path)


def _is_own_folder(path: str) -> bool:
    """A real folder, by its own name, that does not hold the working directory."""
    if os.path.basename(path) in ("", ".", "..") or os.path.islink(path):
        return False
    holds_workdir = f"{os.path.realpath('/proc/self/cwd')}/".startswith(
        f"{os.path.realpath(path)}/"
    )
    return os.path.isdir(path) and not holds_workdir


def _remove_tree(path: str) -> None:
    import shutil  # only now, when the job's memory is free again

    with suppress(OSError):
        # The job got as far as `protected()`: none starts on an output that is read-only.
        if not os.stat(path).st_mode & stat.S_IWUSR:
            for folder, _, _ in os.walk(path):
                os.chmod(folder, os.stat(folder).st_mode | stat.S_IWUSR)
    shutil.rmtree(path, ignore_errors=True)
