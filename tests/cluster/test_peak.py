"""The recorded peak against workloads of known size, and what the job's own overhead is."""

import sysconfig

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import Cause
from snakemake_executor_plugin_oomaware.model.job import MEMORY_FLOOR_MB, Request
from tests.cluster import workloads
from tests.lab import venvs
from tests.lab.bare import BareJob
from tests.lab.host import CHECKOUT

FORKED = """
    import os, time
    block = b"a" * (300 << 20)
    for _ in range(3):
        if not os.fork():
            break
    time.sleep(2)
"""
# mapped.py FILE SECONDS: read a file through a mapping, and hold it for most of the job.
MAPPED = """
    import mmap, sys, time
    with open(sys.argv[1]) as file:
        view = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    began = time.monotonic()
    view[:: mmap.PAGESIZE]
    time.sleep(float(sys.argv[2]) + 2 * (time.monotonic() - began))
"""
# together.py MB: hold that much until three have it.
TOGETHER = """
    import glob, os, sys, time
    block = b"a" * (int(sys.argv[1]) << 20)
    open(f"holding.{os.getpid()}", "w").close()
    while len(glob.glob("holding.*")) < 3:
        time.sleep(0.1)
    time.sleep(1)
"""
FILL = "dd if=/dev/zero bs=1M status=none of="
FILE = "/scratch/peak$SLURM_JOB_ID"
SHM = "/dev/shm/peak$SLURM_JOB_ID"
LIMIT_MB = 700
# By rule: the MB that its command needs, and the command.
WORKLOADS = {
    "idle": (0, "sleep 1"),
    "tree": (300, "for _ in 1 2 3; do python together.py 100 & done; wait"),
    "forked": (300, "python forked.py"),
    "shared": (300, f"{FILL}{SHM} count=300; sleep 1; rm {SHM}"),
    "spike": (300, "sleep 1; python hog.py 300; sleep 1"),
    "cache": (0, f"{FILL}{FILE} count=500; rm {FILE}"),
    "late_spike": (300, f"{FILL}{FILE} count=800; python hog.py 300; sleep 1; rm {FILE}"),
    "mapped": (400, f"{FILL}{FILE} count=400; python mapped.py {FILE} 5; rm {FILE}"),
}


@pytest.mark.cgroups
def test_the_peak_is_the_snakemake_in_the_job_plus_what_the_command_needs(project):
    workloads.install(project)
    for name, text in {"forked": FORKED, "mapped": MAPPED, "together": TOGETHER}.items():
        project.write(f"{name}.py", text)
    project.snakefile(
        "".join(
            f"rule {rule}:\n output: touch('{rule}.done')\n shell: {command!r}\n"
            for rule, (_, command) in WORKLOADS.items()
        )
    )

    project.snakemake(*WORKLOADS, "--default-resources", f"mem_mb={LIMIT_MB}")

    peaks = {attempt["rule"]: attempt["peak_mb"] for attempt in workloads.attempts(project)}
    overhead = peaks["idle"]
    expected = {rule: overhead + mb for rule, (mb, _) in WORKLOADS.items()}
    assert 40 < overhead < MEMORY_FLOOR_MB
    assert peaks == pytest.approx(expected, abs=50)


@pytest.mark.core
def test_the_floor_holds_a_group_whose_member_needs_a_second_snakemake(project):
    project.snakefile("""
        rule second:
            input: "first"
            output: "second"
            group: "g"
            resources: mem_mb=1
            run:
                shell("sleep 1; touch {output}")
        rule first:
            output: "first"
            group: "g"
            resources: mem_mb=1
            shell: "touch {output}"
    """)

    project.snakemake()

    assert workloads.sizes(project) == [MEMORY_FLOOR_MB]


def test_a_job_loads_no_plugin_that_it_has_no_use_for(project):
    project.snakefile("""
        import gc, sys
        rule work:
            output: report("out")
            run:
                assert gc.isenabled()
                with open(output[0], "w") as file:
                    print(*sys.modules, sep="\\n", file=file)
    """)

    ours = f"{CHECKOUT}:{sysconfig.get_path('purelib')}"  # the package and its dependencies
    project.snakemake(venv=venvs.environment("incumbent"), env={"PYTHONPATH": ours})

    loaded = set(workloads.lines(project, "out"))
    assert "snakemake.executors.local" in loaded
    assert not loaded & {"snakemake_executor_plugin_slurm", "snakemake.report", "numpy"}


@pytest.mark.cgroups
def test_a_mapped_file_is_needed_and_a_job_without_room_for_it_is_starved(project):
    project.write("lookups.py", workloads.LOOKUPS)
    command = "python -I -S lookups.py /scratch/index$$ 90; rm /scratch/index$$"
    roomy, tight = (BareJob(project, command, Request(node_mem_mb=mb)) for mb in (300, 80))

    assert roomy.outcome().cause == tight.outcome().cause == Cause.SUCCESS
    assert 90 < roomy.verdict.pulse.peak_mb < 170 and not roomy.verdict.pulse.starved
    assert tight.verdict.pulse.peak_mb == 80 and tight.verdict.pulse.starved
