"""Reading squeue and sacct: their rows, and what a state or a pending reason means."""

import math
import re
from dataclasses import replace
from datetime import datetime
from functools import lru_cache

from ..model.attempts import SlurmStatus
from .values import State, expand_ids, minutes, number, seconds, tres

# The name comes last, as only it can hold the separator. Partition, QOS and account share a cell.
SQUEUE_FORMAT = (
    "JobArrayID:|,JobID:|,State:|,Reason:|,exit_code:|,DerivedEC:|,RestartCnt:|,PreemptTime:|,"
    "NodeList:|,tres-alloc:|,TimeLimit:|,TimeUsed:|,Partition:;,QOS:;,Account:|,Cluster:|,Name:|"
)
SACCT_FORMAT = (
    "JobID,JobIDRaw,State,ExitCode,DerivedExitCode,NodeList,AllocTRES,Timelimit,Elapsed,"
    "Partition,Submit,TRESUsageInTot"
)

_HELD_STATES = {"REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"}
_HELD = re.compile(r"JobHeld|JobHold|ReservationDeleted|requeued.(in.)?(held|special)")
_LASTING = re.compile(
    r"DependencyNeverSatisfied|Invalid(Account|QOS)|(QOS|Assoc)Max\w*Per(Job|Node)|QOSMin"
    r"|Partition(TimeLimit|Config)|MaxMemPerLimit|BadConstraints|(QOS|Account)NotAllowed"
    r"|Job's.(QOS|account).not.(permitted|known)"
)
_NEEDS_AN_ADMIN = re.compile(r"Partition(NodeLimit|Down|Inactive)|ReqNodeNotAvail")
_OOM_STATUS = ("0:125", "253")
_SIGKILL_STATUS = ("0:9", "9")
# Our own reason for a job that ended by itself, if all that SLURM says is that a step got SIGKILL.
STEP_KILLED = "StepKilled"


def is_held(status: SlurmStatus) -> bool:
    return status.state in _HELD_STATES or (
        status.state == State.PENDING and bool(_HELD.search(status.reason))
    )


def lasting_reason(status: SlurmStatus) -> bool:
    """Whether it pends for a reason that waiting does not clear.

    That alone proves nothing: the reason may be of one partition in a list, or a passing mistake.
    """
    return status.state == State.PENDING and bool(_LASTING.match(status.reason))


def may_wait_long(status: SlurmStatus) -> bool:
    return status.state == State.PENDING and bool(_NEEDS_AN_ADMIN.match(status.reason))


def parse_squeue(text: str) -> list[SlurmStatus]:
    """Banners and other lines that are not rows are skipped."""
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
                exit_code=_exit_code(exit_code),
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
    """One status per job, with its steps folded in. Ids wrap, so older jobs are left out."""
    jobs: dict[str, SlurmStatus] = {}
    for line in text.splitlines():
        cells = line.split("|")
        if len(cells) != SACCT_FORMAT.count(",") + 1:
            continue
        ids, raw_id, state, exit_code, derived, nodes, got, limit, used, *rest = cells
        partition, submit, usage = rest
        ids, _, step = ids.partition(".")
        if step and ids in jobs and step != "extern" and _ran_out(state, got, usage):
            jobs[ids] = replace(jobs[ids], step_oom=True)
        if step or _timestamp(submit) < submitted_after:
            continue
        state, _, by_whom = state.partition(" ")
        for slurm_id in expand_ids(ids):
            jobs[slurm_id] = SlurmStatus(
                slurm_id,
                state.rstrip("+"),
                reason=by_whom,
                exit_code=_exit_code(exit_code),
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


def _ran_out(state: str, got: str, usage: str) -> bool:
    """For a step. OverMemoryKill cancels it as root, once it has measured more than the limit."""
    if state == f"{State.CANCELLED} by 0":
        return tres(usage).get("mem", 0) >= (_per_node(got, "mem") or math.inf)
    return state == State.OUT_OF_MEMORY


# Thousands of rows share a few values, so each is read once.
@lru_cache
def _exit_code(text: str) -> int | None:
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
