"""Turn the sbatch line of a `cluster-generic` or Snakemake 7 profile into our settings."""

import itertools
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

from ..model.fields import JOB_FIELD
from ..site.resources import REQUESTING
from ..site.sbatch_options import FIELD, RESOURCE_OF_OPTION, TASK_OPTIONS, SbatchOptions, has_ranks
from ..slurm.sbatch import parse_options
from ..slurm.words import COMMAND
from ..store.log_layout import DATE_FIELD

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
_RULE_FIELD = re.compile(r"\{(name|rulename|rule\.name)\}")
_LOG_FIELD = re.compile(f"{JOB_FIELD.pattern}|{DATE_FIELD.pattern}")
# Without quotes, a call of `date` whose format strftime knows too.
_DATE_CALL = re.compile(r"date (?:-I|--iso-8601|\+((?:%-?[A-MO-Za-z]|[\w./:-])+))")


@dataclass
class Conversion:
    """The settings that replace a submit command, with notes and problems as in Migration."""

    settings: dict[str, str | bool | list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    new_requests: list[str] = field(default_factory=list)  # resources that the command ignored


def convert_command(command: str) -> Conversion:
    """Turn a submit command into settings. Raise ValueError unless it is a plain sbatch call."""
    result = Conversion()
    options = dict(_named_options(_sbatch_words(command, result)))
    _keep_tasks(options, result)
    _take_logs(options, result)
    _take_name(options, result)
    for name in ("requeue", "no-requeue"):
        if options.pop(name, None) is not None:
            result.settings[f"oomaware-{name}"] = True
    if not any(name.startswith("mem") for name in options):
        result.notes.append(
            "The command asked for no memory. Jobs now ask for their mem_mb, which Snakemake "
            "sets to 1000 or more in a profile that has default-resources."
        )
    if not options.keys() & {"cpus-per-task", "cpus-per-gpu"}:
        result.notes.append("The command asked for no CPUs. Jobs now ask for their threads.")
    templates = [f"{name}={value}" if value else name for name, value in options.items()]
    if kept := [
        each for each in templates if each not in _IMPLIED_OPTIONS and _is_usable(each, result)
    ]:
        result.settings["oomaware-sbatch-options"] = kept
    unchanged = SbatchOptions(tuple(kept)).overruled() | {
        RESOURCE_OF_OPTION.get(each.partition("=")[0])
        for each in _IMPLIED_OPTIONS.intersection(templates) - {"cpus-per-task={threads}"}
    }
    result.new_requests = [name for name in REQUESTING if name not in unchanged]
    return result


def _sbatch_words(command: str, result: Conversion) -> list[str]:
    """The arguments of the command's sbatch call. Other commands in it are noted as problems."""
    command = COMMAND.sub(_as_date_field, command)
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
        if words[0] == "mkdir":
            folders = (str(PurePath(word)) for word in words[1:] if re.match(r"(?!-|\d+$)", word))
            unnamed = (folder for folder in folders if folder not in " ".join(calls[0]))
            result.notes += (f"{folder} is no longer made before each job." for folder in unnamed)
        elif words not in calls and words[0] not in _OUTPUT_FILTERS:
            result.problems.append(f"`{' '.join(words)}` is no longer run with each sbatch.")
    return calls[0][1:]


def _as_date_field(command: re.Match[str]) -> str:
    """`{date:%y%m%d}` for `$(date +%y%m%d)`. Any other command stays."""
    call = _DATE_CALL.fullmatch(" ".join(re.sub(r"[$()`'\"]", "", command[0]).split()))
    if not call:
        return command[0]
    return "{date}" if call[1] in (None, "%F", "%Y-%m-%d") else f"{{date:{call[1]}}}"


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
    """Move --job-name from `options` to a setting, and drop a --comment that can't be kept."""
    written = options.pop("job-name", "")
    name = _RULE_FIELD.sub("{rule}", written)
    kept = re.sub(r"[-_.]?(\{[^{}]*\})", lambda m: m[0] if JOB_FIELD.match(m[1]) else "", name)
    if kept:
        result.settings["oomaware-jobname"] = kept
    if kept != name:
        result.notes.append(f"Of the fields in {written}, job names keep the rule and wildcards.")
    if "{" in FIELD.sub("", options.get("comment", "")):
        del options["comment"]
        result.notes.append("--comment is dropped. Each job's comment names its rule already.")


def _take_logs(options: dict[str, str], result: Conversion) -> None:
    """Move --output and --error from `options` to the settings for logs."""
    paths = [options.pop(name) for name in ("output", "error") if name in options]
    kept = [path for path in paths if not path.startswith("/dev/")]
    if paths and not kept:
        return
    old = kept[0] if kept else "slurm-%j.out"
    path = old.replace("%x", options.get("job-name", "%x")).replace("%u", "${USER}")
    if folder := _log_folder(_RULE_FIELD.sub("{rule}", path)):
        result.settings["oomaware-logdir"] = folder
    # sbatch deleted none, and for a rule without `log:` they are the only record.
    result.settings["oomaware-keep-successful-logs"] = True
    below = "" if JOB_FIELD.search(folder) else "/rule_NAME/WILDCARDS"
    new = f"{folder or '.snakemake/slurm_logs'}{below}/JOBID.log"
    result.notes.append(f"SLURM's logs move from {old} to {new}.")


def _log_folder(path: str) -> str:
    """The path's folders, up to one with a field that we lack; "" if there are none.

    Our logs are named by the job's id alone, so what else told them apart becomes a folder.
    """

    def is_known(name: str) -> bool:
        return not re.search(r"%|(?<!\$)\{", _LOG_FIELD.sub("", name))

    names = re.split(r"/(?![^{]*\})", path)
    known = list(itertools.takewhile(is_known, names[:-1]))
    if (folder := "/".join(known)) in ("", "."):  # Snakemake would take "." for the profile's
        return ""
    for match in _LOG_FIELD.finditer("/".join(names[len(known) :])):
        in_default_layout = JOB_FIELD.match(match[0]) and not JOB_FIELD.search(folder)
        if match[0] not in folder and not in_default_layout:
            folder += f"/{match[0]}"
    return folder


def _is_usable(template: str, result: Conversion) -> bool:
    """Whether --oomaware-sbatch-options takes this entry. If not, note the problem."""
    try:
        SbatchOptions.parse([template])
    except ValueError as error:
        spelled = template if template[0] == "{" else f"--{template}"
        result.problems.append(f"{spelled} is left out: {error}.")
        return False
    return True
