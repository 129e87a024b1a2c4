"""`oomaware plan` says what a run then does, and submits nothing."""

import json
from functools import partial

import pytest

from tests.cluster.gates import QUICK


def plan(project, *options, code=0):
    result = project.run("oomaware", "plan", "--json", "--", *options, ok=None)
    assert result.code == code, result.output
    planned = json.loads(result.stdout)
    return planned, {rule["rule"]: rule for rule in planned["rules"]}


def sizes(rule):
    return rule["jobs"], rule["min_mem_mb"], rule["max_mem_mb"]


def test_the_plan_has_the_sizes_of_the_run_that_follows(project):
    project.snakefile("""
        rule all:
            input: "joined", lambda _: checkpoints.split.get().output
        rule sized:
            output: "sized/{n}"
            threads: 2
            resources:
                mem_mb=lambda wildcards: int(wildcards.n),
                runtime=5,
            shell: "touch {output}"
        rule heavy:
            output: "heavy"
            resources: mem_mb=200
            shell: "touch {output}; [ {resources.mem_mb} -gt 200 ] || (echo std::bad_alloc; false)"
        rule first:
            output: "first"
            group: "pair"
            resources: mem_mb=300
            shell: "touch {output}"
        rule second:
            input: "first"
            output: "second"
            group: "pair"
            resources: mem_mb=500
            shell: "touch {output}"
        rule join:
            input: "sized/50", "sized/5000", "second", "heavy"
            output: "joined"
            resources: mem_mb=lambda wildcards, input: 300 + input.size_mb
            shell: "touch {output}"
        checkpoint split:
            output: "split"
            localrule: True
            shell: "touch {output}"
    """)
    project.write("sized/5000", "")
    options = ("--retries=1", "--set-resources", "heavy:oom_patterns=bad_alloc", *QUICK)

    planned, rules = plan(project, *options)

    assert project.jobs() == []
    assert not project.exists(".snakemake/oomaware")
    assert (planned["checkpoints"], planned["local_jobs"]) == (["split"], 1)
    assert sizes(rules["sized"]) == (1, 200, 200)
    assert (rules["sized"]["max_cpus"], rules["sized"]["max_gpus"]) == (2, 0)
    assert sizes(rules["first+second"]) == (1, 500, 500)
    assert (sizes(rules["join"]), rules["join"]["unknown"]) == ((1, None, None), ["mem_mb"])
    assert (rules["sized"]["partitions"], rules["sized"]["cpu_hours"]) == (["small"], None)

    project.snakemake("heavy", "sized/50", *options)
    _, rules = plan(project, "heavy", "sized/50", "--force", *options)
    assert sizes(rules["heavy"]) == (1, 400, 400)
    assert rules["heavy"]["reasons"]
    assert rules["sized"]["cpu_hours"] == pytest.approx(10 * rules["sized"]["gb_hours"])

    project.snakemake("heavy", "--force", *options)
    assert project.jobs()[-1].mem_mb == 400


@pytest.mark.core
def test_the_plan_says_which_jobs_then_run_directly_or_packed(project):
    project.snakefile("""
        rule reader:
            input: "python", "alone"
            output: "reader"
            resources: gpu=lambda wildcards, input: int(input.size_mb)
            params: text=lambda wildcards, input: open(input[0]).read()
            shell: "echo {params.text} > {output}"
        rule plain:
            output: "plain"
            shell: "touch {output}"
        rule python:
            input: "plain"
            output: touch("python")
            run: pass
        rule alone:
            input: "plain"
            output: "alone"
            resources: oom_pack=0
            shell: "touch {output}"
    """)
    options = ("--oomaware-direct", "--oomaware-pack=30m", *QUICK)

    said = project.run("oomaware", "plan", "--", *options).stdout
    project.snakemake(*options)

    lines = said.splitlines()
    assert lines[0].split()[:4] == ["Rule", "Jobs", "CPUs", "GPUs"]
    assert [line.split()[2:4] for line in lines[2:4]] == [["1", "unknown"], ["1", "0"]]
    assert {line.split()[0]: line.split()[-2:] for line in lines[2:6]} == {
        "reader": ["unknown", "yes"],
        "plain": ["yes", "yes"],
        "python": ["no", "yes"],
        "alone": ["yes", "no"],
    }
    report = json.loads(project.run("oomaware", "report", "--json").stdout)
    ran = {attempt["rule"]: attempt for attempt in report["attempts"]}
    assert {rule for rule in ran if ran[rule]["launch"] != "direct"} == {"python"}
    assert [line for line in lines if line.startswith("Not ")] == [
        f"Not direct (python): {ran['python']['launch_reason']}.",
        "Not packed (alone): it has oom_pack=0.",
    ]
    assert not ran["alone"]["packed"]
    assert report["total"]["slurm_jobs"] == len({each["slurm_id"] for each in report["attempts"]})


@pytest.fixture
def tight_qos(project):
    """Without DenyOnLimit, sbatch accepts a job that exceeds it."""
    change = partial(project.cluster.admin, "sacctmgr", "--immediate")
    change("add", "qos", "tight", "MaxTRES=mem=1000")
    change("modify", "user", "labuser", "set", "QOS+=tight")
    yield
    change("delete", "qos", "tight")


@pytest.mark.parametrize("enforced", ["ALL", "NO"])
def test_what_can_never_start_is_named(project, tight_qos, enforced):
    limits = (f"EnforcePartLimits={enforced}", "AccountingStorageEnforce=limits,qos")
    project.cluster.reconfigure(slurm_conf=limits)
    wrong = {
        "huge": "mem_mb=lambda wildcards: 900_000 if wildcards.n == '2' else 300",
        "above_partition": "mem_mb=8000",
        "above_qos": "mem_mb=2000, qos='tight'",
        "long": "runtime=600",
        "nowhere": "slurm_partition='nowhere'",
        "unpaid": "slurm_account='nobody'",
        "bad_value": "gres=lambda wildcards: 'a b' if wildcards.n == '2' else ''",
    }
    each = {**wrong, "fine": "mem_mb=8000, slurm_partition='big'"}
    text = f"rule all:\n input: expand('{{r}}/{{n}}', r={list(each)}, n=[1, 2, 3])\n"
    for rule, resources in each.items():
        text += f"rule {rule}:\n output: '{rule}/{{n}}'\n resources: {resources}\n shell: ':'\n"
    project.snakefile(text)

    said = project.run("oomaware", "plan", "--", ok=False)

    assert (said.code, "Traceback" in said.stderr) == (1, False), said.output
    assert {rule for rule in each if f"Rule {rule} can't start" in said.stdout} == set(wrong)
    assert project.jobs() == []


def test_a_learned_size_that_the_site_refuses_is_taken_back(project):
    project.snakefile("""
        rule heavy:
            output: "heavy"
            resources: mem_mb=300, oom_exit_codes=9
            shell: "echo {resources.mem_mb}; exit 9"
    """)
    project.snakemake("--oomaware-oom-retries=0", *QUICK, ok=False)
    project.wrap("sbatch", '[[ "$*" =~ --mem=[34] ]] && exec $REAL "$@"; echo No. >&2; exit 1')

    planned, rules = plan(project)

    assert planned["can_start"]
    assert 300 < rules["heavy"]["max_mem_mb"] < 500
    assert "the site refused" in rules["heavy"]["reasons"][0]
