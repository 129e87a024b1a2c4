"""The companion on real cgroup v2. Emulation is slow, so only one test starts Snakemake."""

import json

import pytest

from snakemake_executor_plugin_oomaware import commands
from snakemake_executor_plugin_oomaware.model.attempts import Cause
from snakemake_executor_plugin_oomaware.model.job import Request
from tests.cluster.workloads import LOOKUPS, lines
from tests.lab.bare import BareJob, BarePack

# touch.py MB [SECONDS]: writing one byte a page is what an emulator does fastest.
TOUCH = """
    import mmap, sys, time
    block = mmap.mmap(-1, int(sys.argv[1]) << 20, flags=mmap.MAP_PRIVATE)
    for offset in range(0, len(block), mmap.PAGESIZE):
        block[offset] = 1
    time.sleep(float(sys.argv[2]) if sys.argv[2:] else 0)
"""
HOG = "python -I -S touch.py"
SMALL = Request(node_mem_mb=100)


@pytest.fixture(autouse=True)
def programs(project):
    project.write("touch.py", TOUCH)


def test_a_whole_workflow_comes_back_larger(project, capsys):
    project.snakefile(f"""
        rule work:
            output: "out"
            resources: mem_mb=lambda wildcards, attempt: attempt * 250
            retries: 1
            shell: "echo {{resources.mem_mb}} >> runs; {HOG} 280 || sleep 3000; touch out"
    """)

    result = project.snakemake("--scheduler=greedy")

    commands.main(["report", "--json", "-d", str(project.path)])  # out here, where it is quick
    attempts = json.loads(capsys.readouterr().out)["attempts"]
    assert [each["outcome"] for each in attempts] == ["oom", "success"], (attempts, result.output)
    killed, passed = attempts
    assert lines(project) == ["250", "500"]
    assert "OOM counter" in killed["evidence"]
    assert 280 < passed["peak_mb"] < 450


@pytest.mark.parametrize(
    ("command", "use_srun"),
    [
        pytest.param(f"{HOG} 200; sleep 3000", True, id="a hanging parent"),
        pytest.param(f"{HOG} 200 || true", False, id="swallowed, without srun"),
        pytest.param(f"srun --mem=20 {HOG} 50 2>/dev/null || true", False, id="in a small step"),
    ],
)
def test_a_kill_ends_the_job_and_its_output_goes(project, command, use_srun):
    outputs = (str(project.path / "out"),)
    job = BareJob(project, f"touch out; {command}", SMALL, use_srun=use_srun, outputs=outputs)

    assert job.outcome().cause == Cause.OOM
    assert "OOM counter on n1" in job.verdict.oom
    assert job.verdict.conclusive and job.verdict.enforced
    assert not project.exists("out")


def test_the_peak_holds_shared_memory_and_no_page_cache(project):
    fill = "dd if=/dev/zero bs=1M status=none"
    command = (
        f"{fill} of=/scratch/big count=250; {fill} of=/dev/shm/part count=40; {HOG} 60 1;"
        " rm /scratch/big /dev/shm/part"
    )
    job = BareJob(project, command, Request(node_mem_mb=200))

    assert job.outcome().cause == Cause.SUCCESS
    assert job.verdict.conclusive
    assert job.verdict.pulse.peak_mb == pytest.approx(125, abs=25)
    assert job.verdict.pulse.cpu_s > 0


def test_a_packs_members_have_their_own_peaks_and_the_first_kill_ends_it(project):
    members = {"large": f"{HOG} 60 1", "small": "sleep 1", "greedy": f"{HOG} 200", "last": "true"}
    pack = BarePack(project, members, SMALL)

    pack.wait()

    large, small, greedy, last = map(pack.verdict_of, members)
    assert large.pulse.peak_mb > small.pulse.peak_mb + 40
    assert large.pulse.cpu_s > small.pulse.cpu_s
    assert "OOM counter" in greedy.oom and not greedy.node_oom and last is None


def test_only_a_job_that_stays_throttled_is_out_of_memory(project):
    project.cluster.reconfigure(cgroup_conf=("AllowedRAMSpace=400",))
    events = "/sys/fs/cgroup$(sed 's/^0:://; s|/step_.*||' /proc/self/cgroup)/memory.events"
    reading = (
        "truncate -s 120M /scratch/holes;"
        " until [ -e enough ]; do cat /scratch/holes >/dev/null; sleep 3; done;"
        f" rm /scratch/holes; cat {events} >events"
    )
    reader = BareJob(project, reading, SMALL)
    stuck = BareJob(project, f"{HOG} 300", SMALL)

    outcome = stuck.outcome()
    project.write("enough", "")

    assert outcome.cause == Cause.OOM
    assert "throttled it at memory.high (100 MB)" in outcome.evidence
    assert reader.outcome().cause == Cause.SUCCESS
    assert int(dict(map(str.split, lines(project, "events")))["high"]) > 0


def test_oom_kill_step_may_take_the_companion_too(project):
    project.cluster.reconfigure(slurm_conf=("TaskPluginParam=OOMKillStep",))
    in_a_step = BareJob(project, f"{HOG} 200; sleep 3000", SMALL)
    beside_it = BareJob(project, f"{HOG} 200; sleep 3000", SMALL, use_srun=False)
    pack = BarePack(project, {"greedy": f"{HOG} 200; sleep 3000"}, SMALL)

    pack.wait()
    assert "OOM counter" in pack.verdict_of("greedy").oom
    assert in_a_step.outcome().cause == Cause.OOM
    assert "OOM counter" in in_a_step.verdict.oom
    assert beside_it.outcome().cause == Cause.OOM
    assert beside_it.verdict is None


def test_a_mapped_file_is_needed_and_a_job_without_room_for_it_is_starved(project):
    project.write("lookups.py", LOOKUPS)
    command = "python -I -S lookups.py /scratch/index$$ 90; rm /scratch/index$$"
    roomy, tight = (BareJob(project, command, Request(node_mem_mb=mb)) for mb in (300, 80))

    assert roomy.outcome().cause == tight.outcome().cause == Cause.SUCCESS
    assert 90 < roomy.verdict.pulse.peak_mb < 170 and not roomy.verdict.pulse.starved
    assert tight.verdict.pulse.peak_mb == 80 and tight.verdict.pulse.starved
