"""What a run's failures kept from running."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from .attempts import AttemptRecord, Identity


@dataclass(frozen=True, slots=True)
class Blocked:
    """The part of Snakemake's DAG that lies behind the failed jobs. Jobs go by their numbers.

    It is a graph rather than counts, so that a job which needs two failed ones can count once.
    """

    failed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by name: its members
    needed_by: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    rules: Mapping[str, str] = field(default_factory=dict)  # of each waiting job that has work
    checkpoints: tuple[str, ...] = ()  # the jobs whose results might have added more
    # By rule, the jobs that need no failed one, but were not run for want of --keep-going.
    bystanders: Mapping[str, int] = field(default_factory=dict)
    local: tuple[AttemptRecord, ...] = ()  # the failed jobs of local rules, which history lacks

    def behind(self, jobs: Iterable[Identity]) -> tuple[Counter[str], bool] | None:
        """Each rule's jobs that wait for these, nearest first, and whether there may be more.

        None if one of them is not known to have failed.
        """
        names = [str(job) for job in jobs]
        if not all(name in self.failed for name in names):
            return None
        queue = [member for name in names for member in self.failed[name]]
        seen = dict.fromkeys(queue)
        for job in queue:
            new = [each for each in self.needed_by.get(job, ()) if each not in seen]
            seen |= dict.fromkeys(new)
            queue += new
        counts = Counter(self.rules[job] for job in seen if job in self.rules)
        return counts, not seen.keys().isdisjoint(self.checkpoints)
