"""What is read of a job, and whether a later run takes it for the same job."""

import json
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.adapter import digests
from tests.unit.adapter.stand_in import SAMPLES, touch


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
