"""A rule sees the same variables and files, whichever way it runs."""

import re
from pathlib import Path

import pytest

from tests.cluster import ways
from tests.cluster.patient_packs import keep_packs_waiting
from tests.cluster.ways import WAYS
from tests.cluster.workloads import attempts, lines
from tests.lab import Site, wait_until

USERS = {
    "SLURM_MPI_TYPE": "pmi2",
    "SLURM_CPU_BIND": "none",
    "SRUN_ERROR": "steps.err",
    "PMIX_MCA_gds": "hash",
    "MY_TOKEN": "it's\n$ecret-4711",
}
# Like many sites, it gives each job a scratch folder, unless the job has inherited one.
PROLOG = """\
    #!/bin/sh
    mkdir -p /scratch/$SLURM_JOB_ID
    [ "${TMPDIR:-/tmp}" != /tmp ] || echo export TMPDIR=/scratch/$SLURM_JOB_ID
    echo export SITE_SCRATCH=${SITE_SCRATCH:-/scratch/$SLURM_JOB_ID}
"""


def may_differ():
    """A pattern for the variables that the manual lists."""
    manual = (Path(__file__).parents[2] / "docs/further.md").read_text()
    rows = re.findall(r"^\| (`.*?) \|", manual.partition("## A rule's environment")[2], re.M)
    names = re.findall(r"`([A-Z_*]+)`", " ".join(rows))
    return re.compile("|".join(names).replace("*", ".*"))


def variables(project, path):
    """With the job's own id masked."""
    found = dict(each.split("=", 1) for each in project.read(path).split("\0")[:-1])
    own = f"/scratch/{found.get('SLURM_JOB_ID')}"
    return {name: value.replace(own, "/scratch/ID") for name, value in found.items()}


@pytest.mark.site(Site(lmod=True))
def test_the_variables_are_the_same_but_for_those_in_the_manual(project):
    project.write("prolog", PROLOG)
    project.run("chmod", "+x", "prolog")
    project.cluster.reconfigure(slurm_conf=(f"TaskProlog={project.path}/prolog",))
    project.snakefile(f"""
        os.environ.update(SLURM_LABELIO="1", SRUN_CPUS_PER_TASK="1", PMIX_FROM_SNAKEFILE="yes")
        rule local:
            input: expand("seen/{{way}}", way={WAYS})
            output: "seen/local"
            localrule: True
            envmodules: "hello/1.0"
            shell: "hello; env -0 > {{output}}; ! grep -rq 'ecret-471[1]' .snakemake"
        rule remote:
            output: "seen/{{way,[odp].*}}"
            threads: 2
            resources: {ways.RESOURCES}
            envmodules: "hello/1.0"
            shell: "hello; env -0 > {{output}}"
    """)
    options = (*ways.FLAGS, "--sdm=env-modules", "--jobs=8")

    project.snakemake(*options, env=USERS)
    project.run("mv", "seen", "by_hand")
    project.run("oomaware", "submit", "--mem=500", "--", *options, env=USERS)
    wait_until(lambda: project.exists("seen/local") or all(j.ended for j in project.jobs()), 240)
    project.settled_jobs()

    ways.assert_each_ran_its_way(project)
    seen = {
        (start, way): variables(project, f"{start}/{way}")
        for start in ("by_hand", "seen")
        for way in (*WAYS, "local")
    }
    model, listed = seen["by_hand", "ordinary"], may_differ()
    assert USERS.items() <= model.items() and "BASH_FUNC_module%%" in model
    assert (model["SLURM_LABELIO"], model["SITE_SCRATCH"]) == ("1", "/scratch/ID")
    login = seen.pop(("by_hand", "local"))
    controller = seen.pop(("seen", "local"))
    differences = {
        (*key, name): (model.get(name), found.get(name))
        for key, found in seen.items()
        for name in {*model, *found}
        if model.get(name) != found.get(name) and not listed.fullmatch(name)
    }
    differences |= {
        name: (value, controller.get(name))
        for name, value in login.items()
        if controller.get(name) != value and not listed.fullmatch(name)
    }
    assert not differences, str(differences)
    assert controller["TMPDIR"] == "/scratch/ID"
    assert all(found["TMPDIR"].startswith("/scratch/ID") for found in seen.values())


@pytest.mark.core
def test_a_rules_own_srun_gets_all_the_tasks_of_the_job(project):
    project.snakefile(f"""
        rule work:
            output: "{{way}}.txt"
            threads: 2
            resources: {ways.RESOURCES}, slurm_extra="--ntasks=3 --nodes=1"
            shell:
                "srun printenv SLURM_PROCID | sort > {{output}}; "
                "srun --exclusive -n1 printenv SLURM_CPUS_PER_TASK >> {{output}}"
    """)

    project.snakemake("ordinary.txt", "direct.txt", *ways.FLAGS)

    assert lines(project, "ordinary.txt") == lines(project, "direct.txt") == ["0", "1", "2", "2"]


def test_a_job_is_not_direct_if_slurm_would_overwrite_what_the_snakefile_sets(project):
    project.snakefile("""
        os.environ["SLURM_NTASKS"] = "7"
        rule work:
            output: "out"
            shell: "echo $SLURM_NTASKS > {output}"
    """)

    project.snakemake("--oomaware-direct")

    assert lines(project, "out") == ["7"]


@pytest.mark.site(Site(cached_fs=600))
@pytest.mark.usefixtures("quiet_node")
def test_a_job_finds_an_input_that_its_node_saw_missing_and_a_pack_its_new_members(project):
    """The caches outlast the test. With one job at a time, each joins a pack that is running."""
    project.snakefile(f"""
        rule copy:
            input: "in/{{way}}/new/file"
            output: "out/{{way}}/{{n}}"
            resources: {ways.RESOURCES}
            shell: "cat {{input}} > {{output}}"
    """)
    project.run("mkdir", "-p", *(f"in/{way}" for way in WAYS))
    inputs = " ".join(f"in/{way}/new/file" for way in WAYS)
    project.run("srun", "sh", "-c", f"! ls {inputs}")
    project.run("sh", "-c", f"for f in {inputs}; do mkdir ${{f%/*}}; echo new > $f; done")
    project.run("srun", "sh", "-c", f"for f in {inputs}; do [ ! -e $f ] || exit 1; done")
    outputs = [*(f"out/{way}/0" for way in WAYS), *(f"out/packed_direct/{n}" for n in (1, 2, 3))]
    keep_packs_waiting(project)

    project.snakemake(*outputs, *ways.FLAGS, "--jobs=1", "--latency-wait=1")

    assert {project.read(name) for name in outputs} == {"new\n"}
    ways.assert_each_ran_its_way(project)
    packs = [each["slurm_id"] for each in attempts(project) if "packed" in each["wildcards"]["way"]]
    assert len(set(packs)) < len(packs) == 5
