"""What jobs inherit, when Snakemake itself runs in a job."""

import os

from snakemake_executor_plugin_oomaware.slurm.environment import (
    copy_for_controller,
    in_controller,
    not_passed_on,
    without_enclosing_job,
)

USER = {
    "PATH": "/bin",
    "HOSTNAME": "login",
    "SLURM_HINT": "nomultithread",
    "BASH_FUNC_module%%": "() { :; }",
    "ODD": os.fsdecode(b"\xff\n"),
}
JOB = {"SLURM_JOB_ID": "1", "HOSTNAME": "n1", "TMPDIR": "/scratch/1", "CUDA_VISIBLE_DEVICES": ""}


def controller(submitters):
    """The batch script's shell drops exported functions."""
    sent = without_enclosing_job(submitters) | copy_for_controller(submitters)
    return in_controller({n: value for n, value in sent.items() if n.isidentifier()} | JOB)


def test_an_enclosing_jobs_variables_are_dropped_but_not_the_users_settings():
    kept = {"SLURM_CONF": "/x", "SBATCH_ACCOUNT": "lab", "PMIX_MCA_gds": "hash"}
    job = {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_CPU": "9", "SRUN_CPUS_PER_TASK": "1"}
    mpi = {"SLURM_MPI_TYPE": "pmix"}

    assert without_enclosing_job(kept | job | mpi | {"PMIX_RANK": "0"}) == kept | mpi
    assert without_enclosing_job(kept | job | {"SLURM_MPI_TYPE": "none"}) == kept


def test_local_rules_see_the_controllers_job_and_other_jobs_only_the_users_variables():
    third = controller(controller(controller(USER)))

    assert (USER | JOB).items() <= third.items()
    assert without_enclosing_job(third) == USER


def test_what_the_snakefile_sets_in_a_controller_is_passed_on():
    changes = {"TMPDIR": "/big", "SRUN_CPUS_PER_TASK": "2"}

    assert without_enclosing_job(controller(USER) | changes) == USER | changes


def test_the_users_tmpdir_and_cluster_reach_each_controllers_snakemake():
    own = {"TMPDIR": "/mine", "SLURM_CLUSTERS": "north"}

    assert own.items() <= controller(controller(USER | own)).items()


def test_a_large_environment_fits_in_variables_that_linux_allows():
    user = USER | {f"LARGE{n}": os.urandom(50_000).hex() for n in range(4)}

    assert max(map(len, copy_for_controller(user).values())) < 1 << 17
    assert without_enclosing_job(controller(user)) == user


def test_which_variables_would_not_reach_a_job():
    environ = dict.fromkeys(["SLURM_NTASKS", "SLURM_MEM_PER_CPU", "SLURM_HINT", "PATH"], "1")

    assert not_passed_on(environ, environ) == ["SLURM_MEM_PER_CPU", "SLURM_NTASKS"]
