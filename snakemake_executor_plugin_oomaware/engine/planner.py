"""The Sizer and the history that it learns from, shared by both threads behind one lock."""

import threading

from ..adapter.job import JobView
from ..errors import UsageError
from ..model.attempts import AttemptRecord, Cause
from ..policy.sizing.learn import Learner
from ..policy.sizing.planner import Allocated, Plan, SizingOptions, Stop
from ..policy.sizing.planner import Planner as Sizer
from ..store.history import History
from .sites import Sites
from .task import Task


class Planner:
    def __init__(self, rules: SizingOptions, history: History, sites: Sites) -> None:
        self._history, self._sites = history, sites
        self._learner = Learner()
        for record, typical in history.recall() if rules.learn != "off" else ():
            self._learner.observe(record, typical=typical)
        self._sizer = Sizer(rules, self._learner, sites.placer)
        self._lock = threading.Lock()

    def remember(self, record: AttemptRecord) -> None:
        with self._lock:
            self._history.append(record)
            self._learner.observe(record)

    def first(self, view: JobView) -> Plan | Stop:
        try:
            request = view.ask(view.attempt).request
            self._sites.placer(request).check(request)
        except UsageError as error:
            return Stop(str(error))
        with self._lock:
            return self._sizer.first(view.spec, view.attempt)

    def reconsider(self, task: Task) -> Plan | None:
        with self._lock:
            return self._sizer.resize(task.view.spec, task.plan)

    def after(self, task: Task, cause: Cause, grant: Allocated) -> Plan | Stop:
        try:
            with self._lock:
                return self._sizer.after(task.view.spec, task.plan, cause, grant)
        except Exception as error:  # the Snakefile's own code, which must not end other jobs
            if task.view.try_ask(task.plan.attempt + 1):
                raise
            return Stop(f"Its resources for the next attempt can't be worked out: {error}")
