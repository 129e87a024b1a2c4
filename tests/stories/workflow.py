"""A small workflow, and its files after some edits."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["plain", "temp", "update", "checkpoint", "local", "no output"]
Fails = Literal["never", "once", "always"]


class Edit(NamedTuple):
    """With "tool", a program that Snakemake knows nothing of is mended, and the rule is forced."""

    what: Literal["config", "sheet", "constant", "code", "input", "tool"]
    rule: str


@dataclass(frozen=True)
class Rule:
    name: str
    parent: "Rule | None"  # makes its inputs
    samples: tuple[str, ...] = ()  # it has a job for each, or else a single job
    kind: Kind = "plain"
    fails: Fails = "never"
    retries: int = 0
    reads_sheet: bool = False
    run_block: bool = False
    on_hold: bool = False  # its jobs are pending until the player releases them
    group: str = ""  # the name of the group's first rule

    @property
    def jobs(self) -> list["Job"]:
        return [Job(self, sample) for sample in self.samples or ("",)]


@dataclass(frozen=True)
class Job:
    rule: Rule
    sample: str

    @property
    def name(self) -> str:
        return f"{self.rule.name}.{self.sample}".rstrip(".")

    @property
    def submitted_as(self) -> str:
        """Its own name, or its group's."""
        return f"{self.rule.group}.{self.sample}".rstrip(".") if self.rule.group else self.name

    @property
    def parents(self) -> list["Job"]:
        jobs = self.rule.parent.jobs if self.rule.parent else []
        return [job for job in jobs if "" in (job.sample, self.sample) or job.sample == self.sample]


_HEAD = """\
configfile: "config.yaml"
SHEET = dict(line.split() for line in open("sheet.tsv"))
onstart: shell("echo handled onstart - >>$STORY/events")
onsuccess: shell("echo handled onsuccess - >>$STORY/events")
onerror: shell("echo handled onerror - >>$STORY/events")
"""


def files(rules: Sequence[Rule], edits: Collection[Edit] = ()) -> dict[str, str]:
    """The text of each file that the user writes, by name."""
    config = {rule.name: _version("config", rule, edits) for rule in rules}
    edited = {edit.what for edit in edits}
    return {
        "Snakefile": _snakefile(rules, edits),
        "job.sh": Path(__file__).with_name("job.sh").read_text(),
        "config.yaml": json.dumps(config),
        "sheet.tsv": "tumour B\nnormal A\n" if "sheet" in edited else "tumour A\nnormal B\n",
        "source": "new" if "input" in edited else "old",
        **{f"tools/{rule.name}": _version("tool", rule, edits) for rule in rules},
    }


def targets(rules: Sequence[Rule]) -> list[str]:
    return ["all", *(rule.name for rule in rules if rule.kind == "no output")]


def _version(what: str, rule: Rule, edits: Collection[Edit]) -> str:
    return "new" if (what, rule.name) in edits else "old"


def _snakefile(rules: Sequence[Rule], edits: Collection[Edit]) -> str:
    kept = [rule for rule in rules if rule.kind not in ("temp", "no output")]
    wanted = "".join(f"        {_outputs(rule, rule.jobs)},\n" for rule in kept)
    return "\n".join([_HEAD, f"rule all:\n    input:\n{wanted}", *(_rule(r, edits) for r in rules)])


def _outputs(rule: Rule, jobs: Sequence[Job]) -> str:
    """An input for these jobs' outputs. A checkpoint hides its children until it has run."""
    paths = [f"out/{job.name}" for job in jobs]
    if rule.parent and rule.parent.kind == "checkpoint":
        paths_of_sample = f"[path.format(**w) for path in {paths}]"
        return f"lambda w: checkpoints.{rule.parent.name}.get() and {paths_of_sample}"
    return str(paths)


def _rule(rule: Rule, edits: Collection[Edit]) -> str:
    job = Job(rule, "{s}" if rule.samples else "")
    parent, output = rule.parent, f'"out/{job.name}"'
    if not parent:
        inputs = '"source"'
    elif parent.samples and rule.samples:
        inputs = _outputs(parent, [Job(parent, "{s}")])
    else:
        inputs = _outputs(parent, parent.jobs)
    pair = "f\"--tumour {SHEET['tumour']} --normal {SHEET['normal']}\""
    # Rules share packs, but for those on hold: the player releases each rule by itself.
    hold = f', slurm_extra="--hold --nice={(rule.group or rule.name)[1:]}"'
    lines = [
        f"input: {inputs}",
        f'params: value=config["{rule.name}"]' + (f", pair={pair}" if rule.reads_sheet else ""),
        "resources: mem_mb=400, runtime=20" + hold * rule.on_hold,
    ]
    if rule.kind in ("temp", "update"):
        lines.insert(1, f"output: {rule.kind}({output})")
    elif rule.kind != "no output":
        lines.insert(1, f"output: {output}")
    if rule.kind == "local":
        lines.append("localrule: True")
    if rule.group:
        lines.append(f'group: "{job.submitted_as}"')
    if rule.retries:
        lines.append(f"retries: {rule.retries}")

    name = job.name.replace("{s}", "{wildcards.s}")
    target = "/dev/null" if rule.kind == "no output" else "{output}"
    words = f"{{params}} code={_version('code', rule, edits)}"
    constant = ""
    if rule.run_block:
        constant = f'{rule.name.upper()} = "{_version("constant", rule, edits)}"\n'
        words += f" constant={{{rule.name.upper()}}}"
    command = f"\"sh job.sh {name} {rule.fails} {target} '{words}' {{input}}\""
    lines.append(f"run:\n        shell({command})" if rule.run_block else f"shell: {command}")
    keyword = "checkpoint" if rule.kind == "checkpoint" else "rule"
    return f"{constant}{keyword} {rule.name}:\n" + "".join(f"    {line}\n" for line in lines)
