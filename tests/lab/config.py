"""The files in /etc/slurm that make a `Site`."""

from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from tests.lab.site import Site

REPEATABLE = {"nodename", "partitionname", "nodeset", "downnodes", "include"}

BASE = (
    "ClusterName=lab",
    "SlurmctldHost=login(127.0.0.1)",
    "SlurmUser=root",
    "StateSaveLocation=/var/spool/slurmctld",
    "SlurmdSpoolDir=/var/spool/slurmd-%n",
    "SlurmdPidFile=/run/slurmd-%n.pid",
    "SlurmdParameters=config_overrides",  # nodes have the size we give them, not the host's
    "SelectType=select/cons_tres",
    "SelectTypeParameters=CR_CPU_Memory",
    "SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1",
    "AuthInfo=cred_expire=10",  # a requeued job waits this long
    "DefMemPerCPU=500",
    "EnforcePartLimits=ALL",
    "KillWait=5",
    "MinJobAge=3600",  # SLURM reads 0 as 2
    "JobCompType=jobcomp/filetxt",
    "ReturnToService=1",  # with 2, a node's late reply undoes a test's State=DOWN
    "TmpFS=/scratch",  # PMIx on two nodes cannot share a /tmp
    "MpiDefault=none",
    "MailProg=/bin/true",
)
ENFORCEMENT = {
    "cgroup": (
        "ProctrackType=proctrack/cgroup",
        "TaskPlugin=task/cgroup",
        "JobAcctGatherType=jobacct_gather/cgroup",
    ),
    "overmemorykill": (
        "ProctrackType=proctrack/linuxproc",
        "JobAcctGatherType=jobacct_gather/linux",
        "JobAcctGatherParams=OverMemoryKill",
        "JobAcctGatherFrequency=task=1",
    ),
}
SLOW_MACHINE = (
    "AuthInfo=cred_expire=120",
    "MessageTimeout=60",
    "BatchStartTimeout=60",
    "KillWait=60",  # for the companion to write its Verdict after a scancel
)
ACCOUNTING = (
    "AccountingStorageType=accounting_storage/slurmdbd",
    "AccountingStorageHost=127.0.0.1",
)
SLURMDBD = (
    "DbdHost=login",
    "SlurmUser=root",
    "StorageType=accounting_storage/mysql",
    "StorageHost=localhost",
    "StorageUser=root",
)
OTHER_CONF = "/etc/slurm/other.conf"
OTHER = (
    "ClusterName=other",
    "SlurmctldPort=6827",
    "SlurmctldPidFile=/run/other.pid",
    "StateSaveLocation=/var/spool/other",
)
JOB_SUBMIT = """\
function slurm_job_submit(job, partitions, uid)
    do {body}
    end
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
    return slurm.SUCCESS
end"""


def render(site: Site, logs: Path) -> dict[str, str]:
    """The text of each file, by name."""
    files = {
        "slurm.conf": _override(_slurm_conf(site, logs), site.slurm_conf),
        "cgroup.conf": _override(_cgroup_conf(site), site.cgroup_conf),
        "slurmdbd.conf": [*SLURMDBD, f"LogFile={logs}/slurmdbd.log"],
        "gres.conf": [f"Name=gpu Type={site.gpu_type} File={path}" for path in gpu_devices(site)],
        "job_submit.lua": [JOB_SUBMIT.format(body=site.job_submit)],
    }
    if site.two_clusters:
        files["other.conf"] = _override(_other_conf(site, logs), site.slurm_conf)
    return {name: "".join(f"{line}\n" for line in lines) for name, lines in files.items()}


def port(site: Site, node: str) -> int:
    return 7001 + (*site.node_names, "o1").index(node)


def gpu_devices(site: Site) -> list[str]:
    return [f"/dev/labgpu{number}" for number in range(site.gpus)]


def _slurm_conf(site: Site, logs: Path) -> list[str]:
    lines = [
        *BASE,
        *ENFORCEMENT[site.enforcement],
        f"SlurmctldLogFile={logs}/slurmctld.log",
        f"SlurmdLogFile={logs}/%n.log",
        f"JobCompLoc={logs}/jobs.log",
    ]
    if site.vm:
        lines = _override(lines, SLOW_MACHINE)
    if site.accounting:
        lines += ACCOUNTING
    if site.job_submit:
        lines.append("JobSubmitPlugins=lua")
    if site.gpus:
        lines.append("GresTypes=gpu")
    if site.gpus and site.accounting:
        lines.append(f"AccountingStorageTRES=gres/gpu,gres/gpu:{site.gpu_type}")
    for name, features in zip_longest(site.node_names, site.features):
        lines.append(
            _node(site, name)
            + (f" Gres=gpu:{site.gpu_type}:{site.gpus}" if site.gpus else "")
            + (f" Features={features}" if features else "")
        )
    return lines + [f"PartitionName={p.name} Nodes={p.nodes} {p.options}" for p in site.partitions]


def _other_conf(site: Site, logs: Path) -> list[str]:
    """Like the first cluster, with one plain node. Both count their job ids from 1."""
    nodeless = replace(site, nodes=0, features=(), partitions=(), gpus=0)
    own = (f"SlurmctldLogFile={logs}/other.log", f"JobCompLoc={logs}/other-jobs.log")
    return [
        *_override(_slurm_conf(nodeless, logs), (*OTHER, *own)),
        _node(site, "o1"),
        *(f"PartitionName={p.name} Nodes=ALL {p.options}" for p in site.partitions),
    ]


def _node(site: Site, name: str) -> str:
    size = f"CPUs={site.cpus} RealMemory={site.mem_mb}"
    return f"NodeName={name} NodeAddr=127.0.0.1 Port={port(site, name)} {size}"


def _cgroup_conf(site: Site) -> list[str]:
    if site.enforcement != "cgroup":
        return ["CgroupPlugin=cgroup/v1"]  # unused; 22.05 has no way to turn the plugin off
    plugin = (
        ["CgroupPlugin=cgroup/v2", "IgnoreSystemd=yes"] if site.vm else ["CgroupPlugin=cgroup/v1"]
    )
    return [*plugin, "ConstrainRAMSpace=yes", "ConstrainSwapSpace=yes"]


def _override(lines: list[str], extra: tuple[str, ...]) -> list[str]:
    def key(line: str) -> str:
        return line.partition("=")[0].strip().lower()

    replaced = {key(line) for line in extra} - REPEATABLE
    return [line for line in lines if key(line) not in replaced] + list(extra)
