"""Profiles, partition files, logs and settings, as a user of the `slurm` executor has them."""

import os
import re
import time

import pytest

from tests.cluster import workloads
from tests.cluster.workloads import lines

OUTGROWS_SMALL = """
    rule work:
        output: "out"
        resources: mem_mb=3000, runtime=5, oom_exit_codes=42
        retries: 1
        shell: "[ {resources.mem_mb} -gt 3000 ] || exit 42; echo $SLURM_JOB_PARTITION > {output}"
"""


def placements(project):
    return [(job.partition, job.mem_mb) for job in project.jobs()]


def test_a_migrated_profile_runs_and_its_partition_file_moves_a_retry(project):
    project.snakefile(OUTGROWS_SMALL)
    project.write(
        "site/partitions.yaml",
        '\ufeffpartitions:\r\n  big: {max_mem_mb: 16G}\r\n  small: {max_mem_mb: "4000"}\r\n',
    )
    project.write(
        "site/config.v8+.yaml",
        """
        executor: slurm  # the site's
        jobs: 4
        slurm-partition-config: partitions.yaml
        slurm-logdir: logs
        slurm-keep-successful-logs: true
        slurm-delete-logfiles-older-than: 0
        slurm-init-seconds-before-status-checks: 2
        slurm-status-command: squeue
        slurm-status-attempts: 3
        slurm-array-limit: 100
        slurm-efficiency-report: true
        slurm-efficiency-report-path: reports
        slurm-efficiency-threshold: 0.5
        default-resources:
          slurm_account: lab
          slurm_extra: "'--mail-type=NONE --export=ALL --nice=5'"
        """,
    )
    project.log_calls()

    project.run("oomaware", "migrate", "site", "--write")
    project.snakemake("--profile=site", executor=None)

    assert placements(project) == [("small", 3000), ("big", 6000)]
    assert lines(project, "out") == ["big"]
    for job in project.jobs():
        assert job.raw["Nice"] == "5"
        assert project.exists(f"logs/rule_work/{job.id}.log")
    assert len(list(project.path.glob("reports/efficiency_report_*.csv"))) == 1
    assert project.calls("sacct") == []


def test_a_generated_partition_file_named_by_the_environment_moves_a_retry(project):
    project.snakefile(OUTGROWS_SMALL)
    project.run("oomaware", "partitions", "-o", project.home / "partitions.yaml")

    project.snakemake(env={"SNAKEMAKE_SLURM_PARTITIONS": "~/partitions.yaml"})

    assert placements(project) == [("small", 3000), ("big", 6000)]


def test_logs_keep_their_layout_and_only_our_own_are_deleted(project):
    project.snakefile("""
        rule work:
            output: "{sample}-{path}.txt"
            shell: "echo said by {wildcards.sample}; [ {wildcards.sample} = good ]; touch {output}"
        rule grouped:
            output: "grouped"
            group: "g"
            shell: "false"
    """)
    mine = [project.write(name, "mine") for name in ("logs/mine.log", "logs/rule_work/1.log")]
    options = ("--oomaware-logdir=logs", "--keep-going")

    output = project.snakemake("good-x/y.txt", "bad-x/y.txt", "grouped", *options, ok=False).output

    pattern = r"^Job \S+ has been submitted with SLURM jobid ([\d_]+) \(log: (.*)\)\.$"
    logs = {
        path.parent.relative_to(project.path).as_posix(): path
        for slurm_id, name in re.findall(pattern, output, re.MULTILINE)
        if (path := project.path / name).name == f"{slurm_id}.log"
    }
    good, bad, group = (
        logs[f"logs/{name}"]
        for name in ("rule_work/good_x_y", "rule_work/bad_x_y", "group_g_grouped")
    )
    assert "said by bad" in bad.read_text()
    assert not good.parent.exists()
    names = project.run("squeue", "--states=all", "--noheader", "--format=%Z %j").stdout
    assert set(re.findall(rf"{project.path} (\w+)\.", names)) == {"work", "grouped"}

    last_month = time.time() - 30 * 86400
    for path in (bad, *mine):
        os.utime(path, (last_month, last_month))
    project.snakemake("good-z.txt", *options)

    assert {path for path in project.path.glob("logs/**/*") if path.is_file()} == {group, *mine}


def test_no_srun_starts_no_step_and_still_grows(project):
    workloads.install(project)
    project.snakefile("""
        rule work:
            output: "out"
            resources: mem_mb=300
            retries: 1
            shell: "python hog.py 300 3; echo ${{SLURM_STEP_ID:-batch}} > {output}"
    """)
    project.log_calls()

    project.snakemake("--oomaware-no-srun")

    assert workloads.sizes(project) == [300, 600]
    assert lines(project, "out") in (["batch"], ["-5"])  # the batch step's id on 26.05
    assert project.calls("srun") == []


def test_yaml_does_not_garble_the_ceilings(project):
    project.snakefile("""
        rule work:
            output: "out"
            resources:
                mem="1GB", runtime=lambda wildcards, attempt: attempt * 80, slurm_partition="big"
            shell: "[ {resources.mem_mb} -gt 1000 ] || exit 42; touch {output}"
    """)
    project.write(
        "profiles/default/config.yaml",
        """
        retries: 1
        oomaware-learn: off
        oomaware-array-jobs: no
        oomaware-max-mem: 1.5GiB
        oomaware-max-runtime: "1:30:00"
        default-resources: {oom_exit_codes: 42, oom_ignore: false}
        """,
    )

    project.snakemake()

    assert [(job.mem_mb, job.runtime) for job in project.jobs()] == [(1000, 80), (1536, 90)]


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ("oomaware-max-mem: 16 gigs", "--oomaware-max-mem '16 gigs': write a size such as"),
        ("oomaware-max-runtime: 12:00:00", 'write 43200m, or "12:00:00" in quotes'),
        (
            "oomaware-fallback-partitions: bgi",
            "--oomaware-fallback-partitions: the cluster lists no",
        ),
        ("set-resources: {late: {runtime: 12:00:00}}", "line 1: YAML reads 12:00:00 as"),
        ("set-resources: {late: {oom_patterns: '(heap'}}", "Rule late: bad resource oom_patterns"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_submitted(project, profile, expected):
    project.snakefile("""
        rule late:
            input: "early"
            output: "late"
            shell: "touch {output}"
        rule early:
            output: "early"
            shell: "touch {output}"
    """)
    project.write("profiles/default/config.yaml", profile)

    result = project.snakemake(ok=False)

    assert expected in result.output
    assert "Traceback" not in result.output
    assert project.jobs() == []
