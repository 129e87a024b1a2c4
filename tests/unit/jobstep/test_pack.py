"""The companion as a plain process, so without SLURM or a cgroup."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from snakemake_executor_plugin_oomaware import jobstep
from snakemake_executor_plugin_oomaware.jobstep.spool import Spool, Ticket

# A time limit is whole minutes, so this companion's clock jumps once the file `late` exists.
COMPANION = f"""
import os, sys, time
sys.path.append({str(Path(jobstep.__file__).parents[1])!r})
real = time.time
time.time = lambda: real() + 1000 * os.path.exists("late")
from jobstep import companion
sys.exit(companion.main(sys.argv[1], "own", ""))
"""


def run_companion(spool, folder):
    return subprocess.run(
        [sys.executable, "-I", "-S", "-c", COMPANION, spool.folder],
        cwd=folder,
        env={**os.environ, "SLURM_JOB_ID": str(folder.stat().st_ino)},
        start_new_session=True,
        timeout=60,
        check=False,
    ).returncode


def test_an_attempt_with_the_allocations_ticket_leaves_its_limit_and_its_end_to_slurm(tmp_path):
    command = ["sh", "-c", "touch late; sleep 1; exit 3"]
    spool = Spool(str(tmp_path / "spool"))
    spool.issue("own", Ticket(command, str(tmp_path), {}, use_srun=False, runtime=1))

    assert run_companion(spool, tmp_path) == 1

    verdict = spool.verdict("own", 0)
    assert verdict.pulse.child and not (verdict.timed_out or verdict.conclusive)
    files = {path.name for path in Path(spool.folder).rglob("*") if path.is_file()}
    assert files == {"own.pulse", "own.0"}


def test_a_member_at_its_time_limit_leaves_no_process_of_its_step(tmp_path):
    """SLURM starts a step's processes, so they do not descend from the companion."""
    deaf = ["sh", "-c", "trap '' TERM; echo; exec sleep 600"]
    with subprocess.Popen(deaf, stdout=subprocess.PIPE) as step:
        try:
            step.stdout.readline()
            srun = f"""echo '{{"pid": {step.pid}}}' >>$2; touch late; sleep 600"""
            member = Ticket(["sh", "-c", srun, "sh"], str(tmp_path), {}, use_srun=False, runtime=1)
            spool = Spool(str(tmp_path / "spool"))
            spool.issue("own", Ticket([], "", {}, runtime=10, pack=True))
            spool.issue("slow", member)
            spool.issue("next", member._replace(expected_s=60))
            spool.add_to_pack("own", ["slow", "next"])

            run_companion(spool, tmp_path)

            assert spool.verdict("slow", 0).timed_out
            assert spool.unclaimed() == {"next"}
            assert step.poll() == -signal.SIGKILL
        finally:
            step.kill()
