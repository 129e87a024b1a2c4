"""The Sizer and the history that it learns from, shared by both threads behind one lock."""

import threading

from ..adapter.job import JobView
from ..errors import UsageError
from ..history import History
from ..model import Cause, Record
from ..policy.learn import Learner
from ..policy.sizing import Grant, Plan, Rules, Sizer, Stop
from .sites import Sites
from .task import Task


class Planner:
    def __init__(self, rules: Rules, history: History, sites: Sites) -> None:
        self._history, self._sites = history, sites
        self._learner = Learner() if rules.learn == "off" else history.lessons()
        self._sizer = Sizer(rules, self._learner, sites.placer)
        self._lock = threading.Lock()

    def remember(self, record: Record) -> None:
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
            return self._sizer.first(view, view.attempt)

    def reconsider(self, task: Task) -> Plan | None:
        with self._lock:
            return self._sizer.reconsider(task.view, task.plan)

    def after(self, task: Task, cause: Cause, grant: Grant) -> Plan | Stop:
        try:
            with self._lock:
                return self._sizer.after(task.view, task.plan, cause, grant)
        except Exception as error:  # the Snakefile's own code, which must not end other jobs
            if task.view.try_ask(task.plan.attempt + 1):
                raise
            return Stop(f"Its resources for the next attempt can't be worked out: {error}")
