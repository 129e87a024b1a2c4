"""What we say to sbatch, and what its answers mean."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..model.request import Request
from .extra import take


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
        """Rather than the moment: only then could another request help."""
        return self.trouble in (Trouble.PERMANENT, Trouble.UNKNOWN)


_LONGEST_REPLY = 1000  # characters
_OWN_LINE = re.compile(r"sbatch: (error|fatal):|(sbatch: )?allocation failure:")
_LAST_WORD = re.compile(r"submission failed|allocation failure")  # the latter with --test-only
_TROUBLES = {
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


def arguments(submission: Submission, workdir: str) -> list[str]:
    request = _with_cpus_for_memory(submission.request)
    own_exclude, extra = take(request.extra, "--exclude")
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
        memory: request.mem_mb,
        "nodes": request.nodes,
        "ntasks": request.tasks,
        "ntasks-per-node": request.tasks_per_node,
        "ntasks-per-gpu": request.tasks_per_gpu,
        "cpus-per-task": request.cpus_per_task,
        "cpus-per-gpu": request.cpus_per_gpu,
        "gpus": gpus if request.gpus and not request.gpus_in_gres else None,
        "gres": request.gres,
        "exclude": ",".join(filter(None, [own_exclude, *submission.exclude])),
    }
    return ["--parsable", *(f"--{k}={value}" for k, value in options.items() if value), *extra]


def parse_reply(stdout: str, stderr: str = "") -> Accepted | Refusal:
    """A banner may hold numbers too. If more than one line could be the id, we don't guess."""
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
    """A site's banner may speak of errors too, so sbatch's own lines count if there are any."""
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    lines = list(filter(_OWN_LINE.match, lines)) or lines
    words = "; ".join(dict.fromkeys(line.removeprefix("sbatch: error: ") for line in lines))
    # sbatch reports its own retries as errors too, so only its last word on the job counts.
    # When a policy refuses, an earlier line names the limit.
    last = next((line for line in reversed(lines) if _LAST_WORD.search(line)), words)
    decisive = words if "accounting/QOS policy" in last else last
    found = (trouble for trouble, pattern in _TROUBLES.items() if re.search(pattern, decisive))
    return Refusal(next(found, Trouble.UNKNOWN), words)


def _with_cpus_for_memory(request: Request) -> Request:
    """Under `mem_as="cpus"`, sbatch is asked for CPUs, and for no memory."""
    if request.mem_as not in ("cpus", "none"):
        return request
    request = replace(request, mem_mb=None)
    if request.mem_as == "none" or request.mem_cpus == request.node_cpus:
        return request
    if request.cpus_per_gpu:
        return replace(request, cpus_per_gpu=request.mem_cpus // request.node_gpus)
    return replace(request, cpus_per_task=request.mem_cpus // request.node_tasks)


def _output(submission: Submission) -> str:
    """One backslash turns all of SLURM's patterns off; such a log is staged, and never shared."""
    if "\\" in submission.log:
        return submission.log.replace("\\", "\\\\") + ".0"
    literal = submission.log.replace("%", "%%")
    if not submission.staged:
        return f"{literal}/%j.log"
    return f"{literal}.%a" if len(submission.tokens) > 1 else f"{literal}.0"
