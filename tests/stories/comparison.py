"""Plays a story in both ways, and says how the ends differ."""

import difflib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from tests.lab import Cluster
from tests.stories import workflow
from tests.stories.player import End, KillPlayer, LocalPlayer, SubmitPlayer
from tests.stories.story import Story


def fault(cluster: Cluster, story: Story) -> str:
    """All that is needed to understand a difference; empty if there is none."""
    with closing(LocalPlayer(cluster, story)) as local:
        expected = list(facts(story, local.play()))
    with closing((SubmitPlayer if story.submit else KillPlayer)(cluster, story)) as slurm:
        try:
            found = list(facts(story, slurm.play()))
            diff = difflib.unified_diff(expected, found, "local", "SLURM", n=0, lineterm="")
            difference = "\n".join(line for line in diff if not line.startswith("@@"))
        except (AssertionError, TimeoutError) as error:
            difference = f"The story could not be played to its end: {error}"
        if not difference:
            return ""
        parts = {
            "Snakemake's output": slurm.log() + slurm.project.job_logs(),
            "Events": "\n".join(" ".join(event) for event in slurm.events()),
            "Snakefile": workflow.files(story.rules)["Snakefile"],
            "Story": str(story),
            "Difference": difference,
        }
    return "\n".join(f"===== Seed {story.seed}: {title}\n{text}" for title, text in parts.items())


def facts(story: Story, end: End) -> Iterator[str]:
    """What must be the same at both ends, one fact in a line."""
    yield f"exit code {end.code}"
    for name, text in end.files.items():
        yield f"out/{name} holds {text!r}"
    yield from _side_effects(story, end)
    yield f"a dry run wants {end.wanted}"
    yield f"a new config would redo {end.remembered}"


def _side_effects(story: Story, end: End) -> list[str]:
    counted = {"succeeded", "failed"}
    if not story.edit:  # after an edit, a job may be cancelled on its way
        counted.add("began")
    if story.submit:  # after a kill, the resume is a second command with handlers of its own
        counted.add("handled")
    counts = Counter(
        (event.name, event.what, event.result) for event in end.events if event.what in counted
    )
    # A second local run repeats a job without outputs, which a resumed run may spare.
    uncounted = {job.name for job in story.jobs if job.rule.kind == "no output"}
    return sorted(
        f"{name} {what} {result}"
        + (f", {count} times" if story.is_one_run or name not in uncounted else "")
        for (name, what, result), count in counts.items()
    )
