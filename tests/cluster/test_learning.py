"""Each memory lesson is paid for once, and the commands tell what it cost."""

import csv
import io

import pytest

from tests.cluster import workloads
from tests.cluster.workloads import attempts, lines, outcomes, sizes
from tests.lab import Site, wait_until

ONE_CPU = Site(nodes=1, cpus=1, accounting=False)


@pytest.fixture(autouse=True)
def programs(project):
    workloads.install(project)


def siblings(project, count, resources, command="python hog.py 500"):
    project.snakefile(f"""
        rule all:
            input: expand("out/{{i}}", i=range({count}))
        rule work:
            output: "out/{{i}}"
            resources: {resources}
            shell: "{command}; echo {{resources.mem_mb}} > {{output}}"
    """)


@pytest.mark.slow
def test_twelve_alike_jobs_pay_for_the_lesson_once(project):
    siblings(project, 12, "mem_mb=lambda wildcards, attempt: attempt * 500")

    first = project.snakemake("-j2", "--retries=2")
    assert 1 <= outcomes(project).count("oom") <= 4
    assert "instead of 500 MB: " in first.output

    project.snakemake("-j12", "--forceall")
    assert outcomes(project) == ["success"] * 12
    for attempt in attempts(project):
        assert lines(project, f"out/{attempt['wildcards']['i']}") == [str(attempt["mem_mb"])]

    project.run("oomaware", "forget", "work")
    project.snakemake("--force", "out/0", "--oomaware-oom-retries=0", ok=False)
    assert sizes(project)[-1] == 500


def test_fit_lowers_a_request_and_a_kill_at_its_size_uses_no_retry(project):
    siblings(project, 1, "mem_mb=3000", "python hog.py $(cat need)")
    project.write("need", "50")
    project.snakemake()
    project.write("need", "400")

    result = project.snakemake("--forceall", "--oomaware-learn=fit", "--oomaware-oom-retries=0")

    as_written, fitted, *_ = sizes(project)
    assert as_written == 3000
    assert fitted < 400
    assert outcomes(project)[0] == "oom"
    assert "this uses no retry" in result.output


@pytest.mark.cgroups
def test_fit_lowers_the_site_s_defaults_and_goes_back_to_them(project):
    project.snakefile("""
        rule work:
            output: touch("{mb}.out")
            threads: 4
            shell: "python hog.py {wildcards.mb}"
    """)
    flags = "--oomaware-learn=fit", "--oomaware-fit-runtime", "--default-resources", "mem_mb=0"
    project.snakemake("10.out", *flags)
    project.snakemake("1200.out", *flags)

    first, lowered, *_, last = project.settled_jobs()
    assert (first.mem_mb, first.runtime, last.mem_mb) == (2000, 60, 2000)
    assert lowered.mem_mb < 500 and lowered.runtime < 60
    assert {attempt["attempt"] for attempt in attempts(project)} == {1}


def test_projects_share_a_history_and_learning_can_be_off(project):
    siblings(project, 1, "mem_mb=400")
    shared = f"--oomaware-history-dir={project.path}/shared"

    project.snakemake(shared, "--directory=.", "--oomaware-oom-retries=0", ok=False)
    project.write("other/hog.py", workloads.HOG)
    project.snakemake(
        shared, "--directory=other", "--oomaware-learn=off", "--oomaware-oom-retries=0", ok=False
    )
    project.snakemake(shared, "--directory=other")

    assert sizes(project) == [400, 400, 800]


def test_damaged_records_and_a_read_only_history_stop_nothing(project):
    siblings(project, 1, "mem_mb=400", "true")
    project.snakemake()
    state = project.path / ".snakemake/oomaware"
    for path in filter(lambda path: path.is_file(), state.rglob("*")):
        path.write_bytes(path.read_bytes()[:-9] + b"\xff\0{")
    project.run("chmod", "-R", "a-w", state / "history")

    result = project.snakemake("--forceall")

    assert [job.state for job in project.settled_jobs()] == ["COMPLETED"] * 2
    assert "Can't write history" in result.output


def test_the_commands_explain_a_run_and_their_advice_works(project):
    siblings(project, 2, "mem_mb=400", "python hog.py 500 1")
    flags = ["--oomaware-efficiency-report", "--oomaware-efficiency-report-path=reports", "--quiet"]

    result = project.snakemake("--retries=1", *flags)

    assert "What ran out" not in result.output
    (report,) = (project.path / "reports").glob("efficiency_report_*.csv")
    assert len(list(csv.DictReader(io.StringIO(report.read_text())))) == 4
    table = list(csv.DictReader(io.StringIO(project.run("oomaware", "report", "--csv").stdout)))
    assert (
        sorted((row["mem_mb"], row["outcome"]) for row in table)
        == [("400", "oom")] * 2 + [("800", "success")] * 2
    )
    story = project.run("oomaware", "explain", "out/1").stdout
    assert "2 x the 400 MB it had" in story
    assert "OOM counter" in story or "SLURM reports" in story
    project.run("oomaware", "report", "--html", "report.html")
    assert "<svg" in project.read("report.html")

    project.write("profiles/default/config.yaml", project.run("oomaware", "suggest").stdout)
    project.snakemake("--forceall", "--oomaware-learn=off")
    assert outcomes(project) == ["success"] * 2


@pytest.mark.cgroups
def test_a_run_shows_its_progress_and_status_asks_slurm_nothing(project):
    project.snakefile("""
        rule all:
            input: "roomy", "tight", "held"
        rule busy:
            output: "{name,roomy|tight}"
            resources: mem_mb=lambda wildcards: 400 if wildcards.name == "tight" else 2000
            shell: "python hog.py 200 600"
        rule held:
            output: "held"
            resources: slurm_extra="--begin=now+1hour"
            shell: "true"
    """)
    run = project.start()
    run.wait_for_output("SLURM jobs: 0 done, 2 running, 1 pending (mostly BeginTime)")

    failing = {"PATH": f"{project.cluster.venv}/bin"}  # no SLURM command can be found

    def status():
        return project.run("oomaware", "status", env=failing).stdout

    wait_until(lambda: status().count("%") >= 2)
    shown = status()
    assert shown.index("tight") < shown.index("roomy") < shown.index("held")


def test_a_logger_plugin_hears_of_failures_and_of_the_summary(project):
    project.write(
        "plugins/snakemake_logger_plugin_ears/__init__.py",
        """
        from snakemake_interface_logger_plugins.base import LogHandlerBase

        class LogHandler(LogHandlerBase):
            writes_to_stream = writes_to_file = needs_rulegraph = False
            has_filter = has_formatter = True

            def emit(self, record):
                with open("heard", "a") as file:
                    print(getattr(record, "rule_msg", None) or record.getMessage(), file=file)
        """,
    )
    siblings(project, 1, "mem_mb=400, oom_exit_codes=42", "exit 42")

    project.snakemake(
        "--logger=ears",
        "--oomaware-oom-retries=0",
        env={"PYTHONPATH": f"{project.path}/plugins"},
        ok=False,
    )

    assert "ran out of memory at 400 MB" in project.read("heard")
    assert "work: memory, 1 time in 1 job, at up to 400 MB; none finished" in project.read("heard")


@pytest.mark.site(ONE_CPU)
def test_waiting_jobs_are_lowered_with_calls_for_each_size_and_not_each_job(project):
    seen = "echo {resources.mem_mb} $SLURM_MEM_PER_NODE >> runs"
    gate = "mkdir first || until [ -e go ]; do sleep 0.2; done"
    siblings(project, 6, "mem_mb=3000", f"{seen}; {gate}")
    project.log_calls()

    run = project.start("--oomaware-learn=fit")
    wait_until(lambda: project.calls("scancel"), 240, "the waiting jobs to be withdrawn")
    project.write("go", "")
    run.wait()

    told, granted = zip(*(map(int, line.split()) for line in lines(project)), strict=True)
    assert told == granted and len(granted) == 6
    assert granted[0] == 3000 and max(granted[2:]) < 1000  # the second may have started in time
    assert len(project.calls("sbatch")) == 2
    assert len(project.calls("scancel")) <= 3  # one for the jobs, and one for each array's spare
    assert not any("update" in call for call in project.calls("scontrol"))


def test_a_scout_goes_first_and_the_rest_are_sized_from_it(project):
    siblings(project, 3, "mem_mb=3000", "true")

    result = project.snakemake("--oomaware-learn=fit", "--oomaware-scouts=1")

    scout, *rest = (attempt["mem_mb"] for attempt in attempts(project))
    assert scout == 3000 and len(rest) == 2 and max(rest) < 1000
    assert "--oomaware-scouts" in result.output


def test_only_a_job_s_own_past_starts_it_with_a_later_attempt_s_heap(project):
    project.snakefile("""
        rule work:
            output: "{sample}.out"
            resources:
                mem_mb=lambda wildcards, attempt: attempt * 400,
                heap=lambda wildcards, attempt: attempt * 300,
                oom_exit_codes=3,
            shell:
                "echo {wildcards.sample} {resources.mem_mb} {resources.heap} >> runs; "
                "[[ {wildcards.sample} = small || {resources.heap} -ge 600 ]] || exit 3; "
                "touch {output}"
    """)
    project.snakemake("a.out", "b.out", "--retries=1")
    project.write("runs", "")

    project.snakemake("a.out", "small.out", "--force", "--oomaware-oom-retries=0")

    assert sorted(lines(project)) == ["a 800 600", "small 400 300"]
