"""A migrated profile runs its Snakefile as it is."""

from tests.cluster.gates import QUICK

PROFILE = """
    cluster:
      mkdir -p logs/$(date +%Y)/{rule} &&
      sbatch --parsable -p {resources.partition} -n {threads} --mem={resources.mem_gb}G
      --time={resources.time} --job-name=smk-{rule} -o logs/$(date +%Y)/{rule}/%j.out
      {resources.more}
    cluster-cancel: scancel
    reason: true
    default-resources: [partition=small, mem_gb=1, time="00:10:00"]
    restart-times: 1
    jobs: 4
"""


def test_resources_with_own_names_reach_slurm_and_grow(project):
    project.write("old/config.yaml", PROFILE)
    project.snakefile("""
        rule grows:
            output: "grows"
            threads: 2
            resources: partition="big", mem_gb=3, time="1:30:00", more="--nice=7", oom_exit_codes=9
            shell: "echo {resources.mem_gb} {resources.time} >> runs; [ {resources.mem_gb} = 6 ] || exit 9; srun printenv SLURM_PROCID | sort > {output}"
        rule plain:
            input: "grows"
            output: "plain"
            shell: "touch {output}"
    """)  # noqa: E501
    project.run("oomaware", "migrate", "old", "--write")

    output = project.snakemake("plain", "--profile=old", *QUICK, executor=None).output

    assert project.read("runs") == "3 1:30:00\n6 1:30:00\n"
    assert project.read("grows") == "0\n1\n"
    jobs = project.settled_jobs()
    assert [(job.partition, job.mem_mb, job.cpus, job.raw["TimeLimit"]) for job in jobs] == [
        ("big", 3072, 2, "01:30:00"),
        ("big", 6144, 2, "01:30:00"),
        ("small", 1024, 1, "00:10:00"),
    ]
    assert [job.raw["Nice"] for job in jobs] == ["7", "7", "0"]
    assert jobs[0].raw["JobName"].startswith("smk-grows.")
    assert len(list(project.path.glob("logs/20??/grows/*.log"))) == 2
    assert "is not passed to SLURM" not in output
