"""What a Snakefile's own code reads from outside, as far as Python's audit events show it.

Snakemake loads the Snakefile before it starts an executor. So the watch begins earlier, when
the executor's settings are made.
"""

import functools
import os
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

UNSEEN = "(unseen)"  # among the paths, if a program, a database or a server was asked

_UNSEEN_SOURCES = {"subprocess.Popen", "os.system", "sqlite3.connect", "socket.connect"}
_EVENTS = {"open", "exec", *_UNSEEN_SOURCES}
_NOT_DATA = (f"{sys.prefix}/lib", f"{sys.base_prefix}/lib", "/proc/", "/sys/", "/dev/")
_LARGEST_HASHED = 16 << 20  # bytes; a larger file goes by its size and time

_executed: set[str] = set()  # the user's sources that have run since the watch began


@functools.cache
def watch() -> None:
    sys.addaudithook(_note)


def of(workflow: Any) -> dict[str, str]:
    """The `content` of each file when the workflow first read it, by path."""
    watched = _executed.issuperset(workflow.linemaps)  # a program may load it before the settings
    return _reads(workflow) if watched else {UNSEEN: ""}


def _reads(workflow: Any) -> dict[str, str]:
    reads: dict[str, str] = vars(workflow).setdefault("_oomaware_reads", {})
    return reads


def content(path: str) -> str:
    """A text that changes when the file does; "" if there is no such file."""
    import hashlib

    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            if (status := os.stat(path)).st_size > _LARGEST_HASHED:
                return f"{status.st_size} {status.st_mtime_ns}"
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def is_installed(path: str) -> bool:
    """Whether the file is part of Python, of a package or of the system, and so not the user's."""
    return path.startswith(_NOT_DATA) or "-packages/" in path or path.startswith("<")


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS:
        return
    path = UNSEEN
    if event == "exec":  # a Snakefile or a module, whichever cached form of it is read
        path = getattr(arguments[0], "co_filename", "<")
    elif event == "open":
        if isinstance(arguments[0], int) or arguments[2] & os.O_WRONLY:
            return
        path = os.fsdecode(arguments[0])
    if is_installed(path) or path.endswith(".pyc"):
        return
    if event == "exec":
        _executed.add(path)
    workflow = _reader(sys._getframe(1))
    if workflow is not None and path not in (reads := _reads(workflow)):
        reads[path] = ""  # first, since `content` opens the file too
        reads[path] = content(path)


def _reader(frame: FrameType | None) -> Any:
    """The workflow whose Snakefile is on the stack, unless it is running a rule or a handler."""
    found = None
    while frame:
        code, workflow = frame.f_code, frame.f_globals.get("workflow")
        if code.co_filename in getattr(workflow, "linemaps", ()):
            if code.co_name.startswith(("__rule_", "__on")):
                return None
            found = workflow
        frame = frame.f_back
    return found
