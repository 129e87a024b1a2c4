"""What SLURM writes into a job's output. Only lines that name this very job count."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from ..model.attempts import Cause

_DUE_TO = {
    "TIME LIMIT": Cause.TIMEOUT,
    "PREEMPTION": Cause.PREEMPTED,
    "JOB REQUEUE": Cause.PREEMPTED,
    "NODE FAILURE": Cause.NODE_FAIL,
}


@dataclass(frozen=True, slots=True)
class Messages:
    kernel_kill: str = ""  # SLURM found that the kernel had killed something in a step
    over_memory: str = ""  # SLURM itself killed a step (OverMemoryKill)
    ending: str = ""
    ended_by: Cause | None = None


def parse_messages(text: str, ids: Collection[str]) -> Messages:
    job = "(?:{})".format("|".join(re.escape(each) for each in ids if each) or "(?!)")

    def find(pattern: str) -> str:
        match = re.search(pattern, text)
        return match[0] if match else ""

    ending = find(rf"\*\*\* JOB {job} ON \S+ CANCELLED AT .*\*\*\*")
    due_to = next((cause for words, cause in _DUE_TO.items() if words in ending), Cause.CANCELLED)
    return Messages(
        kernel_kill=find(rf"Detected \d+ oom[-_]kill event\S* in StepId={job}\.\w+"),
        over_memory=find(
            rf"(?:StepId=|Job ){job}(?:\.\w+)? exceeded (?:virtual )?memory limit \([^)\n]*\)"
        )
        or (ending and find(r"(?<=error: )Exceeded job memory limit")),
        ending=ending.strip("* "),
        ended_by=due_to if ending else None,
    )
