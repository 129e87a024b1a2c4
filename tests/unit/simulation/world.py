"""SLURM, its nodes and the companions on them. It knows what really ran, and checks promises."""

from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from snakemake_executor_plugin_oomaware.jobstep.spool import EXIT_OOM, Pulse, Spool, Verdict
from snakemake_executor_plugin_oomaware.model.attempts import SlurmStatus
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.slurm.client import CommandError
from snakemake_executor_plugin_oomaware.slurm.sbatch import Accepted, Refusal, Trouble

FAULTS_END_S = 400
_PULSE_S = 24  # at most 30 s apart, given the world's longest stride
_STRIDE_S = 6
_EXIT_CODES = {"success": 0, "failure": 1, "oom": EXIT_OOM, "terminated": 1}


class Killed(BaseException):
    """kill -9 of the controlling Snakemake."""


class Call(Future):
    """A command under way. The world goes on while someone waits for it."""

    def __init__(self, world):
        super().__init__()
        self._world = world

    def result(self, timeout=None):
        while not self.done():
            self._world.pass_time(1)
        return super().result()


@dataclass(eq=False)
class Work:
    """One run of a rule's command."""

    output: str
    definition: str
    token: str
    pulse: Pulse
    fate: str
    ends: float
    done: bool = False


@dataclass(eq=False)
class Job:
    id: str
    name: str
    spool: Spool
    token: str
    starts: float
    disk_full: bool
    request: Request
    state: str = "PENDING"
    reason: str = ""
    restarts: int = 0
    exit_code: int | None = 0
    ended: float | None = None
    work: Work | None = None
    pack_since: float | None = None  # when it started, if it is a running pack
    idle_since: float = 0.0
    failed: set = field(default_factory=set)  # outputs
    rules: set = field(default_factory=set)  # of the jobs that it has run
    next_state: str = ""  # after COMPLETING

    def status(self):
        return SlurmStatus(
            *(self.id, self.state, self.reason, self.exit_code),
            restarts=self.restarts,
            name=self.name,
        )


@dataclass
class World:
    random: object
    now: float = 1.0
    faults_end: float = FAULTS_END_S
    ran_out: set = field(default_factory=set)  # the ids of jobs that did
    jobs: list = field(default_factory=list)
    latest: dict = field(default_factory=dict)  # the last Work on each output
    seen: Counter = field(default_factory=Counter)
    story: list = field(default_factory=list)

    def __post_init__(self):
        choose = self.random.choice
        self.settings = {"status_command": choose(("sacct", "sacct", "squeue"))}
        self.settings |= {"pack": choose((None, "10m", "30m")), "scouts": choose((0, 0, 1))}
        self.settings |= {"learn": choose(("raise", "raise", "fit")), "scout_wait": "2h"}
        self._need_mb = choose((100, 200, 500))
        self._min_job_age, self._accounting_lag = choose((2, 300)), choose((0, 0, 100))
        self._max_submit, self._max_array = choose((2, 99, 99)), choose((1, 2, 99, 99))
        self._full = choose((Trouble.TOO_MANY, Trouble.UNKNOWN))
        self._requeues_failures = choose((False, False, False, True))
        self._roughness = choose((0.3, 1, 3))
        self._down_until = {"slurmctld": 0, "slurmdbd": 0}
        # With steps of up to 6 s, a pack must mostly wait longer than a real one to get a job.
        self._linger_s = 20 if self.settings["pack"] == "30m" else 3
        self._later = []
        self._last_id = 0

    def note(self, event, detail=""):
        self.seen[event] += 1
        self.story.append(f"{self.now:7.1f} {event} {detail}")

    def fault(self, name, chance, detail=""):
        if self.now < self.faults_end and self.random.random() < chance * self._roughness:
            self.note(name, detail)
            return True
        return False

    def pass_time(self, seconds):
        while seconds > 0:
            stride = min(seconds, _STRIDE_S)
            self.now, seconds = self.now + stride, seconds - stride
            for daemon in self._down_until:
                if self.fault(f"{daemon} down", 0.003 * stride):
                    self._down_until[daemon] = self.now + self.random.choice((5, 40, 200))
            for due in [each for each in self._later if each[0] <= self.now]:
                self._later.remove(due)
                due[1]()
            for job in self.jobs:
                self._disturb(job, stride)
                self._advance(job)

    def drain(self):
        """Whatever is still queued after the run must do nothing when it starts."""
        before = dict(self.latest)
        assert all(work.done for work in before.values()), "an orphan is running"
        self.now = max(self.now, FAULTS_END_S)
        for _ in range(3):
            self.now += 200
            self.pass_time(1)
        assert self.latest == before, "an orphan started after the run"

    # What the code under test calls.

    def start(self, command):
        """The world goes on while a request is under way, and again while its answer is."""
        call = Call(self)

        def arrive():
            try:
                answer = command()
            except CommandError as error:
                self._after(self._delay(), lambda failure=error: call.set_exception(failure))
            else:
                self._after(self._delay(), lambda: call.set_result(answer))

        if self.fault("kill -9", 0.005):
            raise Killed
        self._after(self._delay(), arrive)
        return call

    def test_only(self, _):
        return (trouble := self._refusal(1)) and Refusal(trouble, trouble.name)

    def run(self, argv):
        raise CommandError(argv[0], "this cluster keeps its limits to itself")

    def submit(self, submission, spool):
        if refusal := self._refusal(len(submission.tokens)):
            return Refusal(refusal, refusal.name)
        if self.fault("sbatch: late arrival", 0.04):
            self._after(self.random.choice((5, 20, 90)), lambda: self._enter(submission, spool))
            return Refusal(Trouble.UNCERTAIN, "timed out")
        if self.fault("sbatch: sent twice", 0.04):
            self._enter(submission, spool)
        slurm_id = self._enter(submission, spool)
        if self.fault("sbatch: reply lost", 0.08):
            return Refusal(Trouble.UNCERTAIN, "timed out")
        if self.fault("sbatch: accepted but says no", 0.04):
            return Refusal(Trouble.TRANSIENT, "busy")
        return Accepted(slurm_id)

    def queue(self, _):
        self._reach("slurmctld")
        kept = (j for j in self.jobs if not j.ended or self.now < j.ended + self._min_job_age)
        rows = [job.status() for job in kept]
        if self.fault("unknown state", 0.03):
            rows = [SlurmStatus(row.slurm_id, "?", exit_code=0, name=row.name) for row in rows]
        return rows

    def accounting(self, ids, *_):
        self._reach("slurmdbd")
        arrays = {each.partition("_")[0] for each in ids}
        return [
            job.status()
            if job.ended and self.now >= job.ended + self._accounting_lag
            else SlurmStatus(job.id, "RUNNING", exit_code=0)
            for job in self.jobs
            if job.id.partition("_")[0] in arrays
        ]

    def cancel(self, ids, _):
        self._reach("slurmctld")
        for job in [job for job in self.jobs if job.id in ids]:
            self._stop(job, "CANCELLED")

    def cancel_named(self, name, _):
        self.cancel({job.id for job in self.jobs if job.name == name}, None)

    # The controller.

    def _delay(self):
        return self.random.choice((0, 0, 0.2, 0.2, 2, 12))

    def _reach(self, daemon):
        if self.now < self._down_until[daemon]:
            raise CommandError(daemon, "is down")

    def _refusal(self, tasks):
        if self.now < self._down_until["slurmctld"]:
            return self.random.choice((Trouble.TRANSIENT, Trouble.UNCERTAIN))
        if tasks > self._max_array:
            return Trouble.BAD_ARRAY
        if (
            tasks + sum(not (job.ended or job.reason or job.restarts) for job in self.jobs)
            > self._max_submit
        ):
            return self._full
        return Trouble.PERMANENT if self.fault("sbatch: refused for good", 0.02) else None

    def _enter(self, submission, spool):
        self._last_id += 1
        for index, token in enumerate(submission.tokens):
            slurm_id = f"{self._last_id}" + f"_{index}" * (len(submission.tokens) > 1)
            starts = self.now + self.random.choice((0, 1, 10, 100))
            disk_full = self.fault("disk full", 0.08, slurm_id)
            request = submission.request
            job = Job(slurm_id, submission.name, Spool(spool), token, starts, disk_full, request)
            if self.fault("pends for ever", 0.02, slurm_id):
                job.reason = "DependencyNeverSatisfied"
            self.jobs.append(job)
            self.note("queued", f"{slurm_id} {job.name} token {token}")
        return str(self._last_id)

    def _after(self, seconds, action):
        self._later.append((self.now + seconds, action))

    def _disturb(self, job, seconds):
        def strikes(name):
            return self.fault(name, 0.002 * seconds, job.id)

        if job.state == "PENDING" and strikes("scancel while pending"):
            self._stop(job, "CANCELLED")
        elif job.state == "FAILED" and self.now < job.ended + self._min_job_age:
            if not job.disk_full and strikes("requeued after its end"):
                self._settle(job, "PENDING")
        elif job.state == "RUNNING" and job.work:
            for name in ("CANCELLED", "TIMEOUT", "PREEMPTED", "PENDING"):
                if strikes("requeued" if name == "PENDING" else name.lower()):
                    return self._stop(job, name)
            if strikes("node dies"):
                job.work.fate, job.work.done, job.work = "died", True, None
                job.pack_since = None
                self._settle(job, self.random.choice(("NODE_FAIL", "PENDING")))
            elif not job.disk_full and strikes("node is cut off, and runs on"):
                self._settle(job, "NODE_FAIL")
        return None

    def _stop(self, job, state):
        if job.state == "COMPLETING":
            job.next_state = state
        elif job.work and not job.ended:
            job.state, job.next_state = "COMPLETING", state
            job.work.fate, job.work.ends = "terminated", self.now + self.random.choice((0, 30, 70))
        elif job.state == "PENDING" and "_" in job.id and not job.restarts:
            # As on 22.05 and 24.11: such a task leaves no record of its own.
            self.jobs = [other for other in self.jobs if other is not job]
            job.state = "GONE"
        elif not job.ended:
            if job.pack_since:
                self._end_pack(job, 1, terminated=True)
            self._settle(job, state)

    def _settle(self, job, state):
        if state == "FAILED" and self._requeues_failures and not job.disk_full:
            self.note("failure requeued", job.id)
            state = "PENDING"
        job.state, job.ended = state, self.now
        if state == "PENDING":
            job.restarts, job.ended = job.restarts + 1, None
            job.starts = self.now + self.random.choice((1, 120))

    # The nodes.

    def _advance(self, job):
        if job.state == "PENDING" and not job.reason and self.now >= job.starts:
            self._start(job)
        if job.work and self.now >= job.work.ends:
            self._finish(job)
        elif job.work and self.now >= job.work.pulse.heard + _PULSE_S:
            self._write_pulse(job)
        if job.pack_since and not job.work:
            self._go_on_with_pack(job)

    def _start(self, job):
        ticket = job.spool.claim(job.token, job.id)
        if ticket is None:
            job.exit_code = 1
            self._settle(job, "FAILED")
        elif not ticket.command:
            self.note("pack started", job.id)
            job.state, job.pack_since, job.idle_since = "RUNNING", self.now, self.now
        else:
            job.state = "RUNNING"
            self._start_work(job, job.token, ticket)

    def _go_on_with_pack(self, job):
        left_s = job.pack_since + 60 * job.request.runtime - self.now
        waiting = job.spool.unclaimed()
        for token in job.spool.pack_members(job.token):
            if token in waiting and left_s > 0 and (ticket := job.spool.claim(token, job.id)):
                assert ticket.command[0] not in job.failed, "retried where it failed"
                job.rules.add(ticket.launch["rule"])
                self.note("packed with another rule" if len(job.rules) > 1 else "packed")
                return self._start_work(job, token, ticket)
        if self.now >= job.idle_since + self._linger_s:
            self._end_pack(job, 0, conclusive=True)
            self._exit(job)
        return None

    def _start_work(self, job, token, ticket):
        output, definition = ticket.command
        self.note("started", f"{job.id} on {output}")
        assert output not in self.latest or self.latest[output].done, "two live copies"
        mem_mb, asked = job.request.node_mem_mb, ticket.launch
        assert ticket.mem_mb == mem_mb, "the rule does not see its grant"
        assert asked["mem_mb"] <= mem_mb <= 1.25 * asked["mem_mb"], "the wrong size"
        assert asked["account"] == job.request.account, "the wrong account"
        if mem_mb > asked["mem_mb"]:
            self.note("in a larger pack")
        fate = self.random.choice(("success", "success", "success", "failure", "oom"))
        if mem_mb < self._need_mb:
            fate = "oom"
        ends = self.now + self.random.choice((0, 3, 20, 150))
        pulse = Pulse(job.id, restart=job.restarts, started=self.now, mem_mb=mem_mb)
        pulse = pulse._replace(peak_mb=min(mem_mb, self._need_mb))
        job.work = self.latest[output] = Work(output, definition, token, pulse, fate, ends)
        self._write_pulse(job)

    def _write_pulse(self, job):
        job.work.pulse = job.work.pulse._replace(heard=self.now)
        if not job.disk_full:
            job.spool.write_pulse(job.work.token, job.work.pulse)

    def _finish(self, job):
        work, job.work = job.work, None
        work.done, job.exit_code = True, _EXIT_CODES[work.fate]
        if work.fate == "oom":
            self.ran_out.add(job.id)
        self.note("finished", f"{job.id} {work.fate}")
        certain = ("success", "oom", "failure") if job.pack_since else ("success", "oom")
        verdict = Verdict(
            *(work.pulse._replace(heard=self.now), job.exit_code),
            oom="the counter" if work.fate == "oom" else "",
            terminated=work.fate == "terminated",
            conclusive=work.fate in certain and self.random.random() < 0.8,
        )
        if not verdict.terminated:
            job.spool.release(work.token, job.id)
            job.failed |= {work.output} if job.exit_code else set()
        self._write_verdict(job, work.token, verdict)
        if job.pack_since and verdict.conclusive and not verdict.oom and not job.disk_full:
            job.idle_since = self.now
            return
        if job.pack_since:
            self._end_pack(
                job, job.exit_code, terminated=verdict.terminated, conclusive=verdict.conclusive
            )
        self._exit(job)

    def _end_pack(self, job, exit_code, **how):
        pulse = Pulse(job.id, restart=job.restarts, started=job.pack_since, heard=self.now)
        job.pack_since, job.exit_code = None, exit_code
        job.spool.release(job.token, job.id)
        self._write_verdict(job, job.token, Verdict(pulse, exit_code, **how))

    def _exit(self, job):
        if job.state == "COMPLETING":
            self._settle(job, job.next_state)
        elif not job.ended and self.fault("requeued as it finishes", 0.02, job.id):
            self._settle(job, "PENDING")
        elif not job.ended:
            self._settle(job, "FAILED" if job.exit_code else "COMPLETED")

    def _write_verdict(self, job, token, verdict):
        def write():
            with suppress(FileNotFoundError):  # its run has ended and tidied up
                job.spool.write_verdict(token, verdict)

        if job.disk_full:
            return
        if self.fault("Verdict late", 0.1, job.id):
            self._after(self.random.choice((3, 20, 200)), write)
        elif self.fault("Verdict half written", 0.05, job.id):
            name = f"{token}.{verdict.pulse.restart}"
            with suppress(FileNotFoundError):
                Path(job.spool.folder, "verdicts", name).write_text('{"exit_code": 0, "pul')
            self._after(self.random.choice((3, 200)), write)
        else:
            write()
