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
    commands: Runner, name: str | None = None, environ: Mapping[str, str] = os.environ
) -> Cluster:
    """Make three calls, or five where accounting limits are enforced. May raise CommandError."""
    scontrol = ["scontrol", *([f"--clusters={name}"] if name else [])]
    config = controller.parse_config(commands.run([*scontrol, "show", "config"]))
    cluster = Cluster(
        name=config.get("ClusterName", ""),
        version=config.get("SLURM_VERSION", ""),
        config=config,
        max_array_tasks=controller.max_array_tasks(config),
    )

    def show(entity: str) -> str:
        try:
            return commands.run([*scontrol, "--all", "--oneliner", "show", entity])
        except CommandError as error:
            if f"{entity}s" in cluster.options("PrivateData") or f"No {entity}s" in error.message:
                return ""
            raise

    partition_text = show("partition")
    nodes = controller.parse_nodes(show("node"))
    cluster = replace(
        cluster,
        partitions=controller.parse_partitions(partition_text, nodes, config),
        default_partition=controller.default_partition(partition_text),
        down_nodes=nodes.down,
    )
    if cluster.options("AccountingStorageEnforce") & {"limits", "safe", "all"}:
        with contextlib.suppress(CommandError):
            cluster = _with_accounting(cluster, commands)
    cluster = _with_sbatch_defaults(cluster, environ)
    return replace(cluster, max_submit=_max_submit(cluster))


def _with_accounting(cluster: Cluster, commands: Runner) -> Cluster:
    show = ["sacctmgr", "--noheader", "--parsable2", "show"]
    qos = accounting.parse_qos(commands.run([*show, "qos", accounting.QOS_FORMAT]))
    try:
        whose = [f"name={pwd.getpwuid(os.getuid()).pw_name}", f"cluster={cluster.name}"]
        text = commands.run([*show, "user", "withassoc", *whose, accounting.USER_FORMAT])
    except (CommandError, KeyError):
        text = ""
    default_account, associations = accounting.parse_user(text)
    return replace(cluster, qos=qos, associations=associations, default_account=default_account)


def _with_sbatch_defaults(cluster: Cluster, environ: Mapping[str, str]) -> Cluster:
    return replace(
        cluster,
        default_partition=environ.get("SBATCH_PARTITION") or cluster.default_partition,
        default_account=environ.get("SBATCH_ACCOUNT") or cluster.default_account,
        default_qos=environ.get("SBATCH_QOS") or None,
    )


def _max_submit(cluster: Cluster) -> int | None:
    quota = first_defined(cluster.quotas(cluster.default_partition) or (), "MaxSubmit")
    # Sites set 0 on the default account to make users name another, whose limit may differ.
    return (quota.limits["MaxSubmit", ""] or None) if quota else None
