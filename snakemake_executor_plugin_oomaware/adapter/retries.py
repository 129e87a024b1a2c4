"""Snakemake has one number of retries for all causes. Ours differ, so we raise it when we must."""

from typing import Any

from ..model.job import Retries
from .private import once
from .rules import members_of


def retries_of(job: Any, oom_retries: int) -> Retries:
    own = [_own_retries(member.rule) for member in members_of(job)]
    return Retries.of(own, job.dag.workflow.execution_settings.retries or 0, oom_retries)


def allow_retries(rule: Any, count: int) -> None:
    """The rule's other jobs gain nothing by this: each failure is put to the engine first."""
    _own_retries(rule)
    rule.restart_times = max(rule.restart_times or 0, count)


@once
def _own_retries(rule: Any) -> int | None:
    """As written, before `allow_retries`. `--preemptible-retries` counts as the rule's own."""
    preemptible = rule.workflow.remote_execution_settings.preemptible_rules
    inherits = rule._restart_times is None and not preemptible.is_preemptible(rule.name)
    return None if inherits else rule.restart_times or 0
