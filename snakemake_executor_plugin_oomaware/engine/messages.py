"""What the run tells its user: how jobs ended, what comes next, progress and the summary."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..model.advice import is_about_size, what_next
from ..model.attempts import AttemptRecord, Cause, SlurmStatus
from ..model.job import JobSpec
from ..model.text import ENDINGS, REFUSED
from ..reports.summary import Overhead
from ..settings import ExecutorSettings
from ..sizing.plans import Plan, Stop
from ..slurm.answers import State, is_held, lasting_reason, may_wait_long
from ..units import counted
from .states import Attempt

_PROGRESS_S = 30.0  # between two progress lines
_MOST_NAMED = 5  # job ids in one message
_SITE_DEFAULT = "the site's default"


@dataclass(slots=True)
class _Shortage:
    """How often one rule's jobs ran out of memory, or of time, and what they finished with."""

    times: int = 0
    largest: int = 0
    jobs: set[str] = field(default_factory=set)
    finished_with: list[int] = field(default_factory=list)


class Messages:
    """Writes to Snakemake's log, and keeps the counts for the progress line and the summary."""

    def __init__(self, logger: Any, *, quiet: bool) -> None:
        self._logger, self._quiet = logger, quiet
        self._said: set[object] = set()
        self._done = 0
        self.failures: list[AttemptRecord] = []  # the last attempt of each job that failed for good
        self._oom_retries = 0
        self._overhead = Overhead()
        self._shortages: dict[tuple[str, Cause], _Shortage] = {}
        self.pending_reasons: Counter[str] = Counter()
        self._last_progress = ""
        self._next_progress: float | None = None

    def info(self, message: str) -> None:
        self._logger.info(message)

    def warn(self, message: str) -> None:
        self._logger.warning(message)

    def warn_once(self, message: str) -> None:
        if self._is_first_time(message):
            self.warn(message)

    def resized(self, rule: str, plan: Plan) -> None:
        """Announce a changed size, once for all of a rule's jobs that get it."""
        size = (plan.request.node_mem_mb, plan.request.runtime, plan.request.partition)
        if plan.reason and self._is_first_time((rule, size)):
            self.info(describe_new_size(rule, plan))

    def held(self, rule: str, why: Callable[[str], str]) -> None:
        """Say once that a rule's jobs wait for its scouts. `why` gives the text for a rule."""
        if self._is_first_time((rule, "scouts")):
            self.info(why(rule))

    def polled(self, statuses: Collection[SlurmStatus]) -> None:
        """Warn once about each held job, and about each pending reason that may last."""
        reasons: Counter[str] = Counter()
        stuck: dict[tuple[bool, str], list[str]] = {}
        none_runs = all(status.state != State.RUNNING for status in statuses)
        for status in statuses:
            reason = status.reason.partition(",")[0]
            pending = status.state == State.PENDING and bool(reason)
            reasons[reason] += pending
            at_a_limit = pending and none_runs and reason.startswith(("QOS", "Assoc", "Max"))
            if is_held(status):
                if self._is_first_time(status.slurm_id):
                    stuck.setdefault((True, reason or status.state), []).append(status.slurm_id)
            elif at_a_limit or may_wait_long(status) or lasting_reason(status):
                stuck.setdefault((False, reason), []).append(status.slurm_id)
        self.pending_reasons = +reasons
        for (held, reason), ids in stuck.items():
            if not (held or self._is_first_time((State.PENDING, reason))):
                continue
            named = name_some(ids)
            self.warn(
                f"SLURM job {named} is held ({reason}) until `scontrol release`."
                if held
                else f"SLURM job {named} pends with the reason {reason}, which may last."
            )

    def ended(self, record: AttemptRecord) -> None:
        """Count an attempt's end."""
        self._done += record.outcome == Cause.SUCCESS
        if record.gave_up:
            self.failures.append(record)
        elif record.outcome == Cause.OOM and record.next_step:
            self._oom_retries += 1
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

    def succeeded(self, record: AttemptRecord, *, could_be_direct: bool) -> None:
        self._overhead.add(record, could_be_direct=could_be_direct)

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

    def summarise(self, settings: ExecutorSettings) -> None:
        if not self._quiet:
            for line in self._overhead.advice(direct=settings.direct, packed=bool(settings.pack)):
                self.info(line)
        if self._shortages and not self._quiet:
            lines = [_summary(*key, shortage) for key, shortage in sorted(self._shortages.items())]
            closing = (
                "`oomaware report` has the cost, and `oomaware suggest` sizes for the profile."
            )
            self.info("\n".join(["What ran out:", *lines, closing]))

    def _is_first_time(self, key: object) -> bool:
        news = key not in self._said
        self._said.add(key)
        return news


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


def describe_failure(record: AttemptRecord) -> str:
    if not record.slurm_id and record.outcome == Cause.FAILED:
        return f"Rule {record.job} {REFUSED.happened}: {record.evidence}. {what_next(record)}"
    extent = {
        Cause.OOM: record.mem_mb and f" at {record.mem_mb} MB",
        Cause.TIMEOUT: record.runtime and f" of {record.runtime} min",
    }.get(record.outcome)
    if record.loading:
        extent = f"{extent or ''}, while the Snakefile was still loading"
    what = f"{ENDINGS[record.outcome].happened}{extent or ''}"
    sentences = [
        f"Rule {record.job}, SLURM job {record.slurm_id}, {what}: {record.evidence}.",
        what_next(record),
        f"Log: {record.log}",
    ]
    return " ".join(filter(None, sentences))


def describe_next_step(last: Plan, step: Plan | Stop, cause: Cause, retries: int) -> str:
    if isinstance(step, Stop):
        return step.reason
    request, before = step.request, last.request
    changes = []
    if request.node_mem_mb and (cause == Cause.OOM or request.node_mem_mb != before.node_mem_mb):
        changes.append(f"{request.node_mem_mb} MB")
    if request.runtime and request.runtime != before.runtime:
        changes.append(f"{request.runtime} min")
    how = f" with {' and '.join(changes)}" if changes else ""
    why = f" ({step.reason})" if changes and step.reason else ""
    if step.attempt == last.attempt:
        return f"Resubmitting it{how}{why}; this uses no retry."
    return f"Retrying{how}{why}, attempt {step.attempt} of {retries + 1}."


def describe_new_size(rule: str, plan: Plan) -> str:
    asked, request = plan.declared.request, plan.request
    changes = [
        f"{new} {unit} instead of {f'{old} {unit}' if old else _SITE_DEFAULT}"
        for old, new, unit in (
            (asked.node_mem_mb, request.node_mem_mb, "MB"),
            (asked.runtime, request.runtime, "min"),
        )
        if new and new != old
    ]
    asking = f"asking for {' and '.join(changes)}: " if changes else ""
    return f"Rule {rule}: {asking}{plan.reason}."


def advice_after_refusal(job: JobSpec, words: str, advice: str, doubt: str) -> str:
    """What to do after sbatch refused a job with `words`.

    `advice` comes from sizing, and `doubt` names the limit that we think the job broke.
    """
    sentences = [advice, doubt and f"Note that {doubt}."]
    if job.group and (advice or doubt or is_about_size(words)):
        sentences.append("The request is the sum of the group's members that run side by side.")
    if not (advice or doubt) and re.search("mem(?!ber)", words, re.IGNORECASE):
        sentences.append("If the site wants memory in another form, see --oomaware-memory-as.")
    return " ".join(filter(None, sentences))


def name_some(ids: list[str]) -> str:
    """The first few ids, and how many more there are."""
    more = f" and {len(ids) - _MOST_NAMED} more" if len(ids) > _MOST_NAMED else ""
    return ", ".join(ids[:_MOST_NAMED]) + more


def ids_of(attempts: Iterable[Attempt]) -> list[str]:
    return sorted({a.entry.slurm_id or a.entry.name or "?" for a in attempts})


def name_attempts(attempts: Iterable[Attempt]) -> str:
    return name_some(ids_of(attempts))


def still_running(ids: list[str]) -> str:
    return (
        f"SLURM job {name_some(ids)} may still be running. The next run in this folder takes over "
        "what it needs, and `oomaware cancel` ends them all."
    )
