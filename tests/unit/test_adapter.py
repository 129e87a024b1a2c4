"""The adapter against the installed Snakemake. Jobs run as plain processes, without SLURM."""

import ast
import inspect
import json
import os
import pkgutil
import subprocess
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
import snakemake
from snakemake import cli

from snakemake_executor_plugin_oomaware.adapter import compat, digests
from snakemake_executor_plugin_oomaware.adapter.job import JobView
from snakemake_executor_plugin_oomaware.adapter.launch import VERSION, read_launch
from snakemake_executor_plugin_oomaware.adapter.workflow import WorkflowView
from snakemake_executor_plugin_oomaware.engine import session
from snakemake_executor_plugin_oomaware.errors import UsageError
from snakemake_executor_plugin_oomaware.jobstep.spool import Spool, read_notes
from tests.lab import wait_until

SAMPLES = Path(__file__).parents[1] / "data/launch"


class Run:
    """Stands in for the session. `act(run, view)` says whether a job succeeds."""

    def __init__(self, act, redo):
        self._act, self._redo = act, redo
        self.views = []

    def __call__(self, host, *_, **__):
        self._host = host
        self.workflow = WorkflowView(host.workflow)
        self.unmade = self.workflow.redo(*self._redo)
        return self

    def start(self, jobs):
        for job in jobs:
            view = JobView(job, lambda request: request)
            self.views.append(view)
            self._host.job_submitted(job, "1")
            if self._act(self, view):
                self._host.job_succeeded(job)
            else:
                self._host.job_failed(job, "failed", "", "")

    def accepted(self, _): ...
    def rejected(self, _): ...
    def close(self, **_): ...

    def ticket(self, view, **how):
        return self.workflow.ticket(view, 1, view.spec.at(1).request, **how)

    @property
    def rules(self):
        return [view.spec.identity.rule for view in self.views]


def start(ticket, **env):
    """Start a Ticket's command as the companion does. Returns the process and its claim."""
    spool = Spool(os.path.abspath("spool"))
    spool.create()
    spool.issue("1", ticket)
    spool.claim("1", "1")
    claim, notes = Path(spool.claim_path("1", "1")), Path(spool.notes_path("1"))
    notes.unlink(missing_ok=True)
    env = {**os.environ, "SLURM_JOB_ID": "1", **env}
    return subprocess.Popen([*ticket.command, claim, notes], env=env, start_new_session=True), claim


def execute(run, view):
    return start(run.ticket(view))[0].wait() == 0


def fail(*_):
    return False


def pretend(_, view):
    for path in view.spec.outputs:
        Path(path).write_text("new")
    return True


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def play(snakefile, *args, act=fail, redo=(), if_incomplete=()):
        Path("Snakefile").write_text(textwrap.dedent(snakefile))
        run = Run(act, (redo, if_incomplete))
        monkeypatch.setattr(session, "Session", run)
        fixed = ["--executor=oomaware", "--jobs=9", "--scheduler=greedy", "--latency-wait=0"]
        parser, parsed = cli.parse_args([*args, *fixed, "--keep-going"])
        parsed.max_jobs_per_timespan = None
        run.succeeded = cli.args_to_api(parsed, parser)
        return run

    return play


def touch(*names):
    for name in names:
        Path(name).write_text("old")


@pytest.mark.parametrize(
    ("path", "name"),
    [(path, name) for path, names in compat.NAMES.items() for name in names.split()],
)
def test_a_name_that_snakemake_has_dropped_is_refused_in_one_line(monkeypatch, path, name):
    owner = pkgutil.resolve_name(path)
    if inspect.isfunction(owner):
        names = tuple(f"{each}2" if each == name else each for each in owner.__code__.co_names)
        monkeypatch.setattr(owner, "__code__", owner.__code__.replace(co_names=names))
    else:
        for holder in getattr(owner, "__mro__", [owner]):
            if name in vars(holder):
                monkeypatch.delattr(holder, name)

    with pytest.raises(UsageError, match=f"^Snakemake .* has no `{name}` in [^\n]*$"):
        WorkflowView(None)


def test_only_compat_reaches_into_snakemake():
    package, found = Path(compat.__file__).parents[1], set()
    for path in set(package.rglob("*.py")) - {Path(compat.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.ImportFrom(module=str(name)) | ast.alias(name=name):
                    found |= {name} if name.startswith(("snakemake.", "unittest")) else set()
                case ast.Attribute(value=owner, attr=name) if path.parent.name == "adapter":
                    is_private = name.startswith("_") and not name.endswith("__")
                    found |= {name} if is_private and ast.unparse(owner) != "self" else set()

    pythons_own = {"_asdict", "_exit", "_replace", "_run_exitfuncs"}
    assert found - pythons_own == {"snakemake.cli", "snakemake.io"}


def test_an_old_snakemake_is_refused_in_one_line(monkeypatch):
    monkeypatch.setattr(snakemake, "__version__", "8.29.3")

    with pytest.raises(UsageError, match=r"needs Snakemake 8\.30 or newer, but this is 8\.29\.3"):
        WorkflowView(None)


def test_only_resources_that_take_the_attempt_are_worked_out_again(play):
    run = play(
        """
        def noted(wildcards):
            with open("calls", "a") as file:
                file.write(wildcards.i)
            return 300
        rule steady:
            output: "steady{i}"
            resources: mem_mb=noted
            shell: "true"
        rule rising:
            output: "rising"
            resources: mem=lambda wildcards, attempt: f"{attempt}GB"
            shell: "true"
        rule overridden:
            output: "overridden"
            shell: "true"
        rule bad:
            output: "bad"
            resources: gpu="many!"
            shell: "true"
        """,
        *("steady1", "steady2", "rising", "overridden", "bad", "--attempt=10", "--retries=9"),
        *("--default-resources", "runtime=2+3", "--set-resources=overridden:runtime=attempt*7"),
    )

    specs = {view.spec.outputs[0]: view.spec for view in run.views}
    assert Path("calls").read_text().count("1") <= 3  # Snakemake's own calls
    assert specs["steady1"].at(4) is specs["steady2"].at(1)
    assert specs["rising"].at(3).request.mem_mb == 3000
    assert specs["overridden"].at(3).request.runtime == 21
    assert specs["bad"].declared[10].startswith("Rule bad: bad resource gpu='many!'")


def test_a_spec_tells_whether_the_command_follows_the_memory(play):
    rules = {
        "direct": 'shell: "x {resources.mem}"',
        "by_param": 'params: lambda w, resources: resources.mem_mb // 2\n shell: "x {params}"',
        "by_slurm": 'shell: "x $SLURM_MEM_PER_NODE"',
        "own_heap": 'params: lambda w, resources: resources.heap\n shell: "x {params}"',
    }
    common = 'rule {0}:\n output: "{0}.txt"\n resources: mem="1GB", heap=5\n {1}\n'

    run = play("".join(common.format(*rule) for rule in rules.items()), *rules)

    following = {view.spec.identity.rule for view in run.views if view.spec.follows_mem}
    assert following == {"direct", "by_param", "by_slurm"}
    assert ("x 500",) in [view.spec.commands for view in run.views]


# The file `order` stands in for the hash seed.
SHUFFLED = """
    ORDER = open("order").read().split()
    rule work:
        input: expand("{s}.in", s=ORDER), x="a.in", y="b.in"
        output: "out"
        params: names=ORDER, joined=",".join(ORDER), own=workflow.source_path("a.in")
        shell: "cat {input} {ORDER} {params} {jobid} > {output}"
    rule other:
        output: "other"
        shell: "true"
"""


@pytest.mark.parametrize(
    ("order", "edit", "same"),
    [
        ("c a b", ("", ""), True),
        ("c a b", ('"true"', '"false"  \n    # a remark'), True),
        ("a b c", ("    rule other", "    UNUSED = 1\n    rule other"), True),
        ("a b", ("", ""), False),
        ("a b c", ('x="a.in", y="b.in"', 'y="a.in", x="b.in"'), False),
        ("a b c", ('x="a.in", y="b.in"', 'x="b.in", y="a.in"'), False),
        ("a b c", ("{input} {ORDER}", "{ORDER} {input}"), False),
        ("a b c", (".split()", ".split()[::-1]"), False),
    ],
)
def test_only_an_order_that_nobody_chose_is_no_change(play, order, edit, same):
    touch("a.in", "b.in", "c.in")
    Path("order").write_text("a b c")
    (before,) = play(SHUFFLED).views
    Path("order").write_text(order)

    (after,) = play(SHUFFLED.replace(*edit)).views

    assert after.spec.unchanged(before.spec.definitions) == same


def test_named_inputs_that_a_sample_sheet_swaps_are_a_change(play):
    snakefile = """
        rule work:
            input: **dict(zip(["tumor", "normal"], open("sheet").read().split()))
            output: "out"
            shell: "call {input.tumor} {input.normal}"
    """
    touch("a", "b")
    Path("sheet").write_text("a b")
    (before,) = play(snakefile).views
    Path("sheet").write_text("b a")

    assert not play(snakefile).views[0].spec.unchanged(before.spec.definitions)


def test_members_are_unchanged_however_they_are_dealt_into_groups(play):
    snakefile = 'rule work:\n output: "{i}.txt"\n group: "g"\n shell: "touch {output}"'
    (whole,) = play(snakefile, "1.txt", "2.txt", "3.txt", "--group-components=g=3").views

    parts = play(snakefile, "1.txt", "2.txt", "3.txt", "--group-components=g=2").views

    assert [view.spec.unchanged(whole.spec.definitions) for view in parts] == [True, True]


def test_a_job_that_0_1_0_defined_is_recognised(play):
    sample = json.loads((SAMPLES / "definitions-0.1.0.json").read_text())
    snakefile = (SAMPLES / "Snakefile").read_text()

    same = play(snakefile, "a.txt", "grouped").views
    edited = play(snakefile.replace("echo", "printf"), "a.txt", "grouped").views

    assert {key for view in same for key in view.spec.definitions} == set(sample)
    assert [view.spec.unchanged(sample) for view in same + edited] == [True, True, False, False]


def test_fingerprints_read_each_object_once():
    def config(leaf):
        shared = deep = {"leaf": leaf}
        for _ in range(5000):
            deep = {"next": deep}
        for _ in range(200):
            shared = [shared, shared]
        shared.append(shared)
        return [deep, shared]

    one, again, other = (digests.fingerprints(config(leaf)) for leaf in (1, 1, "1"))

    assert one == again
    assert one[0] != other[0] and one[1] != other[1]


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
        lowered = replace(view.spec.at(1).request, mem_mb=250)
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


@pytest.mark.usefixtures("outdated")
def test_a_failed_job_undoes_its_update_without_the_submit_host(play):
    touch("fail")
    seen = []

    play(UPDATE, act=lambda run, view: execute(run, view) or seen.append(Path("db").read_text()))

    assert seen == [Path("db").read_text()] == ["old"]


@pytest.mark.usefixtures("outdated")
@pytest.mark.parametrize(("repaired", "expected"), [(False, "old"), (True, "repaired")])
def test_a_backup_outlives_its_run_unless_the_file_is_made_good(play, repaired, expected):
    def interrupt(_, view):
        view.backups()[0].save()
        view.restore_updates(gone=False)
        Path("db").write_text("spoilt by the dying job")
        raise KeyboardInterrupt

    play(UPDATE, act=interrupt)
    if repaired:
        Path("db").write_text("repaired")
        subprocess.run(["rm", "-r", ".snakemake/incomplete"], check=True)
    run = play(UPDATE, "--force", "--rerun-incomplete")

    assert run.rules == ["work"]
    assert Path("db").read_text() == expected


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
