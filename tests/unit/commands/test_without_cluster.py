"""Having the plugin installed costs little, and needs no SLURM until a job is to be submitted."""

import subprocess
import sys
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware import jobstep

PACKAGE = "snakemake_executor_plugin_oomaware"
SLURM = ("sbatch", "srun", "squeue", "sacct", "scancel", "scontrol", "sinfo", "sacctmgr")


@pytest.fixture
def run(tmp_path):
    """Run a module in a workflow's folder, with nothing on PATH but that folder."""
    (tmp_path / "Snakefile").write_text('rule work:\n output: "out"\n shell: "touch out"\n')
    (tmp_path / "bash").symlink_to("/bin/bash")

    def run(*argv):
        env = {"PATH": str(tmp_path), "HOME": str(tmp_path)}
        how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run([sys.executable, "-m", *argv], cwd=tmp_path, env=env, **how)

    return run


def imported_by(statement, *flags, before="pass"):
    code = (
        f"import sys; {before}; old = set(sys.modules); {statement}; print(*set(sys.modules) - old)"
    )
    return set(subprocess.check_output([sys.executable, *flags, "-c", code], text=True).split())


def test_one_line_says_that_sbatch_is_missing(run):
    result = run("snakemake", "--executor=oomaware", "--jobs=1")

    assert result.returncode == 1
    assert [line for line in result.stdout.splitlines() if "sbatch " in line] == [
        "sbatch was not found on PATH: run this on a SLURM login node."
    ]
    assert "Traceback" not in result.stdout


def test_doctor_says_in_one_line_that_there_is_no_slurm(run):
    result = run(f"{PACKAGE}.commands", "doctor")

    assert result.returncode == 2
    assert result.stdout.count("\n") == 1 and "scontrol" in result.stdout


@pytest.mark.parametrize(
    ("words", "complaint"),
    [("-- --oomaware-max-mem=lots", "Bad --oomaware-max-mem"), ("--jobs 1", "go after `--`")],
)
def test_plan_refuses_bad_options(run, words, complaint):
    result = run(f"{PACKAGE}.commands", "plan", *words.split())
    assert (result.returncode, complaint in result.stdout) == (2, True)


@pytest.mark.parametrize(
    ("flag", "shown"), [("--help", "--oomaware-no-srun"), ("--dry-run", "rule work")]
)
def test_looking_calls_no_slurm_command(run, tmp_path, flag, shown):
    for name in SLURM:
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} >> {tmp_path}/called\n")
        (tmp_path / name).chmod(0o755)

    result = run("snakemake", "--executor=oomaware", "--jobs=1", flag)

    assert result.returncode == 0 and shown in result.stdout
    assert not (tmp_path / "called").exists()


def test_loading_the_plugin_imports_only_its_entry_points():
    interface = "import snakemake_interface_executor_plugins.executors.real"
    new = imported_by(f"import {PACKAGE}", before=interface)

    others = {name.partition(".")[0] for name in new} - sys.stdlib_module_names
    assert {name for name in others if not name.startswith("snakemake_interface")} == {PACKAGE}
    ours = {name.partition(".")[2] for name in new if name.startswith(f"{PACKAGE}.")}
    assert ours <= {"errors", "executor", "reads", "settings", "units"}


def test_the_companion_imports_only_light_parts_of_the_standard_library():
    folder = Path(jobstep.__file__).parent
    modules = {f"jobstep.{path.stem}" for path in folder.glob("[a-z]*.py")}
    beside_the_rule = modules - {"jobstep.backups"}  # which is loaded once the rule has ended
    find = f"sys.path.append({str(folder.parent)!r})"

    every, new = (
        imported_by(f"import {', '.join(each)}", "-I", "-S", before=find)
        for each in (modules, beside_the_rule)
    )

    assert {name.partition(".")[0] for name in every} - sys.stdlib_module_names == {"jobstep"}
    assert not new & {"asyncio", "dataclasses", "logging", "pathlib", "subprocess"}
