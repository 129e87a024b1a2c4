"""Turn the sbatch line of a `cluster-generic` or Snakemake 7 profile into our settings."""

import itertools
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

from ..policy.sbatch_options import FIELD, RESOURCES, TASK_OPTIONS, SbatchOptions, has_ranks
from ..slurm.extra import parse_options

_SEPARATORS = {"&&", ";", "|"}
_PICKS_THE_ID = {"awk", "cut", "grep", "sed", "tail", "tr"}
_WITHOUT_VALUE = re.compile(
    r"--(parsable|exclusive|(no-)?requeue|verbose|quiet|wait|hold|contiguous|no-kill|nice"
    r"|over(subscribe|commit)|get-user-env|use-min-nodes|spread-job)|-[vQWHkOs]"
)
# What the executor does by itself.
_IMPLIED = {
    *("parsable", "quiet", "wait", "verbose", "export=ALL", "open-mode=append"),
    *("cpus-per-task={threads}", "mem={resources.mem}"),
    *("mem={resources.mem_mb}M", "mem={resources.mem_mb}MB", "time={resources.runtime}:00"),
    *(
        f"{option}={{resources.{resource}}}"
        for option, resource in RESOURCES.items()
        if not TASK_OPTIONS.fullmatch(option)
    ),
}
_NAME_FIELD = re.compile(r"\{(rule|wildcards(\.\w+)?)\}")


@dataclass
class Conversion:
    settings: dict[str, str | bool | list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def convert(command: str) -> Conversion:
    """Raise ValueError unless the command is a plain call of sbatch."""
    result = Conversion()
    options = dict(_options(_sbatch_words(command, result)))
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
    if kept := [each for each in templates if each not in _IMPLIED and _is_usable(each, result)]:
        result.settings["oomaware-sbatch-options"] = kept
    return result


def _sbatch_words(command: str, result: Conversion) -> list[str]:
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
        if words not in calls and words[0] not in {"mkdir", *_PICKS_THE_ID}:
            result.problems.append(f"`{' '.join(words)}` is no longer run with each sbatch.")
    return calls[0][1:]


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each option's long name and its value. A `{field}` that stands alone counts as a name."""
    options = []
    for before, word in itertools.pairwise(["", *words]):
        is_value = re.fullmatch(r"--[\w-]+|-\w", before) and not _WITHOUT_VALUE.fullmatch(before)
        if re.fullmatch(r"\{[^{}]*\}", word) and not is_value:
            options.append(f"--field={word}")
        else:
            options.append(word)
    for flag, value, _ in parse_options(options):
        yield (value, "") if flag == "--field" else (flag.lstrip("-"), value)


def _keep_tasks(options: dict[str, str], result: Conversion) -> None:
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


def _take_name(options: dict[str, str], result: Conversion) -> None:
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


def _take_logs(options: dict[str, str], result: Conversion) -> None:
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


def _is_usable(template: str, result: Conversion) -> bool:
    try:
        SbatchOptions.parse([template])
    except ValueError as error:
        spelled = template if template[0] == "{" else f"--{template}"
        result.problems.append(f"{spelled} is left out: {error}.")
        return False
    return True
