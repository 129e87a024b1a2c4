from dataclasses import fields
from operator import attrgetter
from pathlib import Path

import pytest
import yaml
from snakemake.cli import get_argument_parser
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from snakemake_executor_plugin_oomaware import ExecutorSettings
from snakemake_executor_plugin_oomaware.commands.profile_editor import SHARED_SETTINGS
from snakemake_executor_plugin_oomaware.engine.config import read_config
from snakemake_executor_plugin_oomaware.errors import UsageError
from snakemake_executor_plugin_oomaware.model.attempts import Cause
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.sizing.plans import Ceiling


@pytest.fixture(autouse=True)
def no_site_defaults(monkeypatch):
    for name in ("SNAKEMAKE_SLURM_PARTITIONS", "SBATCH_CLUSTERS", "SLURM_CLUSTERS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(params=["command line", "profile"])
def typed(request, tmp_path):
    """Load one setting through Snakemake's own parser."""

    def load(name, text):
        if request.param == "profile":
            (tmp_path / "config.yaml").write_text(f"oomaware-{name}: {text}\n")
            args = get_argument_parser(profiles=[tmp_path]).parse_args([])
        else:
            args = get_argument_parser().parse_args([f"--oomaware-{name}={text.strip(chr(34))}"])
        settings = ExecutorPluginRegistry().get_plugin("oomaware").get_settings(args)
        return read_config(settings, {}, tmp_path)

    return load


def load(**settings):
    return read_config(ExecutorSettings(**settings), {}, Path("/nowhere"))


def memory(amount):
    return (Ceiling(amount, "--oomaware-max-mem"),)


def runtime(amount):
    return (Ceiling(amount, "--oomaware-max-runtime"),)


@pytest.mark.parametrize(
    ("name", "text", "where", "value"),
    [
        ("max-mem", "16 gb", "sizing.mem_ceilings", memory(16000)),
        ("max-mem", "1.5GiB", "sizing.mem_ceilings", memory(1536)),
        ("max-mem", "64000", "sizing.mem_ceilings", memory(64000)),
        ("max-runtime", "2h", "sizing.runtime_ceilings", runtime(120)),
        ("max-runtime", "1440", "sizing.runtime_ceilings", runtime(1440)),
        ("max-runtime", "1-12:00:00", "sizing.runtime_ceilings", runtime(2160)),
        ("max-runtime", "0:30:00", "sizing.runtime_ceilings", runtime(30)),
        ("max-runtime", '"12:00:00"', "sizing.runtime_ceilings", runtime(720)),
        ("learn", "off", "sizing.learn", "off"),
        ("learn", "Fit", "sizing.learn", "fit"),
        ("growth", "1.5x", "sizing.growth", 1.5),
        ("growth", "off", "sizing.growth", 1),
        ("retry-on", "OOM, timeout", "sizing.retry_on", {Cause.OOM, Cause.TIMEOUT}),
        ("array-jobs", "off", "array_rules", set()),
        ("array-jobs", "all", "array_rules", None),
        ("array-jobs", "a;b,c", "array_rules", {"a", "b", "c"}),
        ("array-limit", "50", "settings.array_limit", 50),
        ("fallback-partitions", "big, huge", "fallbacks", ("big", "huge")),
        ("exclude-failed-nodes", "n[1,3] n7", "exclude", ("n[1,3],n7",)),
        ("init-seconds-before-status-checks", "2m", "timing.poll", 120),
        ("lost-after-seconds", "5", "timing.lost_after", 5),
        ("delete-logfiles-older-than", "2w", "settings.delete_logfiles_older_than", 14),
        ("delete-logfiles-older-than", "-1", "settings.delete_logfiles_older_than", -1),
        ("efficiency-threshold", "50%", "settings.efficiency_threshold", 0.5),
    ],
)
def test_values_are_read_as_people_type_them(typed, name, text, where, value):
    assert attrgetter(where)(typed(name, text)) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("max-mem", "16 gigs"),
        ("max-mem", "64"),
        ("max-runtime", "soon"),
        ("max-runtime", "0"),
        ("growth", "0.5"),
        ("growth", "1,5"),
        ("growth", "nan"),
        ("learn", "on"),
        ("retry-on", "memory"),
        ("array-limit", "1"),
        ("init-seconds-before-status-checks", "0"),
        ("delete-logfiles-older-than", "old"),
        ("efficiency-threshold", "80"),
        ("jobname-prefix", "my run"),
        ("status-command", "sinfo"),
    ],
)
def test_a_bad_value_is_named_with_a_good_one(typed, name, text):
    with pytest.raises(UsageError, match=rf"Bad --oomaware-{name} .*write \w"):
        typed(name, text)


@pytest.mark.parametrize("clock", ["1:30:00", "12:00:00"])
def test_a_clock_that_yaml_made_a_number_is_not_taken_for_minutes(clock):
    with pytest.raises(UsageError, match=f'"{clock}" in quotes'):
        load(max_runtime=str(yaml.safe_load(clock)))


def test_requeue_and_no_requeue_exclude_each_other():
    with pytest.raises(UsageError, match="only one of"):
        load(requeue=True, no_requeue=True)


def test_a_rules_qos_beats_the_runs_and_no_account_beats_the_rules():
    complete = load(qos="short", no_account=True).complete

    assert complete(Request(account="a")) == Request(qos="short")
    assert complete(Request(qos="long")) == Request(qos="long")


def test_snakemakes_resources_are_ceilings_too():
    sizing = read_config(ExecutorSettings(), {"mem_mb": 9000}, Path()).sizing

    assert sizing.mem_ceilings == (Ceiling(9000, "--resources"),)


def test_the_partition_flag_beats_the_environment(monkeypatch):
    monkeypatch.setenv("SNAKEMAKE_SLURM_PARTITIONS", "site.yaml")

    with pytest.raises(UsageError, match=r"/nowhere/site\.yaml"):
        load()
    with pytest.raises(UsageError, match=r"/nowhere/own\.yaml"):
        load(partition_config=Path("own.yaml"))


def test_every_setting_that_migrate_renames_exists():
    assert {field.name.replace("_", "-") for field in fields(ExecutorSettings)} >= SHARED_SETTINGS
