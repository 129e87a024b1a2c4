"""The life of a task between its hand-over and its end. All of it runs on one thread."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from ..adapter.workflow import WorkflowView
from ..config import Config
from ..model import Cause, Outcome, Record, Request, Status
from ..policy.sizing import Grant, Plan, Stop
from ..runs import Entry, Journal
from ..slurm.client import Slurm
from ..slurm.commands import CommandError
from ..slurm.extra import signal_batch_step
from ..tracking.attempt import Attempt, Ending
from ..tracking.inheritance import Inheritance
from ..tracking.submitter import Manners, Submitter
from ..tracking.tracker import Tracker
from . import inquest, wording
from .arrivals import Arrivals
from .heir import Heir, Way
from .logs import Logs, unstage
from .narrator import Narrator, name_some
from .sites import Sites
from .task import Host, Planner, Task

_RESIZE_EVERY_S = 1.0


@dataclass(frozen=True)
class Parts:
    host: Host
    workflow: WorkflowView
    config: Config
    sites: Sites
    planner: Planner
    narrator: Narrator
    logs: Logs
    slurm: Slurm
    journal: Journal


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
        self._owners: dict[Attempt, Task] = {}
        self._unstarted: list[Task] = []
        self._blocked: list[Task] = []  # by an earlier run's job
        self._wiser_about: set[str] = set()  # rules whose waiting jobs may be too small
        self._last_resize = 0.0
        self.last_news = time.monotonic()
        if inheritance:
            self._heir.watch(parts.workflow.wanted_outputs())

    def add(self, tasks: Iterable[Task]) -> None:
        self._unstarted += tasks

    def step(self) -> bool:
        """Do what is due. True if there is more to do right now."""
        self._tracker.step()
        for task in self._arrivals.step():
            self._host.job_succeeded(task.view.job)
        tasks, self._unstarted = self._unstarted, []
        for task in tasks:
            self._start(task)
        if self._wiser_about and time.monotonic() - self._last_resize >= _RESIZE_EVERY_S:
            self._resize_waiting()
        return self._submitter.step() or bool(self._unstarted)

    def report_progress(self) -> None:
        ours = [attempt for attempt in self._tracker.attempts() if attempt in self._owners]
        unclaimed = {journal: journal.spool.unclaimed() for journal in {a.journal for a in ours}}
        pending = sum(a.entry.token in unclaimed[a.journal] for a in ours)
        self._narrator.progress(running=len(ours) - pending, pending=pending + len(self._submitter))

    def abandon(self, *, interrupted: bool) -> None:
        """Leave nothing of ours on the cluster, and say what is left all the same."""
        attempts = self._tracker.attempts()
        doomed = [a for a in attempts if a in self._owners or (interrupted and self._heir.wants(a))]
        if left := self._tracker.cancel(doomed):
            self._narrator.alert(
                f"Could not cancel these SLURM jobs. Run: scancel {' '.join(left)}"
            )
        elif doomed:
            self._narrator.info(f"Cancelled SLURM job {name_some(_ids(doomed))}.")
        for attempt in doomed:
            if attempt.entry.slurm_id and not left:
                ending = Ending(attempt, pulse=attempt.spool.pulse(attempt.entry.token))
                self._record(ending, Outcome(Cause.CANCELLED, "the run was stopped"))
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

    def polled(self, statuses: Iterable[Status]) -> None:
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
            self._unstarted.append(task)
        elif record:
            self._parts.logs.keep(record.log)

    def _start(self, task: Task) -> None:
        way, old = self._heir.way_for(task)
        if way is Way.WAIT:
            self._blocked.append(task)
        elif old is None:
            self._enqueue(task)
        elif way is Way.ALREADY_DONE:
            self._succeed(task, old.entry.log)
        else:
            self._adopt(task, old)

    def _unblock(self) -> None:
        self._unstarted += self._blocked
        self._blocked = []

    def _enqueue(self, task: Task) -> None:
        view, plan, config = task.view, task.plan, self._parts.config
        request, ignore_oom = plan.request, plan.ask.guard.ignore
        # srun fails a step in which the kernel killed anything, even if the rule does not mind.
        use_srun = not (config.settings.no_srun or request.mpi or ignore_oom)
        if not (use_srun or request.mpi):
            request = replace(request, extra=signal_batch_step(request.extra))
        log_dir = self._parts.logs.folder(view.identity, view.group)
        entry = Entry(
            *("", view.identity, plan.attempt, request),
            asked_mb=plan.ask.request.node_mem_mb,
            reason=plan.reason,
            definitions=view.definitions,
            newest_input=max(view.inputs.values(), default=0.0),
            outputs=tuple(view.outputs),
            ignore_oom=ignore_oom,
            log_dir=log_dir,
        )
        ticket = partial(
            self._parts.workflow.ticket,
            *(view, plan.attempt, request),
            use_srun=use_srun,
            ignore_oom=ignore_oom,
            log_dir=log_dir,
        )
        # sbatch can't tell array tasks' logs apart below a folder with a backslash in its name.
        arrayable = (
            config.allows_array(view.identity.rule) and not view.group and "\\" not in log_dir
        )
        attempt = Attempt(entry, self._parts.journal, ticket, arrayable)
        self._owners[attempt] = task
        self._submitter.add(attempt)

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

    def _record(self, ending: Ending, outcome: Outcome) -> Record:
        record = inquest.record_of(ending, outcome)
        self._parts.planner.remember(record)
        self._narrator.ended(record)
        if outcome.cause == Cause.NODE_FAIL:
            self._parts.sites.avoid((ending.status and ending.status.nodes) or record.node)
        if outcome.cause == Cause.OOM or (outcome.cause == Cause.SUCCESS and record.attempt > 1):
            self._wiser_about.add(record.job.rule)
        return record

    def _conclude(self, task: Task, ending: Ending, record: Record, outcome: Outcome) -> None:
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
                task, outcome.cause, Grant(record.mem_mb, record.runtime)
            )
        sequel = wording.sequel(last, step, outcome.cause, task.view.retries)
        message = wording.failure(record, outcome, sequel)
        if outcome.cause == Cause.OOM and isinstance(step, Plan):
            self._narrator.retrying_after_oom()
        if isinstance(step, Plan) and step.attempt == last.attempt:
            self._narrator.alert(message)
            task.plan = step
            self._unstarted.append(task)
        else:
            task.retry = step if isinstance(step, Plan) else None
            self._host.job_failed(task.view.job, message, record.slurm_id, record.log)

    def _succeed(self, task: Task, log: str) -> None:
        task.good_log = log
        view = task.view
        outputs = view.lasting_outputs() if self._parts.workflow.shares_outputs else []
        self._arrivals.expect(task, [path for path in outputs if path not in view.unneeded_temp])

    def _resize_waiting(self) -> None:
        """Raise the jobs that have not started and are now known to be too small."""
        rules, self._wiser_about = self._wiser_about, set()
        for rule in rules:
            for attempt in self._submitter.take(rule):
                task = self._owners.pop(attempt)
                self._replan(task, self._parts.planner.reconsider(task))
                self._enqueue(task)
        unclaimed = self._parts.journal.spool.unclaimed()
        raises: dict[tuple[Request, str | None], list[Attempt]] = {}
        for attempt in self._tracker.attempts():
            entry = attempt.entry
            waiting = attempt.journal is self._parts.journal and entry.token in unclaimed
            if waiting and entry.slurm_id and entry.job.rule in rules:
                task = self._owners[attempt]
                if larger := self._parts.planner.reconsider(task):
                    self._replan(task, larger)
                    raises.setdefault((larger.request, entry.cluster), []).append(attempt)
        for (request, cluster), attempts in raises.items():
            self._raise(attempts, request, cluster)
        self._last_resize = time.monotonic()

    def _replan(self, task: Task, larger: Plan | None) -> None:
        if larger:
            task.plan, rule = larger, task.view.identity.rule
            self._narrator.notice(wording.resized(rule, larger), (rule, larger.request.node_mem_mb))

    def _raise(self, attempts: list[Attempt], request: Request, cluster: str | None) -> None:
        """In place, which keeps their turn in the queue; failing that, by new jobs."""
        in_place = [a for a in attempts if _only_memory_differs(a.entry.request, request)]
        try:
            self._parts.slurm.raise_memory(_ids(in_place), cluster, request)
        except CommandError:
            in_place = []
        for attempt in in_place:
            raised = replace(attempt.entry.request, mem_mb=request.mem_mb)
            attempt.entry = replace(
                attempt.entry, request=raised, reason=self._owners[attempt].plan.reason
            )
        self._parts.journal.opened([attempt.entry for attempt in in_place])
        for attempt in set(attempts) - set(in_place):
            if self._tracker.recall(attempt):
                self._enqueue(self._owners.pop(attempt))


def _clues(task: Task | None) -> inquest.RuleClues:
    if task is None:
        return inquest.RuleClues()
    return inquest.RuleClues(task.plan.ask.guard.signs, task.view.logs, task.view.commands)


def _ids(attempts: list[Attempt]) -> list[str]:
    return [attempt.entry.slurm_id or attempt.entry.name for attempt in attempts]


def _only_memory_differs(old: Request, new: Request) -> bool:
    return bool(old.mem_mb) and old.mem_per != "gpu" and old.partition == new.partition
