"""What `oomaware doctor` makes of a site's configuration."""

from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.commands.doctor import (
    enforcement_of,
    how_enforced,
    what_is_caught,
)
from snakemake_executor_plugin_oomaware.model.cluster import Cluster
from snakemake_executor_plugin_oomaware.slurm.survey import parse_config

CAPTURED = Path(__file__).parents[2] / "data/survey/slurm-22.05/scontrol-show-config.txt"
POLLING = {"TaskPlugin": "task/affinity", "JobAcctGatherParams": "UsePss,OverMemoryKill"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"TaskPlugin": "affinity,cgroup"}, "enforced by cgroups, at 100%"),
        ({"ConstrainRAMSpace": "no"}, "enforced by cgroups"),  # the swap limit bounds the sum
        ({"AllowedRAMSpace": "150.0%"}, "throttled at its request"),
        ({"ConstrainSwapSpace": "no"}, "swap is not limited"),
        ({"AllowedSwapSpace": "25.0%"}, "may swap another 25%"),
        ({"TaskPluginParam": "OOMKillStep"}, "takes the whole step"),
        ({"TaskPlugin": "task/affinity"}, "not enforced"),
        ({"ConstrainRAMSpace": None, "ConstrainSwapSpace": None}, "perhaps enforced"),
        ({"SelectTypeParameters": "CR_CORE"}, "not a consumable resource"),
        (POLLING, "within 30 s"),
        (POLLING | {"JobAcctGatherFrequency": "energy=5,task=15"}, "within 15 s"),
        (POLLING | {"JobAcctGatherFrequency": "0"}, "not enforced"),
        (POLLING | {"JobAcctGatherType": "(null)"}, "not enforced"),
    ],
)
def test_a_captured_configuration_with_changes(changes, words):
    config = parse_config(CAPTURED.read_text()) | changes
    enforcement = enforcement_of(Cluster(config={k: v for k, v in config.items() if v}))

    assert words in "\n".join([*how_enforced(enforcement), *what_is_caught(enforcement)])
