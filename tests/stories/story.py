"""A workflow and what befalls its run, made up from a seed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from tests.stories.workflow import Edit, Job, Kind, Rule

PACK = "--oomaware-pack=60m"
NEVER = 1000  # more ends than any job has


@dataclass(frozen=True)
class Gap:
    """A time without Snakemake. The counts say how often each job has ended in this run."""

    before: Counter[Job]  # when Snakemake goes
    live: tuple[Job, ...]  # pending or running then
    after: Counter[Job]  # when the next Snakemake comes


@dataclass(frozen=True)
class Story:
    seed: int
    rules: tuple[Rule, ...]
    options: tuple[str, ...]  # the executor's
    again: bool  # the workflow has run before
    forced: bool  # and runs again because of --forceall, or else because the config has changed
    submit: bool  # gaps are hand-overs of `oomaware submit`, or else Snakemake is killed
    gaps: tuple[Gap, ...]
    edit: Edit | None  # made at the end of the last gap

    @property
    def jobs(self) -> list[Job]:
        return [job for rule in self.rules for job in rule.jobs]

    @property
    def is_one_run(self) -> bool:
        """After a kill, an edit or a failure makes the resumed run a second one."""
        return self.submit or not (self.edit or any(rule.fails != "never" for rule in self.rules))

    def __str__(self) -> str:
        return "\n".join(self._sentences())

    def _sentences(self) -> Iterator[str]:
        if self.again:
            yield "The workflow has run before" + ("." if self.forced else ", with another config.")
        command = "oomaware submit --" if self.submit else "snakemake"
        yield " ".join(["Start:", command, *self.options, *["--forceall"] * self.forced])
        earlier: Counter[Job] = Counter()
        for gap in self.gaps:
            yield f"These attempts end: {_names((gap.before - earlier).elements())}."
            event = "The controller hands over" if self.submit else "Snakemake is killed"
            yield f"{event}, while these are out: {_names(gap.live)}."
            yield f"These attempts end in the gap: {_names((gap.after - gap.before).elements())}."
            if self.edit and gap is self.gaps[-1]:
                forced = ", and adds --forcerun for it" if self.edit.what == "tool" else ""
                yield f"The user edits the {self.edit.what} of {self.edit.rule}{forced}."
            yield "The successor starts." if self.submit else "Resume with --rerun-incomplete."
            earlier = gap.after


def make_up(seed: int) -> Story:
    random = Random(seed)
    rules = _rules(random)
    options = tuple(option for option in ("--oomaware-direct", PACK) if random.random() < 0.35)
    again, submit = random.random() < 0.4, random.random() < 0.35
    gaps = tuple(_gaps(random, rules, submit=submit, packed=PACK in options))
    edit = _edit(random, rules, gaps[-1]) if not submit and random.random() < 0.7 else None
    # A resumed run reuses a temp() file that is still there, where a local run would make it again.
    parents = (job.rule.parent for job in gaps[-1].after - gaps[-1].before)
    if any(parent and parent.kind == "temp" for parent in parents):
        edit = None
    # Snakemake would not make a failed temp() file again while the files made from it are current.
    can_force = submit or all(rule.fails == "never" for rule in rules if rule.kind == "temp")
    forced = again and can_force and random.random() < 0.5
    return Story(seed, rules, options, again, forced, submit, gaps, edit)


def _rules(random: Random) -> tuple[Rule, ...]:
    """A tree of rules, parents first."""
    count = random.randint(2, 4)
    parents = [
        None,
        *(random.choice([n - 1, n - 1, random.randrange(n), None]) for n in range(1, count)),
    ]
    rules: list[Rule] = []
    for number, parent_number in enumerate(parents):
        parent = None if parent_number is None else rules[parent_number]
        is_leaf = number not in parents
        kinds: list[Kind] = ["no output"] if is_leaf else ["temp", "temp", "checkpoint", "local"]
        kind = random.choice([*kinds, "plain", "plain", "update"])
        per_sample = kind in ("plain", "temp", "update") and random.random() < 0.4
        rule = Rule(
            f"r{number}",
            parent,
            ("a", "b") if per_sample else (),
            kind,
            reads_sheet=random.random() < 0.4,
            run_block=random.random() < 0.3,
            on_hold=kind != "local" and random.random() < 0.25,
        )
        if parent and _can_group(parent, rule, rules) and random.random() < 0.5:
            parent = rules[-1] = replace(parent, group=parent.name)
            rule = replace(
                rule,
                parent=parent,
                group=parent.name,
                samples=parent.samples,
                on_hold=parent.on_hold,
            )
        elif random.random() < 0.12:
            rule = replace(rule, fails="once", retries=1)
        elif is_leaf and kind != "update" and random.random() < 0.2:
            # Not with update(): after that failure, Snakemake itself takes the file for new.
            rule = replace(rule, fails="always", retries=random.randint(0, 2))
        rules.append(rule)
    return tuple(rules)


def _can_group(parent: Rule, rule: Rule, rules: Sequence[Rule]) -> bool:
    is_free = parent is rules[-1] and not parent.group and parent.fails == "never"
    return is_free and {parent.kind, rule.kind} <= {"plain", "temp", "update"}


def _gaps(random: Random, rules: Sequence[Rule], *, submit: bool, packed: bool) -> Iterator[Gap]:
    """One or two gaps, each with at least one job out."""
    jobs = [job for rule in rules for job in rule.jobs]
    ends: Counter[Job] = Counter()

    def last_end(job: Job) -> int:
        """After how many attempts the job is over."""
        if job.rule.fails == "always" and not submit:
            return NEVER  # each resume tries it again
        return job.rule.retries + 1

    def roll(rolls: dict[str, float], job: Job) -> float:
        """A group's members share their fate, and so do jobs that may wait in one pack."""
        key = job.submitted_as.partition(".")[0] if packed else job.submitted_as
        return rolls.setdefault(key, random.random())

    for _ in range(random.choice([1, 1, 2])):
        live: list[Job] = []
        while not live:
            if all(ends[job] >= last_end(job) for job in jobs if job.rule.kind != "local"):
                return
            before, rolls = ends.copy(), {}
            for job in jobs:
                first = job if job.name == job.submitted_as else job.parents[0]  # of its group
                waits_for = first.parents
                if before[job] >= last_end(job) or any(before[p] < last_end(p) for p in waits_for):
                    continue
                if job.rule.kind == "local" or (roll(rolls, job) < 0.45 and last_end(job) < NEVER):
                    before[job] = last_end(job)
                    continue
                if submit and not packed:  # some of its attempts may have failed
                    before[job] = random.randrange(before[job], last_end(job))
                live.append(job)
        rolls = {}
        ends = before + Counter(job for job in live if roll(rolls, job) < 0.5)
        yield Gap(before, tuple(live), ends)


def _edit(random: Random, rules: Sequence[Rule], gap: Gap) -> Edit:
    """Mostly of a rule with a job that was out."""
    rule = random.choice(gap.live).rule if random.random() < 0.75 else random.choice(rules)
    choices = ["config", "code", "tool"]
    choices += ["sheet"] * 2 * rule.reads_sheet + ["constant"] * 3 * rule.run_block
    choices += ["input"] * (rule.parent is None)
    return Edit(random.choice(choices), rule.name)


def _names(jobs: Iterable[Job]) -> str:
    return ", ".join(job.name for job in jobs) or "none"
