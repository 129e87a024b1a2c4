"""Size a job from its own past, or else from its siblings'. docs/learning.md gives the rule."""

import math
from collections import defaultdict
from dataclasses import replace

from ...model.attempts import Advice, AttemptRecord, Cause, Identity
from .evidence import MEMORY, MUCH, STEP, Bounds, input_ratio
from .siblings import WITNESSES, Siblings

RECENT_JOBS = 200
ROOMY = 0.75  # a peak below this share of its grant shows that the tool does not fill memory
FREE_KILLS = 2  # below the Snakefile's value, before the job goes back to it

# Searching upward in steps of g costs g / ln g times the need, which is least near 3.
BLIND_STEP = 3

_Wildcards = tuple[tuple[str, str], ...]


class Learner:
    """What ended attempts have taught, and the sizes that follow from it."""

    def __init__(self) -> None:
        self._rules: defaultdict[tuple[str, str], _Rule] = defaultdict(_Rule)

    def observe(self, record: AttemptRecord, *, typical: bool = True) -> None:
        """Learn from an attempt; they must come oldest first.

        One that was picked for its outcome is not `typical`: it speaks for its own job only.
        """
        self._rule_of(record.job).observe(record, typical)

    def first(self, job: Identity, asked_mb: int | None, *, lower: bool) -> Advice | None:
        """The size for a first attempt, or None to leave it as written.

        The site's default (`asked_mb` None) is never lowered: there would be no size to go back to.
        """
        rule = self._rule_of(job)
        written_mb = asked_mb or rule.default_mb
        if not written_mb:
            return None
        advice = _first(rule, job, asked_mb, written_mb, _step(lower))
        if advice is None or advice.mem_mb == written_mb:
            return None
        allowed = rule.ran_out if advice.mem_mb > written_mb else lower and asked_mb
        return advice if allowed else None

    def retry(
        self, job: Identity, asked_mb: int | None, failed_mb: int, planned_mb: int, *, lower: bool
    ) -> Advice | None:
        """The size after an observed OOM at `failed_mb`, or None to ask for `planned_mb`."""
        rule = self._rule_of(job)
        own = rule.own(job)
        others = [x for x in rule.alike(_band(own.asked if own else asked_mb)) if x is not own]
        larger = [x for x in others if (x.need or x.too_little + 1) > failed_mb]
        siblings = Siblings.of(larger, _step(lower)) if larger else None
        if siblings and (advice := siblings.above(max(planned_mb, failed_mb), job.input_mb)):
            return advice
        if not lower:
            return None
        if failed_mb < (asked_mb or 0):
            tries_left = own is not None and own.failures < FREE_KILLS
            advice = _free_retry(siblings, job, failed_mb) if tries_left else None
            return advice if advice and advice.mem_mb < planned_mb else None
        advice = _blind_retry(others, failed_mb)
        return advice if advice and advice.mem_mb > planned_mb else None

    def _rule_of(self, job: Identity) -> "_Rule":
        return self._rules[job.rule, job.code]


class _Rule:
    """The evidence on one version of one rule's code."""

    def __init__(self) -> None:
        self.ran_out = False
        self.leaves_room = False
        self.default_mb: int | None = None  # the least that a job without a request died at
        self._jobs: dict[_Wildcards, Bounds] = {}
        self._recent: dict[_Wildcards, Bounds] = {}
        self._summaries: dict[tuple[int | None, int], Siblings | None] = {}

    def observe(self, record: AttemptRecord, typical: bool) -> None:
        key = _key(record.job)
        bounds = Bounds.of(record, MEMORY)
        if not (bounds.enough or bounds.too_little):
            return
        if before := self._jobs.get(key):
            bounds = before.then(
                replace(bounds, asked=before.asked) if record.attempt > 1 else bounds
            )
        if record.outcome is Cause.OOM:
            self.ran_out = True
            if not record.asked_mb and record.mem_mb:
                self.default_mb = min(record.mem_mb, self.default_mb or record.mem_mb)
        elif bounds.is_measured and bounds.measured < ROOMY * bounds.enough:
            self.leaves_room = True
        self._jobs[key] = bounds
        self._recent.pop(key, None)
        if typical:
            self._recent[key] = bounds
        if len(self._recent) > RECENT_JOBS:
            del self._recent[next(iter(self._recent))]
        self._summaries.clear()

    def own(self, job: Identity) -> Bounds | None:
        """This very job's bounds, unless its input has shrunk a lot since."""
        bounds = self._jobs.get(_key(job))
        return bounds if bounds and input_ratio(bounds.input_mb, job.input_mb) <= MUCH else None

    def alike(self, band: int | None) -> list[Bounds]:
        """Recent jobs, without those that the Snakefile itself sizes very differently."""
        asked = {bounds.asked for bounds in self._recent.values()}
        near = {size for size in asked if _near(_band(size), band)}
        return [bounds for bounds in self._recent.values() if bounds.asked in near]

    def siblings(self, band: int | None, step: int) -> Siblings | None:
        if (band, step) not in self._summaries:
            jobs = self.alike(band)
            self._summaries[band, step] = Siblings.of(jobs, step) if jobs else None
        return self._summaries[band, step]


def _first(
    rule: _Rule, job: Identity, asked_mb: int | None, written_mb: int, step: int
) -> Advice | None:
    """The best size, above or below the written one."""
    bounds = rule.own(job)
    own = _from_own(bounds, written_mb, rule.leaves_room) if bounds else None
    same_input = bounds and input_ratio(job.input_mb, bounds.input_mb) <= MEMORY.margin
    if bounds and same_input and (bounds.is_measured or bounds.was_raised):
        return own
    shared = _from_siblings(rule.siblings(_band(asked_mb), step), job, written_mb)
    if own is None or (shared is None and own.mem_mb < written_mb):
        return shared
    return shared if shared and shared.mem_mb > own.mem_mb else own


def _from_own(bounds: Bounds, written_mb: int, leaves_room: bool) -> Advice:
    ran_out = bounds.too_little >= written_mb
    if not bounds.enough:
        size = STEP * bounds.too_little
        reason = f"this job ran out of memory at {bounds.too_little} MB"
        return Advice(size if ran_out else min(size, written_mb), reason)
    need = bounds.need
    size = MEMORY.padded(need)
    # More than it passed with would let a tool that fills its memory climb from run to run.
    proven = bounds.stretched if leaves_room and bounds.is_measured else bounds.enough
    most = max(written_mb, proven) if ran_out or bounds.was_raised else written_mb
    seen = f"{'peaked' if bounds.is_measured else 'passed'} at {math.ceil(need)} MB"
    if ran_out:
        seen = f"ran out of memory at {bounds.too_little} MB and {seen}"
    return Advice(min(size, most), f"this job {seen}")


def _from_siblings(siblings: Siblings | None, job: Identity, written_mb: int) -> Advice | None:
    if siblings is None:
        return None
    if advice := siblings.above(written_mb, job.input_mb):
        return advice
    advice = siblings.enough(job.input_mb)
    return advice if advice and advice.mem_mb < written_mb else None


def _free_retry(larger: Siblings | None, job: Identity, failed_mb: int) -> Advice:
    """One more try below the Snakefile's value."""
    advice = larger.enough(job.input_mb) if larger else None
    if advice and advice.mem_mb > STEP * failed_mb:
        return Advice(advice.mem_mb, f"of those that needed over {failed_mb} MB, {advice.reason}")
    return Advice(STEP * failed_mb, f"the fitted {failed_mb} MB was too little")


def _blind_retry(others: list[Bounds], failed_mb: int) -> Advice | None:
    """A longer step, while the jobs of a rule only ever run out."""
    if len(others) < WITNESSES or any(bounds.enough for bounds in others):
        return None
    reason = f"{len(others)} other jobs ran out of memory too, and none has passed yet"
    return Advice(BLIND_STEP * failed_mb, reason)


def _step(lower: bool) -> int:
    """Only `fit` takes long steps, as only `fit` takes back what proves too much."""
    return BLIND_STEP if lower else STEP


def _key(job: Identity) -> _Wildcards:
    return tuple(sorted(job.wildcards.items()))


def _band(asked_mb: int | None) -> int | None:
    """Snakefile values fall into two bands per doubling."""
    return round(2 * math.log2(asked_mb)) if asked_mb and asked_mb > 0 else None


def _near(band: int | None, other: int | None) -> bool:
    return band is None or other is None or abs(band - other) <= 2
