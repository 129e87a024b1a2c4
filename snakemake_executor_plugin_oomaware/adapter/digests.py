"""Digests that tell whether a rule, or one job of it, is still what it was in an earlier run."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType
from typing import Any


def code(rule: Any) -> str:
    """What the rule runs, and with which software."""
    return _once(rule, _code)


def _code(rule: Any) -> str:
    script = rule.script or rule.notebook
    action = rule.shellcmd or script or rule.wrapper or rule.run_func.__code__
    files = [_content(rule, name) for name in (script, rule.conda_env)]
    return digest([action, files, rule.container_img, getattr(rule.env_modules, "names", None)])


def definition(job: Any, resources: Mapping[str, int | str] | None) -> str:
    """A group's member has no `resources` here: they may wait for inputs that the group makes."""
    rule = job.rule
    if resources is not None and rule.shellcmd:
        config = job.shellcmd
    else:
        may_read_config = not rule.shellcmd or "config" in rule.shellcmd
        config = _once(rule.workflow, lambda it: digest(it.config)) if may_read_config else ""
    files = [[str(path) for path in paths] for paths in (job.input, job.output, job.log)]
    return digest([code(rule), config, files, job.non_derived_params, resources])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(_plain(value)).encode()).hexdigest()[:16]


def _once(owner: Any, compute: Callable[[Any], str]) -> str:
    """Kept on its owner: a workflow has no hash, and rules of two workflows can be equal."""
    if not hasattr(owner, "_oomaware_digest"):
        owner._oomaware_digest = compute(owner)
    return str(owner._oomaware_digest)


def _content(rule: Any, name: object) -> object:
    try:
        return hashlib.sha256((Path(str(rule.basedir)) / str(name)).read_bytes()).hexdigest()
    except (OSError, ValueError):
        return name


def _plain(value: object) -> object:
    """The same in every process: no memory addresses, no order of sets, no line numbers."""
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
    return re.sub(r"0x[0-9a-f]+", "", repr(value))
