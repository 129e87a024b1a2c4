"""What the user can do about a job that has failed for good, going by its evidence."""

import re

from .attempts import AttemptRecord, Cause, was_refused
from .text import ENDINGS, REFUSED

# The starts of evidence that the engine writes, and that has advice of its own.
BAD_RESOURCES = "Its resources can't be worked out"
CANNOT_LAUNCH = "It can't be launched"
NEVER_STARTS = "it would pend for ever"
LOCAL_RULE = "Snakemake ran this local rule itself"
NO_LOG_FOLDER = "its log folder can't be made"
NO_ORDERS = "its orders can't be written"
NO_LOG = "it never started, and left no log"
REJECTED = "Snakemake rejected its outputs"

_ASK_THE_SITE = "Show this to the cluster's admins."
_OTHER_LOGDIR = "or choose another with --oomaware-logdir."

# In both tables, the first pattern that is found in the evidence gives the advice.
_AFTER_A_FAILURE = {
    f"^{BAD_RESOURCES}": "Correct that resource in the rule or the profile.",
    f"^{CANNOT_LAUNCH}": "Correct that error in the rule.",
    f"^{LOCAL_RULE}": "Its error is in Snakemake's output. Fix that, then run Snakemake again.",
    f"^{NO_LOG_FOLDER}": f"Make that folder writable, {_OTHER_LOGDIR}",
    f"^{NO_ORDERS}": "Check that folder's permissions, the free space and your quota.",
    f"^{NO_LOG}": f"Check that the nodes can write to that folder, {_OTHER_LOGDIR}",
    f"^{REJECTED}": "Snakemake's error says why. Check that the command makes each output as the "
    "rule declares it.",
    "^its command exited with 126": "The shell gives that code for a file that it can't execute. "
    "Check its permissions, and what the log shows.",
    "^its command exited with 127": "The shell gives that code for a command that it can't find. "
    "Check the rule's conda environment, container or modules, and what the log shows.",
    "^it was sent SIGTERM": "Something other than this run stopped it. Run Snakemake again.",
    "^SLURM requeued it .* never started": f"Its nodes could not start it. {_ASK_THE_SITE}",
    "^SLURM reports DEADLINE": "Give it a later --deadline in slurm_extra, or none.",
    "but the rule never started$": "Check that the nodes can see the working directory and "
    "Snakemake's Python, and that any --precommand works there.",
    "^srun was not found|^Can't read .*a newer release": "Then run Snakemake again.",
    r"^\[Errno |^Can't read ": "The job could not start. Check that the nodes can use that path.",
}
_CHANGE_SIZE = "Change the rule's resources, or choose a partition or QOS that allows them."
_AFTER_A_REFUSAL = {  # mostly in SLURM's words
    "(unrecognized|invalid) option|option .* (is ambiguous|requires an|doesn't allow)|Invalid --"
    "|mutually exclusive|Invalid (wckey|node name|numeric)|Dependency": "Correct that option in "
    "the rule's slurm_extra or in --oomaware-sbatch-options.",
    "Invalid account|AccountNotAllowed|InvalidAccount": "Set slurm_account to an account of yours "
    "that may use the partition. `sacctmgr show associations user=$USER` lists them.",
    "Invalid qos|QOSNotAllowed|InvalidQOS": "Set the resource qos to one that your account and the "
    "partition allow.",
    "Invalid partition|No partition specified|group not permitted|Partition(Down|Inactive)": "Set "
    "slurm_partition to one that `oomaware partitions` lists.",
    "Invalid feature|BadConstraints": "Set the rule's constraint to features that `sinfo -o %f` "
    "lists.",
    r"Invalid (generic resource|GRES|Trackable)": "Set the rule's gpu, gpu_model or gres to what "
    "`sinfo -o %G` lists.",
    "reservation": "Name a reservation of yours that `scontrol show reservation` lists, or none.",
    "Invalid license": "Name a license that `scontrol show licenses` lists.",
    "Pathname of a file": "A path is too long for SLURM. Choose a shorter --oomaware-logdir.",
    "Grp[a-z]*Min(ute)?s": f"Your account's budget does not cover it. {_ASK_THE_SITE}",
    "mem(?!ber)|time ?limit|Invalid time|node configuration|count specification|processors"
    r"|(QOS|Assoc)(Max|Min|Grp)|Max[a-z]+Per|Partition(Node|Config)|QOS policy": _CHANGE_SIZE,
}


def what_next(record: AttemptRecord) -> str:
    """All advice after an attempt. Sizing has the say on memory and time that ran out."""
    sized = record.next_step and record.outcome in (Cause.OOM, Cause.TIMEOUT)
    goes_on = record.next_step and not record.gave_up
    remedy = "" if sized or goes_on else _remedy(record)
    return " ".join(filter(None, (record.hint, remedy, record.next_step)))


def is_about_files(refusal: str) -> bool:
    """Whether a job was not submitted because we could not write, whatever it asked for."""
    return refusal.startswith((NO_LOG_FOLDER, NO_ORDERS))


def is_about_size(refusal: str) -> bool:
    return _look_up(_AFTER_A_REFUSAL, refusal) == _CHANGE_SIZE


def _remedy(record: AttemptRecord) -> str:
    if record.outcome is not Cause.FAILED:
        return ENDINGS[record.outcome].remedy
    if remedy := _look_up(_AFTER_A_FAILURE, record.evidence):
        return remedy
    if was_refused(record) or record.evidence.startswith(NEVER_STARTS):
        return _look_up(_AFTER_A_REFUSAL, record.evidence) or REFUSED.remedy
    return ENDINGS[Cause.FAILED].remedy


def _look_up(table: dict[str, str], evidence: str) -> str:
    found = (table[pattern] for pattern in table if re.search(pattern, evidence, re.IGNORECASE))
    return next(found, "")
