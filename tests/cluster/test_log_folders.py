"""Logs under a folder with fields, through arrays, packs, groups and a change of date."""

import os
import re

import pytest

from tests.cluster.gates import QUICK, SUBMITTED
from tests.cluster.submitted import Submitted
from tests.cluster.workloads import attempts

SNAKEFILE = """
    rule arrayed:
        output: "arrayed/{s}.txt"
        resources: runtime=1, oom_pack=0, slurm_extra="$HOLD"
        shell: "echo I am {output}; touch {output}"
    rule packed:
        output: "packed/{s}-{n}.txt"
        resources: runtime=1, slurm_extra="$HOLD"
        shell: "echo I am {output}; touch {output}"
    rule grouped:
        output: "grouped/{s}.txt"
        group: "g"
        resources: runtime=1, slurm_extra="$HOLD"
        shell: "echo I am {output}; touch {output}"
"""
FOLDERS = {
    "arrayed/a.txt": "a/arrayed",
    "arrayed/b/c.txt": "b_c/arrayed",
    "arrayed/...txt": "__/arrayed",
    "packed/a-1.txt": "a/packed/a_1",
    "packed/a-2.txt": "a/packed/a_2",
    "grouped/a.txt": "a/grouped",
}
# The date is shown as the time zone's name, so that a test can change it.
OPTIONS = (
    *("--oomaware-logdir=logs/{date:%Z}/{wildcards.s}/{rule}", "--oomaware-array-jobs=all"),
    *("--oomaware-pack=10m", "--oomaware-direct", *QUICK),
)


@pytest.mark.cached_fs
@pytest.mark.usefixtures("quiet_node")
def test_each_job_has_its_own_log_which_stays_with_the_date_of_its_submission(project):
    project.snakefile(SNAKEFILE)
    options = (*FOLDERS, *OPTIONS, "--oomaware-keep-successful-logs", "--retries=1")
    first = project.start(*options, env={"TZ": "MON0", "HOLD": "--hold"})
    first.wait_for_output(SUBMITTED, count=len(FOLDERS))
    first.kill()
    first.wait()

    resume = ("--nolock", "--rerun-incomplete")
    second = project.start(*options, *resume, env={"TZ": "TUE0"})
    second.wait_for_output("adopts SLURM jobid", count=len(FOLDERS))
    held = project.run("squeue", "--me", "--noheader", "--format=%F").stdout
    project.run("scontrol", "release", ",".join(set(held.split())))
    second.wait()

    for output, folder in FOLDERS.items():
        logs = project.path.glob(f"logs/*/{folder}/*.log")
        said = {x for log in logs for x in log.read_text().splitlines() if x.startswith("I am")}
        assert said == {f"I am {output}"}
    assert all(project.exists(record["log"]) for record in attempts(project))
    assert list(project.path.glob("logs/MON/a/arrayed/*_*.log"))

    array = next(job for job in project.jobs() if job.id.endswith("_2"))
    project.write(f"logs/MON/.{array.name}.3", "of a spare task, cancelled as it started")
    mine = project.write("logs/MON/a/arrayed/1.log", "mine")
    for path in project.path.glob("logs/**/*"):
        os.utime(path, (0, 0))
    project.snakemake("arrayed/d.txt", *OPTIONS, env={"TZ": "WED0"})

    assert [path for path in project.path.glob("logs/**/*") if path.is_file()] == [mine]


def test_a_submitted_run_checks_its_profile_fills_in_fields_and_lists_a_local_failure(project):
    project.snakefile("""
        workdir: "analysis"
        rule work:
            output: "{s}.txt"
            shell: "touch {output}"
        rule here:
            input: "%j.txt"
            log: "here.log"
            localrule: True
            shell: "echo NO SUCH SAMPLE > {log}; false"
    """)
    profile = "oomaware-logdir: logs/{wildcards.s}/{rule}\nset-resources:\n  work:\n    runtime: "
    options = ("here", "--profile=site", "--oomaware-keep-successful-logs")
    project.write("site/config.yaml", f"{profile}1:00:00")
    refused = Submitted(project, *options)
    refused.await_end()
    assert "site/config.yaml, line 4: YAML reads 1:00:00" in refused.log
    assert not project.exists("logs")

    project.write("site/config.yaml", f"{profile}5m")
    Submitted(project, *options).await_end()
    assert list(project.path.glob("logs/%j/work/*.log"))
    assert "| NO SUCH SAMPLE" in project.run("oomaware", "explain", "--failed").stdout
    status = project.run("oomaware", "status").stdout
    assert "1 of 2 jobs done, 1 failed" in status and "Failed: here" in status

    alone = project.snakemake(*options, ok=False)  # it submits no job
    run_id = re.search(r"SLURM run ID: (\S+)", alone.output)[1]
    assert "here: failed" in alone.output
    assert f"{run_id}, 1 job failed" in project.run("oomaware", "explain", "--failed").stdout
