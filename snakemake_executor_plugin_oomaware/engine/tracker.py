"""The owner of all attempts. Each one that enters is withdrawn or gets one final EndEvent.

Verdicts, found by listing one folder, end most attempts at no cost to SLURM. Polls cover jobs
that leave none, and confirm Verdicts that SLURM might contradict.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from ..jobstep.spool import Pulse, Ticket, Verdict
from ..model.advice import NEVER_STARTS
from ..model.attempts import Cause, Diagnosis, SlurmStatus
from ..slurm.answers import ENDED, STEP_KILLED, State
from ..slurm.client import Slurm
from ..slurm.sbatch import JobName
from ..store.journal import Journal, JournalEntry
from ..store.logs import unstage
from .causes import REQUEUED, STEP_OOM
from .ends import is_requeued_in_vain, lacks_a_verdict, last_run, requeued_run, stood_aside
from .poller import (
    Background,
    Canceller,
    Move,
    Poller,
    PollResult,
    Timing,
    after_poll,
    seen_as,
    verdict_overdue,
)
from .states import (
    Allocation,
    Attempt,
    AttemptState,
    ClusterLimits,
    EndEvent,
    Identified,
    Notice,
    Polled,
    Seen,
    SlurmJob,
    TrackerEvent,
    Vacated,
)
from .submitter import Answered, Spares, Submitter

_PATIENCE_WITHOUT_ACCOUNTING = 2.5
_Events = Iterator[TrackerEvent]


class Tracker:
    def __init__(
        self,
        slurm: Slurm,
        background: Background,
        journal: Journal,
        limits: ClusterLimits,
        job_name: JobName,
        timing: Timing,
        clock: Callable[[], float],
    ) -> None:
        self._submitter = Submitter(slurm, background, journal, limits, job_name)
        self._poller = Poller(slurm, background, timing, use_accounting=limits.has_accounting)
        self._canceller = Canceller(slurm, background)
        self._spares = Spares()
        self._limits, self._timing, self._clock = limits, timing, clock
        self._out: dict[Journal, dict[str, Allocation]] = {}  # what SLURM has, by run and token
        self._attempts: dict[tuple[Journal, str], Attempt] = {}  # theirs, by run and token
        self._joined: list[Attempt] = []  # not reported yet
        self._awaiting_verdict: dict[Allocation, None] = {}
        self._vanished_once: set[str] = set()  # jobs that sbatch accepted but never queued

    def submit(self, allocation: Allocation) -> None:
        self._submitter.add(allocation)

    def has_room(self, allocation: Allocation, seconds: float) -> bool:
        """Whether an attempt can join it now. None can while its sbatch is unanswered."""
        out = self._is_out(allocation) and bool(allocation.job.slurm_id)
        is_open = out or self._submitter.is_waiting(allocation)
        return is_open and allocation.has_time(seconds, self._clock())

    def join(self, allocation: Allocation, entry: JournalEntry, ticket: Ticket) -> Attempt | None:
        """Add an attempt to an allocation that has room. None if its Ticket can't be written."""
        attempt = allocation.add(entry, ticket)
        if not self._is_out(allocation):
            return attempt
        try:
            self._submitter.issue_late(attempt, self._clock())
        except OSError:  # the job then gets a new allocation, whose submission reports the error
            self._mark_submitted(attempt)
            self._close(attempt, AttemptState.WITHDRAWN)
            return None
        self._mark_submitted(attempt)
        self._joined.append(attempt)
        return attempt

    def follow(self, allocation: Allocation) -> None:
        """Start tracking an allocation that SLURM has, or may have."""
        now, job = self._clock(), allocation.job
        self._out.setdefault(allocation.journal, {})[allocation.token] = allocation
        allocation.ticket = None
        for attempt in allocation.attempts:
            self._mark_submitted(attempt)
        self._spares.watch(allocation)
        self._poller.expect(now)
        if job.inherited:  # and perhaps long gone
            pulse = allocation.last_pulse()
            allocation.last_heard = pulse.heard if pulse else 0.0
            allocation.seen, allocation.since = Seen.ABSENT, allocation.last_heard or job.submitted
        if job.inherited or not job.slurm_id:
            self._poller.hasten(now)

    def step(self) -> _Events:
        """Do what is due. Each event is to be handled before the next is asked for."""
        joined, self._joined = self._joined, []
        yield from (Identified(attempt) for attempt in joined if not attempt.is_over)
        yield from self._read_verdicts()
        for news in self._poller.collect(self._clock()):
            yield from self._take_poll(news) if isinstance(news, PollResult) else [news]
        now = self._clock()
        for allocation in list(self._awaiting_verdict):
            if verdict_overdue(allocation, now, self._timing):
                yield from self._check_pulse(allocation)
            if allocation in self._awaiting_verdict and verdict_overdue(
                allocation, now, self._timing
            ):
                yield from self._end(allocation)
        yield from self._take_replies(self._submitter.step(now, idle=not self._out))
        if self._poller.is_due(now):
            jobs = [allocation.job for allocation in self._allocations()]
            with_steps = {each.job for each in self._allocations() if each.awaits_steps}
            self._poller.ask([*jobs, *self._canceller.if_requeued], with_steps, now)
        self._cancel_spares()
        self._canceller.step(now)

    def withdraw(self, attempt: Attempt, *, keep_pack: bool = False) -> bool:
        """Take an attempt back if it has not started. Then it has no EndEvent, and never runs."""
        allocation = attempt.allocation
        last = len(allocation.attempts) == 1
        if attempt.state is AttemptState.QUEUED:
            if not self._submitter.is_waiting(allocation):
                return False
            if last:
                self._submitter.remove(allocation)
                allocation.takes_more = False
        elif not allocation.spool.withdraw(attempt.entry.token):
            return False
        elif last and not (keep_pack and allocation.job.slurm_id):
            self.dismiss(allocation, unclaimed=attempt.shares_ticket)
        self._close(attempt, AttemptState.WITHDRAWN)
        return True

    def dismiss(self, allocation: Allocation, *, unclaimed: bool = False) -> bool:
        """Cancel an allocation that is not needed any more. False if it has started."""
        if unclaimed := unclaimed or allocation.spool.withdraw(allocation.token):
            self._cancel(allocation)
            self._forget(allocation)
        return unclaimed

    def cancel(self, attempt: Attempt, cause: Diagnosis | None = None) -> None:
        """Cancel the attempt's allocation, and track it until it is gone."""
        if attempt.state is AttemptState.SUBMITTED:
            attempt.move(AttemptState.CANCELLING)
            attempt.cancelled_for = cause
            self._cancel(attempt.allocation)
            self._poller.hasten(self._clock())

    @property
    def slurm_answers(self) -> bool:
        return not self._poller.controller_down

    def settle(self) -> bool:
        """End the idle allocations. True while one is left, or a failed job may be requeued."""
        idle = [each for each in self._allocations() if not (each.attempts or self.dismiss(each))]
        for allocation in idle:
            allocation.spool.release(allocation.token, allocation.job.slurm_id)
        if self._canceller.if_requeued:
            self._poller.hasten(self._clock())
        return bool(idle or self._canceller.if_requeued)

    def finish_submitting(self) -> _Events:
        return self._take_replies(self._submitter.collect(self._clock(), idle=False))

    def stop(self, attempts: Collection[Attempt]) -> list[str]:
        """Cancel these and stop tracking. Return the commands that would end what is left."""
        for attempt in attempts:
            if not self.withdraw(attempt):
                job = attempt.allocation.job
                self._canceller.add(job)
                self._canceller.add(replace(job, slurm_id=attempt.disown()))
        self.settle()
        self._spares.hasten()
        self._cancel_spares()
        return self._canceller.flush()

    def _cancel_spares(self) -> None:
        for spare in self._spares.unneeded(self._clock()):
            self._canceller.add(spare)

    def _allocations(self) -> list[Allocation]:
        return [allocation for theirs in self._out.values() for allocation in theirs.values()]

    def _is_out(self, allocation: Allocation) -> bool:
        return self._out.get(allocation.journal, {}).get(allocation.token) is allocation

    def _mark_submitted(self, attempt: Attempt) -> None:
        attempt.move(AttemptState.SUBMITTED)
        attempt.ticket = None
        self._attempts[attempt.allocation.journal, attempt.entry.token] = attempt

    def _take_replies(self, replies: Iterable[Answered | Notice]) -> _Events:
        for reply in replies:
            if isinstance(reply, Notice):
                yield reply
            elif reply.refusal:
                reply.allocation.takes_more = False
                for attempt in list(reply.allocation.attempts):
                    yield from self._report(EndEvent(attempt, refusal=reply.refusal))
            else:
                self.follow(reply.allocation)
                if reply.allocation.job.slurm_id:
                    yield from map(Identified, list(reply.allocation.attempts))

    def _read_verdicts(self) -> _Events:
        for journal, allocations in list(self._out.items()):
            journal.keep_whole()
            # An allocation's Verdict is the last that it writes, so it is read last.
            for token, restart in sorted(
                journal.spool.verdicts(), key=lambda found: (found[0] in allocations, found)
            ):
                if allocation := allocations.get(token):
                    yield from self._take_final_verdict(allocation, restart)
                elif attempt := self._attempts.get((journal, token)):
                    yield from self._take_interim_verdict(attempt, restart)

    def _take_interim_verdict(self, attempt: Attempt, restart: int) -> _Events:
        """End the attempt if its Verdict is conclusive. Otherwise it ends with its allocation."""
        allocation = attempt.allocation
        verdict = allocation.spool.verdict(attempt.entry.token, restart)
        if verdict is None:
            return
        yield from self._follow_claimant(allocation, verdict.pulse.slurm_id)
        began = self._clock() - (verdict.pulse.heard - verdict.pulse.started)
        allocation.started = min(began, allocation.started or began)
        self._await_steps(allocation, verdict)
        allocation.takes_more &= verdict.conclusive and not verdict.oom
        if verdict.conclusive:
            yield from self._report(EndEvent(attempt, verdict, verdict.pulse))

    def _take_final_verdict(self, allocation: Allocation, restart: int) -> _Events:
        """The companion has exited. End the allocation now, unless SLURM may know more."""
        if restart < allocation.job.restart + bool(allocation.final_verdict):
            return
        verdict = allocation.spool.verdict(allocation.token, restart)
        if verdict is None:
            return  # not readable yet; the next listing tries again
        yield from self._update_from_pulse(allocation, verdict.pulse)
        allocation.final_verdict, allocation.takes_more = verdict, False
        self._await_steps(allocation, verdict)
        if verdict.conclusive and not verdict.terminated:  # so it was not ended by scancel
            for token in filter(allocation.spool.withdraw, allocation.listed_tokens()):
                passed_over = self._attempts[allocation.journal, token]
                yield from self._report(EndEvent(passed_over, unstarted=True, void=True))
        certain = all(verdict.conclusive and each.shares_ticket for each in allocation.attempts)
        if certain:
            self._forget_status(allocation)
        if certain or allocation in self._awaiting_verdict:
            yield from self._end(allocation, certain=certain)
        else:
            self._poller.hasten(self._clock())

    def _await_steps(self, allocation: Allocation, verdict: Verdict) -> None:
        """Put off the end until sacct has shown the rule's own steps, if they can change it."""
        matters = verdict.check_steps and not verdict.terminated
        if matters and self._limits.has_accounting and allocation.awaits_steps is None:
            allocation.awaits_steps = True
            self._forget_status(allocation)
            self._poller.hasten(self._clock())

    def _take_poll(self, answer: PollResult) -> _Events:
        for cluster, stray in answer.strays:
            if stray.state not in ENDED:
                self._canceller.add(SlurmJob("", None, stray.slurm_id, cluster and stray.cluster))
        self._canceller.cancel_requeued(answer)
        patience = _PATIENCE_WITHOUT_ACCOUNTING if self._poller.accounting_down else 1.0
        unclaimed = {journal: journal.spool.unclaimed() for journal in self._out if answer.gaps}
        look_again = False
        for allocation in self._allocations():
            if allocation.job not in answer.statuses or not self._is_out(allocation):
                continue
            status = answer.statuses[allocation.job]
            if allocation.job in answer.gaps and allocation.token in unclaimed[allocation.journal]:
                # A task that is cancelled before it starts may leave no record, only a gap.
                status = SlurmStatus(allocation.job.slurm_id, State.CANCELLED)
            if status is None and allocation in self._awaiting_verdict:
                continue  # purged since it was seen to end
            if allocation.awaits_steps and allocation.job in answer.accounted:
                allocation.awaits_steps = False
            if (
                status
                and status.reason == STEP_KILLED
                and not self._limits.polls_memory(allocation.request)
            ):
                status = replace(status, reason="")  # so the rule itself has killed it
            yield from self._observe(allocation, status)
            move = Move.LOOK_AGAIN
            if allocation.seen and self._is_out(allocation):
                move = after_poll(allocation, answer.asked, self._timing, patience)
                yield from self._carry_out(move, allocation)
            look_again |= move is Move.LOOK_AGAIN
        if look_again:
            self._poller.hasten(self._clock(), news=False)
        yield Polled([status for status in answer.statuses.values() if status])

    def _observe(self, allocation: Allocation, status: SlurmStatus | None) -> _Events:
        """Note SLURM's status. `seen` is None afterwards if the job's own files are newer."""
        seen = seen_as(status, self._limits.objection(allocation.request, status) if status else "")
        if status and not allocation.job.slurm_id:
            cluster = allocation.job.cluster and status.cluster
            yield from self._identify(allocation, status.slurm_id, cluster)
        if status and status.state != State.COMPLETING:
            if is_requeued_in_vain(allocation, status):
                seen, status, allocation.awaits_steps = Seen.ENDED, None, False
            elif status.restarts > allocation.job.restart and (
                claimant := allocation.claimant()
            ) not in ("", allocation.job.slurm_id):
                self._canceller.add(allocation.job)  # a duplicate, which fails at every start
                yield from self._follow_claimant(allocation, claimant)
                return
            else:
                allocation.was_alive |= seen is not Seen.ENDED
                yield from self._note_requeues(allocation, status.restarts)
        if seen is not allocation.seen:
            allocation.seen, allocation.since = seen, self._clock()
        allocation.status = status
        allocation.takes_more &= seen is Seen.ALIVE
        self._awaiting_verdict.pop(allocation, None)
        if seen in (Seen.ABSENT, Seen.ENDED) and not allocation.final_verdict:
            yield from self._check_pulse(allocation)

    def _check_pulse(self, allocation: Allocation) -> _Events:
        """Whatever SLURM says, a job with a new Pulse is running, and the wait starts again."""
        pulse = allocation.last_pulse()
        if pulse is None or pulse.heard == allocation.last_heard:
            return
        yield from self._update_from_pulse(allocation, pulse)
        status = allocation.status
        if allocation.seen and pulse.heard > allocation.since:
            gone = "has given up the node of" if status else "does not list"
            if status is None or status.state == State.NODE_FAIL:
                yield Notice(
                    f"SLURM {gone} job {allocation.job.slurm_id}, but the job still reports. "
                    "It is not submitted again while it does."
                )
        allocation.since, allocation.last_heard = self._clock(), pulse.heard

    def _carry_out(self, move: Move, allocation: Allocation) -> _Events:
        spool, token = allocation.spool, allocation.token
        if move is Move.END and allocation.seen is Seen.ENDED and lacks_a_verdict(allocation):
            self._awaiting_verdict[allocation] = None
        elif move is Move.END:
            yield from self._end(allocation)
        elif move is Move.AWAIT_VERDICT and spool.withdraw(token):
            yield from self._end_unstarted(allocation)
        elif move is Move.AWAIT_VERDICT:
            self._awaiting_verdict[allocation] = None
        elif move is Move.CANCEL_FOR_OOM:
            for attempt in allocation.occupants():
                self.cancel(attempt, Diagnosis(Cause.OOM, STEP_OOM))
        elif move is Move.GIVE_UP_LOOKING and spool.withdraw(token):
            self._cancel(allocation)
            yield from self._end_unsubmitted(allocation)
        elif move is Move.GIVE_UP_PENDING:
            yield from self._give_up_pending(allocation)

    def _end_unsubmitted(self, allocation: Allocation) -> _Events:
        """A job that never turned up is submitted again, unless sbatch has in effect refused it.

        As with any refusal in unknown words, that is final only while SLURM has no job of ours.
        """
        words = allocation.said_instead_of_id
        if not words or any(each.job.slurm_id for each in self._allocations()):
            return self._end_unstarted(allocation)
        jobs = {str(attempt.entry.job) for attempt in allocation.attempts}
        if jobs.isdisjoint(self._vanished_once):
            self._vanished_once |= jobs
            return self._end_unstarted(allocation)
        why = f"sbatch exited with 0 twice and submitted nothing: {words}"
        return self._finish(allocation, [EndEvent(a, refusal=why) for a in allocation.attempts])

    def _give_up_pending(self, allocation: Allocation) -> _Events:
        status = allocation.status
        assert status is not None
        claimant = "" if allocation.spool.withdraw(allocation.token) else allocation.claimant()
        if claimant == status.slurm_id and not allocation.job.restart:
            return  # it has just started after all
        self._cancel(allocation)
        yield from self._follow_claimant(allocation, claimant)
        if allocation.seen is None:  # we cancelled a duplicate, and another job has the Ticket
            allocation.cancelled = False
            return
        objection = self._limits.objection(allocation.request, status)
        why = f"{NEVER_STARTS}, with the reason {status.reason}: {objection}"
        ends = [EndEvent(each, status=status, refusal=why) for each in allocation.attempts]
        yield from self._finish(allocation, ends)

    def _end(self, allocation: Allocation, *, certain: bool = False) -> _Events:
        """Report the end, unless the job's own files show that it runs under another id or anew."""
        job, verdict = allocation.job, allocation.final_verdict
        in_vain = allocation.seen is Seen.ENDED and allocation.status is None
        if certain:
            pass
        elif allocation.spool.withdraw(allocation.token):  # first: no Pulse can begin after this
            yield from self._end_unstarted(allocation)
        elif pulse := allocation.last_pulse():
            yield from self._update_from_pulse(allocation, pulse)
        else:
            yield from self._follow_claimant(allocation, allocation.claimant())
        if allocation.job is job and self._is_out(allocation):
            if in_vain:
                self._canceller.add(job)
                failed = verdict is not None and not verdict.clean
                if failed and not self._limits.may_requeue_failures(allocation.request):
                    # So the requeue came first, as from the rule itself, and caused the failure.
                    allocation.status = SlurmStatus(job.slurm_id, REQUEUED)
            elif allocation.status is None and verdict and verdict.exit_code:
                self._canceller.if_requeued[job] = None
            yield from self._finish(allocation, map(last_run, list(allocation.attempts)))

    def _end_unstarted(self, allocation: Allocation) -> _Events:
        status = allocation.status
        void = not allocation.job.slurm_id or stood_aside(status)
        ends = [EndEvent(a, status=status, unstarted=True, void=void) for a in allocation.attempts]
        return self._finish(allocation, ends)

    def _finish(self, allocation: Allocation, ends: Iterable[EndEvent]) -> _Events:
        """Report the ends of the allocation's remaining attempts, and stop tracking it."""
        log, allocation.takes_more = allocation.log, False
        unstage(allocation.staged_log, log, allocation.job.name)
        belongs_to_an_attempt = any(each.entry.log == log for each in allocation.attempts)
        for end in ends:
            yield from self._report(end)
        self._forget(allocation)
        if log and not belongs_to_an_attempt:
            yield Vacated(allocation)

    def _report(self, end: EndEvent) -> _Events:
        yield end  # first, so that after a crash the journal lacks no job that history lacks
        self._close(end.attempt, AttemptState.ENDED)
        self._submitter.job_ended(self._clock())

    def _update_from_pulse(self, allocation: Allocation, pulse: Pulse) -> _Events:
        """Take the job's id and its number of requeues from a Pulse."""
        yield from self._follow_claimant(allocation, pulse.slurm_id)
        yield from self._note_requeues(allocation, pulse.restart)

    def _follow_claimant(self, allocation: Allocation, claimant: str) -> _Events:
        """Track the job that has the Ticket, if sbatch's answer was lost or named a duplicate."""
        if claimant not in ("", allocation.job.slurm_id):
            self._forget_status(allocation)
            yield from self._identify(allocation, claimant, allocation.job.cluster)

    def _note_requeues(self, allocation: Allocation, restarts: int) -> _Events:
        while allocation.job.restart < restarts:
            ends = [requeued_run(attempt) for attempt in allocation.occupants()]
            allocation.job = replace(allocation.job, restart=allocation.job.restart + 1)
            allocation.final_verdict = allocation.awaits_steps = None
            self._forget_status(allocation)
            yield from ends

    def _forget_status(self, allocation: Allocation) -> None:
        allocation.seen = allocation.status = None
        self._awaiting_verdict.pop(allocation, None)

    def _identify(self, allocation: Allocation, slurm_id: str, cluster: str | None) -> _Events:
        allocation.identify(slurm_id, cluster)
        allocation.journal.identified([attempt.entry for attempt in allocation.attempts])
        yield from map(Identified, list(allocation.attempts))

    def _cancel(self, allocation: Allocation) -> None:
        """Cancel by id, or else by name. A name covers an array, so only its last task may."""
        job, allocation.cancelled, allocation.takes_more = allocation.job, True, False
        self._spares.hasten()
        others = (each for each in self._out[allocation.journal].values() if each is not allocation)
        if job.slurm_id:
            self._canceller.add(job)
        elif job.name and all(other.job.name != job.name for other in others):
            self._canceller.add(job)
            self._poller.given_up.add(job.name)

    def _close(self, attempt: Attempt, state: AttemptState) -> None:
        allocation, entry = attempt.allocation, attempt.entry
        was_out = attempt.state is not AttemptState.QUEUED
        attempt.move(state)
        allocation.remove(attempt)
        if was_out:
            del self._attempts[allocation.journal, entry.token]
            allocation.journal.closed(entry.token)
            if not attempt.shares_ticket:  # or else its files go with the allocation's
                allocation.spool.discard(entry.token, entry.slurm_id, allocation.job.restart)

    def _forget(self, allocation: Allocation) -> None:
        job, theirs = allocation.job, self._out[allocation.journal]
        allocation.spool.discard(allocation.token, job.slurm_id, job.restart)
        del theirs[allocation.token]
        if not theirs:
            del self._out[allocation.journal]
        self._awaiting_verdict.pop(allocation, None)
