"""The digest by which history tells the versions of a rule apart. It must never change."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any

from .compat import SOFTWARE, once

_ADDRESS = re.compile(r"0x[0-9a-f]+")


@once
def code(rule: Any) -> str:
    """What the rule runs, and with which software."""
    return digest(code_parts(rule))


def code_parts(rule: Any) -> list[object]:
    script = rule.script or rule.notebook
    action = rule.shellcmd or script or rule.wrapper or rule.run_func.__code__
    if not SOFTWARE.is_available(rule.workflow):
        return [action, _content(Path(str(rule.basedir)), script)]
    files = [_content(Path(str(rule.basedir)), name) for name in (script, rule.conda_env)]
    return [action, files, rule.container_img, rule.env_modules and rule.env_modules.names]


def digest(value: object) -> str:
    """For small values."""
    return hashlib.sha256(json.dumps(_plain(value)).encode()).hexdigest()[:16]


def _content(folder: Path, name: object) -> object:
    try:
        return hashlib.sha256((folder / str(name)).read_bytes()).hexdigest()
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
    return _ADDRESS.sub("", repr(value))
