"""Forgetting: a mark says how much of each file no longer counts for a rule.

No record file is rewritten, so a running writer loses nothing and reports keep their data. A mark
holds lengths, not a time, so the clocks of different hosts need not agree.
"""

import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .files import read_lines, record_files
from .lines import VERSION, decode


@dataclass(frozen=True, slots=True)
class Forgotten:
    """By file name, then by rule (None for all rules): the leading bytes that are forgotten."""

    lengths: Mapping[str, Mapping[str | None, int]]

    @classmethod
    def read(cls, folder: Path) -> Self:
        lengths: dict[str, dict[str | None, int]] = {}
        for path in folder.glob("*.forget"):
            try:
                mark = json.loads(path.read_bytes())
                for name, length in mark["bytes"].items():
                    rules = lengths.setdefault(name, {})
                    rules[mark["rule"]] = max(int(length), rules.get(mark["rule"], 0))
            except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError):
                continue
        return cls(lengths)

    def until(self, path: Path, rule: str) -> int:
        """The offset in the file from which the records of this rule or group count."""
        marks = self.lengths.get(path.name)
        return max(marks.get(name, 0) for name in _names_for(rule)) if marks else 0


def forget(folder: Path, rule: str | None) -> int:
    """Keep what is recorded so far about a rule, or about all, out of sizing.

    Returns the number of attempts newly forgotten. Raises OSError if the folder is read-only.
    """
    before = Forgotten.read(folder)
    count, lengths = 0, {}
    for path in record_files(folder):
        offset = 0
        for line in read_lines(path):
            record = decode(line)
            its_rule = record.job.rule if record else None
            if its_rule and rule in _names_for(its_rule) and offset >= before.until(path, its_rule):
                count += 1
                lengths[path.name] = offset + len(line)
            offset += len(line)
    if count:
        _write_mark(folder, rule, lengths)
    return count


def _names_for(rule: str) -> tuple[str | None, ...]:
    """The arguments of `forget` that cover this rule or group."""
    return (None, rule, *rule.split("+"))


def _write_mark(folder: Path, rule: str | None, lengths: Mapping[str, int]) -> None:
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    draft = folder / f"{stamp}-{secrets.token_hex(3)}.tmp"
    draft.write_text(json.dumps({"v": VERSION, "rule": rule, "bytes": lengths}) + "\n")
    draft.replace(draft.with_suffix(".forget"))
