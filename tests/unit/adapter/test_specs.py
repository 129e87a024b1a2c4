"""What is read of a job, and whether a later run takes it for the same job."""

from pathlib import Path

from snakemake_executor_plugin_oomaware.model.job import Retries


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
    assert specs["rising"].at(3).request.node_mem_mb == 3000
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


def test_a_retry_that_we_allow_one_job_is_not_taken_for_its_rules_own(play):
    def fail_once(_, view):
        if view.job.attempt == 1:
            view.retry_as(2)
        return view.job.attempt == 2

    run = play("rule work:\n output: touch('out')\n shell: 'true'", "--retries=0", act=fail_once)

    assert [view.spec.retries for view in run.views] == [Retries(0, 0, own=False)] * 2
