"""The life of a task between its hand-over and its end. All of it runs on one thread."""

import time
from collections.abc import Iterable
from dataclasses import replace

from ..model.attempts import AttemptRecord, Cause, Diagnosis, SlurmStatus
from ..policy.sizing.planner import Allocated, Plan, Stop
from ..store.logs import unstage
from ..tracking.attempt import Attempt, Ending, unstarted
from ..tracking.inheritance import Inheritance
from ..tracking.submitter import Manners, Submitter
from ..tracking.tracker import Tracker
from . import inquest, wording
from .arrivals import Arrivals
from .heir import Heir, Way
from .narrator import name_some
from .parts import Parts
from .roster import Roster
from .task import Task


class Dispatcher:
    def __init__(self, parts: Parts, inheritance: Inheritance, began: float) -> None:
        self._parts = parts
        self._host, self._narrator = parts.host, parts.narrator
        sites = parts.sites
        self._tracker = Tracker(
            parts.slurm, self, sites.timing, use_accounting=sites.has_accounting
        )
        manners = Manners(parts.config.name_prefix, sites.array_limit, sites.exclude)
        self._submitter = Submitter(parts.slurm, parts.journal, self._tracker, self, manners)
        self._heir = Heir(inheritance, self._tracker, began, parts.narrator.info)
        self._arrivals = Arrivals(parts.workflow.latency_wait)
        self._roster = Roster(parts, self._submitter, self._tracker)
        self._owners = self._roster.owners
        self._to_start: list[Task] = []
        self._blocked: list[Task] = []  # by an earlier run's job
        self.last_news = time.monotonic()
        if inheritance:
            self._heir.watch(parts.workflow.wanted_outputs())

    def add(self, tasks: Iterable[Task]) -> None:
        self._to_start += tasks

    def step(self) -> bool:
        """Do what is due. True if there is more to do right now."""
        self._tracker.step()
        for task in self._arrivals.step():
            self._host.job_succeeded(task.view.job)
        tasks, self._to_start = self._to_start, []
        for task in tasks:
            self._start(task)
        self._roster.resize_waiting()
        return self._submitter.step() or bool(self._to_start)

    def report_progress(self) -> None:
        ours = [attempt for attempt in self._tracker.attempts() if attempt in self._owners]
        pending = len(unstarted(ours))
        self._narrator.progress(running=len(ours) - pending, pending=pending + len(self._submitter))

    def abandon(self, *, interrupted: bool) -> None:
        """Leave nothing of ours on the cluster, and say what is left all the same."""
        attempts = self._tracker.attempts()
        doomed = [a for a in attempts if a in self._owners or (interrupted and self._heir.wants(a))]
        if left := self._tracker.cancel(doomed):
            self._narrator.alert(f"Could not cancel these SLURM jobs. Run: {'; '.join(left)}")
        elif doomed:
            self._narrator.info(f"Cancelled SLURM job {name_some(_ids(doomed))}.")
        for attempt in doomed:
            if attempt.entry.slurm_id and not left:
                ending = Ending(attempt, pulse=attempt.spool.pulse(attempt.entry.token))
                self._record(ending, Diagnosis(Cause.CANCELLED, "the run was stopped"))
                self._parts.logs.keep(attempt.entry.log)
        if orphans := [
            a for a in self._tracker.attempts() if a.seen_alive and not a.entry.cancelled
        ]:
            self._narrator.alert(
                f"SLURM job {name_some(_ids(orphans))} of an earlier run is not needed by this "
                "one, and is left alone."
            )

    def identified(self, attempt: Attempt) -> None:
        self.last_news = time.monotonic()
        if task := self._owners.get(attempt):
            job, entry = task.view.job, attempt.entry
            self._host.job_submitted(job, entry.slurm_id)
            self._narrator.info(
                f"Job {job.jobid} has been submitted with SLURM jobid {entry.slurm_id} "
                f"(log: {entry.log})."
            )

    def polled(self, statuses: Iterable[SlurmStatus]) -> None:
        self._narrator.polled(statuses)
        self._unblock()

    def warn(self, message: str) -> None:
        self._narrator.warn(message)

    def ended(self, ending: Ending) -> None:
        self.last_news = time.monotonic()
        attempt = ending.attempt
        task = self._owners.get(attempt) if ending.requeued else self._owners.pop(attempt, None)
        if not ending.requeued:
            unstage(attempt.entry)
            self._submitter.make_room()
        outcome = record = None
        if not (ending.never_arrived or attempt.entry.cancelled):
            outcome = inquest.outcome_of(ending, _clues(task))
            record = self._record(ending, outcome)
        if attempt.ticket is None and not ending.requeued:
            self._heir.ended(attempt, record)
            self._unblock()
        if task and record and outcome:
            self._conclude(task, ending, record, outcome)
        elif task:
            self._to_start.append(task)
        elif record:
            self._parts.logs.keep(record.log)

    def _start(self, task: Task) -> None:
        way, old = self._heir.way_for(task)
        if way is Way.WAIT:
            self._blocked.append(task)
        elif old is None:
            self._roster.enqueue(task)
        elif way is Way.ALREADY_DONE:
            self._succeed(task, old.entry.log)
        else:
            self._adopt(task, old)

    def _unblock(self) -> None:
        self._to_start += self._blocked
        self._blocked = []

    def _adopt(self, task: Task, old: Attempt) -> None:
        entry, view = old.entry, task.view
        view.continue_at(min(entry.attempt, view.retries + 1))
        lowered = (entry.request.node_mem_mb or 0) < (entry.asked_mb or 0) and entry.attempt == 1
        ask = view.ask(view.attempt)
        task.plan = Plan(view.attempt, ask, entry.request, entry.reason, lowered=lowered)
        self._owners[old] = task
        self._host.job_submitted(view.job, entry.slurm_id)
        self._narrator.info(
            f"Job {view.job.jobid} adopts SLURM jobid {entry.slurm_id}, which an earlier run "
            f"left behind (log: {entry.log})."
        )

    def _record(self, ending: Ending, outcome: Diagnosis) -> AttemptRecord:
        record = inquest.record_of(ending, outcome)
        self._parts.planner.remember(record)
        self._narrator.ended(record)
        if outcome.cause == Cause.NODE_FAIL:
            self._parts.sites.avoid((ending.status and ending.status.nodes) or record.node)
        if outcome.cause == Cause.OOM or (outcome.cause == Cause.SUCCESS and record.attempt > 1):
            self._roster.learned_about(record.job.rule)
        return record

    def _conclude(
        self, task: Task, ending: Ending, record: AttemptRecord, outcome: Diagnosis
    ) -> None:
        if ending.requeued:
            waiting = "SLURM runs it again; this uses no retry."
            self._narrator.alert(wording.failure(record, outcome, waiting))
            return
        if outcome.cause == Cause.SUCCESS:
            self._succeed(task, record.log)
            return
        self._parts.logs.keep(record.log)
        last = task.plan
        if ending.pulse and ending.pulse.request_mb:  # a raise may have come too late for it
            last = task.plan = replace(
                last, request=replace(last.request, mem_mb=ending.pulse.request_mb)
            )
        if ending.refusal:
            step: Plan | Stop = Stop(last.doubt and f"Note that {last.doubt}.")
        else:
            step = self._parts.planner.after(
                task, outcome.cause, Allocated(record.mem_mb, record.runtime)
            )
        sequel = wording.sequel(last, step, outcome.cause, task.view.retries)
        message = wording.failure(record, outcome, sequel)
        if outcome.cause == Cause.OOM and isinstance(step, Plan):
            self._narrator.retrying_after_oom()
        if isinstance(step, Plan) and step.attempt == last.attempt:
            self._narrator.alert(message)
            task.plan = step
            self._to_start.append(task)
        else:
            task.retry = step if isinstance(step, Plan) else None
            self._host.job_failed(task.view.job, message, record.slurm_id, record.log)

    def _succeed(self, task: Task, log: str) -> None:
        task.good_log = log
        view = task.view
        outputs = view.lasting_outputs() if self._parts.workflow.shares_outputs else []
        self._arrivals.expect(task, [path for path in outputs if path not in view.unneeded_temp])


def _clues(task: Task | None) -> inquest.RuleClues:
    if task is None:
        return inquest.RuleClues()
    return inquest.RuleClues(task.plan.declared.oom.matchers, task.view.logs, task.view.commands)


def _ids(attempts: list[Attempt]) -> list[str]:
    return [attempt.entry.slurm_id or attempt.entry.name for attempt in attempts]
