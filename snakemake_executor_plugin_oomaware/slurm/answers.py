"""Reading what SLURM says: its states, ids and sizes, squeue, sacct, and lines in a job's log."""

import itertools
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from functools import lru_cache

from ..model.attempts import Cause, SlurmStatus

# The name comes last, as only it can hold the separator. Partition, QOS and account share a cell.
SQUEUE_FORMAT = (
    "JobArrayID:|,JobID:|,State:|,Reason:|,exit_code:|,DerivedEC:|,RestartCnt:|,PreemptTime:|,"
    "NodeList:|,tres-alloc:|,TimeLimit:|,TimeUsed:|,Partition:;,QOS:;,Account:|,Cluster:|,Name:|"
)
SACCT_FORMAT = (
    "JobID,JobIDRaw,State,ExitCode,DerivedExitCode,NodeList,AllocTRES,Timelimit,Elapsed,"
    "Partition,Submit,TRESUsageInTot"
)
# An exit status as CODE:SIGNAL, and as the raw number that older releases of squeue print.
_OOM_STATUS = ("0:125", "253")
_SIGKILL_STATUS = ("0:9", "9")
# Our own reason for a job that ended by itself, if all that SLURM says is that a step got SIGKILL.
STEP_KILLED = "StepKilled"

_HELD_STATES = {"REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"}
_HELD_REASON = re.compile(r"JobHeld|JobHold|ReservationDeleted|requeued.(in.)?(held|special)")
_LASTING_REASON = re.compile(
    r"DependencyNeverSatisfied|Invalid(Account|QOS)|(QOS|Assoc)Max\w*Per(Job|Node)|QOSMin"
    r"|Partition(TimeLimit|Config)|MaxMemPerLimit|BadConstraints|(QOS|Account)NotAllowed"
    r"|Job's.(QOS|account).not.(permitted|known)"
)
_ADMIN_REASON = re.compile(r"Partition(NodeLimit|Down|Inactive)|ReqNodeNotAvail")

# What follows "DUE TO" in the line with which SLURM ends a job's log.
_DUE_TO = {
    "TIME LIMIT": Cause.TIMEOUT,
    "PREEMPTION": Cause.PREEMPTED,
    "JOB REQUEUE": Cause.PREEMPTED,
    "NODE FAILURE": Cause.NODE_FAIL,
}

_JOB_IDS = re.compile(r"(\d+)(?:_(?:\d+|\[([\d,:-]+)(?:%\d+)?\]))?")
_HOST = re.compile(r"(?:[^,\s\[\]]|\[[^\]]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_HOST_RANGE = re.compile(r"([0-9]+)-([0-9]+)")
_NO_NODES = {"", "(null)", "None", "None assigned", "n/a"}


# States, and reasons to pend.


class State(StrEnum):
    """The states that we act on. Any other means that the job may yet run or write."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    COMPLETING = "COMPLETING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    TIMEOUT = "TIMEOUT"
    NODE_FAIL = "NODE_FAIL"
    BOOT_FAIL = "BOOT_FAIL"
    PREEMPTED = "PREEMPTED"
    DEADLINE = "DEADLINE"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"


ENDED = frozenset(State) - {State.PENDING, State.RUNNING, State.COMPLETING}


def is_held(status: SlurmStatus) -> bool:
    return status.state in _HELD_STATES or (
        status.state == State.PENDING and bool(_HELD_REASON.search(status.reason))
    )


def lasting_reason(status: SlurmStatus) -> bool:
    """Whether a job pends for a reason that waiting does not clear.

    It may still start: the reason may be about one of several partitions, or be out of date.
    """
    return status.state == State.PENDING and bool(_LASTING_REASON.match(status.reason))


def may_wait_long(status: SlurmStatus) -> bool:
    """Whether a job pends until an admin brings back a partition or nodes, or lifts a limit."""
    return status.state == State.PENDING and bool(_ADMIN_REASON.match(status.reason))


# The output of squeue and sacct.


def parse_squeue(text: str) -> list[SlurmStatus]:
    """Read squeue's output in SQUEUE_FORMAT, skipping banners and other lines that are not rows."""
    found = []
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split("|", 14)]
        if len(cells) < 15:
            continue
        ids, raw_id, state, reason, exit_code, derived, restarts, preempted, *rest = cells
        nodes, got, limit, used, where, cluster, name = rest
        if state in (State.COMPLETED, State.FAILED) and derived in _SIGKILL_STATUS:
            reason = STEP_KILLED
        partition, qos, account, *_ = f"{where};;".replace("(null)", "").split(";")
        found += [
            SlurmStatus(
                slurm_id,
                state,
                reason="" if reason == "None" else reason,
                exit_code=_parse_exit_code(exit_code),
                step_oom=derived in _OOM_STATUS,
                preempted=preempted[:1].isdecimal(),
                restarts=number(restarts) or 0,
                nodes=nodes,
                mem_mb=_per_node(got, "mem"),
                cpus=_per_node(got, "cpu"),
                runtime=minutes(limit) or None,
                elapsed_s=seconds(used),
                partition=partition,
                cluster=cluster,
                raw_id=raw_id,
                name=name.removesuffix("|"),
                tres=got,
                qos=qos,
                account=account,
            )
            for slurm_id in expand_ids(ids)
        ]
    return found


def parse_sacct(text: str, submitted_after: float) -> list[SlurmStatus]:
    """Read sacct's output in SACCT_FORMAT: one status for each job, with its steps folded in.

    SLURM reuses ids, so jobs from before `submitted_after` are left out.
    """
    jobs: dict[str, SlurmStatus] = {}
    for line in text.splitlines():
        cells = line.split("|")
        if len(cells) != SACCT_FORMAT.count(",") + 1:
            continue
        ids, raw_id, state, exit_code, derived, nodes, got, limit, used, *rest = cells
        partition, submit, usage = rest
        ids, _, step = ids.partition(".")
        if step and ids in jobs and step != "extern" and _step_ran_out_of_memory(state, got, usage):
            jobs[ids] = replace(jobs[ids], step_oom=True)
        if step or _timestamp(submit) < submitted_after:
            continue
        state, _, by_whom = state.partition(" ")
        # SLURM 26.05 lists a cancelled last task under its array's whole range, started tasks too.
        for slurm_id in (each for each in expand_ids(ids) if each == ids or each not in jobs):
            jobs[slurm_id] = SlurmStatus(
                slurm_id,
                state.rstrip("+"),
                reason=by_whom,
                exit_code=_parse_exit_code(exit_code),
                step_oom=derived in _OOM_STATUS,
                nodes="" if nodes == "None assigned" else nodes,
                mem_mb=_per_node(got, "mem"),
                cpus=_per_node(got, "cpu"),
                runtime=minutes(limit) or None,
                elapsed_s=seconds(used),
                partition=partition,
                raw_id=raw_id,
            )
    return list(jobs.values())


def _step_ran_out_of_memory(state: str, got: str, usage: str) -> bool:
    """Whether the kernel killed a step, or OverMemoryKill did, which cancels it as root."""
    if state == f"{State.CANCELLED} by 0":
        return tres(usage).get("mem", 0) >= (_per_node(got, "mem") or math.inf)
    return state == State.OUT_OF_MEMORY


@lru_cache  # thousands of rows share a few values
def _parse_exit_code(text: str) -> int | None:
    """`CODE:SIGNAL`, or the raw wait status that older releases of squeue print."""
    if match := re.fullmatch(r"(\d+):(\d+)", text):
        code, signal = map(int, match.groups())
    elif text.isdecimal():
        code, signal = divmod(int(text), 256)
    else:
        return None
    return None if signal else code


@lru_cache
def _per_node(text: str, resource: str) -> int | None:
    amounts = tres(text)
    return round(amounts.get(resource, 0) / (amounts.get("node") or 1)) or None


def _timestamp(text: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        return math.inf


# Lines in a job's log.


@dataclass(frozen=True, slots=True)
class LogMessages:
    """What SLURM wrote into a job's log about its end."""

    kernel_kill: str = ""  # SLURM found that the kernel had killed something in a step
    over_memory: str = ""  # SLURM itself killed a step (OverMemoryKill)
    ending: str = ""  # the line "JOB ... CANCELLED AT ..."
    ended_by: Cause | None = None  # the cause that this line gives


def parse_messages(text: str, ids: Collection[str]) -> LogMessages:
    """Find SLURM's messages in the text of a log. `ids` are the ids that the job goes by."""
    job = "(?:{})".format("|".join(re.escape(each) for each in ids if each) or "(?!)")

    def find(pattern: str) -> str:
        match = re.search(pattern, text)
        return match[0] if match else ""

    ending = find(rf"\*\*\* JOB {job} ON \S+ CANCELLED AT .*\*\*\*")
    due_to = next((cause for words, cause in _DUE_TO.items() if words in ending), Cause.CANCELLED)
    return LogMessages(
        kernel_kill=find(rf"Detected \d+ oom[-_]kill event\S* in StepId={job}\.\w+"),
        over_memory=find(
            rf"(?:StepId=|Job ){job}(?:\.\w+)? exceeded (?:virtual )?memory limit \([^)\n]*\)"
        )
        or (ending and find(r"(?<=error: )Exceeded job memory limit")),
        ending=ending.strip("* "),
        ended_by=due_to if ending else None,
    )


# Ids, sizes, times and host lists.


def split_id(slurm_id: str) -> tuple[str, str]:
    """The job and its array task, which is "" outside an array."""
    job, _, task = slurm_id.partition("_")
    return job, task


def expand_ids(text: str) -> list[str]:
    """List each job or task in `7`, `7_2` or `7_[0-8:2,11%4]`. Other text gives none."""
    match = _JOB_IDS.fullmatch(text)
    if not match or not match[2]:
        return [text] if match else []
    return [
        f"{match[1]}_{index}"
        for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", match[2])
        for index in range(int(first), int(last or first) + 1, int(step or 1))
    ]


def number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def parse_megabytes(text: str) -> float | None:
    """Read a size such as `500` or `1.5G`, where G is 1024 M."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(?:([KMGTP])I?B?)?", text.upper())
    return float(match[1]) * 1024.0 ** ("KMGTP".index(match[2] or "M") - 1) if match else None


def tres(text: str) -> dict[str, float]:
    """The amounts in `cpu=4,mem=2G,gres/gpu=1`, with memory in MB."""
    found = re.findall(r"(?:^|,)([^=,]+)=(\d+(?:\.\d+)?)([KMGTP]?)(?=,|$)", text)
    return {
        name: (parse_megabytes(amount + unit) or 0) * (1024**2 if unit and name != "mem" else 1)
        for name, amount, unit in found
    }


@lru_cache  # thousands of rows share a few values
def seconds(text: str) -> int | None:
    """Read a time of the form `[[D-]H:]M:S`; None for `UNLIMITED` and the like."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)
    if not match:
        return None
    days, hours, mins, secs = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + mins) * 60 + secs


def minutes(text: str) -> int | None:
    """Like `seconds`, but rounded up to minutes."""
    total = seconds(text)
    return None if total is None else -(-total // 60)


def expand_hosts(text: str) -> list[str]:
    """`n[01-03,7],m1` gives n01, n02, n03, n7, m1. SLURM's words for no nodes give none."""
    if text.strip() in _NO_NODES:
        return []
    return [name for host in _HOST.findall(text) for name in _host_names(host)]


def _host_names(host: str) -> list[str]:
    parts = _BRACKETS.split(host)  # what stood in brackets is at the odd positions
    choices = [_host_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(pieces) for pieces in itertools.product(*choices)]


def _host_numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.replace(" ", "").split(","):
        if match := _HOST_RANGE.fullmatch(item):
            first, last = match.groups()
            numbers += (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
        else:
            numbers.append(item)
    return numbers
