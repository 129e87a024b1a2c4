"""The file that a job's `script:` or `wrapper:` names, as Snakemake finds it."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .private import Feature, cached, load

SOURCES = Feature(
    "reading scripts and wrappers",
    {
        "Job": "is_wrapper params",
        "Workflow": "sourcecache",
        "snakemake.script": "get_source",
        "snakemake.settings.types:WorkflowSettings": "wrapper_prefix",
        "snakemake.sourcecache:LocalSourceFile": "__fspath__",
        "snakemake.wrapper": "get_script",
    },
)


class Source(NamedTuple):
    file: Any  # Snakemake's object for a path or a URL
    text: str  # of Snakemake's copy, which stays as it is for the whole run
    language: str | None
    is_local: bool
    copy: str


def source_of(job: Any, name: Any) -> Source:
    """`name` is what follows the directive. A remote file is fetched only once."""
    workflow, folder = job.dag.workflow, job.rule.basedir
    if job.is_wrapper:
        prefix = workflow.workflow_settings.wrapper_prefix
        look = partial(load("snakemake.wrapper:get_script"), name, workflow.sourcecache, prefix)
        name, folder = cached(workflow, (source_of, name), look), ""  # each miss is a request
    name = str(name) if isinstance(name, Path) else name
    find = load("snakemake.script:get_source")
    return Source(*find(name, workflow.sourcecache, folder, job.wildcards, job.params))
