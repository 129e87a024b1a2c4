"""Turn the text of a profile for SLURM into that of an `oomaware` profile.

The text is edited in place, at the positions that the YAML parser reports, so that comments,
order, quoting and line ends stay as they are.
"""

import itertools
import re
import shlex
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import yaml

from ..errors import UsageError
from ..site.partition_file import compose
from ..site.sbatch_options import FIELD, RESOURCE_OF_OPTION, TASK_OPTIONS, SbatchOptions, has_ranks
from ..slurm.sbatch import parse_options, split_extra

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

# In a submit command:
_SEPARATORS = {"&&", ";", "|"}
_OUTPUT_FILTERS = {"awk", "cut", "grep", "sed", "tail", "tr"}
_FLAG_WITHOUT_VALUE = re.compile(
    r"--(parsable|exclusive|(no-)?requeue|verbose|quiet|wait|hold|contiguous|no-kill|nice"
    r"|over(subscribe|commit)|get-user-env|use-min-nodes|spread-job)|-[vQWHkOs]"
)
# sbatch options that are dropped, since the executor does the same by itself.
_IMPLIED_OPTIONS = {
    *("parsable", "quiet", "wait", "verbose", "export=ALL", "open-mode=append"),
    *("cpus-per-task={threads}", "mem={resources.mem}"),
    *("mem={resources.mem_mb}M", "mem={resources.mem_mb}MB", "time={resources.runtime}:00"),
    *(
        f"{option}={{resources.{resource}}}"
        for option, resource in RESOURCE_OF_OPTION.items()
        if not TASK_OPTIONS.fullmatch(option)
    ),
}
_NAME_FIELD = re.compile(r"\{(rule|wildcards(\.\w+)?)\}")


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
        *_advice(after, converted=result != text and "oomaware" not in executors),
    ]
    return Migration(result, tuple(notes), (*editor.problems, *_bad_values(after)))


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
            return new
        try:
            conversion = _convert_command(setting.text)
        except ValueError as error:
            raise UsageError(
                f"{self.path}: can't convert `{setting.name}`: {error}. Replace it with an sbatch "
                "line such as `sbatch --mem={resources.mem_gb}G`, and try again."
            ) from None
        self.notes += conversion.notes
        self.problems += conversion.problems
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
            yield "Job arrays are on by default. `oomaware-array-jobs: none` turns them off."
        if "oomaware-oom-retries" not in names:
            yield "An OOM kill is retried by default. `retries: 0` in a rule forbids a second run."
    if "executor" in names and "jobs" not in names:
        yield "The profile does not say how many jobs may run at once: pass `--jobs 100`."


def _bad_values(settings: list[_Setting]) -> Iterator[str]:
    """Describe values that Snakemake loads but that fail in a run. Expressions are skipped."""
    options = [s.value for s in settings if s.name == "oomaware-sbatch-options"]
    if any(isinstance(node, yaml.MappingNode) for node in options):
        yield "Snakemake skips `oomaware-sbatch-options` unless it is a list of NAME=VALUE."
    resources = [s.value for s in settings if s.name in ("default-resources", "set-resources")]
    for line, text in _values_of("runtime", resources):
        if re.fullmatch(r"[\d-]+(:\d+)+", text.strip("'\" ")):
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


# From a submit command to settings.


@dataclass
class _Conversion:
    """The settings that replace a submit command, with notes and problems as in Migration."""

    settings: dict[str, str | bool | list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def _convert_command(command: str) -> _Conversion:
    """Turn a submit command into settings. Raise ValueError unless it is a plain sbatch call."""
    result = _Conversion()
    options = dict(_named_options(_sbatch_words(command, result)))
    _keep_tasks(options, result)
    _take_name(options, result)
    _take_logs(options, result)
    for name in ("requeue", "no-requeue"):
        if options.pop(name, None) is not None:
            result.settings[f"oomaware-{name}"] = True
    if not any(name.startswith("mem") for name in options):
        result.notes.append(
            "The command asked for no memory. Jobs now ask for their mem_mb, which Snakemake "
            "sets to 1000 or more in a profile that has default-resources."
        )
    templates = (f"{name}={value}" if value else name for name, value in options.items())
    if kept := [
        each for each in templates if each not in _IMPLIED_OPTIONS and _is_usable(each, result)
    ]:
        result.settings["oomaware-sbatch-options"] = kept
    return result


def _sbatch_words(command: str, result: _Conversion) -> list[str]:
    """The arguments of the command's sbatch call. Other commands in it are noted as problems."""
    if re.search(r"\$\(|`", command):
        raise ValueError("it runs other commands to make its options")
    joined = re.sub(r"\\\s|(?<=[&|;])\s*\n|\n(?=\s*[-{])", " ", command.strip())
    joined = re.sub(r"\$\{\{(\w+)\}\}", r"${\1}", joined).replace("\n", " ; ")
    lexer = shlex.shlex(joined, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    groups = itertools.groupby(lexer, _SEPARATORS.__contains__)
    commands = [list(words) for is_separator, words in groups if not is_separator]
    calls = [words for words in commands if PurePath(words[0]).name == "sbatch"]
    if len(calls) != 1:
        raise ValueError("it is not a plain sbatch line")
    for words in commands:
        if words not in calls and words[0] not in {"mkdir", *_OUTPUT_FILTERS}:
            result.problems.append(f"`{' '.join(words)}` is no longer run with each sbatch.")
    return calls[0][1:]


def _named_options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each option's long name and its value. A `{field}` that stands alone counts as a name."""
    options = []
    for before, word in itertools.pairwise(["", *words]):
        is_value = re.fullmatch(r"--[\w-]+|-\w", before) and not _FLAG_WITHOUT_VALUE.fullmatch(
            before
        )
        if re.fullmatch(r"\{[^{}]*\}", word) and not is_value:
            options.append(f"--field={word}")
        else:
            options.append(word)
    for flag, value, _ in parse_options(options):
        yield (value, "") if flag == "--field" else (flag.lstrip("-"), value)


def _keep_tasks(options: dict[str, str], result: _Conversion) -> None:
    """Ask for the same tasks as before: the line does not tell MPI ranks from threads."""
    if not has_ranks(options):
        for name in ("nodes", "ntasks", "ntasks-per-node"):  # each is 1, which is the default
            options.pop(name, None)
        return
    if options.keys() & {"cpus-per-task", "cpus-per-gpu"}:
        return
    # Our default of `threads` CPUs for each task would multiply the job's CPUs.
    if [name for name in options if TASK_OPTIONS.fullmatch(name)] == ["nodes"]:
        options["cpus-per-task"] = "-1"
        result.notes.append("cpus-per-task=-1 leaves the tasks and CPUs to SLURM, as before.")
    else:
        options["cpus-per-task"] = "1"
        result.notes.append(
            "Jobs keep their tasks, with one CPU each. If no rule starts MPI ranks, replace the "
            "entries for tasks and CPUs with cpus-per-task=N, which keeps a job on one node."
        )


def _take_name(options: dict[str, str], result: _Conversion) -> None:
    """Move --job-name from `options` to a setting, and drop a --comment that can't be kept."""
    written = options.pop("job-name", "")
    name = re.sub(r"\{(name|rulename|rule\.name)\}", "{rule}", written)
    kept = re.sub(r"[-_.]?(\{[^{}]*\})", lambda m: m[0] if _NAME_FIELD.match(m[1]) else "", name)
    if kept:
        result.settings["oomaware-jobname"] = kept
    if kept != name:
        result.notes.append(f"Of the fields in {written}, job names keep the rule and wildcards.")
    if "{" in FIELD.sub("", options.get("comment", "")):
        del options["comment"]
        result.notes.append("--comment is dropped. Each job's comment names its rule already.")


def _take_logs(options: dict[str, str], result: _Conversion) -> None:
    """Move --output and --error from `options` to the settings for logs."""
    paths = [options.pop(name) for name in ("output", "error") if name in options]
    kept = [path for path in paths if not path.startswith("/dev/")]
    if paths and not kept:
        return
    old = kept[0] if kept else "slurm-%j.out"
    if folder := re.split(r"[{%]", old)[0].rpartition("/")[0]:
        result.settings["oomaware-logdir"] = folder
    # sbatch deleted none, and for a rule without `log:` they are the only record.
    result.settings["oomaware-keep-successful-logs"] = True
    result.notes.append(
        f"SLURM's logs move from {old} to {folder or '.snakemake/slurm_logs'}/rule_NAME/."
    )


def _is_usable(template: str, result: _Conversion) -> bool:
    """Whether --oomaware-sbatch-options takes this entry. If not, note the problem."""
    try:
        SbatchOptions.parse([template])
    except ValueError as error:
        spelled = template if template[0] == "{" else f"--{template}"
        result.problems.append(f"{spelled} is left out: {error}.")
        return False
    return True
