"""Scripts, wrappers and benchmarks, from the installed Snakemake to the runner."""

import json
import os
import re
import sys
import textwrap
from pathlib import Path

import pytest
from snakemake.benchmark import BenchmarkRecord
from snakemake.deployment.conda import Conda

from snakemake_executor_plugin_oomaware.adapter import private
from snakemake_executor_plugin_oomaware.adapter.job_view import JobView
from snakemake_executor_plugin_oomaware.adapter.workflow import WorkflowView
from tests.cluster.differential import CONDA
from tests.unit.adapter.stand_in import start, touch

TELL = "open(snakemake.output[0], 'w').write(snakemake.resources.tmpdir)"
SCRIPT = 'rule work:\n output: "out"\n script: "tell.py"'


@pytest.fixture
def prepare(play):
    """Returns why the last job is not direct, and its Ticket."""
    Path("tell.py").write_text(TELL)

    def prepare(snakefile, *args, between=lambda: None):
        found = []

        def act(_, ordinary):
            workflow = WorkflowView(ordinary.job.dag.workflow, direct=True)
            view = JobView(ordinary.job, lambda request: request, direct=workflow.direct)
            between()
            ticket = workflow.ticket(view, 1, view.spec.at(1).request)
            found.append((view.spec.launch_reason, ticket))

        play(snakefile, *args, act=act)
        return found[-1]

    return prepare


def run(ticket, **env):
    """`touch instead` stands in for the Snakemake that a runner may fall back to."""
    ticket.launch["direct"]["fallback"] = ["sh", "-c", "touch instead"]
    return start(ticket, **env)[0].wait() == 0


def test_a_script_sees_the_nodes_tmpdir_also_after_the_run_has_ended(prepare):
    _, ticket = prepare(SCRIPT)
    os.mkdir("node")

    assert run(ticket, TMPDIR="node")
    assert Path("out").read_text() == os.path.abspath("node")
    assert os.listdir(".snakemake/scripts") == []


def test_a_kept_script_is_its_owners_alone(prepare):
    _, ticket = prepare(SCRIPT, "--skip-script-cleanup", "--config", "password=sesame")

    assert run(ticket)
    [kept] = Path(".snakemake/scripts").iterdir()
    assert "sesame" in kept.read_text()
    assert kept.stat().st_mode & 0o777 == 0o600


def test_a_script_is_the_one_that_the_rule_names_when_it_runs(prepare):
    touch("first.py")

    _, ticket = prepare(
        'NAME = "first.py"\nrule work:\n output: "out"\n script: NAME\nNAME = "tell.py"'
    )

    assert ticket.launch["direct"]["script"]["source"] == TELL


def test_a_modules_script_gets_the_modules_config(prepare):
    Path("tell.py").write_text("open(snakemake.output[0], 'w').write(snakemake.config['of'])")
    Path("part.smk").write_text(SCRIPT)
    module = 'module part:\n snakefile: "part.smk"\n config: {"of": "part"}\nuse rule * from part'

    assert run(prepare(module, "out", "--config", "of=all")[1])
    assert Path("out").read_text() == "part"


@pytest.mark.parametrize("change", [lambda file: file.write_text(TELL[1:]), Path.unlink])
def test_a_script_that_is_edited_while_its_job_waits_is_left_to_snakemake(prepare, change):
    _, ticket = prepare(SCRIPT)

    change(Path("tell.py"))

    assert run(ticket)
    assert Path("instead").exists() and not Path("out").exists()


def test_so_is_the_next_attempt(prepare):
    _, ticket = prepare(SCRIPT, between=lambda: touch("tell.py"))

    assert "direct" not in ticket.launch


def test_so_is_a_script_whose_tmpdir_would_need_quoting(prepare):
    _, ticket = prepare(SCRIPT)
    os.mkdir("it's")

    assert run(ticket, TMPDIR="it's")
    assert Path("instead").exists() and not Path("out").exists()


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ('script: "tell.sh"', "neither Python nor R"),
        ('envmodules: "python"; script: "tell.py"', "which Python its modules"),
        ('params: lambda _, resources: resources.tmpdir; script: "tell.R"', "only the node"),
        ('params: workflow.source_path("tell.sh"); script: "tell.py"', "source_path"),
        ('params: lambda _: iter("ab"); script: "tell.R"', "iterator"),
        ('params: "x" * 3_000_000; script: "tell.py"', "too large"),
        ('params: os.environ["A_TOKEN"]; script: "tell.py"', "$A_TOKEN"),
        ('params: os.environ["A_TOKEN"]; script: "tell.R"', "$A_TOKEN"),
        ('params: t=os.environ["A_TOKEN"]; benchmark: "b.jsonl"; shell: "true"', "$A_TOKEN"),
        ('params: t=os.environ["A_TOKEN"]; benchmark: "b.tsv"; shell: "true"', "$A_TOKEN"),
    ],
)
def test_what_cannot_be_done_exactly_takes_the_ordinary_way(prepare, monkeypatch, lines, words):
    monkeypatch.setenv("A_TOKEN", "s\\ä\"m'e")
    touch("tell.R")
    Path("tell.sh").write_text("touch ran")
    snakefile = "\n ".join(["rule work:", 'output: "out"', *lines.split("; ")])

    reason, ticket = prepare(snakefile, "--sdm=env-modules", "--benchmark-extended")

    assert words in reason
    assert "direct" not in ticket.launch
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("program", "chosen"), [("python3.12", "python"), ("python2.7", sys.executable), ("other", "")]
)
def test_a_conda_environments_python_is_used_if_new_enough(prepare, monkeypatch, program, chosen):
    programs = Path("envs/tools/bin")
    programs.mkdir(parents=True)
    (programs / program).touch()
    (programs / "python").symlink_to(program)
    Path("bin").mkdir()
    Path("bin/conda").write_text(textwrap.dedent(CONDA).lstrip())
    Path("bin/conda").chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=":")
    monkeypatch.setattr(Conda, "instances", {})

    reason, ticket = prepare(SCRIPT.replace("script:", 'conda: "tools"\n script:'), "--sdm=conda")

    if chosen:
        direct = ticket.launch["direct"]
        assert direct["command"].split()[-2] == chosen
        assert bool(direct["script"]["warnings"]) == (program == "python2.7")
    else:
        assert "which Python" in reason


def both_ways(play, snakefile, *args, grant=None, **env):
    """What an ordinary job writes to `out`, and what a direct one does."""
    told = []

    def act(_, ordinary):
        for direct in (False, True):
            ordinary.job.attempt = 1  # forgets the grant
            workflow = WorkflowView(ordinary.job.dag.workflow, direct=direct)
            view = JobView(ordinary.job, lambda request: request, direct=workflow.direct)
            ticket = workflow.ticket(view, 1, view.spec.at(1).request.with_node_mem(grant))
            assert ("direct" in ticket.launch) == direct, view.spec.launch_reason
            assert run(ticket, **env) if direct else start(ticket, **env)[0].wait() == 0
            told.append(Path("out").read_text())
            os.remove("out")

    play(snakefile, *args, act=act)
    return told


@pytest.mark.parametrize(
    ("grant", "on_node", "seen"), [(None, 500, 500), (None, 4000, 1200), (2000, 2000, 2000)]
)
def test_a_script_sees_the_defaults_that_an_ordinary_job_does(play, grant, on_node, seen):
    touch("in")
    os.truncate("in", 600 << 20)
    Path("tell.py").write_text(
        "import json; json.dump(dict(snakemake.resources.items()), open('out', 'w'))"
    )
    snakefile = SCRIPT.replace("output:", 'input: "in"\n output:')

    told = both_ways(play, snakefile, grant=grant, SLURM_MEM_PER_NODE=str(on_node))

    ordinary, direct = map(json.loads, told)
    assert direct == ordinary
    assert (direct["mem_mb"], direct["disk_mb"]) == (seen, 1200)


def test_so_do_an_r_script_and_its_benchmark(prepare):
    touch("tell.R")
    Path("Rscript").write_text('#!/bin/sh\ncp "$2" out')
    Path("Rscript").chmod(0o755)
    snakefile = SCRIPT.replace('script: "tell.py"', 'benchmark: "b.jsonl"\n script: "tell.R"')
    _, ticket = prepare(snakefile, "--benchmark-extended")

    assert run(ticket, SLURM_MEM_PER_NODE="500", PATH=f".:{os.environ['PATH']}")
    assert re.search('"mem_mb" = 500L?,', Path("out").read_text())
    assert json.loads(Path("b.jsonl").read_text())["resources"]["mem_mib"] == 477


@pytest.mark.parametrize(("read", "is_direct"), [("mem_mb", True), ("disk_mb", False)])
def test_params_that_would_see_such_a_default_are_left_to_snakemake(prepare, read, is_direct):
    _, ticket = prepare(f"""
        rule work:
            params: lambda _, resources: resources.get("{read}", 7)
            resources: mem_mb=300
            shell: "echo {{params}}"
    """)

    assert ("direct" in ticket.launch) == is_direct


def test_a_script_imports_from_the_projects_folder_as_in_an_ordinary_job(play):
    os.mkdir("workflow")
    Path("workflow/Snakefile").write_text(SCRIPT)
    Path("workflow/tell.py").write_text("import workflow.lib as lib; open('out', 'w').write(lib.A)")
    Path("workflow/lib.py").write_text("A = 'imported'")

    assert both_ways(play, "", "--snakefile=workflow/Snakefile") == ["imported"] * 2


def test_a_snakemake_without_a_name_for_scripts_still_runs_commands_directly(prepare, monkeypatch):
    has = private._has
    monkeypatch.setattr(private, "_has", lambda at, name: name != "write_script" and has(at, name))

    assert "no `write_script`" in prepare(SCRIPT)[0]
    assert prepare('rule work:\n shell: "true"')[0] == ""


def test_a_benchmark_with_a_new_column_is_left_to_snakemake(prepare, monkeypatch):
    header, values = BenchmarkRecord.get_header, BenchmarkRecord.get_benchmarks
    monkeypatch.setattr(BenchmarkRecord, "get_header", staticmethod(lambda x: [*header(x), "gpu"]))
    monkeypatch.setattr(BenchmarkRecord, "get_benchmarks", lambda *args: [*values(*args), "NA"])

    assert "benchmark files" in prepare('rule work:\n benchmark: "b"\n shell: "true"')[0]


def test_a_benchmark_has_a_row_for_each_run_and_a_failure_keeps_the_old_file(prepare):
    Path("in").write_bytes(bytes(1 << 19))
    snakefile = 'rule:\n input: "in"\n benchmark: repeat("b.jsonl", 2)\n shell: "exit $CODE"'
    _, ticket = prepare(snakefile, "--benchmark-extended")

    assert run(ticket, CODE="0")
    text = Path("b.jsonl").read_text()
    assert [json.loads(row)["input_size_mb"] for row in text.splitlines()] == [{"in": 0.5}] * 2
    assert not run(ticket, CODE="1")
    assert Path("b.jsonl").read_text() == text
