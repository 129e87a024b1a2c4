"""`oomaware doctor`: what this site offers, and what an OOM really does here."""

import argparse
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import get_args

from .. import jobstep
from ..engine.causes import Evidence, diagnose
from ..errors import UsageError
from ..jobstep.spool import Spool, Ticket, Verdict
from ..jobstep.watch import THROTTLED_AFTER_S
from ..model.attempts import Cause, Diagnosis, SlurmStatus
from ..model.cluster import Cluster
from ..model.job import MEMORY_FLOOR_MB, MemoryForm, Request
from ..model.text import one_line
from ..site.limits import limits_in
from ..slurm.answers import ENDED, parse_messages
from ..slurm.client import CommandError, Commands, Slurm
from ..slurm.sbatch import Refusal, Submission
from . import terminal
from .partitions import ask_slurm
from .terminal import Exit, Styled, Subparsers, add_command

_DEFAULT_SAMPLE_S = 30  # SLURM's JobAcctGatherFrequency

_PROBE_TOKEN = "probe"
_LARGEST_PROBE_MB = 16000
_SLEEP_S = 0.2  # between two looks at the probe
_SQUEUE_GAP_S = (1.0, 15.0)  # the least and the most
_LATE_FILES_S = 5.0  # how long to wait for the result file of a probe that has ended
_CANCEL_PATIENCE_S = 10.0
_HANG_S = 20  # how long the probe lingers after its worker was killed
_LOG_LINES = 5

# The hardest case: a worker is killed, and its parent neither ends nor says a word.
_PROBE_PROGRAM = f"""
import os, sys, time
if not os.fork():
    blocks, clock = [], os.open("grew", os.O_CREAT | os.O_WRONLY, 0o600)
    for _ in range(int(sys.argv[1])):
        blocks.append(b"a" * (1 << 20))
        os.pwrite(clock, b"%.3f" % time.time(), 0)
    time.sleep(float(sys.argv[2]))
    os._exit(0)
status = os.wait()[1]
if os.WIFSIGNALED(status):
    time.sleep({_HANG_S})
sys.exit(status != 0)
"""


class Means(Enum):
    """What stops a job that exceeds its memory."""

    CGROUP = auto()
    POLLING = auto()  # OverMemoryKill
    NOTHING = auto()
    UNKNOWN = auto()  # task/cgroup is on, but this host shows no cgroup.conf


@dataclass(frozen=True, slots=True)
class Enforcement:
    means: Means
    poll_s: int = 0  # OverMemoryKill's interval, also where a cgroup comes first
    ram_percent: float = 100.0  # of the request, before the kernel kills
    swap_percent: float | None = 0.0  # on top of that; None: any amount
    kills_whole_step: bool = False
    scheduled: bool = True  # memory is a consumable resource; if not, jobs are given no limit


@dataclass(frozen=True, slots=True)
class Overrun:
    """What the probe asks for, and what it then takes and for how long."""

    request: Request
    take_mb: int
    hold_s: int

    @classmethod
    def against(cls, enforcement: Enforcement, request: Request, granted_mb: int) -> "Overrun":
        allowed = (enforcement.ram_percent + (enforcement.swap_percent or 0)) / 100
        hold_s = 2 * enforcement.poll_s + 3
        request = replace(request, runtime=3 + hold_s // 60)
        return cls(request, round(granted_mb * allowed) + MEMORY_FLOOR_MB, hold_s)


@dataclass(frozen=True, slots=True)
class Finding:
    """What became of the probe."""

    outcome: Diagnosis
    verdict: Verdict | None
    reaction_s: float | None  # from the worker's last allocation to the Verdict
    log: list[str]  # its last lines


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "doctor",
        run,
        summary="say how this cluster enforces memory, and what will be caught",
        description="Show SLURM's version, accounting, memory enforcement and ceilings. "
        "Exits with 1 if memory is not enforced or the probe's OOM is not caught.",
        example="oomaware doctor\noomaware doctor --probe --partition short",
    )
    parser.add_argument(
        "--probe",
        action="store_true",
        help="submit one small job that overruns its limit; run it in a folder that the nodes see",
    )
    parser.add_argument("-p", "--partition", metavar="NAME", help="for the probe")
    parser.add_argument("-A", "--account", metavar="NAME", help="for the probe")
    parser.add_argument(
        "--memory-as", choices=get_args(MemoryForm), help="for the probe, as --oomaware-memory-as"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=300,
        help="cancel the probe after this long, queueing included; default: 300",
    )


def run(args: argparse.Namespace) -> int:
    cluster = ask_slurm()
    enforcement = enforcement_of(cluster)
    _fact("Cluster", f"{cluster.name}, SLURM {cluster.version}")
    _fact("Accounting", _accounting(cluster))
    _fact("Memory", *how_enforced(enforcement))
    _fact("Caught", *what_is_caught(enforcement))
    terminal.say()
    _show_ceilings(cluster)
    terminal.say()
    if args.probe:
        return _probe_and_report(cluster, enforcement, args)
    if enforcement.means is Means.NOTHING:
        return _warn(f"memory is not enforced on this cluster. {_remedy(enforcement)}")
    terminal.say("This is what the configuration says. To try it: oomaware doctor --probe")
    return Exit.OK


def _seconds(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("write a whole number of seconds, above 0")
    return int(text)


def _accounting(cluster: Cluster) -> str:
    if not cluster.has_accounting:
        return "none; squeue and the jobs' own reports stand in"
    try:
        Commands().run(["sacct", "--allocations", "--starttime=now", "--format=JobID"], timeout=20)
    except CommandError as error:
        return f"configured, but not answering ({one_line(error)})"
    return "sacct answers"


def _show_ceilings(cluster: Cluster) -> None:
    rows = []
    for name, partition in cluster.partitions.items():
        if partition.public:
            limits = limits_in(cluster, name, Request())
            label = f"{name} (default)" if name == cluster.default_partition else name
            rows.append([label, str(limits.max_mem_mb or "-"), str(limits.max_runtime or "-")])
    terminal.table(["Partition", "Most mem_mb", "Most runtime"], rows)


def _fact(label: str, *lines: str) -> None:
    for number, line in enumerate(lines):
        terminal.say(Styled(f"{'' if number else label:12}", "bold"), line)


def _warn(message: str) -> int:
    terminal.say(Styled("Warning: ", "red"), message)
    return Exit.NO


# How the site enforces memory, by its configuration.


def enforcement_of(cluster: Cluster) -> Enforcement:
    consumable = cluster.options("SelectTypeParameters")
    if "SelectTypeParameters" in cluster.config and not any("memory" in x for x in consumable):
        return Enforcement(Means.NOTHING, scheduled=False)
    poll_s = _poll_s(cluster) if "overmemorykill" in cluster.options("JobAcctGatherParams") else 0
    has_plugin = bool(cluster.options("TaskPlugin") & {"task/cgroup", "cgroup"})
    ram, swap = ("yes" in cluster.options(f"Constrain{kind}Space") for kind in ("RAM", "Swap"))
    if has_plugin and (ram or swap):
        return Enforcement(
            Means.CGROUP,
            poll_s,
            ram_percent=_percent(cluster, "AllowedRAMSpace") or 100.0,
            swap_percent=_percent(cluster, "AllowedSwapSpace") if swap else None,
            kills_whole_step="oomkillstep" in cluster.options("TaskPluginParam"),
        )
    if poll_s:
        return Enforcement(Means.POLLING, poll_s)
    hidden = has_plugin and "ConstrainRAMSpace" not in cluster.config
    return Enforcement(Means.UNKNOWN if hidden else Means.NOTHING)


def _poll_s(cluster: Cluster) -> int:
    """Seconds between SLURM's memory samples; 0 if it takes none, and so kills nothing."""
    if not cluster.options("JobAcctGatherType") - {"jobacct_gather/none"}:
        return 0
    found = re.search(r"(?:^|task=)(\d+)", cluster.config.get("JobAcctGatherFrequency", ""), re.I)
    return int(found[1]) if found else _DEFAULT_SAMPLE_S


def _percent(cluster: Cluster, key: str) -> float:
    found = re.match(r"\d+(\.\d+)?", cluster.config.get(key, ""))
    return float(found[0]) if found else 0.0


def how_enforced(enforcement: Enforcement) -> Iterator[str]:
    if enforcement.means is Means.NOTHING:
        yield "not enforced"
        if not enforcement.scheduled:
            yield "memory is not a consumable resource (SelectTypeParameters)"
    elif enforcement.means is Means.UNKNOWN:
        yield "perhaps enforced by cgroups: task/cgroup is on, but SLURM shows no cgroup.conf"
    elif enforcement.means is Means.CGROUP:
        yield f"enforced by cgroups, at {enforcement.ram_percent:g}% of the request"
        if enforcement.swap_percent is None:
            yield "swap is not limited: on a node that has some, a job slows down before it dies"
        elif enforcement.swap_percent:
            yield f"a job may swap another {enforcement.swap_percent:g}%"
        if enforcement.kills_whole_step:
            yield "OOMKillStep: on cgroup v2 a kill takes the whole step, even with oom_ignore"
    if enforcement.poll_s:
        yield f"enforced by OverMemoryKill, which looks every {enforcement.poll_s} s"


def what_is_caught(enforcement: Enforcement) -> Iterator[str]:
    if enforcement.means in (Means.CGROUP, Means.UNKNOWN):
        proviso = "if so, " if enforcement.means is Means.UNKNOWN else ""
        yield f"{proviso}any kill within about a second, also one that the rule hides or hangs on"
        if enforcement.ram_percent > 100:
            yield f"on cgroup v2, a job throttled at its request, after {THROTTLED_AFTER_S:g} s"
    elif enforcement.means is Means.POLLING:
        yield f"a step over its limit, within {enforcement.poll_s} s; a shorter spike may pass"
    yield "a tool's own out-of-memory error, where the rule sets oom_patterns"


def _remedy(enforcement: Enforcement) -> str:
    memory = "" if enforcement.scheduled else "CR_Core_Memory or CR_CPU_Memory, and "
    return (
        "Jobs can take more than they asked for, so none is retried larger until a whole node runs "
        f"out. Ask the administrators for {memory}ConstrainRAMSpace=yes."
    )


# The probe: a job that takes more memory than it asked for.


def _probe_and_report(cluster: Cluster, enforcement: Enforcement, args: argparse.Namespace) -> int:
    from ..site.placer import Placer

    placer = Placer(cluster, memory_as=args.memory_as, ignore_limits=True)
    request = placer.shaped(Request(partition=args.partition, account=args.account))
    request = placer.place(request.with_node_mem(MEMORY_FLOOR_MB)).request
    granted_mb = placer.expected_mb(request)
    if not granted_mb or granted_mb > _LARGEST_PROBE_MB:
        raise UsageError(
            f"the probe would get {granted_mb or 'an unknown number of'} MB, which is too much to "
            "overrun on purpose. Try another --memory-as or --partition."
        )
    overrun = Overrun.against(enforcement, request, granted_mb)

    def announce(slurm_id: str) -> None:
        plan = f"asks for {granted_mb} MB and takes {overrun.take_mb} MB"
        terminal.note(f"Waiting for job {slurm_id}, which {plan}.")

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)  # so that the probe cleans up
    return _report(probe(overrun, args.timeout, announce), overrun, enforcement)


def _report(finding: Finding, overrun: Overrun, enforcement: Enforcement) -> int:
    outcome, verdict = finding.outcome, finding.verdict
    if outcome.cause == Cause.OOM:
        _fact("Probe", f"caught as out of memory: {outcome.evidence}")
        if verdict and verdict.oom and finding.reaction_s is not None:
            _fact("", f"its work was ended {finding.reaction_s:.1f} s after it last grew")
        return Exit.OK
    if outcome.cause == Cause.SUCCESS:
        _fact("Probe", f"it held {overrun.take_mb} MB for {overrun.hold_s} s, and was not stopped")
        if verdict and verdict.enforced:
            return _warn(
                "the job had a memory limit and outgrew it unharmed, probably by swapping."
            )
        return _warn(f"memory is not enforced where the probe ran. {_remedy(enforcement)}")
    _fact("Probe", f"{outcome.cause}: {outcome.evidence}", *finding.log)
    return _warn("the probe did not end in an OOM. Can the nodes see this folder and this Python?")


def probe(overrun: Overrun, timeout_s: float, submitted: Callable[[str], None]) -> Finding:
    """Run a job that exceeds its memory, in a temporary folder. Both are gone afterwards."""
    with _folder() as folder:
        job = _ProbeJob(folder)
        try:
            submitted(job.submit(overrun))
            if not job.wait(timeout_s):
                raise UsageError(
                    f"the probe gave up after {timeout_s:g} s ({job.state}). "
                    "Try a longer --timeout or another --partition."
                )
            return job.finding()
        finally:
            job.end()


@contextmanager
def _folder() -> Iterator[Path]:
    """A temporary folder in the current one, since compute nodes don't share /tmp."""
    folder = Path(tempfile.mkdtemp(prefix="oomaware-probe-", dir=Path.cwd()))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class _ProbeJob:
    """The probe in SLURM, from sbatch to its end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spool = Spool(str(folder))
        self._python = [sys.executable, "-I", "-S"]
        entry = Path(jobstep.__file__).with_name("__main__.py")
        self._slurm = Slurm(Commands(), str(folder), [*self._python, str(entry)])
        self._id = ""
        self._status: SlurmStatus | None = None
        self._ended = False

    @property
    def state(self) -> str:
        if self._status is None:
            return "SLURM said nothing of it"
        return f"job {self._id} was {self._status.state}, reason {self._status.reason or 'None'}"

    def submit(self, overrun: Overrun) -> str:
        folder, request = str(self._folder), overrun.request
        command = [*self._python, "-c", _PROBE_PROGRAM, str(overrun.take_mb), str(overrun.hold_s)]
        self._spool.create()
        ticket = Ticket(command, folder, {}, request.unit_mem_mb, request.mem_per)
        self._spool.issue(_PROBE_TOKEN, ticket)
        reply = self._slurm.submit(
            Submission(self._folder.name, request, [_PROBE_TOKEN], folder), folder
        )
        if isinstance(reply, Refusal):
            raise UsageError(f"sbatch did not take the probe: {reply.words}")
        self._id = reply.slurm_id
        return self._id

    def wait(self, seconds: float) -> bool:
        """Wait until the job has ended or SLURM no longer lists it. False on time-out."""
        began = next_poll = time.monotonic()
        soonest, latest = _SQUEUE_GAP_S
        while not self._ended and (now := time.monotonic()) < began + seconds:
            if now >= next_poll:
                self._poll()
                next_poll = time.monotonic() + min(latest, max(soonest, (now - began) / 4))
            time.sleep(_SLEEP_S)
        return self._ended

    def finding(self) -> Finding:
        deadline = time.monotonic() + _LATE_FILES_S
        while not self._spool.verdicts() and time.monotonic() < deadline:
            time.sleep(_SLEEP_S)
        verdict, log = self._spool.verdict(_PROBE_TOKEN, 0), self._read(f"{self._id}.log")
        messages = parse_messages(log, {self._id})
        outcome = diagnose(Evidence(verdict=verdict, status=self._status, messages=messages))
        grew = self._read("grew")
        reaction_s = verdict.pulse.heard - float(grew) if verdict and grew else None
        return Finding(outcome, verdict, reaction_s, log.splitlines()[-_LOG_LINES:])

    def end(self) -> None:
        """Cancel by name, which also finds a job whose sbatch was interrupted."""
        if self._ended:
            return
        started = not self._spool.withdraw(_PROBE_TOKEN)
        try:
            self._slurm.cancel_named(self._folder.name, None)
        except CommandError as error:
            raise UsageError(f"could not cancel the job {self._folder.name}: {error}") from None
        if started:  # it still writes to the folder
            self.wait(_CANCEL_PATIENCE_S)

    def _poll(self) -> None:
        with suppress(CommandError):
            listed = self._slurm.queue(None)
            self._status = next((each for each in listed if each.slurm_id == self._id), None)
            self._ended = self._status is None or self._status.state in ENDED

    def _read(self, name: str) -> str:
        try:
            return (self._folder / name).read_text(errors="replace")
        except OSError:
            return ""
