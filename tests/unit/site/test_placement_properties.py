"""What holds for any cluster, partition file and request."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from snakemake_executor_plugin_oomaware.model.cluster import Cluster, NodeKind, Partition
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.site.partition_file import PartitionFile, PartitionSpec
from snakemake_executor_plugin_oomaware.site.placer import Placement, Placer

NAMES = ("a", "b", "c")
names = st.sampled_from(NAMES)
sizes = st.sampled_from([500, 999, 2000, 4000, 4001, 16000, 50000])
times = st.sampled_from([10, 60, 61, 1440])
ladders = st.lists(names, unique=True, max_size=2)
requests = st.builds(
    Request,
    node_mem_mb=sizes,
    mem_per=st.sampled_from(["node", "cpu"]),
    runtime=times,
    cpus_per_task=st.sampled_from([1, 3, 8]),
    partition=st.sampled_from([None, "a", "b", "a,b"]),
).map(lambda request: request.with_node_mem(request.node_mem_mb * request.mem_units))
entries = st.builds(
    PartitionSpec,
    names,
    max_mem_mb=st.none() | sizes,
    max_mem_mb_per_cpu=st.none() | sizes,
    max_runtime=st.none() | times,
)
files = st.none() | st.builds(PartitionFile, st.just("f"), st.tuples(entries, entries))


@st.composite
def sites(draw):
    kinds = [
        NodeKind(frozenset({f"{n}1", f"{n}2"}), draw(st.sampled_from([4, 16])), draw(sizes))
        for n in "xy"
    ]
    partitions = {
        name: Partition(
            name,
            tuple(draw(st.lists(st.sampled_from(kinds), min_size=1, unique=True))),
            max_runtime=draw(st.none() | times),
            **{draw(st.sampled_from(["max_mem_per_node", "max_mem_per_cpu"])): draw(sizes)},
        )
        for name in NAMES
    }
    config = {"EnforcePartLimits": draw(st.sampled_from(["NO", "ANY", "ALL"]))}
    return Cluster(config=config, partitions=partitions, default_partition="a")


def starts(site: Cluster, request: Request, without=frozenset()) -> bool:
    """SLURM's rules, forwards: add CPUs for the memory, then look for a node."""

    def starts_in(partition: Partition) -> bool:
        cpus, memory = request.cpus_per_task, request.node_mem_mb
        if cap := partition.max_mem_per_cpu:
            needed = -(-request.unit_mem_mb // cap)
            cpus = cpus * needed if request.mem_per == "cpu" else max(cpus, needed)
        return (
            request.runtime <= (partition.max_runtime or request.runtime)
            and memory <= (partition.max_mem_per_node or memory)
            and any(
                k.cpus >= cpus and k.mem_mb >= memory and k.names - without for k in partition.nodes
            )
        )

    enough = all if site.config["EnforcePartLimits"] == "ALL" else any
    return enough(starts_in(site.partitions[n]) for n in (request.partition or "a").split(","))


def allowed(request, ladder):
    return {*(request.partition or "a").split(","), *ladder}


@given(sites(), ladders, requests)
def test_a_first_request_is_blocked_just_when_it_could_start_nowhere(site, ladder, request):
    placement = Placer(site, ladder).place(request)
    possible = any(starts(site, replace(request, partition=p)) for p in allowed(request, ladder))
    assert possible == (not placement.obstacle) == starts(site, placement.request)
    assert replace(placement.request, partition=request.partition) == request


@given(sites(), ladders, files, requests, st.integers(1, 4), st.integers(1, 4))
def test_retries_start_and_never_shrink(site, ladder, file, request, more_memory, more_time):
    placer = Placer(site, ladder, file)
    request = replace(
        request.with_node_mem(request.node_mem_mb // 10), runtime=request.runtime // 10
    )
    named = allowed(request, ladder) | {entry.name for entry in (file.entries if file else ())}
    first = placer.place(request)
    previous = first.request
    for _ in range(0 if first.obstacle else 4):
        wish = replace(
            request,
            node_mem_mb=previous.node_mem_mb * more_memory,
            runtime=previous.runtime * more_time,
        )
        placement = placer.place(wish, previous)
        got = placement.request
        assert starts(site, got)
        assert not placement.obstacle
        assert previous.node_mem_mb <= got.node_mem_mb <= wish.node_mem_mb
        assert previous.runtime <= got.runtime <= wish.runtime
        assert set((got.partition or "a").split(",")) <= named
        assert placement.note or replace(got, partition=wish.partition) == wish
        previous = got


@given(sites(), ladders, requests)
def test_held_memory_is_the_most_that_would_start(site, ladder, request):
    placement = Placer(site, ladder).place(request.with_node_mem(10**6), request.with_node_mem(1))
    more = placement.request.with_node_mem(placement.request.node_mem_mb + 1)
    assert not any(starts(site, replace(more, partition=p)) for p in allowed(request, ladder))


@given(sites(), requests, st.lists(st.sampled_from(["x1", "x2", "y1", "y2", "z"])))
def test_avoiding_nodes_never_strands_a_job(site, request, failed):
    avoided = Placer(site).avoidable(request, failed)
    assert set(avoided) <= set(failed) - {"z"}
    assert starts(site, request, without=set(avoided)) == starts(site, request)


@given(ladders, requests, st.none() | requests)
def test_the_unknown_site_limits_nothing(ladder, request, previous):
    placer = Placer(Cluster(), ladder)
    placer.check_fallbacks()
    assert not placer.doubt(request)
    assert placer.place(request, previous) == Placement(request)
