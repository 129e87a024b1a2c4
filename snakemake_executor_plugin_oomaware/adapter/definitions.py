"""A job's Definition: digests of all that decides what it computes, for a later run to compare."""

import hashlib
import inspect
import os
import pickle
import re
import secrets
import sys
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from types import CodeType
from typing import Any, NamedTuple

from .. import reads
from ..model.job import Definition, Resources
from . import resuming
from .private import SOFTWARE, Feature, cached, deployment_methods, load, once
from .rules import code_parts, param_functions
from .script_sources import SOURCES, source_of

_WORD = re.compile(r"[\w./-]+|\S")
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_FORMAT_FIELD = re.compile(r"\{(\w+)")

_SOURCE_SUFFIXES = (".py", ".R", ".r", ".Rmd", ".jl", ".rs", ".sh", ".pl", ".rb", ".awk")
_PATH = re.compile(r"[\w./-]+")
_RULE = re.compile(r"^(?:rule|checkpoint) (\w+):.*\n(?:[ \t].*\n)*", re.MULTILINE)
_RULE_REFERENCE = re.compile(r"\b(?:use rule |rules\.|checkpoints\.)(\w+)")
_IMPORT = re.compile(r"^\s*(?:import|from) (\w+)", re.MULTILINE)
_READ_THROUGH_PYTHON = {"snakemake", "pandas", "numpy", "yaml", *sys.stdlib_module_names}
ADOPTING = Feature(
    "adopting an earlier run's jobs",
    {
        "Job": "format_wildcards is_script is_wrapper non_derived_params params",
        "SourceCache": "cache_path open runtime_cache_path",
        "Workflow": "config included linemaps sourcecache",
        "snakemake.settings.types:ConfigSettings": "overwrite_config",
        "snakemake.settings.types:WorkflowSettings": "wrapper_prefix",
        "snakemake.shell:shell": "_process_prefix _process_suffix get_executable",
    },
)


class Fingerprint(NamedTuple):
    ordered: str
    unordered: str  # blind to the order of lists and dicts, and of the words in a text


class _Pair(NamedTuple):
    name: object
    value: object


def definition(job: Any, resources: Resources | None) -> Definition:
    """A group's member has no `resources` here: they may wait for inputs that the group makes."""
    rule, workflow = job.rule, job.dag.workflow
    if not (ADOPTING.is_available(workflow) and SOFTWARE.is_available(workflow)):
        return Definition.parse(_unique(workflow))
    is_alone = resources is not None
    command = job.format_wildcards(rule.shellcmd, jobid=0) if is_alone and rule.shellcmd else ""
    named = {*_PATH.findall(command or rule.shellcmd or "")} - {*job.output}
    parts = {
        "command": command,
        "scripts": {_sources(workflow, path) for path in named if path.endswith(_SOURCE_SUFFIXES)},
        **{kind: _files(getattr(job, kind)) for kind in ("input", "output", "log")},
        "param names": dict(enumerate(rule.params.keys())),
        "resources": dict(sorted((resources or {}).items())),
        "software": _software(job),
    }
    params = enumerate(job.params if is_alone else job.non_derived_params)
    prints = [
        _fingerprint_in(workflow, parts),
        _code(rule),
        *(_param(rule, *each) for each in params),
    ]
    if not command:  # a formatted command shows all that it uses
        prints.append(_used_by_action(rule))
    if job.is_script or job.is_wrapper:
        prints.append(fingerprint(_script(job)))
    if not is_alone:
        prints.append(_used_by_params(rule))
    ordered, unordered = (_short_hash(*each) for each in zip(*prints, strict=True))
    forced_by = (resuming.submission(workflow) or _unique(workflow)) * resuming.is_forced(job)
    return Definition(unordered, ordered, _causes_of_order(rule), forced_by)


@once
def _unique(workflow: Any) -> str:
    """A text that no other run has."""
    return secrets.token_hex(8)


def _param(rule: Any, number: int, value: object) -> Fingerprint:
    """All jobs of a rule may get one large table, which is then read only once."""
    latest: dict[int, tuple[object, Fingerprint]] = cached(rule, _param, dict)
    if number in latest:
        before, known = latest[number]
        texts = type(value) is list and all(type(each) is str for each in value)
        if value is before or (texts and type(before) is list and value == before):
            return known
    latest[number] = value, _fingerprint_in(rule.workflow, value)
    return latest[number][1]


def _files(files: Any) -> dict[str, object]:
    return {"all": list(files), "named": dict(files.items())}


def _software(job: Any) -> dict[str, object]:
    """How the job's software is deployed in this run."""
    workflow = job.dag.workflow
    settings, methods = workflow.deployment_settings, deployment_methods(workflow)
    software: dict[str, object] = {"run": _surroundings(workflow)}
    if "CONDA" in methods and job.conda_env:
        blocks_paths = not settings.conda_not_block_search_path_envvars
        software["conda"] = {"where": str(job.conda_env.address), "blocks": blocks_paths}
    if "APPTAINER" in methods and (image := job.container_img_url):
        version = cached(workflow, image, partial(reads.content, image))
        software["container"] = [image, version, _short_hash(settings.apptainer_args)]
    if "ENV_MODULES" in methods and job.env_modules:
        software["modules"] = _short_hash(*job.env_modules.names)
    if job.is_wrapper:
        software["wrappers"] = str(workflow.workflow_settings.wrapper_prefix)
    return software


@once
def _surroundings(workflow: Any) -> str:
    """What every job of the run starts with."""
    declared = (f"{name}={os.environ.get(name)}" for name in sorted(workflow.envvars))
    precommand = workflow.remote_execution_settings.precommand or ""
    return _short_hash(precommand, *_shell_settings(), *declared)


@once
def _code(rule: Any) -> Fingerprint:
    folder = str(rule.basedir)
    if rule.notebook:
        files = _sources(rule.workflow, os.path.join(folder, str(rule.notebook)))
    else:  # a `run:` block may import a module that the Snakefile does not
        names = () if rule.shellcmd or rule.script else _names_in(rule.run_func.__code__)
        files = _short_hash(*_named_sources(rule.workflow, folder, names))
    return fingerprint([code_parts(rule), files])


def _script(job: Any) -> str:
    """The job runs either Snakemake's copy or the file itself, which may have been edited since."""
    workflow = job.dag.workflow
    if SOURCES.is_available(workflow):
        with suppress(Exception):  # a download, or the Snakefile's code; the job will report it
            source = source_of(job, job.rule.script or job.rule.wrapper)
            files = _sources(workflow, os.fspath(source.file)) if source.is_local else ""
            return _short_hash(source.text, files)
    return _unique(workflow)


@once
def _used_by_action(rule: Any) -> Fingerprint:
    return _fingerprint_in(rule.workflow, rule.run_func)


@once
def _used_by_params(rule: Any) -> Fingerprint:
    return _fingerprint_in(rule.workflow, param_functions(rule))


def _fingerprint_in(workflow: Any, value: object) -> Fingerprint:
    temporary = str(workflow.sourcecache.runtime_cache_path)
    return fingerprint(value, temporary, partial(_unpack, workflow))


def _unpack(workflow: Any, item: Any) -> object:
    """The user's functions, classes and modules count with all that they use in turn."""
    if item is workflow:
        return workflow.config
    if item is workflow.globals.get("rules") or item is workflow.globals.get("checkpoints"):
        return _snakefile(workflow)
    if inspect.isfunction(item) and not reads.is_installed(item.__code__.co_filename):
        space, names = item.__globals__, sorted(set(_names_in(item.__code__)))
        return {
            "code": item.__code__,
            "defaults": [item.__defaults__, item.__kwdefaults__],
            "closure": inspect.getclosurevars(item).nonlocals,
            "globals": {name: space[name] for name in names if name in space},
            "any name": _snakefile(workflow) if {"eval", "globals"} & {*names} else None,
        }
    if inspect.ismodule(item):
        file = getattr(item, "__file__", None)
        return item.__name__ if not file or reads.is_installed(file) else _sources(workflow, file)
    if inspect.isclass(item):
        members = {name: each for name, each in vars(item).items() if name != "__doc__"}
        return [item.__bases__, members] if _is_users_class(item) else repr(item)
    if _is_users_class(type(item)):
        return [type(item), object.__getstate__(item)]
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    return getattr(item, "fget", None) or inspect.getattr_static(item, "__wrapped__", None)


def _is_users_class(kind: type) -> bool:
    functions = filter(inspect.isfunction, vars(kind).values())
    files = {function.__code__.co_filename for function in functions}
    return any(file == "<string>" or not reads.is_installed(file) for file in files)


def _sources(workflow: Any, path: str) -> str:
    """A digest of a script, and of the scripts beside it that it names, directly or not."""

    def digest() -> str:
        found, waiting = set(), [path]
        while waiting:
            if (file := waiting.pop()) not in found:
                found.add(file)
                with suppress(OSError):
                    words = re.findall(r"\w+", Path(file).read_text(errors="replace"))
                    waiting += _named_files(workflow, os.path.dirname(file), words)
        return _short_hash(*sorted(map(reads.content, found)))

    return cached(workflow, (_sources, path), digest) if os.path.isfile(path) else ""


def _named_sources(workflow: Any, folder: str, words: Iterable[str]) -> list[str]:
    return sorted(_sources(workflow, path) for path in _named_files(workflow, folder, words))


def _named_files(workflow: Any, folder: str, words: Iterable[str]) -> Iterator[str]:
    """The folder's scripts, and the modules of its packages, whose name is among the words."""
    for word in set(words) & cached(workflow, (_stems, folder), partial(_stems, folder)):
        stem = os.path.join(folder, word)
        yield from filter(os.path.isfile, (stem + suffix for suffix in _SOURCE_SUFFIXES))
        if os.path.isfile(f"{stem}/__init__.py"):
            yield from map(str, Path(stem).rglob("*.py"))


def _stems(folder: str) -> set[str]:
    with suppress(OSError):
        return {name.partition(".")[0] for name in os.listdir(folder or ".")}
    return set()


def _causes_of_order(rule: Any) -> str:
    """A digest of all that could have put the job's lists into another order, but for chance."""
    workflow = rule.workflow
    seen = reads.of(workflow)
    return cached(rule, (_causes_of_order, len(seen)), lambda: _digest_causes(rule, seen))


def _digest_causes(rule: Any, seen: dict[str, str]) -> str:
    workflow = rule.workflow
    text = _without_other_rules(_snakefile(workflow), rule.name)
    libraries = {*_IMPORT.findall(text)} - _READ_THROUGH_PYTHON - {Path(path).stem for path in seen}
    if libraries or reads.UNSEEN in seen:
        return _unique(workflow)
    variables = (os.environ.get(word, "") for word in re.findall(r"[\"'](\w+)[\"']", text))
    return _short_hash(text, _config_and_data(workflow), *variables)


def sources_digest(workflow: Any) -> str:
    """Of the Snakefiles, the config, and the files that they have read so far."""
    if not ADOPTING.is_available(workflow):
        return _unique(workflow)
    return _short_hash(_snakefile(workflow), _config_and_data(workflow))


def _without_other_rules(snakefile: str, name: str) -> str:
    """A rule stays if what stays refers to it, as `use rule` and `rules.NAME` do."""
    kept: set[str] = set()

    def if_kept(block: re.Match[str]) -> str:
        return block[0] if block[1] in name or block[1] in kept else ""  # a module may add a prefix

    while new := {*_RULE_REFERENCE.findall(text := _RULE.sub(if_kept, snakefile))} - kept:
        kept |= new
    return text


def _config_and_data(workflow: Any) -> str:
    """Without the Snakefiles, and without Snakemake's copies of files."""
    caches = (str(workflow.sourcecache.cache_path), str(workflow.sourcecache.runtime_cache_path))
    files = (
        content
        for path, content in reads.of(workflow).items()
        if path not in workflow.linemaps and not path.startswith(caches)
    )
    return _short_hash(_given_config(workflow), *sorted(files))


@once
def _given_config(workflow: Any) -> str:
    return fingerprint(workflow.config_settings.overwrite_config).ordered


@once
def _snakefile(workflow: Any) -> str:
    """The text of all Snakefiles, without comments and blank lines."""
    kept: list[str] = []
    for text in _snakefiles(workflow):
        lines = text.splitlines()
        with suppress(tokenize.TokenError, SyntaxError):
            for token in tokenize.generate_tokens(iter([f"{x}\n" for x in lines]).__next__):
                if token.type == tokenize.COMMENT:
                    row, column = token.start
                    lines[row - 1] = lines[row - 1][:column]
        kept += filter(None, map(str.rstrip, lines))
    return "\n".join([*kept, ""])


def _shell_settings() -> list[str]:
    """What `shell.executable`, `shell.prefix` and `shell.suffix` have set."""
    shell = load("snakemake.shell:shell")
    return [
        str(each) for each in (shell.get_executable(), shell._process_prefix, shell._process_suffix)
    ]


def _snakefiles(workflow: Any) -> Iterator[str]:
    """The text of each Snakefile, as it was loaded."""
    for source in workflow.included:
        with workflow.sourcecache.open(source, "rb") as file:
            yield file.read().decode(errors="replace")


# Digests of Python values that are the same in every process.


def fingerprint(
    value: object, ignore: str = "", unpack: Callable[[Any], object] = lambda _: None
) -> Fingerprint:
    """`ignore` is cut out of texts. `unpack` may give a value that stands for an object.

    Each object is read once and nothing recurses, so YAML's aliases and deep nesting are cheap.
    """
    seen: dict[int, Fingerprint] = {}
    kept = []  # an object's id is its own only while it lives
    stack: list[tuple[object, list[Any] | None]] = [(value, None)]
    while stack:
        item, parts = stack.pop()
        if parts is not None:
            seen[id(item)] = _combine(item, [seen[id(part)] for part in parts])
        elif id(item) not in seen:
            kept.append(item)
            parts = _parts(item, unpack)
            seen[id(item)] = _leaf(item, ignore) if parts is None else Fingerprint("cycle", "cycle")
            if parts is not None:
                stack += [(item, parts), *((part, None) for part in parts)]
    return seen[id(value)]


def _names_in(code: CodeType) -> Iterator[str]:
    """The names that the code may look up, also through a text that `shell()` formats."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield from _FORMAT_FIELD.findall(constant)


def _short_hash(*words: str) -> str:
    return hashlib.sha256("\0".join(words).encode(errors="backslashreplace")).hexdigest()[:16]


def _parts(item: object, unpack: Callable[[Any], object]) -> list[Any] | None:
    match item:
        case str() | int() | float() | None:
            return None
        case list() | tuple() | set() | frozenset():
            return list(item)
        case Mapping():
            return [_Pair(*pair) for pair in item.items()]
        case CodeType():
            return [_Pair(item.co_code.hex(), _Pair(item.co_consts, item.co_names))]
    with suppress(Exception):  # an object of the user's may answer anything with an error
        return None if (stand_in := unpack(item)) is None else [stand_in]
    return None


def _leaf(item: object, ignore: str) -> Fingerprint:
    if isinstance(item, str):
        kind, text = "text", str(item).replace(ignore, "")
    else:
        kind, text = "object", _ADDRESS.sub("", repr(item)).replace(ignore, "")
        if not isinstance(item, int | float | PurePath | None):
            with suppress(Exception):  # `repr` shows only some rows of a table
                kind = hashlib.sha256(pickle.dumps(item)).hexdigest()
    return Fingerprint(_short_hash(kind, text), _short_hash(kind, *sorted(_WORD.findall(text))))


def _combine(item: object, parts: list[Fingerprint]) -> Fingerprint:
    ordered, unordered = [part.ordered for part in parts], [part.unordered for part in parts]
    if isinstance(item, _Pair):
        return Fingerprint(_short_hash("pair", *ordered), _short_hash("pair", *unordered))
    if isinstance(item, set | frozenset):
        ordered.sort()
    return Fingerprint(_short_hash("list", *ordered), _short_hash("list", *sorted(unordered)))
