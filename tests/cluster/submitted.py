"""A workflow under `oomaware submit`, as a test steers and watches it."""

import re

from tests.cluster.gates import QUICK
from tests.lab import wait_until

SMALL = ("--default-resources", "mem_mb=200", "--jobs=8", *QUICK)


class Submitted:
    def __init__(self, project, *snakemake, options=(), venv=None):
        self.project = project
        submit = ("oomaware", "submit", "--mem=500", *options, "--", *snakemake, *SMALL)
        said = project.run(*submit, venv=venv)
        self.path = project.path / re.search(r"Its log: (.*)", said.stdout)[1]

    @property
    def log(self):
        return self.path.read_text() if self.path.exists() else ""

    def await_log(self, text, count=1):
        try:
            wait_until(lambda: self.log.count(text) >= count, 240, text)
        except BaseException:
            print(self.log)
            raise

    def controller(self, number):
        self.await_log(f"Controller {number} (job")
        return re.search(rf"Controller {number} \(job (\d+)\)", self.log)[1]

    def hand_over(self, number):
        self.project.run("scancel", "--batch", "--signal=USR1", self.controller(number))

    def pause_after(self, number):
        """Hand over to a successor that is on hold, and return its id."""
        self.await_log("queued its successor", number)
        successor = re.findall(r"its successor, job (\d+)", self.log)[-1]
        self.project.run("scontrol", "uhold", successor)
        self.hand_over(number)
        self.await_log("hands over", number)
        return successor

    def await_end(self):
        self.await_log("is the last.")
        return self.project.settled_jobs()
