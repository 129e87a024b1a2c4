"""Keeping from a rule that its job is a task of a job array."""

import os
from collections.abc import Mapping

_TASK_PROLOG = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hide_array.sh")


def can_hide(environ: Mapping[str, str]) -> bool:
    """False if the user has a task prolog of their own, or if ours can't be run."""
    return environ.get("SLURM_TASK_PROLOG", _TASK_PROLOG) == _TASK_PROLOG and os.access(
        _TASK_PROLOG, os.X_OK
    )


def hidden(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment without `SLURM_ARRAY_*`, which tools take as the piece to work on."""
    kept = {name: value for name, value in environ.items() if not name.startswith("SLURM_ARRAY_")}
    if "SLURM_ARRAY_TASK_ID" in environ and can_hide(environ):
        kept["SLURM_TASK_PROLOG"] = _TASK_PROLOG
    return kept
