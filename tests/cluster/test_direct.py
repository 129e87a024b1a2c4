"""What only direct jobs promise. test_direct_differential.py compares them with the other ways."""

import pytest

from tests.cluster import workloads
from tests.cluster.gates import WHOLE, await_runs, gated, open_gate, outs
from tests.cluster.workloads import attempts, lines, sizes
from tests.lab import wait_until

DIRECT = "--oomaware-direct"


def test_a_job_loads_no_snakefile_and_fits_the_lower_floor(project):
    project.snakefile("""
        import os
        with open("loads", "a") as file:
            print(os.environ.get("SLURM_JOB_ID"), file=file)
        envvars: "WORD"
        rule direct:
            output: "direct"
            resources: mem_mb=1
            shell:
                "sleep 1; echo $WORD {resources.mem_mb} > {output}; "
                "grep -rl $WORD .snakemake >> {output} || true"
        rule opted_out:
            output: "opted_out"
            params: job=os.environ.get("SLURM_JOB_ID")
            resources: mem_mb=1, oom_direct=0
            shell: "echo {params.job} > {output}"
    """)

    project.snakemake("direct", "opted_out", DIRECT, env={"WORD": "sesame"})

    found = {each["rule"]: each for each in attempts(project)}
    assert lines(project, "direct") == ["sesame 64"]
    assert sorted(sizes(project)) == [64, 200]
    assert found["direct"]["peak_mb"] < 40
    assert lines(project, "loads") == ["None", found["opted_out"]["slurm_id"]]
    assert lines(project, "opted_out") == [found["opted_out"]["slurm_id"]]
    assert "oom_direct=0" in project.run("oomaware", "explain", "opted_out").stdout


@pytest.mark.cgroups
def test_a_waiting_jobs_command_follows_its_resize(project):
    workloads.install(project)
    project.snakefile("""
        rule work:
            output: "out/{n}"
            params: heap=lambda wildcards, resources: resources.mem_mb // 2
            threads: 16
            resources: mem_mb=100, runtime=5
            shell: "sleep 1; python hog.py 120; echo {params.heap} $SLURM_MEM_PER_NODE > {output}"
    """)

    project.snakemake(*outs(*range(8)), DIRECT, "--retries=1", "--oomaware-keep-successful-logs")

    assert {project.read(name) for name in outs(*range(8))} == {"100 200\n"}
    assert any(a["attempt"] == 1 and a["outcome"] == "success" for a in attempts(project))
    assert "after all" not in project.job_logs()


def test_a_command_sees_the_memory_that_the_site_gave_in_place_of_the_request(project):
    project.cluster.reconfigure(job_submit="job.min_mem_per_node = 500")
    project.snakefile("""
        rule work:
            output: "out"
            resources: mem_mb=900
            shell: "echo {resources.mem_mb} > {output}"
    """)

    project.snakemake(DIRECT)

    assert lines(project, "out") == ["500"]


def test_jobs_that_end_after_their_controller_was_killed_are_complete_or_gone(project):
    failing = 'rule fails:\n            output: "bad"\n            shell: "sh gate.sh x bad; false"'
    gated(project, more=failing)
    run = project.start(*outs("a"), "bad", DIRECT)
    await_runs(project, 2)
    wait_until(lambda: run.output.count("has been submitted") == 2)
    run.kill()

    open_gate(project)
    project.settled_jobs()

    assert lines(project, "out/a") == WHOLE
    assert not project.exists("bad")
    assert "Nothing to be done" in project.snakemake(*outs("a"), "--nolock", DIRECT).output


@pytest.mark.cgroups
def test_a_script_that_runs_out_of_memory_is_built_again_for_its_new_size(project):
    project.write(
        "grow.py",
        """
        held = b"a" * (400 << 20)
        print(snakemake.resources.mem_mb, file=open(snakemake.output[0], "w"))
        """,
    )
    project.snakefile("""
        rule work:
            output: "out"
            benchmark: "times.tsv"
            resources: mem_mb=300
            script: "grow.py"
    """)

    project.snakemake("--oomaware-direct", "--retries=1")

    ends = [(each["launch"], each["outcome"]) for each in attempts(project)]
    assert ends == [("direct", "oom"), ("direct", "success")]
    assert project.read("out") == "600\n"
    assert len(project.read("times.tsv").splitlines()) == 2
