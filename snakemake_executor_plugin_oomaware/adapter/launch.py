"""What the Snakemake in a job is told: the `launch` of its Ticket.

A job may wait in the queue while the package is upgraded. So a new field needs a default that
keeps the old behaviour, and VERSION rises only if an older reader would do harm without it.
"""

from typing import Any

import msgspec

from ..errors import UsageError
from ..jobstep.backups import Backup

VERSION = 2


class Target(msgspec.Struct, frozen=True):
    """A job, or one member of a group."""

    rule: str
    wildcards: dict[str, str]
    grant: dict[str, int | str]  # its share of what was asked of SLURM
    declared: dict[str, int | str] = {}  # resources that only the submit host works out rightly


class Launch(msgspec.Struct, frozen=True):
    argv: list[str]
    targets: list[Target]
    wait_for: list[str]
    unneeded_temp: list[str]
    version: int = 1  # 0.1.0 wrote none
    cores: int | None = None  # the run's `--cores`, which a Snakefile reads as `workflow.cores`
    asks_checkpoints: bool = True
    backups: list[Backup] = []


def read_launch(fields: dict[str, Any]) -> Launch:
    version = fields.get("version")
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            "This job was submitted by a newer snakemake-executor-plugin-oomaware than the one "
            "on its node. Install the same version on both."
        )
    try:
        return msgspec.convert(fields, Launch)
    except msgspec.ValidationError as error:
        raise UsageError(f"This job's Ticket is damaged: {error}.") from None
