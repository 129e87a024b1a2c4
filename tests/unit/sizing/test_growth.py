"""The table of next requests, row by row and as properties."""

from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause, Identity
from snakemake_executor_plugin_oomaware.model.cluster import Cluster
from snakemake_executor_plugin_oomaware.model.job import (
    MEMORY_FLOOR_MB,
    Declared,
    JobSpec,
    LaunchKind,
    OomOptions,
    Request,
    Retries,
)
from snakemake_executor_plugin_oomaware.site.placer import Placer
from snakemake_executor_plugin_oomaware.sizing.learning import Learner
from snakemake_executor_plugin_oomaware.sizing.planner import MAX_INTERRUPTIONS, Planner
from snakemake_executor_plugin_oomaware.sizing.plans import (
    Allocated,
    Ceiling,
    Plan,
    SizingOptions,
    Stop,
)
from snakemake_executor_plugin_oomaware.units import parse_size

OOM, TIMEOUT, FAILED = Cause.OOM, Cause.TIMEOUT, Cause.FAILED


@dataclass
class Job:
    """Each resource is a constant or a function of the attempt."""

    mem: object = 400
    runtime: object = 10
    threads: object = 1
    retries: Retries = field(default_factory=lambda: Retries(9, 9))
    per: str = "node"
    updates_in_place: bool = False
    follows_mem: bool = True
    definitions: dict = field(default_factory=dict)
    launch: LaunchKind = LaunchKind.SNAKEMAKE
    oom: OomOptions = field(default_factory=OomOptions)
    identity: Identity = field(default_factory=lambda: Identity("work"))

    reruns_freely = JobSpec.reruns_freely

    def ask(self, attempt):
        mem, runtime, threads = (
            value(attempt) if callable(value) else value
            for value in (self.mem, self.runtime, self.threads)
        )
        total = mem and mem * (threads if self.per == "cpu" else 1)
        request = Request(total, self.per, runtime, threads, cpus_per_task=threads)
        return Declared(request, self.oom, {"_cores": threads})

    @property
    def declared(self):
        return {attempt: self.at(attempt) or "not defined" for attempt in range(1, 40)}

    def at(self, attempt):
        try:
            return self.ask(attempt)
        except IndexError:
            return None


def sizer(learner=None, **rules):
    placer = Placer(Cluster())
    return Planner(SizingOptions(**rules), learner or Learner(), lambda _: placer)


def granted(plan, **more):
    return Allocated(plan.request.node_mem_mb or 500, plan.request.runtime or 60, **more)


def follow(job, causes, using=None, **rules):
    """The plans that these ends lead to, and the Stop if there is one."""
    using = using or sizer(**rules)
    steps = [using.first(job, 1)]
    for cause in causes:
        if isinstance(steps[-1], Plan):
            steps.append(using.after(job, steps[-1], cause, granted(steps[-1])))
    return steps


def requests(*args, **rules):
    return [
        (step.request.node_mem_mb, step.request.runtime) if isinstance(step, Plan) else "stop"
        for step in follow(*args, **rules)
    ]


def rising(step):
    return lambda attempt: attempt * step


def capped(max_mb):
    return {"mem_ceilings": (Ceiling(max_mb, "--oomaware-max-mem"),)}


@pytest.mark.parametrize(
    ("job", "causes", "rules", "expected"),
    [
        (Job(), [OOM, OOM], {}, [(400, 10), (800, 10), (1600, 10)]),
        (Job(), [TIMEOUT], {}, [(400, 10), (400, 20)]),
        (Job(), [OOM], {"growth": 1.1}, [(400, 10), (440, 10)]),
        (Job(), [OOM], {"growth": 1}, [(400, 10), "stop"]),
        (Job(threads=rising(1)), [OOM], {"growth": 1}, [(400, 10), (400, 10)]),
        (Job(mem=rising(400)), [OOM, OOM], {}, [(400, 10), (800, 10), (1200, 10)]),
        (
            Job(mem=None, runtime=None),
            [OOM, TIMEOUT],
            {},
            [(None, None), (1000, None), (1000, 120)],
        ),
        (Job(mem=200, threads=3, per="cpu"), [OOM], {}, [(600, 10), (1200, 10)]),
        (Job(mem=5), [OOM], {}, [(MEMORY_FLOOR_MB, 10), (2 * MEMORY_FLOOR_MB, 10)]),
        (
            Job(),
            [OOM, FAILED, TIMEOUT, FAILED],
            {},
            [(400, 10), *[(800, 10)] * 2, *[(800, 20)] * 2],
        ),
        (Job(), [Cause.GPU_OOM], {}, [(400, 10), (400, 10)]),
        (Job(), [Cause.CANCELLED], {}, [(400, 10), "stop"]),
        (Job(retries=Retries(1, 1)), [OOM, OOM], {}, [(400, 10), (800, 10), "stop"]),
        (Job(), [OOM, FAILED], {"retry_on": {OOM}}, [(400, 10), (800, 10), "stop"]),
        (Job(rising(400), rising(10)), [OOM], {}, [(400, 10), (800, 20)]),
        (
            Job(rising(400), rising(10)),
            [OOM, TIMEOUT],
            {"grow_by_cause": True},
            [(400, 10), (800, 10), (800, 30)],
        ),
        (
            Job(mem=lambda n: min(n * 400, 900)),
            [OOM] * 3,
            {},
            [(400, 10), (800, 10), (900, 10), "stop"],
        ),
        (
            Job(mem=lambda n: [400, 800, 800][n - 1], retries=Retries(2, 2)),
            [OOM] * 2,
            {},
            [(400, 10), (800, 10), "stop"],
        ),
        (Job(mem=lambda n: max(900, n * 400)), [OOM], {}, [(900, 10), (1800, 10)]),
        (
            Job(oom=OomOptions(max_mem_mb=500)),
            [OOM, OOM],
            capped(600),
            [(400, 10), (500, 10), "stop"],
        ),
        (
            Job(),
            [TIMEOUT] * 2,
            {"runtime_ceilings": (Ceiling(15, "x"),)},
            [(400, 10), (400, 15), "stop"],
        ),
    ],
)
def test_the_next_request(job, causes, rules, expected):
    assert requests(job, causes, **rules) == expected


def test_a_ceiling_bounds_growth_but_keeps_a_larger_first_request():
    small, ceiling, large = map(parse_size, ("128GiB", "244GiB", "400GiB"))

    assert requests(Job(small), [OOM], **capped(ceiling))[1] == (ceiling, 10)
    assert requests(Job(large), [FAILED, OOM], **capped(ceiling)) == [(large, 10)] * 2 + ["stop"]


def test_interruptions_are_free_but_bounded():
    *plans, stop = follow(
        Job(mem=rising(400), retries=Retries(0, 0)), [Cause.PREEMPTED, Cause.NODE_FAIL] * 9
    )

    assert [(plan.attempt, plan.request) for plan in plans] == [(1, plans[0].request)] * (
        MAX_INTERRUPTIONS + 1
    )
    assert isinstance(stop, Stop)


def test_a_job_that_updates_a_file_always_goes_back_through_snakemake():
    job = Job(mem=8000, updates_in_place=True)
    learner = Learner()
    learner.observe(
        AttemptRecord("run", job.identity, 1, Cause.SUCCESS, "", 8000, 8000, peak_mb=100)
    )

    plans = follow(job, [Cause.PREEMPTED], sizer(learner, learn="fit"))

    assert [(plan.attempt, plan.request.node_mem_mb) for plan in plans] == [(1, 8000), (2, 8000)]


def taught(*ends):
    learner = Learner()
    for sample, outcome, mem_mb, peak_mb in ends:
        job = Identity("work", {"sample": sample} if sample else {})
        learner.observe(
            AttemptRecord("run", job, 1, outcome, asked_mb=400, mem_mb=mem_mb, peak_mb=peak_mb)
        )
    return learner


def test_history_raises_a_first_request_only_up_to_the_ceilings():
    learner = taught(("", OOM, 3000, 3000))
    authors = Job(mem=lambda attempt: min(attempt * 400, 1000))

    assert sizer(learner).first(Job(), 1).request.node_mem_mb == 6000
    assert sizer(learner, **capped(5000)).first(Job(), 1).request.node_mem_mb == 5000
    assert sizer(learner).first(authors, 1).request.node_mem_mb == 1000
    assert sizer(learner, learn="off").first(Job(), 1).request.node_mem_mb == 400


def test_a_waiting_retry_is_not_raised_by_its_own_kill():
    using = sizer(taught(("", OOM, 400, 400)), growth=1.5)
    first = Plan(1, 1, Job().ask(1), Job().ask(1).request)

    retry = using.after(Job(), first, OOM, Allocated())

    assert retry.request.node_mem_mb == 600
    assert using.resize(Job(), retry) is None
    assert using.resize(Job(), first).request.node_mem_mb == 800


amounts = st.integers(1, 50_000)
snakefile_values = st.one_of(
    amounts,
    amounts.map(rising),
    st.tuples(amounts, amounts).map(lambda pair: lambda n: min(n * pair[0], pair[1])),
)
jobs = st.builds(
    Job,
    mem=snakefile_values,
    runtime=snakefile_values,
    threads=st.integers(1, 7),
    retries=st.builds(Retries.of, st.just([None]), st.integers(0, 6), st.integers(0, 6)),
    per=st.sampled_from(["node", "cpu"]),
)
failures = st.lists(st.sampled_from(sorted(set(Cause) - {Cause.SUCCESS})), max_size=10)
settings = st.fixed_dictionaries(
    {"growth": st.sampled_from([1, 1.25, 2, 3]), "grow_by_cause": st.booleans()}
)


def transitions(job, causes, **rules):
    steps = follow(job, causes, **rules)
    pairs = zip(steps, causes, steps[1:], strict=False)
    return [(before, cause, after) for before, cause, after in pairs if isinstance(after, Plan)]


@given(jobs, failures, settings, amounts)
def test_what_ran_out_grows_and_never_past_the_ceiling(job, causes, rules, ceiling):
    for before, cause, after in transitions(job, causes, **rules, **capped(ceiling)):
        old, new = before.request, after.request
        assert new.node_mem_mb <= max(ceiling, old.node_mem_mb)
        assert cause != OOM or new.node_mem_mb > old.node_mem_mb
        assert cause != TIMEOUT or new.runtime > old.runtime


@given(jobs, failures, settings)
def test_nothing_shrinks_and_only_real_failures_use_retries(job, causes, rules):
    for before, cause, after in transitions(job, causes, **rules):
        free = cause in (Cause.PREEMPTED, Cause.NODE_FAIL)
        assert after.attempt == before.attempt + (not free) <= job.retries.after_oom + 1
        assert after.request.node_mem_mb >= before.request.node_mem_mb
        assert after.request.runtime >= before.request.runtime
        assert not free or after.request == before.request


@given(jobs, failures)
def test_by_cause_only_what_ran_out_changes(job, causes):
    for before, cause, after in transitions(job, causes, grow_by_cause=True):
        assert cause != OOM or after.request.runtime == before.request.runtime
        assert cause != TIMEOUT or after.request.node_mem_mb == before.request.node_mem_mb


@given(st.integers(10, 300), st.lists(st.sampled_from([OOM, FAILED, TIMEOUT]), min_size=4))
def test_fit_reaches_the_snakefiles_size_before_it_uses_a_retry(peak_mb, causes):
    job = Job(mem=8000, retries=Retries(0, 0))
    learner = Learner()
    seen = AttemptRecord(
        "run", job.identity, 1, Cause.SUCCESS, asked_mb=8000, mem_mb=8000, peak_mb=peak_mb
    )
    learner.observe(seen)
    using = sizer(learner, learn="fit")
    plans = [using.first(job, 1)]
    for cause in causes:
        mem_mb = plans[-1].request.node_mem_mb
        learner.observe(replace(seen, outcome=cause, mem_mb=mem_mb, peak_mb=mem_mb))
        if isinstance(step := using.after(job, plans[-1], cause, Allocated()), Stop):
            break
        plans.append(step)

    assert MEMORY_FLOOR_MB <= plans[0].request.node_mem_mb < 8000 <= plans[-1].request.node_mem_mb
    assert {plan.attempt for plan in plans} == {1}
