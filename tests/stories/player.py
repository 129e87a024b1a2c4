"""Plays a story on SLURM, and with the local executor.

No step waits for a time. Each job stops at a gate, which says how often the job may end. On SLURM,
a gate opens only once the current Snakemake has submitted or adopted the job, so a job that must be
cancelled never gets through. Locally, a job fails at a shut gate without doing anything, so a run
with --keep-going does exactly the work that SLURM had finished by the end of a gap.
"""

import json
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.lab import Cluster, Project, wait_until
from tests.stories import workflow
from tests.stories.story import NEVER, Gap, Story
from tests.stories.workflow import Edit, Job

PATIENCE_S = 240
LOCAL = ("--cores=4", "--force-use-threads")
SLURM = ("--executor=oomaware", "--jobs=16", "--oomaware-init-seconds-before-status-checks=2")
# A submitted or adopted job is known by its log's folder: rule_r1/a, or group_r1.a_r1_r2.
ANNOUNCED = re.compile(r"SLURM jobid ([\d_]+).*\(log: .*/(?:rule|group)_([^_\n]+)\w*/[^/\n]*\)")


class Event(NamedTuple):
    what: str  # began, succeeded, failed, stopped (at a shut gate) or handled
    name: str  # of the job or handler
    slurm_id: str
    result: str = ""


@dataclass(frozen=True)
class End:
    code: int
    files: dict[str, str]
    events: list[Event]
    wanted: list[str]  # the jobs of a following dry run
    remembered: list[str]  # the outputs that Snakemake would make again after an edit of the config


class Player:
    """What both ways of playing share: a project, its gates and its events."""

    def __init__(self, cluster: Cluster, story: Story) -> None:
        self.story, self.project = story, Project(cluster)
        self.args = (*workflow.targets(story.rules), "--keep-going")
        # Outside the project, where no cache of a file system can delay a gate.
        self.folder = Path(tempfile.mkdtemp(prefix="story-", dir=cluster.machine.share))
        self.folder.chmod(0o755)
        self.project.env["STORY"] = str(self.folder)
        (self.folder / "gates").mkdir(mode=0o755)
        (self.folder / "events").touch()
        (self.folder / "events").chmod(0o666)
        self._written: dict[str, str] = {}
        self._earlier_events = 0
        self._earlier_ends: Counter[Job] = Counter()

    def begin(self) -> list[str]:
        """Set the scene. Return the further options of the first run."""
        self.write([])
        if self.story.again:
            self._write_config("old" if self.story.forced else "first")
            self.set_gates(self.all_open())
            self.snakemake(*LOCAL)
            self._earlier_ends, self._earlier_events = self.ends(), len(self.events())
            self._write_config("old")
        self.set_gates(dict.fromkeys(self.story.jobs, 0))
        return ["--forceall"] * self.story.forced

    def edit(self, gap: Gap) -> list[str]:
        """Make the edit that belongs in this gap. Return the rules to force."""
        edit = self.story.edit
        if not edit or gap is not self.story.gaps[-1]:
            return []
        self.write([edit])
        return [edit.rule] if edit.what == "tool" else []

    def end(self, code: int) -> End:
        paths = sorted(self.project.path.glob("out/*"))
        files = {path.name: path.read_text() for path in paths}
        dry_run = self.project.run("snakemake", *self.args, "--dry-run", ok=None)
        wanted = re.findall(r"^(?:local)?(?:rule|checkpoint) (\w+):", dry_run.output, re.MULTILINE)
        self._write_config("last")
        changed = self.project.run("snakemake", *self.args, "--list-changes=params", ok=None)
        remembered = re.findall(r"^out/\S+$", changed.stdout, re.MULTILINE)
        errors = [result.output for result in (dry_run, changed) if result.code]
        return End(code, files, self.events(), sorted(wanted) + errors, sorted(remembered))

    def close(self) -> None:
        self.project.close()
        shutil.rmtree(self.folder)

    def snakemake(self, *options: str) -> int:
        return self.project.run("snakemake", *self.args, *options, ok=None, timeout=PATIENCE_S).code

    def write(self, edits: list[Edit]) -> None:
        for name, text in workflow.files(self.story.rules, edits).items():
            if self._written.get(name) != text:
                self.project.write(name, text)
                self._written[name] = text

    def all_open(self) -> Counter[Job]:
        return Counter(dict.fromkeys(self.story.jobs, NEVER))

    def set_gates(self, ends: Mapping[Job, int]) -> None:
        draft = self.folder / "draft"
        for job, count in ends.items():
            draft.write_text(f"{self._earlier_ends[job] + count}\n")
            draft.chmod(0o644)
            draft.replace(self.folder / "gates" / job.name)

    def events(self) -> list[Event]:
        lines = (self.folder / "events").read_text().split("\n")[self._earlier_events : -1]
        return [Event(*line.split(" ", 3)) for line in lines]

    def count(self, *what: str) -> Counter[Job]:
        jobs = {job.name: job for job in self.story.jobs}
        return Counter(jobs[event.name] for event in self.events() if event.what in what)

    def ends(self) -> Counter[Job]:
        return self.count("succeeded", "failed")

    def _write_config(self, value: str) -> None:
        config = {rule.name: value for rule in self.story.rules}
        self.project.write("config.yaml", json.dumps(config))


class LocalPlayer(Player):
    def play(self) -> End:
        (self.folder / "local").touch()
        options = self.begin()
        for gap in () if self.story.is_one_run else self.story.gaps:
            self.set_gates(gap.after)
            self.snakemake(*LOCAL, *options)
            options = _forcerun([*self._forgotten(), *self.edit(gap)])
        self.set_gates(self.all_open())
        return self.end(self.snakemake(*LOCAL, *options))

    def _forgotten(self) -> list[str]:
        """The outputs to force, where a shut gate leaves no sign that a job is still to run.

        An update() output is restored with a new date. A temp() output is made only on demand, so
        the files that are made from it are forced instead.
        """
        latest = {event.name: event.what for event in self.events()}

        def lacks_temp(job: Job) -> bool:
            temps = [parent for parent in job.parents if parent.rule.kind == "temp"]
            return any(latest.get(temp.name) == "stopped" or lacks_temp(temp) for temp in temps)

        return [
            f"out/{job.name}"
            for job in self.story.jobs
            if (job.rule.kind == "update" and latest.get(job.name) in ("stopped", "failed"))
            or (job.rule.kind not in ("temp", "no output") and lacks_temp(job))
        ]


class SlurmPlayer(Player, ABC):
    """Subclasses start Snakemake, take it away, and bring the next one."""

    def __init__(self, cluster: Cluster, story: Story) -> None:
        super().__init__(cluster, story)
        self._log_start = 0  # of the current Snakemake
        self._released: set[str] = set()

    @abstractmethod
    def start(self, options: list[str]) -> None: ...

    @abstractmethod
    def interrupt(self) -> None: ...

    @abstractmethod
    def resume(self, options: list[str]) -> None: ...

    @abstractmethod
    def log(self) -> str:
        """That of all Snakemakes so far."""

    @abstractmethod
    def exit_code(self) -> int | None:
        """None while the run goes on."""

    def play(self) -> End:
        self.start(self.begin())
        for gap in self.story.gaps:
            self._play_gap(gap)
            self._log_start = len(self.log())
            self.set_gates(dict.fromkeys(self.story.jobs, 0))
            self.resume(_forcerun(self.edit(gap)))
        self._let_run(self.all_open(), lambda: self.exit_code() is not None, "the run to end")
        code = self.exit_code()
        assert code is not None
        self.project.settled_jobs()
        return self.end(code)

    def queue(self, *options: str) -> list[str]:
        return self.project.run("squeue", "--noheader", *options).stdout.split()

    def _play_gap(self, gap: Gap) -> None:
        def is_reached() -> bool:
            assert self.exit_code() is None, "The run ended before the next gap."
            return self.ends() >= gap.before and self._are_out(gap.live)

        self._let_run(gap.before, is_reached, "the jobs before the gap")
        self.interrupt()
        self._let_run(gap.after, lambda: self.ends() >= gap.after, "the jobs in the gap")
        wait_until(self._spent_jobs_are_gone, PATIENCE_S, "their ends")

    def _spent_jobs_are_gone(self) -> bool:
        """A pack is not spent while it runs a further job."""
        latest = {event.slurm_id: event.what for event in self.events()}
        spent = {slurm_id for slurm_id, what in latest.items() if what in ("succeeded", "failed")}
        return spent.isdisjoint(self.queue("--format=%A %i"))

    def _are_out(self, jobs: Iterable[Job]) -> bool:
        """Whether all are submitted, and at their gates unless they wait for SLURM or a group."""
        announced, at_gate = self._announced(), self.count("began") - self.ends()

        def is_out(job: Job) -> bool:
            slurm_id = announced.get(job.submitted_as)
            # A released id belongs to a failed attempt, whose retry is still to be submitted.
            waits = job.rule.on_hold or job.name != job.submitted_as
            return bool(slurm_id and (at_gate[job] or (waits and slurm_id not in self._released)))

        return all(map(is_out, jobs))

    def _let_run(self, ends: Counter[Job], until: Callable[[], bool], what: str) -> None:
        def step() -> bool:
            announced, ended = self._announced(), self.ends()
            for job in ends:
                slurm_id = announced.get(job.submitted_as)
                if slurm_id or job.rule.kind == "local":
                    self.set_gates({job: ends[job]})
                is_due = job.rule.on_hold and ended[job] < ends[job]
                if slurm_id and is_due and slurm_id not in self._released:
                    self.project.run("scontrol", "release", slurm_id, ok=None)
                    self._released.add(slurm_id)
            return until()

        wait_until(step, PATIENCE_S, what)

    def _announced(self) -> dict[str, str]:
        """The latest SLURM id of each job that the current Snakemake has submitted or adopted."""
        found = ANNOUNCED.findall(self.log()[self._log_start :])
        return {folder.replace("/", "."): slurm_id for slurm_id, folder in found}


class KillPlayer(SlurmPlayer):
    _earlier_logs = ""

    def start(self, options: list[str]) -> None:
        options = [*SLURM, *self.story.options, *options]
        self._process = self.project.popen("snakemake", *self.args, *options)

    def interrupt(self) -> None:
        self._process.kill()
        self._process.wait()

    def resume(self, options: list[str]) -> None:
        self._earlier_logs = self.log()
        self.project.run("snakemake", "--unlock")
        self.start(["--rerun-incomplete", *options])

    def log(self) -> str:
        return self._earlier_logs + self._process.output

    def exit_code(self) -> int | None:
        return None if self._process.running else self._process.wait().code


class SubmitPlayer(SlurmPlayer):
    def start(self, options: list[str]) -> None:
        options = [*self.args, *SLURM, *self.story.options, *options]
        said = self.project.run("oomaware", "submit", "--mem=1000", "--", *options).stdout
        self._log = self.project.path / re.findall(r"Its log: (.*)", said)[0]

    def interrupt(self) -> None:
        controller, self._successor = re.findall(r"job (\d+)\).* successor, job (\d+)", self.log())[
            -1
        ]
        self.project.run("scontrol", "uhold", self._successor)
        self.project.run("scancel", "--batch", "--signal=USR1", controller)
        wait_until(lambda: controller not in self.queue("--format=%A"), PATIENCE_S, "the hand-over")

    def resume(self, options: list[str]) -> None:
        self.project.run("scontrol", "release", self._successor)

    def log(self) -> str:
        return self._log.read_text() if self._log.exists() else ""

    def exit_code(self) -> int | None:
        last = re.search(r"is the last\. (?:Snakemake exited with code (\d+))?", self.log())
        return int(last[1] or -1) if last else None


def _forcerun(what: list[str]) -> list[str]:
    return ["--forcerun", *what] if what else []
