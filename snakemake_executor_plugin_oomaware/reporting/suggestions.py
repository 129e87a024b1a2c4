"""What to put in the profile, and why, as a `set-resources:` block."""

import math
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

import yaml

from ..model.attempts import AttemptRecord, Cause
from ..model.request import MEMORY_FLOOR_MB
from ..policy.sizing.evidence import MEMORY, STEP, TIME, Bounds, Resource
from ..policy.sizing.siblings import Trend
from ..units import counted
from .jobs import Job, by_rule, in_order, jobs_of
from .summary import gb_hours
from .text import escape_controls, figure, megabytes, percent, span

_LEAST_SAVING = 0.05
_LEAST_GAIN = 0.1  # of a formula over a constant
_OUTLIER_FACTOR = 3


@dataclass(frozen=True, slots=True)
class _Size:
    """`max(least, base + slope * input size)`, in MB. Without a slope it is the constant `base`."""

    base: int
    slope: float = 0.0
    least: int = 0

    @property
    def value(self) -> int | str:
        line = f"max({self.least}, int({self.slope:g} * input.size_mb + {self.base}))"
        return line if self.slope else self.base

    def cost(self, jobs: Sequence[Job]) -> float:
        """The GB-hours of the jobs that finished, had each run once with this size."""
        return sum(
            gb_hours(
                job.success, max(self.least, self.base + self.slope * (job.identity.input_mb or 0))
            )
            for job in jobs
            if job.success
        )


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
    size, times = _memory(jobs), _bounds(jobs, TIME)
    timed_out = any(bounds.too_little for bounds in times)
    runtime = max(_cover(bounds, TIME) for bounds in times) if timed_out else None
    if "+" in rule:
        total = f"give its rules {size.value} MB between them" if size and not size.slope else ""
        return Suggestion(rule, (f"it is a group; {total or 'size its rules one by one'}.",))
    spent = sum(
        gb_hours(record, record.mem_mb)
        for job in jobs
        for record in job.attempts
        if job.success and record.outcome in (Cause.OOM, Cause.SUCCESS)
    )
    expected = size.cost(jobs) if size else spent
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


def _bounds(jobs: Sequence[Job], resource: Resource) -> list[Bounds]:
    return [reduce(Bounds.then, (Bounds.of(r, resource) for r in job.attempts)) for job in jobs]


def _cover(bounds: Bounds, resource: Resource) -> int:
    """No more than was enough, which may be a ceiling or a size that the tool fills."""
    if bounds.measured > bounds.enough > 0 or not (bounds.enough or bounds.too_little):
        return resource.padded(max(bounds.measured, bounds.at_least))
    return min(resource.padded(bounds.need), bounds.enough) or STEP * bounds.too_little


def _memory(jobs: Sequence[Job]) -> _Size | None:
    """The cheaper of a constant and the learner's trend, each lifted to cover every job."""
    known = _bounds(jobs, MEMORY)
    if not any(bounds.measured or bounds.too_little for bounds in known):
        return None
    sizes = [(b.input_mb or 0, max(_cover(b, MEMORY), MEMORY_FLOOR_MB)) for b in known]
    constant = _Size(max(size for _, size in sizes))
    measured = [bounds for bounds in known if bounds.is_measured]
    trend = Trend.of(measured, fewest=3)  # few will do, as the line is lifted above them all
    if not trend.slope or max(sizes)[0] < 1.5 * min(sizes)[0]:
        return constant
    slope = float(f"{trend.slope * statistics.fmean(b.need for b in measured):.3g}")
    base = math.ceil(max(size - slope * input_mb for input_mb, size in sizes))
    line = _Size(base, slope, least=min(size for _, size in sizes))
    return line if line.cost(jobs) < (1 - _LEAST_GAIN) * constant.cost(jobs) else constant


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


def _caveats(jobs: Sequence[Job], size: _Size) -> Iterator[str]:
    if size.slope:
        inputs = [job.identity.input_mb for job in jobs if job.identity.input_mb is not None]
        yield f"Fitted to inputs of {figure(min(inputs))} to {figure(max(inputs))} MB."
        return
    typical = statistics.median(_cover(bounds, MEMORY) for bounds in _bounds(jobs, MEMORY))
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
            f"{STEP} times what was too little."
        )
        yield "Check it against your ceilings: a first request is never held to them."


def _saving(spent: float, expected: float) -> str:
    change = 1 - expected / spent
    verdict = f"a saving of {percent(change)}" if change >= 0 else f"{percent(-change)} more"
    return f"{figure(expected)} GB-hours instead of {figure(spent)}, {verdict}"
