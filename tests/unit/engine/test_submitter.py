"""What the submitter makes of sbatch's refusals."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from snakemake_executor_plugin_oomaware.engine.states import Allocation
from snakemake_executor_plugin_oomaware.engine.submitter import Answered, Submitter
from snakemake_executor_plugin_oomaware.jobstep.spool import Ticket
from snakemake_executor_plugin_oomaware.model.attempts import Identity
from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.slurm.sbatch import Accepted, JobName, Refusal, Trouble
from snakemake_executor_plugin_oomaware.store.journal import Journal, JournalEntry

NO = Refusal(Trouble.UNKNOWN, "Not today")


class Site:
    """`refuses(request, tasks)` is its only rule."""

    def __init__(self, folder, refuses):
        self.refuses, self.calls, self.now, self._folder = refuses, [], 0, folder
        self._journal = Journal(folder / "run")
        limits = SimpleNamespace(array_limit=lambda _: 1000, exclude=lambda _: ())
        self._submitter = Submitter(self, self, self._journal, limits, JobName())

    def start(self, call):
        future = Future()
        future.set_result(call())
        return future

    def submit(self, submission, _):
        self.calls.append(len(submission.tokens))
        return NO if self.refuses(submission.request, self.calls[-1]) else Accepted("1")

    def test_only(self, request):
        return NO if self.refuses(request, 1) else None

    def add(self, count, mem_mb=300, proven=None):
        for _ in range(count):
            request, job, logs = Request(mem_mb), Identity("work"), str(self._folder)
            ticket = Ticket([], "", {})
            allocation = Allocation(
                self._journal, request, job, logs, ticket, arrayable=True, proven=proven
            )
            allocation.add(JournalEntry("", job, 1, request, log_dir=logs), ticket)
            self._submitter.add(allocation)

    def refusals(self, seconds, *, idle):
        """Of the jobs that the submitter is done with in this time; "" if accepted."""
        replies = []
        for _ in range(seconds):
            self.now += 1
            replies += self._submitter.step(self.now, idle=idle)
        return [reply.refusal for reply in replies if isinstance(reply, Answered)]


def test_an_unknown_refusal_is_waited_out_while_we_have_jobs_in_the_queue(tmp_path):
    site = Site(tmp_path, lambda *_: True)
    site.add(8)

    assert site.refusals(3600, idle=False) == []
    assert site.calls[:5] == [8, 4, 1, 1, 1]
    assert len(site.calls) < 130

    site.refuses = lambda *_: False
    assert site.refusals(60, idle=False) == [""] * 8
    assert site.calls[-3:] == [1, 3, 4]


def test_with_no_job_in_the_queue_it_is_final_after_a_few_more_tries(tmp_path):
    site = Site(tmp_path, lambda *_: True)
    site.add(3)

    assert site.refusals(60, idle=True) == ["Not today"] * 3
    assert site.calls == [3, 1, 1, 1, 1, 1]


def test_a_refused_request_does_not_hold_up_another(tmp_path):
    site = Site(tmp_path, lambda request, _: request.node_mem_mb > 700)
    site.add(1, 800)
    site.refusals(100, idle=False)

    site.add(1, 300)

    assert site.refusals(3, idle=False) == [""]


@pytest.mark.parametrize(("cap", "refusals"), [(700, ["Not today"]), (0, [])])
def test_a_refusal_is_about_the_size_if_the_site_would_take_the_earlier_one(
    tmp_path, cap, refusals
):
    site = Site(tmp_path, lambda request, _: request.node_mem_mb > cap)
    site.add(1, 800, proven=Request(400))

    assert site.refusals(100, idle=False) == refusals


def test_a_limit_on_arrays_is_learned_from_two_refusals_and_tried_again_later(tmp_path):
    site = Site(tmp_path, lambda _, tasks: tasks > 4)
    for mem_mb in (300, 400, 500):
        site.add(8, mem_mb)
        site.refusals(9, idle=False)
    assert site.calls == [8, 4, 4, 8, 4, 4, 4, 4]

    site.refuses = lambda *_: False
    site.refusals(120, idle=False)
    site.add(8)
    site.refusals(9, idle=False)
    assert site.calls[-1] == 8


def test_refusals_now_and_then_do_not_turn_arrays_off(tmp_path):
    site = Site(tmp_path, lambda *_: len(site.calls) in (1, 6))
    for count in (3, 9, 3, 20):
        site.add(count)
        site.refusals(9, idle=False)

    assert site.calls == [3, 1, 1, 1, 9, 3, 1, 1, 1, 20]
