"""Reading one Snakemake job, which runs alone or as a member of a group."""

from typing import Any

from snakemake.common.tbdstring import TBDString

from ..model.job import Resources


def current_resources(member: Any) -> Resources:
    return _known(member.resources)


def resources_at(member: Any, attempt: int) -> Resources:
    """Call the Snakefile's functions for any attempt, and leave the job as it is."""
    rule, wildcards = member.rule, member.wildcards_dict
    return _known(
        rule.expand_resources(wildcards, member.input, attempt, skip_evaluation={"tmpdir"})
    )


def keys_of(member: Any) -> list[str]:
    """What two copies of this job would fight over."""
    name = f"{member.rule.name}:{sorted(member.wildcards_dict.items())}"
    return [str(path) for path in member.output] or [name]


def _known(resources: Any) -> Resources:
    """Without the values that wait for an input that does not exist yet."""
    return {name: value for name, value in resources.items() if not isinstance(value, TBDString)}
