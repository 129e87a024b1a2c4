"""The owner of all jobs, from Snakemake's hand-over to their end. It knows nothing of Snakemake."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from ..config.options import Config
from ..jobstep.spool import Ticket
from ..model.attempts import AttemptRecord, Cause, Diagnosis
from ..model.job import Declared, JobSpec, OomMatchers
from ..model.request import Request
from ..policy.sizing.learn import Learner
from ..policy.sizing.planner import Allocated, Plan, Planner, Stop
from ..slurm.client import Slurm
from ..slurm.values import State
from ..store.history import History
from ..store.journal import JournalEntry
from ..store.logs import unstage
from ..tracking import evidence
from ..tracking.adoption import Adoption, Way
from ..tracking.attempt import (
    Allocation,
    Attempt,
    AttemptState,
    EndEvent,
    Identified,
    Notice,
    Polled,
    Seen,
    TrackerEvent,
    unstarted,
)
from ..tracking.background import Background
from ..tracking.canceller import Canceller
from ..tracking.poller import Poller
from ..tracking.submitter import Submitter
from ..tracking.tracker import Tracker
from . import launches, wording
from .clusters import ClusterCache
from .job import ActiveJob, Failed, JobEvent, JobState, NeedsTicket, Submitted, Succeeded
from .messages import Messages, name_some
from .output_wait import OutputWait
from .resizer import Resize, Resizer
from .run_files import RunFiles

_PAUSE_S = (0.1, 1.0)  # between steps: just after news, and a minute later
_RESIZE_EVERY_S = 1.0
_MOST_FALSE_STARTS = 5
_Events = Iterator[JobEvent]


def planner_for(config: Config, history: History, clusters: ClusterCache) -> Planner:
    """A planner that knows what earlier runs have shown."""
    planner = Planner(config.rules, Learner(), clusters.placer)
    for record, typical in history.recall() if config.rules.learn != "off" else ():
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
        *,
        began: float,
        latency_wait: float,
    ) -> None:
        self._config, self._files, self._clusters = config, files, clusters
        self._messages, self._clock = messages, clock
        timing = replace(config.timing, poll=min(config.timing.poll, clusters.longest_poll_s))
        self._tracker = Tracker(
            Submitter(slurm, background, files.journal, clusters, config.job_name),
            Poller(slurm, background, timing, use_accounting=clusters.has_accounting),
            Canceller(slurm, background),
            clusters,
            timing,
            clock,
        )
        self._planner = planner_for(config, files.history, clusters)
        self._adoption = Adoption(files.earlier, files.dead, began)
        self._resizer, self._output_wait = Resizer(slurm, background), OutputWait(latency_wait)
        self._jobs: dict[JobState, dict[ActiveJob, None]] = {state: {} for state in JobState}
        self._owners: dict[Attempt, ActiveJob] = {}
        self._wanted: dict[Attempt, None] = {}  # earlier runs' attempts at this run's jobs
        self._rules_to_resize: set[str] = set()
        self._next_resize, self._last_news = 0.0, clock()
        self._follow([*self._adoption.of_dead_runs, *self._adoption.unknown])

    def expect(self, outputs: Collection[str]) -> None:
        """Look for earlier runs' jobs that make these, before Snakemake hands ours over."""
        earlier = self._adoption.making(outputs)
        self._wanted |= dict.fromkeys(earlier)
        self._follow(earlier)

    def announce_earlier_jobs(self) -> None:
        if earlier := [old for old in self._wanted if not old.entry.cancelled]:
            self._messages.info(f"An earlier run left SLURM job {_names(earlier)} behind.")

    def add(self, spec: JobSpec) -> ActiveJob:
        job = ActiveJob(spec)
        self._jobs[job.state][job] = None
        self.expect(spec.definitions)
        return job

    def retry(self, job: ActiveJob) -> None:
        self._move(job, JobState.READY)

    def launch(self, job: ActiveJob, plan: Plan, ticket: Ticket) -> None:
        entry = self._entry(job, plan)
        if job.state is JobState.ATTEMPTING and job.attempt:
            if not self._resizer.add(Resize(job.attempt, plan, entry)):
                self._replace(job.attempt, plan)
            return
        arrayable = self._config.allows_array(entry.job.rule) and not job.spec.group
        allocation = Allocation(self._files.journal, entry.request, arrayable=arrayable)
        allocation.proven = job.proven or plan.declared.request
        if _size(allocation.proven) == _size(plan.request):
            allocation.proven = None
        ticket = launches.completed(ticket, plan, entry.log_dir, self._config)
        self._own(job, allocation.add(entry, ticket))
        self._tracker.submit(allocation)

    def abandon(self, job: ActiveJob, error: Exception) -> _Events:
        """No Ticket can be made for the job. If it was only to be resized, it stays as it is."""
        if job.state is JobState.PLANNED:
            yield self._give_up(job, f"Its command can't be worked out: {error}")

    def accepted(self, job: ActiveJob) -> None:
        self._move(job, JobState.DONE)
        if job.attempt:
            self._files.logs.succeeded(job.attempt.entry.log)

    def rejected(self, job: ActiveJob) -> None:
        """We saw a success, but Snakemake finds fault with the outputs."""
        assert job.plan and job.attempt
        step = self._planner.after(job.spec, job.plan, Cause.FAILED, Allocated())
        self._files.logs.keep(job.attempt.entry.log)
        if isinstance(step, Stop):
            self._record_failure(job.attempt.entry, "Snakemake rejected its outputs", step.reason)
        self._fail(job, step)

    def step(self) -> _Events:
        """Do what is due. Each event is to be handled before the next is asked for."""
        yield from self._start_ready_jobs()
        yield from self._handle(self._tracker.step())
        for job in self._output_wait.step(self._clock()):
            self._move(job, JobState.CHECKING)
            yield Succeeded(job)
        yield from self._resize_waiting_jobs()
        if self._messages.progress_is_due(self._clock()):
            queued = sum(attempt.state is AttemptState.QUEUED for attempt in self._owners)
            pending = queued + len(unstarted(self._out()))
            self._messages.progress(running=len(self._owners) - pending, pending=pending)

    @property
    def pause(self) -> float:
        """The seconds until the next step."""
        if self._jobs[JobState.READY]:
            return 0.0
        shortest, longest = _PAUSE_S
        return min(longest, max(shortest, (self._clock() - self._last_news) / 60 * longest))

    def settle(self) -> bool:
        """True while a few more steps could keep a failed job from being left in the queue."""
        return self._tracker.settle()

    def stop(self, *, cancel: bool) -> _Events:
        """End the run, and name each job that stays on the cluster."""
        yield from self._handle(self._tracker.finish_submitting())
        # An id that SLURM has not confirmed may be another job's by now.
        adoptable = (old for old in self._wanted if old.allocation.was_alive)
        ours = [a for a in dict.fromkeys([*self._owners, *adoptable]) if not a.is_over]
        out = [attempt for attempt in ours if attempt.state is not AttemptState.QUEUED]
        if left := self._tracker.stop(ours if cancel else ()):
            self._messages.warn(f"Could not cancel these SLURM jobs. Run: {'; '.join(left)}")
        elif out and cancel:
            self._messages.info(f"Cancelled SLURM job {_names(out)}.")
            for attempt in (a for a in out if a.entry.slurm_id and not a.entry.cancelled):
                end = EndEvent(attempt, pulse=attempt.allocation.spool.pulse(attempt.entry.token))
                self._keep(self._record(end, Diagnosis(Cause.CANCELLED, "the run was stopped")))
        earlier = {*self._adoption.of_dead_runs, *self._adoption.unknown, *self._wanted}
        others = [old for old in earlier - set(ours) if _may_be_alive(old)]
        if staying := others + ([] if cancel else out):
            self._messages.warn(
                f"SLURM job {_names(staying)} may still be running. The next run in this folder "
                "takes over what it needs, and `oomaware cancel` ends them all."
            )

    def _start_ready_jobs(self) -> _Events:
        for job in list(self._jobs[JobState.READY]):
            way, earlier = self._adoption.decide(job.spec, self._owners)
            if way is Way.CANCEL:
                self._cancel_earlier(earlier)
            elif way is Way.WAIT:
                self._move(job, JobState.BLOCKED)
                self._explain_wait(earlier)
            elif way is Way.ADOPT:
                yield self._adopt(job, earlier[0])
            elif way is Way.ALREADY_DONE and job.plan is None:  # else Snakemake has rejected it
                job.plan, job.attempt = self._plan_of(job, earlier[0].entry), earlier[0]
                self._succeed(job)
            else:
                yield self._plan(job)

    def _plan(self, job: ActiveJob) -> JobEvent:
        if job.plan:
            plan = self._planner.resize(job.spec, job.plan) or job.plan
        elif isinstance(first := self._planner.first(job.spec, job.spec.attempt), Plan):
            plan = first
        else:
            return self._give_up(job, first.reason)
        if plan is not job.plan:
            self._messages.resized(job.spec.identity.rule, plan)
        job.plan = plan
        self._move(job, JobState.PLANNED)
        return NeedsTicket(job, plan)

    def _give_up(self, job: ActiveJob, why: str) -> Failed:
        """Fail a job that has no attempt."""
        declared = job.spec.at(job.spec.attempt) or Declared(Request())
        plan = job.plan or Plan(job.spec.attempt, job.spec.attempt, declared, declared.request)
        self._record_failure(self._entry(job, plan), why.rstrip("."))
        self._fail(job, Stop(why))
        return Failed(job, f"Rule {job.spec.identity} is not submitted. {why}")

    def _record_failure(self, entry: JournalEntry, why: str, next_step: str = "") -> None:
        diagnosis = Diagnosis(Cause.FAILED, why)
        record = evidence.record_of(self._files.run.run_id, entry, diagnosis, self._clock())
        self._keep(replace(record, next_step=next_step, gave_up=True))

    def _adopt(self, job: ActiveJob, old: Attempt) -> JobEvent:
        job.plan = self._plan_of(job, old.entry)
        self._own(job, old)
        self._messages.info(
            f"Job {job.spec.number} adopts SLURM jobid {old.entry.slurm_id}, which an earlier run "
            f"left behind (log: {old.entry.log})."
        )
        return Submitted(job, old.entry.slurm_id)

    def _plan_of(self, job: ActiveJob, entry: JournalEntry) -> Plan:
        attempt = min(entry.attempt, job.spec.retries + 1)
        return self._planner.adopt(job.spec, attempt, entry.request, entry.reason, entry.sizing)

    def _follow(self, earlier: Iterable[Attempt]) -> None:
        for old in earlier:
            if old.state is AttemptState.QUEUED:
                self._tracker.follow(old.allocation)

    def _cancel_earlier(self, earlier: Iterable[Attempt]) -> None:
        for old in earlier:
            changed = f"rule {old.entry.job} has changed since"
            self._messages.info(
                f"Cancelling SLURM job {old.entry.slurm_id}, which an earlier run left behind: "
                f"{'that run was stopped' if old.entry.cancelled else changed}."
            )
            if not self._tracker.withdraw(old):
                self._tracker.cancel(old)

    def _explain_wait(self, earlier: Iterable[Attempt]) -> None:
        for old in earlier:
            if not old.entry.definitions:
                self._messages.warn_once(
                    f"Can't tell what the jobs of run {old.allocation.journal.run_id} are making, "
                    "as its journal is damaged. Nothing is submitted until they have ended."
                )
            elif old.allocation.seen is Seen.ABSENT and not self._tracker.slurm_answers:
                self._messages.warn_once(
                    f"Can't tell whether the jobs of run {old.allocation.journal.run_id} are "
                    "still alive. They are not submitted again until SLURM answers."
                )
            elif (status := old.allocation.status) and status.state == State.COMPLETING:
                self._messages.warn_once(
                    f"Waiting for SLURM job {old.entry.slurm_id} of an earlier run to end."
                )

    def _handle(self, events: Iterable[TrackerEvent]) -> _Events:
        for event in events:
            match event:
                case Notice(text):
                    self._messages.warn_once(text)
                case Polled(statuses):
                    self._messages.polled(statuses)
                    self._unblock()
                case Identified(attempt) if job := self._owners.get(attempt):
                    self._last_news, entry = self._clock(), attempt.entry
                    yield Submitted(job, entry.slurm_id)
                    self._messages.info(
                        f"Job {job.spec.number} has been submitted with SLURM jobid "
                        f"{entry.slurm_id} (log: {entry.log})."
                    )
                case EndEvent():
                    self._last_news = self._clock()
                    yield from self._ended(event)

    def _ended(self, end: EndEvent) -> _Events:
        attempt, job = end.attempt, self._owners.get(end.attempt)
        if not end.requeued:
            self._owners.pop(attempt, None)
            unstage(attempt.entry)
            if attempt.allocation.job.inherited:
                self._unblock()
        if end.void or attempt.entry.cancelled:
            if job:
                self._move(job, JobState.READY)
            return
        matchers = job.plan.declared.oom.matchers if job and job.plan else OomMatchers()
        matchers = replace(matchers, patterns=matchers.patterns or self._config.oom_patterns)
        diagnosis = evidence.diagnosis_of(end, job.spec if job else None, matchers)
        if end.requeued and (final := _reason_not_to_rerun(end, diagnosis)):
            self._tracker.cancel(attempt, final)
            return
        record = self._record(end, diagnosis)
        self._learn(record, end)
        if job is None:
            self._keep(record)
        elif end.requeued:
            record = replace(record, next_step="SLURM runs it again; this uses no retry.")
            self._keep(record)
            self._messages.warn(wording.failure(record))
        elif record.outcome == Cause.SUCCESS:
            self._files.history.append(record)
            self._succeed(job)
        else:
            yield from self._after_failure(job, end, record)

    def _learn(self, record: AttemptRecord, end: EndEvent) -> None:
        self._planner.observe(record)
        self._messages.ended(record)
        if end.attempt.allocation.job.inherited:
            self._adoption.ended(end, record)
        if end.pulse:
            self._clusters.accepted(end.attempt.entry.request)
        if record.outcome == Cause.NODE_FAIL:
            self._clusters.avoid((end.status and end.status.nodes) or record.node)
        if record.outcome == Cause.OOM or (record.outcome == Cause.SUCCESS and record.attempt > 1):
            self._rules_to_resize.add(record.job.rule)

    def _after_failure(self, job: ActiveJob, end: EndEvent, record: AttemptRecord) -> _Events:
        last = job.plan
        assert last is not None
        if end.pulse and end.pulse.request_mb:  # a raise may have come too late for it
            last = replace(last, request=replace(last.request, mem_mb=end.pulse.request_mb))
        if end.pulse:
            job.proven = last.request
        if end.refusal:
            doubt = "" if end.status else self._clusters.doubt(last.request)
            step: Plan | Stop = Stop(doubt and f"Note that {doubt}.")
        else:
            had = Allocated(record.mem_mb, record.runtime)
            step = self._planner.after(job.spec, last, record.outcome, had)
        next_step = wording.next_step(last, step, record.outcome, job.spec.retries)
        record = replace(record, next_step=next_step, gave_up=isinstance(step, Stop))
        self._keep(record)
        if record.outcome == Cause.OOM and isinstance(step, Plan):
            self._messages.retrying_after_oom()
        if isinstance(step, Plan) and step.attempt == last.attempt:
            self._messages.warn(wording.failure(record))
            job.plan = step
            self._move(job, JobState.READY)
        else:
            self._fail(job, step)
            yield Failed(job, wording.failure(record), record.slurm_id, record.log)

    def _fail(self, job: ActiveJob, step: Plan | Stop) -> None:
        if isinstance(step, Plan):
            job.plan = step
            self._move(job, JobState.RETRYING)
        else:
            self._move(job, JobState.FAILED)

    def _succeed(self, job: ActiveJob) -> None:
        self._move(job, JobState.AWAITING_OUTPUT)
        self._output_wait.add(job, self._clock())

    def _resize_waiting_jobs(self) -> _Events:
        for resize, allowed in self._resizer.step():
            if not allowed:
                self._replace(resize.attempt, resize.plan)
            elif job := self._owners.get(resize.attempt):
                job.plan = resize.plan
        if not self._rules_to_resize or self._resizer.busy or self._clock() < self._next_resize:
            return
        rules, self._rules_to_resize = self._rules_to_resize, set()
        ours = [attempt for attempt in self._owners if attempt.entry.job.rule in rules]
        queued = [attempt for attempt in ours if attempt.state is AttemptState.QUEUED]
        for attempt in dict.fromkeys(queued + unstarted(ours)):
            job = self._owners[attempt]
            if job.plan and (plan := self._planner.resize(job.spec, job.plan)):
                self._messages.resized(job.spec.identity.rule, plan)
                yield NeedsTicket(job, plan)
        self._next_resize = self._clock() + _RESIZE_EVERY_S

    def _replace(self, attempt: Attempt, plan: Plan) -> None:
        """Submit the job anew, unless it has started."""
        if attempt in self._owners and self._tracker.withdraw(attempt):
            job = self._owners.pop(attempt)
            job.plan = plan
            self._move(job, JobState.READY)

    def _entry(self, job: ActiveJob, plan: Plan) -> JournalEntry:
        log_dir = self._files.logs.folder(job.spec.identity, job.spec.group)
        return launches.entry_for(job.spec, plan, log_dir, self._config)

    def _record(self, end: EndEvent, diagnosis: Diagnosis) -> AttemptRecord:
        run_id = end.attempt.allocation.journal.run_id
        record = evidence.record_of(run_id, end.attempt.entry, diagnosis, self._clock())
        return evidence.with_measurements(record, end)

    def _keep(self, record: AttemptRecord) -> None:
        """Put an attempt in history, and keep its log until that is old."""
        self._files.history.append(record)
        self._files.logs.keep(record.log)
        if record.gave_up:
            self._messages.gave_up(record)

    def _own(self, job: ActiveJob, attempt: Attempt) -> None:
        self._owners[attempt], job.attempt = job, attempt
        self._move(job, JobState.ATTEMPTING)

    def _out(self) -> list[Attempt]:
        return [attempt for attempt in self._owners if attempt.state is not AttemptState.QUEUED]

    def _unblock(self) -> None:
        for job in list(self._jobs[JobState.BLOCKED]):
            self._move(job, JobState.READY)

    def _move(self, job: ActiveJob, state: JobState) -> None:
        del self._jobs[job.state][job]
        job.move(state)
        if state not in (JobState.DONE, JobState.FAILED):
            self._jobs[state][job] = None


def _reason_not_to_rerun(end: EndEvent, diagnosis: Diagnosis) -> Diagnosis | None:
    """For an attempt that SLURM has requeued."""
    if diagnosis.cause not in (Cause.PREEMPTED, Cause.NODE_FAIL, Cause.SUCCESS):
        return diagnosis
    restarts = end.attempt.allocation.job.restart
    if restarts >= _MOST_FALSE_STARTS and unstarted([end.attempt]):
        return Diagnosis(Cause.FAILED, f"SLURM requeued it {restarts} times, and it never started")
    return None


def _may_be_alive(old: Attempt) -> bool:
    allocation = old.allocation
    return not (old.is_over or allocation.verdict or allocation.seen is Seen.ENDED)


def _size(request: Request) -> tuple[int | None, int | None]:
    return request.node_mem_mb, request.runtime


def _names(attempts: Iterable[Attempt]) -> str:
    return name_some(sorted({a.entry.slurm_id or a.entry.name for a in attempts}))
