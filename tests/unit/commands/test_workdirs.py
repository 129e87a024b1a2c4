"""The commands find a run from where it was started, wherever it works."""

import shutil
import time

import pytest

from snakemake_executor_plugin_oomaware import ExecutorSettings
from snakemake_executor_plugin_oomaware.commands import main
from snakemake_executor_plugin_oomaware.engine import cancelling, controller
from snakemake_executor_plugin_oomaware.engine.run_files import RunFiles
from snakemake_executor_plugin_oomaware.slurm.sbatch import Accepted
from snakemake_executor_plugin_oomaware.store import chains
from tests.unit.made_up_history import attempt


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("PATH", "")  # so that no SLURM command could be found
    return tmp_path / "here"


@pytest.fixture
def cancelled(monkeypatch):
    """The folders in which `cancel` has acted."""
    folders = []

    def cancel(folder, warn):
        folders.append(folder)
        return cancelling.Cancelled(controller=False, jobs=1)

    monkeypatch.setattr(cancelling, "cancel", cancel)
    return folders


def start(run_id, cwd, workdir):
    workdir.mkdir(exist_ok=True)
    files = RunFiles(run_id, workdir, workdir, ExecutorSettings(), pytest.fail, str(cwd))
    files.history.append(attempt(f"rule_{run_id}", run_id=run_id, peak_mb=500))
    return files


@pytest.mark.parametrize("way", ["analysis", "../scratch"])
@pytest.mark.parametrize(
    "command", ["status", "report", "explain rule_r1", "suggest", "forget rule_r1"]
)
def test_each_command_finds_the_run(here, way, command, capsys):
    start("r1", here, here / way)
    assert main(command.split()) == 0
    assert "r1" in capsys.readouterr().out


def test_the_latest_run_counts_unless_another_is_named(here, capsys):
    for run_id, workdir in {"r1": here, "r2": here / "a", "r3": here / "b"}.items():
        start(run_id, here, workdir).close()

    for options, shown in {"": "r3", "--run r2": "r2", "-d a": "r2", "-d .": "r1"}.items():
        assert main(["report", *options.split()]) == 0
        assert f"rule_{shown}" in capsys.readouterr().out
    main(["status"])
    assert f"-d {here / 'a'}, -d {here}" in capsys.readouterr().err


def test_a_moved_project_finds_its_runs(here, capsys):
    start("r1", here, here / "analysis")
    start("r2", here, here.parent / "scratch")
    moved = here.rename(here.with_name("moved"))
    assert [main(["report", "-d", str(moved), "--run", name]) for name in ("r1", "r2")] == [0, 0]


@pytest.mark.parametrize("way", ["analysis", "../scratch"])
def test_a_copy_does_not_cancel_the_originals_run(here, way, cancelled):
    start("r1", here, here / way)
    copy = shutil.copytree(here, here.with_name("copy"))

    main(["cancel", "-d", str(copy)])
    main(["cancel"])

    assert cancelled[0].is_relative_to(copy) and cancelled[1] == (here / way).resolve()


def test_cancel_ends_the_one_busy_workflow_and_never_two(here, cancelled, capsys):
    start("r1", here, here / "a")
    second = start("r2", here, here / "b")
    assert (main(["cancel"]), cancelled) == (2, [])
    assert f"oomaware cancel -d {here / 'a'}; oomaware cancel -d" in capsys.readouterr().err

    second.close()
    assert (main(["cancel"]), cancelled) == (0, [here / "a"])


def test_cancel_spares_a_run_that_was_started_from_another_folder(here, cancelled):
    start("r1", here, here.parent / "scratch").close()
    start("r2", here.parent, here.parent / "scratch")
    main(["cancel"])
    assert cancelled == [here]


def test_a_queued_controller_with_a_directory_is_found(here, cancelled, monkeypatch, capsys):
    monkeypatch.setattr(controller, "queue_controller", lambda *_: Accepted("7"))
    monkeypatch.setattr(time, "sleep", lambda _: None)
    chain, _ = controller.submit(chains.Order((), (), str(here), str(here / "run")), pytest.fail)

    assert (main(["status"]), main(["cancel"])) == (0, 0)
    assert str(chain.log) in capsys.readouterr().out and cancelled == [here / "run"]


def test_a_queued_controller_is_shown_beside_the_last_run_in_its_workdir(here, capsys):
    start("r1", here, here / "analysis").close()
    chain = chains.Chain.create(chains.Order((), (), str(here), str(here)))
    assert main(["status"]) == 0
    out = capsys.readouterr().out
    assert "Run r1" in out and chain.job_name in out


@pytest.mark.parametrize(
    "command",
    ["status", "report", "report --run r1", "explain rule_r1", "suggest", "forget", "cancel"],
)
def test_where_no_signpost_could_be_left_each_command_points_to_d(here, command, capsys):
    (here / ".snakemake").touch()
    start("r1", here, here / "analysis")
    assert main(command.split()) != 0
    assert "name that with -d" in capsys.readouterr().err
    assert main(["status", "-d", "analysis"]) == 0
