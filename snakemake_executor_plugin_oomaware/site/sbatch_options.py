"""`--oomaware-sbatch-options`: sbatch options made of resources that have the user's own names.

`mem={resources.mem_gb}G` turns a job's `mem_gb=4` into `mem_mb=4096` before anything else reads
its resources, and a grant of 8192 MB back into `mem_gb=8` for the rule.
"""

import math
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from ..errors import UsageError
from ..model.job import Resources
from ..slurm import answers
from ..slurm.sbatch import option_words, parse_options, split_extra
from ..units import parse_minutes
from .resources import read_request

FIELD = re.compile(r"\{(?:threads|resources\.(\w+)|resources\[(\w+)\])\}")
# Any other option goes into slurm_extra.
RESOURCE_OF_OPTION = {
    "mem": "mem_mb",
    "mem-per-cpu": "mem_mb_per_cpu",
    "time": "runtime",
    "partition": "slurm_partition",
    "account": "slurm_account",
    "qos": "qos",
    "constraint": "constraint",
    "clusters": "clusters",
    "cpus-per-task": "cpus_per_task",
    "nodes": "nodes",
    "ntasks": "tasks",
    "ntasks-per-node": "tasks_per_node",
    "gres": "gres",
    "gpus": "gpu",
}
# The options that decide how many tasks, or MPI ranks, a job has.
TASK_OPTIONS = re.compile(r"nodes|n?tasks(-per-\w+)?")
_GROWING = ("mem", "mem-per-cpu", "time")
# These keep their usual effect if a template names them, as in `qos={resources.slurm_partition}`.
_KEPT = set(RESOURCE_OF_OPTION.values()) - {"cpus_per_task", "tasks", "gpu"}
_MEMORY_NAMES = {"mem", "mem_mb", "mem_mib", "mem_mb_per_cpu"}


@dataclass(frozen=True, slots=True)
class SbatchOptions:
    # Each is `NAME=VALUE`, `NAME`, or a resource alone, which holds options as sbatch takes them.
    templates: tuple[str, ...] = ()

    @classmethod
    def parse(cls, items: Iterable[str]) -> Self:
        """Raise ValueError for an option that can't be used."""
        templates = tuple(os.path.expandvars(item).strip().lstrip("-") for item in items)
        for template in templates:
            name, plain = template.partition("=")[0], FIELD.sub("1", template)
            if FIELD.fullmatch(template):
                continue
            if unset := re.search(r"\$\{?([A-Za-z_]\w*)", plain):
                raise ValueError(f"the environment variable {unset[1]} is not set")
            if re.search(r"[{}]", plain):
                raise ValueError("an option may use only {threads} and {resources.NAME}")
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise ValueError("write long options, such as mem={resources.mem_gb}G")
            if name not in RESOURCE_OF_OPTION:
                split_extra(_spelled(name, plain.partition("=")[2]))
            elif plain == template:
                _check(name, plain.partition("=")[2])
        return cls(templates)

    def apply(self, resources: Resources, rule: str) -> Resources:
        """Replace the user's resource names with ours. Raise UsageError for a bad value."""
        try:
            return self._renamed(resources) if self.templates else resources
        except ValueError as error:
            raise UsageError(f"Rule {rule}, by --oomaware-sbatch-options: {error}.") from error

    def overruled(self) -> set[str]:
        """The resources that ask for nothing by themselves, since an option takes their place."""
        options = {template.partition("=")[0] for template in self.templates}
        replaced = {RESOURCE_OF_OPTION[option] for option in options & RESOURCE_OF_OPTION.keys()}
        return self._used_up() | replaced | (_MEMORY_NAMES if replaced & _MEMORY_NAMES else set())

    def time_resources(self) -> set[str]:
        """The resources that may set a job's time limit."""
        limits = (template for template in self.templates if template.startswith("time="))
        return {"runtime", *(name for template in limits for name in _names(template))}

    def _used_up(self) -> set[str]:
        return {name for template in self.templates for name in _names(template)} - _KEPT

    def _renamed(self, resources: Resources) -> Resources:
        used = self._used_up()
        result = {name: value for name, value in resources.items() if name not in used}
        filled = list(self._filled(resources))
        given = dict(filled)
        if extra := [_spelled(*each) for each in filled if each[0] not in RESOURCE_OF_OPTION]:
            own = option_words(str(result.get("slurm_extra", "")))
            result["slurm_extra"] = " ".join([*extra, *map(shlex.quote, own)])
        if given.keys() & {"mem", "mem-per-cpu"}:
            result = {name: value for name, value in result.items() if name not in _MEMORY_NAMES}
        if has_ranks(given):
            # As an MPI job, it gets its tasks as written and runs in the batch step, where the
            # rule has all of the first node's CPUs and its own srun starts every task.
            result["mpi"] = result.get("mpi") or "srun"
        elif "ntasks" in given:
            result["tasks_per_gpu"] = 0  # or `tasks` would count for each GPU
        return result | {
            RESOURCE_OF_OPTION[o]: _read(o, given[o]) for o in given if o in RESOURCE_OF_OPTION
        }

    def own_grant(self, resources: Resources, grant: Resources) -> Resources:
        """Convert granted memory and time back to the user's own resource names and units."""
        own: dict[str, int | str] = {}
        for template in self.templates:
            option, _, value = template.partition("=")
            names, text = _names(value), _fill(value, resources)
            if option in _GROWING and len(names) == 1 and text:
                written, asked = _lookup(names[0], resources), int(_read(option, text))
                granted = int(grant.get(RESOURCE_OF_OPTION[option], asked))
                same = granted == asked or not asked
                own[names[0]] = written if same else _rewrite(option, written, asked, granted)
        return own

    def _filled(self, resources: Resources) -> Iterator[tuple[str, str]]:
        """Each option and its value. One whose resource is missing or empty is left out."""
        for template in self.templates:
            if (text := _fill(template, resources)) is None:
                continue
            if FIELD.fullmatch(template):
                for flag, value, _ in parse_options(option_words(text)):
                    yield flag.lstrip("-"), value
            else:
                option, _, value = text.partition("=")
                yield option, value


NO_OPTIONS = SbatchOptions()


def has_ranks(options: Mapping[str, str]) -> bool:
    """Whether these sbatch options, by long name, may give a job more than one task."""
    return any(
        value != "1" or name == "ntasks-per-gpu"
        for name, value in options.items()
        if TASK_OPTIONS.fullmatch(name)
    )


def _spelled(option: str, value: str) -> str:
    return f"--{option}={shlex.quote(value)}" if value else f"--{option}"


def _names(template: str) -> list[str]:
    return [name for match in FIELD.finditer(template) if (name := match[1] or match[2])]


def _lookup(name: str, resources: Resources) -> int | str:
    if name == "mem" and isinstance(resources.get(name), str):
        name = "mem_mb"  # Snakemake has turned `mem=4` into "4 MB"
    return resources.get(name, "")


def _fill(template: str, resources: Resources) -> str | None:
    def value(match: re.Match[str]) -> str:
        return str(_lookup(match[1] or match[2] or "_cores", resources)).strip()

    return FIELD.sub(value, template) if all(map(value, FIELD.finditer(template))) else None


def _read(option: str, text: str) -> int | str:
    """Read an option's value as sbatch does: 1G is 1024 MB, and 10:30 is 11 minutes."""
    if option == "time":
        try:
            return parse_minutes(f"0:{text}" if re.fullmatch(r"\d+:\d+", text) else text)
        except ValueError:
            raise ValueError(f"--time={text} is not a time such as 90 or 1-12:00:00") from None
    if option in _GROWING:
        if (size := answers.parse_megabytes(text)) is None:
            raise ValueError(f"--{option}={text} is not a size such as 4000 or 16G")
        return math.ceil(size)
    return int(text) if text.isdecimal() and text[0] != "0" else text


def _check(option: str, text: str) -> None:
    if not (value := _read(option, text)):
        raise ValueError(f"--{option} needs a value other than 0")
    try:
        read_request({RESOURCE_OF_OPTION[option]: value}, "")
    except UsageError as error:
        raise ValueError(str(error.__cause__)) from None


def _rewrite(option: str, written: int | str, asked: int, granted: int) -> int | str:
    """The granted amount in the unit and form of the value that the rule wrote, rounded down."""
    if isinstance(written, int):
        return max(1, written * granted // asked)
    if written.isdecimal():
        return str(_rewrite(option, int(written), asked, granted))
    if option == "time":
        hours, minutes = divmod(granted, 60)
        clock = f"{hours // 24}-{hours % 24:02}" if "-" in written else f"{hours:02}"
        return f"{clock}:{minutes:02}:00"
    return f"{granted // 1024}G" if granted % 1024 == 0 else f"{granted}M"
