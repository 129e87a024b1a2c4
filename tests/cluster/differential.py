"""Runs the same rules locally, through a Snakemake in the job, and directly, and compares.

In a rule's text, `@` stands for a folder of its own.
"""

import ast
import json
import re
import stat
import textwrap

WAYS = {
    "local": ("--cores=8",),
    "snakemake": ("--executor=oomaware", "--jobs=4", "--cores=8"),
    "direct": ("--executor=oomaware", "--jobs=4", "--cores=8", "--oomaware-direct"),
}
# What SLURM and the shells on the way put there.
IGNORED_VARIABLES = re.compile(
    r"(SLURMD?|SRUN|PMIX?|HYDRA|I_MPI|OMPI_MCA|PRTE_MCA)_.*|ENVIRONMENT|HOSTNAME|SHLVL|OLDPWD|_|"
)
# What differs between any two runs.
MEASURED = re.compile(r"s|h:m:s|max_.*|io_.*|mean_load|cpu_.*|jobid")
CONDA = """
    #!/bin/sh
    case "$*" in
        --version) echo conda 25.1.0 ;;
        info*) echo '{"conda_prefix": "'"${0%/bin/*}"'", "platform": "linux-64"}' ;;
        config*) echo '{"get": {"channel_priority": "strict"}}' ;;
        *) echo '{}' ;;
    esac
"""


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
