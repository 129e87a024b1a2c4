"""The survey and `oomaware partitions`, on captured answers and on edits of them."""

from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware import commands
from snakemake_executor_plugin_oomaware.model.cluster import NodeKind
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.site import partition_file
from snakemake_executor_plugin_oomaware.site.limits import limits_in
from snakemake_executor_plugin_oomaware.site.partition_file import listing
from snakemake_executor_plugin_oomaware.slurm.client import CommandError
from snakemake_executor_plugin_oomaware.slurm.survey import max_array_tasks, parse_nodes, survey

DATA = Path(__file__).parents[2] / "data" / "survey"


class Replay:
    def __init__(self, version="24.11"):
        files = (DATA / f"slurm-{version}").iterdir()
        self.answers = {file.stem.rpartition("-")[2]: file.read_text() for file in files}
        self.calls = []

    def run(self, argv):
        self.calls.append(argv)
        answer = self.answers[argv[argv.index("show") + 1]]
        if isinstance(answer, CommandError):
            raise answer
        return answer

    def configure(self, key, value):
        self.answers["config"] = f"{key} = {value}\n{self.answers['config']}"

    def survey(self, cluster=None, **environ):
        return survey(self, cluster, environ)


@pytest.fixture(params=["22.05", "24.11", "26.05"])
def slurm(request):
    return Replay(request.param)


def test_partitions_and_nodes(slurm):
    site = slurm.survey()
    small, owned = site.partitions["small"], site.partitions["owned"]
    assert (site.name, site.default_partition, site.max_array_tasks) == ("lab", "small", 101)
    assert (small.max_mem_per_node, small.max_mem_per_cpu, small.max_runtime) == (4000, None, 60)
    assert site.partitions["percpu"].max_mem_per_cpu == 500
    assert site.partitions["big"].max_runtime == 1440
    assert (owned.restrictions, owned.max_nodes) == (("AllowAccounts=tight",), 1)
    assert owned.nodes == (
        NodeKind(frozenset({"n2"}), 16, 15000, 1000, frozenset({"plain", "ssd"}), (("tesla", 2),)),
    )
    assert [name for name, p in site.partitions.items() if not p.public] == ["secret", "retired"]
    assert site.down_nodes == {"n1"}
    assert [kind.mem_mb for kind in small.nodes] == [15000, 15000]  # not misled by n1's Reason
    assert len(slurm.calls) == 5


def test_quotas(slurm):
    site = slurm.survey()
    assert site.qos["huge"].limits == {
        ("MaxWall", ""): 7 * 1440,
        ("MaxTRES", "cpu"): 2048,
        ("MaxTRES", "mem"): 1500 * 1024,
        ("GrpTRES", "mem"): 3 * 1024**2,
    }
    assert site.max_submit == 50
    owners = [quota.owner for quota in site.quotas("governed")]
    assert owners == ["QOS ofpartition", "QOS normal", "account lab"]
    owners = [quota.owner for quota in site.quotas("governed", "TIGHT", "over")]
    assert owners == ["QOS over", "QOS ofpartition", "account tight"]
    assert site.quotas("big", qos="unheard-of") is None


def test_a_factor_multiplies_the_associations_sizes_but_not_its_time(slurm):
    *_, association = slurm.survey().quotas("big", "tight", "doubled")
    assert (association.limits["MaxTRES", "mem"], association.limits["MaxWall", ""]) == (3000, 15)


def test_a_relative_limit_is_no_size_and_still_overrides_the_associations():
    slurm = Replay("26.05")
    request = Request(account="tight", qos="relative")
    assert limits_in(slurm.survey(), "big", request).max_mem_mb == 15000


def test_banners_and_odd_lines_are_skipped(slurm):
    plain = slurm.survey()
    for key, text in slurm.answers.items():
        slurm.answers[key] = f"*** Maintenance | Friday ***\n\n{text}NodeName=\n\ufffd\n"
    assert slurm.survey() == plain


def test_sacctmgr_is_not_asked_where_no_limits_are_enforced(slurm):
    slurm.configure("AccountingStorageEnforce", "associations,qos")
    assert not slurm.survey().qos
    assert [argv[0] for argv in slurm.calls] == ["scontrol"] * 3


@pytest.mark.parametrize("entity", ["qos", "user"])
def test_a_failing_sacctmgr_is_tolerated(slurm, entity):
    slurm.answers[entity] = CommandError("sacctmgr", "Connection refused")
    site = slurm.survey()
    assert site.partitions["small"].max_mem_per_node == 4000
    assert (site.quotas("small"), site.max_submit) == (None, None)


@pytest.mark.parametrize("entity", ["config", "partition", "node"])
def test_a_failing_controller_is_not(slurm, entity):
    slurm.answers[entity] = CommandError("scontrol", "Unable to contact slurm controller")
    with pytest.raises(CommandError):
        slurm.survey()


def test_private_nodes_stay_unknown(slurm):
    slurm.configure("PrivateData", "jobs,nodes")
    slurm.answers["node"] = CommandError("scontrol", "Access/permission denied")
    small = slurm.survey().partitions["small"]
    assert (small.nodes, small.max_mem_per_node) == ((), 4000)


def test_an_unlisted_node_leaves_its_partitions_without_a_node_limit(slurm):
    slurm.answers["node"] = slurm.answers["node"].splitlines()[1]
    partitions = slurm.survey().partitions
    assert not partitions["big"].nodes
    assert partitions["owned"].nodes


def test_the_clusters_memory_cap_holds_where_a_partition_has_none(slurm):
    slurm.configure("MaxMemPerCPU", 700)
    partitions = slurm.survey().partitions
    assert [partitions[n].max_mem_per_cpu for n in ("big", "small", "percpu")] == [700, None, 500]


def test_default_memory_is_the_partitions_or_else_the_clusters(slurm):
    slurm.answers["partition"] = slurm.answers["partition"].replace(
        "DefMemPerNode=UNLIMITED", "DefMemPerNode=900", 1
    )
    small, big, *_ = slurm.survey().partitions.values()
    assert (small.default_mem_per_node, small.default_mem_per_cpu) == (900, None)
    assert (big.default_mem_per_node, big.default_mem_per_cpu) == (None, 500)


def test_sbatch_variables_are_the_defaults(slurm):
    site = slurm.survey(SBATCH_PARTITION="big", SBATCH_QOS="roomy", SBATCH_ACCOUNT="tight")
    assert site.default_partition == "big"
    assert [quota.owner for quota in site.quotas("big")] == ["QOS roomy", "account tight"]


@pytest.mark.parametrize(
    ("size", "parameters", "tasks"),
    [
        ("0", "", 0),
        ("4001", "bf_continue,max_array_tasks=50", 50),
        ("11", "max_array_tasks=50", 11),
    ],
)
def test_array_limits(size, parameters, tasks):
    assert max_array_tasks({"MaxArraySize": size, "SchedulerParameters": parameters}) == tasks


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("(null)", ()),
        ("gpu:4", (("", 4),)),
        ("gpu:a100:4(S:0,1),shard:8,gpu:1g.5gb:7(S:1)", (("a100", 4), ("1g.5gb", 7))),
        ("gpu:2080:no_consume:2,gpumem:40G", (("2080", 2),)),
    ],
)
def test_gres(gres, gpus):
    nodes = parse_nodes(f"NodeName=g CPUTot=8 Gres={gres} RealMemory=9 Partitions=p")
    assert nodes.by_partition["p"][0].gpus == gpus


def test_ten_thousand_like_nodes_are_one_record(slurm):
    line = slurm.answers["node"].splitlines()[1]
    nodes = parse_nodes("\n".join(line.replace("n2", f"c{n}") for n in range(10_000)))
    assert [len(kind.names) for kind in nodes.by_partition["big"]] == [10_000]


def test_the_command_writes_a_file_that_loads(slurm, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(f"{CommandError.__module__}.Commands", lambda: slurm)
    path = tmp_path / "partitions.yaml"
    assert commands.main(["partitions", "-o", str(path)]) == 0
    entries = {entry.name: entry for entry in partition_file.read_partitions(path).entries}
    assert list(entries) == ["small", "big", "percpu", "fewcpus", "governed", "owned"]
    assert (entries["percpu"].max_mem_mb, entries["percpu"].max_mem_mb_per_cpu) == (8000, 500)
    assert (entries["owned"].max_gpu, entries["owned"].available_gpu_models) == (2, ("tesla",))
    assert "AllowAccounts=tight" in path.read_text()
    assert "secret, retired" in capsys.readouterr().err


def test_the_command_says_when_there_is_no_slurm(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert commands.main(["partitions"]) == 2
    assert "scontrol: No such file" in capsys.readouterr().err


def test_several_clusters(slurm, tmp_path):
    path = tmp_path / "partitions.yaml"
    path.write_text(listing({name: slurm.survey(name) for name in ("north", "south")}))
    assert "--clusters=north" in slurm.calls[0]
    clusters = {entry.name: entry.cluster for entry in partition_file.read_partitions(path).entries}
    assert (clusters["north_big"], clusters["south_big"]) == ("north", "south")
