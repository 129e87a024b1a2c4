"""The resources of a direct job that only its node knows.

The submit host builds the job with a stand-in for each, and the runner replaces them in its texts.
"""

import math
from collections.abc import Mapping
from typing import Any

TMPDIR = "/oomaware-tmpdir-5f0c1e7a"
# For a job that asks for no memory. It sees Snakemake's default, or less if SLURM gave it less.
MEMORY = {"mem_mb": 905_130_417_286_001, "mem_mib": 905_130_417_286_002, "mem": "oomaware-5f0c-MB"}
STAND_INS = {"tmpdir": TMPDIR, **MEMORY}
WIDTH = 512  # of a stand-in with its padding, where the text must keep its length


def fill_in(text: str, values: Mapping[str, Any]) -> str:
    for name, value in values.items():
        old, new = str(STAND_INS[name]), str(value)
        text = text.replace(old.ljust(WIDTH), new.ljust(WIDTH)).replace(old, new)
    return text


def with_memory(resources: Mapping[str, Any], mem_mb: int) -> dict[str, Any]:
    """A copy of the resources, with every spelling of memory in step."""
    values = dict(resources.items())
    if mem_mb != values.get("mem_mb"):
        values |= {"mem_mb": mem_mb, "mem_mib": math.ceil(mem_mb * 1e6 / (1 << 20))}
        if isinstance(mem := values.get("mem"), str):
            # Snakemake 9.9 keeps the rule's own text, which may be bound for `java -Xmx`.
            values["mem"] = f"{mem_mb} MB" if " " in mem else f"{mem_mb}M"
    return values
