"""docs/reference.md names what the code has, and nothing else."""

import re
from dataclasses import fields
from pathlib import Path
from typing import get_args

from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

import snakemake_executor_plugin_oomaware as package
from snakemake_executor_plugin_oomaware.commands import COMMANDS
from snakemake_executor_plugin_oomaware.site import resources
from snakemake_executor_plugin_oomaware.site.resources import MISTAKEN
from snakemake_executor_plugin_oomaware.slurm.sbatch import OWNED

SOURCE = Path(package.__file__).parent
PAGE = (Path(__file__).parents[2] / "docs/reference.md").read_text()


def rows(heading):
    """The cells of the tables between a heading and the next that is not below it."""
    level = heading.index(" ")
    section = re.split(rf"\n#{{1,{level}}} ", PAGE.split(f"\n{heading}\n")[1])[0]
    return [line[2:].split(" | ") for line in section.splitlines() if line.startswith("| `")]


def names(heading):
    return {name for row in rows(heading) for name in re.findall(r"`([^`*]+)\*?`", row[0])}


def test_every_command_is_listed():
    table = PAGE.split("\n## Commands\n")[1].split("\n## ")[0]

    assert set(re.findall(r"\[(\w+)\]\(", table)) == set(COMMANDS)


def test_every_setting_is_listed_with_its_default():
    listed = {row[0].strip("`"): row[1] for row in rows("## Settings")}

    for setting in fields(package.ExecutorSettings):
        usage = f"--oomaware-{setting.name.replace('_', '-')} {setting.metadata['metavar'] or ''}"
        shown = listed.pop(usage.strip())
        if setting.default is False:
            assert shown == "off"
        elif setting.default not in (None, ()):
            assert shown == f"`{str(setting.default).removesuffix('.0')}`"
    assert listed == {}


def test_every_resource_that_is_read_is_listed():
    read = re.findall(r'read\.\w+\(\s*"(\w+)"', Path(resources.__file__).read_text())

    assert names("## Resources") - names("### slurm_extra") == set(read)
    assert set(MISTAKEN.values()) <= set(read) - set(MISTAKEN)


def test_every_refused_flag_is_listed():
    assert names("### slurm_extra") == set(OWNED)


def test_every_variable_that_the_submit_host_heeds_is_listed():
    on_submit_host = (path for path in SOURCE.rglob("*.py") if path.parent.name != "jobstep")
    code = "".join(path.read_text() for path in on_submit_host)
    looked_up = set(re.findall(r'environ(?:\.get\(|\[)"(\w+)"', code))
    mentioned = set(re.findall(r'"([A-Z][A-Z_]+)"', code))
    listed = names("## Environment variables")

    assert looked_up | {name for name in mentioned if name.startswith("SBATCH_")} <= listed
    assert listed <= mentioned


def test_the_plugin_catalog_sees_each_settings_real_type():
    shown = ExecutorPluginRegistry().get_plugin("oomaware").get_settings_info()

    for info, setting in zip(shown, fields(package.ExecutorSettings), strict=True):
        declared = setting.type
        while get_args(declared):
            declared = get_args(declared)[0]
        assert info["type"] is declared, setting.name
