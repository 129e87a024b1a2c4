"""Rules in Apptainer containers, whichever way they run."""

import pytest

from tests.cluster import ways
from tests.cluster.gates import QUICK
from tests.cluster.ways import WAYS
from tests.cluster.workloads import attempts, lines
from tests.lab import Site, wait_until

pytestmark = pytest.mark.site(Site(apptainer=True))

# It counts the signals that it gets, until it is told to end.
TOOL = """
    trap 'echo USR1 >> $1.heard' USR1
    trap 'echo HUP >> $1.heard' HUP
    touch $1.ready
    until [ -e $1.go ]; do sleep 0.1; done
"""


@pytest.mark.cgroups  # proctrack/linuxproc signals every process itself
@pytest.mark.parametrize("options", ["--no-home", "--containall"])
def test_signals_reach_the_tool_once_and_a_late_filter_finishes_its_output(project, options):
    """The filter needs programs from the image, and a daemon holds nothing up.

    `--containall` includes `--pid` and `--cleanenv`.
    """
    project.write("tool.sh", TOOL)
    project.snakefile(f"""
        rule work:
            output: "{{way}}.out"
            container: "/opt/image.sif"
            resources: {ways.RESOURCES}
            shell:
                "trap 'echo done > {{wildcards.way}}.exit' EXIT; bash tool.sh {{wildcards.way}}; "
                "sleep 600 & seq 4 > >(while read n; do sleep 1; echo $n; done > {{output}})"
        rule fails:
            output: "bad"
            container: "/opt/image.sif"
            shell: "touch {{output}}; exit 3"
    """)
    targets = [f"{way}.out" for way in WAYS]
    in_container = ("--sdm=apptainer", f"--apptainer-args={options} --bind {project.path}")
    run = project.start(*targets, "bad", "--keep-going", *in_container, *ways.FLAGS)

    waiting = set(WAYS)
    while waiting:  # those in one pack start one after the other
        way = wait_until(lambda: next((w for w in waiting if project.exists(f"{w}.ready")), None))
        waiting.remove(way)
        [log] = project.path.glob(f".snakemake/slurm_logs/rule_work/{way}/*.log")
        for count, name in enumerate(("USR1", "HUP"), 1):
            project.run("scancel", f"--signal={name}", "--batch", log.stem)
            wait_until(lambda way=way, count=count: len(lines(project, f"{way}.heard")) >= count)
        project.write(f"{way}.go", "")
    run.wait(ok=False)

    for way in WAYS:
        assert lines(project, f"{way}.heard") == ["USR1", "HUP"]
        assert lines(project, f"{way}.out") == ["1", "2", "3", "4"]
        assert lines(project, f"{way}.exit") == ["done"]
    ways.assert_each_ran_its_way(project)
    [failed] = [each for each in attempts(project) if each["outcome"] != "success"]
    assert (failed["rule"], failed["evidence"]) == ("fails", "its command exited with 3")


@pytest.mark.cgroups
def test_a_script_in_a_container_can_save_its_work_after_sigterm(project):
    project.write(
        "tool.sh",
        """
        trap 'sleep 1; echo whole | cat > saved; touch out; exit 0' TERM
        touch ready
        while :; do sleep 0.1 || true; done
        """,
    )
    project.snakefile("""
        rule work:
            output: "out"
            container: "/opt/image.sif"
            script: "tool.sh"
    """)
    run = project.start("--sdm=apptainer", "--apptainer-args=--pid", *QUICK)
    wait_until(lambda: project.exists("ready") or not run.running)

    project.run("scancel", "--signal=TERM", "--batch", project.jobs()[0].id)

    run.wait(ok=False)
    assert lines(project, "saved") == ["whole"]
    assert not project.exists("out")
