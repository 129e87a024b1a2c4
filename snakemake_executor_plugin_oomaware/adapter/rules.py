"""What is read from Snakemake's rules and jobs: resources, groups, and a digest of the code."""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

from ..model.job import Declared, OomMatchers, OomOptions, Resources
from ..site.resources import read_other_resources, read_request
from ..site.sbatch_options import SbatchOptions
from .private import SOFTWARE, load, once, patch, version

# Snakemake would add these up if they happened to be numbers.
_NAMES = {"slurm_account", "slurm_partition", "qos", "constraint", "gpu_model"}
# What --oomaware-sbatch-options may fill with amounts and with a rule's own options.
_TEXTS = ("slurm_extra", "gres", "gpu")

_ADDRESS = re.compile(r"0x[0-9a-f]+")


def members_of(job: Any) -> list[Any]:
    return list(job) if job.is_group() else [job]


def known_resources(resources: Mapping[str, Any]) -> dict[str, int | str]:
    """Without values that wait for an input, and without the locks that guard `update()` files."""
    undecided = load("snakemake.common.tbdstring:TBDString")
    return {
        name: value
        for name, value in resources.items()
        if not isinstance(value, undecided) and not name.startswith("update_file_")
    }


def resources_at(job: Any, attempt: int) -> Any:
    """Call the Snakefile's functions for any attempt, and leave the job as it is."""
    wildcards = job.wildcards_dict
    return job.rule.expand_resources(wildcards, job.input, attempt, skip_evaluation={"tmpdir"})


def set_resources(job: Any, resources: Any, *, changed: bool) -> None:
    patch(job, _resources=resources)
    if changed:
        patch(job, _params=None)  # they may be functions of the resources


@once
def depends_on_attempt(rule: Any) -> bool:
    return any(map(_takes_attempt, rule.resources.values()))


def _takes_attempt(resource: Any) -> bool:
    """Whether a resource's value may depend on `attempt`. True if in doubt."""
    function = _function(resource)
    if not callable(function):
        plain = function is None or isinstance(function, int | float | str)
        return not plain and not hasattr(resource, "_evaluator")
    function = inspect.unwrap(function)
    if inspect.isfunction(function) and function.__module__ == "snakemake.resources":
        # An expression from the command line or a profile is always given `attempt`.
        text = resource_expression(resource)
        return text is None or "attempt" in os.path.expandvars(text)
    return _takes(function, "attempt")


def resource_expression(resource: Any) -> str | None:
    """The text of a rule's resource that is an expression from the command line or a profile."""
    function = inspect.unwrap(_function(resource))
    if not inspect.isfunction(function) or function.__module__ != "snakemake.resources":
        return None
    closure = inspect.getclosurevars(function).nonlocals
    text = closure.get("value", closure.get("val"))
    return text if isinstance(text, str) else None


def expands_expressions() -> bool:
    """Whether `$VARIABLE` and `~` in such an expression are expanded where it is evaluated."""
    return version() >= (9, 14)


def resource_constant(resource: Any) -> object:
    """The value of a rule's resource; None if it is a function."""
    return None if callable(_function(resource)) else getattr(resource, "value", resource)


def param_functions(rule: Any) -> list[Any]:
    return list(filter(callable, map(_function, rule.params)))


def params_take_resources(rule: Any) -> bool:
    return any(_takes(each, "resources") for each in param_functions(rule))


def _function(value: Any) -> Any:
    """Without the wrapping that some releases put around a Snakefile's function."""
    return getattr(value, "_evaluator", None) or getattr(value, "callable", value)


def _takes(function: Callable[..., object], name: str) -> bool:
    """Whether the function has a parameter of this name. True if in doubt."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return True
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


def group_total(group: Any, levels: Sequence[Sequence[Any]]) -> dict[str, Any]:
    adder = load("snakemake.resources:GroupResources")
    return dict(adder.basic_layered(levels, group.global_resources, run_local=False))


@once
def has_checkpoints(workflow: Any) -> bool:
    return any(rule.is_checkpoint for rule in workflow.rules)


def may_ask_checkpoints(job: Any) -> bool:
    """Whether the job's inputs or params may have come from `checkpoints.<name>.get()`."""
    functions = map(load("snakemake.io:is_callable"), job.rule.input)
    return has_checkpoints(job.dag.workflow) and (job.is_updated or any(functions))


def add_up_group(
    group: Any,
    members: Mapping[Any, Declared],
    written: Mapping[Any, Resources],
    options: SbatchOptions,
    rule: str,
) -> Declared:
    """What a group declares: the sum over its members that run side by side.

    Text such as `gres=gpu:{resources.n}` can't be added up, so it is made from the sum of `n`.
    """
    filled = options.apply(_added_up(group, written), rule) if options.templates else {}
    texts = {name: filled[name] for name in _TEXTS if isinstance(filled.get(name), str)}
    total = _added_up(group, {job: {**_addable(each), **texts} for job, each in members.items()})
    oom = _oom_options(list(members.values()), total.get("mem_mb"))
    request = read_request(total, rule)
    if {each.request.mem_per for each in members.values() if each.request.node_mem_mb} == {"cpu"}:
        request = replace(request, mem_per="cpu").with_node_mem(request.node_mem_mb)
    return Declared(request, oom, read_other_resources(total))


def _added_up(group: Any, resources: Mapping[Any, Resources]) -> dict[str, Any]:
    """Snakemake knows which members run side by side, so it is given stand-ins to add up."""
    levels = [
        [SimpleNamespace(resources=resources[job], pipe_group=job.pipe_group) for job in level]
        for level in group.toposorted
    ]
    return group_total(group, levels)


def _addable(declared: Declared) -> Resources:
    """A member's resources in a form that Snakemake can add up, with memory as its total."""
    own = {
        name: str(value) if name in _NAMES else value
        for name, value in declared.other_resources.items()
    }
    amounts = {"mem_mb": declared.request.node_mem_mb, "runtime": declared.request.runtime}
    return own | {name: amount for name, amount in amounts.items() if amount}


def _oom_options(members: Sequence[Declared], total_mb: int | None) -> OomOptions:
    """Members grow in step, so the group is at its ceiling when the first of them is."""
    whole = total_mb or 1
    ceilings = [
        declared.oom.max_mem_mb * whole // (declared.request.node_mem_mb or whole)
        for declared in members
        if declared.oom.max_mem_mb
    ]
    return OomOptions(
        ignore=all(declared.oom.ignore for declared in members),
        max_mem_mb=min(ceilings, default=None),
        matchers=sum((declared.oom.matchers for declared in members), OomMatchers()),
    )


@once
def code_digest(rule: Any) -> str:
    """A digest of what the rule runs, and with which software."""
    return digest(code_parts(rule))


def code_parts(rule: Any) -> list[object]:
    script = rule.script or rule.notebook
    action = rule.shellcmd or script or rule.wrapper or rule.run_func.__code__
    if not SOFTWARE.is_available(rule.workflow):
        return [action, _content(Path(str(rule.basedir)), script)]
    files = [_content(Path(str(rule.basedir)), name) for name in (script, rule.conda_env)]
    return [action, files, rule.container_img, rule.env_modules and rule.env_modules.names]


def digest(value: object) -> str:
    """A short hash of a small value, which is the same in every process."""
    return hashlib.sha256(json.dumps(_plain(value)).encode()).hexdigest()[:16]


def _content(folder: Path, name: object) -> object:
    try:
        return hashlib.sha256((folder / str(name)).read_bytes()).hexdigest()
    except (OSError, ValueError):
        return name


def _plain(value: object) -> object:
    """The value in JSON's types, without memory addresses, the order of sets or line numbers."""
    match value:
        case str() | int() | float() | None:
            return value
        case CodeType():
            return _plain([value.co_code.hex(), value.co_consts, value.co_names])
        case Mapping():
            return sorted((str(key), json.dumps(_plain(item))) for key, item in value.items())
        case set() | frozenset():
            return sorted(json.dumps(_plain(item)) for item in value)
        case list() | tuple():
            return [_plain(item) for item in value]
    return _ADDRESS.sub("", repr(value))
