"""The environment that sbatch passes on to jobs: the user's, even if Snakemake runs in a job.

A controller of `oomaware submit` is sent a copy of the user's variables, so it knows exactly what
its own job has changed. The copy travels in the environment, as it may hold secrets.
"""

import base64
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Mapping

_Environ = Mapping[str, str]

_COPY_PREFIX = "OOMAWARE_USER_ENV_"  # followed by the number of the part
_PART_LENGTH = 100_000  # Linux allows a variable 128 KiB
# Holds JSON: for each changed variable, the user's value and the controller job's. Null is unset.
_CHANGES_VARIABLE = "OOMAWARE_JOB_CHANGES"

# These say how to reach the cluster from this host.
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
# The prefixes of the variables that SLURM sets inside a job.
_JOB_VARIABLE = re.compile(r"SLURMD?_|SRUN_|PMIX?_")
# Among those, what users and modules set. `SLURM_MPI_TYPE=none` is what a plain srun leaves.
_USER_SETTING = re.compile(r"PMIX_MCA_|SLURM_MPI_TYPE=(?!none$)|SLURM_PMIX_(DIRECT|FENCE|TIMEOUT)")
# sbatch would obey these against the executor's own choices. SLURM_CLUSTERS becomes a flag.
_OVERRULING = (
    *("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_INPUT", "SBATCH_CLUSTERS"),
    *("SLURM_CLUSTERS", "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"),
)
_SET_BY_SBATCH = re.compile(
    r"SLURM_(JOB|ARRAY|SUBMIT|NTASKS|NPROCS|NNODES|NODE|TASKS?_|CPUS_|TRES_|GPUS|DISTRIBUTION)"
)
# A controller's Snakemake gets these from the user, if the user has them.
_USERS_OWN = ("TMPDIR", "SBATCH_CLUSTERS", "SLURM_CLUSTERS")


def without_enclosing_job(environ: _Environ) -> dict[str, str]:
    """The environment, less what an enclosing SLURM job put there or sbatch must not obey."""
    return {
        name: value for name, value in _user_environment(environ).items() if name not in _OVERRULING
    }


def not_passed_on(environ: _Environ, names: Iterable[str]) -> list[str]:
    """Those of `names` whose value in `environ` a submitted job may not inherit."""
    kept = without_enclosing_job(environ)
    return sorted(name for name in names if name not in kept or _SET_BY_SBATCH.match(name))


def copy_for_controller(environ: _Environ) -> dict[str, str]:
    """The variables that carry the user's environment to a controller job."""
    text = base64.b64encode(zlib.compress(json.dumps(_user_environment(environ)).encode())).decode()
    starts = range(0, len(text), _PART_LENGTH)
    return {
        f"{_COPY_PREFIX}{n}": text[start : start + _PART_LENGTH] for n, start in enumerate(starts)
    }


def in_controller(environ: _Environ) -> dict[str, str]:
    """The environment for a controller and its Snakemake, given that of their SLURM job.

    Local rules see that job's variables, such as its scratch folder. The result also notes what the
    job changed, so that submitted jobs get the user's values.
    """
    names = itertools.takewhile(
        environ.__contains__, (f"{_COPY_PREFIX}{n}" for n in itertools.count())
    )
    if not (text := "".join(environ[name] for name in names)):
        return dict(environ)
    user = json.loads(zlib.decompress(base64.b64decode(text)))
    own = {name: value for name, value in environ.items() if not name.startswith(_COPY_PREFIX)}
    # Where /bin/sh is dash, it drops odd names, as those of the functions that bash exports.
    own |= {name: user[name] for name in user if name in _USERS_OWN or not name.isidentifier()}
    changed = (name for name in {*user, *own} - {*_CONNECTION} if user.get(name) != own.get(name))
    return {
        **own,
        _CHANGES_VARIABLE: json.dumps({name: (user.get(name), own.get(name)) for name in changed}),
    }


def _user_environment(environ: _Environ) -> dict[str, str]:
    """Undo what an enclosing job has changed: exactly in a controller, and elsewhere by name."""
    restored: dict[str, str | None] = dict(environ)
    for name, (users, jobs) in json.loads(restored.pop(_CHANGES_VARIABLE, None) or "{}").items():
        if restored.get(name) == jobs:  # or else the Snakefile has set it since
            restored[name] = users
    in_a_job = restored.get("SLURM_JOB_ID") is not None
    return {
        name: value
        for name, value in restored.items()
        if value is not None and not (in_a_job and _describes_the_job(name, value))
    }


def _describes_the_job(name: str, value: str) -> bool:
    is_users = name in (*_CONNECTION, *_USERS_OWN) or _USER_SETTING.match(f"{name}={value}")
    return bool(_JOB_VARIABLE.match(name)) and not is_users
