"""Digests that tell whether a rule, or one job of it, is still what it was in an earlier run."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from ..model.job import Definition, Resources
from .compat import once, snakefiles

_WORD = re.compile(r"[\w./-]+|\S")
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_COMMENT_OR_BLANK = re.compile(r"^[ \t]*(?:#.*)?\n", re.MULTILINE)
_RULE = re.compile(r"^(?:rule|checkpoint) (\w+):.*\n(?:[ \t].*\n)*", re.MULTILINE)


@once
def code(rule: Any) -> str:
    """What the rule runs, and with which software."""
    return digest(_code_parts(rule))


def definition(job: Any, resources: Resources | None) -> Definition:
    """A group's member has no `resources` here: they may wait for inputs that the group makes."""
    rule, workflow = job.rule, job.dag.workflow
    if resources is not None and rule.shellcmd:
        command, config = job.format_wildcards(rule.shellcmd, jobid=0), ("", "")
    else:
        command, config = "", _config(workflow) if _may_read_config(rule) else ("", "")
    parts = {
        "command": command,
        **{kind: _files(getattr(job, kind)) for kind in ("input", "output", "log")},
        "param names": dict(enumerate(rule.params.keys())),
        "params": dict(enumerate(job.non_derived_params)),
        "resources": resources,
    }
    own = fingerprints(parts, ignore=str(workflow.sourcecache.runtime_cache_path))
    ordered, unordered = (_hash(*each) for each in zip(own, config, _code(rule), strict=True))
    return Definition(unordered, ordered, _source(rule))


def old_definition(job: Any, command: str | None, resources: Resources | None) -> str:
    """The digest that 0.1.0 stored for a job. `command` is as the Snakefile has it."""
    if resources is None or not command:
        command = _old_config(job.dag.workflow) if _may_read_config(job.rule) else ""
    files = [[str(path) for path in paths] for paths in (job.input, job.output, job.log)]
    return digest([code(job.rule), command, files, job.non_derived_params, resources])


class _Named(NamedTuple):
    name: object
    value: object


def fingerprints(value: object, ignore: str = "") -> tuple[str, str]:
    """Digests with and without the order of lists and of the words in a text.

    Each object is read once and nothing recurses, so YAML's aliases and deep nesting are cheap.
    """
    seen: dict[int, tuple[str, str]] = {}
    kept = []  # an object's id is its own only while it lives
    stack: list[tuple[object, list[Any] | None]] = [(value, None)]
    while stack:
        item, parts = stack.pop()
        if parts is not None:
            seen[id(item)] = _combine(item, [seen[id(part)] for part in parts])
        elif id(item) not in seen:
            kept.append(item)
            parts = _parts(item)
            seen[id(item)] = _leaf(item, ignore) if parts is None else ("cycle", "cycle")
            if parts is not None:
                stack += [(item, parts), *((part, None) for part in parts)]
    return seen[id(value)]


def _parts(item: object) -> list[Any] | None:
    match item:
        case str():
            return None
        case list() | tuple() | set() | frozenset():
            return list(item)
        case Mapping():
            return [_Named(*pair) for pair in item.items()]
        case CodeType():
            return [_Named(item.co_code.hex(), _Named(item.co_consts, item.co_names))]
    return None


def _leaf(item: object, ignore: str) -> tuple[str, str]:
    if isinstance(item, str):
        kind, text = "text", str(item).replace(ignore, "")
    else:
        kind, text = "object", _ADDRESS.sub("", repr(item)).replace(ignore, "")
    return _hash(kind, text), _hash(kind, *sorted(_WORD.findall(text)))


def _combine(item: object, parts: list[tuple[str, str]]) -> tuple[str, str]:
    ordered, unordered = [part[0] for part in parts], [part[1] for part in parts]
    if isinstance(item, _Named):
        return _hash("pair", *ordered), _hash("pair", *unordered)
    if not isinstance(item, list | tuple):
        ordered.sort()
    return _hash("list", *ordered), _hash("list", *sorted(unordered))


def _hash(*words: str) -> str:
    return hashlib.sha256("\0".join(words).encode(errors="backslashreplace")).hexdigest()[:16]


def _files(files: Any) -> dict[str, object]:
    return {"all": list(files), "named": dict(files.items())}


def _may_read_config(rule: Any) -> bool:
    return not rule.shellcmd or "config" in rule.shellcmd


@once
def _config(workflow: Any) -> tuple[str, str]:
    return fingerprints(workflow.config, ignore=str(workflow.sourcecache.runtime_cache_path))


@once
def _old_config(workflow: Any) -> str:
    return digest(workflow.config)


@once
def _code(rule: Any) -> tuple[str, str]:
    return fingerprints(_code_parts(rule))


def _code_parts(rule: Any) -> list[object]:
    script = rule.script or rule.notebook
    action = rule.shellcmd or script or rule.wrapper or rule.run_func.__code__
    files = [_content(Path(str(rule.basedir)), name) for name in (script, rule.conda_env)]
    return [action, files, rule.container_img, rule.env_modules and rule.env_modules.names]


@once
def _source(rule: Any) -> str:
    """All that the user wrote, but for comments and other rules."""
    snakefile, config = _sources(rule.workflow)
    # A module may have given the rule's name a prefix.
    own = _RULE.sub(lambda block: block[0] if block[1] in rule.name else "", snakefile)
    return _hash(own, config)


@once
def _sources(workflow: Any) -> tuple[str, str]:
    files = [_content(Path(), name) for name in workflow.configfiles]
    snakefile = _COMMENT_OR_BLANK.sub("", "\n".join([*snakefiles(workflow), ""]))
    return snakefile, digest([files, workflow.config_settings.config_args])


def _content(folder: Path, name: object) -> object:
    try:
        return hashlib.sha256((folder / str(name)).read_bytes()).hexdigest()
    except (OSError, ValueError):
        return name


def digest(value: object) -> str:
    """For small values. History stores these digests, so the result must never change."""
    return hashlib.sha256(json.dumps(_plain(value)).encode()).hexdigest()[:16]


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
    return _ADDRESS.sub("", repr(value))
