"""Replace a file that its owner may have edited, without losing it."""

import itertools
import os
from pathlib import Path

from ..jobstep.spool import owner_only


def overwrite(path: Path, data: bytes, *, label: str) -> Path:
    """Write in place, which keeps links, owner and mode. Return the backup, LABEL.NAME.bak."""
    with path.open("r+b") as file:
        backup = _back_up(path, file.read(), label)
        file.seek(0)
        file.write(data)
        file.truncate()
    return backup


def _back_up(path: Path, data: bytes, label: str) -> Path:
    names = (f"{label}{'' if n == 1 else f'-{n}'}.{path.name}.bak" for n in itertools.count(1))
    backup = next(free for free in map(path.with_name, names) if not os.path.lexists(free))
    # With the original's mode but another group or ACL, it could have more readers.
    with open(backup, "xb", opener=owner_only) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return backup
