"""What to put in the profile, and why, as a `set-resources:` block."""

import statistics
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import yaml

from ..model.attempts import AttemptRecord, Cause
from ..units import counted
from . import sizing
from .jobs import Job, by_rule, in_order, jobs_of
from .summary import gb_hours
from .text import escape_controls, figure, megabytes, percent, span

_LEAST_SAVING = 0.05
_OUTLIER_FACTOR = 3


@dataclass(frozen=True, slots=True)
class Suggestion:
    """For one rule. With no resources, the notes say why it is left alone."""

    rule: str
    notes: tuple[str, ...]
    resources: dict[str, int | str] = field(default_factory=dict)
    spent_gb_hours: float = 0.0
    expected_gb_hours: float = 0.0


def suggest(records: Sequence[AttemptRecord]) -> list[Suggestion]:
    """One suggestion for each rule, from the attempts that ran its latest code."""
    suggestions = []
    for rule, attempts in sorted(by_rule(in_order(records)).items()):
        current = [record for record in attempts if record.job.code == attempts[-1].job.code]
        suggestions.append(_for_rule(rule, jobs_of(current)))
    return suggestions


def profile_block(suggestions: Sequence[Suggestion]) -> str:
    """YAML for a profile's config.yaml. All that is not YAML is a comment."""
    changes = [suggestion for suggestion in suggestions if suggestion.resources]
    lines = ["set-resources:"] if changes else ["# Nothing to change."]
    for change in changes:
        entry = yaml.safe_dump({change.rule: change.resources}, width=1000)
        lines += [f"  # {escape_controls(note)}" for note in change.notes]
        lines += [*textwrap.indent(entry, "  ").splitlines(), ""]
    if spent := sum(change.spent_gb_hours for change in changes):
        expected = sum(change.expected_gb_hours for change in changes)
        lines.append(f"# In all, for the same jobs: {_saving(spent, expected)}.")
    lines += [
        escape_controls(f"# {kept.rule} is left as it is: {' '.join(kept.notes)}")
        for kept in suggestions
        if not kept.resources
    ]
    return "\n".join(lines).rstrip()


def _for_rule(rule: str, jobs: Sequence[Job]) -> Suggestion:
    size, runtime = sizing.memory_size(jobs), sizing.runtime_size(jobs)
    if "+" in rule:
        total = f"give its rules {size.value} MB between them" if size and not size.slope else ""
        return Suggestion(rule, (f"it is a group; {total or 'size its rules one by one'}.",))
    spent = sum(
        gb_hours(record, record.mem_mb)
        for job in jobs
        for record in job.attempts
        if job.success and record.outcome in (Cause.OOM, Cause.SUCCESS)
    )
    expected = sizing.cost(jobs, size) if size else spent
    resources: dict[str, int | str] = {}
    notes = [f"{rule}: {_findings(jobs)}."]
    if size and (any(map(_was_missized, jobs)) or expected < (1 - _LEAST_SAVING) * spent):
        resources["mem_mb"] = size.value
        notes += _caveats(jobs, size)
        if spent:
            notes.append(f"For the same jobs: {_saving(spent, expected)}.")
    else:
        spent = expected = 0.0
    if runtime:
        resources["runtime"] = runtime
    if not resources:
        why = "its memory fits." if size else "no job has finished with a measured peak."
        return Suggestion(rule, (why,))
    notes += _guesses(jobs)
    return Suggestion(rule, tuple(notes), resources, spent, expected)


def _was_missized(job: Job) -> bool:
    """It ran out, went over a limit that is not enforced, or did not get the Snakefile's size."""
    return any(
        record.outcome is Cause.OOM
        or (record.mem_mb and (_was_resized(record) or _overran(record)))
        for record in job.attempts
    )


def _was_resized(record: AttemptRecord) -> bool:
    """A job that asks for nothing gets the site's default, unless there is a reason."""
    return record.mem_mb != record.asked_mb if record.asked_mb else bool(record.reason)


def _overran(record: AttemptRecord) -> bool:
    return (record.peak_mb or 0) > (record.mem_mb or 0)


def _findings(jobs: Sequence[Job]) -> str:
    ends = [record.outcome for job in jobs for record in job.attempts]
    peaks = [job.success.peak_mb for job in jobs if job.success and job.success.peak_mb]
    findings = [counted(len(jobs), "job")]
    if peaks:
        findings.append(f"peak {span(min(peaks), max(peaks))} MB")
    for cause, noun in ((Cause.OOM, "OOM kill"), (Cause.TIMEOUT, "timeout")):
        if cause in ends:
            findings.append(counted(ends.count(cause), noun))
    return ", ".join(findings)


def _caveats(jobs: Sequence[Job], size: sizing.Size) -> Iterator[str]:
    if size.slope:
        inputs = [job.identity.input_mb for job in jobs if job.identity.input_mb is not None]
        yield f"Fitted to inputs of {figure(min(inputs))} to {figure(max(inputs))} MB."
        return
    typical = statistics.median(filter(None, map(sizing.memory_need, jobs)))
    if size.base > _OUTLIER_FACTOR * typical:
        yield (
            f"Half of the jobs would do with {megabytes(typical)}. "
            "It may be cheaper to ask for that and let the others retry."
        )


def _guesses(jobs: Sequence[Job]) -> Iterator[str]:
    unfinished = sum(
        any(record.outcome in (Cause.OOM, Cause.TIMEOUT) for record in job.attempts)
        for job in jobs
        if not job.success
    )
    if unfinished:
        yield (
            f"A guess: {counted(unfinished, 'job')} ran out and never finished, so this allows "
            f"{sizing.GUESS_FACTOR} times what was too little."
        )
        yield "Check it against your ceilings: a first request is never held to them."


def _saving(spent: float, expected: float) -> str:
    change = 1 - expected / spent
    verdict = f"a saving of {percent(change)}" if change >= 0 else f"{percent(-change)} more"
    return f"{figure(expected)} GB-hours instead of {figure(spent)}, {verdict}"
