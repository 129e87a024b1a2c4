"""Packs that wait for their next job however slow the machine is."""

_COMPANION = """
    import os, sys
    sys.path.append(os.path.dirname(os.path.dirname(sys.argv[1])))
    from jobstep import companion
    companion._LINGER_S = 600
    sys.exit(companion.main(*sys.argv[3:]))
"""


def keep_packs_waiting(project):
    """An idle pack then ends only with the run."""
    project.write("patient.py", _COMPANION)
    project.wrap("sbatch", f"""sed 's| -I -S | -I -S {project.path}/patient.py |' | $REAL "$@" """)
