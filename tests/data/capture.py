"""Capture the samples in status/ and survey/ anew, from a test cluster of that Debian suite.

python -m tests.data.capture forky status survey
"""

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

from snakemake_executor_plugin_oomaware.slurm.answers import SACCT_FORMAT, SQUEUE_FORMAT
from snakemake_executor_plugin_oomaware.slurm.survey import survey
from tests.lab import Cluster, Partition, Project, Site, wait_until

VERSIONS = {"bookworm": "22.05", "trixie": "24.11", "forky": "26.05"}
SQUEUE = ("squeue", "--states=all", "--all", "--noheader", "--array", f"--Format={SQUEUE_FORMAT}")
SACCT = ("sacct", "--noheader", "--parsable2", f"--format={SACCT_FORMAT}")
HOG = """python -c 'import time; x = b"a" * (250 << 20); time.sleep(9)'"""
WAIT = "sleep 600"

# After job 1, which is preempted. A job's name, its options and its script.
JOBS = (
    ("completed", "--nodelist=n2", "true"),
    ("failed", "", "exit 3"),
    ("step_oom", "", f"srun {HOG} || exit 87"),
    ("batch_oom", "", HOG),
    ("cancelled", "", WAIT),
    ("running|odd", "--mem=2G", WAIT),
    ("held", "--hold", WAIT),
    ("hopeless", "--time=120", WAIT),
    ("array", "--array=0-5 --begin=now+1hour", WAIT),
    ("requeued", "", WAIT),
    ("node_fail", "--nodelist=n2 --no-requeue", WAIT),
    ("timeout", "", WAIT),
    ("mixed", "--array=0-3%1", WAIT),
)
REFUSED = (
    *("--time=20", "--partition=nope", "--account=nope", "--qos=nope", "--constraint=nope"),
    *("--mem=99G", "--array=0-5000", "--nonsense"),
)

PARTITIONS = (
    "big Nodes=ALL MaxTime=1-0",
    "percpu Nodes=ALL MaxMemPerCPU=500",
    "fewcpus Nodes=ALL MaxMemPerCPU=500 MaxCPUsPerNode=6",
    "governed Nodes=ALL QOS=ofpartition",
    "secret Nodes=ALL Hidden=YES MaxMemPerNode=1000",
    "owned Nodes=n2 AllowAccounts=tight MaxNodes=1",
    "retired Nodes=n1 State=INACTIVE",
)
RECORDS = (
    "add qos ofpartition MaxTRES=mem=3000 MaxWall=20",
    "add qos roomy MaxTRES=mem=6000",
    "add qos over MaxTRES=mem=6000 Flags=OverPartQOS",
    "add qos strict MaxTRESPerNode=mem=2G MaxWall=10 Flags=DenyOnLimit",
    "add qos peruser MaxTRESPerUser=mem=2500,cpu=4",
    "add qos long MaxWall=120 Flags=PartitionTimeLimit",
    "add qos huge MaxWall=7-0 MaxTRES=cpu=2048,mem=1500G GrpTRES=mem=3T",
    "add qos doubled LimitFactor=2 MinTRES=cpu=2",
    "add qos relative Flags=Relative MaxTRES=mem=50",  # 22.05 refuses this flag
    "add account tight MaxTRES=mem=1500 MaxWall=15",
    "add user labuser account=tight",
    "modify user labuser set QOS=normal,roomy,over,strict,peruser,long MaxSubmitJobs=50",
)


def capture_status(site):
    preempting = replace(
        site,
        partitions=(*site.partitions, Partition("low", "PriorityTier=0 PreemptMode=CANCEL")),
        slurm_conf=(
            *("PreemptType=preempt/partition_prio", "PreemptMode=CANCEL"),
            "EnforcePartLimits=NO",
        ),
    )
    with Cluster(preempting) as cluster:
        project = Project(cluster)
        end_jobs_in_every_way(project)
        ids = ",".join(map(str, range(1, len(JOBS) + 2)))
        wait_until(lambda: "TIMEOUT" in project.run(*SACCT, f"--jobs={ids}").stdout)
        yield "squeue", project.run(*SQUEUE).stdout
        yield "sacct", project.run(*SACCT, f"--jobs={ids}").stdout
        yield "logs", logs(project)
    with Cluster(site) as cluster:
        yield "sbatch", "".join(refusals(cluster))
    with Cluster(replace(site, enforcement="overmemorykill")) as cluster:
        project = Project(cluster)
        submit(project, "wrap", "", f"srun {HOG}")
        submit(project, "wrap", "", HOG)
        project.settled_jobs()
        yield "overmemorykill-squeue", project.run(*SQUEUE).stdout
        yield "overmemorykill-logs", logs(project)


def submit(project, name, options, script):
    where = [] if "--nodelist" in options else ["--nodelist=n1"]
    common = (f"--job-name={name}", "--mem=100", "--time=5", "--output=%j.log", *where)
    project.run("sbatch", *common, *options.split(), f"--wrap={script}")


def await_states(project, states):
    wait_until(lambda: states.items() <= {j.id: j.state for j in project.jobs()}.items(), 240)


def end_jobs_in_every_way(project):
    submit(project, "preempted", "--partition=low --nodelist=n2 --cpus-per-task=16", WAIT)
    wait_until(lambda: project.exists("1.log"))
    for job in JOBS:
        submit(project, *job)
    wait_until(lambda: project.exists("12.log") and project.exists("15.log"))
    await_states(project, {"2": "COMPLETED", "4": "FAILED", "5": "OUT_OF_MEMORY"})
    project.run("scancel", "6", "10_2", "10_4", "10_5", "14_2")
    project.run("scontrol", "requeuehold", "11")
    project.cluster.admin("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    project.cluster.admin("scontrol", "update", "JobId=13", "TimeLimit=1")
    await_states(project, {"6": "CANCELLED", "11": "PENDING", "13": "TIMEOUT"})


def logs(project):
    paths = sorted(project.path.glob("*.log"), key=lambda path: int(path.stem))
    return "".join(path.read_text() for path in paths)


def refusals(cluster):
    def refusal(option):
        said = cluster.run("sbatch", "--hold", option, "--wrap=true", ok=None).stderr
        return f"$ sbatch {option}\n{said}"

    def limit(*settings):
        cluster.admin("sacctmgr", "-i", "modify", "qos", "normal", "set", *settings)
        cluster.stop("slurmctld")  # so that it knows
        cluster.start("slurmctld")

    cluster.reconfigure(slurm_conf=("AccountingStorageEnforce=limits,qos",))
    limit("MaxSubmitJobsPerUser=0")
    yield refusal("--mem=100")
    limit("MaxSubmitJobsPerUser=-1", "MaxWall=10", "Flags=DenyOnLimit")
    yield from map(refusal, REFUSED)
    cluster.stop("slurmctld")
    yield refusal("--mem=200")


def capture_survey(site):
    features = ("plain MemSpecLimit=1000", "plain,ssd MemSpecLimit=1000")  # ends a node's line
    site = replace(site, gpus=2, features=features, partitions=site.partitions[:1])
    answers = {}

    def run(argv):
        name = f"{argv[0]}-show-{argv[argv.index('show') + 1]}"
        answers[name] = cluster.run(*argv).stdout
        return answers[name]

    with Cluster(site) as cluster:
        for record in RECORDS:
            cluster.admin(
                "sacctmgr", "-i", *record.split(), ok=None if "Relative" in record else True
            )
        limits = ("AccountingStorageEnforce=limits,qos", "MaxArraySize=101")
        cluster.reconfigure(slurm_conf=(*(f"PartitionName={p}" for p in PARTITIONS), *limits))
        drain = "scontrol update NodeName=n1 State=DRAIN Reason='replace DIMM, RealMemory=1 now'"
        cluster.admin(*shlex.split(drain))
        with mock.patch("pwd.getpwuid", return_value=mock.Mock(pw_name="labuser")):
            survey(mock.Mock(run=run), environ={})
    return answers.items()


if __name__ == "__main__":
    suite, *kinds = sys.argv[1:]
    for kind in kinds:
        folder = Path(__file__).parent / kind / f"slurm-{VERSIONS[suite]}"
        folder.mkdir(exist_ok=True)
        capture = {"status": capture_status, "survey": capture_survey}[kind]
        for name, text in capture(Site(suite=suite)):
            (folder / f"{name}.txt").write_text(text)
