"""Outputs that an earlier run's jobs have begun, finished or write-protected."""

import os
from pathlib import Path

import pytest

from tests.unit.adapter.stand_in import pretend, touch

CHECKPOINTS = """
    def behind(name, then):
        def inputs(wildcards):
            return then(open(getattr(checkpoints, name).get().output[0]).read())
        return inputs

    def listed(_):
        return behind("two", lambda text: f"{text}.part")(None)

    rule total:
        input: behind("one", lambda _: "middle")
        output: "total.txt"
        shell: "true"
    rule gather:
        input: listed
        output: "middle"
        shell: "true"
    checkpoint one:
        output: "first"
        shell: "true"
    checkpoint two:
        input: "first"
        output: "second"
        shell: "true"
    rule part:
        input: "raw/data"
        output: "{name}.part"
        shell: "true"
"""


@pytest.mark.parametrize(
    ("unfinished", "rules"),
    [
        ("middle", ["gather", "total"]),
        ("old.part", ["part", "gather", "total"]),
        ("second", ["two", "part", "gather", "total"]),
        ("total.txt", ["total"]),
        ("raw", []),
    ],
)
def test_a_file_that_an_earlier_job_may_be_writing_is_made_again(play, unfinished, rules):
    Path("raw").mkdir()
    touch("raw/data", "first", "second", "old.part", "middle", "total.txt")
    if unfinished == "second":
        Path("middle").unlink()

    run = play(CHECKPOINTS, act=pretend, redo={unfinished, "elsewhere"})

    assert run.rules == rules
    assert run.unmade == {unfinished} & {"raw"}
    assert Path("new.part").exists() == (unfinished == "second")
    assert run.workflow.progress() == (len(rules), len(rules))


def test_a_local_job_waits_for_an_earlier_job_that_is_writing_its_output(play):
    rule = 'rule {0}:\n output: "{0}.txt"\n shell: "touch {{output}}"\n'.format
    snakefile = "localrules: here\n" + rule("here") + rule("there")

    run = play(snakefile, "here", "there", act=pretend, redo={"here.txt", "there.txt"})

    assert run.unmade == {"here.txt"}


PROTECTED = """
    rule second:
        input: "first"
        output: "second"
        shell: "false"
    rule first:
        output: protected("first"), "beside"
        shell: "true"
"""


@pytest.fixture
def not_root(monkeypatch):
    def access(path, mode, real=os.access):
        return real(path, mode) and (mode != os.W_OK or bool(os.stat(path).st_mode & 0o200))

    monkeypatch.setattr(os, "access", access)


@pytest.mark.usefixtures("not_root")
def test_a_job_with_a_write_protected_output_is_refused_and_the_file_stays(play, capfd):
    """Older releases look only inside the job, and then remove the outputs of the failed job."""

    def act(run, view):
        Path("second").chmod(0o444)
        return "first" in view.spec.outputs and pretend(run, view)

    touch("second")
    run = play(PROTECTED, "--forceall", act=act)

    assert Path("second").read_text() == "old"
    assert run.rules == ["first"] and not run.succeeded
    assert "write-protected" in capfd.readouterr().err


@pytest.mark.usefixtures("not_root")
def test_a_member_that_an_earlier_job_has_finished_and_protected_is_not_made_again(play):
    touch("first", "beside")
    Path("first").chmod(0o444)

    run = play(PROTECTED, act=pretend, redo={"first", "beside", "second"})

    assert run.succeeded and run.rules == ["second"]


@pytest.mark.usefixtures("not_root")
def test_a_read_only_file_that_is_still_being_written_is_not_taken_as_done(play):
    def interrupt(*_):
        touch("first", "beside")
        Path("first").chmod(0o444)
        raise KeyboardInterrupt

    play(PROTECTED, act=interrupt)

    run = play(PROTECTED, "--ignore-incomplete", act=pretend, redo={"first", "beside"})

    assert "second" not in run.rules


def test_a_cancelled_jobs_file_is_made_again_only_while_it_is_marked(play):
    def interrupt(*_):
        touch("middle")
        raise KeyboardInterrupt

    Path("raw").mkdir()
    touch("raw/data", "first", "second", "old.part")
    play(CHECKPOINTS, "middle", act=interrupt)

    run = play(CHECKPOINTS, act=pretend, if_incomplete={"middle", "old.part", "gone"})

    assert run.rules == ["gather", "total"]
