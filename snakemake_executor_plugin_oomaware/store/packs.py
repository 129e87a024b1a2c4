"""What each pack held, and for how long no job used it.

That time belongs to no attempt, so it is kept beside their records: `RUN.WRITER.packs` has a JSON
line for each pack of RUN whose end the run WRITER saw.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from .journal import decode_json


@dataclass(frozen=True, slots=True)
class PackRecord:
    run_id: str
    slurm_id: str
    mem_mb: int | None
    cpus: int
    held_s: float
    idle_s: float  # of those, with no job running
    ended: float


def write_pack(history: Path, writer: str, record: PackRecord) -> None:
    """Add a line. If the folder can't be written, the attempts' records have warned of that."""
    with suppress(OSError):
        history.mkdir(parents=True, exist_ok=True)
        with open(history / f"{record.run_id}.{writer}.packs", "ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")


def read_packs(history: Path, run_id: str | None = None) -> Iterator[PackRecord]:
    """The records of one run or of all, without the damaged ones."""
    for path in sorted(history.glob("*.packs")):
        if run_id in (None, path.name.partition(".")[0]) and path.is_file():
            with suppress(OSError), path.open("rb") as file:
                for line in file:
                    with suppress(ValueError):
                        yield decode_json(line, PackRecord)
