"""Digests that tell whether a rule, or one job of it, is still what it was in an earlier run."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any


@functools.lru_cache(maxsize=1024)
def code(rule: Any) -> str:
    """What the rule runs, and with which software."""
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
        config = _config(rule.workflow) if "config" in (rule.shellcmd or "config") else ""
    files = [[str(path) for path in paths] for paths in (job.input, job.output, job.log)]
    return digest([code(rule), config, files, job.non_derived_params, resources])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(_plain(value)).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=1)
def _config(workflow: Any) -> str:
    return digest(workflow.config)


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
