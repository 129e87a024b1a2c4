"""Has Snakemake build a Python or R script's preamble and command, without running the script."""

import inspect
import io
import os
import re
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

from ..jobstep.late_values import STAND_INS, WIDTH
from ..jobstep.script import Script
from .direct_commands import CommandBuilder, NeedsSnakemake, ShellCall, call_rule, with_globals
from .private import Feature, do_nothing, load, patch, with_values
from .script_sources import SOURCES, Source, source_of

SCRIPTS = Feature(
    "running scripts and wrappers directly",
    {
        **SOURCES.names,
        "snakemake.script:PythonScript": (
            "_execute_cmd _get_python_version execute_script get_preamble write_script"
        ),
        "snakemake.script:RScript": "_execute_cmd execute_script get_preamble write_script",
        "snakemake.sourcecache:SourceFile": "get_filename",
    },
)

_CLASSES = {"python": "snakemake.script:PythonScript", "r": "snakemake.script:RScript"}
_UNKNOWN_PYTHON = "only the node knows which Python its modules or its environment bring"


class _PaddedText(str):
    """A pickle notes the length of each text, so this one leaves room for the node's value."""

    def __reduce__(self) -> tuple[Callable[[str], str], tuple[str]]:
        return str.rstrip, (self.ljust(WIDTH),)


class _PaddedNumber(int):
    def __reduce__(self) -> tuple[type[int], tuple[str]]:
        return int, (str(self).ljust(WIDTH),)


_PADDED = {
    name: _PaddedNumber(value) if isinstance(value, int) else _PaddedText(value)
    for name, value in STAND_INS.items()
}


def build_script(
    job: Any, runs: list[dict[str, Any]], builder: CommandBuilder
) -> tuple[ShellCall, Script]:
    """`runs` has the arguments of the rule's function, for each time that it is to run."""
    source = source_of(job, _name_in(job, runs[0]))
    if source.language not in _CLASSES:
        raise NeedsSnakemake("its script is neither Python nor R")
    if any(isinstance(value, Iterator) for value in job.params):
        raise NeedsSnakemake("one of its params is an iterator, which can be read only once")
    name = f"tmp{secrets.token_hex(8)}.{source.file.get_filename()}"
    path = os.path.abspath(f".snakemake/scripts/{name}")
    scripts = [_snakemakes_script(job, source, arguments) for arguments in runs]
    warnings: list[str] = []
    execute = _disarmed(scripts[0], runs[0], builder.shell, warnings.append)
    call = builder.capture(partial(execute, path))
    return call, Script(
        path=path,
        preambles=[_preamble(each, source) for each in scripts],
        source=source.text,
        origin=os.fspath(source.file) if source.is_local else "",
        keep=not runs[0]["cleanup_scripts"],
        warnings=warnings,
    )


def _name_in(job: Any, arguments: dict[str, Any]) -> Any:
    """What follows `script:` or `wrapper:`. Snakemake evaluates that again for each job."""
    names: list[Any] = []
    directive = "wrapper" if job.is_wrapper else "script"
    call_rule(job, arguments, directive, lambda name, *_, **__: names.append(name))
    return names[0]


def _snakemakes_script(job: Any, source: Source, arguments: dict[str, Any]) -> Any:
    resources = arguments["resources"]
    values = dict(resources.items())
    values |= {name: padded for name, padded in _PADDED.items() if values.get(name) == padded}
    known = {
        **arguments,
        "path": source.file,
        "source": source.text,
        "is_local": source.is_local,
        "cache_path": source.copy,
        "input_": arguments["input"],
        "resources": with_values(resources, values),
        "config": job.rule.run_func.__globals__["config"],  # a module has its own
        "rulename": arguments["rule"],
    }
    kind = load(_CLASSES[source.language or ""])
    return kind(**{name: known[name] for name in inspect.signature(kind).parameters})


def _preamble(script: Any, source: Source) -> str:
    """All that Snakemake writes before the source."""
    file = io.BytesIO()
    script.write_script(script.get_preamble(), file)
    if not (text := file.getvalue().decode()).endswith(source.text):
        raise NeedsSnakemake("this Snakemake puts its preamble inside the script")
    return text.removesuffix(source.text)


def _disarmed(
    script: Any, arguments: dict[str, Any], shell: Callable[..., None], warn: Callable[[str], None]
) -> Callable[[str], None]:
    """The script's `execute_script`, with this `shell()` and without its questions to the node."""
    logger = SimpleNamespace(warning=warn, info=do_nothing, debug=do_nothing)
    start, execute = (
        MethodType(with_globals(method, shell=shell, logger=logger), script)
        for method in (type(script)._execute_cmd, type(script).execute_script)
    )

    def start_only(command: str, *, read: bool = False, **options: Any) -> None:
        if read:
            raise NeedsSnakemake(_UNKNOWN_PYTHON)
        start(command, **options)

    patch(script, _execute_cmd=start_only)
    if hasattr(script, "_get_python_version"):
        patch(script, _get_python_version=partial(_conda_python, arguments))
    return execute


def _conda_python(arguments: dict[str, Any]) -> tuple[int, int]:
    """The version, from the name that `python` links to. Asking would run the user's shell code."""
    if not arguments["env_modules"]:
        python = Path(arguments["conda_env"], "bin/python")
        if not python.exists():  # the environment goes by a name
            python = Path(arguments["conda_base_path"], "envs", python)
        if found := re.fullmatch(r"python(\d)\.(\d+)\w*", python.resolve().name):
            return int(found[1]), int(found[2])
    raise NeedsSnakemake(_UNKNOWN_PYTHON)
