import pytest

from snakemake_executor_plugin_oomaware.errors import UsageError
from snakemake_executor_plugin_oomaware.site.resources import read_request
from snakemake_executor_plugin_oomaware.site.sbatch_options import SbatchOptions
from snakemake_executor_plugin_oomaware.slurm.sbatch import Submission, arguments


def options(*templates):
    return SbatchOptions.parse(templates)


@pytest.mark.parametrize(
    ("template", "resources", "ours"),
    [
        ("mem={resources.mem_gb}G", {"mem_gb": 4, "mem_mb": 1000}, {"mem_mb": 4096}),
        ("mem={resources.mem}G", {"mem": "4 MB", "mem_mb": 4}, {"mem_mb": 4096}),
        ("mem-per-cpu={resources.mem_mb}", {"mem_mb": 500}, {"mem_mb_per_cpu": 500}),
        ("time={resources.time}", {"time": "1-02"}, {"runtime": 1560}),
        ("time={resources.time}", {"time": "10:30"}, {"runtime": 11}),
        ("time={resources.hours}:00:00", {"hours": 2}, {"runtime": 120}),
        ("account={resources.lab}", {"lab": "007"}, {"slurm_account": "007"}),
        ("gres=gpu:{resources.gpus}", {"other": 1}, {"other": 1}),
        ("partition={resources.queue}", {"queue": ""}, {}),
        (
            "qos={resources.slurm_partition}",
            {"slurm_partition": "long"},
            {"slurm_partition": "long", "qos": "long"},
        ),
        ("gres=gpu:{resources.gpu}", {"gpu": 2}, {"gres": "gpu:2"}),
        ("comment={resources.c}", {"c": "a b; c"}, {"slurm_extra": "--comment='a b; c'"}),
        (
            "{resources.more}",
            {"more": "-p gpu --nice=5", "slurm_extra": "--hold"},
            {"slurm_partition": "gpu", "slurm_extra": "--nice=5 --hold"},
        ),
    ],
)
def test_own_names_become_ours(template, resources, ours):
    assert options(template).apply(resources, "a") == ours


@pytest.mark.parametrize(
    ("template", "written", "grant", "seen"),
    [
        ("mem={resources.x}G", 4, {"mem_mb": 8192}, 8),
        ("mem={resources.x}G", 4, {"mem_mb": 7000}, 6),
        ("mem={resources.x}", "4G", {"mem_mb": 8192}, "8G"),
        ("mem={resources.x}", "4G", {"mem_mb": 7000}, "7000M"),
        ("mem={resources.x}", "4gb", {"mem_mb": 4096}, "4gb"),
        ("mem-per-cpu={resources.x}", 500, {"mem_mb": 4000, "mem_mb_per_cpu": 1000}, 1000),
        ("time={resources.x}", "13:00:00", {"runtime": 1560}, "26:00:00"),
        ("time={resources.x}", "0-13:00", {"runtime": 1560}, "1-02:00:00"),
        ("time={resources.x}:00:00", 2, {"runtime": 240}, 4),
    ],
)
def test_the_rule_sees_its_grant_in_its_own_units(template, written, grant, seen):
    assert options(template).own_grant({"x": written}, grant) == {"x": seen}


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("mem={params.mem}", "may use only"),
        ("account=$NO_SUCH_LAB", "NO_SUCH_LAB is not set"),
        ("p=short", "write long options"),
        ("output=x.log", "can't set --output"),
        ("time=soon", "not a time"),
    ],
)
def test_what_is_refused(template, complaint):
    with pytest.raises(ValueError, match=complaint):
        options(template)


def sent(templates, **resources):
    request = read_request(options(*templates).apply(resources, "a"), "a")
    return arguments(Submission("a", request, ["1"], "/logs", exclude=["failed"]), "/work")


@pytest.mark.parametrize("own", ["--exclude=n[2-3]", "-x n[2-3]", "'--nice=5 --exclude=n[2-3]'"])
@pytest.mark.parametrize("more", [[], ["{resources.slurm_extra}"]])
def test_excluded_nodes_add_up(own, more):
    words = sent(["exclude=n1", *more], slurm_extra=own)

    assert [word for word in words if "n[" in word or "n1" in word] == [
        "--exclude=n1,n[2-3],failed"
    ]


def test_a_value_reaches_sbatch_as_it_is():
    assert sent(["comment={resources.c}"], c="a b; $HOME")[-1] == "--comment=a b; $HOME"


def test_a_variable_is_expanded_once(monkeypatch):
    monkeypatch.setenv("LAB", "$HOME")
    assert sent(["export=ALL"], slurm_extra="--wckey=$LAB")[-1] == "--wckey=$HOME"


def test_a_bad_value_names_the_rule_and_the_option():
    with pytest.raises(UsageError, match=r"Rule align.*--mem=lotsG is not a size"):
        options("mem={resources.x}G").apply({"x": "lots"}, "align")
