"""The real engine among stand-ins that do nothing until a test says so."""

from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import count
from types import SimpleNamespace

from snakemake_executor_plugin_oomaware import ExecutorSettings
from snakemake_executor_plugin_oomaware.engine.adoption import RunStart
from snakemake_executor_plugin_oomaware.engine.config import ClusterCache, read_config
from snakemake_executor_plugin_oomaware.engine.engine import Engine
from snakemake_executor_plugin_oomaware.engine.messages import Messages
from snakemake_executor_plugin_oomaware.engine.run_files import RunFiles
from snakemake_executor_plugin_oomaware.engine.states import Failed, Succeeded
from snakemake_executor_plugin_oomaware.jobstep.spool import EXIT_OOM, Pulse, Spool, Ticket, Verdict
from snakemake_executor_plugin_oomaware.model.attempts import Identity, SlurmStatus
from snakemake_executor_plugin_oomaware.model.job import Declared, JobSpec, Request, Retries
from snakemake_executor_plugin_oomaware.slurm.client import CommandError
from snakemake_executor_plugin_oomaware.slurm.sbatch import Accepted, Refusal, Trouble
from snakemake_executor_plugin_oomaware.store.chains import Ledger
from snakemake_executor_plugin_oomaware.store.history import read_records
from tests.unit import made_up_history

OOM = {"exit_code": EXIT_OOM, "oom": "the counter"}


def spec(outputs, rule="work", mem_mb=300, **definitions):
    """Each letter is an output, and more than one make a group."""
    return JobSpec(
        Identity(rule, {"name": outputs}),
        dict.fromkeys((1, 2, 3), Declared(Request(node_mem_mb=mem_mb, runtime=1))),
        retries=Retries(2, 2),
        definitions=dict.fromkeys(outputs, "as it was") | definitions,
        outputs=tuple(outputs),
    )


@dataclass
class Job:
    status: SlurmStatus
    spool: Spool
    token: str
    request: Request

    def become(self, state, **changes):
        self.status = replace(self.status, state=state, **changes)


class Stage:
    """SLURM, the companions and Snakemake. None of them does anything until the test says so."""

    def __init__(self, folder):
        self.folder, self.now, self.said = folder, 1000.0, []
        self.jobs, self.cancelled = {}, []
        self.refuses, self.slow, self._unanswered = lambda _: False, False, []
        self._numbers, self._runs = count(1), count(1)

    def begin(self, *, submitted=False, **settings):
        """A new run, or the next controller. An earlier one is as if killed."""
        ledger = Ledger(self.folder / "finished") if submitted else None
        settings = ExecutorSettings(**settings)
        config, hear = read_config(settings, {}, self.folder), self.said.append
        self.files = RunFiles(f"{next(self._runs):06}", self.folder, self.folder, settings, hear)
        messages = Messages(SimpleNamespace(info=hear, warning=hear), quiet=True)
        clusters = ClusterCache(config, self, hear)
        self.engine = Engine(
            *(config, self.files, clusters, self, self, messages, lambda: self.now),
            lambda job, plan: Ticket([*job.spec.outputs], "", {}, plan.request.node_mem_mb),
            start=RunStart(self.now, ledger=ledger),
            latency_wait=0,
        )

    def remember(self, rule, *, seconds):
        """An earlier run has seen how long the rule's jobs take."""
        sizes = {"asked_mb": 300, "mem_mb": 300, "wall_s": seconds}
        records = [made_up_history.attempt(rule, str(n), **sizes) for n in range(5)]
        made_up_history.store(self.folder, records)

    def add(self, *specs):
        return [self.engine.add(each) for each in specs]

    def wait(self, seconds=3):
        for _ in range(seconds):
            self.now += 1
            for event in self.engine.step():
                if isinstance(event, Succeeded):
                    self.engine.accepted(event.job)
                elif isinstance(event, Failed):
                    self.said.append(event.message)

    def wait_until(self, condition):
        assert any(self.wait(1) or condition() for _ in range(100))

    def records(self):
        records = read_records(self.folder / ".snakemake/oomaware/history")
        return [record for record in records if record.run_id != made_up_history.RUN]

    def outcomes(self):
        return [(record.job.wildcards["name"], record.outcome) for record in self.records()]

    def claim(self, slurm_id, member=None):
        """Start the job, or that member of a pack. Return the token of what runs."""
        job = self.jobs[slurm_id]
        job.become("RUNNING")
        assert job.spool.claim(job.token, slurm_id)
        token = job.token if member is None else job.spool.pack_members(job.token)[member]
        assert job.spool.claim(token, slurm_id)
        job.spool.write_pulse(token, self._pulse(job))
        return token

    def finish(self, slurm_id, member=None, *, release=True, **verdict):
        job, token = self.jobs[slurm_id], self.claim(slurm_id, member)
        verdict = {"exit_code": 0, "conclusive": True, "kernel_quiet": True} | verdict
        if release:
            job.spool.release(token, slurm_id)
        job.spool.write_verdict(token, Verdict(self._pulse(job), **verdict))
        if member is None:
            job.become("FAILED" if verdict["exit_code"] else "COMPLETED")

    def answer(self):
        self.slow = False
        for future, result in self._unanswered:
            future.set_result(result)

    def _pulse(self, job):
        pulse = Pulse(
            job.status.slurm_id, restart=job.status.restarts, mem_mb=job.request.node_mem_mb
        )
        return pulse._replace(
            started=self.now - 1, heard=self.now, peak_mb=job.request.node_mem_mb - 50
        )

    # What the engine calls.

    def start(self, call):
        future, result = Future(), call()
        if self.slow and isinstance(result, Accepted):
            self._unanswered.append((future, result))
        else:
            future.set_result(result)
        return future

    def run(self, argv):
        raise CommandError(argv[0], "this cluster keeps its limits to itself")

    def submit(self, submission, spool):
        if self.refuses(submission.request):
            return Refusal(Trouble.PERMANENT, "Not on this site")
        number = str(next(self._numbers))
        for index, token in enumerate(submission.tokens):
            slurm_id = number + f"_{index}" * (len(submission.tokens) > 1)
            status = SlurmStatus(slurm_id, "PENDING", name=submission.name)
            self.jobs[slurm_id] = Job(status, Spool(spool), token, submission.request)
        return Accepted(number)

    def queue(self, _):
        return [job.status for job in self.jobs.values()]

    def accounting(self, *_):
        return []

    def cancel(self, ids, _):
        self.cancelled += ids
        for slurm_id in self.jobs.keys() & ids:
            self.jobs[slurm_id].become("CANCELLED")
