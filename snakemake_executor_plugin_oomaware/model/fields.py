"""The fields by which a user's template for job names or log folders refers to a job."""

import re

from .attempts import Identity

JOB_FIELD = re.compile(r"\{(rule|name|wildcards(?:\.\w+)?)\}")


def fill(template: str, job: Identity) -> str:
    """A wildcard that the job does not have is left out."""

    def value(field: re.Match[str]) -> str:
        if field[1] == "wildcards":
            return ",".join(f"{name}={value}" for name, value in job.wildcards.items())
        kind, _, name = field[1].partition(".")
        return job.wildcards.get(name, "") if kind == "wildcards" else job.rule

    return JOB_FIELD.sub(value, template)
