"""Which attempt stands for which task, and resizing those that have not started yet."""

import time
from dataclasses import replace
from functools import partial

from ..model.request import Request
from ..slurm.commands import CommandError
from ..slurm.extra import signal_batch_step
from ..store.runs import JournalEntry
from ..tracking.attempt import Attempt, unstarted
from ..tracking.submitter import Submitter
from ..tracking.tracker import Tracker
from .parts import Parts
from .task import Task

_RESIZE_EVERY_S = 1.0


class Roster:
    def __init__(self, parts: Parts, submitter: Submitter, tracker: Tracker) -> None:
        self._parts, self._submitter, self._tracker = parts, submitter, tracker
        self.owners: dict[Attempt, Task] = {}
        self._wiser_about: set[str] = set()
        self._next_resize = 0.0

    def enqueue(self, task: Task) -> None:
        self._reconsider(task)
        attempt = _attempt_for(task, self._parts)
        self.owners[attempt] = task
        self._submitter.add(attempt)

    def learned_about(self, rule: str) -> None:
        self._wiser_about.add(rule)

    def resize_waiting(self) -> None:
        """Raise the jobs that have not started and are now known to be too small."""
        if not self._wiser_about or time.monotonic() < self._next_resize:
            return
        rules, self._wiser_about = self._wiser_about, set()
        for attempt in [each for rule in rules for each in self._submitter.take(rule)]:
            self.enqueue(self.owners.pop(attempt))
        raises: dict[tuple[Request, str | None], list[Attempt]] = {}
        for attempt in self._pending(rules):
            if self._reconsider(task := self.owners[attempt]):
                raises.setdefault((task.plan.request, attempt.entry.cluster), []).append(attempt)
        for (request, cluster), attempts in raises.items():
            raised = self._raise_in_place(attempts, request, cluster)
            for attempt in attempts:
                if attempt not in raised and self._tracker.recall(attempt):
                    self.enqueue(self.owners.pop(attempt))
        self._next_resize = time.monotonic() + _RESIZE_EVERY_S

    def _pending(self, rules: set[str]) -> list[Attempt]:
        return unstarted([a for a in self.owners if a.entry.slurm_id and a.entry.job.rule in rules])

    def _reconsider(self, task: Task) -> bool:
        larger = self._parts.planner.reconsider(task)
        if larger:
            task.plan = larger
            self._parts.narrator.resized(task.view.identity.rule, larger)
        return larger is not None

    def _raise_in_place(
        self, attempts: list[Attempt], request: Request, cluster: str | None
    ) -> set[Attempt]:
        """That keeps their turn in the queue. The job scales what its rule sees to its grant."""
        able = [attempt for attempt in attempts if _can_be_raised(attempt.entry.request, request)]
        try:
            self._parts.slurm.raise_memory([a.entry.slurm_id for a in able], cluster, request)
        except CommandError:
            return set()
        for attempt in able:
            raised = replace(attempt.entry.request, mem_mb=request.mem_mb)
            reason = self.owners[attempt].plan.reason
            attempt.entry = replace(attempt.entry, request=raised, reason=reason)
        for journal in {attempt.journal for attempt in able}:
            journal.opened([attempt.entry for attempt in able if attempt.journal is journal])
        return set(able)


def _can_be_raised(old: Request, new: Request) -> bool:
    return bool(old.mem_mb) and old.mem_per != "gpu" and old.partition == new.partition


def _attempt_for(task: Task, parts: Parts) -> Attempt:
    view, plan, config = task.view, task.plan, parts.config
    request, ignore_oom = plan.request, plan.declared.oom.ignore
    # srun fails a step in which the kernel killed anything, even if the rule does not mind.
    use_srun = not (config.settings.no_srun or request.mpi or ignore_oom)
    if not (use_srun or request.mpi):
        request = replace(request, extra=signal_batch_step(request.extra))
    if view.updates_in_place:
        request = replace(request, extra=(*request.extra, "--no-requeue"))
    log_dir = parts.logs.folder(view.identity, view.group)
    entry = JournalEntry(
        token="",
        job=view.identity,
        attempt=plan.attempt,
        request=request,
        asked_mb=plan.declared.request.node_mem_mb,
        reason=plan.reason,
        definitions=view.definitions,
        newest_input=max(view.inputs.values(), default=0.0),
        outputs=tuple(view.outputs),
        ignore_oom=ignore_oom,
        log_dir=log_dir,
    )
    how = {"use_srun": use_srun, "ignore_oom": ignore_oom, "log_dir": log_dir}
    ticket = partial(parts.workflow.ticket, view, plan.attempt, request, **how)
    # sbatch can't tell array tasks' logs apart below a folder with a backslash in its name.
    arrayable = config.allows_array(view.identity.rule) and not view.group and "\\" not in log_dir
    return Attempt(entry, parts.journal, ticket, arrayable)
