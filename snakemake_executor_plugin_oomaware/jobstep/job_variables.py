"""What SLURM's variables say of the allocation, which of them a rule sees, and srun's calls."""

import json
import os
import re
from collections.abc import Mapping, MutableMapping, Sequence

from .spool import Pulse, Ticket

EXIT_NO_STEP = 86  # srun's, for a failure of its own. No command of ours exits with it.

# srun takes these for options, which would split the step, shrink it or be refused outright.
_SRUN_OPTIONS = re.compile(
    r"SRUN_|SLURM_(NTASKS|NPROCS|NNODES|JOB_NUM_NODES|CPUS_PER_|TRES_|GPUS$|GPUS_PER_|GPU_|GRES"
    r"|MEM_|CPU_BIND|HINT|THREADS|DISTRIBUTION|EXACT|EXCLUSIVE|LABELIO|STD\w+MODE|EXIT_)"
)
_SLURMS = ("SLURM_", "SLURMD_", "SRUN_")
_OUTSIDE_STEP = "OOMAWARE_OUTSIDE_STEP"  # carries the job's own values of those past srun

_SRUN = ["srun", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"]

_TASK_PROLOG = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hide_array.sh")


def describe(environ: Mapping[str, str], ticket: Ticket) -> Pulse:
    def number(name: str) -> int:
        return _number(environ, name)

    in_same_unit = number(f"MEM_PER_{ticket.mem_per.upper()}")
    return Pulse(
        slurm_id=slurm_id(environ),
        raw_id=environ["SLURM_JOB_ID"],
        restart=number("RESTART_COUNT"),
        node=environ.get("SLURMD_NODENAME", ""),
        partition=environ.get("SLURM_JOB_PARTITION", ""),
        nodes=number("JOB_NUM_NODES") or 1,
        cpus=number("CPUS_ON_NODE") or 1,
        mem_mb=granted_mb(environ),
        request_mb=max(ticket.mem_mb, in_same_unit) if ticket.mem_mb else None,
    )


def granted_mb(environ: Mapping[str, str]) -> int | None:
    """The job's memory on this node."""
    return (
        _number(environ, "MEM_PER_NODE")
        or _number(environ, "MEM_PER_CPU") * (_number(environ, "CPUS_ON_NODE") or 1)
        or _number(environ, "MEM_PER_GPU") * _number(environ, "GPUS_ON_NODE")
        or None
    )


def end_time(environ: Mapping[str, str], ticket: Ticket, started: float) -> float | None:
    """When the allocation ends, by its Ticket or by SLURM, whichever is sooner."""
    asked = started + 60 * ticket.runtime if ticket.runtime else 0
    return min(filter(None, (asked, _number(environ, "JOB_END_TIME"))), default=None)


def slurm_id(environ: Mapping[str, str]) -> str:
    if "SLURM_ARRAY_TASK_ID" in environ:
        return f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"
    return environ["SLURM_JOB_ID"]


def own_tmpdir(environ: Mapping[str, str], mounts: str) -> str | None:
    """The temporary folder, if the site has made it for this SLURM job alone.

    Such a folder has the job's id in its path, or in that of the folder mounted on it, as with
    job_container/tmpfs. `mounts` is the text of /proc/self/mountinfo.
    """
    folder = os.path.normpath(environ.get("TMPDIR") or "/tmp")
    sources = re.findall(rf"^\d+ \d+ \S+ (\S+) {re.escape(folder)} ", mounts, re.MULTILINE)
    job_id = re.compile(rf"(?<![^\W_])(job|slurm)?{environ['SLURM_JOB_ID']}(?![^\W_])")
    return folder if any(map(job_id.search, (folder, *sources))) else None


def as_step(
    command: list[str], environ: Mapping[str, str], node: str
) -> tuple[list[str], dict[str, str]]:
    """One task that has all of this node's share, and lets the rule start steps beside it.

    The command is to call `hide_step` first.
    """
    srun = [*_SRUN, "--nodes=1", "--ntasks=1", f"--nodelist={node}", "--input=none"]
    spread = environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
    if spread and "SLURM_GPUS" in environ and (gpus_here := environ.get("SLURM_GPUS_ON_NODE")):
        srun.append(f"--gpus={gpus_here}")  # or srun asks this node for the whole job's GPUs
    own = {n: value for n, value in for_own_steps(environ).items() if n.startswith(_SLURMS)}
    added = {"SLURM_EXIT_ERROR": str(EXIT_NO_STEP), _OUTSIDE_STEP: json.dumps(own)}
    return [*srun, *command], _without_options(environ) | added


def hide_step(environ: MutableMapping[str, str]) -> None:
    """In a step from `as_step`, make SLURM's variables describe the whole job again.

    The rule then sees what it would see without a step, and its own srun gets all of the tasks.
    """
    if outside := environ.pop(_OUTSIDE_STEP, None):
        for name in [name for name in environ if name.startswith(_SLURMS)]:
            del environ[name]
        environ.update(json.loads(outside))


def for_env(command: Sequence[str]) -> list[str]:
    """`env` would take a program with `=` in its path for a variable. `nice -n 0` just runs it.

    No shell may stand in between: dash drops the functions that bash exports, such as `module`.
    """
    return ["nice", "-n", "0", *command] if "=" in command[0] else list(command)


def as_sentries(
    command: list[str], environ: Mapping[str, str], pulse: Pulse
) -> tuple[list[str], dict[str, str]]:
    """One task on each of the job's other nodes."""
    others = pulse.nodes - 1
    spread = [f"--nodes={others}", f"--ntasks={others}", "--ntasks-per-node=1"]
    where = [f"--exclude={pulse.node}", "--gres=none", "--job-name=oomaware-sentry"]
    return [*_SRUN, *spread, *where, *command], _without_options(environ)


def for_own_steps(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment in which a rule's own srun gets the CPUs that the job asked for."""
    kept = dict(environ)
    if _number(environ, "JOB_NUM_NODES") > 1 and "SLURM_NTASKS" not in environ:
        kept.setdefault("SLURM_OVERLAP", "1")  # or a bare srun waits for the sentries' CPUs
    if cpus := kept.get("SLURM_CPUS_PER_TASK"):
        kept.setdefault("SRUN_CPUS_PER_TASK", cpus)  # all that 22.05 and 23.02 read
        if tres := kept.get("SLURM_TRES_PER_TASK"):
            # MaxMemPerCPU raises one of the two, and srun dies if they differ.
            kept["SLURM_TRES_PER_TASK"] = re.sub(r"\b(cpu[=:])\d+", rf"\g<1>{cpus}", tres)
    return kept


def _without_options(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not _SRUN_OPTIONS.match(name)}


def _number(environ: Mapping[str, str], name: str) -> int:
    value = environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def can_hide_array(environ: Mapping[str, str]) -> bool:
    """False if the user has a task prolog of their own, or if ours can't be run."""
    return environ.get("SLURM_TASK_PROLOG", _TASK_PROLOG) == _TASK_PROLOG and os.access(
        _TASK_PROLOG, os.X_OK
    )


def without_array(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment without `SLURM_ARRAY_*`, which tools take as the piece to work on."""
    kept = {name: value for name, value in environ.items() if not name.startswith("SLURM_ARRAY_")}
    if "SLURM_ARRAY_TASK_ID" in environ and can_hide_array(environ):
        kept["SLURM_TASK_PROLOG"] = _TASK_PROLOG
    return kept
