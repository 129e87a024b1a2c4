"""Size a job from its own past, or else from its siblings'. docs/learning.md gives the rule."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..model.attempts import AttemptRecord, Cause, Identity
from ..model.job import LaunchKind
from .evidence import (
    GUESS_STEP,
    IMPORTED,
    MEMORY,
    OTHER_JOB_RATIO,
    RESOURCES,
    WELL_BELOW,
    WITNESSES,
    Advice,
    Bounds,
    Resource,
    Siblings,
    asked_cpus,
    input_ratio,
    without_runaways,
)
from .later_values import LaterValues

RECENT_JOBS = 200
FREE_KILLS = 2  # below the Snakefile's value, before the job goes back to it
NOTABLE_RISE = 1.1  # a smaller rise of an input, or of what a running job uses, is ignored

# Searching upward in steps of g costs g / ln g times the need, which is least near 3.
BLIND_STEP = 3

# The project, unless it is ours, and the wildcards.
_JobKey = tuple[str, tuple[tuple[str, str], ...]]


class _Selection(NamedTuple):
    """Which of a rule's jobs are evidence for one job, and how to read their sizes."""

    band: int | None  # only jobs whose Snakefile value is near this; None for all
    overhead: int  # what this job's kind of launch adds to its peak
    tool_errors: bool  # whether jobs count whose tool gave up by itself


class Learner:
    """The evidence on every rule. Without a `project`, all records count as this project's."""

    def __init__(self, project: str = "") -> None:
        self._project = project
        self._rules: dict[tuple[str, Resource], _RuleEvidence] = {}
        self.later_values = LaterValues()
        self.killed_loading_mb = 0
        self.loading: Advice | None = None  # the least memory for a job that loads the Snakefile

    def observe(self, record: AttemptRecord, *, typical: bool = True) -> None:
        """Learn from an attempt; they must come oldest first.

        It is not `typical` if only some outcomes were loaded from its part of history. It would
        then skew the siblings, so it is used for its own job alone.
        """
        foreign = record.project if self._project and record.project != self._project else ""
        for resource in RESOURCES:
            rule = self._rule(record.job, resource)
            rule.observe(_key(record.job, foreign), record, typical=typical)
        if foreign or record.imported:
            return
        self.later_values.observe(record)
        if record.launch != LaunchKind.DIRECT:
            self._observe_loading(record)

    def observe_running(self, job: Identity, resource: Resource, so_far: Bounds) -> bool:
        """True if it has used notably more than any running job of its rule before it."""
        return self._rule(job, resource).observe_running(_key(job), so_far)

    def about(
        self,
        job: Identity,
        resource: Resource,
        launch: str = LaunchKind.SNAKEMAKE,
        *,
        tool_errors: bool = True,
    ) -> "JobEvidence":
        """Without `tool_errors`, jobs whose tool gave up by itself are left out."""
        rule, overhead = self._rule(job, resource), resource.overhead(launch)
        own = rule.own(job)
        own = own.with_overhead(overhead) if own and (tool_errors or not own.tool_gave_up) else None
        return JobEvidence(job, resource, rule, _Selection(None, overhead, tool_errors), own)

    def may_raise(self, job: Identity, resource: Resource) -> bool:
        """Whether anything on record could give this job more than the Snakefile's value."""
        return self._rule(job, resource).may_raise or bool(self.loading and resource is MEMORY)

    def _rule(self, job: Identity, resource: Resource) -> "_RuleEvidence":
        if (job.rule, resource) not in self._rules:
            self._rules[job.rule, resource] = _RuleEvidence(resource)
        return self._rules[job.rule, resource]

    def _observe_loading(self, record: AttemptRecord) -> None:
        """Raise `loading` after a kill while the Snakefile loaded; lower it after a small peak."""
        if record.outcome is Cause.OOM and record.loading:
            if (killed := record.mem_mb or 0) > self.killed_loading_mb:
                reason = f"a job ran out of {killed} MB while the Snakefile was still loading"
                self.killed_loading_mb, self.loading = killed, Advice(GUESS_STEP * killed, reason)
        elif self.loading and record.outcome is Cause.SUCCESS and record.peak_mb:
            if record.peak_mb < WELL_BELOW * self.killed_loading_mb:
                self.killed_loading_mb, self.loading = 0, None
            elif self.killed_loading_mb < (size := MEMORY.padded(record.peak_mb)):
                self.loading = replace(self.loading, size=min(size, self.loading.size))


class _RuleEvidence:
    """The evidence on one resource of one rule, under all versions of its code."""

    def __init__(self, resource: Resource) -> None:
        self.resource = resource
        self.may_raise = False  # it has run out, or its past was imported
        self.leaves_room = False  # some job stayed well below its grant
        self.defaults: dict[int, int] = {}  # by CPUs: what the site gave a job without a request
        self.passed: set[str] = set()  # the versions under which a job has passed
        self._jobs: dict[_JobKey, Bounds] = {}
        self._projects: set[str] = set()
        self._running: dict[_JobKey, Bounds] = {}
        self._most_running = 0.0
        self._recent: defaultdict[str, dict[_JobKey, Bounds]] = defaultdict(dict)  # by version
        self._versions: dict[str, None] = {}  # this project's, the latest last
        self._proved_smaller: set[str] = set()  # versions that need far less than older ones
        self._summaries: dict[tuple[str, _Selection, int], Siblings | None] = {}

    def observe(self, key: _JobKey, record: AttemptRecord, *, typical: bool) -> None:
        self._running.pop(key, None)
        self._summaries.clear()
        new = Bounds.of(record, self.resource)
        before = self._jobs.get(key)
        if not (new.enough or new.too_little or (new.broken and before and before.failures)):
            return
        if before and before.version != IMPORTED and record.imported:
            return
        self._jobs[key] = bounds = self._merge(before, new, record)
        self._remember(key, bounds, typical)
        self._projects.add(key[0])
        if not key[0]:
            self._versions.pop(new.version, None)
            self._versions[new.version] = None
        if record.imported or record.outcome is self.resource.cause:
            self.may_raise = True
        if not (new.asked or record.imported):
            self._note_default(record, new)
        if new.enough:
            self.passed.add(new.version)
            self.leaves_room |= bounds.is_measured and bounds.measured < WELL_BELOW * bounds.enough

    def observe_running(self, key: _JobKey, so_far: Bounds) -> bool:
        before = self._running.get(key)
        if so_far.at_least <= (NOTABLE_RISE * before.at_least if before else 0):
            return False
        self._running[key] = so_far
        self._summaries.clear()
        if so_far.at_least <= NOTABLE_RISE * self._most_running:
            return False
        self._most_running = so_far.at_least
        return True

    def own(self, job: Identity) -> Bounds | None:
        """This very job's bounds, unless its input or, by an edit, its need has shrunk a lot."""
        bounds = self._jobs.get(_key(job))
        if (
            not bounds
            or not bounds.is_telling
            or input_ratio(bounds.input_mb, job.input_mb) > OTHER_JOB_RATIO
        ):
            return None
        return (
            bounds if bounds.version == job.code or job.code not in self._proved_smaller else None
        )

    def twins(self, job: Identity, selection: _Selection) -> list[Bounds]:
        """The job's like in other projects, if no project has more than one job of the rule."""
        if len(self._recent[job.code]) > len(self._projects):
            return []
        jobs = self.recent(job.code, selection)
        projects = [project for project, _ in {*jobs, _key(job)}]
        if len(set(projects)) < len(projects):
            return []
        return [
            bounds
            for (project, _), bounds in jobs.items()
            if project and input_ratio(bounds.input_mb, job.input_mb) <= OTHER_JOB_RATIO
        ]

    def prior_version(self, code: str) -> str | None:
        """The older code whose records are used until this code has two results of its own."""
        if len(self._recent[code]) >= WITNESSES or code in self._proved_smaller:
            return None
        earlier = [version for version in self._versions if version not in (code, IMPORTED)]
        return earlier[-1] if earlier else IMPORTED if self._recent[IMPORTED] else None

    def recent(self, version: str, selection: _Selection) -> dict[_JobKey, Bounds]:
        return _selected(self._recent[version], selection)

    def siblings(self, version: str, selection: _Selection, step: int) -> Siblings | None:
        if (key := (version, selection, step)) not in self._summaries:
            ended = list(without_runaways(self.recent(version, selection)).values())
            running = list(_selected(self._running, selection).values())
            summary = Siblings.of(self.resource, ended, step, running) if ended else None
            self._summaries[key] = summary
        return self._summaries[key]

    def _merge(self, before: Bounds | None, new: Bounds, record: AttemptRecord) -> Bounds:
        """A job's bounds after one more attempt. After an edit, they start afresh."""
        if before is None:
            return new
        if new.broken:
            return before.then(new)
        if record.attempt > 1 or (record.sizing and record.sizing.values_of):
            new = replace(new, asked=before.asked or new.asked)
        # No peak can show whether an edit has cured a tool's own error, so that is kept.
        if before.version == new.version or (before.by_tool and not before.is_measured):
            return before.then(new)
        if before.need > (new.asked or 0) and 0 < new.measured < WELL_BELOW * before.need:
            self._proved_smaller.add(new.version)
        return new

    def _note_default(self, record: AttemptRecord, new: Bounds) -> None:
        """Learn the site's default from a job whose Snakefile names no size."""
        cpus, granted = asked_cpus(record), self.resource.granted(record)
        if self.resource.was_lowered(record):
            return
        if new.too_little:  # we may have raised it
            self.defaults[cpus] = min(new.too_little, self.defaults.get(cpus, new.too_little))
        elif granted and granted >= new.measured and not record.reason:
            self.defaults[cpus] = granted

    def _remember(self, key: _JobKey, bounds: Bounds, typical: bool) -> None:
        """Make the job the latest of its rule's recent jobs, from which siblings are sized."""
        recent = self._recent[bounds.version]
        recent.pop(key, None)
        if typical and bounds.is_telling and not bounds.doubtful:
            recent[key] = bounds
        if len(recent) > RECENT_JOBS:
            del recent[next(iter(recent))]


@dataclass(frozen=True, slots=True)
class JobEvidence:
    """What is known about one resource of one job, and the sizes that follow from it."""

    job: Identity
    resource: Resource
    _rule: _RuleEvidence
    _selection: _Selection
    own: Bounds | None

    def first(self, asked: int | None, *, lower: bool, default: int | None = None) -> Advice | None:
        """The size for a first attempt, or None to leave it as `asked`, or else at `default`."""
        if not (written := asked or default):
            return None
        advice = self._best(asked, written, self._step(lower))
        advice = self._from_twin(advice.size if advice else written, written) or advice
        if advice is None or advice.size == written:
            return None
        allowed = self._rule.may_raise if advice.size > written else lower
        return advice if allowed else None

    def retry(
        self, asked: int | None, failed: int, planned: int, *, lower: bool, default: int = 0
    ) -> Advice | None:
        """The size after running out at `failed`, or None to ask for `planned`."""
        own, step = self.own, self._step(lower)
        band = _band(own.asked if own else asked)
        recent = self._rule.recent(self.job.code, self._selection._replace(band=band))
        recent.pop(_key(self.job), None)
        others = list(without_runaways(recent).values())
        larger = [each for each in others if (each.need or each.too_little + 1) > failed]
        siblings = Siblings.of(self.resource, larger, step) if larger else None
        if siblings and (advice := siblings.above(max(planned, failed), self.job.input_mb)):
            return advice
        if step == GUESS_STEP:
            return None
        if failed < (asked or default):
            tries_left = own is not None and own.failures < FREE_KILLS
            advice = self._free_retry(siblings, failed) if tries_left else None
            return advice if advice and advice.size < planned else None
        advice = _blind_retry(others, failed)
        return advice if advice and advice.size > planned else None

    def default(self, cpus: int, expected: int | None) -> int | None:
        """What the site gives a job that asks for nothing: as seen, or else as `expected`."""
        seen = self._rule.defaults
        return seen.get(cpus) or expected or min(seen.values(), default=None)

    def risk(self, asked: int | None, size: int, failed: int = 0) -> float:
        """The chance that the job runs out of `size`, given that it has run out of `failed`."""
        if self.own and self.own.outgrown >= size:
            return 1.0
        selection = self._selection._replace(band=_band(asked))
        known = (
            self._rule.siblings(version, selection, GUESS_STEP) for version in self._versions()
        )
        return max(
            (each.risk(size, failed, self.job.input_mb) for each in known if each), default=0
        )

    def expected(self) -> float | None:
        """What it is likely to use, without headroom."""
        if self.own and self.own.is_measured and self._same_input(self.own):
            return self.own.need
        for version in self._versions():
            siblings = self._rule.siblings(version, self._selection, GUESS_STEP)
            if siblings and siblings.measured:
                return siblings.need(self.job.input_mb) * siblings.beyond(self.job.input_mb)
        return None

    def has_success(self, *, of_this_code: bool) -> bool:
        """Whether any job of its rule has passed."""
        versions = (self.job.code, IMPORTED) if of_this_code else self._versions()
        return not self._rule.passed.isdisjoint(versions)

    def _best(self, asked: int | None, written: int, step: int) -> Advice | None:
        """The best size, above or below the written one."""
        bounds = self.own
        own = self._from_own(bounds, written) if bounds else None
        if bounds and self._needs_no_siblings(bounds):
            return own
        shared = self._from_siblings(_band(asked), written, step)
        if own is None or (shared is None and own.size < written):
            return shared
        return shared if shared and shared.size > own.size else own

    def _needs_no_siblings(self, own: Bounds) -> bool:
        """Whether the job's own past has the same code and input, and shows what it needs."""
        imported = own.version == IMPORTED == self._rule.prior_version(self.job.code)
        current = own.version == self.job.code or imported
        return current and self._same_input(own) and (own.is_measured or own.was_raised)

    def _from_twin(self, size: int, written: int) -> Advice | None:
        """More than `size`, if the rule's only job has outgrown that in another project."""
        if self.own and self.own.enough:
            return None
        twins = self._rule.twins(self.job, self._selection)
        twin = max(twins, key=lambda each: each.outgrown, default=None)
        if twin is None or twin.outgrown < size:
            return None
        return self._from_own(twin, written, "in another project, it")

    def _from_own(self, own: Bounds, written: int, whose: str = "this job") -> Advice:
        unit = self.resource.unit
        ran_out = own.too_little >= written
        failure = f"ran out of {self.resource.noun} at {own.too_little} {unit}"
        whose = whose if own.version in (self.job.code, IMPORTED) else "before an edit, it"
        if not own.enough:
            size = GUESS_STEP * own.too_little
            return Advice(size if ran_out else min(size, written), f"{whose} {failure}")
        # More than it passed with would let a tool that fills its memory climb from run to run.
        proven = own.stretched if self._rule.leaves_room and own.is_measured else own.enough
        most = max(written, proven) if ran_out or own.was_raised or own.need > written else written
        used = "peaked at" if self.resource is MEMORY else "took"
        seen = f"{used if own.is_measured else 'passed at'} {math.ceil(own.need)} {unit}"
        seen = f"{failure} and {seen}" if ran_out else seen
        return Advice(min(self.resource.padded(own.need), most), f"{whose} {seen}")

    def _from_siblings(self, band: int | None, written: int, step: int) -> Advice | None:
        """The size that siblings advise. Those of older code may raise a job, but not lower it."""
        known = {
            version: siblings
            for version in self._versions()
            if (siblings := self._rule.siblings(version, self._selection._replace(band=band), step))
        }
        for siblings in known.values():
            if advice := siblings.above(written, self.job.input_mb):
                return advice
        current = known.get(self.job.code) or known.get(IMPORTED)
        advice = current.enough(self.job.input_mb) if current else None
        return advice if advice and advice.size < written else None

    def _free_retry(self, larger: Siblings | None, failed: int) -> Advice:
        """One more try below the Snakefile's value."""
        advice = larger.enough(self.job.input_mb) if larger else None
        if advice and advice.size > GUESS_STEP * failed:
            return Advice(advice.size, f"of those that needed over {failed} MB, {advice.reason}")
        return Advice(GUESS_STEP * failed, f"the fitted {failed} MB was too little")

    def _versions(self) -> Iterable[str]:
        prior_version = self._rule.prior_version(self.job.code)
        return (self.job.code,) if prior_version is None else (self.job.code, prior_version)

    def _same_input(self, own: Bounds) -> bool:
        return input_ratio(self.job.input_mb, own.input_mb) <= NOTABLE_RISE

    def _step(self, lower: bool) -> int:
        """The factor after a kill: larger under `fit`, which later takes back any excess."""
        return BLIND_STEP if lower and self.resource is MEMORY else GUESS_STEP


def _blind_retry(others: list[Bounds], failed: int) -> Advice | None:
    """A longer step, while the jobs of a rule only ever run out."""
    if len(others) < WITNESSES or any(bounds.enough for bounds in others):
        return None
    reason = f"{len(others)} other jobs ran out of memory too, and none has passed yet"
    return Advice(BLIND_STEP * failed, reason)


def _selected(jobs: dict[_JobKey, Bounds], selection: _Selection) -> dict[_JobKey, Bounds]:
    band, overhead, tool_errors = selection
    near = {asked for asked in {each.asked for each in jobs.values()} if _near(_band(asked), band)}
    return {
        key: each.with_overhead(overhead)
        for key, each in jobs.items()
        if each.asked in near and (tool_errors or not each.tool_gave_up)
    }


def _key(job: Identity, project: str = "") -> _JobKey:
    return project, tuple(sorted(job.wildcards.items()))


def _band(asked: int | None) -> int | None:
    """Snakefile values fall into two bands per doubling."""
    return round(2 * math.log2(asked)) if asked and asked > 0 else None


def _near(band: int | None, other: int | None) -> bool:
    return band is None or other is None or abs(band - other) <= 2
