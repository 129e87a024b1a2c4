from dataclasses import replace

import pytest

from snakemake_executor_plugin_oomaware.errors import UsageError
from snakemake_executor_plugin_oomaware.model.cluster import Cluster, NodeKind, Partition
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.site.partition_file import PartitionFile, PartitionSpec
from snakemake_executor_plugin_oomaware.site.placer import Placement, Placer

THIN = NodeKind(frozenset({"t1", "t2", "t3"}), 32, 16000, features=frozenset({"ssd"}))
FAT = NodeKind(frozenset({"f1"}), 8, 64000)
GPU = NodeKind(frozenset({"g1"}), 8, 32000, gpus=(("a100", 2),))
SITE = Cluster(
    name="lab",
    partitions={
        "small": Partition("small", (THIN,), max_runtime=60, max_mem_per_node=4000),
        "big": Partition("big", (THIN, FAT, GPU), max_runtime=1440),
        "percpu": Partition("percpu", (FAT,), max_mem_per_cpu=4000, public=False),
    },
    default_partition="small",
)
BIG_WOULD_FIT = "partition big would fit (see slurm_partition and --oomaware-fallback-partitions)"
SMALL_IS_FULL = "partition small allows at most 4000 MB per node (MaxMemPerNode)"


def configured(**config):
    return replace(SITE, config=config)


def with_file(*entries, site=SITE):
    return Placer(site, file=PartitionFile("parts.yaml", entries))


@pytest.mark.parametrize(("asked", "previous"), [(5000, 2500), (7500, 4000)])
def test_a_retry_stops_at_the_limit(asked, previous):
    assert Placer(SITE).place(Request(asked), Request(previous)) == Placement(
        Request(4000), note=f"{SMALL_IS_FULL}; {BIG_WOULD_FIT}"
    )


def test_a_first_request_is_never_lowered():
    doubt = f"it asks for 5000 MB and 1 CPU, but {SMALL_IS_FULL}; {BIG_WOULD_FIT}"

    assert Placer(SITE).place(Request(5000)) == Placement(Request(5000), obstacle=doubt)
    assert Placer(SITE).doubt(Request(5000)) == doubt
    assert Placer(SITE).doubt(Request(4000)) == ""


def test_a_limit_gives_way_once_a_job_above_it_has_started():
    placer = Placer(SITE)
    placer.accepted(Request(4000))
    assert placer.place(Request(8000), Request(4000)).request == Request(4000)

    placer.accepted(Request(5000))
    assert placer.place(Request(10000), Request(5000)) == Placement(Request(10000))


def test_limits_can_be_ignored():
    placer = Placer(SITE, ignore_limits=True)

    assert placer.place(Request(99000), Request(4000)) == Placement(Request(99000))
    assert placer.doubt(Request(99000, partition="alias")) == ""


@pytest.mark.parametrize(
    ("asked", "granted", "partition"),
    [(4000, 4000, None), (4001, 4001, "percpu"), (32001, 32001, "big"), (99000, 64000, "big")],
)
def test_the_ladder(asked, granted, partition):
    placement = Placer(SITE, ["percpu", "big"]).place(Request(asked), Request(100))
    assert placement.request == Request(granted, partition=partition)


def test_growth_in_both_beats_more_growth_in_one():
    placement = Placer(SITE, ["percpu"]).place(
        Request(99000, runtime=2880, partition="big"), Request(8000, runtime=1440, partition="big")
    )
    assert placement.request == Request(32000, runtime=2880, partition="percpu")


@pytest.mark.parametrize(
    ("shape", "most"),
    [
        ({}, 64000),
        ({"cpus_per_task": 9}, 16000),
        ({"constraint": "ssd"}, 16000),
        ({"constraint": "ssd|nvme"}, 16000),
        ({"constraint": "[ssd*1&other*1]"}, 64000),
        ({"gpus": 2, "gpu_model": "A100"}, 32000),
        ({"gpus": 1, "gres": "gpu:a100:1", "gpu_model": "a100"}, 32000),
        ({"nodes": 2, "tasks": 2}, 32000),
    ],
)
def test_only_nodes_that_suit_the_job_count(shape, most):
    request = Request(99000, partition="big", **shape)
    assert Placer(SITE).place(request, replace(request, node_mem_mb=1)).request.node_mem_mb == most


def test_no_suitable_node():
    placement = Placer(SITE).place(Request(partition="big", gpus=1, gpu_model="v100"))
    assert placement.obstacle.endswith("but partition big has no node with 1 CPU and 1 v100 GPU")


@pytest.mark.parametrize(("enforce", "partition"), [("ANY", "small,big"), ("ALL", "big")])
def test_a_list_is_narrowed_only_where_all_must_fit(enforce, partition):
    placer = Placer(configured(EnforcePartLimits=enforce))
    assert placer.place(Request(5000, partition="small,big")).request.partition == partition


def test_a_site_that_may_route_jobs_is_trusted_until_it_refuses():
    placer = Placer(configured(JobSubmitPlugins="lua"))
    assert placer.place(Request(5000)) == Placement(Request(5000))
    assert placer.place(Request(10000), Request(5000)) == Placement(Request(10000))
    assert placer.place(Request(5000, partition="small")).obstacle
    assert placer.place(Request(99000)).obstacle

    assert not placer.refused(Request(3000))
    assert placer.place(Request(5000), Request(2500)).request == Request(5000)
    assert placer.refused(Request(5000))
    assert placer.place(Request(5000), Request(2500)).request == Request(4000)


def test_an_unreadable_qos_may_lift_the_time_limit():
    placer = Placer(configured(AccountingStorageType="accounting_storage/slurmdbd"))
    assert "MaxTime" in placer.place(Request(runtime=61)).obstacle
    assert not placer.place(Request(runtime=61, qos="long")).obstacle


def test_an_unknown_partition_is_left_to_slurm():
    request = Request(partition="small,bgi")

    assert Placer(SITE).place(request) == Placement(request)
    assert Placer(SITE).doubt(request) == "the cluster lists no partition 'bgi', only small, big"


def test_an_unknown_fallback_is_refused_unless_a_plugin_may_know_it():
    with pytest.raises(UsageError, match=r"fallback-partitions: .* 'hug', only small, big"):
        Placer(SITE, ["percpu", "hug"]).check_fallbacks()

    placer = Placer(configured(JobSubmitPlugins="lua"), ["hug"])
    placer.check_fallbacks()
    assert placer.place(Request(5000), Request(2500)).request.partition == "hug"


@pytest.mark.parametrize(
    ("request_", "failed", "avoided"),
    [
        (Request(), "t3 t1 t2", "t3 t1"),
        (Request(), "f1 unknown f1", "f1"),
        (Request(nodes=2), "t1 t2", "t1"),
        (Request(tasks=65, mpi=True), "t1", ""),
        (Request(40000, partition="big"), "f1 t1", "t1"),
    ],
)
def test_avoidable(request_, failed, avoided):
    assert Placer(SITE).avoidable(request_, failed.split()) == tuple(avoided.split())


def test_a_node_that_is_down_is_no_substitute():
    placer = Placer(replace(SITE, down_nodes=frozenset({"t2", "t3"})))
    assert placer.avoidable(Request(), ["t1", "t2"]) == ("t2",)


@pytest.mark.parametrize(
    ("request_", "partition"),
    [
        (Request(1000), "tight"),
        (Request(5000), "wide"),
        (Request(6000, "cpu", cpus_per_task=2), "wide"),
        (Request(1000, runtime=61), "wide"),
        (Request(1000, threads=5), "wide"),
        (Request(1000, mpi=True), "wide"),
        (Request(1000, constraint="ssd,avx"), "wide"),
        (Request(1000, gpus=1), "gpu"),
        (Request(1000, gpus=1, gpu_model="v100"), None),
        (Request(9000), None),
        (Request(9000, cpus_per_task=2), "wide"),
        (Request(1000, clusters="North"), "far"),
        (Request(1000, partition="wide"), "wide"),
        (Request(1000, partition="far", clusters="south"), "farther"),
    ],
)
def test_the_file_chooses_the_tightest_fit(request_, partition):
    tight = PartitionSpec(
        "tight", max_mem_mb=4000, max_runtime=60, max_threads=4, supports_mpi=False
    )
    wide = PartitionSpec("wide", max_mem_mb=64000, max_mem_mb_per_cpu=8000)
    placer = with_file(
        PartitionSpec("gpu", max_mem_mb=2000, max_gpu=4, available_gpu_models=("a100",)),
        wide,
        replace(wide, name="twin"),
        replace(tight, available_constraints=("ssd",)),
        PartitionSpec("far", "north"),
        PartitionSpec("farther", "south"),
        site=Cluster(),
    )
    placement = placer.place(request_)
    assert placement.request.partition == partition
    assert ("no partition in parts.yaml fits" in placement.note) == (partition is None)


def test_the_file_chooses_anew_and_within_the_sites_limits():
    placer = with_file(
        PartitionSpec("small", max_mem_mb=8000), PartitionSpec("big", max_mem_mb=20000)
    )
    first = placer.place(Request(3000)).request
    second = placer.place(Request(6000), first)
    assert (first.partition, second.request.partition) == ("small", "big")
    assert "from small to big" in second.note
    last = placer.place(Request(24000), second.request)
    assert last.request == Request(20000, partition="big")
    assert "max_mem_mb in parts.yaml" in last.note


def test_a_retry_does_not_escape_the_file_into_the_default_partition():
    placer = with_file(PartitionSpec("small", max_mem_mb=2000))
    assert placer.place(Request(3000), Request(1500)).request.node_mem_mb == 2000
    assert placer.place(Request(3000)).request == Request(3000)


def test_a_per_cpu_limit_that_slurm_meets_with_more_cpus_is_no_bar():
    placer = with_file(PartitionSpec("percpu", max_mem_mb_per_cpu=4000))
    assert placer.place(Request(20000)).request.partition == "percpu"


def test_a_partition_that_the_cluster_lacks_is_passed_over_with_a_note():
    placement = with_file(PartitionSpec("retired"), PartitionSpec("big")).place(Request(1000))
    assert placement.request.partition == "big"
    assert "parts.yaml lists partition retired" in placement.note


def test_a_clusters_prefix_is_not_part_of_the_name():
    placer = with_file(PartitionSpec("lab_big", "lab"))
    assert placer.place(Request(clusters="lab")).request.partition == "big"
