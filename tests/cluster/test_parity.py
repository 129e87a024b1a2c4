"""A Snakefile for the `slurm` executor gets the same allocations from this one."""

import re

import pytest

from tests.lab import Site, wait_until

pytestmark = pytest.mark.site(Site(cpus=64, gpus=8, features=("fast,ssd", "slow")))

# The request says all there is to say of these, so they are submitted held, and never start.
HELD = {
    "defaults": "",
    "sized": "mem_mb=1500, runtime=30",
    "with_units": "mem='2GiB', runtime='2h', slurm_partition='big'",
    "no_memory": "mem_mb=0",
    "partitions": "slurm_partition='small,big'",
    "account": "slurm_account='other'",
    "accounts": "slurm_account='other, lab'",
    "numeric_account": "slurm_account=4711",
    "qos": "qos='long'",
    "constraint": "constraint='fast&ssd'",
    "cpus": "cpus_per_task=5",
    "no_cpu_flag": "cpus_per_task=-1",
    "tasks": "tasks=3, nodes=2",
    "tasks_per_node_without_mpi": "tasks_per_node=4",
    "both_memories": "mem_mb=3000, mem_mb_per_cpu=300",
    "extra": "slurm_extra=\"--hold --nice=5 --mail-user 'a b' --mail-type=FAIL --exclusive\"",
    "extra_variables": "slurm_extra='-H --mail-type=FAIL --mail-user=$USER@${NO_LAB:-lab}'",
    "extra_short": "slurm_extra='-H -q long -G 1'",
}
# Here SLURM works the allocation out, so these run.
RUN = {
    "per_cpu": "mem_mb_per_cpu=300",
    "gpu": "gpu=2",
    "gpu_model": "gpu=1, gpu_model='tesla', cpus_per_gpu=3",
    "gres": "gres='gpu:tesla:3'",
    "tasks_per_gpu": "gpu=2, tasks_per_gpu=2",
    "mpi": "mpi='srun --mpi=pmix', tasks=4, nodes=2, mem_mb_per_cpu=200",
    "mpi_per_node": "mpi='srun --mpi=pmix', tasks_per_node=2, nodes=2",
    "cluster": "clusters='lab'",
}
SEEN = "echo {threads} threads, $(echo ${{CUDA_VISIBLE_DEVICES:-}} | tr , ' ' | wc -w) GPUs"
HELLO = "{resources.mpi} -n 4 mpi-hello | cut -d' ' -f3- | sort -u"
COMPARED = (
    *("Account", "Partition", "QOS", "Features", "TimeLimit", "Nice", "MailUser", "MailType"),
    *("NumCPUs", "NumTasks", "CPUs/Task", "MinMemoryNode", "MinMemoryCPU", "OverSubscribe"),
    *("ReqTRES", "AllocTRES", "TresPerJob", "TresPerNode", "CpusPerTres", "NtasksPerN:B:S:C"),
)


@pytest.fixture(autouse=True)
def accounts(cluster):
    records = ("qos long", "qos short", "account other,4711", "user labuser account=other,4711")
    for record in records:
        cluster.admin("sacctmgr", "-i", "add", *record.split(), ok=None)  # may be there already


def rules(table):
    def rule(name, resources):
        command = HELLO if "mpi=" in resources else SEEN
        return (
            f"rule {name}:\n    output: '{name}.txt'\n    threads: 2\n"
            + (f"    resources: {resources}\n" if resources else "")
            + f"    shell: {command + ' > {output}'!r}\n"
        )

    return "".join(rule(name, resources) for name, resources in table.items())


def by_rule(project, folder="."):
    jobs = (job for job in project.jobs() if job.raw["WorkDir"] == str(project.path / folder))
    return {job.raw["Comment"].removeprefix("rule_"): job for job in jobs}


def submit_held(project, count, *args, **how):
    """Return Snakemake's output, once it has submitted that many jobs and been interrupted."""
    snakemake = project.start("-j50", *args, "--default-resources", "slurm_extra='--hold'", **how)
    wait_until(lambda: snakemake.output.count("has been submitted") >= count, what="submissions")
    snakemake.interrupt()
    return snakemake.wait(ok=None).output


def allocations(project, executor):
    table = HELD | {name: f"{resources}, slurm_extra='--nice=0'" for name, resources in RUN.items()}
    project.write(f"{executor}/Snakefile", rules(table))
    snakemake = project.start(
        *(*table, "-j50", "--keep-going", "--default-resources", "slurm_extra='--hold'"),
        executor=executor,
        cwd=executor,
    )

    def settled():
        jobs = by_rule(project, executor)
        assert snakemake.running, snakemake.output
        assert "Error" not in snakemake.output, project.job_logs()
        return len(jobs) == len(table) and all(jobs[name].ended for name in RUN) and jobs

    jobs = wait_until(settled, timeout=400, what=f"the jobs of {executor}")
    found = {name: {key: job.raw.get(key) for key in COMPARED} for name, job in jobs.items()}
    for name in RUN:
        found[name] |= {"state": jobs[name].state, "saw": project.read(f"{executor}/{name}.txt")}
    snakemake.kill()
    return found


def test_both_executors_get_the_same_allocations(project):
    ours, theirs = allocations(project, "oomaware"), allocations(project, "slurm")

    differences = {
        (name, key): (theirs[name][key], value)
        for name, fields in ours.items()
        for key, value in fields.items()
        if theirs[name][key] != value
    }
    assert not differences, str(differences)
    assert {ours[name]["state"] for name in RUN} == {"COMPLETED"}
    assert (ours["gpu"]["NumTasks"], ours["gpu"]["saw"]) == ("1", "2 threads, 2 GPUs\n")
    for name in ("mpi", "mpi_per_node"):
        assert ours[name]["saw"] == "of 4 on n1, sum 6\nof 4 on n2, sum 6\n"


def test_what_is_deliberately_better(project):
    table = {
        "own_qos": "qos='long'",
        "gres_list": "gres='gpu:tesla:1, gpu:tesla:2'",
        "quoted": "slurm_extra=\"'--hold --mail-type=NONE --nice=5'\"",
        "no_shell": "slurm_extra='--hold --mail-user=$(touch${IFS}ran);x'",
        "once_refused": "slurm_extra='--hold --gres=gpu:1 --qos long -c 3'",
        "per_gpu": "gpu=2, slurm_extra='--hold --mem-per-gpu=1G'",
        "mistaken": "mem_gb=8, time='1:00:00', partition='big'",
        "mistaken_too": "mem_gb=4",
    }
    group = (
        "rule wide:\n output: 'a'\n group: 'g'\n threads: 4\n resources: mem_mb_per_cpu=100\n"
        " shell: 'true'\n"
        "rule deep:\n output: 'b'\n group: 'g'\n resources: mem_mb_per_cpu=700\n shell: 'true'\n"
        "rule join:\n input: 'a', 'b'\n output: 'c'\n group: 'g'\n resources: mem_mb=300\n"
        " shell: 'true'\n"
    )
    project.snakefile(rules(table) + group)
    project.log_calls()

    settings = ("--oomaware-qos=short", "--oomaware-array-jobs=quoted,qouted")
    output = submit_held(project, len(table) + 1, *table, "join", *settings)

    jobs = by_rule(project)
    assert (jobs["own_qos"].raw["QOS"], jobs["quoted"].raw["QOS"]) == ("long", "short")
    assert jobs["gres_list"].raw["TresPerNode"].count("gpu:tesla") == 2
    assert jobs["quoted"].raw["Nice"] == "5"
    assert any("--mail-user=$(touch${IFS}ran);x" in call for call in project.calls("sbatch"))
    assert not project.exists("ran")
    assert (jobs["once_refused"].raw["QOS"], jobs["once_refused"].cpus) == ("long", 3)
    assert jobs["per_gpu"].raw["MemPerTres"] == "gres/gpu:1024"
    assert (jobs["deep+join+wide"].cpus, jobs["deep+join+wide"].mem_mb) == (5, 4 * 100 + 700)
    assert not any("--account" in " ".join(call) for call in project.calls("sbatch"))
    assert re.findall(r"names (\w+), which is not a rule", output) == ["qouted"]
    assert sorted(re.findall(r"resource (\w+) is not passed to SLURM. Use (\w+)", output)) == [
        ("mem_gb", "mem_mb"),
        ("partition", "slurm_partition"),
        ("time", "runtime"),
    ]


def test_gpus_on_two_nodes(project):
    project.snakefile(rules({"spread": "gpu=2, nodes=2"}))

    project.snakemake()

    assert project.settled_jobs()[0].nodes == ("n1", "n2")
    assert project.read("spread.txt") == "2 threads, 1 GPUs\n"


def test_the_settings_for_sbatch_reach_it(project):
    reservation = ("ReservationName=course", "Users=labuser", "Nodes=n1", "StartTime=now+1days")
    project.cluster.admin("scontrol", "create", "reservation", *reservation, "Duration=60")
    project.snakefile(rules({"align": "slurm_account='other'"}))
    both = ("--oomaware-reservation=course", "--oomaware-exclude-failed-nodes=n2")

    submit_held(project, 1, *both, "--oomaware-no-requeue", "--oomaware-jobname-prefix=rna")
    submit_held(project, 1, "--oomaware-requeue", "--oomaware-no-account")

    keys = ("Reservation", "ExcNodeList", "Requeue", "Account")
    first, second = project.settled_jobs()
    assert [first.raw.get(key) for key in keys] == ["course", "n2", "0", "other"]
    assert [second.raw.get(key) for key in keys] == [None, "(null)", "1", "lab"]
    assert first.name.startswith("rna_align.")
    assert second.name.startswith("align.")
