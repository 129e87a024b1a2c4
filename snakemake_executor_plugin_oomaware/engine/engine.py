"""The owner of all jobs, from Snakemake's hand-over to their end. It knows nothing of Snakemake."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ..jobstep.spool import Ticket, Verdict
from ..model.advice import BAD_RESOURCES, CANNOT_LAUNCH, REJECTED, is_about_files
from ..model.attempts import AttemptRecord, Cause, Diagnosis
from ..model.job import Declared, JobSpec, Request
from ..sizing.learning import Learner
from ..sizing.planner import Planner
from ..sizing.plans import Allocated, Plan, Stop
from ..sizing.resizing import Scouts
from ..slurm.client import Slurm
from ..store.chains import Setback
from ..store.history import History
from ..store.journal import JournalEntry
from .adoption import Action, Adoption, EarlierRuns, RunStart
from .config import ClusterCache, Config
from .ends import OutputWait, Recorder
from .launcher import Launcher, is_not_the_jobs_fault
from .messages import (
    Messages,
    advice_after_refusal,
    describe_failure,
    describe_next_step,
    ids_of,
    name_attempts,
    still_running,
)
from .poller import Background
from .run_files import RunFiles
from .states import (
    ActiveJob,
    Attempt,
    AttemptState,
    Dropped,
    EndEvent,
    Failed,
    Identified,
    JobEvent,
    JobState,
    Notice,
    Polled,
    Submitted,
    Succeeded,
    TrackerEvent,
    Vacated,
    unstarted,
)
from .tracker import Tracker

_PAUSE_S = (0.1, 1.0)  # between steps: just after news, and a minute later
_EAGER_PAUSE_S = 0.02
_REVIEWED_PER_S = 500  # jobs; so that going over those that wait takes a bounded share of the time
_PULSES_PER_RULE = 50  # read at each review
_MOST_FALSE_STARTS = 5  # requeues, or packs that end, before a job has started
_Events = Iterator[JobEvent]


def planner_for(config: Config, history: History, clusters: ClusterCache, workdir: str) -> Planner:
    """A planner that knows what earlier runs have shown."""
    project = workdir if config.settings.history_dir else ""
    planner = Planner(config.sizing, Learner(project), clusters.placer)
    for record, typical in history.recall():
        planner.observe(record, typical=typical)
    return planner


class Engine:
    def __init__(
        self,
        config: Config,
        files: RunFiles,
        clusters: ClusterCache,
        slurm: Slurm,
        background: Background,
        messages: Messages,
        clock: Callable[[], float],
        make_ticket: Callable[[ActiveJob, Plan], Ticket],
        start: RunStart,
        latency_wait: float,
    ) -> None:
        self._files, self._clusters, self._messages, self._clock = files, clusters, messages, clock
        self._make_ticket = make_ticket
        timing = replace(config.timing, poll=min(config.timing.poll, clusters.longest_poll_s))
        tracker = Tracker(
            slurm, background, files.journal, clusters, config.job_name, timing, clock
        )
        planner = planner_for(config, files.history, clusters, files.run.folder)
        self._tracker, self._planner = tracker, planner
        adoption = Adoption(files.earlier, files.dead, files.elsewhere)
        self.earlier, self._ledger = EarlierRuns(adoption, tracker, messages, start), start.ledger
        self._scouts = Scouts[ActiveJob](
            config.settings.scouts, config.scout_wait_s, planner.needs_scouts
        )
        self._launcher = Launcher(config, files, clusters, tracker, clock, planner.expected_s)
        self._pool = self._launcher.pool
        self._recorder = Recorder(config, files, clusters, planner, messages, clock)
        self._output_wait = OutputWait(latency_wait)
        self._jobs: dict[JobState, dict[ActiveJob, None]] = {state: {} for state in JobState}
        self._owners: dict[Attempt, ActiveJob] = {}
        self._last_news = clock()
        self._review_wanted, self._next_review, self._next_unblock = False, 0.0, 0.0
        self._resize_later: set[ActiveJob] = set()  # sbatch was under way at their last resize
        self._draining = self._cancelling = False

    # What Snakemake's side calls.

    def add(self, spec: JobSpec) -> ActiveJob:
        job = ActiveJob(spec)
        self._jobs[job.state][job] = None
        return job

    def retry(self, job: ActiveJob) -> None:
        self._scouts.retried(job, job.spec)
        self._move(job, JobState.READY)

    def accepted(self, job: ActiveJob) -> None:
        self._move(job, JobState.DONE)
        if job.attempt:
            self._files.logs.succeeded(job.attempt.entry.log)

    def rejected(self, job: ActiveJob) -> None:
        """Fail a job whose attempt succeeded, but whose outputs Snakemake does not accept."""
        assert job.plan and job.attempt
        step = self._planner.after(job.spec, job.plan, Cause.FAILED, Allocated())
        self._files.logs.keep(job.attempt.entry.log)
        entry, why = job.attempt.entry, REJECTED
        self._note_outcome(entry, AttemptRecord("", entry.job, entry.attempt, Cause.FAILED, why))
        if isinstance(step, Stop):
            self._recorder.gave_up(entry, why, step.reason)
        self._fail(job, step)

    def drain(self, *, cancel: bool) -> None:
        """Submit nothing more. The jobs that SLURM has go on, or are cancelled."""
        self._draining, self._cancelling = True, cancel

    def step(self) -> _Events:
        """Do what is due. Each event is to be handled before the next is asked for."""
        yield from self._drop_jobs() if self._draining else self._start_ready_jobs()
        yield from self._handle(self._tracker.step())
        for job in self._output_wait.step(self._clock()):
            self._move(job, JobState.CHECKING)
            yield Succeeded(job)
        if not self._draining:
            self._relaunch(self._pool.rebalance())
        if self._review_wanted and not self._draining and self._clock() >= self._next_review:
            self._review_sizes()
        if self._messages.progress_is_due(self._clock()):
            waiting, held = len(self._waiting()), len(self._jobs[JobState.HELD])
            self._messages.progress(running=len(self._owners) - waiting, pending=waiting + held)

    @property
    def pause(self) -> float:
        """The seconds until the next step."""
        if self._jobs[JobState.READY]:
            return 0.0
        (shortest, longest), quiet_s = _PAUSE_S, self._clock() - self._last_news
        if len(self._owners) == 1:  # as in a chain, where each pause adds to the run's time
            shortest = min(shortest, max(_EAGER_PAUSE_S, quiet_s / 10))
        return min(longest, max(shortest, quiet_s / 60 * longest))

    def settle(self) -> bool:
        """Wind down after the last job. True while SLURM has a job that more steps would end."""
        return self._tracker.settle()

    def stop(self, *, cancel: bool) -> _Events:
        """End the run, and name each job that stays on the cluster."""
        yield from self._handle(self._tracker.finish_submitting())
        ours = dict.fromkeys([*self._owners, *self.earlier.adoptable()])
        out = [attempt for attempt in ours if attempt.state is not AttemptState.QUEUED]
        if left := self._tracker.stop(ours if cancel else ()):
            self._messages.warn(f"Could not cancel these SLURM jobs. Run: {'; '.join(left)}")
        elif out and cancel:
            self._messages.info(f"Cancelled SLURM job {name_attempts(out)}.")
            for attempt in (a for a in out if a.entry.slurm_id and not a.entry.cancelled):
                self._recorder.stopped(attempt)
        others = [old for old in self.earlier.maybe_alive() if old not in ours]
        if staying := others + ([] if cancel else out):
            self._messages.warn(still_running(ids_of(staying)))

    # Giving each job an attempt.

    def _start_ready_jobs(self) -> _Events:
        if self._clock() >= self._next_unblock:
            self._next_unblock = self._next_pass_over(len(self._jobs[JobState.BLOCKED]))
            for job in list(self._jobs[JobState.BLOCKED]):
                self._move(job, JobState.READY)
        for job in list(self._jobs[JobState.READY]):
            action, earlier, done = self.earlier.decide(job.spec, self._owners)
            if setback := None if job.plan else self.earlier.setback(job.spec):
                self._relaunch(self._launcher.after_failure(job, setback[1]))
            if action is Action.WAIT:
                self._move(job, JobState.BLOCKED)
            elif action is Action.ADOPT:
                yield self._adopt(job, earlier[0])
            elif job.plan:  # so this is not its first attempt, and nothing is done
                yield from self._launch(job)
            elif action is Action.ALREADY_DONE:
                job.plan, job.attempt = self._plan_of(job, earlier[0].entry), earlier[0]
                self._succeed(job)
            elif setback:
                yield from self._continue(job, *setback)
            else:
                job.done = done
                self._move(job, JobState.HELD)
                self._scouts.add(job, job.spec, self._clock())
        if self._jobs[JobState.HELD]:
            released = [*self._scouts.release(self._clock()), *self._pool.released()]
            for job in sorted(released, key=self._pool.is_heir, reverse=True):
                yield from self._launch(job)
            for rule in self._scouts.waiting():
                self._messages.held(rule, self._scouts.why)

    def _launch(self, job: ActiveJob) -> _Events:
        """Size the job's next attempt, and queue it for sbatch."""
        if job.plan:
            plan = self._planner.resize(job.spec, job.plan) or job.plan
        elif isinstance(first := self._planner.first(job.spec, job.spec.attempt), Plan):
            plan = first
        else:
            yield self._give_up(job, f"{BAD_RESOURCES}: {first.reason}")
            return
        if (seat := self._launcher.seat(job, plan)) is None:
            return
        if plan is not job.plan:
            self._messages.resized(job.spec.identity.rule, plan)
        job.plan = plan
        try:
            ticket = self._make_ticket(job, seat.plan)
        except Exception as error:  # the Snakefile's own code, which fails this job alone
            yield self._give_up(job, f"{CANNOT_LAUNCH}: {error}")
            return
        self._own(job, self._launcher.launch(job, seat, ticket))

    def _relaunch(self, withdrawn: Iterable[Attempt]) -> None:
        for attempt in withdrawn:
            self._move(self._owners.pop(attempt), JobState.READY)

    def _continue(self, job: ActiveJob, entry: JournalEntry, record: AttemptRecord) -> _Events:
        """Go on after a failure under an earlier controller, as that one would have."""
        job.plan = last = self._plan_of(job, entry)
        step = self._planner.after(job.spec, last, record.outcome, Allocated.of(record))
        if isinstance(step, Plan) and not record.gave_up:
            job.plan = step
            yield from self._launch(job)
            return
        if not record.gave_up and isinstance(step, Stop):
            self._recorder.gave_up(entry, record.evidence, step.reason)
            record = replace(record, next_step=step.reason)
        self._fail(job, Stop(record.next_step))
        yield Failed(job, describe_failure(record), record.slurm_id, record.log)

    def _drop_jobs(self) -> _Events:
        for state in (JobState.READY, JobState.BLOCKED, JobState.HELD):
            yield from map(self._drop, list(self._jobs[state]))
        for attempt, job in list(self._owners.items()):
            unsent = attempt.state is AttemptState.QUEUED
            if unsent or (self._cancelling and attempt.state is AttemptState.SUBMITTED):
                if self._withdraw(attempt):
                    yield self._drop(job)
                else:
                    self._tracker.cancel(attempt)

    def _drop(self, job: ActiveJob) -> Dropped:
        self._move(job, JobState.FAILED)
        return Dropped(job)

    def _withdraw(self, attempt: Attempt) -> bool:
        """Take an attempt of ours back. False if it has started, or sbatch is under way."""
        if withdrawn := self._tracker.withdraw(attempt):
            del self._owners[attempt]
            self._pool.left(attempt)
        return withdrawn

    def _give_up(self, job: ActiveJob, why: str) -> Failed:
        declared = job.spec.at(job.spec.attempt) or Declared(Request())
        plan = job.plan or Plan(job.spec.attempt, job.spec.attempt, declared, declared.request)
        self._recorder.gave_up(self._launcher.entry(job.spec, plan), why.rstrip("."))
        self._fail(job, Stop(why))
        return Failed(job, f"Rule {job.spec.identity} is not submitted. {why}")

    def _adopt(self, job: ActiveJob, old: Attempt) -> JobEvent:
        job.plan = self._plan_of(job, old.entry)
        self._own(job, old)
        self._messages.info(
            f"Job {job.spec.number} adopts SLURM jobid {old.entry.slurm_id}, which an earlier run "
            f"left behind (log: {old.entry.log})."
        )
        return Submitted(job, old.entry.slurm_id)

    def _plan_of(self, job: ActiveJob, entry: JournalEntry) -> Plan:
        attempt = min(max(1, entry.attempt), job.spec.retries.after_oom + 1)
        return self._planner.adopt(job.spec, attempt, entry.request, entry.reason, entry.sizing)

    def _own(self, job: ActiveJob, attempt: Attempt) -> None:
        self._owners[attempt], job.attempt = job, attempt
        self._move(job, JobState.ATTEMPTING)

    # Jobs that wait follow the evidence.

    def _review_sizes(self) -> None:
        self._review_wanted = False
        self._next_review = self._next_pass_over(len(self._owners))
        waiting, read = self._waiting(), Counter[str]()
        for attempt, job in self._owners.items():
            identity = job.spec.identity
            if job.plan and attempt not in waiting and read[identity.rule] < _PULSES_PER_RULE:
                read[identity.rule] += 1
                if pulse := attempt.allocation.spool.pulse(attempt.entry.token):
                    self._clusters.accepted(attempt.entry.request)
                    elapsed_s = pulse.heard - pulse.started
                    self._planner.observe_running(job.spec, job.plan, pulse.peak_mb, elapsed_s)
        rules, postponed, self._resize_later = (
            self._planner.rules_to_resize(),
            self._resize_later,
            set(),
        )
        for attempt in waiting:
            job = self._owners[attempt]
            # An adopted group may have members of other jobs, which a new Ticket would lack.
            whole = attempt.entry.definitions.keys() == job.spec.definitions.keys()
            due = whole and (job.spec.identity.rule in rules or job in postponed)
            if due and job.plan and (plan := self._planner.resize(job.spec, job.plan)):
                self._messages.resized(job.spec.identity.rule, plan)
                self._replace(attempt, plan)

    def _next_pass_over(self, jobs: int) -> float:
        """When to go through this many jobs again. The more there are, the later."""
        return self._clock() + max(1.0, jobs / _REVIEWED_PER_S)

    def _waiting(self) -> dict[Attempt, None]:
        """Our attempts that have not started."""
        queued = [attempt for attempt in self._owners if attempt.state is AttemptState.QUEUED]
        return dict.fromkeys(queued + unstarted(self._owners))

    def _replace(self, attempt: Attempt, plan: Plan) -> None:
        """Submit the job anew, unless it has started."""
        job = self._owners[attempt]
        if self._withdraw(attempt):
            self._again(job, plan)
        elif attempt.state is AttemptState.QUEUED:
            self._resize_later.add(job)
            self._review_wanted = True

    # What follows an end.

    def _handle(self, events: Iterable[TrackerEvent]) -> _Events:
        for event in events:
            match event:
                case Notice(text):
                    self._messages.warn_once(text)
                case Polled(statuses):
                    self._messages.polled(statuses)
                    self._review_wanted = True
                case Identified(attempt) if job := self._owners.get(attempt):
                    self._last_news, entry = self._clock(), attempt.entry
                    self._files.logs.keep(attempt.allocation.spare_log())
                    yield Submitted(job, entry.slurm_id)
                    self._messages.info(
                        f"Job {job.spec.number} has been submitted with SLURM jobid "
                        f"{entry.slurm_id} (log: {entry.log})."
                    )
                case Vacated(allocation):
                    self._recorder.vacated(allocation)
                case EndEvent(requeued=True):
                    self._requeued(event)
                case EndEvent():
                    self._last_news, self._review_wanted = self._clock(), True
                    yield from self._ended(event)

    def _requeued(self, end: EndEvent) -> None:
        """Record a run that SLURM has requeued. Cancel the rerun unless it was interrupted."""
        attempt, job = end.attempt, self._owners.get(end.attempt)
        diagnosis, restarts = self._recorder.diagnose(end, job), attempt.allocation.job.restart
        if attempt.entry.cancelled or diagnosis.cause == Cause.SUCCESS:
            return  # its last end tells the outcome
        if diagnosis.cause not in (Cause.PREEMPTED, Cause.NODE_FAIL):
            self._tracker.cancel(attempt, diagnosis)
        elif restarts >= _MOST_FALSE_STARTS and unstarted([attempt]):
            never = f"SLURM requeued it {restarts} times, and it never started"
            self._tracker.cancel(attempt, Diagnosis(Cause.FAILED, never))
        else:
            record = self._learn(end, diagnosis)
            record = replace(record, next_step="SLURM runs it again; this uses no retry.")
            self._recorder.store(record)
            if job:
                self._messages.warn(describe_failure(record))

    def _ended(self, end: EndEvent) -> _Events:
        attempt, job = end.attempt, self._owners.pop(end.attempt, None)
        self._pool.left(attempt, ran=job if end.pulse else None)
        diagnosis = (
            None if end.void or attempt.entry.cancelled else self._recorder.diagnose(end, job)
        )
        if job is None:  # an earlier run's, which this one has not adopted
            if diagnosis:
                self._recorder.store(record := self._learn(end, diagnosis))
                self._note_outcome(attempt.entry, record)
            return
        assert job.plan is not None
        job.ran_in.append(attempt.allocation)
        if self._cancelling and end.unstarted:
            yield self._drop(job)
        elif diagnosis is None or is_not_the_jobs_fault(end, diagnosis):
            job.passed_over += 1
            job.alone |= bool(end.refusal) or job.passed_over >= _MOST_FALSE_STARTS
            self._again(job, job.plan)
        elif end.refusal:
            yield from self._refused(job, job.plan, end, diagnosis)
        elif (record := self._learn(end, diagnosis)).outcome == Cause.SUCCESS:
            self._recorder.store(record, keep_log=False)
            self._note_outcome(attempt.entry, record)
            self._messages.succeeded(record, could_be_direct=bool(job.spec.commands))
            self._succeed(job, end.verdict)
        else:
            job.proven = job.plan.request if end.pulse else job.proven
            self._relaunch(self._launcher.after_failure(job, record))
            step = self._planner.after(job.spec, job.plan, record.outcome, Allocated.of(record))
            yield from self._after_failure(job, job.plan, record, step)

    def _learn(self, end: EndEvent, diagnosis: Diagnosis) -> AttemptRecord:
        record = self._recorder.learn(end, end.attempt.entry, diagnosis)
        if end.attempt.allocation.job.inherited:
            self.earlier.ended(end, record)
        return record

    def _note_outcome(self, entry: JournalEntry, record: AttemptRecord) -> None:
        """Write the outcome to the ledger, so that the next controller of a `submit` knows it."""
        if self._ledger and record.outcome == Cause.SUCCESS:
            self._ledger.succeeded(entry.definitions)
        elif self._ledger:
            self._ledger.failed(Setback(tuple(entry.definitions), entry.attempt, entry, record))

    def _refused(self, job: ActiveJob, plan: Plan, end: EndEvent, why: Diagnosis) -> _Events:
        """After SLURM's refusal, try another size without using a retry, or else fail the job."""
        if is_about_files(end.refusal):  # which no other size would mend
            yield from self._after_failure(job, plan, self._learn(end, why), Stop(""))
            return
        step = self._planner.refused(job.spec, plan, end.refusal)
        if isinstance(step, Plan):
            self._messages.resized(job.spec.identity.rule, step)
            self._again(job, step)
            return
        doubt = "" if end.status else self._clusters.doubt(plan.request)
        record = self._learn(end, why)
        stop = Stop(advice_after_refusal(job.spec, end.refusal, step.reason, doubt))
        yield from self._after_failure(job, plan, record, stop)

    def _after_failure(
        self, job: ActiveJob, last: Plan, record: AttemptRecord, step: Plan | Stop
    ) -> _Events:
        retries = job.spec.retries.after(record.outcome)
        next_step = describe_next_step(last, step, record.outcome, retries)
        record = replace(record, next_step=next_step, gave_up=isinstance(step, Stop))
        self._recorder.store(record)
        assert job.attempt is not None
        self._note_outcome(job.attempt.entry, record)
        if isinstance(step, Plan) and step.attempt == last.attempt:
            self._messages.warn(describe_failure(record))
            self._again(job, step)
        else:
            self._fail(job, step)
            yield Failed(job, describe_failure(record), record.slurm_id, record.log)

    def _again(self, job: ActiveJob, plan: Plan) -> None:
        """Give the job another attempt, without using a retry or telling Snakemake."""
        job.plan = plan
        self._move(job, JobState.READY)

    def _fail(self, job: ActiveJob, step: Plan | Stop) -> None:
        job.done = ()  # Snakemake removes the outputs of every member
        if isinstance(step, Plan):
            job.plan = step
            self._move(job, JobState.RETRYING)
        else:
            self._move(job, JobState.FAILED)

    def _succeed(self, job: ActiveJob, verdict: Verdict | None = None) -> None:
        self._move(job, JobState.AWAITING_OUTPUT)
        self._output_wait.add(job, (verdict and verdict.sizes) or {}, self._clock())

    def _move(self, job: ActiveJob, state: JobState) -> None:
        del self._jobs[job.state][job]
        job.move(state)
        if state in (JobState.DONE, JobState.FAILED, JobState.RETRYING):
            self._scouts.ended(job)
        if state not in (JobState.DONE, JobState.FAILED):
            self._jobs[state][job] = None
