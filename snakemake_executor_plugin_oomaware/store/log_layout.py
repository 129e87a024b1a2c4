"""In which folder a job's log lies: `--oomaware-logdir`, with its fields filled in."""

import hashlib
import itertools
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Self

from ..model.attempts import Identity
from ..model.fields import JOB_FIELD, fill

DATE_FIELD = re.compile(r"\{date(?::([^{}]+))?\}")
_LONGEST_NAME = 200  # bytes; file systems allow 255


@dataclass(frozen=True, slots=True)
class LogLayout:
    root: Path  # up to the first field
    names: tuple[str, ...] = ()  # of the folders below it, with the date filled in

    @classmethod
    def parse(cls, template: str | PurePath, base: Path = Path()) -> Self:
        """The layout of a run that starts now. Raises ValueError."""
        parts = PurePath(template).parts
        fixed = list(itertools.takewhile(lambda part: "{" not in part, parts))
        rest = "/".join(parts[len(fixed) :])
        dated = DATE_FIELD.sub(lambda field: time.strftime(field[1] or "%Y-%m-%d"), rest)
        if re.search("[{}]", JOB_FIELD.sub("", dated)):
            raise ValueError(
                "write a path with {rule}, {wildcards}, {wildcards.NAME} and {date}, such as "
                "logs/{date}/{rule}"
            )
        return cls(base.joinpath(*fixed), tuple(dated.split("/")) if dated else ())

    def folder(self, job: Identity, group: str | None = None) -> Path:
        """As written; with a folder for the rule and its wildcards if no field names the job."""
        folder = self.root.joinpath(*(_file_name(fill(name, job)) for name in self.names))
        if any(map(JOB_FIELD.search, self.names)):
            return folder
        if group:
            return folder / _file_name(f"group_{group}")
        return folder / _file_name(f"rule_{job.rule}") / _values(job)

    def is_per_job(self, folder: Path) -> bool:
        """Whether its place alone shows a folder to be one job's, as only without fields it can."""
        rules = folder.parent
        return not self.names and rules.parent == self.root and rules.name.startswith("rule_")

    def shared_folder(self, rule: str) -> Path:
        """The deepest folder that holds the logs of all of the rule's jobs."""
        common = tuple(itertools.takewhile(lambda name: "{wildcards" not in name, self.names))
        if common == self.names:
            return self.folder(Identity(rule))
        return self.root.joinpath(*(_file_name(fill(name, Identity(rule))) for name in common))

    def folder_in_pack(self, job: Identity) -> Path:
        """A pack and its jobs have one SLURM id, so each job needs a folder to itself."""
        fields = set(JOB_FIELD.findall("/".join(self.names)))
        named = "wildcards" in fields or {f"wildcards.{name}" for name in job.wildcards} <= fields
        rule = _file_name(f"rule_{job.rule}") if fields and not fields & {"rule", "name"} else ""
        return self.folder(job) / rule / (_values(job) if fields and not named else "")


def _values(job: Identity) -> str:
    return _file_name("_".join(job.wildcards.values()))


def _file_name(text: str) -> str:
    name = re.sub(r"[/\\\x00-\x1f]", "_", text)
    if name in (".", ".."):
        return name.replace(".", "_")
    encoded = os.fsencode(name)
    if len(encoded) <= _LONGEST_NAME:
        return name
    start = encoded[: _LONGEST_NAME - 13].decode(errors="ignore")
    return f"{start}_{hashlib.sha256(encoded).hexdigest()[:12]}"
