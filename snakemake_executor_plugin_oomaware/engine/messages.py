"""What the run tells its user besides failures: notices, progress and the closing summary."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..model.attempts import AttemptRecord, Cause, SlurmStatus
from ..policy.sizing.planner import Plan
from ..slurm.status import is_held, lasting_reason, may_wait_long
from ..slurm.values import State
from ..units import counted
from . import wording

_MOST_NAMED = 5
_PROGRESS_S = 30.0


@dataclass(slots=True)
class _Shortage:
    """One rule's troubles with one resource."""

    times: int = 0
    largest: int = 0
    jobs: set[str] = field(default_factory=set)
    finished_with: list[int] = field(default_factory=list)


class Messages:
    def __init__(self, logger: Any, *, quiet: bool) -> None:
        self._logger, self._quiet = logger, quiet
        self._said: set[object] = set()
        self._done = 0
        self.failures: list[AttemptRecord] = []  # the last attempt of each job that failed for good
        self._oom_retries = 0
        self._shortages: dict[tuple[str, Cause], _Shortage] = {}
        self.pending_reasons: Counter[str] = Counter()
        self._last_progress = ""
        self._next_progress: float | None = None

    def info(self, message: str) -> None:
        self._logger.info(message)

    def warn(self, message: str) -> None:
        self._logger.warning(message)

    def warn_once(self, message: str) -> None:
        if self._is_news(message):
            self.warn(message)

    def resized(self, rule: str, plan: Plan) -> None:
        """Say it once for all of a rule's jobs that get the same."""
        if plan.reason and self._is_news((rule, plan.request.node_mem_mb, plan.request.partition)):
            self.info(wording.resized(rule, plan))

    def polled(self, statuses: Iterable[SlurmStatus]) -> None:
        reasons: Counter[str] = Counter()
        stuck: dict[tuple[bool, str], list[str]] = {}
        for status in statuses:
            reason = status.reason.partition(",")[0]
            if status.state == State.PENDING and reason:
                reasons[reason] += 1
            held = is_held(status)
            if (held or may_wait_long(status) or lasting_reason(status)) and self._is_news(
                (status.slurm_id, held)
            ):
                stuck.setdefault((held, reason or status.state), []).append(status.slurm_id)
        self.pending_reasons = reasons
        for (held, reason), ids in stuck.items():
            self.warn(
                f"SLURM job {name_some(ids)} is held ({reason}) until `scontrol release`."
                if held
                else f"SLURM job {name_some(ids)} pends with the reason {reason}, which may last."
            )

    def ended(self, record: AttemptRecord) -> None:
        if record.outcome == Cause.SUCCESS:
            self._done += 1
        job = str(record.job)
        for cause, amount in ((Cause.OOM, record.mem_mb), (Cause.TIMEOUT, record.runtime)):
            key = (record.job.rule, cause)
            earlier = self._shortages.get(key)
            if record.outcome == cause:
                shortage = self._shortages.setdefault(key, _Shortage())
                shortage.times += 1
                shortage.largest = max(shortage.largest, amount or 0)
                shortage.jobs.add(job)
            elif record.outcome == Cause.SUCCESS and earlier and job in earlier.jobs:
                earlier.finished_with.append(amount or 0)

    def gave_up(self, record: AttemptRecord) -> None:
        self.failures.append(record)

    def retrying_after_oom(self) -> None:
        self._oom_retries += 1

    def progress_is_due(self, now: float) -> bool:
        due = self._next_progress is not None and now >= self._next_progress
        if due or self._next_progress is None:
            self._next_progress = now + _PROGRESS_S
        return due

    def progress(self, *, running: int, pending: int) -> None:
        mostly = self.pending_reasons.most_common(1)
        reason = f" (mostly {mostly[0][0]})" if pending and mostly else ""
        line = f"SLURM jobs: {self._done} done, {running} running, {pending} pending{reason}"
        if self.failures:
            line += f", {len(self.failures)} failed"
        if self._oom_retries:
            line += f", {counted(self._oom_retries, 'OOM retry', 'OOM retries')}"
        if line != self._last_progress and not self._quiet:
            self._last_progress = line
            self.info(line)

    def summarise(self) -> None:
        if self._shortages and not self._quiet:
            lines = [_summary(*key, shortage) for key, shortage in sorted(self._shortages.items())]
            closing = (
                "`oomaware report` has the cost, and `oomaware suggest` sizes for the profile."
            )
            self.info("\n".join(["What ran out:", *lines, closing]))

    def _is_news(self, key: object) -> bool:
        news = key not in self._said
        self._said.add(key)
        return news


def name_some(ids: list[str]) -> str:
    more = f" and {len(ids) - _MOST_NAMED} more" if len(ids) > _MOST_NAMED else ""
    return ", ".join(ids[:_MOST_NAMED]) + more


def _summary(rule: str, cause: Cause, shortage: _Shortage) -> str:
    noun, unit = ("memory", "MB") if cause == Cause.OOM else ("time", "min")
    sizes = sorted(set(shortage.finished_with))
    span = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else "".join(map(str, sizes))
    finished = (
        f"{len(shortage.finished_with)} finished with {span} {unit}" if sizes else "none finished"
    )
    return (
        f"    {rule}: {noun}, {counted(shortage.times, 'time')} in "
        f"{counted(len(shortage.jobs), 'job')}, at up to {shortage.largest} {unit}; {finished}"
    )
