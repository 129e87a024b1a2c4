"""Shell rules give the same result in a direct job as in any other."""

import hashlib

import pytest

from tests.cluster.differential import CONDA, WAYS, run_every_way, snakefile

SHA256 = hashlib.sha256(b"x\n").hexdigest()
DUMP_ENV = "env -0 | sort -z > {output}"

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
