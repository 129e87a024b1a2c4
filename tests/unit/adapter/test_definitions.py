"""Whether a later run takes an earlier job for the one that it wants."""

import json
import sys
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.adapter.definitions import fingerprint
from snakemake_executor_plugin_oomaware.engine.adoption import is_same_job
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.store.journal import JournalEntry
from tests.unit.adapter.stand_in import SAMPLES, touch


def is_same(old_definitions, view):
    spec = view.spec
    entry = JournalEntry(
        "1", spec.identity, 1, Request(), definitions=old_definitions, newest_input=9e9
    )
    return is_same_job(entry, spec)


@pytest.fixture
def survives(play, monkeypatch):
    """Whether the job of `out` is the same after an edit of any of the files, or new options."""

    def survives(snakefile, files=(), edit=("", ""), options=((), ())):
        views = []
        for change, own_options in zip([("", ""), edit], options, strict=True):
            for name, text in dict(files).items():
                Path(name).write_text(text.replace(*change))
            monkeypatch.setattr(sys, "dont_write_bytecode", True)
            sys.modules.pop("helpers", None)
            views += play(snakefile.replace(*change), "out", *own_options).views
            sys.chance = not sys.chance
        return is_same(views[0].spec.definitions, views[1])

    monkeypatch.setattr(sys, "chance", False, raising=False)  # stands in for the hash seed
    monkeypatch.setattr(sys, "path", [*sys.path])
    touch("a.in", "b.in", "c.in")
    return survives


SHUFFLED = """
    ORDER = sorted(open("names").read().split(), reverse=sys.chance)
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
    ("edit", "same"),
    [
        (("", ""), True),
        (('"true"', '"false"  \n    # a remark'), True),
        (("a b c", "a b"), False),
        (("a b c", "c b a"), False),
        (('x="a.in", y="b.in"', 'y="a.in", x="b.in"'), False),
        (("{input} {ORDER}", "{ORDER} {input}"), False),
        (("sys.chance", "bool(sys.chance)"), False),
    ],
)
def test_only_an_order_that_has_no_cause_is_no_change(survives, edit, same):
    assert survives(SHUFFLED, {"names": "a b c"}, edit) == same


@pytest.mark.parametrize(
    "pair",
    [
        'open("sheet").read()',
        'lambda wildcards: open("sheet").read()',
        'subprocess.check_output(["cat", "sheet"], text=True)',
        "helpers.PAIR",
    ],
)
def test_a_swapped_pair_is_a_change_wherever_it_is_read(survives, pair):
    snakefile = f"""
        import helpers, subprocess
        rule work:
            output: "out"
            params: {pair}
            shell: "call {{params}}"
    """
    files = {"sheet": "A B", "helpers.py": ""}
    if "helpers" in pair:
        files["helpers.py"] = 'PAIR = "A B"'

    assert survives(snakefile, files)
    assert not survives(snakefile, files, ("A B", "B A"))


@pytest.mark.parametrize(
    "rest",
    [
        'rule call:\n input: "a.in", "b.in"\n output: "x"\n shell: "call {input}"\n'
        'use rule call as somatic with:\n output: "out"',
        'PAIR = dict.fromkeys(["a.in", "b.in"])\nrule work:\n output: "out"\n run: print(*PAIR)',
    ],
)
def test_an_order_that_comes_from_another_rule_or_a_dict_counts(survives, rest):
    assert survives(rest) and not survives(rest, edit=('"a.in", "b.in"', '"b.in", "a.in"'))


def test_an_input_that_snakemake_would_not_call_newer_is_not(play):
    Path("index").mkdir()
    touch("index/.snakemake_timestamp", "db")
    snakefile = 'rule work:\n input: "index", ancient("db")\n output: "out"\n shell: "true"'
    before = play(snakefile).views[0].spec.inputs

    touch("index/new", "db")

    assert play(snakefile).views[0].spec.inputs == before


USES = """
    import helpers
    include: "more.smk"
    UNUSED = "unused"
    CUTOFF, LABEL = "cutoff", "label"
    class Scale:
        def apply(self):
            return "method"
    SCALE = Scale()
    def outer():
        return inner() + open("table").read()
    TABLE = open("table").read()
    rule work:
        output: "out"
        run:
            import late
            print(CUTOFF, outer(), helpers.VALUE, SCALE.apply(), TABLE)
            shell("echo {LABEL}")
    rule other:
        output: "other"
        shell: "true"
"""
USED = {
    "more.smk": 'def inner():\n    return "included"\n',
    "helpers.py": "import deeper\nVALUE = 'module'",
    "deeper.py": "VALUE = 'nested'",
    "late.py": "VALUE = 'imported in the rule'",
    "table": "rows",
}


@pytest.mark.parametrize(
    "word", ["cutoff", "label", "method", "included", "module", "nested", "in the rule", "rows"]
)
def test_an_edit_of_anything_that_a_run_block_uses_is_a_change(survives, word):
    assert not survives(USES, USED, (word, "edited"))


@pytest.mark.parametrize("word", ['"unused"', '"true"'])
def test_an_edit_of_anything_else_is_none(survives, word):
    assert survives(USES, USED, (word, '"edited"'))


@pytest.mark.parametrize(
    "action",
    [
        'script: "wrapper.py"',
        'shell: "python wrapper.py"',
        'params: name="wrapper"\n script: "{params.name}.py"',
        'wrapper: "file:."',
    ],
)
@pytest.mark.parametrize(("word", "same"), [("'used'", False), ("'unused'", True)])
def test_a_script_counts_with_those_that_it_names(survives, action, word, same):
    files = {"wrapper.py": "import shared", "shared.py": "'used'", "another.py": "'unused'"}
    touch("environment.yaml")

    assert survives(f'rule work:\n output: "out"\n {action}', files, (word, "0")) == same


def test_a_job_that_runs_the_copy_from_before_an_edit_is_not_the_edited_one(play):
    snakefile = """
        rule work:
            output: "out"
            script: "main.py"
        onstart:
            workflow.sourcecache.get_path(workflow.get_rule("work").basedir.join("main.py"))
            Path("main.py").write_text("edited")
    """
    touch("main.py")

    first, second, third = (play(snakefile).views[0] for _ in range(3))

    assert not is_same(first.spec.definitions, second)
    assert is_same(second.spec.definitions, third)


@pytest.mark.parametrize(
    ("before", "after", "same"),
    [
        ("", "--sdm=env-modules", False),
        ("--sdm=env-modules", "--sdm=env-modules --apptainer-args=--nv", True),
        ("", "--forceall", False),
        ("", "--force", False),
        ("", "--forcerun=work", False),
        ("", "--forcerun=./out", False),
        ("--forceall", "", True),
    ],
)
def test_other_software_or_forcing_is_a_change(survives, before, after, same):
    snakefile = 'rule work:\n output: "out"\n envmodules: "tool/1"\n shell: "tool"'

    assert survives(snakefile, options=(before.split(), after.split())) == same


def test_members_are_unchanged_however_they_are_dealt_into_groups(play):
    snakefile = 'rule work:\n output: "{i}.txt"\n group: "g"\n shell: "touch {output}"'
    (whole,) = play(snakefile, "1.txt", "2.txt", "3.txt", "--group-components=g=3").views

    parts = play(snakefile, "1.txt", "2.txt", "3.txt", "--group-components=g=2").views

    assert [is_same(whole.spec.definitions, view) for view in parts] == [True, True]


@pytest.mark.parametrize("word", ["constant", "derived"])
def test_a_member_counts_with_what_its_command_and_params_use(survives, word):
    snakefile = """
        FLAG, SUFFIX = "constant", "derived"
        rule work:
            output: "out"
            params: lambda wildcards, output: output[0] + SUFFIX
            group: "g"
            shell: "tool {FLAG} {params}"
    """

    assert survives(snakefile) and not survives(snakefile, edit=(word, "edited"))


def test_a_job_of_an_earlier_release_is_not_taken_for_the_same(play):
    sample = json.loads((SAMPLES / "definitions-0.1.0.json").read_text())

    views = play((SAMPLES / "Snakefile").read_text(), "a.txt", "grouped").views

    assert {key for view in views for key in view.spec.definitions} == set(sample)
    assert [is_same(sample, view) for view in views] == [False, False]


def test_fingerprints_read_each_object_once():
    def config(leaf):
        shared = deep = {"leaf": leaf}
        for _ in range(5000):
            deep = {"next": deep}
        for _ in range(200):
            shared = [shared, shared]
        shared.append(shared)
        return [deep, shared]

    one, again, other = (fingerprint(config(leaf)) for leaf in (1, 1, "1"))

    assert one == again
    assert one[0] != other[0] and one[1] != other[1]
