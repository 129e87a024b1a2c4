"""Snakemake's part in a run: it hands jobs to the real engine, and checks what it is told."""

from types import SimpleNamespace

from snakemake_executor_plugin_oomaware import ExecutorSettings
from snakemake_executor_plugin_oomaware.engine.adoption import RunStart
from snakemake_executor_plugin_oomaware.engine.config import ClusterCache, read_config
from snakemake_executor_plugin_oomaware.engine.engine import Engine
from snakemake_executor_plugin_oomaware.engine.messages import Messages
from snakemake_executor_plugin_oomaware.engine.run_files import RunFiles
from snakemake_executor_plugin_oomaware.engine.states import Failed, JobState, Succeeded
from snakemake_executor_plugin_oomaware.jobstep.spool import Ticket
from snakemake_executor_plugin_oomaware.model.attempts import Cause, Identity
from snakemake_executor_plugin_oomaware.model.job import Declared, JobSpec, Request, Retries
from snakemake_executor_plugin_oomaware.store.history import read_records

_RETRIES = 2
_TELLING = {
    "adopts": "adopted",
    "Resubmitting it": "free retry",
    "instead of": "resized",
    "its pack reached": "cut off",
}


# With packs, the outputs take turns among these. The first three can share a pack of 300 MB.
_RULES = {
    "work": Request(node_mem_mb=300, runtime=2),
    "smaller": Request(node_mem_mb=250, runtime=5),
    "untimed": Request(node_mem_mb=300),
    "elsewhere": Request(node_mem_mb=300, runtime=2, account="other"),
}


def spec(output, definition, *, mixed):
    """If `mixed`, the jobs are of several rules, and each from the fifth on needs an earlier."""
    number = int(output.removeprefix("out"))
    rule = list(_RULES)[(0, 0, 1, 2, 0, 2, 3, 1)[number % 8] if mixed else 0]
    return JobSpec(
        Identity(rule, {"name": output}),
        dict.fromkeys(range(1, _RETRIES + 2), Declared(_RULES[rule])),
        retries=Retries(_RETRIES, _RETRIES),
        definitions={output: definition},
        inputs={f"out{number - 4}": 0.0} if mixed and number >= 4 else {},
        outputs=(output,),
    )


def ticket(job, plan):
    [(output, definition)] = job.spec.definitions.items()
    asked = {"rule": job.spec.identity.rule, "account": plan.request.account}
    asked["mem_mb"] = job.plan.request.node_mem_mb
    return Ticket([output, definition], "", asked, plan.request.node_mem_mb)


class Controller:
    """`wanted` maps each output to its definition, and loses it once that job is over."""

    def __init__(self, world, folder, wanted):
        self._world, self._folder, self._wanted = world, folder, wanted
        world.note("run")
        settings = ExecutorSettings(**world.settings)
        config = read_config(settings, {}, folder)
        self._said = []
        logger = SimpleNamespace(info=self._hear, warning=self._hear)
        messages = Messages(logger, quiet=True)
        self._files = RunFiles(f"{world.seen['run']:06}", folder, folder, settings, self._hear)
        clusters = ClusterCache(config, world, self._hear)
        self._engine = Engine(
            *(config, self._files, clusters, world, world, messages, lambda: world.now, ticket),
            start=RunStart(world.now),
            latency_wait=0,
        )
        self._engine.earlier.want(wanted)
        self._ready = dict.fromkeys(wanted)  # by output: the job, if this is a retry
        self._slots = world.random.choice((2, 3, 99, 99))  # --jobs

    def step(self):
        random = self._world.random
        while (ready := self._with_inputs()) and self._has_a_slot() and random.random() < 0.8:
            output = random.choice(ready)
            if job := self._ready.pop(output):
                self._engine.retry(job)
            else:
                self._engine.add(self._spec(output))
        self._handle(self._engine.step())

    def interrupt(self):
        self._handle(self._engine.stop(cancel=True))
        self._files.close()
        if not any("Could not cancel" in line for line in self._said):
            for job in self._world.jobs:
                ours = job.spool.folder == self._files.journal.spool.folder
                left = ours and job.state == "RUNNING" and job.work
                assert not left, f"Ctrl-C left an orphan, job {job.id}"

    def finish(self):
        deadline = self._world.now + 6
        while self._engine.settle() and self._world.now < deadline:
            self._world.pass_time(1)
            self._handle(self._engine.step())
        self._handle(self._engine.stop(cancel=False))
        assert not self._files.journal.open_entries(), "an attempt has no outcome"
        self._files.close()
        ends = set()
        for record in read_records(self._folder / ".snakemake/oomaware/history"):
            self._world.note(f"outcome: {record.outcome}", record.slurm_id)
            if record.outcome == Cause.OOM:
                assert record.slurm_id in self._world.ran_out, "out of memory without proof"
            last = record.outcome not in (Cause.PREEMPTED, Cause.NODE_FAIL)
            if last and record.slurm_id and "rejected" not in record.evidence:
                end = (record.slurm_id, str(record.job))
                assert end not in ends, f"two outcomes for {end}"
                ends.add(end)

    def _spec(self, output):
        return spec(output, self._wanted[output], mixed=bool(self._world.settings["pack"]))

    def _with_inputs(self):
        return [
            each for each in self._ready if self._wanted.keys().isdisjoint(self._spec(each).inputs)
        ]

    def _has_a_slot(self):
        return len(self._wanted) - len(self._ready) < self._slots

    def _hear(self, line):
        self._said.append(line)
        self._world.story.append(f"        {line}")
        for words, event in _TELLING.items():
            if words in line:
                self._world.note(event)

    def _handle(self, events):
        for event in events:
            job = event.job
            [(output, definition)] = job.spec.definitions.items()
            work = self._world.latest.get(output)
            if isinstance(event, Succeeded):
                truth = work and work.done and (work.fate, work.definition)
                assert truth == ("success", definition), "success without proof"
                if self._world.fault("success rejected", 0.03):
                    self._engine.rejected(job)
                    self._failed(job, output)
                else:
                    self._engine.accepted(job)
                    del self._wanted[output]
            elif isinstance(event, Failed):
                assert work is None or work.done, f"{output} failed while its command runs"
                self._failed(job, output)

    def _failed(self, job, output):
        if job.state is JobState.RETRYING:
            assert job.plan.attempt <= _RETRIES + 1, "more attempts than retries allow"
            self._ready[output] = job
        else:
            del self._wanted[output]
