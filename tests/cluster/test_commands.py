"""`explain`, `status`, `report` and `import`, on what real runs leave behind."""

import json
import re

import pytest

from tests.cluster.gates import QUICK, WHOLE, await_runs, gated, open_gate, outs
from tests.cluster.workloads import attempts, install, lines
from tests.lab import wait_until


def test_a_run_ends_with_what_failed_and_the_commands_show_it_later(project):
    project.snakefile("""
        rule all:
            input: "joint.vcf", "plain", "huge", "good", "no_folder", "no_log"
        rule merge:
            input: "calls/S10.vcf", "calls/S11.vcf"
            output: "joint.vcf"
            shell: "cat {input} > {output}"
        rule call:
            output: "calls/{sample}.vcf"
            log: "logs/{sample}.log"
            shell: "echo no reads for {wildcards.sample} | tr a-z A-Z > {log}; exit 3"
        rule plain:
            output: "plain"
            shell: "echo disk is full | tr a-z A-Z >&2; exit 1"
        rule huge:
            output: "huge"
            resources: mem_mb=900000
            shell: "true"
        rule no_folder:
            output: "no_folder"
            shell: "true"
        rule no_log:
            output: "no_log"
            shell: "true"
        rule good:
            output: "good"
            threads: 2
            resources: runtime=5
            shell: "touch {output}"
    """)

    logs = project.write(".snakemake/slurm_logs/rule_no_folder", "a file in its place").parent
    project.run("mkdir", "--mode=555", logs / "rule_no_log")

    run = project.snakemake("--keep-going", "--oomaware-efficiency-report", *QUICK, ok=False)

    later = project.run("oomaware", "explain", "--failed").stdout
    for summary in (run.output[run.output.index("6 jobs failed:") :], later):
        assert "Likewise 1 more job: sample=S1" in summary
        assert "huge: not submitted" in summary and "900000" in summary
        assert "Building DAG" not in summary
        assert summary.count("Kept from running: merge (1 job)\n") == 1
        assert summary.count("Kept from running: no other job") == 4
        assert f"folder can't be made: {logs}/rule_no_folder" in summary
        assert f"left no log in {logs}/rule_no_log" in summary
        assert summary.count("--oomaware-logdir") == 2
        assert summary.count("Change the rule's resources") == 1
    assert "| NO READS FOR S1" in later and "| DISK IS FULL" in later
    # The project is in a private folder, and nobody knows where the run's pipe leads.
    assert "NO READS" not in run.output and ".log is not quoted" in run.output
    assert "of its CPU time" not in run.output
    story = project.run("oomaware", "explain", "sample=S11").stdout
    assert "| NO READS FOR S11" in story and "S10" not in story and "Building DAG" not in story
    assert "1 of 9 jobs done, 6 failed" in project.run("oomaware", "status").stdout
    rules = json.loads(project.run("oomaware", "report", "--json").stdout)["rules"]
    (good,) = (rule for rule in rules if rule["rule"] == "good")
    assert (good["max_threads"], good["max_cpus"], good["max_runtime_min"]) == (2, 2, 5)
    assert good["cpu_hours_granted"] == pytest.approx(2 * good["max_wall_s"] / 3600)
    assert good["max_queue_s"] is not None


def test_after_a_logout_status_gives_the_commands_that_resume(project):
    gated(project, "runtime=7")
    run = project.start(*outs("a"), *QUICK)
    await_runs(project, 1)

    def status():
        return project.run("oomaware", "status").stdout

    wait_until(lambda: re.search(r"time limit: work \(name=a\), \S+ of 7 min", status()))
    assert "0 of 1 job done" in status() and "resume" not in status()
    run.kill()
    run.wait()
    said, _, commands = status().partition("To resume:")
    assert "may still be running" in said

    resumed = project.popen("bash", "-ec", commands, cwd=project.home)
    resumed.wait_for_output("adopts")
    assert "resume" not in status()
    open_gate(project)
    resumed.wait(ok=True)
    assert lines(project, "out/a") == WHOLE and lines(project) == ["a"]


def test_a_group_follows_a_run_from_where_it_was_started_and_sees_no_secret(project):
    project.snakefile("""
        workdir: "analysis"
        rule all:
            input: "slow", "broken"
            shell: "true"
        rule slow:
            output: "slow"
            resources: mem_mb=300, slurm_extra="--mail-user=hush-hush"
            shell: "until [ -e go ]; do sleep 0.2; done # hush-hush"
        rule broken:
            output: "broken"
            log: "own.log"
            shell: "umask 077; echo patient-$((6 * 7)) > {log}; exit 1"
    """)
    submit = ("oomaware", "submit", "--mem=500", "--", "--jobs=8", "--keep-going", *QUICK)
    project.run("sh", "-c", 'umask 002; "$@"', "sh", *submit, "--config", "key=hush-hush")

    def under_way():
        status = project.as_colleague("oomaware", "status")
        return "1 failed" in status.stdout and "1 running" in status.stdout and status

    wait_until(under_way, 240, "one job to fail and one to run")
    status = under_way()
    assert re.search(r"^slow +\d+ +1 +300 MB .* on n\d", status.stdout, re.MULTILINE)
    assert "of labuser" in status.stdout and "controller.log" in status.stdout
    assert status.stderr == ""
    assert "broken" in project.as_colleague("oomaware", "report").stdout
    wait_until(lambda: any(project.path.glob("analysis/.snakemake/oomaware/runs/*/blocked.json")))
    theirs = project.as_colleague("oomaware", "explain", "--failed").stdout
    assert "Kept from running: all (1 job)" in theirs
    assert "own.log is private" in theirs and "patient-42" not in theirs
    assert "patient-42" in project.run("oomaware", "explain", "broken").stdout
    ours = (".snakemake/oomaware", "analysis/.snakemake/oomaware")
    assert project.run("grep", "-rl", "hush-hush", *ours).stdout
    assert not project.as_colleague("grep", "-rls", "hush-hush", *ours, ok=None).stdout
    assert "who alone can cancel" in project.as_colleague("oomaware", "cancel", ok=False).stderr

    # What follows a stricter umask is unknown, as are the files of earlier releases.
    project.run("sh", "-c", "chmod 600 analysis/.snakemake/oomaware/runs/*/*.json")
    project.run("sh", "-c", "chmod 600 analysis/.snakemake/oomaware/runs/*/spool/*.jsonl")
    project.run("sh", "-c", "chmod 600 analysis/.snakemake/oomaware/history/*")
    status = project.as_colleague("oomaware", "status").stdout
    assert "progress unknown" in status and "(unknown)" in status and "1970" not in status
    assert "private to labuser" in project.as_colleague("oomaware", "report", ok=False).stderr
    assert project.as_colleague("oomaware", "explain", "--failed", ok=False).code == 2
    project.run("chmod", "700", "analysis/.snakemake")
    assert "labuser has not opened" in project.as_colleague("oomaware", "status", ok=False).stderr

    assert "the controller and 1 job" in project.run("oomaware", "cancel").stdout
    project.settled_jobs()


@pytest.mark.cgroups
def test_what_the_slurm_executor_left_sizes_our_first_run(project):
    install(project)
    project.snakefile("""
        rule work:
            output: "out/{sample}_{lane}.txt"
            wildcard_constraints: lane="[0-9]"
            benchmark: "benchmarks/{sample}.{lane}.tsv"
            resources: mem_mb=config["mem"]
            shell: "python hog.py 500 2; touch {output}"
    """)
    target = "out/a_b_1.txt"
    polling = "--slurm-init-seconds-before-status-checks=2"
    project.snakemake(target, polling, "--config", "mem=1500", executor="slurm")
    options = ["--force", target, "--config", "mem=300"]

    for source in ("benchmarks", "sacct"):
        history = f"--oomaware-history-dir={source}-history"
        command = ["oomaware", "import", source, "--", history, *options]
        assert "Imported 1 record " in project.run(*command).stdout
        (imported,) = attempts(project)
        assert imported["wildcards"] == {"sample": "a_b", "lane": "1"}
        assert imported["imported"] == source and 500 < imported["peak_mb"] < 800

        project.snakemake(history, *QUICK, *options)
        (ours,) = attempts(project)
        assert ours["outcome"] == "success" and ours["mem_mb"] > 500
        assert "Imported 0 records" in project.run(*command).stdout


def test_a_private_log_reaches_its_owner_and_no_file_that_others_can_read(project):
    project.snakefile("""
        SAY = "echo patient-$((6 * 7)) MemoryError > {log}"
        rule by_mode:
            output: "by_mode"
            log: "own.log"
            resources: oom_patterns="python"
            shell: "umask 077; " + SAY + "; exit 1"
        rule by_folder:
            output: "by_folder"
            log: "closed/open.log"
            shell: "chmod 700 closed; " + SAY + "; exit 1"
        rule on_node:
            output: "on_node"
            log: "/scratch/logs/private.log"
            shell: "umask 077; " + SAY + "; exit 1"
        rule public:
            output: "public"
            log: "public.log"
            shell: "echo sample-$((6 * 7)) > {log}; exit 1"
    """)
    # Snakemake stops if it can't create a failed job's log on the submit host too.
    project.cluster.admin("install", "--directory", "--mode=1777", "/scratch/logs")
    rules = ("by_mode", "by_folder", "on_node", "public")
    options = ("--keep-going", "--oomaware-efficiency-report", *QUICK)
    to_a_file = 'umask 022; snakemake --executor oomaware --jobs 8 "$@" >run.txt 2>&1'

    project.run("sh", "-c", to_a_file, "sh", *rules, *options, ok=False)

    holders = project.run("grep", "-rl", "patient-42", ".").stdout.split()
    open_to_others = [name for name in holders if (project.path / name).stat().st_mode & 0o077]
    assert open_to_others == ["./closed/open.log"]
    summary = project.read("run.txt").partition("4 jobs failed:")[2]
    assert "| sample-42" in summary and "oom_patterns 'python' matches its log" in summary
    assert summary.count("is not quoted") == 3
    assert project.run("oomaware", "explain", "--failed").stdout.count("| patient-42") == 3
