"""The file that a direct job's `script:` or `wrapper:` runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from . import nfs
from .spool import owner_only, remove, say


class Script(NamedTuple):
    path: str  # where the command expects it
    preambles: list[str]  # one for each run of the command
    source: str
    origin: str  # the user's file; "" if the source came from a URL or from git
    keep: bool  # --skip-script-cleanup
    warnings: list[str]  # Snakemake's, for the job's log

    def is_edited(self) -> bool:
        """Whether the user's file is no longer what was read from it."""
        if not self.origin:
            return False
        nfs.renew([self.origin])
        try:
            with open(self.origin, encoding="utf-8") as file:
                return file.read() != self.source
        except (OSError, ValueError):
            return True

    @contextmanager
    def written(self, preamble: str) -> Iterator[None]:
        """Only its owner can read the file, since the preamble holds the whole config."""
        for warning in self.warnings:
            say(warning)
        remove(self.path)  # the name is this attempt's, which SLURM may have requeued
        try:
            with open(self.path, "xb", opener=owner_only) as file:
                file.write((preamble + self.source).encode())
            yield
        finally:
            if self.keep:
                say(f"keeping {self.path}")
            else:
                remove(self.path)
