"""From the memory that a rule names to the flags that sbatch gets."""

import pytest

from snakemake_executor_plugin_oomaware.model.cluster import Cluster, NodeKind, Partition
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.site.placer import Placer
from snakemake_executor_plugin_oomaware.slurm.sbatch import Submission, arguments

NODES = (NodeKind(frozenset({"a", "b"}), 8, 6800, core_cpus=2),)
CLUSTER = Cluster(
    partitions={
        "plain": Partition("plain", NODES, default_mem_per_cpu=500),
        "rich": Partition("rich", NODES, default_mem_per_cpu=800),
        "fixed": Partition("fixed", NODES, default_mem_per_node=900, max_mem_per_node=1000),
        "cores": Partition("cores", NODES, default_mem_per_cpu=500, allocates="core"),
        "whole": Partition("whole", NODES, default_mem_per_cpu=500, allocates="node"),
    },
    default_partition="plain",
)


def flags(request):
    words = arguments(Submission("name", request, ["token"], "log"), "/")
    return " ".join(word[2:] for word in words if word.startswith(("--mem", "--cpus")))


def grown(placer, written, mem_mb):
    shaped = placer.shaped(written)
    return placer.place(shaped.with_node_mem(mem_mb, at_most=True), placer.place(shaped).request)


@pytest.mark.parametrize(
    ("form", "written", "sent", "granted_mb"),
    [
        (None, Request(900), "mem=900", 900),
        (None, Request(600, "cpu", cpus_per_task=2), "mem-per-cpu=300 cpus-per-task=2", 600),
        (None, Request(cpus_per_task=2), "cpus-per-task=2", 1000),
        (None, Request(partition="fixed"), "", 900),
        (None, Request(partition="whole"), "", 4000),
        (None, Request(300, "cpu", partition="whole"), "mem-per-cpu=300", 2400),
        (None, Request(300, "cpu", extra=("--exclusive",)), "mem-per-cpu=300", 2400),
        (None, Request(300, "cpu", partition="cores"), "mem-per-cpu=300", 600),
        ("node", Request(600, "cpu", cpus_per_task=2), "mem=600 cpus-per-task=2", 600),
        ("node", Request(300, "cpu", tasks=4, mpi=True), "mem=1200", 1200),
        ("per-cpu", Request(1000, cpus_per_task=3), "mem-per-cpu=334 cpus-per-task=3", 1002),
        ("per-cpu", Request(1000, partition="whole"), "mem-per-cpu=125", 1000),
        ("per-cpu", Request(4000, tasks=16, mpi=True), "mem-per-cpu=500", 4000),
        ("per-cpu", Request(1000, "gpu", gpus=2, partition="alias"), "mem-per-cpu=1000", 1000),
        ("cpus", Request(900, cpus_per_task=1), "cpus-per-task=2", 1000),
        ("cpus", Request(900, cpus_per_task=4), "cpus-per-task=4", 2000),
        ("cpus", Request(1500, partition="rich"), "cpus-per-task=2", 1600),
        ("cpus", Request(1500, partition="rich,plain"), "cpus-per-task=3", 1500),
        ("cpus", Request(1500, nodes=1, tasks=2), "cpus-per-task=2", 2000),
        ("none", Request(900), "", 500),
    ],
)
def test_a_first_request(form, written, sent, granted_mb):
    placer = Placer(CLUSTER, memory_as=form)

    placed = placer.place(placer.shaped(written)).request

    assert (flags(placed), placer.expected_mb(placed)) == (sent, granted_mb)
    assert placed.threads == written.threads


@pytest.mark.parametrize(
    ("form", "written", "wanted", "sent"),
    [
        (None, Request(), 1000, "mem-per-cpu=1000"),
        (None, Request(partition="fixed"), 1800, "mem=1000"),
        (None, Request(300, "cpu", partition="whole"), 4800, "mem-per-cpu=600"),
        (None, Request(600, "cpu", partition="whole"), 9600, "mem-per-cpu=850"),
        ("cpus", Request(900), 1100, "cpus-per-task=3"),
        ("cpus", Request(900), 9000, "cpus-per-task=8"),
        ("cpus", Request(900, partition="fixed"), 9000, "cpus-per-task=2"),
        ("none", Request(900), 1000, ""),
    ],
)
def test_growth(form, written, wanted, sent):
    assert flags(grown(Placer(CLUSTER, memory_as=form), written, wanted).request) == sent


def test_growth_that_is_not_sent_says_so():
    assert "memory-as none" in grown(Placer(CLUSTER, memory_as="none"), Request(), 1000).note


@pytest.mark.parametrize(
    ("form", "fallback", "wanted", "sent"),
    [(None, "whole", 1600, "mem-per-cpu=200"), ("cpus", "rich", 1600, "cpus-per-task=2")],
)
def test_a_job_that_moves_keeps_its_total(form, fallback, wanted, sent):
    placer = Placer(CLUSTER, [fallback], memory_as=form)

    placed = grown(placer, Request(400, "cpu", partition="fixed"), wanted).request

    assert (placed.partition, flags(placed)) == (fallback, sent)


@pytest.mark.parametrize(("granted_mb", "doubled"), [(1000, 500), (252, 2000)])
def test_cpus_that_a_plugin_added_count_if_they_brought_memory(granted_mb, doubled):
    assert Request(250, "cpu").as_granted(granted_mb).with_node_mem(2000).unit_mem_mb == doubled
