"""What SLURM's variables say of a job, and what srun is shown of them."""

import shutil
import subprocess

import pytest

from snakemake_executor_plugin_oomaware.jobstep import job_variables
from snakemake_executor_plugin_oomaware.jobstep.spool import Ticket


def slurm(**variables):
    return {f"SLURM_{name}": str(value) for name, value in {"JOB_ID": 9, **variables}.items()}


@pytest.mark.parametrize(
    ("variables", "mem_per", "granted", "requested"),
    [
        ({"MEM_PER_NODE": 400}, "node", 400, 400),
        ({"MEM_PER_NODE": 900}, "node", 900, 900),  # raised while it was pending
        ({"MEM_PER_CPU": 400, "CPUS_ON_NODE": 3}, "cpu", 1200, 400),
        ({"MEM_PER_CPU": 200, "CPUS_ON_NODE": 2}, "cpu", 400, 400),  # split by MaxMemPerCPU
        ({"MEM_PER_GPU": 400, "GPUS_ON_NODE": 2}, "gpu", 800, 400),
        ({}, "node", None, 400),
    ],
)
def test_the_memory_of_a_job_that_asked_for_400(variables, mem_per, granted, requested):
    pulse = job_variables.describe(slurm(**variables), Ticket([], "", {}, 400, mem_per))
    assert (pulse.mem_mb, pulse.request_mb) == (granted, requested)


def test_an_array_task_has_two_names():
    environ = slurm(ARRAY_JOB_ID=7, ARRAY_TASK_ID=0, RESTART_COUNT=2)
    pulse = job_variables.describe(environ, Ticket([], "", {}))
    assert (pulse.slurm_id, pulse.raw_id, pulse.restart) == ("7_0", "9", 2)


def test_what_would_shape_the_step_reaches_the_tool_but_not_srun():
    environ = slurm(NTASKS=4, CPUS_PER_TASK=2, CONF="/etc/x") | {"SRUN_ERROR": "e", "PATH": "/bin"}

    argv, seen_by_srun = job_variables.as_step(["tool", "a b"], environ, "n1")

    assert argv[-2:] == ["tool", "a b"] and seen_by_srun["SLURM_CONF"] == "/etc/x"
    assert not seen_by_srun.keys() & {"SLURM_NTASKS", "SLURM_CPUS_PER_TASK", "SRUN_ERROR"}

    in_step = seen_by_srun | slurm(NTASKS=1, STEP_ID=0, MPI_TYPE="none")
    job_variables.hide_step(in_step)

    assert in_step == job_variables.for_own_steps(environ)


@pytest.mark.parametrize("sign", ["=", ":"])  # read from source: 23.11 writes a colon
def test_a_rules_own_srun_sees_one_cpu_count(sign):
    environ = slurm(CPUS_PER_TASK=4, TRES_PER_TASK=f"cpu{sign}2,gres/gpu{sign}1")

    kept = job_variables.for_own_steps(environ)

    assert kept["SRUN_CPUS_PER_TASK"] == "4"
    assert kept["SLURM_TRES_PER_TASK"] == f"cpu{sign}4,gres/gpu{sign}1"


def test_env_runs_a_program_with_an_equals_sign_in_its_path(tmp_path):
    (tmp_path / "a=b").symlink_to(shutil.which("sh"))
    command = job_variables.for_env([str(tmp_path / "a=b"), "-c", "echo ran"])

    assert subprocess.check_output(["env", *command], text=True) == "ran\n"


@pytest.mark.parametrize(
    ("tmpdir", "mounted", "own"),
    [
        ("/scratch/123/", "/", "/scratch/123"),
        ("/local/slurm_123.0/tmp", "/", "/local/slurm_123.0/tmp"),
        ("/tmp/job123", "/", "/tmp/job123"),
        ("", "/containers/123/.123/_tmp", "/tmp"),
        ("", "/", None),
        ("/scratch/u123/1234", "/", None),
        ("/scratch/shared", "/containers/123/.123/_tmp", None),
    ],
)
def test_a_tmpdir_is_the_jobs_own_if_it_is_named_after_the_job(tmpdir, mounted, own):
    """The path of job_container/tmpfs is read from source: the lab can't run that plugin."""
    mounts = f"21 1 8:1 / / rw - ext4 /dev/sda1 rw\n123 21 8:2 {mounted} /tmp rw - xfs /dev/sdb rw"
    assert job_variables.own_tmpdir({**slurm(JOB_ID=123), "TMPDIR": tmpdir}, mounts) == own
