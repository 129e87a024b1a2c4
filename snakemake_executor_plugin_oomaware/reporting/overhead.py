"""How much of a run went to starting Snakemake and to queueing, and which setting would help."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..model.attempts import AttemptRecord
from .text import percent

_LARGE_SHARE = 1 / 3
_FEWEST_JOBS = 5
_SHORT_S = 600.0


@dataclass(slots=True)
class Overhead:
    """The time that successful jobs spent starting and queueing, where a setting could cut it."""

    wall_s: float = 0.0
    queue_s: float = 0.0
    shell_jobs: int = 0
    shell_startup_s: float = 0.0
    short_jobs: Counter[str] = field(default_factory=Counter)  # by rule
    short_queue_s: Counter[str] = field(default_factory=Counter)

    def add(self, record: AttemptRecord, *, could_be_direct: bool) -> None:
        wall_s, queue_s, rule = record.wall_s or 0.0, record.queue_s or 0.0, record.job.rule
        self.wall_s += wall_s
        self.queue_s += queue_s
        if "+" in rule:  # a group
            return
        if could_be_direct:
            self.shell_jobs += 1
            self.shell_startup_s += record.startup_s or 0.0
        if wall_s < _SHORT_S:
            self.short_jobs[rule] += 1
            self.short_queue_s[rule] += round(queue_s)

    def advice(self, *, direct: bool, packed: bool) -> Iterator[str]:
        starting = self.shell_startup_s / (self.wall_s or 1)
        if not direct and self.shell_jobs >= _FEWEST_JOBS and starting >= _LARGE_SHARE:
            yield (
                f"Starting Snakemake took {percent(starting)} of the jobs' time. "
                "--oomaware-direct runs shell: jobs without it."
            )
        many = (rule for rule, jobs in self.short_jobs.items() if jobs >= _FEWEST_JOBS)
        waiting = sum(self.short_queue_s[rule] for rule in many) / (self.queue_s + self.wall_s or 1)
        if not packed and waiting >= _LARGE_SHARE:
            yield (
                f"Short jobs' waits in the queue took {percent(waiting)} of the jobs' time. "
                "--oomaware-pack 30m lets them share SLURM jobs."
            )
