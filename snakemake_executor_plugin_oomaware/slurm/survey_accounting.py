"""Read the limits of QOS and associations from sacctmgr. Odd lines are skipped."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence

from ..model.cluster import Association, Quota
from .values import minutes, tres

_SHARED = ("MaxWall", "MaxTRES", "MaxTRESPerNode", "GrpTRES", "MaxTRESMins")
_QOS = (
    *("Name", "Flags", "LimitFactor", "MaxSubmitJobsPerUser", *_SHARED),
    *("MaxTRESPerUser", "MaxTRESPerAccount", "MinTRES"),
)
_USER = ("DefaultAccount", "Account", "Partition", "DefaultQOS", "QOS", "MaxSubmitJobs", *_SHARED)
QOS_FORMAT = "format=" + ",".join(_QOS)
USER_FORMAT = "format=" + ",".join(_USER)


def parse_qos(text: str) -> dict[str, Quota]:
    return {row["Name"].lower(): _qos(row) for row in _rows(text, _QOS)}


def parse_user(text: str) -> tuple[str | None, tuple[Association, ...]]:
    """The default account and the associations. Their limits include those they inherit."""
    rows = [row for row in _rows(text, _USER) if row["Account"]]
    associations = tuple(
        Association(
            account=row["Account"].lower(),
            quota=Quota(f"account {row['Account']}", _limits(row)),
            partition=row["Partition"].lower() or None,
            default_qos=_default_qos(row),
        )
        for row in rows
    )
    return (rows[0]["DefaultAccount"] or None) if rows else None, associations


def _rows(text: str, columns: Sequence[str]) -> Iterator[dict[str, str]]:
    for line in text.splitlines():
        cells = line.strip().split("|")
        if len(cells) == len(columns):
            yield dict(zip(columns, cells, strict=True))


def _qos(row: Mapping[str, str]) -> Quota:
    limits, flags = _limits(row), frozenset(row["Flags"].split(",")) - {""}
    if "Relative" in flags:
        # These are percentages, which we leave to SLURM. They still override an association's.
        limits = {k: sys.maxsize if k[1] else n for k, n in limits.items() if k[0] != "MinTRES"}
    factor = re.fullmatch(r"\d+(\.\d+)?", row["LimitFactor"])
    return Quota(f"QOS {row['Name']}", limits, flags, float(factor[0]) if factor else None)


def _default_qos(row: Mapping[str, str]) -> str:
    only_one = row["QOS"] if "," not in row["QOS"] else ""
    return row["DefaultQOS"] or only_one or "normal"


def _limits(row: Mapping[str, str]) -> dict[tuple[str, str], int]:
    limits = {}
    for setting, text in row.items():
        if setting == "MaxWall" and (wall := minutes(text)) is not None:
            limits[setting, ""] = wall
        elif setting.startswith("MaxSubmit") and text.isdecimal():
            limits["MaxSubmit", ""] = int(text)
        elif "TRES" in setting:
            limits |= {(setting, name): int(n) for name, n in tres(text).items()}
    return limits
