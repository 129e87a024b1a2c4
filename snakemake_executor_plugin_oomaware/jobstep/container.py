"""Keeps a rule's container alive until the filters that its shell left have finished.

Apptainer unmounts the image when its first command ends, and with `--pid` it kills all that is
left. So that command is a shell of ours. It runs the rule's, reports the exit code through a pipe,
and waits on another pipe while this side watches the remaining processes.
"""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from .leftovers import wait_for_writers
from .processes import HOLDER_MARK

# With the trap it outlives a SIGTERM, and so does a tool that is saving its work.
_HOLDER = (
    f': {HOLDER_MARK}; trap : TERM; "$0" -c "$1" 8>&- 9<&-; code=$?; '
    "{ echo $code >&8 && read -r _ <&9; } 2>/dev/null; exit $code"
)


def with_holder(command: str, image: str) -> str:
    """Put our shell first in Snakemake's `singularity exec ... IMAGE SHELL -c '...'`.

    A command for a shell with another syntax is returned as it is.
    """
    start = rf" {re.escape(image)} (sh|ash|bash|dash|ksh|zsh) -c (?=')"
    return re.sub(start, lambda found: f"{found[0]}'{_HOLDER}' {found[1]} ", command, count=1)


def has_holder(command: str) -> bool:
    return _HOLDER in command


@contextmanager
def holding(outputs: Sequence[str], logs: Sequence[str]) -> Iterator[str]:
    """Answer the holders of one rule. Yields the text to put before each command that has one."""
    (ends, their_ends), (their_releases, releases) = os.pipe(), os.pipe()

    def answer() -> None:
        with suppress(OSError), open(ends, "rb") as codes, open(releases, "wb", 0) as release:
            for code in codes:
                wait_for_writers(outputs if code == b"0\n" else (), logs, only_orphans=True)
                release.write(b"\n")

    threading.Thread(target=answer, daemon=True).start()
    own = f"/proc/{os.getpid()}/fd"  # Snakemake lets a command inherit no open files
    try:
        yield f"exec 8>{own}/{their_ends} 9<{own}/{their_releases}; "
    finally:
        os.close(their_ends)
        os.close(their_releases)
