"""What a cluster has and allows. Memory is in MB, time in minutes; None is no limit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self


@dataclass(frozen=True, slots=True)
class NodeKind:
    """Nodes that are alike in all that decides whether a job fits."""

    names: frozenset[str]
    cpus: int
    mem_mb: int  # what jobs can have: RealMemory less `reserved_mb`
    reserved_mb: int = 0  # MemSpecLimit
    features: frozenset[str] = frozenset()
    gpus: tuple[tuple[str, int], ...] = ()  # (model or "", count)
    core_cpus: int = 1  # the CPUs that SLURM counts in one core
    socket_cpus: int = 1

    def gpu_count(self, model: str | None = None) -> int:
        return sum(n for name, n in self.gpus if not model or name.lower() == model.lower())


@dataclass(frozen=True, slots=True)
class Partition:
    name: str
    nodes: tuple[NodeKind, ...] = ()  # empty unless all of its nodes are known
    max_runtime: int | None = None
    max_mem_per_node: int | None = None
    max_mem_per_cpu: int | None = None
    max_cpus_per_node: int | None = None
    max_nodes: int | None = None
    qos: str | None = None
    public: bool = True  # it takes jobs, and is neither hidden nor for root only
    restrictions: tuple[str, ...] = ()  # such as "AllowGroups=physics"
    default_mem_per_cpu: int | None = None
    default_mem_per_node: int | None = None
    allocates: Literal["cpu", "core", "socket", "node"] = "cpu"  # the least that a job is given
    default_runtime: int | None = None


@dataclass(frozen=True, slots=True)
class Quota:
    """The limits of one QOS or association."""

    owner: str  # "QOS normal", "account lab"
    # By setting and resource, as in ("MaxTRES", "mem"); MaxWall and MaxSubmit have resource "".
    limits: Mapping[tuple[str, str], int] = field(default_factory=dict)
    flags: frozenset[str] = frozenset()
    limit_factor: float | None = None  # a QOS's, for the TRES limits of associations

    def scaled(self, factor: float) -> Self:
        limits = {key: int(n * factor) if key[1] else n for key, n in self.limits.items()}
        return replace(self, limits=limits)


@dataclass(frozen=True, slots=True)
class Association:
    """The user's membership of an account, in one partition or in all."""

    account: str
    quota: Quota
    partition: str | None = None
    default_qos: str | None = None


@dataclass(frozen=True, slots=True)
class Cluster:
    """One cluster, as this user sees it. `Cluster()` is an unknown one, which limits nothing."""

    name: str = ""
    version: str = ""
    config: Mapping[str, str] = field(default_factory=dict)
    partitions: Mapping[str, Partition] = field(default_factory=dict)
    default_partition: str | None = None  # a comma list if SBATCH_PARTITION holds one
    max_array_tasks: int = 1001  # SLURM's default; 0: no arrays
    max_submit: int | None = None
    down_nodes: frozenset[str] = frozenset()
    qos: Mapping[str, Quota] = field(default_factory=dict)
    associations: tuple[Association, ...] = ()
    default_account: str | None = None
    default_qos: str | None = None  # from SBATCH_QOS; it beats the association's

    def options(self, key: str) -> frozenset[str]:
        """The items of a comma list in the configuration, in lower case."""
        items = self.config.get(key, "").lower().replace(" ", "").split(",")
        return frozenset(items) - {"", "(null)", "none"}

    @property
    def has_accounting(self) -> bool:
        """Whether sacct has records to show. An unknown cluster may."""
        stores = self.options("AccountingStorageType") - {"accounting_storage/none"}
        return bool(stores or not self.config)

    @property
    def may_reroute(self) -> bool:
        """Whether a plugin of the site may pick the partition or QOS of a job that names none."""
        plugins = self.options("JobSubmitPlugins") | self.options("CliFilterPlugins")
        harmless = {"log", "logging", "require_timelimit", "syslog", "throttle"}
        return any(plugin.rpartition("/")[2] not in harmless for plugin in plugins)

    def quotas(
        self, partition: str | None, account: str | None = None, qos: str | None = None
    ) -> tuple[Quota, ...] | None:
        """What governs such a job, in SLURM's order of precedence; None if we can't tell."""
        association = self._association(partition, account)
        name = qos or self.default_qos or (association.default_qos if association else None)
        own = self.qos.get((name or "").lower())
        if own is None:
            return None
        place = self.partitions.get(partition or "")
        of_partition = self.qos.get(place.qos.lower()) if place and place.qos else None
        order = (own, of_partition) if "OverPartQOS" in own.flags else (of_partition, own)
        quotas = tuple(filter(None, order))
        factor = next((quota.limit_factor for quota in quotas if quota.limit_factor), 1.0)
        return (*quotas, association.quota.scaled(factor)) if association else quotas

    def _association(self, partition: str | None, account: str | None) -> Association | None:
        wanted = (account or self.default_account or "").lower()
        by_partition = {a.partition: a for a in self.associations if a.account == wanted}
        return by_partition.get((partition or "").lower()) or by_partition.get(None)


def first_defined(quotas: tuple[Quota, ...], setting: str, resource: str = "") -> Quota | None:
    """The quota whose value counts. SLURM takes the first that has one, not the lowest."""
    return next((quota for quota in quotas if (setting, resource) in quota.limits), None)
