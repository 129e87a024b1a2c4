"""The same rules run locally, through a Snakemake in the job, and directly, with the same result.

In a rule's text, `@` stands for a folder of its own.
"""

import ast
import hashlib
import json
import re
import stat
import sys
import textwrap

import pytest

from tests.lab import Site, conda

WAYS = {
    "local": ("--cores=8",),
    "snakemake": ("--executor=oomaware", "--jobs=4", "--cores=8"),
    "direct": ("--executor=oomaware", "--jobs=4", "--cores=8", "--oomaware-direct"),
}
SHA256 = hashlib.sha256(b"x\n").hexdigest()
DUMP_ENV = "env -0 | sort -z > {output}"
# What SLURM and the shells on the way put there.
IGNORED_VARIABLES = re.compile(
    r"(SLURMD?|SRUN|PMIX?|HYDRA|I_MPI|OMPI_MCA|PRTE_MCA)_.*|ENVIRONMENT|HOSTNAME|SHLVL|OLDPWD|_|"
)

SUCCEED = {
    "fields": """
        input: "old/in", pair=["old/in", "old/it's here"]
        output: a="@/{name}.a", b="@/deep/er/{name}.b"
        params: text="{name}!", table={"k": [1, 2]}, size=lambda _, input: len(input),
            seen=lambda _, resources, threads: (resources.mem_mb, threads)
        threads: 3
        resources: mem_mb=300, disk_mib=1000, licence="a b"
        shell:
            "printf '%s|' {input:q} {input.pair[1]:q} {wildcards.name:q} {params.text:q} "
            "{params.table[k]} {params.size} {params.seen} {threads} {resources.mem_mb} "
            "{resources.disk_mib} {resources.licence:q} {rule} {GLOBAL} {config[key]} {{x}} "
            "$0 $# $- > {output.a:q}; cat > {output.b:q}"
    """,
    "environment": f"""
        output: "@/env"
        threads: 2
        shell: "{DUMP_ENV}"
    """,
    "process": """
        output: "@/out"
        shell: "(umask; pwd; ls /proc/self/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status) >{output}"
    """,
    "system_tmpdir": """
        output: "@/out"
        shell: "echo {resources.tmpdir} {resources.tmpdir:q} $TMPDIR $TEMP > {output}"
    """,
    "own_tmpdir": """
        output: "@/out"
        resources: tmpdir="@/made/$HOME"
        shell: "echo '{resources.tmpdir}' $TMP > {output}"
    """,
    "replaces": """
        output: "old/stale", "old/link", directory("old/folder")
        log: "old/log"
        shell: "echo new | tee -a {log} {output[0]} {output[1]}; mkdir {output[2]}"
    """,
    "touches": """
        output: touch("@/flag"), touch(directory("@/folder")), touch("@/written")
        log: "@/logs/never_written", "/dev/null"
        shell: "echo kept > {output[2]}"
    """,
    "protects": """
        output: protected("@/file"), protected(directory("@/folder"))
        shell: "mkdir -p {output[1]}/in; touch {output[0]} {output[1]}/in/side"
    """,
    "ensures": f"""
        output: ensure("@/a", non_empty=True), ensure("@/b", sha256=lambda _: "{SHA256}")
        shell: "echo x | tee {{output}}"
    """,
    "makes_temp": """
        input: "parts"  # while a checkpoint is to come, Snakemake 8 removes no temp file
        output: temp("@/read"), temp("@/unread"), temp(directory("@/folder")), "@/out"
        shell: "mkdir {output[2]}; echo t | tee {output[0]} {output[1]} {output[3]}"
    """,
    "reads_temp": """
        input: rules.makes_temp.output[0], ancient("old/in")
        output: multiext("@/out", ".a", ".b"), report("@/shown")
        shell: "cat {input} | tee {output}"
    """,
    "looks_old": """
        input: "old/in"
        output: "@/unpacked", "@/link"
        shell: "touch -d 2001-01-01 {output[0]}; ln -s ../../{input} {output[1]}"
    """,
    "no_output": """
        shell: "mkdir -p @; echo ran >> @/ran"
    """,
    "long_command": """
        output: "@/out"
        params: words=lambda _: ["it's-ä"] * 30_000
        shell: "printf '%s' {params.words:q} | md5sum > {output}"
    """,
    "other_shell": """
        output: "@/out"
        resources: shell_exec="sh"
        shell: "false; echo $0 ${{BASH_VERSION:-none}} > {output}"
    """,
    "behind_checkpoint": """
        input: lambda _: glob.glob(checkpoints.splits.get().output[0] + "/part*")
        output: "@/out"
        shell: "cat {input} > {output}"
    """,
}
FAIL = {
    "exits": """
        output: "@/file", directory("@/folder"), touch("@/flag")
        log: "@/log", "@/never_written"
        shell: "mkdir {output[1]}; echo half | tee {log[0]} {output[0]} {output[1]}/x; exit 3"
    """,
    "strict_mode": """
        output: "@/out"
        shell: "false | cat; touch {output}"
    """,
    "killed": """
        output: "@/out"
        shell: "touch {output}; kill -SEGV $$"
    """,
    "forgets_output": """
        output: "@/made", "@/forgotten"
        shell: "touch {output[0]}"
    """,
    "unmarked_folder": """
        output: "old/users"
        shell: "touch {output}/new"
    """,
    "no_folder": """
        output: directory("@/out")
        shell: "rm -rf {output}; touch @/other; false"
    """,
    "empty": """
        output: ensure("@/out", non_empty=True)
        shell: "touch {output}"
    """,
    "checksum": f"""
        output: ensure("@/out", sha256="{SHA256}")
        shell: "echo y > {{output}}"
    """,
}
# Each with the words of its reason.
NEED_SNAKEMAKE = {
    "runs_python": ("`run:`", """
        output: "@/out"
        run: shell("echo {threads} > {output}")
    """),
    "shadowed": ("`shadow:`", """
        output: "@/out"
        shadow: "minimal"
        shell: "touch {output} litter"
    """),
    "updates": ("update()", """
        output: update("old/journal")
        shell: "echo more >> {output}"
    """),
    "opts_out": ("oom_direct=0", """
        output: "@/out"
        resources: oom_direct=0
        shell: "touch {output}"
    """),
    "tmpdir_in_params": ("only the node knows", """
        output: "@/out"
        params: scratch=lambda _, resources: f"{resources.tmpdir}/x"
        shell: "echo {params.scratch} > {output}"
    """),
    "cached_source": ("source_path", """
        output: "@/out"
        params: file=workflow.source_path("old/in")
        shell: "cat {params.file} > {output}"
    """),
    "secret": ("$SESAME", """
        output: "@/out"
        params: word=os.environ["SESAME"]
        shell: "echo {params.word:q} > {output}"
    """),
}  # fmt: skip
PREAMBLE = """
    import glob, os
    envvars: "SESAME"
    GLOBAL = ["g", 1]
    os.environ["SET_BY_SNAKEFILE"] = "yes"
    checkpoint splits:
        output: directory("parts")
        shell: "mkdir {output}; echo one > {output}/part1"
    module library:
        snakefile: "library.smk"
        prefix: "r/library"
    use rule * from library as imported_*
"""
LIBRARY = """
    GLOBAL = "the module's"
    rule work:
        output: "out"
        shell: "echo {GLOBAL:q} {rule} > {output}"
"""
OLD_FILES = ("in", "it's here", "stale", "target", "folder/stale", "log", "users/own", "journal")

CONDA = """
    #!/bin/sh
    case "$*" in
        --version) echo conda 25.1.0 ;;
        info*) echo '{"conda_prefix": "'"${0%/bin/*}"'", "platform": "linux-64"}' ;;
        config*) echo '{"get": {"channel_priority": "strict"}}' ;;
        *) echo '{}' ;;
    esac
"""
APPTAINER = """
    #!/bin/bash
    [ "$1" != --version ] || { echo apptainer version 1.3.0; exit; }
    until [[ $1 == *.sif ]]; do export CONTAINER="$CONTAINER $1"; shift; done
    exec "${@:2}"
"""
SOFTWARE = {
    "plain": "",
    "in_conda": 'conda: "tools"',
    "in_container": 'container: "image.sif"',
    "in_both": 'conda: "tools"; container: "image.sif"',
    "with_modules": 'envmodules: "gcc/13", "samtools"',
}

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
# What differs between any two runs.
MEASURED = re.compile(r"s|h:m:s|max_.*|io_.*|mean_load|cpu_.*|jobid")


def snakefile(preamble, rules):
    parts = [textwrap.dedent(preamble)]
    for name, body in rules.items():
        text = textwrap.indent(textwrap.dedent(body).replace("@", f"r/{name}"), "    ")
        parts.append(f"rule {name}:{text}")
    return "\n".join(parts)


def files_in(folder):
    """Each file's mode and content, with the folder's own name taken out."""
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if ".snakemake" in name.parts:
            continue
        content = str(path.readlink()) if path.is_symlink() else ""
        if stat.S_ISREG(path.lstat().st_mode):
            content = path.read_text().replace(str(folder), "FOLDER")
        if path.name == "env":
            pairs = (line.partition("=")[::2] for line in content.split("\0"))
            content = {key: value for key, value in pairs if not IGNORED_VARIABLES.fullmatch(key)}
        if path.stem == "benchmark":
            content = benchmark_rows(content, path.suffix)
        found[str(name)] = (stat.filemode(path.lstat().st_mode), content)
    return found


def benchmark_rows(text, suffix):
    """Each row's columns in their order, without the figures."""
    if suffix == ".jsonl":
        rows = list(map(json.loads, text.splitlines()))
    else:
        header, *lines = (line.split("\t") for line in text.splitlines())
        rows = [dict(zip(header, line, strict=True)) for line in lines]
    for row in rows:
        if "resources" in row:  # a job on SLURM has more of them than a local one
            resources = ast.literal_eval(str(row["resources"]))
            row["resources"] = [resources[name] for name in ("_cores", "mem_mb", "tmpdir")]
    return [[(k, None if MEASURED.fullmatch(k) else v) for k, v in row.items()] for row in rows]


def bookkeeping(state):
    """Snakemake's metadata of each output, and the outputs that it takes as incomplete."""
    records = {path.name: json.loads(path.read_text()) for path in state.glob("metadata/*")}
    kept = ("rule", "code", "input", "log", "incomplete", "input_checksums")
    metadata = {name: [record.get(key) for key in kept] for name, record in records.items()}
    return metadata, sorted(path.name for path in state.glob("incomplete/*"))


def differences(ours, theirs):
    pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def run_every_way(project, arguments, env, workdir="."):
    """Asserts that the ways agree. Returns the files, and the direct way's attempts by rule."""
    runs = {
        way: project.start(*arguments, *flags, executor=None, cwd=way, env=env)
        for way, flags in WAYS.items()
    }
    results = {way: run.wait(900) for way, run in runs.items()}
    files = {way: files_in(project.path / way) for way in WAYS}
    books = {way: bookkeeping(project.path / way / workdir / ".snakemake") for way in WAYS}
    attempts = {}
    for way in ("snakemake", "direct"):
        report = project.run("oomaware", "report", "--json", cwd=f"{way}/{workdir}")
        attempts[way] = {each["rule"]: each for each in json.loads(report.stdout)["attempts"]}

    for way in ("snakemake", "local"):
        assert differences(files["direct"], files[way]) == {}, way
        assert books["direct"] == books[way]
        assert results["direct"].code == results[way].code
    theirs, ours = (
        {rule: (each["outcome"], each["evidence"]) for rule, each in attempts[way].items()}
        for way in ("snakemake", "direct")
    )
    assert ours == theirs
    return files["direct"], attempts["direct"]


def test_a_table_of_rules(project):
    rules = SUCCEED | FAIL | {name: body for name, (_, body) in NEED_SNAKEMAKE.items()}
    for way in WAYS:
        project.write(f"{way}/Snakefile", snakefile(PREAMBLE, rules))
        project.write(f"{way}/library.smk", LIBRARY)
        for name in OLD_FILES:
            project.write(f"{way}/old/{name}", "old\n")
        project.run("ln", "-s", "target", f"{way}/old/link")
    targets = [
        "r/fields/a b$c'.a",
        "imported_work",
        *(name for name in rules if name not in ("fields", "makes_temp")),
    ]
    flags = ["--forceall", "--keep-going", "--latency-wait=1", "--config", "key=v", "--nocolor"]

    files, attempts = run_every_way(
        project, [*targets, *flags], {"SESAME": "open'sesame", "TMPDIR": "/tmp"}
    )

    assert {rule for rule, each in attempts.items() if each["outcome"] != "success"} == set(FAIL)
    assert {rule for rule, each in attempts.items() if each["launch"] != "direct"} == set(
        NEED_SNAKEMAKE
    )
    for rule, (words, _) in NEED_SNAKEMAKE.items():
        assert words in attempts[rule]["launch_reason"]
    assert files["r/environment/env"][1]["OMP_NUM_THREADS"] == "2"
    assert files["r/environment/env"][1]["SET_BY_SNAKEFILE"] == "yes"
    assert files["old/stale"][1] == "new\n"
    assert files["old/target"][1] == files["old/users/own"][1] == "old\n"
    assert "r/exits/file" not in files
    assert "r/makes_temp/unread" not in files


@pytest.mark.core
def test_software_and_the_shells_settings(project):
    """conda, apptainer and `module` are stand-ins that show how they were called."""
    project.write(project.bin / "conda", CONDA, 0o755)
    for name in ("apptainer", "singularity"):
        project.write(project.bin / name, APPTAINER, 0o755)
    project.write(project.bin / "activate", 'export ACTIVATED="$1"')
    preamble = """
        workdir: "work"
        shell.executable("/bin/bash")
        shell.prefix("set -e; export PREFIXED=1; ")
        shell.suffix("; echo after >> suffixes")
    """
    project.write(project.bin / "module", '#!/bin/sh\necho "$*" >> modules', 0o755)
    rules = {
        name: "\n" + "\n".join(['output: "@/env"', *software.split("; "), f'shell: "{DUMP_ENV}"'])
        for name, software in SOFTWARE.items()
    }
    rules["fails"] = '\noutput: "@/out"\nshell: "echo half > {output}; false"'
    for way in WAYS:
        project.write(f"{way}/Snakefile", snakefile(preamble, rules))
        project.write(f"{way}/work/image.sif", "")
    flags = ["--keep-going", "--keep-incomplete", "--apptainer-args=--nv"]
    flags += ["--sdm", "conda", "apptainer", "env-modules"]
    flags += ["--default-resources", "mem_mb=300", "tmpdir='scratch'"]

    files, attempts = run_every_way(project, [*rules, *flags], {"R_LIBS": "/own"}, "work")

    assert {each["launch"] for each in attempts.values()} == {"direct"}
    seen = {name: files[f"work/r/{name}/env"][1] for name in SOFTWARE}
    assert (seen["plain"]["R_LIBS"], seen["plain"]["TMPDIR"]) == ("/own", "scratch")
    assert "R_LIBS" not in seen["in_conda"]
    assert seen["in_conda"]["ACTIVATED"] == seen["in_both"]["ACTIVATED"] == "tools"
    assert "--nv" in seen["in_container"]["CONTAINER"]
    assert files["work/modules"][1] == "purge\nload gcc/13 samtools\n"
    assert files["work/r/fails/out"][1] == "half\n"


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
