"""Without --default-resources, only the Snakemake in a job gives memory and disk a default."""

import copy
from typing import Any

from .definitions import fingerprint
from .launch import with_grant
from .private import load, once, patch, with_values
from .rules import known_resources, params_take_resources, set_resources


def added_to(resources: Any, job: Any) -> dict[str, Any]:
    """The resources as the Snakemake in the job would complete them."""
    defaults = {}
    if rule := _rule_of_defaults(job.rule):
        defaults = known_resources(rule.expand_resources(job.wildcards_dict, job.input, 1))
    return with_grant(defaults, dict(resources.items()))


def change_params(job: Any) -> bool:
    """Whether a params function would notice them, as with `resources.get("mem_mb", 500)`."""
    if not (params_take_resources(job.rule) and _rule_of_defaults(job.rule)):
        return False
    twin, resources = copy.copy(job), added_to(job.resources, job)
    set_resources(twin, with_values(job.resources, resources), changed=True)
    return fingerprint(list(twin.params)) != fingerprint(list(job.params))


@once
def _rule_of_defaults(rule: Any) -> Any:
    """A copy of the rule whose resources are the defaults that it lacks; None if it lacks none."""
    module, own = load("snakemake.resources"), dict(rule.resources.items())
    if hasattr(module, "DefaultResources"):
        defaults = module.DefaultResources(mode="full").parsed
    else:
        defaults = module.Resources.default("full")
    if not (lacking := {name: value for name, value in defaults.items() if name not in own}):
        return None
    twin = copy.copy(rule)
    patch(twin, resources=type(rule.resources)({**lacking, "_cores": own["_cores"]}))
    return twin
