"""The `--oomaware-*` flags. Every Snakemake start imports this, so it only declares them."""

# Snakemake's flag parser understands Optional[X], but not X | None.
# ruff: noqa: UP045, RUF009

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from . import reads

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_default_storage_provider_args=True,
    pass_default_resources_args=True,
    pass_envvar_declarations_to_cmd=False,  # they go by sbatch's environment, never to disk
    auto_deploy_default_storage_provider=False,
)


def _flag(default: object, text: str, metavar: str | None = None) -> Any:
    kind = Path if metavar in ("DIR", "FILE") else str if default is None else type(default)
    metadata: dict[str, object] = {"help": text, "metavar": metavar, "type": kind}
    if kind in (int, float):
        # engine/config.py reads the text, and has more to say than "invalid int value".
        metadata |= {"parse_func": str, "unparse_func": str}
    return field(default=default, metadata=metadata)


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    # Growing and learning
    oom_retries: int = _flag(
        3,
        "How often a job that ran out of memory comes back larger, unless its rule has `retries` "
        "or --retries is higher. Default: 3.",
        "N",
    )
    growth: float = _flag(
        2.0,
        "Multiply the memory or runtime that ran out by this, unless the Snakefile asks for more. "
        "1 turns it off. Default: 2.",
        "FACTOR",
    )
    grow_by_cause: bool = _flag(
        False,
        "Keep the runtime after an OOM and the memory after a timeout, whatever `attempt` says.",
    )
    max_mem: Optional[str] = _flag(None, "Never grow memory past this, as in 244GiB.", "SIZE")
    max_runtime: Optional[str] = _flag(None, "Never grow runtime past this, as in 2d.", "TIME")
    fallback_partitions: Optional[str] = _flag(
        None, "Move a job that outgrows its partition to the first of these that holds it.", "A,B"
    )
    retry_on: Optional[str] = _flag(
        None,
        "Retry only these causes: oom, timeout, gpu_oom, failed, lost. Default: all.",
        "CAUSES",
    )
    learn: str = _flag(
        "raise",
        "raise: start a job larger if history says that it would run out (the default). "
        "fit: also lower generous requests. off: neither.",
        "MODE",
    )
    fit_runtime: bool = _flag(
        False, "Lower generous time limits by history, so that backfill can start jobs sooner."
    )
    scouts: int = _flag(
        0,
        "Start only this many jobs of a rule without history, until one has succeeded. "
        "Default: 0, which holds none back.",
        "N",
    )
    scout_wait: str = _flag("30m", "Wait for scouts no longer than this. Default: 30m.", "TIME")
    oom_patterns: Optional[str] = _flag(
        None, "The resource oom_patterns for rules that set none, as in java,python.", "PATTERNS"
    )
    history_dir: Optional[Path] = _flag(
        None, "Keep the history here. Default: .snakemake/oomaware/history.", "DIR"
    )

    # Submitting
    array_jobs: Optional[str] = _flag(
        None,
        "The rules whose jobs may form job arrays: names, all or none. "
        "Default: all from SLURM 24.11 on, none before.",
        "RULES",
    )
    array_limit: int = _flag(1000, "The most tasks in one job array. Default: 1000.", "N")
    partition_config: Optional[Path] = _flag(
        None, "Choose partitions by this file. Default: $SNAKEMAKE_SLURM_PARTITIONS.", "FILE"
    )
    memory_as: Optional[str] = _flag(
        None,
        "How to ask for memory. node: --mem. per-cpu: --mem-per-cpu. cpus: as enough CPUs. "
        "none: not at all. Default: as the rule does.",
        "FORM",
    )
    ignore_site_limits: bool = _flag(
        False, "Don't hold growth to the limits that scontrol and sacctmgr show."
    )
    qos: Optional[str] = _flag(None, "The QOS of jobs whose rule names none.", "NAME")
    reservation: Optional[str] = _flag(None, "Submit into this reservation.", "NAME")
    no_account: bool = _flag(False, "Pass no account, even if slurm_account is set.")
    requeue: bool = _flag(False, "Let SLURM requeue jobs, whatever the site's default.")
    no_requeue: bool = _flag(False, "Don't let SLURM requeue jobs; resubmit them instead.")
    exclude_failed_nodes: Optional[str] = _flag(
        None, "Avoid these nodes, besides those that fail during the run.", "NODES"
    )
    jobname_prefix: Optional[str] = _flag(None, "Start each job's name with this.", "TEXT")
    jobname: Optional[str] = _flag(
        None,
        "Name jobs by this template of {rule}, {wildcards} and {wildcards.NAME}. Default: {rule}.",
        "TEMPLATE",
    )
    sbatch_options: Sequence[str] = field(
        default=(),
        metadata={
            "help": "Options of sbatch, without dashes, made of resources with your own names, "
            "as in mem={resources.mem_gb}G.",
            "metavar": "OPTION",
            "nargs": "+",
            "type": str,
            "parse_func": tuple,  # or Snakemake would apply `type` to the whole list
            "unparse_func": list,
        },
    )
    no_srun: bool = _flag(False, "Run jobs in the batch step, which saves SLURM a step per job.")

    # Short jobs
    direct: bool = _flag(False, "Run shell:, script: and wrapper: jobs with no Snakemake in them.")
    pack: Optional[str] = _flag(
        None, "Let jobs that ask for the same share SLURM jobs of this length, as in 30m.", "TIME"
    )

    # Tracking
    init_seconds_before_status_checks: int = _flag(
        20, "The time between calls of squeue. Finished jobs are seen at once. Default: 20.", "S"
    )
    status_command: Optional[str] = _flag(
        None,
        "squeue: never call sacct. sacct (the default): ask it of jobs that squeue lacks.",
        "NAME",
    )
    lost_after_seconds: int = _flag(
        60, "How long nobody may know of a job before it counts as lost. Default: 60.", "S"
    )

    # Logs and reports
    logdir: Optional[Path] = _flag(
        None,
        "Write the jobs' logs here. It may hold {rule}, {wildcards}, {wildcards.NAME} and {date}. "
        "Default: .snakemake/slurm_logs.",
        "DIR",
    )
    keep_successful_logs: bool = _flag(False, "Delete no logs, neither of good jobs nor old ones.")
    delete_logfiles_older_than: int = _flag(
        10, "Delete our own logs after this many days; 0 keeps them. Default: 10.", "DAYS"
    )
    efficiency_report: bool = _flag(False, "Write a CSV of each attempt's CPU and memory use.")
    efficiency_report_path: Optional[Path] = _flag(
        None, "The folder for that report. Default: the working directory.", "DIR"
    )
    efficiency_threshold: float = _flag(
        0.8, "With that report, name rules that use less of their CPUs. Default: 0.8.", "FRACTION"
    )

    def __post_init__(self) -> None:
        """Find the partition file now, before `--directory` leaves the folder it was named in."""
        reads.watch()
        if file := self.partition_config or os.environ.get("SNAKEMAKE_SLURM_PARTITIONS"):
            path = Path(os.path.expanduser(file))
            self.partition_config = path.absolute() if os.path.exists(path) else path
