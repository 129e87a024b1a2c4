"""Refusing a time limit that YAML or Snakemake has garbled.

Snakemake keeps only the number, so its profiles and config files are read again.
"""

import inspect
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..model.job import Resources
from ..site.clocks import check_file, subtraction
from .private import Feature, load
from .rules import resource_constant, resource_expression

READING_PROFILES = Feature(
    "finding unquoted times in profiles",
    {
        "Workflow": "configfiles is_local",
        "snakemake.api:WorkflowApi": "_workdir_handler",
        "snakemake.common.argparse:ArgumentParser": "_default_config_files",
        "snakemake.common.workdir_handler:WorkdirHandler": "olddir",
    },
)


def refuse_unquoted(workflow: Any, names: Collection[str], jobs: Iterable[Resources]) -> None:
    """Raise UsageError if one of these resources, of the `jobs` or of any rule, is such a time."""
    if not READING_PROFILES.is_available(workflow):
        return
    written = [
        (f"Rule {rule.name}, {name}", value)
        for rule in workflow.rules
        for name, value in rule.resources.items()
        if name in names and not workflow.is_local(rule)
    ]
    limits = {str(job.get(name)) for job in jobs for name in names}
    for where, value in written:
        expression = resource_expression(value)
        if problem := subtraction(expression or ""):
            raise UsageError(f"{where}: {problem}.")
        limits.add(str(resource_constant(value) or expression))
    start = Path(workflow.workdir_init)
    profiles = _profiles(start)
    # A config file may be named before or after the Snakefile's `workdir:`.
    configs = {folder / file for file in workflow.configfiles for folder in (start, Path.cwd())}
    for path in (*profiles, *sorted(configs)):
        check_file(path, limits, is_profile=path in profiles)


def _profiles(start: Path) -> list[Path]:
    """The files that Snakemake's command line has read. Only its local variables lead to them."""
    frame, command_line = inspect.currentframe(), load("snakemake.cli:args_to_api").__code__
    while frame and frame.f_code is not command_line:
        frame = frame.f_back
    if not (frame and {"parser", "workflow_api"} <= frame.f_locals.keys()):
        return []
    before_directory = frame.f_locals["workflow_api"]._workdir_handler.olddir or start
    return [before_directory / file for file in frame.f_locals["parser"]._default_config_files]
