"""The installed Snakemake without SLURM: its jobs run as plain processes."""

import os
import subprocess
from pathlib import Path

from snakemake_executor_plugin_oomaware.adapter.job_view import JobView
from snakemake_executor_plugin_oomaware.adapter.resuming import Resumption
from snakemake_executor_plugin_oomaware.adapter.workflow import WorkflowView
from snakemake_executor_plugin_oomaware.jobstep.spool import Spool

SAMPLES = Path(__file__).parents[2] / "data/launch"


class Run:
    """Stands in for the session. `act(run, view)` says whether a job succeeds."""

    def __init__(self, act, redo):
        self._act, self._redo = act, redo
        self.views = []

    def __call__(self, host, *_, **__):
        self._host = host
        self.workflow = WorkflowView(host.workflow)
        self.unmade = Resumption(host.workflow).decide_again(*self._redo)
        return self

    def start(self, jobs):
        for job in jobs:
            view = JobView(job, lambda request: request)
            self.views.append(view)
            view.recover_updates()  # making a Ticket does that, before the job is submitted
            self._host.job_submitted(job, "1")
            if self._act(self, view):
                self._host.job_succeeded(job)
            else:
                self._host.job_failed(job, "failed", "", "")

    def accepted(self, _): ...
    def rejected(self, _): ...
    def close(self, **_): ...

    def ticket(self, view, **how):
        return self.workflow.ticket(view, 1, view.spec.at(1).request, **how)

    @property
    def rules(self):
        return [view.spec.identity.rule for view in self.views]


def start(ticket, **env):
    """Start a Ticket's command as the companion does. Returns the process and its claim."""
    spool = Spool(os.path.abspath("spool"))
    spool.create()
    spool.issue("1", ticket)
    spool.claim("1", "1")
    claim, notes = Path(spool.claim_path("1", "1")), Path(spool.notes_path("1"))
    notes.unlink(missing_ok=True)
    # Without a cgroup, a job finds its orphans by its id: tests side by side must not share one.
    env = {**os.environ, "SLURM_JOB_ID": str(os.stat(".").st_ino), **env}
    return subprocess.Popen([*ticket.command, claim, notes], env=env, start_new_session=True), claim


def execute(run, view):
    return start(run.ticket(view))[0].wait() == 0


def fail(*_):
    return False


def pretend(_, view):
    for path in view.spec.outputs:
        Path(path).write_text("new")
    return True


def touch(*names):
    for name in names:
        Path(name).write_text("old")
