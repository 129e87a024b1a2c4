"""The learner, driven through simulated runs as the executor drives it."""

import random
from collections import deque
from dataclasses import dataclass, field

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause, Identity
from snakemake_executor_plugin_oomaware.sizing.evidence import MEMORY
from snakemake_executor_plugin_oomaware.sizing.learning import FREE_KILLS, Learner

both_modes = pytest.mark.parametrize("lower", [False, True], ids=["raise", "fit"])


def job(sample, input_mb=None, code="v1"):
    return Identity("align", {"sample": str(sample)}, code, input_mb)


def killed(identity, size, asked=500):
    return AttemptRecord("run", identity, 1, Cause.OOM, asked_mb=asked, mem_mb=size)


def passed(identity, size, peak, asked=500):
    return AttemptRecord(
        "run", identity, 1, Cause.SUCCESS, asked_mb=asked, mem_mb=size, peak_mb=peak
    )


def taught(*records):
    learner = Learner()
    for record in records:
        learner.observe(record)
    return learner


@dataclass
class Workflow:
    """One rule with `mem_mb = attempt * base`. Attempts end in the order they start."""

    base: int = 500
    lower: bool = False
    width: int = 2
    peak: object = lambda need, size: need
    learner: Learner = field(default_factory=Learner)

    def run(self, needs):
        """The sizes at which each job ran. A retry waits behind the jobs yet to start."""
        waiting = deque((n, 1) for n in range(len(needs)))
        running, sizes = deque(), [[] for _ in needs]
        while waiting or running:
            while waiting and len(running) < self.width:
                n, attempt = waiting.popleft()
                sizes[n].append(self._size(job(n), attempt, sizes[n]))
                running.append((n, attempt))
            n, attempt = running.popleft()
            size, asked = sizes[n][-1], attempt * self.base
            fits = needs[n] <= size
            outcome, peak = (
                (Cause.SUCCESS, self.peak(needs[n], size)) if fits else (Cause.OOM, size)
            )
            self.learner.observe(
                AttemptRecord(
                    "run", job(n), attempt, outcome, asked_mb=asked, mem_mb=size, peak_mb=peak
                )
            )
            if not fits:
                waiting.append((n, attempt + (size >= asked)))
        return sizes

    def _size(self, identity, attempt, earlier):
        asked = attempt * self.base
        if not earlier:
            advice = self.learner.about(identity, MEMORY).first(asked, lower=self.lower)
            return advice.size if advice else asked
        failed = earlier[-1]
        planned = asked if asked > failed else 2 * failed
        advice = self.learner.about(identity, MEMORY).retry(
            asked, failed, planned, lower=self.lower
        )
        return advice.size if advice else planned


def kills(sizes):
    return sum(len(attempts) - 1 for attempts in sizes)


@both_modes
@pytest.mark.parametrize("peak", [lambda need, size: need, lambda need, size: None])
def test_alike_jobs_pay_for_the_lesson_once(lower, peak):
    workflow = Workflow(lower=lower, peak=peak)
    assert 2 <= kills(workflow.run([600] * 12)) <= 4
    assert kills(workflow.run([600] * 24)) == 0


@both_modes
def test_a_lone_job_follows_its_lambda_and_then_starts_where_it_passed(lower):
    workflow = Workflow(base=400, lower=lower)
    assert workflow.run([1500]) == [[400, 800, 1200, 1600]]
    assert workflow.run([1500]) == [[1600]]


@pytest.mark.parametrize("need", [50, 499, 500])
def test_raise_leaves_a_rule_that_never_ran_out_as_written(need):
    workflow = Workflow()
    for _ in range(3):
        assert workflow.run([need] * 20) == [[500]] * 20
    assert workflow.learner.about(job(0), MEMORY).first(300, lower=False) is None


def test_two_kills_raise_pending_siblings_before_any_success():
    learner = taught(killed(job(0), 500))
    assert learner.about(job(9), MEMORY).first(500, lower=False) is None
    learner.observe(killed(job(1), 500))
    advice = learner.about(job(9), MEMORY).first(500, lower=False)
    assert (advice.size, advice.reason) == (1000, "2 of 2 recent jobs needed more than 500 MB")


@both_modes
@pytest.mark.parametrize("place", [0, 150, 300])
@pytest.mark.parametrize("width", [1, 32])
def test_an_outlier_is_remembered_and_inflates_nobody(lower, place, width):
    needs = [300] * 301
    needs[place] = 9000
    workflow = Workflow(lower=lower, width=width)
    first, second = workflow.run(needs), workflow.run(needs + [300] * 50)
    assert kills(second) == 0
    del first[place], second[place]
    assert max(max(attempts) for attempts in first + second) <= 500


@both_modes
def test_an_outlier_that_has_passed_alone_inflates_nobody(lower):
    workflow = Workflow(lower=lower)
    workflow.run([9000])
    assert workflow.learner.about(job("new"), MEMORY).first(500, lower=lower) is None


@both_modes
def test_an_outlier_does_not_set_the_size_for_siblings_that_ran_out_too(lower):
    workflow = Workflow(lower=lower)
    workflow.run([9000, 600])
    assert 600 < workflow.learner.about(job("new"), MEMORY).first(500, lower=lower).size <= 1200


def test_small_successes_undo_two_early_outliers():
    sizes = Workflow().run([900, 900] + [300] * 300)
    assert sum(attempts != [500] for attempts in sizes[2:]) < 40
    assert sizes[-200:] == [[500]] * 200


@both_modes
@pytest.mark.parametrize("share", [0.85, 0.97, 1.0])
@pytest.mark.parametrize("need", [300, 700])
def test_a_tool_that_fills_its_memory_does_not_ratchet(lower, share, need):
    workflow = Workflow(lower=lower, peak=lambda need, size: max(need, share * size))
    runs = [workflow.run([need] * jobs) for jobs in range(10, 60, 5)]
    largest = [max(map(max, sizes)) for sizes in runs]
    assert largest == sorted(largest, reverse=True)
    assert largest[0] <= 1500


def test_a_close_pass_gets_headroom_once_if_the_rule_is_known_to_leave_room():
    learner = taught(passed(job("roomy"), 2000, 900), killed(job(0), 500))
    sizes = [1000]
    for _ in range(5):
        learner.observe(passed(job(0), sizes[-1], sizes[-1]))
        sizes.append(learner.about(job(0), MEMORY).first(500, lower=False).size)
    assert sizes == [1000] + [1100] * 5


def test_fit_lowers_a_generous_request():
    rng = random.Random(0)
    needs = [rng.uniform(900, 1000) for _ in range(100)]
    workflow = Workflow(base=16000, lower=True)
    first, second = workflow.run(needs), workflow.run(needs)
    assert kills(first) == kills(second) == 0
    assert all(attempts[0] <= 1300 for attempts in first[2:] + second)
    assert len({attempts[0] for attempts in second}) <= 3


def test_fit_goes_back_to_the_written_size_within_a_few_steps():
    sizes = Workflow(base=64000, lower=True).run([300] * 20 + [60000])[-1]
    assert sizes[0] < 500 and sizes[-1] == 64000 and len(sizes) == FREE_KILLS + 1


def test_fit_does_not_return_to_a_size_at_which_the_tool_failed():
    failed = AttemptRecord("run", job(0), 1, Cause.FAILED, asked_mb=8000, mem_mb=1200, wall_s=9)
    learner = taught(passed(job(0), 8000, 1000, 8000), failed, passed(job(0), 8000, 1000, 8000))
    assert learner.about(job(0), MEMORY).first(8000, lower=True) is None


def test_a_lowered_job_that_never_started_shows_no_lack_of_memory():
    unstarted = AttemptRecord("run", job(0), 1, Cause.FAILED, asked_mb=8000, mem_mb=1100, wall_s=0)
    learner = taught(passed(job(0), 8000, 1000, 8000), unstarted)
    assert learner.about(job(0), MEMORY).first(8000, lower=True).size == 1100


def test_a_peak_that_missed_the_spike_is_not_trusted():
    learner = taught(killed(job(0), 500), passed(job(0), 1000, 200))
    assert learner.about(job(0), MEMORY).first(500, lower=True).size == 1000


def test_a_later_success_at_the_same_size_clears_a_kill():
    learner = taught(killed(job(0), 500), passed(job(0), 500, 300))
    assert learner.about(job(0), MEMORY).first(500, lower=False) is None


@pytest.mark.parametrize("cause", sorted(set(Cause) - {Cause.SUCCESS, Cause.OOM}))
def test_other_ends_teach_nothing(cause):
    ends = [
        AttemptRecord("run", job(n), 1, cause, asked_mb=500, mem_mb=500, peak_mb=90)
        for n in range(9)
    ]
    assert taught(*ends).about(job(0), MEMORY).first(500, lower=True) is None


@pytest.mark.parametrize("sample", [0, "new"])
def test_larger_input_discounts_small_peaks(sample):
    learner = taught(*(passed(job(n, 100), 8000, 1000, 8000) for n in range(20)))
    assert learner.about(job(sample, 100), MEMORY).first(8000, lower=True).size <= 1100
    assert learner.about(job(sample, 150), MEMORY).first(8000, lower=True).size >= 1500
    assert 4000 <= learner.about(job(sample, 400), MEMORY).first(8000, lower=True).size <= 4400
    assert learner.about(job(sample, 1000), MEMORY).first(8000, lower=True) is None


@pytest.mark.parametrize("sample", [0, "new"])
def test_kills_hold_for_larger_input_but_not_for_much_smaller(sample):
    learner = taught(killed(job(0, 1000), 500), killed(job(1, 1000), 500))
    assert learner.about(job(sample, 9000), MEMORY).first(500, lower=False).size == 1000
    assert learner.about(job(sample, 10), MEMORY).first(500, lower=False) is None


def test_sizes_follow_the_input_where_peaks_do():
    inputs = range(100, 2100, 100)
    learner = taught(*(passed(job(x, x), 16000, 500 + 4 * x, 16000) for x in inputs))
    for x in 150, 1000, 3000:
        size = learner.about(job("new", x), MEMORY).first(16000, lower=True).size
        assert 500 + 4 * x < size <= 1.1 * (500 + 4 * x)


def test_jobs_that_the_snakefile_sizes_apart_are_not_siblings():
    learner = taught(*(killed(job(n), 8000, asked=8000) for n in range(5)))
    assert learner.about(job("large"), MEMORY).first(7000, lower=False).size == 16000
    assert learner.about(job("small"), MEMORY).first(500, lower=False) is None


def test_the_site_s_default_is_sized_like_a_snakefile_s_value():
    roomy = taught(*(passed(job(n), 2000, 300, asked=None) for n in range(5)))
    assert roomy.about(job(0), MEMORY).first(None, lower=False, default=2000) is None
    assert roomy.about(job(0), MEMORY).first(None, lower=True, default=2000).size == 350
    tight = taught(*(killed(job(n), 2000, asked=None) for n in range(2)))
    assert tight.about(job("new"), MEMORY).first(None, lower=False, default=2000).size == 4000


def test_a_retry_skips_sizes_that_siblings_have_outgrown():
    earlier = [passed(job(n), 8000, 6000) for n in range(10)]
    learner = taught(*earlier, killed(job("late"), 500))
    assert 6000 < learner.about(job("late"), MEMORY).retry(500, 500, 1000, lower=False).size <= 6600


def test_only_fit_takes_longer_steps_while_no_job_has_passed():
    learner = taught(*(killed(job(n), 500) for n in range(3)))
    assert learner.about(job(0), MEMORY).retry(500, 500, 1000, lower=False) is None
    assert learner.about(job(0), MEMORY).retry(500, 500, 1000, lower=True).size == 1500


@pytest.mark.parametrize("size", [0.5, 50, 51, 777, 1250, 4001, 123_456.7])
def test_rounding_goes_up_and_costs_little(size):
    assert size <= MEMORY.rounded(size) <= max(size + 50, 1.04 * size)
    assert MEMORY.rounded(size) % 50 == 0


def random_record(rng):
    identity = job(rng.randrange(8), rng.choice([None, 0, 100, 105, 150, 900]))
    size = rng.choice([None, 200, 500, 501, 1000, 7000])
    return AttemptRecord(
        "run",
        identity,
        attempt=rng.randint(1, 3),
        outcome=rng.choice([Cause.SUCCESS, Cause.OOM] * 4 + list(Cause)),
        asked_mb=rng.choice([None, 500, 500, 1000, 8000]),
        mem_mb=size,
        peak_mb=rng.choice([None, 0, rng.uniform(0, 1.1) * (size or 500)]),
    )


@both_modes
def test_invariants_hold_after_any_history(lower):
    rng = random.Random(0)
    for _ in range(1500):
        past = [random_record(rng) for _ in range(rng.randrange(25))]
        learner, identity = taught(*past), random_record(rng).job
        asked, failed = rng.choice([500, 1000, 8000]), rng.choice([300, 500, 1000, 9000])
        if advice := learner.about(identity, MEMORY).first(asked, lower=lower):
            assert advice.reason and isinstance(advice.size, int) and advice.size > 0
            assert advice.size > asked or (lower and advice.size < asked)
            assert advice.size < asked or any(r.outcome is Cause.OOM for r in past)

        learner.observe(killed(identity, failed, asked))
        again = learner.about(identity, MEMORY).first(asked, lower=lower)
        assert (again.size if again else asked) > failed

        planned = asked if failed < asked else 2 * failed
        if advice := learner.about(identity, MEMORY).retry(asked, failed, planned, lower=lower):
            assert advice.size > failed
            assert advice.size >= planned or (lower and failed < asked)
