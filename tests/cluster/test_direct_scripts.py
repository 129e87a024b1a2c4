"""Scripts, wrappers and benchmarks give the same result in a direct job as in any other."""

import sys

import pytest

from tests.cluster.differential import CONDA, WAYS, run_every_way, snakefile
from tests.lab import Site, conda

# Each tells what it was given, and how it was started.
SCRIPTS = {
    "scripts/tell.py": """
        import os, sys, beside
        s, kept = snakemake, snakemake.resources
        with open(s.output[0], "a") as out:
            print(
                dict(s.input.items()), s.output, s.log, dict(s.params.items()), s.wildcards,
                s.threads, kept.mem_mb, kept.tmpdir, kept.tmpdir in list(kept), s.config, s.rule,
                s.bench_iteration, s.scriptdir, __file__, os.path.dirname(__real_file__),
                oct(os.stat(__real_file__).st_mode), os.environ["OMP_NUM_THREADS"], beside.WORD,
                f"python={sys.executable}", f"contained={'APPTAINER_NAME' in os.environ}", file=out,
            )
        sys.exit(s.params.get("code", 0))
    """,
    "scripts/beside.py": "WORD = 'imported'",
    "scripts/tell.R": """
        s <- snakemake
        s@source("beside.R")
        told <- list(
            s@input, s@output, s@params, s@wildcards, s@threads, s@resources[c("mem_mb", "tmpdir")],
            s@config, s@rule, s@bench_iteration, s@scriptdir, word, Sys.getenv("APPTAINER_NAME")
        )
        cat(deparse(told), file = s@output[[1]], append = TRUE)
    """,
    "scripts/beside.R": "word <- 'sourced'",
    "wrappers/copy/environment.yaml": "dependencies: []",
    "wrappers/copy/wrapper.py": """
        from snakemake.shell import shell
        log = snakemake.log_fmt_shell()
        words = snakemake.resources.tmpdir + " ${CONDA_PREFIX:+in conda}"
        shell("echo {words} | tee {snakemake.output} {log}")
    """,
}
GIVEN = """
        input: one="scripts/beside.py", pair=["scripts/beside.py", "scripts/beside.R"]
        output: "@/out"
        log: "@/log"
        params: text="it's ä \\\\", table={"k": [1, 2.5]}, seen=lambda _, threads: threads
        threads: 2
"""
KINDS = {
    "python": f"""{GIVEN}
        benchmark: repeat("@/times/benchmark.jsonl", 2)
        script: "scripts/tell.py"
    """,
    "python_fails": """
        output: "@/out"
        params: code=3, name="tell"
        benchmark: "@/benchmark.tsv"
        script: "scripts/{params.name}.py"
    """,
    "wrapped": f"""{GIVEN}
        wrapper: "copy"
    """,
    "repeats": f"""{GIVEN}
        benchmark: repeat("@/benchmark.tsv", 3)
        shell: "echo {{bench_iteration}} >> {{output}}"
    """,
    "r": f"""{GIVEN}
        script: "scripts/tell.R"
    """,
}


def run_scripts(project, rules, *flags):
    """Returns the files. Every job must have run directly, and have removed its script."""
    counter = 'print("loaded", file=open(os.getcwd() + ".loads", "a"))\n'
    for way in WAYS:
        project.write(f"{way}/Snakefile", snakefile(counter, rules))
        for name, text in SCRIPTS.items():
            project.write(f"{way}/{name}", text)
    flags += ("--keep-going", "--default-resources", "mem_mb=400", "--config", "key=ä")
    env = {"PYTHONDONTWRITEBYTECODE": "1", "CONDA_OFFLINE": "true", "LC_ALL": "C.UTF-8"}

    files, attempts = run_every_way(project, [*rules, *flags], env)

    assert {rule: each["launch"] for rule, each in attempts.items()} == dict.fromkeys(
        rules, "direct"
    )
    assert not list(project.path.glob("direct/.snakemake/scripts/*"))
    assert project.read("direct.loads") == "loaded\n"
    return files


@pytest.mark.core
def test_scripts_wrappers_and_benchmarks(project):
    project.write(project.bin / "conda", CONDA, 0o755)  # Snakemake 8 asks it about any wrapper
    has_r = project.cluster.site.suite == "trixie"
    rules = {name: body for name, body in KINDS.items() if has_r or name != "r"}

    files = run_scripts(project, rules, "--benchmark-extended", "--wrapper-prefix=file:wrappers/")

    assert files["r/python/out"][1].count(" 400 /tmp True {'key': 'ä'} python ") == 2
    assert files["r/wrapped/log"][1] == "/tmp\n"
    assert files["r/repeats/out"][1] == "0\n1\n2\n"
    assert len(files["r/repeats/benchmark.tsv"][1]) == 3
    assert ("resources", [2, 400, "/tmp"]) in files["r/python/times/benchmark.jsonl"][1][1]
    assert not {"r/python_fails/out", "r/python_fails/benchmark.tsv"} & files.keys()
    assert not has_r or "sourced" in files["r/r/out"][1]


@pytest.mark.site(Site(apptainer=True))
def test_scripts_in_conda_and_in_a_container(project):
    """The image has neither Python nor R, so it gets the node's."""
    base = conda.installation()
    (project.bin / "conda").symlink_to(base / "bin/conda")
    venv = project.cluster.venv
    project.write("local-bin/python", f'#!/bin/sh\nexec {venv}/bin/python "$@"', 0o755)
    binds = ["/usr", "/lib", "/lib64", "/etc/R", "/etc/alternatives", str(venv), sys.base_prefix]
    binds += [f"{project.path}/local-bin:/usr/local/bin"]
    in_image = 'container: "/opt/image.sif"'
    actions = {
        "in_conda": [f'conda: "{base}"', 'script: "scripts/tell.py"'],
        "wrapped": ['wrapper: "file:wrappers/copy"'],
        "in_image": [in_image, 'benchmark: "@/benchmark.tsv"', 'script: "scripts/tell.py"'],
        "r_in_image": [in_image, 'script: "scripts/tell.R"'],
    }
    rules = {name: "\n".join(["", 'output: "@/out"', *lines]) for name, lines in actions.items()}

    files = run_scripts(
        project, rules, f"--apptainer-args=--bind {','.join(binds)}", "--sdm", "conda", "apptainer"
    )

    assert f"python={base}/bin/python " in files["r/in_conda/out"][1]
    assert files["r/wrapped/out"][1] == "/tmp in conda\n"
    assert "contained=True" in files["r/in_image/out"][1]
    assert "image.sif" in files["r/r_in_image/out"][1]
