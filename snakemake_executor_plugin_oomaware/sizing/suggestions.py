"""The sizes that `fit` would give a rule's recorded jobs, as one value for the profile."""

import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import yaml

from ..model.attempts import AttemptRecord, Cause, Sizing, by_rule, gb_hours, in_order, was_refused
from ..model.job import LaunchKind
from ..model.text import escape_controls, figure, megabytes, memory_time, percent, span
from ..units import counted
from .evidence import GUESS_STEP, MEMORY, TIME, Bounds, Resource, Trend, crashed
from .hindsight import Fitted, Hindsight

_FEWEST_JOBS = 3  # to fit a line; few will do, as the line is lifted above them all
_LEAST_INPUT_SPREAD = 1.5
_LEAST_GAIN = 0.1  # of a line over a constant
_SHORTEST_S = 60  # a shorter job's CPU time is mostly its start
_CPU_MARGIN = 1.25

_LEAST_SAVING = 0.05
_OUTLIER_FACTOR = 3
_OTHER_GRANT = 1.5  # grants that differ by this factor show whether a job's peak follows them
_FLAGS = {MEMORY: "--oomaware-learn fit", TIME: "--oomaware-fit-runtime"}
# Snakemake may evaluate a formula before the job's input exists. A profile can't say `import`.
_INPUT_EXISTS = "all(map(__import__('os').path.exists, input))"


@dataclass(frozen=True, slots=True)
class SizeLine:
    """`base + slope * input size`, but at least `least` and at most `most`."""

    base: int
    slope: float = 0.0
    least: int = 0
    most: int | None = None

    def at(self, input_mb: float | None) -> int:
        size = max(self.least, int(self.base + self.slope * (input_mb or 0)))
        return min(size, self.most or size)


def covering(jobs: Sequence[Bounds], sizes: Sequence[int], most: int | None) -> SizeLine:
    """The cheaper of a constant and the learner's trend, each lifted to give every job its size."""
    constant = SizeLine(min(max(sizes), most or max(sizes)))
    measured = [bounds for bounds in jobs if bounds.is_measured]
    trend, inputs = Trend.of(measured, _FEWEST_JOBS), [bounds.input_mb or 0 for bounds in jobs]
    if not trend.slope or max(inputs) < _LEAST_INPUT_SPREAD * min(inputs):
        return constant
    # The trend is relative to the average need, and so holds for sizes per CPU too.
    usual = fmean(size for bounds, size in zip(jobs, sizes, strict=True) if bounds.is_measured)
    slope = float(f"{trend.slope * usual:.3g}")
    base = 1 + math.ceil(max(size - slope * mb for mb, size in zip(inputs, sizes, strict=True)))
    line = SizeLine(base, slope, min(sizes), most)
    return line if fmean(map(line.at, inputs)) < (1 - _LEAST_GAIN) * constant.base else constant


def fewer_threads(successes: Sequence[AttemptRecord]) -> int | None:
    """The CPUs that the busiest job kept busy, plus a margin, if that halves the threads."""
    timed = [r for r in successes if r.cpu_s is not None and (r.wall_s or 0) >= _SHORTEST_S]
    if not timed or not all(r.threads and r.nodes == 1 for r in timed):
        return None
    busiest = max((r.cpu_s or 0) / (r.wall_s or 1) for r in timed)
    threads = max(1, math.ceil(round(_CPU_MARGIN * busiest, 1)))
    return threads if 2 * threads <= (timed[-1].threads or 0) else None


@dataclass(slots=True)
class Suggestion:
    """The sizes to set for one rule. If there are none, the notes say why."""

    rule: str
    notes: list[str] = field(default_factory=list)
    resources: dict[str, int | str] = field(default_factory=dict)
    threads: int | None = None
    spent_gb_hours: float = 0.0
    expected_gb_hours: float = 0.0


def suggest(records: Sequence[AttemptRecord]) -> list[Suggestion]:
    rules = by_rule(in_order(records))
    return [_RuleAdviser(name, rules[name]).suggestion() for name in sorted(rules)]


def profile_block(suggestions: Sequence[Suggestion]) -> str:
    """The suggestions as YAML for a profile's config.yaml, with their notes as comments."""
    changes = [each for each in suggestions if each.resources]
    rethreaded = [each for each in suggestions if each.threads]
    lines = ["set-resources:"] if changes else [] if rethreaded else ["# Nothing to change."]
    for change in changes:
        lines += [*_entry(change.rule, change.resources, change.notes), ""]
    if rethreaded:
        lines.append("set-threads:")
        for change in rethreaded:
            lines += _entry(change.rule, change.threads, [] if change.resources else change.notes)
        lines.append("")
    if spent := sum(change.spent_gb_hours for change in changes):
        expected = sum(change.expected_gb_hours for change in changes)
        lines.append(f"# In all, for the same jobs: {_saving(spent, expected)}.")
    lines += [
        escape_controls(f"# {kept.rule} is left as it is: {' '.join(kept.notes)}")
        for kept in suggestions
        if not (kept.resources or kept.threads)
    ]
    return "\n".join(lines).rstrip()


class _Sized(NamedTuple):
    """One resource of a job that has shown something of its need."""

    attempts: Sequence[AttemptRecord]
    bounds: Bounds
    fitted: Fitted


class _RuleAdviser:
    """Works out one rule's suggestion.

    It uses the jobs that ran the rule's latest code, and imported ones that have not run since.
    """

    def __init__(self, name: str, records: Sequence[AttemptRecord]) -> None:
        own = [record for record in records if not record.imported]
        ran = [record for record in own if not was_refused(record)]
        self._name, self._latest = name, (ran or own or records)[-1]
        self._sizing = self._latest.sizing or Sizing(follows_mem=False)
        direct = own and self._latest.launch == LaunchKind.DIRECT
        self._launch = LaunchKind.DIRECT if direct else LaunchKind.SNAKEMAKE
        self._older_failures = _older_kills(ran, self._latest.job.code)
        current = _by_job([record for record in own if record.job.code == self._latest.job.code])
        imported = _by_job([record for record in records if record.imported])
        self._jobs = list((imported | current).values())
        self._attempts = [record for attempts in self._jobs for record in attempts]
        self._successes = [r for r in self._attempts if r.outcome is Cause.SUCCESS]
        self._hindsight = Hindsight(records, self._latest, self._launch)
        self._fitted = [self._hindsight.again(attempts) for attempts in self._jobs]

    def suggestion(self) -> Suggestion:
        result = Suggestion(self._name, [f"{self._findings()}."])
        memory = self._sized(MEMORY)
        if "+" in self._name:
            size = max((_size(job, MEMORY) for job in memory), default=0)
            how = f"give its rules {size} MB between them" if size else "size its rules one by one"
            result.notes.append(f"It is a group; {how}.")
        else:
            self._add_threads(result)
            self._add_memory(result, memory)
            self._add_runtime(result, self._sized(TIME))
        result.notes += self._unfinished()
        if result.resources or result.threads:
            result.notes[0] = f"{self._name}: {result.notes[0]}"
        return result

    def _sized(self, resource: Resource) -> list[_Sized]:
        jobs = zip(self._jobs, (each[resource] for each in self._fitted), strict=True)
        return [_Sized(attempts, fit.bounds, fit) for attempts, fit in jobs if fit.bounds]

    def _add_threads(self, result: Suggestion) -> None:
        """Suggest fewer threads, unless they bring the memory or had to rise for a job to pass."""
        if self._latest.asked_mb and not self._sizing.values_of:
            result.threads = fewer_threads(self._successes)
        if result.threads:
            result.notes.append(
                f"On average, no job kept more than {result.threads} of its "
                f"{self._latest.threads} threads busy. A job with short bursts will take longer."
            )

    def _add_memory(self, result: Suggestion, jobs: Sequence[_Sized]) -> None:
        shown = [job.bounds for job in jobs]
        if not any(bounds.measured or bounds.too_little for bounds in shown):
            result.notes.append("No job has finished with a measured peak.")
            return
        if self._sizing.mem_per == "gpu":
            result.notes.append("Its memory is asked for per GPU, in slurm_extra.")
            return
        least, why_not_less = max(self._floors(jobs))
        sizes = [max(_size(job, MEMORY), least) for job in jobs]
        cpus = [self._cpus(job.attempts[-1], result.threads) for job in jobs]
        shares = [math.ceil(size / count) for size, count in zip(sizes, cpus, strict=True)]
        ceiling = self._sizing.max_mem_mb and max(self._sizing.max_mem_mb, *sizes)
        line = covering(shown, shares, ceiling and ceiling // min(cpus))
        if max(_size(job, MEMORY) for job in jobs) < least and why_not_less:
            result.notes.append(why_not_less)
        if any(not job.bounds.enough and job.fitted.size == ceiling for job in jobs):
            result.notes.append(f"It may need more than {ceiling} MB, the ceiling that a run met.")
        result.notes += self._beside_fit(jobs, MEMORY, max(sizes))
        spent, expected = _gb_hours(jobs, line, cpus)
        cheaper = expected < (1 - _LEAST_SAVING) * spent
        missized = any(_was_missized(record) for job in jobs for record in job.attempts)
        # The Snakefile may work out its memory from the threads, so new threads need a size too.
        if not (cheaper or result.threads or missized):
            fixed = "its jobs are never lowered" if self._sizing.fixed_mem else ""
            why = fixed or f"less than {percent(_LEAST_SAVING)} would be saved"
            result.notes.append(f"Its memory stays, as {why}.")
            return
        name = "mem_mb_per_cpu" if self._sizing.mem_per == "cpu" else "mem_mb"
        result.resources[name] = _formula(line, shown)
        result.notes += _caveats(line, shown, sizes)
        if spent:
            result.spent_gb_hours, result.expected_gb_hours = spent, expected
            result.notes.append(f"For the same jobs: {_saving(spent, expected)}.")

    def _add_runtime(self, result: Suggestion, jobs: Sequence[_Sized]) -> None:
        if not (minutes := max((_size(job, TIME) for job in jobs), default=0)):
            return
        written = max(job.fitted.written for job in jobs)
        too_short = any(job.bounds.too_little or job.bounds.measured > written > 0 for job in jobs)
        if too_short or 2 * minutes <= written:
            result.resources["runtime"] = minutes
            result.notes += self._beside_fit(jobs, TIME, minutes)
        elif minutes != written:
            why = "that would not halve it" if written else "no record says what it is"
            result.notes.append(f"{minutes} min would do, but its runtime stays, as {why}.")

    def _beside_fit(self, jobs: Sequence[_Sized], resource: Resource, size: int) -> Iterator[str]:
        """What `fit` would choose, unless that is `size` for every job."""
        if any(_size(job, resource) > job.fitted.size > 0 for job in jobs):
            yield f"A job used more {resource.noun} than it asks for, but none has run out of it."
        sizes = [job.fitted.size or size for job in jobs]
        largest = max(jobs, key=lambda job: job.bounds.input_mb or 0).attempts
        new = self._hindsight.another(largest)[resource].size if largest[-1].job.wildcards else 0
        if {*sizes, new or size} != {size}:
            yield (
                f"{_FLAGS[resource]} sizes each job apart: these would get "
                f"{span(min(sizes), max(sizes))} {resource.unit}"
                + (f", and a new one {new} {resource.unit}." if new else ".")
            )

    def _floors(self, jobs: Sequence[_Sized]) -> Iterator[tuple[int, str]]:
        """Sizes not to go below, with the reason. `fit` may try less, as it can go back."""
        yield self._launch.floor_mb, ""
        passed = [record.mem_mb for record in self._successes if record.mem_mb]
        if any(_fills_its_memory(job.attempts) for job in jobs):
            yield min(passed), "Its peak rises with its grant, so it gets a size that has passed."
        older = ((record.mem_mb or 0, passed) for record in self._older_failures)
        for failed, sizes in (*older, *(_failed_and_passed(job.attempts) for job in jobs)):
            if failed and (larger := [size for size in sizes if size > failed]):
                yield min(larger), f"It is kept from going lower by a failure at {failed} MB."

    def _cpus(self, record: AttemptRecord, threads: int | None) -> int:
        """The CPUs that a size per CPU is multiplied by; 1 if the rule asks per node."""
        if self._sizing.mem_per != "cpu":
            return 1
        per_cpu = record.sizing and record.sizing.mb_per_cpu
        granted = round(record.mem_mb / per_cpu) if per_cpu and record.mem_mb else record.cpus
        return max(1, threads or granted)

    def _findings(self) -> str:
        ends = [record.outcome for record in self._attempts]
        findings = [counted(len(self._jobs), "job")]
        if peaks := [record.peak_mb for record in self._successes if record.peak_mb]:
            findings.append(f"peak {span(min(peaks), max(peaks))} MB")
        for cause, noun in ((Cause.OOM, "OOM kill"), (Cause.TIMEOUT, "timeout")):
            if cause in ends:
                findings.append(counted(ends.count(cause), noun))
        return ", ".join(findings)

    def _unfinished(self) -> Iterator[str]:
        ends = [{record.outcome for record in attempts} for attempts in self._jobs]
        unfinished = [causes for causes in ends if Cause.SUCCESS not in causes]
        if ran_out := sum(
            not causes.isdisjoint({Cause.OOM, Cause.TIMEOUT}) for causes in unfinished
        ):
            yield (
                f"A guess: {counted(ran_out, 'job')} ran out and never finished, so this allows "
                f"up to {GUESS_STEP} times what was too little."
            )
        if others := len(unfinished) - ran_out:
            yield f"{counted(others, 'job')} never finished for other reasons, and did not count."


def _by_job(records: Sequence[AttemptRecord]) -> dict[object, list[AttemptRecord]]:
    jobs: defaultdict[object, list[AttemptRecord]] = defaultdict(list)
    for record in records:
        jobs[frozenset(record.job.wildcards.items())].append(record)
    return jobs


def _older_kills(records: Sequence[AttemptRecord], code: str) -> list[AttemptRecord]:
    """OOM kills under older code, at a size below every success of the current `code`."""
    passed = (r.mem_mb or 0 for r in records if r.job.code == code and r.outcome is Cause.SUCCESS)
    least = min(passed, default=0)
    killed = (r for r in records if r.job.code != code and r.outcome is Cause.OOM)
    return [record for record in killed if 0 < (record.mem_mb or 0) < least]


def _size(job: _Sized, resource: Resource) -> int:
    """What `fit` would give the job, or more if it was seen to use more."""
    bounds, fitted = job.bounds, job.fitted.size
    if bounds.measured > bounds.enough > 0:  # the limit is not enforced
        return max(fitted, resource.padded(bounds.measured))
    if bounds.measured > fitted or not fitted:
        return min(resource.padded(bounds.need), bounds.enough)
    return fitted


def _failed_and_passed(attempts: Sequence[AttemptRecord]) -> tuple[int, list[int]]:
    """The most memory with which a job had a plain failure, and the sizes with which it passed."""
    failed = max((record.mem_mb or 0 for record in attempts if crashed(record)), default=0)
    return failed, [r.mem_mb for r in attempts if r.mem_mb and r.outcome is Cause.SUCCESS]


def _fills_its_memory(attempts: Sequence[AttemptRecord]) -> bool:
    """Whether a job's peak rose nearly in step with what it was given."""
    passed = (r for r in attempts if r.outcome is Cause.SUCCESS and not r.starved)
    runs = sorted((r.mem_mb, r.peak_mb) for r in passed if r.mem_mb and r.peak_mb)
    if not runs:
        return False
    (least, low), (most, high) = runs[0], runs[-1]
    return most >= _OTHER_GRANT * least and high / low >= 0.8 * most / least


def _gb_hours(jobs: Sequence[_Sized], line: SizeLine, cpus: Sequence[int]) -> tuple[float, float]:
    """The GB-hours of the finished jobs with their kills, and with the sizes of `line`."""
    spent = expected = 0.0
    for job, count in zip(jobs, cpus, strict=True):
        if passed := [r for r in job.attempts if r.outcome is Cause.SUCCESS and r.mem_mb]:
            killed = [r for r in job.attempts if r.outcome is Cause.OOM]
            spent += sum(gb_hours(r, r.mem_mb) for r in passed + killed)
            expected += sum(gb_hours(r, count * line.at(r.job.input_mb)) for r in passed)
    return spent, expected


def _was_missized(record: AttemptRecord) -> bool:
    """Whether the attempt ran out of memory, used more than its grant, or was resized."""
    if record.outcome is Cause.OOM or (record.peak_mb or 0) > (record.mem_mb or 0):
        return True
    return bool(record.reason) and record.mem_mb != record.asked_mb and not was_refused(record)


def _formula(line: SizeLine, jobs: Sequence[Bounds]) -> int | str:
    if not line.slope:
        return line.base
    offset = f"{'-' if line.base < 0 else '+'} {abs(line.base)}"
    text = f"max({line.least}, int({line.slope:g} * input.size_mb {offset}))"
    text = f"min({line.most}, {text})" if line.most else text
    return f"{text} if {_INPUT_EXISTS} else {max(line.at(bounds.input_mb) for bounds in jobs)}"


def _caveats(line: SizeLine, jobs: Sequence[Bounds], sizes: Sequence[int]) -> Iterator[str]:
    if line.slope:
        inputs = [bounds.input_mb for bounds in jobs if bounds.input_mb is not None]
        yield f"Fitted to inputs of {figure(min(inputs))} to {figure(max(inputs))} MB."
    elif max(sizes) > _OUTLIER_FACTOR * (typical := statistics.median(sizes)):
        yield (
            f"Half of the jobs would do with {megabytes(typical)}. "
            "It may be cheaper to ask for that and let the others retry."
        )


def _entry(rule: str, value: object, notes: Sequence[str]) -> list[str]:
    entry = textwrap.indent(yaml.safe_dump({rule: value}, width=1000), "  ")
    return [*(f"  # {escape_controls(note)}" for note in notes), *entry.splitlines()]


def _saving(spent: float, expected: float) -> str:
    change = 1 - expected / spent
    verdict = f"a saving of {percent(change)}" if change >= 0 else f"{percent(-change)} more"
    return f"{memory_time(expected)} instead of {memory_time(spent)}, {verdict}"
