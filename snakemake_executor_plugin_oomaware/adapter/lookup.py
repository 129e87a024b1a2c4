"""Which of a workflow's jobs a benchmark file or a SLURM comment of an earlier run belongs to."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake.io import apply_wildcards, glob_wildcards

from ..model.attempts import Identity
from ..model.job import JobSpec
from ..policy import job_names
from .job import JobView, look_at


class JobLookup:
    """The identities have no code digest: nothing says which code ran then."""

    def __init__(self, workflow: Any) -> None:
        self._rules = {rule.name: rule for rule in workflow.rules}
        self._jobs = list(workflow.dag.jobs)

    def benchmarks(self) -> Iterator[tuple[Path, Identity]]:
        """Those of the DAG's jobs, then other files that fit the pattern of exactly one rule."""
        jobs = {str(job.benchmark): job for job in self._jobs if job.benchmark}
        for path, job in jobs.items():
            if os.path.isfile(path):
                yield Path(path), _identity(job)
        others = defaultdict(list)
        for rule in self._rules.values():
            for path, wildcards in _files_like(rule.benchmark):
                others[path].append(Identity(rule.name, wildcards))
        for path, owners in sorted(others.items()):
            if path not in jobs and len(owners) == 1 and os.path.isfile(path):
                yield Path(path), owners[0]

    def by_comment(self, comment: str, array_task: str = "") -> Identity | None:
        """None if it names no rule. A job that can't be told apart gets wildcards of its own.

        All tasks of an array have the first one's comment, so they go by their SLURM id.
        """
        rule, values = next(
            (each for each in _readings(comment) if each[0] in self._rules), ("", "")
        )
        if not rule:
            return None
        if array_task:
            return Identity(rule, {"array_task": array_task})
        jobs = self._by_comment.get(comment, ())
        if len(jobs) == 1:
            return _identity(jobs[0])
        names = list(self._rules[rule].wildcard_names)
        name = names[0] if len(names) == 1 else "wildcards"
        return Identity(rule, {name: values} if values else {})

    def spec(self, rule: str) -> JobSpec | None:
        """One of the rule's jobs. None if the DAG has none, or its params need a missing input."""
        try:
            job = next(job for job in self._jobs if job.rule.name == rule)
            return JobView(job, lambda request: request, will_run=False).spec
        except Exception:  # also from the Snakefile's own code
            return None

    @cached_property
    def _by_comment(self) -> dict[str, list[Any]]:
        jobs = defaultdict(list)
        for job in self._jobs:
            jobs[job_names.comment(Identity(job.rule.name, _wildcards(job)))].append(job)
        return jobs


def _readings(comment: str) -> Iterator[tuple[str, str]]:
    """Each rule that a comment may name, the longest first, with the joined wildcard values."""
    text = rule = comment.removeprefix("rule_") if comment.startswith("rule_") else ""
    while rule:
        yield rule, text.removeprefix(rule).removeprefix("_wildcards_")
        rule = rule.rpartition("_wildcards_")[0]


def _identity(job: Any) -> Identity:
    return Identity(job.rule.name, _wildcards(job), input_mb=look_at(job.input)[1])


def _wildcards(job: Any) -> dict[str, str]:
    return {name: str(value) for name, value in job.wildcards.items()}


def _files_like(pattern: Any) -> Iterator[tuple[str, dict[str, str]]]:
    """A value with a slash would reach into the folders of other rules."""
    if not isinstance(pattern, str) or not pattern or callable(pattern):
        return
    found = glob_wildcards(str(pattern))._asdict()
    for values in zip(*found.values(), strict=True) if found else [()]:
        if not any("/" in value for value in values):
            wildcards = dict(zip(found, values, strict=True))
            yield str(apply_wildcards(str(pattern), wildcards)), wildcards
