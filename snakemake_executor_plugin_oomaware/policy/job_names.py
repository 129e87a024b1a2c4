"""What squeue shows of a job: its name and its comment."""

import re
from dataclasses import dataclass
from typing import Self

from ..model.attempts import Identity

_FIELD = re.compile(r"\{(rule|name|wildcards(?:\.\w+)?)\}")
_LONGEST = 150  # accounting keeps 255 bytes of a name, and a staged log is named after it


@dataclass(frozen=True, slots=True)
class JobName:
    """The start of a job's name. The submitter adds what makes it unique."""

    template: str = "{rule}"
    prefix: str = ""

    @classmethod
    def parse(cls, template: str) -> Self:
        """Raises ValueError."""
        if re.search("[{}]", _FIELD.sub("", template)):
            raise ValueError(
                "write text with {rule}, {wildcards} and {wildcards.NAME}, such as "
                "{rule}-{wildcards.sample}"
            )
        return cls(template)

    def of(self, job: Identity) -> str:
        """A wildcard that the rule does not have is left out."""

        def value(field: re.Match[str]) -> str:
            if field[1] == "wildcards":
                return ",".join(f"{name}={value}" for name, value in job.wildcards.items())
            kind, _, name = field[1].partition(".")
            return job.wildcards.get(name, "") if kind == "wildcards" else job.rule

        name = re.sub(r"[^\w+=,.:@-]", "_", _FIELD.sub(value, self.template)) or job.rule
        return (self.prefix + name).encode()[:_LONGEST].decode(errors="ignore")


def comment(job: Identity) -> str:
    """As the `slurm` executor writes it, which admins' scripts may expect."""
    values = "_".join(job.wildcards.values()).replace("/", "_")
    return f"rule_{job.rule}_wildcards_{values}" if values else f"rule_{job.rule}"
