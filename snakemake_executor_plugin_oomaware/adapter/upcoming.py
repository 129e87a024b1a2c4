"""The jobs that a run would start, before any of them is ready."""

import os
from collections.abc import Iterator
from typing import Any

from . import compat


class Upcoming:
    def __init__(self, workflow: Any) -> None:
        self._dag = workflow.dag
        order = {rule.name: place for place, rule in enumerate(workflow.rules)}
        jobs = (job for job in self._dag.needrun_jobs() if not job.rule.norun)
        self._jobs = sorted(jobs, key=lambda job: (order[job.rule.name], job.jobid))
        self.local_count = sum(job.is_local for job in self._jobs)
        self.checkpoints = sorted({job.rule.name for job in self._jobs if job.is_checkpoint})

    def remote(self) -> Iterator[Any]:
        """Each job or group that would be submitted, in the Snakefile's order."""
        jobs = (self._dag.get_job_group(job) or job for job in self._jobs if not job.is_local)
        for job in dict.fromkeys(jobs):
            if job.is_group():
                job.finalize()
            yield job

    def lacks_input(self, job: Any) -> bool:
        return not all(map(os.path.exists, job.input))

    def unknown_resources(self, job: Any) -> set[str]:
        """Those that wait for an input that does not exist yet, but for disk space."""
        return {
            name
            for member in compat.members_of(job)
            for name in {*member.resources.keys()} - compat.known(member.resources).keys()
            if not name.startswith(("disk", "tmpdir", "update_file_"))
        }
