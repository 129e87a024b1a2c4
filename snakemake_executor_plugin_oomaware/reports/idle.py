"""What packs cost while they ran no job. It belongs to no rule and to no sample."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from ..model.attempts import AttemptRecord
from ..model.text import cpu_time, length, memory_time
from ..store.packs import PackRecord
from ..units import counted
from .summary import Summary


@dataclass(frozen=True, slots=True)
class Idle:
    """Named as in `report --json` and docs/formats.md."""

    packs: int = 0
    empty_packs: int = 0  # no attempt ended in them, so `slurm_jobs` lacks them
    seconds: float = 0.0
    gb_hours: float = 0.0
    cpu_hours: float = 0.0

    @classmethod
    def of(cls, packs: Iterable[PackRecord], records: Sequence[AttemptRecord]) -> Self:
        """Over the packs of the records' runs. One whose end two runs saw counts once."""
        used = {(record.run_id, record.slurm_id) for record in records}
        runs = {run_id for run_id, _ in used}
        ours = {(pack.run_id, pack.slurm_id): pack for pack in packs if pack.run_id in runs}
        return cls(
            packs=len(ours),
            empty_packs=len(ours.keys() - used),
            seconds=sum(pack.idle_s for pack in ours.values()),
            gb_hours=sum(pack.idle_s * (pack.mem_mb or 0) / 1000 for pack in ours.values()) / 3600,
            cpu_hours=sum(pack.idle_s * pack.cpus for pack in ours.values()) / 3600,
        )

    def sentence(self, jobs: Summary) -> str:
        """What it adds to the cost of the `jobs`."""
        empty = f" ({self.empty_packs} of them with no job at all)" if self.empty_packs else ""
        whole = _cost(
            self.gb_hours + jobs.gb_hours_granted, self.cpu_hours + jobs.cpu_hours_granted
        )
        return (
            f"{counted(self.packs, 'pack')}{empty} stood idle for {length(self.seconds)}, which "
            f"adds {_cost(self.gb_hours, self.cpu_hours)}. The cost in all is {whole}."
        )


def _cost(gb_hours: float, cpu_hours: float) -> str:
    return f"{memory_time(gb_hours)} and {cpu_time(cpu_hours)}"
