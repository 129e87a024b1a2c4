"""Turn the text of a profile for SLURM into that of an `oomaware` profile.

The text is edited in place, at the positions that the YAML parser reports, so that comments,
order, quoting and line ends stay as they are.
"""

import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from ..errors import UsageError
from ..site.clocks import bare_clocks, complaint, subtraction
from ..site.partition_file import compose
from ..site.sbatch_options import SbatchOptions
from ..slurm.sbatch import split_extra
from .submit_line import convert_command

# What follows `slurm-` in the other executor's settings, and `oomaware-` in ours.
SHARED_SETTINGS = frozenset(
    {
        *("array-jobs", "array-limit", "delete-logfiles-older-than"),
        *("efficiency-report", "efficiency-report-path", "efficiency-threshold"),
        *("exclude-failed-nodes", "init-seconds-before-status-checks", "jobname-prefix"),
        *("keep-successful-logs", "logdir", "no-account", "no-requeue", "partition-config"),
        *("qos", "requeue", "reservation", "status-command"),
    }
)
_EXECUTORS = ("slurm", "cluster-generic", "cluster-sync")
_SUBMIT_KEYS = ("cluster", "cluster-sync", "cluster-generic-submit-cmd", "cluster-sync-submit-cmd")
# The resources that Snakemake 7's own `slurm: true` did not pass on.
_NEW_SINCE_7 = (
    *("gpu", "gpu_model", "gres", "cpus_per_gpu", "tasks_per_node", "tasks_per_gpu"),
    *("qos", "cluster", "clusters", "slurm_cluster"),
)
# Keys that become comments with nothing lost, each with the reason.
_UNNEEDED_KEYS = {
    r"slurm-jobstep-.*": "is internal to the slurm executor",
    r"(slurm|oomaware)-(status-attempts|disable-memory-fudge|pass-command-as-script)": (
        "is not needed by this executor"
    ),
    r"cluster-(generic-)?(status|cancel|sidecar)(-cmd|-nargs)?": "is done by the executor itself",
    r"reason|overwrite-shellcmd|log-service": "is gone since Snakemake 8",
}
# Keys that become comments although they did something, each with what to do instead.
_UNSUPPORTED_KEYS = {
    "cluster-config": "move its values to default-resources and set-resources",
    "jobscript": "if it sets up the job's environment, move that to `precommand`",
    "immediate-submit": "Snakemake must keep running; see `oomaware submit`",
    "stats": "see `oomaware report`",
    "no-shared-fs": "nodes must share .snakemake with the submit host",
    "keep-remote": "use keep-storage-local-copies",
    "default-remote-provider": "use default-storage-provider",
    "default-remote-prefix": "use default-storage-prefix",
    "log-handler-script": "use a logger plugin",
    "wms-monitor": "use a logger plugin",
}


@dataclass(frozen=True, slots=True)
class Migration:
    text: str
    notes: tuple[str, ...]  # what the user should know
    problems: tuple[str, ...]  # what is not converted, or keeps the profile from running


def migrate(text: str, path: Path) -> Migration:
    """Convert a profile's text, or raise UsageError if that is not safe. Errors name `path`."""
    root = compose(text, path)
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path}: not a profile; expected lines such as `executor: slurm`")
    before = list(_settings(root))
    executors = [s.text for s in before if s.name == "executor" and s.text]
    if executors and not any(e in (*_EXECUTORS, "oomaware") or e[0] == "?" for e in executors):
        raise UsageError(
            f"{path}: its executor is {executors[0]!r}; only `slurm` and `cluster-generic` "
            "profiles can be migrated"
        )
    editor = _Editor(text, path, has_executor=bool(executors))
    for setting in before:
        editor.convert(setting)
    result = editor.result()
    after = editor.verified(before, result)
    has_command = any(s.name in _SUBMIT_KEYS and not s.is_off for s in before)
    if set(executors) & set(_EXECUTORS[1:]) and not has_command:
        editor.problems.append("The profile has no submit command, so none was converted.")
    notes = [
        *editor.notes,
        *_about_new_requests(editor.new_requests, after),
        *_advice(after, converted=result != text and "oomaware" not in executors),
    ]
    return Migration(result, tuple(notes), (*editor.problems, *_bad_values(after, result)))


@dataclass(frozen=True, slots=True)
class _Setting:
    """One key and value of a profile. `siblings` are the names of all keys in its mapping."""

    key: yaml.Node
    value: yaml.Node
    siblings: Collection[str]

    @property
    def name(self) -> str:
        return _key_name(self.key)

    @property
    def text(self) -> str:
        return self.value.value.strip() if isinstance(self.value, yaml.ScalarNode) else ""

    @property
    def is_off(self) -> bool:
        is_plain = isinstance(self.value, yaml.ScalarNode)
        return is_plain and self.text.lower() in ("", "false", "no", "off", "null", "~")


def _key_name(key: yaml.Node) -> str:
    """A key without leading dashes, since Snakemake takes `--jobs` for `jobs`."""
    return str(key.value).removeprefix("--")


def _settings(node: yaml.Node | None) -> Iterator[_Setting]:
    """The profile's settings, also those in a template's `?if` or `?for` or in a YAML merge."""
    if isinstance(node, yaml.MappingNode):
        names = {_key_name(key) for key, _ in node.value}
        for key, value in node.value:
            if _key_name(key).startswith(("?", "<<")):
                yield from _settings(value)
            else:
                yield _Setting(key, value, names)


@dataclass
class _Editor:
    """Collects the edits to a profile's text, and what to tell the user about them."""

    text: str
    path: Path
    has_executor: bool
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    new_requests: list[str] = field(default_factory=list)  # resources that had no effect before
    _edits: dict[tuple[int, int], str] = field(default_factory=dict)
    _touched: set[str] = field(default_factory=set)  # keys that were changed, removed or added

    def convert(self, setting: _Setting) -> None:
        name = setting.name
        ours = name.replace("slurm-", "oomaware-", 1)
        if name == "executor" and setting.text in _EXECUTORS:
            self._touched.add(name)
            self._replace(setting.value, setting.text, "oomaware")
        elif name in ("slurm", *_SUBMIT_KEYS):
            self._comment_out(setting, {} if setting.is_off else self._replacement(setting))
        elif name.startswith("slurm-") and name.removeprefix("slurm-") in SHARED_SETTINGS:
            if ours in setting.siblings:
                self._comment_out(setting, {})
                self.notes.append(f"`{name}` becomes a comment, because `{ours}` is set already.")
            else:
                self._touched |= {name, ours}
                self._replace(setting.key, name, ours)
        elif name in _UNSUPPORTED_KEYS:
            self._comment_out(setting, {})
            if not setting.is_off:
                self.problems.append(f"`{name}` becomes a comment: {_UNSUPPORTED_KEYS[name]}.")
        elif why := next(
            (why for key, why in _UNNEEDED_KEYS.items() if re.fullmatch(key, name)), None
        ):
            self._comment_out(setting, {})
            self.notes.append(f"`{name}` {why}, and becomes a comment.")
        elif name.startswith(("slurm-", "slurm_")):
            self.notes.append(f"`{name}` is not a setting of the slurm executor 2.8, and stays.")

    def result(self) -> str:
        text = self.text
        for (start, end), new in sorted(self._edits.items(), reverse=True):
            text = text[:start] + new + text[end:]
        return text

    def verified(self, before: list[_Setting], result: str) -> list[_Setting]:
        """Parse the edited text. Raise UsageError if an edit changed another setting too."""

        def untouched(settings: list[_Setting]) -> list[tuple[str, str]]:
            kept = (each for each in settings if each.name not in self._touched)
            return [(each.name, yaml.serialize(each.value)) for each in kept]

        with suppress(UsageError):
            after = list(_settings(compose(result, self.path)))
            if untouched(after) == untouched(before):
                return after
        raise UsageError(
            f"{self.path}: can't be edited safely, perhaps because of a YAML anchor, tag or "
            "`{...}`. Write each setting as a plain `key: value` line, and try again."
        )

    def _replacement(self, setting: _Setting) -> dict[str, object]:
        """The settings that replace `slurm: true` or a submit command."""
        new: dict[str, object] = {} if self.has_executor else {"executor": "oomaware"}
        self.has_executor |= not setting.key.start_mark.column  # not in a template's branch
        if setting.name == "slurm":
            self.new_requests += _NEW_SINCE_7
            return new
        try:
            conversion = convert_command(setting.text)
        except ValueError as error:
            raise UsageError(
                f"{self.path}: can't convert `{setting.name}`: {error}. Replace it with an sbatch "
                "line such as `sbatch --mem={resources.mem_gb}G`, and try again."
            ) from None
        self.notes += conversion.notes
        self.problems += conversion.problems
        self.new_requests += conversion.new_requests
        for name, value in conversion.settings.items():
            if name in setting.siblings:
                self.problems.append(f"`{name}` is set already, and does not become {value}.")
            else:
                new[name] = value
        return new

    def _replace(self, node: yaml.Node, old: str, new: str) -> None:
        start, end = node.start_mark.index, node.end_mark.index
        self._edits[start, end] = new.join(self.text[start:end].rsplit(old, 1))

    def _comment_out(self, setting: _Setting, new: dict[str, object]) -> None:
        """Turn the setting into a comment, below the new settings that take its place."""
        self._touched |= {setting.name, *new}
        start = setting.key.start_mark.index
        end = max(setting.key.end_mark.index, setting.value.end_mark.index)
        old = self.text[start:end].rstrip()
        dumped = yaml.safe_dump(new, sort_keys=False, width=sys.maxsize, allow_unicode=True)
        lines = dumped.replace("\n- ", "\n  - ").splitlines() if new else []
        line_end = "\r\n" if "\r\n" in self.text else "\n"
        added = "".join(line + line_end + " " * setting.key.start_mark.column for line in lines)
        comment = "# " + re.sub(r"(\r\n|\r|\n)", r"\1# ", old)
        self._edits[start, start + len(old)] = added + comment


def _advice(settings: list[_Setting], *, converted: bool) -> Iterator[str]:
    names = {setting.name for setting in settings}
    if not any(s.name == "executor" and s.text == "oomaware" for s in settings):
        yield "The profile does not name the executor: pass `--executor oomaware`."
    elif converted:
        if "oomaware-array-jobs" not in names:
            yield "Job arrays are on from SLURM 24.11. `oomaware-array-jobs: none` turns them off."
        if "oomaware-oom-retries" not in names:
            yield "An OOM kill is retried by default. `retries: 0` in a rule forbids a second run."
    if "executor" in names and "jobs" not in names:
        yield "The profile does not say how many jobs may run at once: pass `--jobs 100`."


def _about_new_requests(names: list[str], settings: list[_Setting]) -> Iterator[str]:
    """Name the resources that now reach SLURM: first the profile's, then a Snakefile's."""
    resources, unseen = _resources(settings), []
    for name in dict.fromkeys(names):
        spellings = (name, "mem", "mem_mib") if name == "mem_mb" else (name,)
        written = (f"{s}={text}" for s in spellings for _, text in _values_of(s, resources))
        if values := ", ".join(dict.fromkeys(written)):
            yield f"The profile's {values} did not reach sbatch, and now becomes a request."
        else:
            unseen.append(name)
    if unseen:
        yield (
            "These resources did not reach sbatch, and now become requests if a rule sets them: "
            f"{', '.join(unseen)}. `oomaware plan` shows what jobs will ask for."
        )


def _resources(settings: list[_Setting]) -> list[yaml.Node]:
    return [s.value for s in settings if s.name in ("default-resources", "set-resources")]


def _bad_values(settings: list[_Setting], profile: str) -> Iterator[str]:
    """Describe values that Snakemake loads but that fail in a run. Expressions are skipped."""
    options = [s.value for s in settings if s.name == "oomaware-sbatch-options"]
    if any(isinstance(node, yaml.MappingNode) for node in options):
        yield "Snakemake skips `oomaware-sbatch-options` unless it is a list of NAME=VALUE."
    resources = _resources(settings)
    lists = (node.value for node in options if isinstance(node, yaml.SequenceNode))
    listed = (item.value for items in lists for item in items)
    clocks = set(bare_clocks(profile))
    for name in sorted(SbatchOptions(tuple(map(str, listed))).time_resources()):
        for line, text in _values_of(name, resources):
            if (line, text) in clocks:
                yield f"Line {line}, {name}: {complaint(text)}."
            elif problem := subtraction(text):
                yield f"Line {line}, {name}: {problem}."
            elif name == "runtime" and re.fullmatch(r"[\d-]+(:\d+)+", text.strip("'\" ")):
                yield f"Line {line}, runtime: Snakemake misreads {text}; write it as 90m or 2h."
    if any("{resources.slurm_extra}" in yaml.serialize(node) for node in options):
        return  # then its flags are read like those of the submit command
    for line, text in _values_of("slurm_extra", resources):
        if text.lstrip("'\" ").startswith("-"):
            try:
                split_extra(text)
            except ValueError as error:
                yield f"Line {line}, slurm_extra: {error}."


def _values_of(resource: str, nodes: Iterable[yaml.Node]) -> Iterator[tuple[int, str]]:
    """The line and text of each `RESOURCE: TEXT` and `[RULE:]RESOURCE=TEXT`."""
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.value == resource and isinstance(value, yaml.ScalarNode):
                    yield value.start_mark.line + 1, value.value
                else:
                    yield from _values_of(resource, [value])
        elif isinstance(node, yaml.SequenceNode):
            yield from _values_of(resource, node.value)
        elif match := re.fullmatch(rf"(?:\w+:)?{resource}=(.*)", node.value, re.DOTALL):
            yield node.start_mark.line + 1, match[1]
