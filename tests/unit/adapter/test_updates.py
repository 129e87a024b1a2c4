"""An `update()` output gets its old content back unless the attempt succeeds."""

import os
import subprocess
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.jobstep.outputs import undo_updates
from tests.unit.adapter.stand_in import execute, start, touch

UPDATE = """
    rule work:
        input: "in"
        output: db=update("db"), side="side"
        shell: "echo -n ' new' >> {output.db}; touch side; [ ! -e fail ]"
"""


@pytest.fixture
def outdated(play):
    touch("db", "side", "in")
    os.utime("db", (1, 1))


@pytest.mark.usefixtures("outdated")
def test_an_update_that_never_ran_keeps_its_file_and_is_still_to_be_made(play):
    play(UPDATE, "db")

    assert Path("db").read_text() == "old" and not Path("side").exists()
    assert play(UPDATE, "db").rules == ["work"]


@pytest.mark.usefixtures("outdated")
def test_an_update_is_undone_if_snakemake_rejects_its_success(play):
    def act(run, view):
        assert execute(run, view) and Path("db").read_text() == "old new"
        Path("side").unlink()
        return True

    assert not play(UPDATE, act=act).succeeded
    assert Path("db").read_text() == "old"
    assert any(Path(".snakemake/incomplete").iterdir())  # its metadata is the job's


@pytest.mark.usefixtures("outdated")
def test_a_failed_job_leaves_its_update_marked_for_the_companion_to_undo(play):
    touch("fail")
    seen = []

    def act(run, view):
        start(ticket := run.ticket(view))[0].wait()
        seen.append(any(Path(".snakemake/incomplete").iterdir()))
        undo_updates(ticket, 2)

    play(UPDATE, act=act)

    assert seen == [True] and Path("db").read_text() == "old"


@pytest.mark.usefixtures("outdated")
@pytest.mark.parametrize(("repaired", "expected"), [(False, "old"), (True, "repaired")])
def test_a_backup_outlives_its_run_unless_the_file_is_made_good(play, repaired, expected):
    def interrupt(_, view):
        view.backups()[0].save()
        Path("db").write_text("spoilt by the dying job")
        raise KeyboardInterrupt

    play(UPDATE, act=interrupt)
    if repaired:
        Path("db").write_text("repaired")
        subprocess.run(["rm", "-r", ".snakemake/incomplete"], check=True)
    run = play(UPDATE, "--force", "--rerun-incomplete")

    assert run.rules == ["work"]
    assert Path("db").read_text() == expected
