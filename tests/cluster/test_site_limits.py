"""The survey and the placer, checked against what real SLURM refuses, holds back and starts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from unittest import mock

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import SlurmStatus
from snakemake_executor_plugin_oomaware.model.cluster import Cluster
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.site import partition_file
from snakemake_executor_plugin_oomaware.site.limits import pending_objection
from snakemake_executor_plugin_oomaware.site.placer import Placer
from snakemake_executor_plugin_oomaware.slurm.answers import SQUEUE_FORMAT, parse_squeue
from snakemake_executor_plugin_oomaware.slurm.client import CommandError
from snakemake_executor_plugin_oomaware.slurm.sbatch import Refusal, Trouble, classify
from snakemake_executor_plugin_oomaware.slurm.survey import survey
from tests import lab

pytestmark = pytest.mark.core

PARTITIONS = (
    lab.Partition("small", "Default=YES MaxMemPerNode=4000 MaxTime=60"),
    lab.Partition("big", "MaxTime=1-0"),
    lab.Partition("percpu", "MaxMemPerCPU=500"),
    lab.Partition("fewcpus", "MaxMemPerCPU=500 MaxCPUsPerNode=6"),
    lab.Partition("governed", "QOS=ofpartition"),
    lab.Partition("secret", "Hidden=YES MaxMemPerNode=1000"),
    lab.Partition("vip", "Hidden=YES AllowQos=roomy"),
    lab.Partition("owned", "Hidden=YES AllowAccounts=tight"),
    lab.Partition("single", "Hidden=YES MaxNodes=1"),
)
RECORDS = (
    "add qos ofpartition MaxTRES=mem=3000 MaxWall=20",
    "add qos roomy MaxTRES=mem=6000",
    "add qos over MaxTRES=mem=6000 Flags=OverPartQOS",
    "add qos strict MaxTRESPerNode=mem=2G MaxWall=10 Flags=DenyOnLimit",
    "add qos peruser MaxTRESPerUser=mem=2500,cpu=4",
    "add qos long MaxWall=120 Flags=PartitionTimeLimit",
    "add qos doubled LimitFactor=2",
    "add qos odd MaxTRES=node=1 MinTRES=cpu=2 MaxTRESMins=cpu=100",
    "add account tight MaxTRES=mem=1500 MaxWall=15",
    "add user labuser account=tight",
    "modify user labuser set QOS=normal,roomy,over,strict,peruser,long"
    ",doubled,odd MaxSubmitJobs=50",
)
MEMORY = {
    "MaxMemPerNode": (Request(), 4000),
    "MaxMemPerNode, asked per CPU": (Request(mem_per="cpu", cpus_per_task=3), 1333),
    "hidden partition": (Request(partition="secret"), 1000),
    "MemSpecLimit": (Request(partition="big"), 15000),
    "MaxMemPerCPU": (Request(partition="percpu"), 8000),
    "MaxMemPerCPU, asked per CPU": (
        Request(partition="percpu", mem_per="cpu", cpus_per_task=3),
        2500,
    ),
    "MaxMemPerCPU, CPUs of the QOS": (Request(partition="percpu", qos="peruser"), 2000),
    "QOS": (Request(partition="big", qos="roomy"), 6000),
    "QOS, two nodes": (Request(partition="big", qos="roomy", nodes=2, tasks=2), 3000),
    "partition's QOS first": (Request(partition="governed", qos="roomy"), 3000),
    "OverPartQOS": (Request(partition="governed", qos="over"), 6000),
    "DenyOnLimit": (Request(partition="big", qos="strict", runtime=5), 2048),
    "per user": (Request(partition="big", qos="peruser"), 2500),
    "inherited from the account": (Request(partition="big", account="tight"), 1500),
    "LimitFactor": (Request(partition="big", account="tight", qos="doubled"), 3000),
    "QOS before account": (Request(partition="big", account="tight", qos="roomy"), 6000),
}
RUNTIME = {
    "MaxTime": (Request(), 60),
    "MaxWall of the partition's QOS": (Request(partition="governed"), 20),
    "MaxWall with DenyOnLimit": (Request(qos="strict"), 10),
    "MaxWall of the account": (Request(account="tight"), 15),
    "PartitionTimeLimit": (Request(qos="long"), 120),
}
BARRED = {
    "AllowQos": Request(partition="vip"),
    "AllowAccounts": Request(partition="owned"),
    "MaxNodes": Request(partition="single", nodes=2, tasks=2),
    "MaxTRES": Request(qos="odd", nodes=2, tasks=2, runtime=1),
    "MinTRES": Request(qos="odd", runtime=1),
    "MaxTRESMins": Request(qos="odd", cpus_per_task=4, runtime=30),
}
PASSING_REASONS = {"", "Priority"}


@dataclass(frozen=True)
class Slurm:
    """Commands run as the cluster's ordinary user."""

    cluster: lab.Cluster

    def run(self, argv):
        result = self.cluster.run(*argv, ok=None)
        if result.code:
            raise CommandError(argv[0], result.output)
        return result.stdout

    def fate(self, request: Request, *more: str) -> str | Refusal | SlurmStatus:
        """On an idle cluster: the word runs, sbatch's refusal, or the job that pends."""
        flags = {
            {"node": "mem", "cpu": "mem-per-cpu"}[request.mem_per]: request.unit_mem_mb,
            "time": request.runtime,
            "cpus-per-task": request.cpus_per_task,
            "ntasks": request.tasks or 1,
            **{key: getattr(request, key) for key in ("nodes", "partition", "account", "qos")},
        }
        words = [f"--{flag}={value}" for flag, value in flags.items() if value]
        try:
            job = self.run(["sbatch", "--parsable", "-o/dev/null", *words, *more, "--wrap=true"])
        except CommandError as error:
            return classify(error.message)
        fate = lab.wait_until(lambda: self._settled(job.strip()), what=f"job {job} to settle")
        self.run(["scancel", job.strip()])
        return fate

    def _settled(self, job: str) -> str | SlurmStatus | None:
        squeue = ["squeue", "-ah", "-tall", "-j", job, "-O", SQUEUE_FORMAT]
        [status] = parse_squeue(self.run(squeue))
        if status.state == "PENDING":
            return None if status.reason in PASSING_REASONS else status
        return "runs" if status.state == "COMPLETED" else None


@pytest.fixture(scope="module", params=["NO", "ALL"], ids="EnforcePartLimits={}".format)
def slurm(request, clusters) -> Iterator[Slurm]:
    site = replace(
        clusters.default_site,
        accounting=True,
        partitions=PARTITIONS[:1],  # the others must wait for their QOS
        features=("plain MemSpecLimit=1000",) * 2,  # the end of each node's line
    )
    with clusters.fresh(site) as cluster:
        for record in RECORDS:
            cluster.admin("sacctmgr", "-i", *record.split())
        more = [f"PartitionName={p.name} Nodes=ALL {p.options}" for p in PARTITIONS[1:]]
        enforce = ["AccountingStorageEnforce=limits,qos", f"EnforcePartLimits={request.param}"]
        cluster.reconfigure(slurm_conf=(*more, *enforce, "MaxArraySize=101"))
        yield Slurm(cluster)


@pytest.fixture(scope="module")
def site(slurm: Slurm) -> Cluster:
    with mock.patch("pwd.getpwuid", return_value=mock.Mock(pw_name="labuser")):
        return survey(slurm, environ={})


def assert_ends_with_a_reason(slurm: Slurm, site: Cluster, request: Request) -> None:
    fate = slurm.fate(request)
    if isinstance(fate, Refusal):
        assert fate.trouble is Trouble.PERMANENT, fate
    else:
        assert pending_objection(site, request, fate), fate


def assert_is_the_edge(slurm: Slurm, site: Cluster, most: Request, more: Request) -> None:
    assert not Placer(site).place(most).obstacle
    assert slurm.fate(most) == "runs"
    assert Placer(site).place(more).obstacle
    assert_ends_with_a_reason(slurm, site, more)


@pytest.mark.parametrize("barred", BARRED.values(), ids=BARRED)
def test_other_limits_are_recognised(slurm, site, barred):
    assert_ends_with_a_reason(slurm, site, barred)


@pytest.mark.parametrize(("shape", "most"), MEMORY.values(), ids=MEMORY)
def test_a_retry_is_held_to_exactly_the_memory_that_slurm_starts(slurm, site, shape, most):
    placer = Placer(site)
    held = placer.place(shape.with_node_mem(90_000), shape.with_node_mem(100)).request
    assert held.unit_mem_mb == most
    assert_is_the_edge(slurm, site, held, held.with_node_mem(held.node_mem_mb + 1))


@pytest.mark.parametrize(("shape", "most"), RUNTIME.values(), ids=RUNTIME)
def test_a_retry_is_held_to_exactly_the_time_that_slurm_starts(slurm, site, shape, most):
    placer = Placer(site)
    held = placer.place(replace(shape, runtime=9000), replace(shape, runtime=1)).request
    assert held.runtime == most
    assert_is_the_edge(slurm, site, held, replace(held, runtime=most + 1))


@pytest.mark.parametrize(
    "too_much", [{"node_mem_mb": 5000}, {"runtime": 61}], ids=["memory", "time"]
)
@pytest.mark.parametrize("partition", [None, "small,big"])
def test_what_outgrows_a_partition_runs_in_the_next(slurm, site, partition, too_much):
    placement = Placer(site, ["big"]).place(Request(partition=partition, **too_much))
    assert "big" in placement.request.partition
    assert slurm.fate(placement.request) == "runs"


@pytest.mark.parametrize(("partition", "cpus"), [("big", 16), ("fewcpus", 6)])
def test_the_most_cpus(slurm, site, partition, cpus):
    most = Request(partition=partition, cpus_per_task=cpus, node_mem_mb=100)
    assert_is_the_edge(slurm, site, most, replace(most, cpus_per_task=cpus + 1))


def test_whether_cpus_added_for_memory_may_pass_max_cpus_per_node(slurm, site):
    """The answer depends on the version."""
    placer, shape = Placer(site), Request(partition="fewcpus")
    held = placer.place(shape.with_node_mem(90_000), shape.with_node_mem(100)).request
    assert_is_the_edge(slurm, site, held, held.with_node_mem(held.node_mem_mb + 1))


def test_the_last_node_is_not_avoided(slurm, site):
    assert Placer(site).avoidable(Request(), ["n2", "gone", "n1"]) == ("n2",)
    assert slurm.fate(Request(), "--exclude=n2") == "runs"
    assert slurm.fate(Request(), "--exclude=n1,n2") != "runs"


def test_array_and_submit_limits(slurm, site):
    assert (site.max_array_tasks, site.max_submit) == (101, 50)
    held = ["sbatch", "--parsable", "--hold", "--wrap=true"]
    for accepted, refused in [("100", "101"), ("1-50", "1-51")]:
        with pytest.raises(CommandError):
            slurm.run([*held, f"--array={refused}"])
        slurm.run(["scancel", slurm.run([*held, f"--array={accepted}"]).strip()])


@pytest.mark.parametrize("cluster_name", [None, "lab"])
def test_oomaware_partitions_writes_a_file_that_places_jobs(slurm, site, tmp_path, cluster_name):
    result = slurm.cluster.run("oomaware", "partitions", *filter(None, [cluster_name]))
    assert "secret" in result.stderr
    (tmp_path / "partitions.yaml").write_text(result.stdout)
    file = partition_file.read_partitions(tmp_path / "partitions.yaml")
    assert {entry.name: (entry.max_mem_mb, entry.max_runtime) for entry in file.entries} == {
        "small": (4000, 60),
        "big": (15000, 1440),
        "percpu": (8000, None),
        "fewcpus": (3000 if site.version >= "24.11" else 8000, None),
        "governed": (15000, None),
    }
    for mem_mb, partition in [(3500, "small"), (9000, "big")]:
        request = Request(node_mem_mb=mem_mb, runtime=30, clusters=cluster_name)
        placed = Placer(site, file=file).place(request).request
        assert placed.partition == partition
        assert slurm.fate(placed) == "runs"
