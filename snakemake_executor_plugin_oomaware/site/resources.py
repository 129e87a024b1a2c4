"""From a rule's resources to a request, with warnings about likely mistakes in them."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from ..errors import UsageError
from ..model.job import Declared, OomMatchers, OomOptions, Request, Resources
from ..slurm.answers import parse_megabytes
from ..slurm.sbatch import split_extra, take
from ..slurm.words import COMMAND
from ..units import parse_bool, parse_minutes, parse_size
from .oom_patterns import parse_exit_codes, parse_patterns

_T = TypeVar("_T")

# Sizes and our own options. A job at a ceiling is retried only if another resource changes.
_SIZED = re.compile(r"(mem|disk)(_mb|_mib|_mb_per_cpu)?|runtime|tmpdir|oom_\w+|_nodes")
_GRES = re.compile(r"[\w/.-]+(:[\w.=-]+){0,3}")

# The resources that shape what sbatch is asked for.
REQUESTING = (
    *("mem_mb", "mem_mb_per_cpu", "runtime", "gpu", "gpu_model", "gres"),
    *("cpus_per_task", "cpus_per_gpu", "nodes", "mpi", "tasks", "tasks_per_node", "tasks_per_gpu"),
    *("slurm_partition", "slurm_account", "qos", "constraint", "slurm_extra"),
    *("cluster", "clusters", "slurm_cluster"),
)
# Names of resources that have no effect, each with the one that was probably meant.
MISTAKEN = {
    **dict.fromkeys(["mem_gb", "mem_gib", "memory", "mem_per_node", "slurm_mem"], "mem_mb"),
    **dict.fromkeys(["mem_per_cpu", "mem_gb_per_cpu"], "mem_mb_per_cpu"),
    **dict.fromkeys(["time", "time_min", "walltime", "runtime_min", "slurm_time"], "runtime"),
    **dict.fromkeys(["partition", "queue"], "slurm_partition"),
    **dict.fromkeys(["cpus", "ncpus"], "cpus_per_task"),
    **dict.fromkeys(["gpus", "nvidia_gpu"], "gpu"),
    **dict.fromkeys(["node", "slurm_nodes"], "nodes"),
    "account": "slurm_account",
    "slurm_qos": "qos",
    "ntasks": "tasks",
    "slurm_gres": "gres",
    "slurm_constraint": "constraint",
    "gpu_manufacturer": "gpu_model",
    "slurm_requeue": "slurm_extra",
    "oom_max_mem": "oom_max_mem_mb",
    "oom_pattern": "oom_patterns",
    "oom_exit_code": "oom_exit_codes",
}
_SNAKEMAKES_DEFAULT_MB = 1000
_MB_PER_MIB = 1.048576


def read_declared(resources: Resources, rule: str, first: Resources) -> Declared:
    """Read what a job asks for. `first` are the same job's resources at its first attempt."""
    first_mem_mb = _Reader(first, rule).value("mem_mb", parse_size)
    request = read_request(resources, rule, first_mem_mb)
    return Declared(request, read_oom_options(resources, rule), read_other_resources(resources))


def read_request(resources: Resources, rule: str, first_mem_mb: int | None = None) -> Request:
    """Read a job's request to SLURM.

    If both are set, `mem_mb_per_cpu` counts until `mem_mb` has grown above both it and
    `first_mem_mb`.
    """
    read = _Reader(resources, rule)
    request = Request(
        runtime=read.value("runtime", parse_minutes) or None,
        threads=max(1, int(resources.get("_cores", 1))),
        nodes=read.value("nodes", _nodes) or None,
        mpi=bool(read.text("mpi")),
        mpi_tasks=read.count("mpi_tasks"),
        partition=re.sub(r"\s", "", read.text("slurm_partition") or "") or None,
        clusters=read.text("cluster") or read.text("clusters") or read.text("slurm_cluster"),
        account=(read.text("slurm_account") or "").partition(",")[0].strip() or None,
        qos=read.text("qos"),
        constraint=read.text("constraint"),
        extra=read.value("slurm_extra", split_extra, unquote=False) or (),
    )
    request = _with_cpus(_with_tasks(_with_gpus(request, read), read), read)
    return _with_extra(_with_memory(request, read, first_mem_mb), read)


def read_oom_options(resources: Resources, rule: str) -> OomOptions:
    read = _Reader(resources, rule)
    return OomOptions(
        ignore=bool(read.value("oom_ignore", parse_bool)),
        direct=read.value("oom_direct", parse_bool) is not False,
        pack=read.value("oom_pack", parse_bool) is not False,
        max_mem_mb=read.value("oom_max_mem_mb", parse_size) or None,
        matchers=OomMatchers(
            read.value("oom_patterns", parse_patterns) or (),
            read.value("oom_exit_codes", parse_exit_codes) or frozenset(),
        ),
    )


def read_other_resources(resources: Resources) -> Resources:
    return {name: value for name, value in resources.items() if not _SIZED.fullmatch(name)}


@dataclass(frozen=True, slots=True)
class _Reader:
    resources: Resources
    rule: str

    def value(self, name: str, parse: Callable[[str], _T], *, unquote: bool = True) -> _T | None:
        text = str(self.resources.get(name, "")).strip()
        if unquote and re.fullmatch(r"""'[^']*'|"[^"]*\"""", text):
            text = text[1:-1]
        try:
            return parse(text) if text else None
        except ValueError as error:
            # This goes into history, which others may read, and slurm_extra may hold a secret.
            shown = "..." if name == "slurm_extra" else repr(text)
            raise UsageError(f"Rule {self.rule}: bad resource {name}={shown}: {error}.") from error

    def text(self, name: str) -> str | None:
        return self.value(name, str)

    def number(self, name: str) -> int:
        return self.value(name, _integer) or 0

    def count(self, name: str) -> int | None:
        return max(0, self.number(name)) or None


def _with_gpus(request: Request, read: _Reader) -> Request:
    gres = read.value("gres", _gres_list) or []
    request = replace(request, gres=",".join(gres) or None)
    asked = read.value("gpu", _gpus)
    model = (asked and asked[0]) or read.text("gpu_model")
    count = asked[1] if asked else int(bool(model))
    if not request.gpus_in_gres:
        return replace(request, gpus=count, gpu_model=model if count else None)
    in_gres = [_gpus(entry[4:] or "1") for entry in gres if entry.partition(":")[0] == "gpu"]
    if asked and count:
        total = f"--gpus={model}:{count}" if model else f"--gpus={count}"
        request = replace(request, extra=(total, *request.extra))
    return replace(request, gpus=sum(count for _, count in in_gres), gpu_model=in_gres[0][0])


def _with_tasks(request: Request, read: _Reader) -> Request:
    tasks = read.count("tasks")
    per_gpu = read.count("tasks_per_gpu") if request.gpus else None
    if request.mpi:
        per_node = read.count("tasks_per_node")
        return replace(request, tasks=tasks, tasks_per_node=per_node, tasks_per_gpu=per_gpu)
    default = 1 if read.text("tasks") is None else None  # tasks=0 asks for no flag
    if not request.gpus:
        return replace(request, tasks=tasks or default)
    if "tasks_per_gpu" not in read.resources:
        per_gpu = tasks
    if per_gpu or request.nodes:
        return replace(request, tasks_per_gpu=per_gpu)
    return replace(request, tasks=1 if tasks else default)


def _with_cpus(request: Request, read: _Reader) -> Request:
    """Add the CPUs per task or per GPU. A negative number asks for no CPU flag at all."""
    per_task = read.number("cpus_per_task")
    per_gpu = read.number("cpus_per_gpu") if request.gpus and not per_task else 0
    if min(per_task, per_gpu) < 0:
        return request
    if per_gpu:
        return replace(request, cpus_per_gpu=per_gpu)
    return replace(request, cpus_per_task=per_task or request.threads)


def _with_memory(request: Request, read: _Reader, first_mem_mb: int | None) -> Request:
    """Add the total per node, from `mem_mb_per_cpu` or `mem_mb`. The CPUs must be known."""
    mem_mb = read.value("mem_mb", parse_size) or None
    per_cpu = read.value("mem_mb_per_cpu", parse_size)
    if not per_cpu:
        return replace(request, node_mem_mb=mem_mb)
    grown = mem_mb if mem_mb and first_mem_mb and mem_mb > first_mem_mb else 0
    return replace(request, mem_per="cpu").with_node_mem(max(per_cpu * request.node_cpus, grown))


def _with_extra(request: Request, read: _Reader) -> Request:
    """Move the options that sizing and tracking need from `slurm_extra` into the request."""
    clusters, extra = take(request.extra, "--clusters")
    account, extra = take(extra, "--account")
    qos, extra = take(extra, "--qos")
    constraint, extra = take(extra, "--constraint")
    per_gpu, extra = take(extra, "--mem-per-gpu")
    if per_gpu:
        size = _Reader({"slurm_extra": per_gpu}, read.rule).value("slurm_extra", _slurm_size)
        total = size and size * (request.node_gpus or 1)
        request = replace(request, node_mem_mb=total or None, mem_per="gpu")
    return replace(
        request,
        clusters=clusters or request.clusters,
        account=account or request.account,
        qos=qos or request.qos,
        constraint=constraint or request.constraint,
        extra=extra,
    )


def _slurm_size(text: str) -> int:
    if (size := parse_megabytes(text)) is None:
        raise ValueError("write a size such as 4000 or 16G")
    return math.ceil(size)


def _integer(text: str) -> int:
    if not re.fullmatch(r"-?\d+", text):
        raise ValueError("write a whole number such as 4")
    return int(text)


def _nodes(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("write a number of nodes such as 2")
    return int(text)


def _gpus(text: str) -> tuple[str | None, int]:
    """`2`, `a100` or `a100:2`."""
    match = re.fullmatch(r"(\d+)|([\w.-]*[A-Za-z][\w.-]*)(?::(\d+))?|([\w.-]+):(\d+)", text)
    if not match:
        raise ValueError("write a number of GPUs such as 2")
    return match[2] or match[4], int(match[1] or match[3] or match[5] or 1)


def _gres_list(text: str) -> list[str]:
    entries = [entry.strip() for entry in text.split(",")]
    if not all(_GRES.fullmatch(entry) for entry in entries):
        raise ValueError("write for example 'gpu:a100:2' or 'gpu:1,scratch:10G'")
    for entry in entries:
        if entry.startswith("gpu:"):
            _gpus(entry[4:])
    return entries


def mistakes(resources: Resources, rule: str) -> Iterator[str]:
    """A warning for each likely mistake. One about a name omits the rule, so it is said once."""
    for name, meant in {**MISTAKEN, **_unconverted(resources)}.items():
        if name in resources:
            yield f"The resource {name} is not passed to SLURM. Use {meant} for that."
    if command := COMMAND.search(str(resources.get("slurm_extra", ""))):
        yield f"{command[0]} in slurm_extra is not run. Put its result in an environment variable."
    mem_mb = resources.get("mem_mb")
    if resources.get("mem_mb_per_cpu") and mem_mb and mem_mb != _SNAKEMAKES_DEFAULT_MB:
        yield (
            f"Rule {rule} has both mem_mb and mem_mb_per_cpu. mem_mb_per_cpu counts, and "
            "mem_mb only once it has grown past that with `attempt`."
        )


def _unconverted(resources: Resources) -> dict[str, str]:
    """`mem_mib`, or a `mem` without a unit, from which Snakemake 9.9 has derived no `mem_mb`."""
    mem, mem_mb, mem_mib = (resources.get(name) for name in ("mem", "mem_mb", "mem_mib"))
    if isinstance(mem, int) and mem != mem_mb:
        return {"mem": "mem_mb"}
    if mem is None and isinstance(mem_mib, int):
        in_step = isinstance(mem_mb, int) and abs(mem_mib * _MB_PER_MIB - mem_mb) < 2
        return {} if in_step else {"mem_mib": "mem_mb"}
    return {}
