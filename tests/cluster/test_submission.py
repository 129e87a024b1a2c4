"""Refusals, lost replies, users' text and inherited variables on the way into SLURM."""

import json
import stat

import pytest

from tests.cluster.gates import QUICK, SUBMITTED, WHOLE, await_runs, gated, open_gate, outs
from tests.cluster.workloads import attempts, lines, outcomes
from tests.lab import Site

ODD = [
    "two words",
    'it\'s "both" $HOME $(touch pwned)',
    "`touch pwned`;touch pwned",
    "%j %A,a=b back\\slash",
    "/../../../../up",
    "é漢" + "/".join("".join(map(str, range(n, n + 33))) for n in (100, 300, 500)),
]


@pytest.mark.site(Site(slurm_conf=("AccountingStorageEnforce=limits",)), fresh=True)
def test_six_jobs_finish_under_a_submit_limit_of_two(project):
    project.cluster.admin("sacctmgr", "-i", "modify", "user", "labuser", "set", "MaxSubmitJobs=2")
    gated(project)
    run = project.start(*outs(*"abcdef"))

    run.wait_for_output("AssocMaxSubmitJobLimit")
    open_gate(project)

    assert run.wait(ok=True).output.count("Waiting to submit") == 1
    assert [(each["attempt"], each["outcome"]) for each in attempts(project)] == [
        (1, "success")
    ] * 6


def test_passing_refusals_are_waited_out_and_a_permanent_one_fails_its_job_alone(project):
    project.snakefile("""
        rule good:
            output: "good"
            shell: "touch {output}"
        rule bad:
            output: "bad"
            resources: constraint="nonesuch"
            retries: 3
            shell: "touch {output}"
    """)
    project.wrap(
        "sbatch",
        """
        trap 'echo "Report any error to the help desk" >&2' EXIT
        refuse() { echo "sbatch: error: Batch job submission failed: $1" >&2; exit 1; }
        [[ $* == *nonesuch* ]] && { "$REAL" "$@"; exit; }
        mkdir 1 2>/dev/null && refuse "Resource temporarily unavailable"
        mkdir 2 2>/dev/null && refuse "Rate limit exceeded, please retry later"
        "$REAL" "$@"
        """,
    )
    project.log_calls()

    result = project.snakemake("good", "bad", "--keep-going", ok=False)

    assert "Batch job submission failed: Invalid feature specification" in result.output
    assert sum("--constraint=nonesuch" in call for call in project.calls("sbatch")) == 1
    assert project.exists("good")
    assert len(project.jobs()) == 1


@pytest.mark.parametrize("names", [[], ["--oomaware-jobname=my-{wildcards.name}"]])
def test_jobs_whose_reply_was_lost_are_found_and_not_submitted_twice(project, names):
    gated(project)
    project.wrap(
        "sbatch",
        """
        "$REAL" "$@" >/dev/null
        echo "sbatch: error: Batch job submission failed:" \\
            "Socket timed out on send/recv operation" >&2
        exit 1
        """,
    )
    # An array, and a job that only squeue can show.
    run = project.start(*outs(*"abc", "held"), *names)

    run.wait_for_output(SUBMITTED, count=4)
    open_gate(project)
    project.run("scontrol", "release", *(j.id for j in project.jobs() if "Held" in j.raw["Reason"]))

    run.wait(ok=True)
    assert sorted(lines(project)) == [*"abc", "held"]
    expected = ["my-a", "my-b", "my-c", "my-held"] if names else ["work"] * 5  # with a spare
    assert sorted(job.name.partition(".")[0] for job in project.jobs()) == expected


def test_an_sbatch_that_refuses_with_exit_code_0_is_heard_at_once_and_not_tried_for_ever(project):
    gated(project)
    project.wrap("sbatch", 'echo x >>calls; echo "No hours left" >&2')
    run = project.start("out/a", "--retries=3")

    run.wait_for_output("No hours left")
    assert lines(project, "calls") == ["x"]

    assert "submitted nothing: No hours left" in run.wait(ok=False).output
    assert lines(project, "calls") == ["x", "x"]


def test_a_job_that_a_wrapper_submits_twice_runs_once(project):
    gated(project)
    project.wrap("sbatch", 'cat > script; "$REAL" "$@" <script >/dev/null; "$REAL" "$@" -H <script')
    run = project.start("out/a", *QUICK)
    await_runs(project, 1)

    running, twin = project.jobs()
    project.run("scancel", twin.id)
    run.wait_for_output(f"{SUBMITTED} {running.id} ")
    open_gate(project)

    run.wait(ok=True)
    assert lines(project, "out/a") == WHOLE


def test_banners_with_numbers_and_a_cluster_name_are_read_rightly(project):
    gated(project)
    open_gate(project)
    project.wrap(
        "sbatch",
        """
        echo "You have used 4711 of 5000 hours"; echo "sbatch: error: 12 nodes are down" >&2
        [[ $* == *wildcards_b* ]] && echo 2026
        echo "$("$REAL" "$@");lab"
        echo "Call 555 0100"
        """,
    )

    project.snakemake(*outs("a", "b"), "--oomaware-array-jobs=none")

    assert {each["slurm_id"] for each in attempts(project)} == {job.id for job in project.jobs()}
    assert outcomes(project) == ["success", "success"]


def test_users_text_stays_text(project):
    folder = 'it\'s a "dir" $x `touch pwned` %j é'
    setting = "a 'b' \"c\" $HOME `touch pwned` %j \\n é"
    project.write(f"{folder}/odd.json", json.dumps(ODD))
    project.write(
        f"{folder}/Snakefile",
        """
        import json
        ODD = json.load(open("odd.json"))
        rule all:
            input: [f"a/b/c/d/e/_{value}.out" for value in ODD]
        rule work:
            output: "a/b/c/d/e/_{value}.out"
            run:
                with open("seen", "a") as file:
                    print(json.dumps([wildcards.value, config["setting"]]), file=file)
                open(output[0], "w").close()
        """,
    )

    project.snakemake(
        "--oomaware-keep-successful-logs", "--config", f"setting={setting}", cwd=folder
    )

    seen = [json.loads(line) for line in lines(project, f"{folder}/seen")]
    assert sorted(seen) == sorted([value, setting] for value in ODD)
    assert not list(project.path.parent.rglob("pwned"))
    root = project.path / folder / ".snakemake/slurm_logs/rule_work"
    logs = [log for log in project.path.parent.rglob("*.log") if "snakemake.log" not in log.name]
    assert [log.parent.parent for log in logs] == [root] * len(ODD)


def test_our_files_are_the_owners_alone_and_hold_no_secret(project):
    project.snakefile("""
        envvars: "TOKEN"
        rule work:
            output: "out"
            shell: "echo $TOKEN | rev > {output}; cp -a .snakemake/oomaware/runs copy"
    """)
    project.wrap("sbatch", 'echo "$@" > call; tee script | "$REAL" "$@"')
    command = "umask 0; snakemake --executor oomaware --jobs 1 --oomaware-keep-successful-logs"

    project.run("sh", "-c", command, env={"TOKEN": "s3cr3t-value"})

    assert project.read("out") == "eulav-t3rc3s\n"
    project.run("grep", "-r", "s3cr3t-value", ".", project.home, ok=False)
    [spool] = project.path.glob("copy/*/spool")
    kept = [spool, *spool.rglob("*")]
    assert {path.suffix for path in kept} >= {".ticket", ".pulse", ".jsonl"}
    assert [p for p in kept if p.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)] == []


@pytest.mark.core
def test_snakemake_itself_can_run_in_a_small_job_with_a_meddling_environment(project):
    project.snakefile("""
        rule work:
            output: "out"
            threads: 4
            resources: mem_mb=700
            shell: "cat; sleep 3; echo {threads} $SLURM_CPUS_PER_TASK > {output}"
    """)
    project.run("ln", "-s", "/etc/slurm", "etc")
    conf = f"{project.path}/etc/slurm.conf"
    meddling = {"SQUEUE_STATES": "F", "SQUEUE_PARTITION": "big", "SQUEUE_FORMAT": "%u"}
    meddling |= {"SQUEUE_NAMES": "other", "SACCT_FORMAT": "user"}
    inner = f"srun env SLURM_CONF={conf} snakemake --executor oomaware -j1 -c4 {QUICK[0]}"
    project.wrap("squeue", 'echo "$SLURM_CONF" >> confs; "$REAL" "$@" | tee -a answers')
    project.wrap("sbatch", 'echo "$SLURM_CONF" >> confs; exec "$REAL" "$@"')

    project.run("/usr/bin/sbatch", "-c1", "--mem-per-cpu=600", f"--wrap={inner}", env=meddling)

    outer, job = project.settled_jobs()
    assert (outer.state, job.cpus, job.mem_mb) == ("COMPLETED", 4, 700)
    assert project.read("out").split() == ["4", "4"]
    assert set(lines(project, "confs")) == {conf}
    assert f"{job.id}|RUNNING|" in project.read("answers")
