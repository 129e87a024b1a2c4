"""Turn the text of a `slurm` profile into that of an `oomaware` profile.

The text is edited in place, at the positions that the YAML parser reports, so that comments,
order, quoting and line ends stay as they are.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from ..errors import UsageError
from .yaml_text import compose

# What follows `slurm-` in the other executor's settings, and `oomaware-` in ours.
SHARED_SETTINGS = frozenset(
    {
        *("array-jobs", "array-limit", "delete-logfiles-older-than", "disable-memory-fudge"),
        *("efficiency-report", "efficiency-report-path", "efficiency-threshold"),
        *("exclude-failed-nodes", "init-seconds-before-status-checks", "jobname-prefix"),
        *("keep-successful-logs", "logdir", "no-account", "no-requeue", "partition-config"),
        *("pass-command-as-script", "qos", "requeue", "reservation", "status-attempts"),
        "status-command",
    }
)
_ARRAYS_NOTE = "Job arrays are on by default. `oomaware-array-jobs: none` turns them off."


@dataclass(frozen=True, slots=True)
class Migration:
    text: str
    notes: tuple[str, ...] = ()  # what the user should know or do


@dataclass(frozen=True, slots=True, order=True)
class _Edit:
    start: int
    end: int
    text: str


def migrate(text: str, path: Path) -> Migration:
    """`path` is for messages only. Raise UsageError if the profile can't be converted safely."""
    root = compose(text, path)
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path}: not a profile; expected lines such as `executor: slurm`")
    blocks = list(_blocks(root))
    pairs = [(_name(key.value), value) for block in blocks for key, value in block.value]
    executors = [str(value.value) for name, value in pairs if name == "executor" and value.value]
    if executors and not any(re.fullmatch(r"slurm|oomaware|\?.*", name) for name in executors):
        raise UsageError(f"{path}: its executor is {executors[0]!r}; only `slurm` can be migrated")
    result = text
    for edit in sorted({e for block in blocks for e in _edits(text, block)}, reverse=True):
        result = result[: edit.start] + edit.text + result[edit.end :]
    if result != text:
        _verify(text, result, path)
    notes = [note for block in blocks for note in _key_notes(block)]
    if "slurm" in executors and not any(name.endswith("-array-jobs") for name, _ in pairs):
        notes.append(_ARRAYS_NOTE)
    if "slurm" in executors and not any(name in ("retries", "restart-times") for name, _ in pairs):
        notes.append("A job comes back larger only if it has retries: add `retries: 3`.")
    if not {"slurm", "oomaware"} & set(executors):
        notes.append("The profile does not name the executor: pass `--executor oomaware`.")
    return Migration(result, tuple(notes))


def _name(key: object) -> str:
    """Snakemake takes `--jobs` for `jobs`."""
    return str(key).removeprefix("--")


def _holds_settings(key: object) -> bool:
    """A template's `?if` or `?for`, or a YAML merge."""
    return str(key).startswith(("?", "<<"))


def _blocks(node: yaml.Node | None) -> Iterator[yaml.MappingNode]:
    """The mappings whose keys are settings."""
    if isinstance(node, yaml.MappingNode):
        yield node
        for key, value in node.value:
            if _holds_settings(key.value):
                yield from _blocks(value)


def _new_name(name: str, siblings: Collection[str]) -> str | None:
    """None for a key that has to go."""
    setting = name.removeprefix("slurm-")
    if name.startswith("slurm-jobstep-"):
        return None
    if setting == name or setting not in SHARED_SETTINGS:
        return name
    return None if f"oomaware-{setting}" in siblings else f"oomaware-{setting}"


def _names(block: yaml.MappingNode) -> list[str]:
    return [_name(key.value) for key, _ in block.value]


def _edits(text: str, block: yaml.MappingNode) -> Iterator[_Edit]:
    names = _names(block)
    for name, (key, value) in zip(names, block.value, strict=True):
        new = _new_name(name, names)
        if new is None:
            yield _commented_out(text, key, value)
        elif new != name:
            yield _replaced(text, key, name, new)
        elif name == "executor" and value.value == "slurm":
            yield _replaced(text, value, "slurm", "oomaware")


def _replaced(text: str, node: yaml.Node, old: str, new: str) -> _Edit:
    start, end = node.start_mark.index, node.end_mark.index
    return _Edit(start, end, new.join(text[start:end].rsplit(old, 1)))


def _commented_out(text: str, key: yaml.Node, value: yaml.Node) -> _Edit:
    start = key.start_mark.index
    lines = text[start : max(key.end_mark.index, value.end_mark.index)].rstrip()
    return _Edit(start, start + len(lines), "# " + re.sub(r"(\r\n|\r|\n)", r"\1# ", lines))


def _key_notes(block: yaml.MappingNode) -> Iterator[str]:
    names = _names(block)
    for name in names:
        new = _new_name(name, names)
        if name.startswith("slurm-jobstep-"):
            yield f"`{name}` is internal to the slurm executor and becomes a comment."
        elif new is None:
            yield f"`{name}` becomes a comment, because its `oomaware-` form is set already."
        elif new.startswith(("slurm-", "slurm_")):
            yield f"`{name}` is not a setting of the slurm executor 2.8, and stays. Check it."


def _unedited(text: str, path: Path) -> list[tuple[str, str]]:
    """The settings that a migration must leave alone, with their values."""
    return [
        (name, yaml.serialize(value))
        for block in _blocks(compose(text, path))
        for name, (_, value) in zip(_names(block), block.value, strict=True)
        if not re.match(r"executor$|slurm-|oomaware-", name) and not _holds_settings(name)
    ]


def _verify(before: str, after: str, path: Path) -> None:
    with suppress(UsageError):
        if _unedited(after, path) == _unedited(before, path):
            return
    raise UsageError(
        f"{path}: can't be edited safely, perhaps because of a YAML anchor, tag or `{{...}}`. "
        "By hand, set `executor: oomaware`, remove `slurm-jobstep-*` and rename each other "
        "`slurm-NAME` to `oomaware-NAME`."
    )
