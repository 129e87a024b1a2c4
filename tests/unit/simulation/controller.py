"""One run of Snakemake, reduced to wanting outputs, retrying, and checking what it is told."""

from types import SimpleNamespace

from snakemake_executor_plugin_oomaware.engine import inquest
from snakemake_executor_plugin_oomaware.engine.heir import Heir, Way
from snakemake_executor_plugin_oomaware.jobstep.spool import Ticket
from snakemake_executor_plugin_oomaware.model.attempts import Cause, Identity
from snakemake_executor_plugin_oomaware.model.request import Request
from snakemake_executor_plugin_oomaware.store import runs
from snakemake_executor_plugin_oomaware.tracking.attempt import Attempt
from snakemake_executor_plugin_oomaware.tracking.inheritance import Inheritance
from snakemake_executor_plugin_oomaware.tracking.moves import Timing
from snakemake_executor_plugin_oomaware.tracking.submitter import Manners, Submitter
from snakemake_executor_plugin_oomaware.tracking.tracker import Tracker

_ATTEMPTS = 3


class Controller:
    """`wanted` maps each output to its definition, and loses it once that job is over."""

    def __init__(self, world, state, wanted):
        self._world, self._state, self._wanted = world, state, wanted
        world.note("run")
        self._journal = runs.Journal(runs.run_dir(state, f"{world.seen['run']:06}"))
        self._journal.spool.create()
        self._tracker = Tracker(
            world, self, Timing(), use_accounting=world.has_accounting, clock=self._now
        )
        self._submitter = Submitter(world, self._journal, self._tracker, self, Manners(), self._now)
        self._heir = Heir(Inheritance(state, self._journal), self._tracker, world.now, self.warn)
        self._heir.watch(wanted)
        self._unstarted = list(wanted)
        self._tries = dict.fromkeys(wanted, 1)
        self._owners = {}
        self._ended = set()

    def step(self):
        self._tracker.step()
        outputs, self._unstarted = self._unstarted, []
        for output in outputs:
            self._start(output)
        self._submitter.step()

    def interrupt(self):
        doomed = [a for a in self._tracker.attempts() if a in self._owners or self._heir.wants(a)]
        running = {a.entry.name for a in doomed if a.entry.slurm_id and a.ticket}
        tokens = {a.entry.token for a in doomed}
        if self._tracker.cancel(doomed):
            return  # it has listed what is left
        for job in self._world.jobs:
            left = job.state == "RUNNING" and job.name in running and job.token in tokens
            assert not left, f"Ctrl-C left job {job.id} running"

    def check_nothing_is_open(self):
        assert not self._journal.open_entries(), "an attempt has no outcome"

    def ended(self, ending):
        attempt = ending.attempt
        assert attempt not in self._ended, "two outcomes for one attempt"
        if ending.requeued:
            return
        self._ended.add(attempt)
        self._submitter.make_room()
        record = None
        if not (ending.never_arrived or attempt.entry.cancelled):
            record = inquest.record_of(ending, inquest.outcome_of(ending, inquest.RuleClues()))
            self._world.note(f"outcome: {record.outcome}", attempt.entry.slurm_id)
        if attempt.ticket is None:
            self._heir.ended(attempt, record)
        output = self._owners.pop(attempt, None)
        if output and record:
            self._conclude(output, record.outcome)
        elif output:
            self._unstarted.append(output)

    def identified(self, attempt):
        pass

    def polled(self, statuses):
        pass

    def warn(self, message):
        pass

    def _now(self):
        return self._world.now

    def _start(self, output):
        definitions = {output: self._wanted[output]}
        view = SimpleNamespace(definitions=definitions, inputs={})
        task = SimpleNamespace(view=view, plan=SimpleNamespace(attempt=self._tries[output]))
        way, old = self._heir.way_for(task)
        if way is Way.WAIT:
            self._unstarted.append(output)
        elif way is Way.ALREADY_DONE:
            self._world.note("already done", output)
            self._conclude(output, Cause.SUCCESS)
        elif way is Way.ADOPT:
            self._world.note("adopted", old.entry.slurm_id)
            self._owners[old] = output
        else:
            entry = runs.JournalEntry(
                *("", Identity("work"), self._tries[output], Request()),
                definitions=definitions,
                outputs=(output,),
                log_dir=str(self._state),
            )
            ticket = Ticket([output, self._wanted[output]], "", {})
            attempt = Attempt(entry, self._journal, lambda: ticket, arrayable=True)
            self._owners[attempt] = output
            self._submitter.add(attempt)

    def _conclude(self, output, cause):
        work = self._world.latest.get(output)
        assert work is None or work.done, f"{cause} for {output} while its command runs"
        if cause == Cause.SUCCESS:
            truth = work and (work.fate, work.definition)
            assert truth == ("success", self._wanted[output]), "success without proof"
        if cause == Cause.OOM:
            assert work and work.fate == "oom", "out of memory without proof"
        if cause in (Cause.SUCCESS, Cause.CANCELLED) or self._tries[output] == _ATTEMPTS:
            del self._wanted[output]
        else:
            self._tries[output] += 1
            self._unstarted.append(output)
