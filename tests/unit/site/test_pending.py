"""A pending job is given up only if SLURM's reason and our own reading agree."""

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import SlurmStatus
from snakemake_executor_plugin_oomaware.model.cluster import Association, Cluster, Partition, Quota
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.site.limits import pending_objection

CLUSTER = Cluster(
    partitions={
        "short": Partition("short", max_runtime=60),
        "brief": Partition("brief", max_runtime=30),
        "long": Partition("long"),
        "vip": Partition("vip", restrictions=("AllowQos=gold",)),
        "owned": Partition("owned", restrictions=("AllowAccounts=physics",)),
    },
    qos={
        "normal": Quota("QOS normal", {("MaxTRESPerUser", "gres/gpu"): 2}),
        "gold": Quota("QOS gold", {("MaxWall", ""): 100}),
    },
    associations=(Association("lab", Quota("account lab"), default_qos="normal"),),
)


def judged(reason, partition, **shown):
    shown = {"runtime": 120, "qos": "normal", "account": "lab", **shown}
    status = SlurmStatus("1", "PENDING", reason, partition=partition, **shown)
    return pending_objection(CLUSTER, Request(runtime=5), status)


@pytest.mark.parametrize(
    ("reason", "partition", "shown", "words"),
    [
        ("PartitionTimeLimit", "short", {}, "120 minutes and 1 CPU, but partition short allows"),
        ("PartitionTimeLimit", "short", {"qos": "unread"}, "(MaxTime)"),
        ("PartitionConfig", "short", {}, "(MaxTime)"),
        ("PartitionTimeLimit", "short,brief", {}, "at most 30 minutes (MaxTime)"),
        ("PartitionTimeLimit", "short,vip", {}, "vip is closed to QOS normal"),
        ("QOSMaxWallDurationPerJobLimit", "long", {"qos": "gold"}, "QOS gold allows"),
        ("QOSMaxGRESPerUser", "long", {"tres": "gres/gpu=3"}, "gres/gpu=2 per user"),
        ("Job's account not permitted to use this partition", "owned", {}, "AllowAccounts"),
        ("InvalidAccount", "long", {"account": "gone"}, "no member of account gone"),
        ("DependencyNeverSatisfied", "unheard-of", {}, "depends on"),
    ],
)
def test_both_agree(reason, partition, shown, words):
    assert words in judged(reason, partition, **shown)


@pytest.mark.parametrize(
    ("reason", "partition", "shown"),
    [
        ("PartitionTimeLimit", "short,long", {}),
        ("PartitionTimeLimit", "short,unheard-of", {}),
        ("PartitionTimeLimit", "short", {"runtime": 60}),
        ("Priority", "short", {}),
        ("InvalidAccount", "short", {}),
        ("QOSMaxGRESPerUser", "long", {"tres": "gres/gpu=2"}),
        ("PartitionTimeLimit", "short,owned", {}),
    ],
)
def test_one_alone_is_not_enough(reason, partition, shown):
    assert judged(reason, partition, **shown) == ""
