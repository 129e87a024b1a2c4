"""`oomaware doctor` on each kind of site. No test here starts Snakemake."""

import pytest

from tests.lab import SITES, wait_until

PROBE = ("oomaware", "doctor", "--probe")


def left_behind(project):
    return [*project.path.iterdir(), *(job for job in project.jobs() if not job.ended)]


@pytest.mark.site(SITES["trixie"])
@pytest.mark.cgroups
def test_on_a_cgroup_site(project):
    told = project.run("oomaware", "doctor").stdout

    assert "SLURM 24.11" in told and "sacct answers" in told
    assert "enforced by cgroups, at 100% of the request" in told
    assert ["small", "(default)", "4000", "60"] in map(str.split, told.splitlines())
    assert project.jobs() == []

    tried = project.run(*PROBE, "--partition", "big").stdout

    assert "caught as out of memory: the kernel's OOM counter" in tried
    assert "its work was ended" in tried
    assert [job.partition for job in project.jobs()] == ["big"]
    assert not left_behind(project)


@pytest.mark.site(SITES["overmemorykill"])
def test_on_an_overmemorykill_site(project):
    told = project.run(*PROBE).stdout

    assert "enforced by OverMemoryKill, which looks every 1 s" in told
    assert "caught as out of memory: SLURM reports" in told
    assert not left_behind(project)


@pytest.mark.site(SITES["no-accounting"])
@pytest.mark.cgroups
def test_on_a_site_that_enforces_nothing(project):
    project.cluster.reconfigure(cgroup_conf=("ConstrainRAMSpace=no", "ConstrainSwapSpace=no"))

    told = project.run("oomaware", "doctor", ok=False)
    tried = project.run(*PROBE, ok=False)

    assert (told.code, tried.code) == (1, 1)
    assert "Accounting  none" in told.stdout
    assert "Warning: memory is not enforced on this cluster" in told.stdout
    assert "it held 400 MB for 3 s, and was not stopped" in tried.stdout
    assert "Warning: memory is not enforced where the probe ran" in tried.stdout


def test_a_probe_that_cannot_run_says_why_and_leaves_nothing(project):
    refused = project.run(*PROBE, "--partition", "typo", ok=False)
    project.wrap("sbatch", 'exec "$REAL" --hold "$@"')
    held = project.run(*PROBE, "--timeout", "2", ok=False)

    assert (refused.code, held.code) == (2, 2)
    assert "Invalid partition name" in refused.stderr
    assert "gave up after 2 s" in held.stderr and "JobHeldUser" in held.stderr
    assert not left_behind(project)


@pytest.mark.parametrize("slow", ["sbatch", "srun"])
def test_ctrl_c_leaves_nothing(project, slow):
    submit = '"$REAL" --hold "$@";' if slow == "sbatch" else ""
    project.wrap(slow, f"{submit} touch ~/reached; exec sleep 600")
    doctor = project.popen(*PROBE)
    wait_until((project.home / "reached").exists)

    doctor.interrupt()

    assert doctor.wait().code == 130
    assert [job.state for job in project.settled_jobs()] == ["CANCELLED"]
    assert not left_behind(project)


@pytest.mark.site(SITES["no-accounting"])
@pytest.mark.cgroups
def test_on_a_site_that_does_not_schedule_memory(project):
    project.cluster.reconfigure(slurm_conf=("SelectTypeParameters=CR_CPU", "DefMemPerCPU=0"))

    told = project.run("oomaware", "doctor", ok=False)
    tried = project.run(*PROBE, ok=False)

    assert (told.code, tried.code) == (1, 1)
    assert "memory is not a consumable resource" in told.stdout
    assert "was not stopped" in tried.stdout
