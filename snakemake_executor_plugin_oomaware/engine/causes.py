"""From evidence to cause. The kernel's counter comes first, then SLURM's states and messages."""

from dataclasses import dataclass, field

from ..jobstep.spool import EXIT_OOM, Verdict
from ..model.attempts import Cause, Diagnosis, SlurmStatus
from ..slurm.answers import STEP_KILLED, LogMessages

STEP_OOM = "SLURM reports a step that ran out of memory"
CUT_OFF = "its pack reached its time limit first"
REQUEUED = "REQUEUED"  # the state of a run that SLURM has since replaced with another
_CAUSE_OF_STATE = {
    "NODE_FAIL": Cause.NODE_FAIL,
    "BOOT_FAIL": Cause.NODE_FAIL,
    "PREEMPTED": Cause.PREEMPTED,
    REQUEUED: Cause.PREEMPTED,
    "CANCELLED": Cause.CANCELLED,
    "TIMEOUT": Cause.TIMEOUT,
}


@dataclass(frozen=True, slots=True)
class Evidence:
    """All that is known of one run of one job. Any part may be missing."""

    verdict: Verdict | None = None
    status: SlurmStatus | None = None
    messages: LogMessages = field(default_factory=LogMessages)
    requeued: bool = False  # SLURM runs it again
    reported: bool = False  # its companion had written a Pulse
    packed: bool = False  # `status` is about the allocation's other attempts too
    ignore_oom: bool = False
    unstarted: bool = False  # the rule is known not to have run


def diagnose(evidence: Evidence) -> Diagnosis:
    verdict, status, messages = evidence.verdict, evidence.status, evidence.messages
    if verdict and verdict.node_failure and (evidence.requeued or status is None):
        return Diagnosis(Cause.NODE_FAIL, f"SLURM reports: {verdict.node_failure}")
    if evidence.requeued and (interruption := _interruption(evidence)):
        return interruption
    if verdict and verdict.node_oom:
        hint = "The job was far below its own limit, so more memory would not help it."
        return Diagnosis(Cause.NODE_FAIL, f"the node itself ran out of memory: {verdict.oom}", hint)
    if verdict and verdict.timed_out and not verdict.oom:
        return Diagnosis(Cause.TIMEOUT, "the companion ended it, to go on with its pack")
    if verdict and verdict.oom and not verdict.terminated:
        return Diagnosis(Cause.OOM, verdict.oom)
    succeeded = (
        _exited_cleanly(verdict, None if evidence.packed else status) and not evidence.unstarted
    )
    excused = succeeded and evidence.ignore_oom
    if messages.over_memory and not excused:
        return Diagnosis(Cause.OOM, f"SLURM reports: {messages.over_memory}")
    stopped = _stopped(evidence)
    # A job that hangs after a kill reaches its time limit, but memory is what it lacked.
    if stopped and stopped.cause != Cause.TIMEOUT:
        return stopped
    if not excused and (oom := _oom_by_slurm(evidence)):
        return Diagnosis(Cause.OOM, oom)
    if not (excused or stopped) and (killed := _step_killed(evidence)):
        return killed
    if stopped and evidence.packed:
        return Diagnosis(Cause.PREEMPTED, CUT_OFF)
    return stopped or (Diagnosis(Cause.SUCCESS) if succeeded else _failed(evidence))


def _exited_cleanly(verdict: Verdict | None, status: SlurmStatus | None) -> bool:
    """By the Verdict, or else by COMPLETED: the batch script exits 0 only after the rule did."""
    if verdict:
        return verdict.clean
    return status is not None and status.state == "COMPLETED" and status.exit_code == 0


def _stopped(evidence: Evidence) -> Diagnosis | None:
    """The diagnosis, if something outside the job ended it."""
    verdict, status, messages = evidence.verdict, evidence.status, evidence.messages
    if verdict and verdict.conclusive:
        return None
    if status and status.state in _CAUSE_OF_STATE:
        by_whom = f" {status.reason}" if status.reason.startswith("by ") else ""
        return Diagnosis(_CAUSE_OF_STATE[status.state], f"SLURM reports {status.state}{by_whom}")
    if status and status.preempted and verdict and verdict.terminated:
        return Diagnosis(Cause.PREEMPTED, "it ended in the grace time that SLURM gave it")
    if status is None and messages.ended_by:
        return Diagnosis(messages.ended_by, f"SLURM reports: {messages.ending}")
    return None


def _oom_by_slurm(evidence: Evidence) -> str:
    verdict, status = evidence.verdict, evidence.status
    if verdict and (verdict.oom or verdict.kernel_quiet):
        in_own_step = verdict.check_steps and status and status.step_oom
        return verdict.oom or (STEP_OOM if in_own_step else "")
    if evidence.messages.kernel_kill:
        return f"SLURM reports: {evidence.messages.kernel_kill}"
    if status and status.state == "OUT_OF_MEMORY":
        return "SLURM reports OUT_OF_MEMORY"
    if status and status.step_oom:
        return STEP_OOM
    if status and status.exit_code == EXIT_OOM:
        return "the companion's exit code says that the kernel killed a process"
    return ""


def _step_killed(evidence: Evidence) -> Diagnosis | None:
    """Without accounting, SIGKILL is all that shows of OverMemoryKill in a rule's own step."""
    verdict, status = evidence.verdict, evidence.status
    if not (verdict and verdict.check_steps and status and status.reason == STEP_KILLED):
        return None
    if evidence.packed:
        return Diagnosis(Cause.PREEMPTED, "a step in its pack was killed, perhaps another job's")
    return Diagnosis(
        Cause.OOM,
        "one of its steps got SIGKILL, which is how OverMemoryKill ends a step",
        "If the rule itself kills that step, give it the resource oom_ignore=1.",
    )


def _interruption(evidence: Evidence) -> Diagnosis | None:
    """Why SLURM requeued a job. None if it had ended by itself: some sites requeue any failure."""
    verdict, messages = evidence.verdict, evidence.messages
    if messages.ended_by in (Cause.PREEMPTED, Cause.NODE_FAIL):
        return Diagnosis(messages.ended_by, f"SLURM reports: {messages.ending}")
    if (verdict and not verdict.terminated) or messages.kernel_kill or messages.over_memory:
        return None
    if messages.ended_by == Cause.TIMEOUT:
        return None
    if verdict or messages.ending or not evidence.reported:
        return Diagnosis(Cause.PREEMPTED, "SLURM requeued it")
    return Diagnosis(Cause.NODE_FAIL, "SLURM requeued it, and its node said nothing")


def _failed(evidence: Evidence) -> Diagnosis:
    verdict, status = evidence.verdict, evidence.status
    if verdict and verdict.start_error:
        return Diagnosis(Cause.FAILED, verdict.start_error)
    if verdict and verdict.rule_exit_codes:
        return Diagnosis(Cause.FAILED, f"its command exited with {verdict.rule_exit_codes[0]}")
    if verdict and verdict.terminated:
        return Diagnosis(Cause.FAILED, "it was sent SIGTERM")
    if evidence.packed and not verdict and not evidence.unstarted:
        return Diagnosis(Cause.LOST, "its pack has ended, and it wrote no result file")
    if status:
        but = ", but the rule never started" if evidence.unstarted else ""
        return Diagnosis(Cause.FAILED, f"SLURM reports {status.state}{but}")
    if verdict:
        return Diagnosis(Cause.FAILED, "the Snakemake in the job reported an error")
    return Diagnosis(Cause.LOST, "it is in neither squeue nor sacct, and wrote no result file")
