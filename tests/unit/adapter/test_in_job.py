"""The Snakemake inside a job: what it is told, and what it leaves."""

import json
import os
import subprocess
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.adapter.launch import VERSION, read_launch
from snakemake_executor_plugin_oomaware.errors import UsageError
from snakemake_executor_plugin_oomaware.jobstep.spool import Spool, read_notes
from tests.lab import wait_until
from tests.unit.adapter.stand_in import SAMPLES, execute, start, touch


@pytest.mark.parametrize("sample", ["1.json", f"{VERSION}.json"])
def test_stored_launch_data_still_runs(play, tmp_path, sample):
    launch = json.loads((SAMPLES / sample).read_text().replace("/project", str(tmp_path)))

    def act(run, view):
        return start(run.ticket(view)._replace(launch=launch))[0].wait() == 0

    assert play((SAMPLES / "Snakefile").read_text(), "a.txt", act=act).succeeded
    assert Path("a.txt").read_text() == "a 600\n"


@pytest.mark.parametrize(
    ("change", "message"), [({"version": VERSION + 1}, "newer"), ({"argv": 3}, r"damaged.*\$.argv")]
)
def test_launch_data_that_cannot_be_read_is_refused(change, message):
    with pytest.raises(UsageError, match=message):
        read_launch(json.loads((SAMPLES / "1.json").read_text()) | change)


def test_a_rule_sees_no_more_memory_than_slurm_gave(play):
    def act(run, view):
        lowered = replace(view.spec.at(1).request, node_mem_mb=250)
        process, _ = start(run.workflow.ticket(view, 1, lowered), SLURM_MEM_PER_CPU="220")
        return process.wait() == 0

    play((SAMPLES / "Snakefile").read_text(), "a.txt", act=act)

    assert Path("a.txt").read_text() == "a 220\n"


def test_members_that_are_done_do_not_run_again(play):
    def act(run, view):
        touch("first")
        return start(run.ticket(view, done={"first"}))[0].wait() == 0

    snakefile = """
        rule b:
            input: "first"
            output: "second"
            group: "g"
            shell: "cp first second"
        rule a:
            output: "first"
            group: "g"
            shell: "echo again > first"
    """

    assert play(snakefile, act=act).succeeded
    assert Path("second").read_text() == "old"


@pytest.mark.parametrize("how", ["terminated", "withdrawn", "spool deleted"])
def test_only_a_job_that_is_still_wanted_removes_or_marks_anything(play, how):
    seen = {}

    def act(run, view):
        process, claim = start(run.ticket(view))
        wait_until(Path("started").exists, what="the rule to start")
        touch("out")  # as a later run would
        if how == "terminated":
            process.terminate()
        elif how == "withdrawn":
            claim.unlink()
            touch("fail")
        else:
            subprocess.run(["rm", "-r", "spool"], check=True)
        if how != "terminated":
            touch("go")
        seen.update(
            failed=bool(process.wait()), marked=any(Path(".snakemake/incomplete").iterdir())
        )
        return Path("out").exists()

    script = "touch started; until [ -e go ]; do sleep 0.1; done; [ ! -e fail ]"
    run = play(f'rule work:\n output: "out"\n shell: "{script}"', act=act)

    assert run.succeeded
    assert seen == dict.fromkeys(["failed", "marked"], how != "spool deleted")


def test_options_that_snakemake_does_not_pass_on_reach_the_job(play):
    snakefile = """
        shown = lambda _: [
            workflow.execution_settings.ignore_ambiguity,
            workflow.workflow_settings.cache is not None,
            workflow.storage_settings.notemp,
            not workflow.storage_settings.retrieve_storage,
            workflow.global_resources["seats"] == 3,
        ]
        rule work:
            input: lambda wildcards, groupid: groupid
            output: protected("out")
            params: shown=shown
            shell: "echo {params.shown} {input} > out"
    """
    touch("mine")

    play(
        snakefile,
        *("--allow-ambiguity", "--cache", "--notemp", "--not-retrieve-storage"),
        *("--resources=seats=3", "--omit-flags=protected", "--local-groupid=mine"),
        act=execute,
    )

    assert Path("out").read_text().split() == [*["True"] * 5, "mine"]
    assert Path("out").stat().st_mode & 0o200


def test_a_failed_rule_leaves_notes_of_its_start_its_exit_code_and_its_log(play):
    play(
        'rule work:\n output: "out"\n log: "log"\n shell: "echo no heap > log; exit 42"',
        act=execute,
    )

    notes = read_notes(Spool("spool").notes_path("1"))
    assert notes.loading == (True, False)
    assert len(notes.rule_started) == 1
    assert (notes.rule_exit_code, notes.log_tail) == ((42,), ("no heap\n",))
    assert [len(markers) for markers in notes.markers] == [1]


def test_a_ticket_names_what_may_be_removed_and_what_must_be_waited_for(play, tmp_path):
    snakefile = """
        rule work:
            output: "file", directory("folder"), update(directory("db"))
            log: "log"
            shell: "true"
    """
    tickets = []
    for options in ([], ["--keep-incomplete"]):
        play(snakefile, *options, act=lambda run, view: tickets.append(run.ticket(view)))

    def names(ticket):
        fields = (ticket.outputs, ticket.directories, ticket.written, ticket.logs)
        return [" ".join(os.path.relpath(path, tmp_path) for path in each) for each in fields]

    assert names(tickets[0]) == ["file", "folder", "db file folder", "log"]
    assert names(tickets[1]) == ["", "", "db file folder", "log"]


def test_an_output_is_checked_only_once_a_filter_has_finished_it(play):
    snakefile = """
        rule work:
            output: ensure("out", non_empty=True)
            shell: "echo whole > >(exec > out; sleep 1; cat)"
    """

    assert play(snakefile, act=execute).succeeded
    assert Path("out").read_text() == "whole\n"


@pytest.mark.parametrize("output", ['"out"', 'update("out")'])
def test_a_job_records_what_it_ran_with_although_its_controller_is_dead(play, output):
    snakefile = f"""
        rule work:
            output: {output}
            params: config["cutoff"]
            shell: "echo {{params}} >> out"
    """

    def run_and_die(run, view):
        assert execute(run, view)
        raise KeyboardInterrupt

    play(snakefile, "--config", "cutoff=old", act=run_and_die)

    assert play(snakefile, "--config", "cutoff=old").rules == []
    assert play(snakefile, "--config", "cutoff=new").rules == ["work"]


def test_the_snakefile_finds_a_snakemake_command_line_in_a_job(play):
    Path("chosen.yaml").write_text("a: 1")
    snakefile = """
        rule work:
            output: "{name}.txt"
            run: json.dump(sys.argv, open(output[0], "w"))
        import json
    """

    play(snakefile, "a.txt", "--configfile", "chosen.yaml", act=execute)

    argv = json.loads(Path("a.txt").read_text())
    after = dict(pairwise(argv))
    assert (after["snakemake"], after["--target-jobs"]) == ("--target-jobs", "work:name=a")
    assert Path(after["--configfiles"]).samefile("chosen.yaml")
    assert Path(after["--snakefile"]).samefile("Snakefile")
