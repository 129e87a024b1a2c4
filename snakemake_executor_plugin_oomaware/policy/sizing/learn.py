"""Size a job from its own past, or else from its siblings'. docs/learning.md gives the rule."""

import math
from collections import defaultdict

from ...model.attempts import Advice, AttemptRecord, Cause, Identity
from .learn_job import MUCH, JobBounds, input_ratio, learn
from .learn_siblings import LEAST_HEADROOM_MB, WITNESSES, Siblings, rounded

RECENT_JOBS = 200
OWN_HEADROOM = 0.10
OWN_COARSENESS = 0.10  # every job has its own peak, and only equal requests share an array
ROOMY = 0.75  # a peak below this share of its grant shows that the tool does not fill memory
FREE_KILLS = 2  # below the Snakefile's value, before the job goes back to it

STEP = 2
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
        others = [x for x in rule.alike(_band(own.asked_mb if own else asked_mb)) if x is not own]
        larger = [x for x in others if (x.need_mb or x.failed_mb + 1) > failed_mb]
        siblings = Siblings.of(larger, _step(lower)) if larger else None
        if siblings and (advice := siblings.above(max(planned_mb, failed_mb), job.input_mb)):
            return advice
        if not lower:
            return None
        if failed_mb < (asked_mb or 0):
            tries_left = own is not None and own.kills < FREE_KILLS
            advice = _free_retry(siblings, job, failed_mb) if tries_left else None
            return advice if advice and advice.mem_mb < planned_mb else None
        advice = _blind_retry(others, failed_mb)
        return advice if advice and advice.mem_mb > planned_mb else None

    def _rule_of(self, job: Identity) -> "_Rule":
        return self._rules[job.rule, job.code]


class _Rule:
    """The lessons of one version of one rule's code."""

    def __init__(self) -> None:
        self.ran_out = False
        self.leaves_room = False
        self.default_mb: int | None = None  # the least that a job without a request died at
        self._jobs: dict[_Wildcards, JobBounds] = {}
        self._recent: dict[_Wildcards, JobBounds] = {}
        self._summaries: dict[tuple[int | None, int], Siblings | None] = {}

    def observe(self, record: AttemptRecord, typical: bool) -> None:
        key = _key(record.job)
        lesson = learn(self._jobs.get(key), record)
        if lesson is None:
            return
        if record.outcome is Cause.OOM:
            self.ran_out = True
            if not record.asked_mb and record.mem_mb:
                self.default_mb = min(record.mem_mb, self.default_mb or record.mem_mb)
        elif lesson.measured and lesson.peak_mb < ROOMY * lesson.passed_mb:
            self.leaves_room = True
        self._jobs[key] = lesson
        self._recent.pop(key, None)
        if typical:
            self._recent[key] = lesson
        if len(self._recent) > RECENT_JOBS:
            del self._recent[next(iter(self._recent))]
        self._summaries.clear()

    def own(self, job: Identity) -> JobBounds | None:
        """This very job's lesson, unless its input has shrunk a lot since."""
        lesson = self._jobs.get(_key(job))
        return lesson if lesson and input_ratio(lesson.input_mb, job.input_mb) <= MUCH else None

    def alike(self, band: int | None) -> list[JobBounds]:
        """Recent jobs, without those that the Snakefile itself sizes very differently."""
        asked = {lesson.asked_mb for lesson in self._recent.values()}
        near = {size for size in asked if _near(_band(size), band)}
        return [lesson for lesson in self._recent.values() if lesson.asked_mb in near]

    def siblings(self, band: int | None, step: int) -> Siblings | None:
        if (band, step) not in self._summaries:
            lessons = self.alike(band)
            self._summaries[band, step] = Siblings.of(lessons, step) if lessons else None
        return self._summaries[band, step]


def _first(
    rule: _Rule, job: Identity, asked_mb: int | None, written_mb: int, step: int
) -> Advice | None:
    """The best size, above or below the written one."""
    lesson = rule.own(job)
    own = _from_own(lesson, written_mb, rule.leaves_room) if lesson else None
    same_input = lesson and input_ratio(job.input_mb, lesson.input_mb) <= 1 + OWN_HEADROOM
    if lesson and same_input and (lesson.measured or lesson.was_raised):
        return own
    shared = _from_siblings(rule.siblings(_band(asked_mb), step), job, written_mb)
    if own is None or (shared is None and own.mem_mb < written_mb):
        return shared
    return shared if shared and shared.mem_mb > own.mem_mb else own


def _from_own(lesson: JobBounds, written_mb: int, leaves_room: bool) -> Advice:
    ran_out = lesson.failed_mb >= written_mb
    if not lesson.passed_mb:
        size = STEP * lesson.failed_mb
        reason = f"this job ran out of memory at {lesson.failed_mb} MB"
        return Advice(size if ran_out else min(size, written_mb), reason)
    need = lesson.need_mb
    size = rounded(need + max(OWN_HEADROOM * need, LEAST_HEADROOM_MB), OWN_COARSENESS)
    # More than it passed with would let a tool that fills its memory climb from run to run.
    proven = lesson.stretched_mb if leaves_room and lesson.measured else lesson.passed_mb
    most = max(written_mb, proven) if ran_out or lesson.was_raised else written_mb
    seen = f"{'peaked' if lesson.measured else 'passed'} at {math.ceil(need)} MB"
    if ran_out:
        seen = f"ran out of memory at {lesson.failed_mb} MB and {seen}"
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


def _blind_retry(others: list[JobBounds], failed_mb: int) -> Advice | None:
    """A longer step, while the jobs of a rule only ever run out."""
    if len(others) < WITNESSES or any(lesson.passed_mb for lesson in others):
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
