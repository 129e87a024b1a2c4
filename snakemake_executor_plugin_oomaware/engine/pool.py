"""A run's packs, and which job goes into which.

A job takes an idle pack if one fits, and otherwise gets a pack in SLURM's queue, so it never
waits longer than it would alone. A pack that falls idle takes the job that its last one has made
ready, or else one that waits elsewhere. Only very short jobs are lined up behind each other.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from ..jobstep.spool import Spool
from ..model.job import Request
from .packing import SHORT_S, Need, longest_line_s, shape_of
from .states import ActiveJob, Allocation, Attempt, AttemptState, JobState
from .tracker import Tracker

_PACKS_TRIED = 16  # of the busy and the pending, for each job, so that its cost stays level
_JOBS_TRIED = 64  # likewise, for each idle pack
_LOOK_S = 0.25
_LOOKED_AT_PER_S = 1000  # packs
_HEIR_WAIT_S = 1.5  # for Snakemake to hand over the job that a pack's last one has made ready
_OVERDUE_S = 1.5  # a job that runs this much longer than was booked is not short
_TRIAL_PACKS = 16
_TRIAL_S = 5.0


class _Idle(NamedTuple):
    since: float
    last: ActiveJob | None = None

    def has_made(self, job: ActiveJob) -> bool:
        outputs = self.last.spec.outputs if self.last else ()
        return any(path in job.spec.inputs for path in outputs)

    def awaits_an_heir(self, now: float) -> bool:
        unchecked = self.last and self.last.state in (JobState.AWAITING_OUTPUT, JobState.CHECKING)
        return bool(unchecked) and now < self.since + _HEIR_WAIT_S


@dataclass(slots=True)
class _Shelf:
    """The packs of one shape that could take a job, and the jobs that could move to them."""

    idle: dict[Allocation, _Idle] = field(default_factory=dict)  # running, and empty
    vacant: dict[Allocation, None] = field(default_factory=dict)  # pending, and empty
    lines: dict[Allocation, None] = field(default_factory=dict)  # of short jobs; they take turns
    waiting: dict[Attempt, tuple[ActiveJob, Need]] = field(default_factory=dict)  # oldest first

    def remove(self, pack: Allocation) -> None:
        self.idle.pop(pack, None)
        self.vacant.pop(pack, None)
        self.lines.pop(pack, None)


@dataclass(slots=True)
class _Trial:
    """A rule's first jobs. Many more wait a moment, since they may prove short enough for lines."""

    packs: int = 0
    ends: float | None = None  # set when the first job has to wait
    held: list[ActiveJob] = field(default_factory=list)


class Pool:
    def __init__(
        self,
        tracker: Tracker,
        spool: Spool,
        clock: Callable[[], float],
        need_now: Callable[[ActiveJob], Need | None],
    ) -> None:
        """`need_now` asks anew for a waiting job, since its rule's length may be known by then."""
        self._tracker, self._spool, self._clock, self._need_now = tracker, spool, clock, need_now
        self._shelves: defaultdict[Request, _Shelf] = defaultdict(_Shelf)
        self._shelf_of: dict[Allocation, _Shelf] = {}
        self._seeking: dict[Allocation, None] = {}  # idle, and yet to look for a waiting job
        self._began: dict[Attempt, float] = {}  # when each was first seen running
        self._trials: defaultdict[str, _Trial] = defaultdict(_Trial)
        self._next_look = 0.0

    # Finding a place for a job.

    def is_heir(self, job: ActiveJob) -> bool:
        """Whether the last job of an idle pack has made an input of this one."""
        shelves = self._shelves.values()
        return any(idle.has_made(job) for shelf in shelves for idle in shelf.idle.values())

    def find(self, job: ActiveJob, need: Need) -> Allocation | None:
        shelf = self._shelves[shape_of(need.request)]
        if idle := [pack for pack in shelf.idle if self._fits(pack, job, need)]:
            return min(idle, key=lambda p: (not shelf.idle[p].has_made(job), p.request.node_mem_mb))
        if need.seconds <= SHORT_S and job.lines_up:
            longest_s = longest_line_s(len(shelf.lines))
            for pack in list(islice(shelf.lines, _PACKS_TRIED)):
                shelf.lines[pack] = shelf.lines.pop(pack)
                has_room = pack.booked_s + need.seconds <= longest_s and not self._is_stuck(pack)
                if has_room and self._fits(pack, job, need):
                    return pack
        vacant = islice(shelf.vacant, _PACKS_TRIED)
        return next((pack for pack in vacant if self._fits(pack, job, need)), None)

    def holds(self, job: ActiveJob) -> bool:
        """Ask before opening a pack for a job of unknown length. If True, `released` returns it."""
        trial, now = self._trials[job.spec.identity.rule], self._clock()
        trial.packs += 1
        if trial.packs <= _TRIAL_PACKS:
            return False
        if trial.ends is None:
            trial.ends = now + _TRIAL_S
        if now < trial.ends:
            trial.held.append(job)
        return now < trial.ends

    def released(self) -> list[ActiveJob]:
        jobs: list[ActiveJob] = []
        for trial in self._trials.values():
            if trial.held and self._clock() >= (trial.ends or 0):
                jobs, trial.held = jobs + trial.held, []
        return jobs

    # Keeping up with the packs.

    def joined(self, attempt: Attempt, job: ActiveJob, need: Need) -> None:
        pack = attempt.allocation
        shelf = self._shelf_of[pack] = self._shelves[shape_of(need.request)]
        if pack not in shelf.idle:
            shelf.waiting[attempt] = job, need
        if len(pack.attempts) == 1:
            shelf.remove(pack)
            if need.seconds <= SHORT_S:
                shelf.lines[pack] = None

    def left(self, attempt: Attempt, ran: ActiveJob | None = None) -> None:
        """Note that an attempt is withdrawn, or is ending. `ran` is its job if it has run."""
        if ran:
            self._end_trial(attempt)
        pack = attempt.allocation
        if (shelf := self._shelf_of.get(pack)) is None:
            return
        shelf.waiting.pop(attempt, None)
        if all(each is attempt for each in pack.attempts):
            shelf.remove(pack)
            if pack.takes_more and pack.started is None:
                shelf.vacant[pack] = None
            elif pack.takes_more:
                shelf.idle[pack], self._seeking[pack] = _Idle(self._clock(), ran), None

    # Moving jobs that wait. Each attempt that is yielded is withdrawn, and its job needs another.

    def rebalance(self) -> Iterator[Attempt]:
        now = self._clock()
        if now >= self._next_look:
            self._next_look = now + max(_LOOK_S, len(self._shelf_of) / _LOOKED_AT_PER_S)
            yield from self._look(now)
        for pack in list(self._seeking):
            shelf = self._shelf_of.get(pack)
            idle = shelf.idle.get(pack) if shelf else None
            if idle and idle.awaits_an_heir(now):
                continue
            del self._seeking[pack]
            if shelf and idle:
                yield from self._take_one_for(pack, shelf)

    def evict(self, unwanted: Callable[[ActiveJob, Need], bool]) -> Iterator[Attempt]:
        for shelf in self._shelves.values():
            chosen = [attempt for attempt, whose in shelf.waiting.items() if unwanted(*whose)]
            yield from filter(self._withdraw, chosen)

    def _take_one_for(self, pack: Allocation, shelf: _Shelf) -> Iterable[Attempt]:
        """Take the newest, whose place in SLURM's queue is worth the least."""
        newest = reversed(shelf.waiting.items())
        suited = ((each, job) for each, (job, need) in newest if _suits(pack, job, need))
        for attempt, job in list(islice(suited, _JOBS_TRIED)):
            if (need := self._need_now(job)) and self._fits(pack, job, need):
                if self._withdraw(attempt):
                    return [attempt]
                if attempt.state is not AttemptState.QUEUED:  # so it has started
                    del shelf.waiting[attempt]
        return []

    def _look(self, now: float) -> Iterator[Attempt]:
        """See which packs have started, break up stuck lines, and cancel needless packs."""
        for pack in [pack for pack in self._shelf_of if not pack.takes_more]:
            shelf = self._shelf_of.pop(pack)
            shelf.remove(pack)
            for attempt in pack.attempts:
                shelf.waiting.pop(attempt, None)
        on_trial = any(trial.held for trial in self._trials.values())
        if not on_trial and all(len(pack.attempts) == 1 for pack in self._shelf_of):
            return
        unclaimed, began, self._began = self._spool.unclaimed(), self._began, {}
        wanted = set()  # the sizes that a job still waits for
        for pack, shelf in self._shelf_of.items():
            if not pack.job.slurm_id or pack.token in unclaimed:
                wanted |= {pack.request} if pack.attempts else set()
                continue
            pack.started = pack.started or now
            if not pack.attempts:
                shelf.vacant.pop(pack, None)
                shelf.idle.setdefault(pack, _Idle(now))
                self._seeking[pack] = None
                continue
            first = pack.attempts[0]
            self._began[first] = began.get(first, now)
            if now - self._began[first] >= _OVERDUE_S:
                self._end_trial(first)
            if self._is_stuck(pack):
                yield from self._break_up(pack, shelf)
        for shelf in self._shelves.values():
            for pack in shelf.vacant:
                if pack.request not in wanted:
                    self._tracker.dismiss(pack)

    def _break_up(self, line: Allocation, shelf: _Shelf) -> Iterator[Attempt]:
        for attempt in line.attempts[1:]:
            if whose := shelf.waiting.get(attempt):
                whose[0].lines_up = False
                yield from filter(self._withdraw, [attempt])

    def _withdraw(self, attempt: Attempt) -> bool:
        if withdrawn := self._tracker.withdraw(attempt, keep_pack=True):
            self.left(attempt)
        return withdrawn

    def _end_trial(self, attempt: Attempt) -> None:
        if trial := self._trials.get(attempt.entry.job.rule):
            trial.ends = 0.0

    def _is_stuck(self, line: Allocation) -> bool:
        """Whether its running job takes much longer than was booked."""
        first, now = line.attempts[0], self._clock()
        return now - self._began.get(first, now) >= first.booked_s + _OVERDUE_S

    def _fits(self, pack: Allocation, job: ActiveJob, need: Need) -> bool:
        return _suits(pack, job, need) and self._tracker.has_room(pack, need.seconds)


def _suits(pack: Allocation, job: ActiveJob, need: Need) -> bool:
    return need.is_met_by(pack.request.node_mem_mb) and pack not in job.ran_in
