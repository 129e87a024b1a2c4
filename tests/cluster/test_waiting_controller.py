"""A chain of controllers outwaits a limit that keeps its jobs from being submitted."""

from snakemake_executor_plugin_oomaware.engine.controller import MAX_IDLE
from tests.cluster.submitted import Submitted

LIMITED = """
    case "$*" in *--job-name=work*) [ -e go ] || {
        echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2
        echo 'sbatch: error: Batch job submission failed: Job violates accounting/QOS policy' >&2
        exit 1
    };; esac
    exec $REAL "$@"
"""


def test_jobs_behind_a_submit_limit_are_waiting_too(project):
    project.snakefile("rule work:\n    output: 'out'\n    shell: 'touch out'")
    project.wrap("sbatch", LIMITED)
    run = Submitted(project)

    for number in range(1, MAX_IDLE + 2):
        run.await_log("Waiting to submit more jobs", number)
        run.hand_over(number)
    run.controller(MAX_IDLE + 2)
    project.write("go", "")
    run.await_end()

    assert "Snakemake exited with code 0" in run.log
    assert project.exists("out")
