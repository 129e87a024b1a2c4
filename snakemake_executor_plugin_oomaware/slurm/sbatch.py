"""What we say to sbatch, and what its answers mean."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..model.request import Request
from .extra import take


@dataclass(frozen=True, slots=True)
class Submission:
    """One call of sbatch: a job, or an array with one task per token."""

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


@dataclass(frozen=True, slots=True)
class Refusal:
    trouble: Trouble
    words: str


_TROUBLES = {
    Trouble.UNCERTAIN: r"Socket timed out|Zero Bytes were|\((receive|send|shutdown) failure\)"
    r"|Message (receive|send) failure|Connection (reset|timed out)|Unexpected message received",
    Trouble.TOO_MANY: r"(QOS|Assoc)\w*Submit",
    Trouble.TRANSIENT: r"Unable to contact slurm controller|in standby mode|Rate limit exceeded"
    r"|Resource temporarily unavailable|Unable to create job record|MaxJobCount limit"
    r"|Requested nodes are busy|Required partition not available|Connection refused"
    r"|Communication connection failure|problem talking to the database"
    r"|System submissions disabled",
    Trouble.BAD_ARRAY: r"Invalid job array specification",
}


def arguments(submission: Submission, workdir: str) -> list[str]:
    request = submission.request
    own_exclude, extra = take(request.extra, "--exclude")
    gpus = f"{request.gpu_model}:{request.gpus}" if request.gpu_model else request.gpus
    memory = "mem" if request.mem_per == "node" else f"mem-per-{request.mem_per}"
    options = {
        "job-name": submission.name,
        "comment": submission.comment,
        "chdir": workdir,
        "output": _output(submission),
        "open-mode": "append",
        "export": "ALL",
        "array": f"0-{len(submission.tokens) - 1}" if len(submission.tokens) > 1 else None,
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


def parse_reply(stdout: str) -> Accepted | Refusal:
    """A banner may hold numbers too. If more than one line could be the id, we don't guess."""
    pattern = r"(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )([\w.-]+))?"
    matches = (re.fullmatch(pattern, line.strip()) for line in stdout.splitlines())
    candidates = {Accepted(match[1], match[2]) for match in matches if match}
    if len(candidates) == 1:
        return candidates.pop()
    return Refusal(Trouble.UNCERTAIN, f"{len(candidates)} lines of its output look like a job id")


def classify(stderr: str) -> Refusal:
    """A site's banner may speak of errors too, so sbatch's own lines count if there are any."""
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    lines = [line for line in lines if re.match(r"sbatch: (error|fatal):", line)] or lines
    words = "; ".join(dict.fromkeys(line.removeprefix("sbatch: error: ") for line in lines))
    # sbatch reports its own retries as errors too, so only its last word on the job counts.
    # When a policy refuses, an earlier line names the limit.
    last = next((line for line in reversed(lines) if "submission failed" in line), words)
    decisive = words if "accounting/QOS policy" in last else last
    found = (trouble for trouble, pattern in _TROUBLES.items() if re.search(pattern, decisive))
    return Refusal(next(found, Trouble.PERMANENT), words)


def _output(submission: Submission) -> str:
    """One backslash turns all of SLURM's patterns off; such a log is staged, and never shared."""
    if "\\" in submission.log:
        return submission.log.replace("\\", "\\\\") + ".0"
    literal = submission.log.replace("%", "%%")
    if not submission.staged:
        return f"{literal}/%j.log"
    return f"{literal}.%a" if len(submission.tokens) > 1 else f"{literal}.0"
