"""Which job or group this is, in terms that hold from one run to the next."""

import os
from collections.abc import Collection, Sequence
from typing import Any

from ..model.attempts import Identity
from . import digests


def identify(job: Any, members: Sequence[Any], input_mb: float | None) -> Identity:
    rules = {member.rule.name: member.rule for member in members}
    values: dict[str, set[str]] = {}
    for member in members:
        for name, value in member.wildcards_dict.items():
            values.setdefault(name, set()).add(str(value))
    order = sorted(values) if job.is_group() else job.wildcards.keys()
    return Identity(
        rule="+".join(sorted(rules)),
        wildcards={name: "+".join(sorted(values[name])) for name in order},
        code=digests.digest([digests.code(rules[name]) for name in sorted(rules)]),
        input_mb=input_mb,
    )


def look_at(inputs: Collection[Any]) -> tuple[dict[str, float], float | None]:
    """When each input was changed, and their size in MB if each can be seen from here."""
    mtimes, size, complete = {}, 0, bool(inputs)
    for path in inputs:
        try:
            stat = os.stat(path)
        except OSError:
            complete = False
            continue
        mtimes[str(path)] = 0.0 if path.is_storage else stat.st_mtime
        size += stat.st_size
    return mtimes, size / (1 << 20) if complete else None
