"""The register of live attempts. Each one that enters leaves by exactly one final Ending.

Verdicts, found by listing one folder, end most attempts at no cost to SLURM. Polls cover jobs
that leave none, and confirm Verdicts that SLURM might contradict.
"""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Protocol

from ..jobstep.spool import Pulse
from ..model.attempts import SlurmStatus
from ..slurm.client import Slurm
from ..slurm.status import ENDED
from ..store.runs import Journal
from .attempt import Attempt, Ending
from .canceller import Canceller
from .moves import Move, Timing, after_poll, condition, verdict_overdue
from .poller import Poller

_PATIENCE_WITHOUT_ACCOUNTING = 2.5


class Listener(Protocol):
    def identified(self, attempt: Attempt) -> None:
        """Its SLURM id is now known."""

    def ended(self, ending: Ending) -> None: ...

    def polled(self, statuses: Iterable[SlurmStatus]) -> None: ...

    def warn(self, message: str) -> None: ...


class Tracker:
    def __init__(
        self,
        slurm: Slurm,
        listener: Listener,
        timing: Timing,
        *,
        use_accounting: bool = True,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._listener, self._timing, self._clock = listener, timing, clock
        self._poller = Poller(slurm, timing, listener.warn, use_accounting=use_accounting)
        self._canceller = Canceller(slurm)
        self._live: dict[Journal, dict[str, Attempt]] = {}
        self._awaiting_verdict: dict[Attempt, None] = {}  # ended, says SLURM

    def attempts(self) -> list[Attempt]:
        return [attempt for theirs in self._live.values() for attempt in theirs.values()]

    def add(self, attempt: Attempt) -> None:
        now = self._clock()
        self._live.setdefault(attempt.journal, {})[attempt.entry.token] = attempt
        self._poller.expect(now)
        if attempt.ticket is None:  # inherited, and perhaps long gone
            pulse = attempt.spool.pulse(attempt.entry.token)
            attempt.since = attempt.last_heard = pulse.heard if pulse else attempt.entry.submitted
        if attempt.ticket is None or not attempt.entry.slurm_id:
            self._poller.hasten(now, news=True)

    def step(self) -> None:
        self._read_verdicts()
        if not self._live:
            self._poller.rest()
        elif self._poller.is_due(self._clock()):
            self._poll()
        now = self._clock()
        for attempt in list(self._awaiting_verdict):
            if verdict_overdue(attempt, now, self._timing) and not self._still_beats(attempt, now):
                self._end(attempt)
        self._canceller.step(now)

    def recall(self, attempt: Attempt) -> bool:
        """Take an attempt back if it has not started. Then it has no Ending, and never runs."""
        if not attempt.spool.withdraw(attempt.entry.token):
            return False
        self._cancel(attempt)
        self._forget(attempt)
        return True

    def abort(self, attempt: Attempt) -> None:
        """Cancel it, and follow it until it is gone."""
        self._cancel(attempt)
        self._poller.hasten(self._clock(), news=True)

    def cancel(self, attempts: Collection[Attempt]) -> list[str]:
        """Stop tracking and cancel. Return the commands that would end what is left."""
        for attempt in attempts:
            if not self.recall(attempt):
                self._disown(attempt)
        return self._canceller.flush()

    def _disown(self, attempt: Attempt) -> None:
        """It may take KillWait to go, or miss the scancel. A next run must see it gone first."""
        self._canceller.add_entry(attempt.entry)
        entry = replace(attempt.entry, slurm_id=attempt.claimant() or attempt.entry.slurm_id)
        self._canceller.add_entry(entry)
        attempt.spool.release(entry.token, entry.slurm_id)
        attempt.journal.opened([replace(entry, cancelled=True)])
        self._drop(attempt)

    def _read_verdicts(self) -> None:
        for journal, attempts in list(self._live.items()):
            for token, restart in sorted(journal.spool.verdicts()):
                attempt = attempts.get(token)
                if attempt and (restart, True) > (attempt.restart, attempt.verdict is not None):
                    self._take_verdict(attempt, restart)

    def _take_verdict(self, attempt: Attempt, restart: int) -> None:
        verdict = attempt.spool.verdict(attempt.entry.token, restart)
        if verdict is None:
            return  # not readable yet; the next listing tries again
        self._heed(attempt, verdict.pulse)
        attempt.verdict = verdict
        if verdict.conclusive or attempt in self._awaiting_verdict:
            self._end(attempt)
        else:
            self._poller.hasten(self._clock(), news=True)

    def _poll(self) -> None:
        poll = self._poller.poll(self.attempts(), self._clock)
        now = self._clock()
        patience = _PATIENCE_WITHOUT_ACCOUNTING if poll.accounting_down else 1.0
        for cluster, stray in poll.strays:
            if stray.state not in ENDED:
                self._canceller.add(stray.slurm_id, cluster and stray.cluster)
        moves = set()
        for attempt, status in poll.statuses.items():
            if attempt in self._awaiting_verdict and status is None:
                continue  # purged since it was seen to end
            if not self._observe(attempt, status, now):
                moves.add(Move.LOOK_AGAIN)
                continue
            while (move := after_poll(attempt, now, self._timing, patience)) is Move.NOTE_REQUEUE:
                self._requeued(attempt)
            self._make(move, attempt)
            moves.add(move)
        if Move.LOOK_AGAIN in moves:
            self._poller.hasten(now, news=False)
        self._listener.polled(filter(None, poll.statuses.values()))

    def _observe(self, attempt: Attempt, status: SlurmStatus | None, now: float) -> bool:
        """False if the job's own word has overtaken this status."""
        if status and not attempt.entry.slurm_id:
            self._identify(attempt, status.slurm_id, attempt.entry.cluster and status.cluster)
        if attempt.since is None or condition(status) != condition(attempt.status):
            attempt.since = now
        attempt.status = status
        self._awaiting_verdict.pop(attempt, None)
        if status:
            attempt.seen_alive |= status.state not in (*ENDED, "COMPLETING")
        if not attempt.verdict and condition(status) in ("absent", "ended"):
            self._still_beats(attempt, now)
        return attempt.status is status

    def _still_beats(self, attempt: Attempt, now: float) -> bool:
        """Whatever SLURM says, a job with a new Pulse is running, and its grace starts again."""
        pulse = attempt.spool.pulse(attempt.entry.token)
        if pulse is None or pulse.heard == attempt.last_heard:
            return False
        self._heed(attempt, pulse)
        given_up = attempt.status is not None and attempt.status.state == "NODE_FAIL"
        if given_up and pulse.heard > (attempt.since or now):
            self._listener.warn(
                f"SLURM has given up the node of job {attempt.entry.slurm_id}, but the job "
                "still reports. It is not submitted again while it does."
            )
        attempt.since, attempt.last_heard = now, pulse.heard
        return True

    def _make(self, move: Move, attempt: Attempt) -> None:
        token, status = attempt.entry.token, attempt.status
        if move is Move.END:
            self._end(attempt)
        elif move is Move.AWAIT_VERDICT and attempt.spool.withdraw(token):
            self._report(Ending(attempt, status=status, unstarted=True))
        elif move is Move.AWAIT_VERDICT:
            self._awaiting_verdict[attempt] = None
        elif move is Move.ABORT:
            attempt.aborted = True
            self.abort(attempt)
        elif move is Move.GIVE_UP_LOOKING and self.recall(attempt):
            self._listener.ended(Ending(attempt, never_arrived=True))
        elif move is Move.GIVE_UP_PENDING and status:
            self._give_up_pending(attempt, status)

    def _give_up_pending(self, attempt: Attempt, status: SlurmStatus) -> None:
        if not self.recall(attempt):
            claimant = attempt.claimant()
            if claimant == status.slurm_id and not attempt.restart:
                return  # it has just started after all
            self._cancel(attempt)
            if self._follow(attempt, claimant):
                return
            self._forget(attempt)
        why = f"it would pend for ever, with the reason {status.reason}"
        self._listener.ended(Ending(attempt, status=status, refusal=why))

    def _end(self, attempt: Attempt) -> None:
        verdict = attempt.verdict
        if verdict and verdict.conclusive:
            self._report(Ending(attempt, verdict, verdict.pulse))
        elif ending := self._last_look(attempt):
            self._report(ending)

    def _report(self, ending: Ending) -> None:
        try:
            self._listener.ended(ending)
        finally:
            self._forget(ending.attempt)

    def _last_look(self, attempt: Attempt) -> Ending | None:
        """None if the job's own files show that SLURM's word was not about its latest run."""
        token, spool = attempt.entry.token, attempt.spool
        if spool.withdraw(token):  # first, so that no Pulse can begin after our look
            lost_reply = not attempt.entry.slurm_id
            return Ending(attempt, status=attempt.status, unstarted=True, never_arrived=lost_reply)
        pulse = spool.pulse(token)
        if self._heed(attempt, pulse) if pulse else self._follow(attempt, attempt.claimant()):
            return None
        verdict = attempt.verdict or spool.verdict(token, attempt.restart)
        if pulse and pulse.restart < attempt.restart:
            # A job that SLURM requeued when its work was already done reruns as a no-op.
            earlier = spool.verdict(token, pulse.restart)
            if earlier and earlier.conclusive and not verdict:
                return Ending(attempt, earlier, earlier.pulse)
            pulse = None
        return Ending(attempt, verdict, verdict.pulse if verdict else pulse, attempt.status)

    def _heed(self, attempt: Attempt, pulse: Pulse) -> bool:
        """Catch up with the job's own word. True if that makes SLURM's last word stale."""
        other, later = self._follow(attempt, pulse.slurm_id), attempt.restart < pulse.restart
        while attempt.restart < pulse.restart:
            self._requeued(attempt)
        if later:
            self._doubt(attempt)
        return other or later

    def _follow(self, attempt: Attempt, runner: str) -> bool:
        """True if it is news who runs it: sbatch's answer was lost, or a twin won the Ticket."""
        if runner in ("", attempt.entry.slurm_id):
            return False
        self._identify(attempt, runner, attempt.entry.cluster)
        self._doubt(attempt)
        return True

    def _doubt(self, attempt: Attempt) -> None:
        """Drop what SLURM last said of it."""
        attempt.status = attempt.since = None
        self._awaiting_verdict.pop(attempt, None)

    def _requeued(self, attempt: Attempt) -> None:
        token, restart = attempt.entry.token, attempt.restart
        verdict = attempt.verdict or attempt.spool.verdict(token, restart)
        pulse = verdict.pulse if verdict else attempt.spool.pulse(token)
        attempt.restart, attempt.verdict = restart + 1, None
        pulse = pulse if pulse and pulse.restart == restart else None
        self._listener.ended(Ending(attempt, verdict, pulse, requeued=True))

    def _identify(self, attempt: Attempt, slurm_id: str, cluster: str | None) -> None:
        attempt.entry = replace(attempt.entry, slurm_id=slurm_id, cluster=cluster)
        attempt.journal.identified([attempt.entry])
        self._listener.identified(attempt)

    def _cancel(self, attempt: Attempt) -> None:
        """Without an id it goes by name, which takes a whole array and so waits for the last."""
        entry = attempt.entry
        others = (other for other in self._live[attempt.journal].values() if other is not attempt)
        if entry.slurm_id:
            self._canceller.add_entry(entry)
        elif all(other.entry.name != entry.name for other in others):
            self._canceller.add_entry(entry)
            self._poller.given_up.add(entry.name)

    def _forget(self, attempt: Attempt) -> None:
        self._drop(attempt)
        attempt.journal.closed(attempt.entry.token)
        attempt.spool.discard(attempt.entry.token, attempt.entry.slurm_id, attempt.restart)

    def _drop(self, attempt: Attempt) -> None:
        theirs = self._live[attempt.journal]
        del theirs[attempt.entry.token]
        if not theirs:
            del self._live[attempt.journal]
        self._awaiting_verdict.pop(attempt, None)
