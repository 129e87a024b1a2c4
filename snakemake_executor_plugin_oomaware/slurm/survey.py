"""Ask a cluster, once, what it has and allows."""

import contextlib
import os
import pwd
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from ..model.cluster import Cluster, first_defined
from . import survey_accounting as accounting
from . import survey_controller as controller
from .commands import CommandError


class Runner(Protocol):
    def run(self, argv: Sequence[str], /) -> str: ...


def survey(
    commands: Runner, cluster: str | None = None, environ: Mapping[str, str] = os.environ
) -> Cluster:
    """Make three calls, or five where accounting limits are enforced. May raise CommandError."""
    scontrol = ["scontrol", *([f"--clusters={cluster}"] if cluster else [])]
    config = controller.parse_config(commands.run([*scontrol, "show", "config"]))
    site = Cluster(
        name=config.get("ClusterName", ""),
        version=config.get("SLURM_VERSION", ""),
        config=config,
        max_array_tasks=controller.max_array_tasks(config),
    )

    def show(entity: str) -> str:
        try:
            return commands.run([*scontrol, "--all", "--oneliner", "show", entity])
        except CommandError as error:
            if f"{entity}s" in site.options("PrivateData") or f"No {entity}s" in error.message:
                return ""
            raise

    partition_text = show("partition")
    nodes = controller.parse_nodes(show("node"))
    site = replace(
        site,
        partitions=controller.parse_partitions(partition_text, nodes, config),
        default_partition=controller.default_partition(partition_text),
        down_nodes=nodes.down,
    )
    if site.options("AccountingStorageEnforce") & {"limits", "safe", "all"}:
        with contextlib.suppress(CommandError):
            site = _with_accounting(site, commands)
    site = _with_sbatch_defaults(site, environ)
    return replace(site, max_submit=_max_submit(site))


def _with_accounting(site: Cluster, commands: Runner) -> Cluster:
    show = ["sacctmgr", "--noheader", "--parsable2", "show"]
    qos = accounting.parse_qos(commands.run([*show, "qos", accounting.QOS_FORMAT]))
    try:
        whose = [f"name={pwd.getpwuid(os.getuid()).pw_name}", f"cluster={site.name}"]
        text = commands.run([*show, "user", "withassoc", *whose, accounting.USER_FORMAT])
    except (CommandError, KeyError):
        text = ""
    default_account, associations = accounting.parse_user(text)
    return replace(site, qos=qos, associations=associations, default_account=default_account)


def _with_sbatch_defaults(site: Cluster, environ: Mapping[str, str]) -> Cluster:
    return replace(
        site,
        default_partition=environ.get("SBATCH_PARTITION") or site.default_partition,
        default_account=environ.get("SBATCH_ACCOUNT") or site.default_account,
        default_qos=environ.get("SBATCH_QOS") or None,
    )


def _max_submit(site: Cluster) -> int | None:
    quota = first_defined(site.quotas(site.default_partition) or (), "MaxSubmit")
    # Sites set 0 on the default account to make users name another, whose limit may differ.
    return (quota.limits["MaxSubmit", ""] or None) if quota else None
