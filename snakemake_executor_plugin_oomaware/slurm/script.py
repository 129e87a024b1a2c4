"""The batch script, which starts the companion."""

import shlex
from collections.abc import Sequence

from ..jobstep.allocation import for_env
from ..jobstep.steps import SLURMD_SPOOL
from .sbatch import Submission

# Where /bin/sh is dash, it drops the functions that bash exports, such as `module`. They are still
# in its /proc entry. This prints each as a quoted word, to be given to `env`.
_FUNCTIONS = (
    r"""LC_ALL=C sed -zn "/^BASH_FUNC_/{s/'/'\\\\''/g;s/.*/'&' /p}" /proc/$$/environ"""
    r" 2>/dev/null | tr -d '\000'"
)
# The shell stays, to pass signals on and to start a second companion if the first is killed.
_SCRIPT = """\
#!/bin/sh
set -- {tokens}
{pick_token}set -- {companion} companion {spool} "$1" {staged_log}
export {slurmd_spool}="${{0%/*/*}}"
functions=$({functions})
[ -z "$functions" ] || eval "set -- /usr/bin/env $functions"' "$@"'
"$@" &
companion=$!
for signal in TERM INT HUP USR1 USR2; do
    trap "again=yes; kill -$signal $companion 2>/dev/null" $signal
done
while again=; wait $companion; status=$?; [ "$again" ]; do :; done
[ $status -le 128 ] || exec "$@" resume
exit $status
"""
# The spare task does nothing. Nor does a real one that has got the array's id in the spare's place.
_IN_ARRAY = """\
shift $SLURM_ARRAY_TASK_ID
[ $# -gt 0 ] && [ "$SLURM_JOB_ID" != "$SLURM_ARRAY_JOB_ID" ] || {{ rm -f -- {log}; exit 0; }}
"""


def script(submission: Submission, companion: Sequence[str], spool: str) -> str:
    array = len(submission.tokens) > 1
    task = "$SLURM_ARRAY_TASK_ID" if array else "0"
    staged_log = f"{shlex.quote(submission.log)}.{task}" if submission.staged else "''"
    return _SCRIPT.format(
        tokens=" ".join(submission.tokens),
        pick_token=_IN_ARRAY.format(log=staged_log) if array else "",
        companion=shlex.join(for_env(companion)),
        slurmd_spool=SLURMD_SPOOL,
        functions=_FUNCTIONS,
        spool=shlex.quote(spool),
        staged_log=staged_log,
    )
