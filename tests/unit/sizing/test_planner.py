"""Whole runs against a pretended site: what the planner learns, resizes and takes back."""

from dataclasses import dataclass, field, replace

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause, Identity
from snakemake_executor_plugin_oomaware.model.cluster import Cluster
from snakemake_executor_plugin_oomaware.model.job import (
    Declared,
    JobSpec,
    LaunchKind,
    Request,
    Retries,
)
from snakemake_executor_plugin_oomaware.site.placer import Placer
from snakemake_executor_plugin_oomaware.sizing.learning import Learner
from snakemake_executor_plugin_oomaware.sizing.planner import Planner
from snakemake_executor_plugin_oomaware.sizing.plans import (
    Allocated,
    Ceiling,
    Plan,
    SizingOptions,
    Stop,
)
from snakemake_executor_plugin_oomaware.sizing.resizing import Scouts
from snakemake_executor_plugin_oomaware.store.history import decode_record, encode_record

NOW = 1_800_000_000.0
DEFAULT_MINUTES = 240


def rising(step):
    return lambda attempt: attempt * step


def job(sample=0, mem=400, runtime=600, threads=1, heap=0, per="node", retries=3, **more):
    """Each resource is a constant or a function of the attempt."""

    def declared(attempt):
        mb, minutes, cpus, own = (
            value(attempt) if callable(value) else value for value in (mem, runtime, threads, heap)
        )
        request = Request(mb, per, minutes, cpus, cpus_per_task=cpus)
        return Declared(request, other_resources={"_cores": cpus, "heap": own})

    rule, code, input_mb = more.pop("rule", "work"), more.pop("code", "v1"), more.pop("input", None)
    identity = Identity(rule, {"sample": str(sample)}, code, input_mb)
    return JobSpec(
        identity, {n: declared(n) for n in range(1, 32)}, retries=Retries(retries, retries), **more
    )


def needs(mb=100, minutes=1):
    def work(plan, granted_mb):
        if mb > granted_mb:
            return {"outcome": Cause.OOM, "peak_mb": granted_mb}
        if minutes > (limit := plan.request.runtime or DEFAULT_MINUTES):
            return {"outcome": Cause.TIMEOUT, "wall_s": 60.0 * limit}
        return {"peak_mb": mb, "wall_s": 60.0 * minutes}

    return work


def tool_error(peak_mb):
    return {"outcome": Cause.OOM, "by_tool": True, "peak_mb": peak_mb}


class PerCpuDefault(Placer):
    def expected_mb(self, request):
        return request.node_mem_mb or 500 * request.node_cpus

    def expected_runtime(self, request):
        return request.runtime or DEFAULT_MINUTES


@dataclass
class Site:
    options: SizingOptions = field(default_factory=SizingOptions)
    objection: object = lambda request: ""
    cpus: int = 0  # that every job gets at least
    project: str = ""
    history: list = field(default_factory=list)
    ran: list = field(default_factory=list)
    refusals: int = 0

    def __post_init__(self):
        self.new_run()

    def new_run(self):
        placer = PerCpuDefault(Cluster())
        self.planner = Planner(self.options, Learner(self.project), lambda _: placer)
        for line in self.history:
            self.planner.observe(decode_record(line))
        return self

    def sizes(self, spec, work):
        """The memory of each attempt of one job. `end` is the last plan, or why there is none."""
        self.end, self.ran = self.planner.first(spec, 1), []
        while isinstance(plan := self.end, Plan):
            if words := self.objection(plan.request):
                self.refusals += 1
                self.end = self.planner.refused(spec, plan, words)
                continue
            record = self.attempt(spec, plan, work)
            if record.outcome is Cause.SUCCESS:
                break
            self.end = self.planner.after(spec, plan, record.outcome, Allocated.of(record))
        return [record.mem_mb for record in self.ran]

    def limits(self, spec, work):
        self.sizes(spec, work)
        return [record.runtime for record in self.ran]

    def attempt(self, spec, plan, work):
        request = plan.request
        cpus = max(self.cpus, request.node_cpus)
        mem_mb = (request.unit_mem_mb or 500) * (
            1 if request.node_mem_mb and request.mem_per == "node" else cpus
        )
        record = AttemptRecord(
            "run",
            spec.identity,
            plan.attempt,
            Cause.SUCCESS,
            asked_mb=plan.declared.request.node_mem_mb,
            mem_mb=mem_mb,
            reason=plan.reason,
            runtime=request.runtime or DEFAULT_MINUTES,
            submitted=NOW,
            slurm_id="1",
            sizing=plan.sizing,
            launch=spec.launch,
            project=self.project,
        )
        self.ran.append(record := replace(record, **work(plan, mem_mb)))
        self.remember(record)
        return record

    def remember(self, record):
        self.history.append(encode_record(record))
        self.planner.observe(record)

    def runs(self, count, spec, work):
        return [self.new_run().sizes(spec, work) for _ in range(count)]


def fitting(**options):
    return Site(SizingOptions(learn="fit", **options))


def at_most(cap_mb, words="no"):
    return lambda request: words if (request.node_mem_mb or 0) > cap_mb else ""


def no_memory_flags(request):
    return "memory comes with the CPUs" if request.node_mem_mb else ""


def test_a_hidden_cap_is_searched_for_and_remembered():
    site = Site(objection=at_most(700))
    assert site.sizes(job(retries=1), needs(490)) == [400, 600]
    assert site.new_run().sizes(job("other"), needs(590)) == [400, 600]
    assert site.refusals == 1


def test_a_cap_that_the_refusal_names_is_tried_at_once():
    site = Site(objection=at_most(700, "800M is too much: at most 700 MB on 2 nodes"))
    assert site.sizes(job(), needs(900)) == [400, 700]
    assert "can't grow: the site refused" in site.end.reason


def test_a_cap_that_has_been_lifted_stops_nothing():
    site = Site(objection=at_most(700))
    site.sizes(job(retries=9), needs(900))
    site.objection = at_most(9000)
    assert site.new_run().sizes(job(retries=9), needs(900))[-1] >= 900


@pytest.mark.parametrize("mem", [400, None])
def test_what_was_learned_never_stops_a_job_that_is_accepted_as_written(mem):
    site = Site()
    site.sizes(job(mem=mem), needs(3000))
    site.objection = at_most(mem or 0)
    assert site.new_run().sizes(job(mem=mem), needs(100)) == [mem or 500]
    assert (site.end.attempt, site.end.request.node_mem_mb) == (1, mem)


def test_a_refusal_for_another_reason_leaves_no_cap():
    site = Site()
    site.sizes(job(), needs(700))
    site.objection = lambda request: "invalid account"
    assert site.sizes(job(), needs(700)) == [] and site.end == Stop("")
    site.objection = at_most(9000)
    assert site.sizes(job(), needs(700)) == [800]


def test_a_lowered_size_that_is_refused_goes_back_to_the_written_one():
    site = fitting()
    site.objection = lambda request: "too small" if request.node_mem_mb < 1000 else ""
    assert [site.sizes(job(n, mem=4000), needs(100)) for n in range(3)] == [[4000]] * 3
    assert site.refusals == 1


def test_a_time_limit_that_we_grew_is_taken_back_too():
    site = Site(objection=lambda request: "no" if request.runtime > 90 else "")
    assert site.limits(job(runtime=60), needs(minutes=80)) == [60, 90]


def test_more_threads_are_growth_where_memory_comes_with_the_cpus():
    site = Site(objection=no_memory_flags)
    assert site.runs(2, job(mem=None, threads=rising(1)), needs(620)) == [[500, 1000], [1000]]
    assert site.new_run().sizes(job(mem=None, threads=2), needs(620)) == [1000]
    assert site.refusals == 0


def test_a_site_that_forbids_memory_flags_is_named_with_the_setting():
    site = Site(objection=no_memory_flags)
    assert site.sizes(job(mem=None), needs(620)) == [500]
    assert "--oomaware-memory-as" in site.end.reason


def test_growth_and_learning_count_the_cpus_that_were_granted():
    assert Site(cpus=4).runs(2, job(mem=250, per="cpu"), needs(1090)) == [[1000, 2000], [1200]]


def java(plan, granted_mb):
    return {"peak_mb": 500} if plan.declared.other_resources["heap"] > 400 else tool_error(70)


def with_heap(sample=0, **changes):
    return job(sample, **{"mem": rising(400), "heap": rising(280), "follows_mem": False} | changes)


def test_a_job_starts_with_the_values_that_passed_and_keeps_its_retries():
    site, spec = Site(), with_heap()
    assert site.runs(5, spec, java) == [[400, 800]] + [[800]] * 4
    assert (site.end.attempt, site.end.values_of) == (1, 2)
    assert site.sizes(spec, needs(10**6)) == [800, 1200, 1600, 2000]


@pytest.mark.parametrize("learn", ["raise", "fit"])
def test_siblings_change_only_memory_and_time_also_of_a_job_that_waits(learn):
    site = Site(SizingOptions(learn=learn))
    *early, late = (with_heap(n, threads=rising(1)) for n in range(4))
    waiting = site.planner.first(late, 1)
    for spec in early:
        site.sizes(spec, needs(700))
    for plan in site.planner.resize(late, waiting), site.new_run().planner.first(late, 1):
        assert (plan.values_of, plan.declared, plan.request.threads) == (1, late.at(1), 1)
        assert plan.request.node_mem_mb > 700


@pytest.mark.parametrize(
    ("changes", "values_of"),
    [
        ({}, 2),
        ({"code": "edited"}, 1),
        ({"input": 99.9}, 1),
        ({"input": 100.1}, 1),
        ({"inputs": {"reads": NOW + 1}}, 1),
        ({"mem": rising(4000)}, 1),
        ({"runtime": 900}, 1),
        ({"threads": 2}, 1),
        ({"heap": rising(500)}, 1),
        ({"definitions": {"out": "other params"}}, 1),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_later_values_are_only_for_the_very_job_that_ran_out(changes, values_of):
    site, same = Site(), {"input": 100.0123456789, "inputs": {"reads": NOW - 1}}
    site.sizes(with_heap(**same), java)
    assert site.new_run().planner.first(with_heap(**same | changes), 1).values_of == values_of


@pytest.mark.parametrize("origin", [{"project": "/theirs"}, {"imported": "benchmarks"}], ids=str)
def test_records_from_elsewhere_give_no_later_values(origin):
    theirs, ours = Site(project="/ours"), Site(project="/ours")
    theirs.sizes(with_heap(), java)
    for record in theirs.ran:
        ours.remember(replace(record, **origin))
    assert ours.planner.first(with_heap(), 1).values_of == 1


def test_a_success_with_values_that_siblings_once_gave_a_job_is_not_repeated():
    earlier, site = Site(), Site()
    earlier.runs(2, with_heap(), java)
    [success] = earlier.ran
    site.remember(success)
    assert (success.sizing.values_of, site.planner.first(with_heap(), 1).values_of) == (2, 1)


OOM, FAILED, TIMEOUT = ({"outcome": cause} for cause in (Cause.OOM, Cause.FAILED, Cause.TIMEOUT))


@pytest.mark.parametrize(
    ("ends", "values_of"),
    [
        ([OOM, TIMEOUT], 3),
        ([FAILED], 1),
        ([FAILED, OOM], 1),
        ([OOM, FAILED], 2),
        ([OOM | {"loading": True}], 1),
    ],
)
def test_a_job_skips_only_the_attempts_at_which_it_ran_out(ends, values_of):
    site = Site()
    site.sizes(with_heap(), lambda plan, _: [*ends, {}][plan.attempt - 1])
    assert site.new_run().planner.first(with_heap(), 1).values_of == values_of


def test_a_kill_at_a_lowered_size_earns_no_later_values():
    site, ends = fitting(), iter([OOM, FAILED, {}])
    site.sizes(with_heap("small"), needs(100))
    assert site.sizes(with_heap(), lambda *_: next(ends))[:2] == [200, 400]
    assert site.new_run().planner.first(with_heap(), 1).values_of == 1


def test_errors_that_a_later_heap_cures_do_not_drive_memory_up():
    def small_java(plan, granted_mb):
        return java(plan, granted_mb) | {"peak_mb": 70}

    site = Site()
    specs = [with_heap(n % 6, code=f"v{n // 6}", follows_mem=True) for n in range(18)]
    assert [site.sizes(spec, small_java) for spec in specs] == [[400, 800]] * 18


def test_a_limit_of_the_tool_s_own_is_named_instead_of_doubling_for_ever():
    site = Site()
    sizes = site.runs(3, job(mem=2000, follows_mem=False), lambda *_: tool_error(300))
    assert sizes == [[2000, 4000]] * 3
    assert "Raise the tool's own limit" in site.end.reason


def test_a_tool_that_sizes_itself_from_its_grant_goes_on_growing():
    def quarter(plan, granted_mb):
        return tool_error(granted_mb / 4) if granted_mb < 8000 else {"peak_mb": 1500}

    sizes = Site().runs(5, job(mem=1000, follows_mem=False), quarter)
    assert sizes == [[1000, 2000, 4000, 8000]] + [[8000]] * 4


def test_a_timeout_is_learned_by_the_job_and_then_by_its_siblings():
    site = Site()
    limits = [site.limits(job(n, runtime=10), needs(minutes=15)) for n in (0, 0, 1, 2)]
    assert limits == [[10, 20], [20], [10, 20], [20]]


def test_time_limits_are_lowered_only_on_request_and_at_no_risk():
    site, plain = Site(SizingOptions(fit_runtime=True)), fitting()
    assert [plain.limits(job(n), needs(minutes=5)) for n in range(4)] == [[600]] * 4
    assert [site.limits(job(n), needs(minutes=5)) for n in range(4)] == [[600], [60], [30], [15]]
    assert site.limits(job("slow", retries=0), needs(minutes=100)) == [15, 600]


def test_a_kill_at_the_written_memory_uses_a_retry_though_the_time_was_lowered():
    site = Site(SizingOptions(fit_runtime=True))
    site.sizes(job(), needs())
    assert site.sizes(job(retries=0), needs(500)) == [400] and isinstance(site.end, Stop)


@pytest.mark.parametrize(("longest", "limits"), [(99, [10, 20]), (10, [10, 10])])
def test_a_timeout_with_lowered_memory_is_not_repeated_if_the_site_allows(longest, limits):
    site, spec = fitting(), job(mem=8000, runtime=10, retries=0)
    site.sizes(spec, needs())
    site.objection = lambda request: "no" if request.runtime > longest else ""
    assert site.limits(spec, needs(minutes=15)) == limits
    assert site.ran[0].mem_mb < site.ran[1].mem_mb == 8000


def test_a_retry_after_a_plain_failure_has_the_written_time_limit():
    site = Site(SizingOptions(fit_runtime=True))
    site.sizes(job(), needs())
    assert site.limits(job(retries=1), lambda *_: {"outcome": Cause.FAILED}) == [10, 600]


def test_waiting_jobs_go_down_and_up_again_but_not_for_little():
    site, late = fitting(), job("late", mem=8000)
    plan = site.planner.first(late, 1)
    sizes = []
    for sample, peak_mb in enumerate((1000, 1000, 1000, 3000)):
        site.sizes(job(sample, mem=8000), needs(peak_mb))
        assert site.planner.rules_to_resize() == {"work"}
        plan = site.planner.resize(late, plan) or plan
        sizes.append(plan.request.node_mem_mb)
    assert sizes[:3] == [1250] * 3 and 3000 < sizes[3] < 8000


@pytest.mark.parametrize(
    ("mem", "peak", "size"),
    [(1900, 1000, 1250), (1800, 1000, None), (700, 100, 200), (650, 100, None)],
)
def test_a_job_loses_its_turn_only_to_save_a_third_and_500_mb(mem, peak, size):
    site, late = fitting(), job("late", mem=mem)
    plan = site.planner.first(late, 1)
    site.sizes(job(mem=mem), needs(peak))
    resized = site.planner.resize(late, plan)
    assert (resized and resized.request.node_mem_mb) == size
    assert site.planner.first(late, 1).request.node_mem_mb < mem


@pytest.mark.parametrize(("runtime", "limit"), [(240, 60), (200, None)])
def test_a_job_loses_its_turn_only_for_a_quarter_of_its_time_limit(runtime, limit):
    site, late = Site(SizingOptions(fit_runtime=True)), job("late", runtime=runtime)
    plan = site.planner.first(late, 1)
    site.sizes(job(runtime=runtime), needs(minutes=5))
    resized = site.planner.resize(late, plan)
    assert (resized and resized.request.runtime) == limit


@pytest.mark.parametrize(("larger", "raised"), [(2, False), (5, True)])
def test_a_job_loses_its_turn_for_more_memory_only_at_a_real_risk(larger, raised):
    site, late = Site(), job("late", mem=4000)
    plan = site.planner.first(late, 1)
    for sample, peak_mb in enumerate([3900] * 30 + [4100] * larger):
        site.sizes(job(sample, mem=4000), needs(peak_mb))
    assert site.planner.first(late, 1).request.node_mem_mb > 4000
    assert bool(site.planner.resize(late, plan)) == raised


def test_a_job_keeps_its_turn_if_a_ceiling_leaves_it_as_it_is():
    site = Site(SizingOptions(mem_ceilings=(Ceiling(400, "--oomaware-max-mem"),)))
    plan = site.planner.first(job("late"), 1)
    for sample in range(3):
        site.sizes(job(sample), needs(700))
    assert site.planner.resize(job("late"), plan) is None


def test_jobs_with_inputs_of_all_sizes_are_resized_once_and_into_few_arrays():
    site = fitting()
    specs = [job(f"late{n}", mem=16000, input=1000 + n) for n in range(1000)]
    plans = [site.planner.first(spec, 1) for spec in specs]
    for mb in range(1000, 2001, 100):
        site.sizes(job(mb, mem=16000, input=mb), needs(2 * mb))
    plans = list(map(site.planner.resize, specs, plans))
    assert 5 < len({plan.request for plan in plans}) < 30
    site.sizes(job("more", mem=16000, input=1500), needs(3050))
    assert not any(map(site.planner.resize, specs, plans))


def test_waiting_jobs_are_looked_at_ever_more_rarely():
    site, reviews = fitting(), 0
    for sample in range(1000):
        site.sizes(job(sample, mem=8000), needs(1000))
        reviews += len(site.planner.rules_to_resize())
    assert 10 < reviews < 60


def test_what_a_running_sibling_has_used_counts_as_at_least():
    site, big, late = fitting(fit_runtime=True), job("big", mem=8000), job("late", mem=8000)
    running = site.planner.first(big, 1)
    for sample in range(3):
        site.sizes(job(sample, mem=8000), needs(500))
    plan = site.planner.first(late, 1)
    site.planner.rules_to_resize()
    site.planner.observe_running(big, running, 3000, 3600)
    assert site.planner.rules_to_resize() == {"work"}
    request = site.planner.resize(late, plan).request
    assert (plan.request.runtime, request.runtime) == (10, 180)
    assert plan.request.node_mem_mb < 1000 and request.node_mem_mb > 3000


def test_evidence_from_before_an_edit_raises_but_does_not_lower():
    site = fitting()
    site.sizes(job("big"), needs(700))
    site.sizes(job("small", rule="other", mem=8000), needs(100))
    assert site.runs(2, job("big", code="v2"), needs(700)) == [[800]] * 2
    assert site.sizes(job("small", rule="other", mem=8000, code="v2"), needs(100)) == [8000]


def test_the_first_result_after_an_edit_overrules_the_old_ones():
    site = Site()
    for sample in range(5):
        site.sizes(job(sample), needs(700))
    sizes = [site.sizes(job(sample, code="v2"), needs(100)) for sample in (0, 1, "new")]
    assert sizes == [[800], [400], [400]]


def test_a_raised_job_whose_peaks_stay_far_lower_comes_down():
    site = Site()
    site.sizes(job(), needs(1400))
    assert site.runs(4, job(), needs(100)) == [[1600], [1600], [400], [400]]


def test_a_kill_while_loading_raises_every_rule_that_loads_the_snakefile():
    def heavy(plan, granted_mb):
        return needs(600)(plan, granted_mb) | {"loading": granted_mb < 600}

    site, waiting = Site(), job(rule="waiting")
    plan = site.planner.first(waiting, 1)
    assert site.sizes(job(), heavy) == [400, 800]
    assert "waiting" in site.planner.rules_to_resize()
    assert "still loading" in site.planner.resize(waiting, plan).reason
    assert site.new_run().sizes(job(rule="next"), heavy) == [700]
    assert site.sizes(job(rule="shell", launch=LaunchKind.DIRECT), needs()) == [400]


def test_peaks_with_and_without_snakemake_are_comparable():
    direct = job(mem=8000, launch=LaunchKind.DIRECT)
    sizes = []
    for before, after in (direct, job(mem=8000)), (job(mem=8000), direct), (direct, direct):
        site = fitting()
        site.sizes(before, needs(300))
        sizes += site.sizes(after, needs(100))
    assert sizes == [400, 300, 350]


@pytest.mark.parametrize(
    ("learn", "mem", "size"), [("raise", 400, 1100), ("raise", 1050, 1050), ("fit", 8000, 1100)]
)
def test_imported_records_size_jobs_and_give_way_to_our_own(learn, mem, size):
    site = Site(SizingOptions(learn=learn))
    old = AttemptRecord("import", job(code="").identity, 1, Cause.SUCCESS, peak_mb=1000)
    old = replace(old, imported="benchmarks")
    site.remember(old)
    assert not site.planner.needs_scouts(job())
    assert site.sizes(job(mem=mem), needs(300)) == [size]
    site.remember(old)
    assert site.sizes(job(mem=mem), needs(300)) == [350 if learn == "fit" else mem]


@pytest.mark.parametrize("end", [{"outcome": Cause.FAILED}, {"outcome": Cause.NODE_FAIL}])
def test_other_failures_are_no_lack_of_memory(end):
    site = Site()
    for sample in range(3):
        site.sizes(job(sample), lambda *_: end | {"mem_mb": 300, "peak_mb": 290})
    assert site.planner.first(job(), 1).request.node_mem_mb == 400


def test_identical_failures_do_not_end_with_advice_to_retry_more():
    site = Site()
    site.sizes(job(), lambda *_: {"outcome": Cause.FAILED, "evidence": "exit code 1"})
    assert "same way 4 times" in site.end.reason and "retries" not in site.end.reason
    site.sizes(job(), needs(10**6))
    assert "raise --oomaware-oom-retries" in site.end.reason


def test_the_expected_time_is_the_job_s_own_or_its_siblings():
    site = Site()
    assert site.planner.expected_s(job()) is None
    site.sizes(job(0), needs(minutes=0.5))
    site.sizes(job(1), needs(minutes=2))
    assert [site.planner.expected_s(job(sample)) for sample in (0, "new")] == [30, 120]


def scouting(site, count=2, wait_s=600):
    scouts = Scouts(count, wait_s, site.planner.needs_scouts)
    for sample, input_mb in enumerate((5, 90, 20, 70, 10)):
        scouts.add(sample, job(sample, input=input_mb), now=0)
    return scouts


def test_the_largest_inputs_scout_and_a_success_releases_the_rest():
    scouts = scouting(site := Site())
    assert (scouts.release(0), scouts.release(1), scouts.waiting()) == ([1, 3], [], ["work"])
    site.sizes(job(1), needs())
    assert (scouts.release(2), scouts.waiting()) == ([0, 2, 4], [])


def test_a_failed_scout_is_replaced_until_no_job_is_left():
    scouts, released = scouting(Site(), count=1, wait_s=None), []
    while keys := scouts.release(0):
        released += keys
        scouts.ended(*keys)
    assert released == [1, 3, 2, 4, 0]


def test_a_scout_keeps_its_place_only_if_its_retry_comes_at_once():
    scouts = scouting(Site(), count=1, wait_s=None)
    assert scouts.release(0) == [1]
    scouts.ended(1)
    scouts.retried(1, job(1))
    assert scouts.release(1) == []
    scouts.ended(1)
    assert scouts.release(2) == [3]


def test_the_wait_for_scouts_ends_once_and_for_all():
    scouts = scouting(Site())
    scouts.release(0)
    assert (scouts.release(599), scouts.release(600)) == ([], [0, 2, 4])
    scouts.add("late", job("late"), now=601)
    assert scouts.release(601) == ["late"]


def test_without_scouts_no_job_is_held():
    assert scouting(Site(), count=0).release(0) == [0, 1, 2, 3, 4]
