"""`oomaware doctor`: what this site offers, and what an OOM really does here."""

import argparse
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, get_args

from ...errors import UsageError
from ...jobstep.meter import THROTTLED_AFTER_S
from ...model.attempts import Cause
from ...model.cluster import Cluster
from ...model.request import MEMORY_FLOOR_MB, MemoryForm, Request
from ...reporting.text import one_line
from .. import terminal
from ..arguments import Exit, Subparsers, add_command
from ..partitions import ask_slurm
from ..terminal import Styled
from .enforcement import Enforcement, Means, enforcement_of

if TYPE_CHECKING:
    from .probe import Finding, Overrun

_LARGEST_PROBE_MB = 16000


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
        return _probe(cluster, enforcement, args)
    if enforcement.means is Means.NOTHING:
        return _warn(f"memory is not enforced on this cluster. {_remedy(enforcement)}")
    terminal.say("This is what the configuration says. To try it: oomaware doctor --probe")
    return Exit.OK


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


def _seconds(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("write a whole number of seconds, above 0")
    return int(text)


def _accounting(cluster: Cluster) -> str:
    from ...slurm.commands import CommandError, Commands

    if not cluster.has_accounting:
        return "none; squeue and the jobs' own reports stand in"
    try:
        Commands().run(["sacct", "--allocations", "--starttime=now", "--format=JobID"], timeout=20)
    except CommandError as error:
        return f"configured, but not answering ({one_line(error)})"
    return "sacct answers"


def _show_ceilings(cluster: Cluster) -> None:
    from ...policy.placement.limits import limits_in

    rows = []
    for name, partition in cluster.partitions.items():
        if partition.public:
            limits = limits_in(cluster, name, Request())
            label = f"{name} (default)" if name == cluster.default_partition else name
            rows.append([label, str(limits.max_mem_mb or "-"), str(limits.max_runtime or "-")])
    terminal.table(["Partition", "Most mem_mb", "Most runtime"], rows)


def _probe(cluster: Cluster, enforcement: Enforcement, args: argparse.Namespace) -> int:
    from ...policy.placement.placer import Placer
    from .probe import Overrun, probe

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


def _report(finding: "Finding", overrun: "Overrun", enforcement: Enforcement) -> int:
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


def _fact(label: str, *lines: str) -> None:
    for number, line in enumerate(lines):
        terminal.say(Styled(f"{'' if number else label:12}", "bold"), line)


def _warn(message: str) -> int:
    terminal.say(Styled("Warning: ", "red"), message)
    return Exit.NO
