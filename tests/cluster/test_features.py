"""Snakemake's own features work through the executor."""

import csv
import stat

import pytest

from tests.cluster import workloads
from tests.cluster.workloads import lines, sizes
from tests.lab import conda


@pytest.mark.core
def test_checkpoints(project):
    project.snakefile("""
        def parts(wildcards):
            folder = checkpoints.split.get().output[0]
            return expand("done/{part}", part=sorted(glob_wildcards(folder + "/{part,[a-z]}").part))

        rule gather:
            input: parts
            output: "out"
            resources: mem_mb=lambda wildcards, input: 300 + len(input)
            shell: "cat {input} > {output}"
        checkpoint split:
            output: directory("parts")
            shell: "mkdir {output}; echo a > {output}/a; echo b > {output}/b"
        rule work:
            input: "parts/{part}"
            output: temp("done/{part}")
            shell: "tr a-z A-Z < {input} > {output}"
    """)

    project.snakemake()

    assert lines(project, "out") == ["A", "B"]
    assert sizes(project)[3:] == [302]
    assert not project.exists("done/a")


@pytest.mark.core
def test_pipes_and_services(project):
    project.snakefile("""
        rule all:
            input: "piped", "served"
        rule write:
            output: pipe("stream")
            resources: mem="200MB"
            shell: "echo $SLURM_JOB_ID > {output}"
        rule read:
            input: "stream"
            output: "piped"
            resources: mem_mb=300
            shell: "(cat {input}; echo $SLURM_JOB_ID) > {output}"
        rule server:
            output: service("socket")
            resources: mem_mb=300
            shell: "echo $SLURM_JOB_ID > ready; mv ready {output}; sleep 600"
        rule client:
            input: "socket"
            output: "served"
            resources: mem_mb=400
            shell: "(cat {input}; echo $SLURM_JOB_ID) > {output}"
    """)

    project.snakemake()

    jobs = {job.mem_mb: job.id for job in project.jobs()}
    assert lines(project, "piped") == [jobs[500]] * 2
    assert lines(project, "served") == [jobs[700]] * 2


def test_output_flags_shadow_benchmark_and_local_rules(project):
    project.snakefile("""
        rule here:
            input: "kept", "folder"
            output: "out"
            localrule: True
            shell: "(cat kept folder/inside; echo ${{SLURM_JOB_ID:-local}}) > {output}"
        rule first:
            output: temp("passing"), directory("folder"), temp("unused")
            benchmark: "first.tsv"
            shell: "echo one > passing; mkdir folder; echo two > folder/inside; touch unused"
        rule second:
            input: "passing"
            output: protected("kept")
            shadow: "minimal"
            shell: "touch litter; cp {input} {output}"
    """)

    project.snakemake()

    assert lines(project, "out") == ["one", "two", "local"]
    assert len(project.jobs()) == 2
    assert not any(map(project.exists, ["passing", "unused", "litter"]))
    assert not (project.path / "kept").stat().st_mode & stat.S_IWUSR
    assert float(next(csv.DictReader(lines(project, "first.tsv"), delimiter="\t"))["s"]) >= 0
    assert "Nothing to be done" in project.snakemake().output


def test_modules_workdir_config_and_envvars(project):
    secret = 'it\'s $HOME "and" `more`'
    project.write("settings.yaml", "from_file: 1")
    project.write(
        "flow/other.smk",
        """
        rule write:
            output: "{name}.txt"
            params: config["from_file"], config["word"]
            shell: 'printf "%s\\\\n" {params:q} {wildcards.name:q} "$TOKEN" {threads} > {output:q}'
        """,
    )
    project.write(
        "flow/Snakefile",
        """
        workdir: "results"
        envvars: "TOKEN"
        module other:
            snakefile: "other.smk"
            config: config
        use rule write from other as other_write with:
            threads: workflow.cores // 2
            resources: mem_mb=321
        """,
    )

    project.snakemake(
        *("a, b='c'.txt", "--snakefile=flow/Snakefile", "--cores=6", "--configfile=settings.yaml"),
        *("--config", "word=it's $5"),
        env={"TOKEN": secret},
    )

    assert lines(project, "results/a, b='c'.txt") == ["1", "it's $5", "a, b='c'", secret, "3"]
    assert sizes(project) == [321]
    assert project.exists("results/.snakemake/slurm_logs/rule_other_write")
    project.run("grep", "-r", "`more`", "results/.snakemake", ok=False)


def test_directory_overrules_workdir_and_paths_may_hold_spaces(project):
    project.write("flow/tell.py", "import os; open(snakemake.output[0], 'w').write(os.getcwd())")
    project.write(
        "flow/Snakefile",
        """
        workdir: "overruled"
        rule tell:
            output: "out"
            script: "tell.py"
        """,
    )
    project.write("partitions.yaml", "partitions: {big: {max_mem_mb: 8000}}")

    project.snakemake(
        *("--snakefile=flow/Snakefile", "--directory=my 100% run"),
        *("--oomaware-logdir=logs", "--oomaware-keep-successful-logs"),
        "--oomaware-partition-config=partitions.yaml",
    )

    (job,) = project.jobs()
    assert project.read("my 100% run/out") == str(project.path / "my 100% run")
    assert project.exists(f"my 100% run/logs/rule_tell/{job.id}.log")
    assert job.partition == "big"


@pytest.mark.slow
def test_conda_environments(project):
    base = conda.installation()
    project.write("env.yaml", "{channels: [nodefaults], dependencies: [], variables: {MARK: own}}")
    project.snakefile(f"""
        rule existing:
            input: "made"
            output: "out"
            conda: "{base}"
            shell: "command -v zstd > {{output}}"
        rule from_file:
            output: "made"
            conda: "env.yaml"
            shell: "(echo $MARK; dirname $CONDA_PREFIX) > {{output}}"
    """)
    (project.bin / "conda").symlink_to(base / "bin/conda")

    project.snakemake("--sdm=conda", env={"CONDA_OFFLINE": "true"}, timeout=300)

    assert lines(project, "made") == ["own", str(project.path / ".snakemake/conda")]
    assert lines(project, "out") == [str(base / "bin/zstd")]


def test_the_fs_storage_plugin_with_scratch_on_each_node(project):
    project.write("in", "start\n")
    project.write(
        "profile/config.yaml",
        """
        default-storage-provider: fs
        local-storage-prefix: staging
        remote-job-local-storage-prefix: /scratch/$SLURM_JOB_ID
        shared-fs-usage: [persistence, software-deployment, sources, source-cache]
        """,
    )
    project.snakefile("""
        rule second:
            input: "middle"
            output: "out"
            resources: slurm_extra="--nodelist=n2"
            shell: "(cat {input}; echo $(hostname) {output}) > {output}"
        rule first:
            input: "in"
            output: "middle"
            resources: slurm_extra="--nodelist=n1"
            shell: "(cat {input}; echo $(hostname) {output}) > {output}"
    """)

    project.snakemake("--profile=profile")

    first, second = (job.id for job in project.jobs())
    assert lines(project, "out") == [
        "start",
        f"n1 /scratch/{first}/fs/middle",
        f"n2 /scratch/{second}/fs/out",
    ]


@pytest.mark.core
def test_the_python_api_and_every_spelling_of_memory(project):
    workloads.install(project)
    project.snakefile("""
        rule work:
            output: config["name"]
            resources: mem="300MB"
            retries: 1
            params: heap=lambda wildcards, resources: resources.mem_mb - 100
            shell:
                "echo {resources.mem_mb} {params.heap} {resources.mem} >> runs;"
                "python hog.py 350 3; touch {output}"
    """)
    project.write(
        "main.py",
        """
        from pathlib import Path
        from snakemake.api import SnakemakeApi
        from snakemake.settings.types import ConfigSettings, ResourceSettings
        from snakemake_executor_plugin_oomaware import ExecutorSettings

        with SnakemakeApi() as api:
            workflow = api.workflow(
                snakefile=Path("Snakefile"),
                resource_settings=ResourceSettings(nodes=2),
                config_settings=ConfigSettings(config={"name": "out"}),
            )
            settings = ExecutorSettings(growth=3)
            workflow.dag().execute_workflow("oomaware", executor_settings=settings)
        """,
    )

    project.run("python", "main.py")

    assert project.exists("out")
    assert sizes(project) == [300, 900]
    assert lines(project)[1] in ("900 800 900 MB", "900 800 900M")  # 9.9 keeps the form


def test_groups_and_overrides_from_the_command_line_reach_the_job(project):
    project.snakefile("""
        rule all:
            input: "a.txt", "b.txt", "c.txt"
        rule work:
            output: "{i}.txt"
            resources: mem_mb=100
            shell: "echo {threads} {resources.mem_mb} {resources.note:q} $EARLY > {output}"
    """)

    project.snakemake(
        *("--groups", "work=g", "--group-components", "g=3", "--resources", "mem_mb=600"),
        *("--set-threads", "work=2", "--precommand", "export EARLY=yes"),
        *("--set-resources", "work:mem_mb=300", "work:runtime=5", 'work:note="it\'s so"'),
    )

    (job,) = project.jobs()
    assert (job.cpus, job.mem_mb, job.runtime) == (4, 600, 10)  # two at a time
    assert {project.read(f"{i}.txt") for i in "abc"} == {"2 300 it's so yes\n"}


def test_a_job_computes_what_a_local_run_would(project):
    project.write("defaults.yaml", "mode: strict")
    project.write("mine.yaml", "other: 1")
    project.snakefile("""
        import queue, threading
        configfile: "defaults.yaml"
        never = queue.Queue()
        if "SLURM_JOB_ID" in os.environ:
            threading.Thread(target=never.get).start()

        rule first:
            output: "a", temp("unused")
            params: mode=config.get("mode", "unset"), parts=workflow.cores
            resources: mem_mb_per_cpu=150
            threads: 2
            shell: "echo {params} {resources.mem_mb} {resources.disk_mib} > a; touch unused"
        rule late:
            output: "b"
            run:
                threading.Timer(1, lambda: Path("b").write_text("from a thread")).start()
    """)

    project.snakemake(
        *("a", "b", "--configfile=mine.yaml", "--replace-workflow-config", "--cores=7"),
        "--set-resources=first:disk_mib=1000",
    )

    assert project.read("a") == "unset 7 300 1000\n"
    assert project.read("b") == "from a thread"
    assert not project.exists("unused")


def test_the_precommand_provides_python_and_a_group_keeps_memory_per_cpu(project):
    project.write("setup.sh", f'[ $# = 0 ] && export PATH="{project.cluster.venv}/bin:$PATH"')
    project.snakefile("""
        rule second:
            input: "a"
            output: "b"
            group: "g"
            shell: "echo $SLURM_MEM_PER_CPU {resources.mem_mb} > {output}"
        rule first:
            output: temp("a")
            group: "g"
            threads: 2
            shell: "touch {output}"
    """)

    project.run(
        *(project.cluster.venv / "bin/snakemake", "--executor=oomaware", "--jobs=1", "--notemp"),
        *("--precommand=source setup.sh  # with Python", "--default-resources=mem_mb_per_cpu=300"),
        *("--shared-fs-usage", "input-output", "persistence", "sources", "source-cache"),
        env={"PATH": "/usr/bin"},
    )

    assert project.read("b") == "300 300\n"
    assert project.exists("a")


def test_updated_files_are_restored_after_each_kind_of_failure(project):
    workloads.install(project)
    project.write("file", "old\n")
    project.write("folder/file", "old\n")
    project.write(
        "update.sh",
        """
        echo run >> runs
        n=$(wc -l < runs)
        echo $n | tee -a file folder/file folder/$n
        case $n in 1) exit 1;; 2) exec python hog.py 500 5;; 4) exit 1;; esac
        """,
    )
    project.snakefile("""
        rule work:
            output: update("file"), update(directory("folder"))
            resources: mem_mb=300
            shell: "sh update.sh"
    """)

    project.snakemake("--force", "--retries=2")
    project.snakemake("--force", ok=False)

    assert lines(project, "file") == lines(project, "folder/file") == ["old", "3"]
    assert {path.name for path in project.path.glob("folder/[!.]*")} == {"file", "3"}
    assert list(project.path.glob(".snakemake/oomaware/backups/*")) == []


def test_immediate_submit_is_refused_with_the_reason(project):
    project.snakefile("rule work:\n    output: 'out'\n    shell: 'touch out'")

    result = project.snakemake("--immediate-submit", "--notemp", ok=False)

    assert "Snakemake must keep running to resubmit" in result.output
    assert project.jobs() == []
