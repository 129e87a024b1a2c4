from dataclasses import replace

import pytest

from snakemake_executor_plugin_oomaware.errors import UsageError
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.site.resources import (
    REQUESTING,
    mistakes,
    read_declared,
    read_request,
)

PLAIN = Request(threads=2, cpus_per_task=2, tasks=1)


def ask(resources, first=None):
    return read_declared({"_cores": 2, **resources}, "align", first or resources)


@pytest.mark.parametrize(
    ("resources", "changes"),
    [
        ({"mem_mb": 0, "runtime": 0, "nodes": 0, "gpu": 0, "qos": "", "slurm_account": ""}, {}),
        ({"mem_mb": "16 gb", "runtime": "1-12:00:00"}, {"node_mem_mb": 16000, "runtime": 2160}),
        ({"mem_mb_per_cpu": "2G"}, {"node_mem_mb": 4000, "mem_per": "cpu"}),
        ({"slurm_account": 4711}, {"account": "4711"}),
        ({"slurm_account": "my lab"}, {"account": "my lab"}),
        ({"tasks": 0}, {"tasks": None}),
        ({"tasks": 0, "gpu": 1}, {"tasks": None, "gpus": 1}),
        ({"slurm_account": "a, b"}, {"account": "a"}),
        ({"slurm_partition": "'a, b'"}, {"partition": "a,b"}),
        ({"slurm_cluster": "c", "clusters": "b", "cluster": "a"}, {"clusters": "a"}),
        ({"cpus_per_task": 5}, {"cpus_per_task": 5}),
        ({"cpus_per_task": -1}, {"cpus_per_task": None}),
        ({"tasks_per_node": 4, "cpus_per_gpu": 3, "tasks_per_gpu": 2}, {}),
        ({"gpu": 2}, {"gpus": 2}),
        ({"gpu": "a100:2"}, {"gpus": 2, "gpu_model": "a100"}),
        ({"gpu_model": "2080ti"}, {"gpus": 1, "gpu_model": "2080ti"}),
        ({"gpu": 0, "gpu_model": "a100"}, {}),
        ({"gpu": 1, "cpus_per_gpu": 3}, {"gpus": 1, "cpus_per_gpu": 3, "cpus_per_task": None}),
        ({"gpu": 2, "tasks": 3}, {"gpus": 2, "tasks_per_gpu": 3, "tasks": None}),
        ({"gpu": 2, "tasks": 3, "tasks_per_gpu": 0}, {"gpus": 2}),
        ({"gres": "gpu"}, {"gres": "gpu", "gpus": 1}),
        (
            {"gres": "local-ssd:10G, gpu:1g.5gb:2"},
            {"gres": "local-ssd:10G,gpu:1g.5gb:2", "gpus": 2, "gpu_model": "1g.5gb"},
        ),
        ({"mpi": "srun", "tasks_per_node": 4}, {"mpi": True, "tasks_per_node": 4, "tasks": None}),
        (
            {"qos": "a", "slurm_extra": "-q b -M c --nice=5"},
            {"qos": "b", "clusters": "c", "extra": ("--nice=5",)},
        ),
        (
            {"gpu": 1, "mem_mb": 1000, "slurm_extra": "--mem-per-gpu=2G"},
            {"gpus": 1, "node_mem_mb": 2048, "mem_per": "gpu"},
        ),
    ],
)
def test_resources_become_a_request(resources, changes):
    assert ask(resources).request == replace(PLAIN, **changes)


@pytest.mark.parametrize(("mem_mb", "per_cpu"), [(500, 400), (700, 400), (2000, 1000)])
def test_memory_per_cpu_rules_until_mem_mb_has_grown_past_it(mem_mb, per_cpu):
    first = {"mem_mb": 500, "mem_mb_per_cpu": 400}

    request = ask({**first, "mem_mb": mem_mb}, first).request

    assert (request.unit_mem_mb, request.mem_per) == (per_cpu, "cpu")


def test_a_constant_mem_mb_never_overrules_memory_per_cpu():
    assert ask({"mem_mb": 8000, "mem_mb_per_cpu": 400}).request.node_mem_mb == 800


def test_direct_launch_and_packing_are_on_until_switched_off():
    on, off = ask({}).oom, ask({"oom_direct": 0, "oom_pack": False}).oom

    assert (on.direct, on.pack, off.direct, off.pack) == (True, True, False, False)


def test_oom_options_and_other_resources():
    oom = {"oom_ignore": True, "oom_max_mem_mb": "64G", "oom_exit_codes": "3, 137"}

    found = ask({**oom, "mem_mb": 1, "disk_mb": 1, "runtime": 1, "chunks": 4})

    assert (found.oom.ignore, found.oom.max_mem_mb) == (True, 64000)
    assert found.oom.matchers.exit_codes == {3, 137}
    assert found.other_resources == {"_cores": 2, "chunks": 4}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mem_mb", -5),
        ("mem_mb_per_cpu", "lots"),
        ("runtime", "1:30"),
        ("nodes", -1),
        ("tasks", "two"),
        ("gpu", "-1"),
        ("gres", "gpu 2"),
        ("gres", "gpu:a100:many"),
        ("slurm_extra", "nice"),
        ("slurm_extra", "--mem-per-gpu=lots"),
        ("oom_ignore", "maybe"),
        ("oom_max_mem_mb", "1,5G"),
        ("oom_patterns", "(heap"),
        ("oom_exit_codes", 0),
    ],
)
def test_a_bad_resource_is_named_with_its_rule_and_an_example(name, value):
    with pytest.raises(UsageError, match=rf"Rule align: bad resource {name}=.*write .*\w"):
        ask({name: value})


@pytest.mark.parametrize(
    ("resources", "warning"),
    [
        ({"mem_gb": 4}, "mem_gb is not passed to SLURM. Use mem_mb"),
        ({"time": "1:00:00"}, "Use runtime"),
        ({"slurm_extra": "--mail-user=$(id -un)@lab"}, "$(id -un) in slurm_extra is not run"),
        ({"mem_mb": 3000, "mem_mb_per_cpu": 100}, "Rule align has both"),
        # As Snakemake 9.9 gives them beside its default mem_mb (read from its source):
        ({"mem_mb": 1000, "mem_mib": 4096}, "mem_mib is not passed"),
        ({"mem_mb": 1000, "mem_mib": 954, "mem": 4000}, "mem is not passed"),
    ],
)
def test_a_likely_mistake_gets_one_warning(resources, warning):
    (found,) = mistakes(resources, "align")

    assert warning in found


@pytest.mark.parametrize(
    "resources",
    [
        {"mem_mb": 1000, "mem_mib": 954, "mem_mb_per_cpu": 100},
        {"mem_mb": 4000, "mem_mib": 954, "mem": "4G"},
    ],
)
def test_what_snakemake_adds_by_itself_is_no_mistake(resources):
    assert list(mistakes(resources, "align")) == []


def test_the_list_of_requesting_resources_is_what_is_read():
    read = set()

    class Watched(dict):
        def get(self, name, default=None):
            read.add(name)
            return super().get(name, default)

    read_request(Watched(gpu=1, mpi="srun"), "align")

    assert read - {"_cores", "mpi_tasks"} == set(REQUESTING)


def test_an_error_in_slurm_extra_does_not_repeat_its_other_options():
    with pytest.raises(UsageError, match="can't set --mem") as raised:
        ask({"slurm_extra": "--comment=hush --mem=5"})
    assert "hush" not in str(raised.value)
