"""What we say to sbatch (options, job names and the batch script), and what its replies mean."""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

from ..jobstep.job_variables import for_env
from ..jobstep.steps import SLURMD_SPOOL
from ..model.attempts import Identity
from ..model.fields import JOB_FIELD, fill
from ..model.job import Request
from .environment import without_enclosing_job
from .words import split_words

_LONGEST_REPLY = 1000  # characters
_OWN_LINE = re.compile(r"sbatch: (error|fatal):|(sbatch: )?allocation failure:")
_LAST_WORD = re.compile(r"submission failed|allocation failure")  # the latter with --test-only

# Where /bin/sh is dash, it drops the functions that bash exports, such as `module`. They are still
# in its /proc entry. This prints each as a quoted word, to be given to `env`.
_PRINT_BASH_FUNCTIONS = (
    r"""LC_ALL=C sed -zn "/^BASH_FUNC_/{s/'/'\\\\''/g;s/.*/'&' /p}" /proc/$$/environ"""
    r" 2>/dev/null | tr -d '\000'"
)
# The shell stays, to pass signals on and to start a second companion if the first is killed.
_SCRIPT = """\
#!/bin/sh
set -- {tokens}
{pick_token}set -- {companion} companion {spool} "$1" {staged_log}
export {slurmd_spool}="${{0%/*/*}}"
functions=$({functions})
[ -z "$functions" ] || eval "set -- /usr/bin/env $functions"' "$@"'
"$@" &
companion=$!
for signal in TERM INT HUP USR1 USR2; do
    trap "again=yes; kill -$signal $companion 2>/dev/null" $signal
done
while again=; wait $companion; status=$?; [ "$again" ]; do :; done
[ $status -le 128 ] || exec "$@" resume
exit $status
"""
# The spare task does nothing. Nor does a real one that has got the array's id in the spare's place.
_PICK_TOKEN = """\
shift $SLURM_ARRAY_TASK_ID
[ $# -gt 0 ] && [ "$SLURM_JOB_ID" != "$SLURM_ARRAY_JOB_ID" ] || {{ rm -f -- {log}; exit 0; }}
"""

# The options that the executor sets itself, each with what to tell a user who sets it.
OWNED = {
    "--job-name": "jobs are found by name; use --oomaware-jobname",
    "--output": "use --oomaware-logdir",
    "--error": "use --oomaware-logdir",
    "--open-mode": "a requeued job must keep its log",
    "--mem": "use the resource mem_mb, which can grow",
    "--mem-per-cpu": "use the resource mem_mb_per_cpu, which can grow",
    "--time": "use the resource runtime, which can grow",
    "--partition": "use the resource slurm_partition, whose limits are checked",
    "--array": "use --oomaware-array-jobs",
    "--export": "jobs get all of Snakemake's environment, so set variables there",
    "--wrap": "the job must run our script",
    "--wait": "sbatch must return at once",
    "--quiet": "sbatch must name the job",
    "--test-only": "sbatch must submit the job",
}
_SET_ANYWAY = {("--open-mode", "append"), ("--export", "all")}
_SHORT_OPTIONS = (
    "a:array A:account b:begin B:extra-node-info c:cpus-per-task C:constraint d:dependency D:chdir "
    "e:error F:nodefile G:gpus H:hold i:input J:job-name k:no-kill L:licenses m:distribution "
    "M:clusters n:ntasks N:nodes o:output O:overcommit p:partition q:qos Q:quiet s:oversubscribe "
    "S:core-spec t:time v:verbose w:nodelist W:wait x:exclude"
)
_LONG_OPTION = {f"-{each[0]}": f"--{each[2:]}" for each in _SHORT_OPTIONS.split()}
_LONG_OPTION["--cluster"] = "--clusters"
_VALUE_IS_OPTIONAL = {"--nice", "--exclusive", "--propagate", "--no-kill", "--oom-kill-step"}

_LONGEST_JOB_NAME = 150  # bytes; accounting keeps 255, and a staged log is named after the job


@dataclass(frozen=True, slots=True)
class Submission:
    """One call of sbatch: a job, or an array with one task per token and a spare task."""

    name: str
    request: Request
    tokens: Sequence[str]
    log: str  # a folder to write JOBID.log in, or if `staged` a path that each task adds to
    staged: bool = False
    comment: str = ""
    exclude: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Accepted:
    slurm_id: str
    cluster: str | None = None


class Trouble(Enum):
    """Why sbatch gave no job id."""

    UNCERTAIN = auto()  # the job may have been accepted
    TRANSIENT = auto()
    TOO_MANY = auto()  # a limit on submitted jobs
    BAD_ARRAY = auto()
    PERMANENT = auto()
    UNKNOWN = auto()  # such as a site's own words, which may mean any of these


@dataclass(frozen=True, slots=True)
class Refusal:
    trouble: Trouble
    words: str
    exited_with_0: bool = False  # and printed no id, as a site's wrapper may when it refuses

    @property
    def may_be_the_request(self) -> bool:
        """Whether the request itself may be the cause, so that another could be accepted."""
        return self.trouble in (Trouble.PERMANENT, Trouble.UNKNOWN)


# The call of sbatch.


def arguments(submission: Submission, workdir: str) -> list[str]:
    """The options for sbatch. Here the request's total memory is written in the site's form."""
    request = _with_cpus_for_memory(submission.request)
    own_exclude, extra = take_all(request.extra, "--exclude")
    tasks = len(submission.tokens)
    gpus = f"{request.gpu_model}:{request.gpus}" if request.gpu_model else request.gpus
    memory = "mem" if request.mem_per == "node" else f"mem-per-{request.mem_per}"
    options = {
        "job-name": submission.name,
        "comment": submission.comment,
        "chdir": workdir,
        "output": _output(submission),
        "open-mode": "append",
        "export": "ALL",
        # The limit on running tasks holds back only the spare, so that it seldom gets a node.
        "array": f"0-{tasks}%{tasks}" if tasks > 1 else None,
        "clusters": request.clusters,
        "account": request.account,
        "partition": request.partition,
        "qos": request.qos,
        "constraint": request.constraint,
        "time": request.runtime,
        memory: request.unit_mem_mb,
        "nodes": request.nodes,
        "ntasks": request.tasks,
        "ntasks-per-node": request.tasks_per_node,
        "ntasks-per-gpu": request.tasks_per_gpu,
        "cpus-per-task": request.cpus_per_task,
        "cpus-per-gpu": request.cpus_per_gpu,
        "gpus": gpus if request.gpus and not request.gpus_in_gres else None,
        "gres": request.gres,
        "exclude": ",".join(filter(None, [*own_exclude, *submission.exclude])),
    }
    return ["--parsable", *(f"--{k}={value}" for k, value in options.items() if value), *extra]


def _with_cpus_for_memory(request: Request) -> Request:
    """Under `mem_as="cpus"`, sbatch is asked for CPUs, and for no memory."""
    if request.mem_as not in ("cpus", "none"):
        return request
    request = request.with_node_mem(None)
    if request.mem_as == "none" or request.mem_cpus == request.node_cpus:
        return request
    if request.cpus_per_gpu:
        return replace(request, cpus_per_gpu=request.mem_cpus // request.node_gpus)
    return replace(request, cpus_per_task=request.mem_cpus // request.node_tasks)


def _output(submission: Submission) -> str:
    """The value of --output.

    A backslash in a path turns off all of SLURM's patterns. Such a job has a staged log, and is
    never in an array.
    """
    if "\\" in submission.log:
        return submission.log.replace("\\", "\\\\") + ".0"
    literal = submission.log.replace("%", "%%")
    if not submission.staged:
        return f"{literal}/%j.log"
    return f"{literal}.%a" if len(submission.tokens) > 1 else f"{literal}.0"


def script(submission: Submission, companion: Sequence[str], spool: str) -> str:
    """The batch script, which starts `companion` for the job's or the array task's token."""
    array = len(submission.tokens) > 1
    task = "$SLURM_ARRAY_TASK_ID" if array else "0"
    staged_log = f"{shlex.quote(submission.log)}.{task}" if submission.staged else "''"
    return _SCRIPT.format(
        tokens=" ".join(submission.tokens),
        pick_token=_PICK_TOKEN.format(log=staged_log) if array else "",
        companion=shlex.join(for_env(companion)),
        slurmd_spool=SLURMD_SPOOL,
        functions=_PRINT_BASH_FUNCTIONS,
        spool=shlex.quote(spool),
        staged_log=staged_log,
    )


# What sbatch answers.


_TROUBLE_PATTERNS = {
    Trouble.UNCERTAIN: r"Socket timed out|Zero Bytes were|\((receive|send|shutdown) failure\)"
    r"|Message (receive|send) failure|Connection (reset|timed out)|Unexpected message received",
    Trouble.TOO_MANY: r"(QOS|Assoc)(Max|Grp)Submit|MaxSubmitJob",
    Trouble.TRANSIENT: r"Unable to contact slurm controller|in standby mode|Rate limit exceeded"
    r"|Resource temporarily unavailable|Unable to create job record|MaxJobCount limit"
    r"|Requested nodes are busy|Required partition not available|Connection refused"
    r"|Communication connection failure|problem talking to the database"
    r"|System submissions disabled|Required node not available",
    Trouble.BAD_ARRAY: r"Invalid job array specification",
    Trouble.PERMANENT: r"Invalid (partition name|account or account|node name|time specified)"
    r"|Invalid (qos|feature|license|wckey|generic resource \(gres\)|--[\w-]+) specification"
    r"|Invalid (Trackable RESource|GRES specification|numeric value)|No partition specified"
    r"|(Node|Task|CPU) count specification invalid|More processors requested than permitted"
    r"|Requested (node configuration is not|nodes not in|time limit is invalid|reservation is inv)"
    r"|Memory required by task is not|group not permitted to use|Access denied to requested res"
    r"|Pathname of a file|Job dependency problem|are mutually exclusive"
    r"|(unrecognized|invalid) option|option \S+ (is ambiguous|requires an arg|doesn't allow)"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)|QOSMin|Max(Cpu|Memory|Node|GRES|Billing)Per(User|Account)",
}


def parse_reply(stdout: str, stderr: str = "") -> Accepted | Refusal:
    """Read the job's id from an sbatch that exited with 0.

    A site's banner may hold numbers too. If several lines could be the id, the result is uncertain.
    """
    pattern = r"(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )([\w.-]+))?"
    matches = (re.fullmatch(pattern, line.strip()) for line in stdout.splitlines())
    candidates = {Accepted(match[1], match[2]) for match in matches if match}
    if len(candidates) == 1:
        return candidates.pop()
    if not candidates:
        said = dict.fromkeys(" ".join(text.split()) for text in (stdout, stderr))
        words = "; ".join(filter(None, said))[-_LONGEST_REPLY:] or "it printed no job id"
        return Refusal(Trouble.UNCERTAIN, words, exited_with_0=True)
    return Refusal(Trouble.UNCERTAIN, f"{len(candidates)} lines of its output look like a job id")


def classify(stderr: str) -> Refusal:
    """Tell from its error output why sbatch failed.

    A site's banner may speak of errors too, so only sbatch's own lines count, if there are any.
    """
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    lines = list(filter(_OWN_LINE.match, lines)) or lines
    words = "; ".join(dict.fromkeys(line.removeprefix("sbatch: error: ") for line in lines))
    # sbatch reports its own retries as errors too, so only its last word on the job counts.
    # When a policy refuses, an earlier line names the limit.
    last = next((line for line in reversed(lines) if _LAST_WORD.search(line)), words)
    decisive = words if "accounting/QOS policy" in last else last
    found = (
        trouble for trouble, pattern in _TROUBLE_PATTERNS.items() if re.search(pattern, decisive)
    )
    return Refusal(next(found, Trouble.UNKNOWN), words)


# The user's own options, from `slurm_extra`.


def split_extra(text: str) -> tuple[str, ...]:
    """Split `slurm_extra` into words. Raise ValueError if it is malformed or sets what we set."""
    words = option_words(text)
    for flag, value, spelled in parse_options(words):
        if flag in _VALUE_IS_OPTIONAL and len(spelled) > 1:
            raise ValueError(f"sbatch would take {value!r} for a script; write '{flag}={value}'")
        owned = which_of(OWNED, flag)
        if owned and (owned, value.lower()) not in _SET_ANYWAY:
            raise ValueError(f"it can't set {owned}: {OWNED[owned]}")
    return tuple(words)


def option_words(text: str) -> list[str]:
    """The words that a shell on the submit host would give sbatch. Raises ValueError."""
    words = split_words(text, without_enclosing_job(os.environ) if "$" in text else {})
    if len(words) == 1 and text.strip()[0] in "'\"":  # a layer that a profile left over
        return shlex.split(words[0])
    return words


def take(words: Sequence[str], wanted: str) -> tuple[str | None, tuple[str, ...]]:
    """The last value of a long option, however it is spelled, and the words without it."""
    values, rest = take_all(words, wanted)
    return (values[-1] if values else None), rest


def take_all(words: Sequence[str], wanted: str) -> tuple[list[str], tuple[str, ...]]:
    options = list(parse_options(words))
    values = [value for flag, value, _ in options if flag == wanted]
    rest = tuple(word for flag, _, spelled in options if flag != wanted for word in spelled)
    return values, rest


def signal_batch_step(words: Sequence[str]) -> tuple[str, ...]:
    """Aim `--signal` at the batch step, for a job that has no other step to receive it."""
    value, rest = take(words, "--signal")
    if not value:
        return tuple(words)
    where, _, what = value.rpartition(":")
    return (*rest, f"--signal={'R' if 'R' in where.upper() else ''}B:{what}")


def parse_options(words: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each option's long name, its value and the words that spell it."""
    waiting = list(words)
    while waiting:
        spelled = [waiting.pop(0)]
        match = re.fullmatch(r"(--\w[\w-]*|-[A-Za-z])=?(.*)", spelled[0], re.DOTALL)
        if not match:
            raise ValueError(f"{spelled[0]!r} is not an option; write for example '--nice=5'")
        flag, value = match.groups()
        if spelled[0] == flag and waiting and not re.match(r"--?[A-Za-z]", waiting[0]):
            value = waiting.pop(0)
            spelled.append(value)
        yield _LONG_OPTION.get(flag, flag), value, spelled


def which_of(options: Collection[str], flag: str) -> str | None:
    """Which of the long `options` the flag stands for. sbatch accepts the start of a name."""
    return next((each for each in sorted(options) if len(flag) > 3 and each.startswith(flag)), None)


# A job's name and comment.


@dataclass(frozen=True, slots=True)
class JobName:
    """The start of a job's name. The submitter adds what makes it unique."""

    template: str = "{rule}"
    prefix: str = ""

    @classmethod
    def parse(cls, template: str) -> Self:
        """Raises ValueError."""
        if re.search("[{}]", JOB_FIELD.sub("", template)):
            raise ValueError(
                "write text with {rule}, {wildcards} and {wildcards.NAME}, such as "
                "{rule}-{wildcards.sample}"
            )
        return cls(template)

    def of(self, job: Identity) -> str:
        name = re.sub(r"[^\w+=,.:@-]", "_", fill(self.template, job)) or job.rule
        return (self.prefix + name).encode()[:_LONGEST_JOB_NAME].decode(errors="ignore")


def job_comment(job: Identity) -> str:
    """The job's --comment, as the `slurm` executor writes it: admins' scripts may expect that."""
    values = "_".join(job.wildcards.values()).replace("/", "_")
    return f"rule_{job.rule}_wildcards_{values}" if values else f"rule_{job.rule}"
