"""What `oomaware submit` asks of SLURM for its controller jobs."""

import shlex
from collections.abc import Sequence

from ..model.attempts import SlurmStatus
from . import sbatch
from .client import Slurm
from .commands import Commands
from .sbatch import Accepted, Refusal
from .status import is_held, lasting_reason
from .values import ENDED


def submit(
    slurm: Slurm, command: Sequence[str], options: Sequence[str], name: str, log: str
) -> Accepted | Refusal:
    output = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
    own = [f"--job-name={name}", f"--output={output}", "--open-mode=append", "--export=ALL"]
    said = slurm.run_sbatch(
        ["--parsable", "--no-requeue", *own, f"--chdir={slurm.workdir}", *options],
        f"#!/bin/sh\nexec {shlex.join(command)}\n",
    )
    return sbatch.parse_reply(said) if isinstance(said, str) else said


def mail_at_end(commands: Commands, slurm_id: str, address: str) -> None:
    """Only the last controller knows that it is the last, so it asks for the mail itself."""
    to = [f"MailUser={address}"] if address else []
    commands.run(["scontrol", "update", f"JobId={slurm_id}", "MailType=END,FAIL", *to])


def is_moving(status: SlurmStatus) -> bool:
    """Whether a job runs, or may yet. Any reason to pend that is not known to last will pass."""
    return not (status.state in ENDED or is_held(status) or lasting_reason(status))
