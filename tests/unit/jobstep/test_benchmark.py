"""A direct job's benchmark has the figures that Snakemake's would have."""

import os
import signal
import subprocess
import sys

import pytest
from snakemake.benchmark import BenchmarkRecord, BenchmarkTimer

from snakemake_executor_plugin_oomaware.jobstep.benchmark import (
    Benchmark,
    Run,
    Tally,
    Usage,
    measuring,
)
from tests.lab import wait_until

# Parent and child share 40 MB, and the child has 20 MB more.
FAMILY = """
import os, sys
shared = b"a" * (40 << 20)
if not os.fork():
    own = b"b" * (20 << 20)
    with open(sys.argv[1], "wb") as file:
        file.write(own[: 2 << 20])
    sum(range(5_000_000))
    print(flush=True)
sys.stdin.read()
"""


def test_a_process_and_its_child_measure_as_with_snakemake(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    theirs, runs = BenchmarkRecord(), []
    with subprocess.Popen([sys.executable, "-c", FAMILY, tmp_path / "out"], **pipes) as family:
        try:
            family.stdout.readline()
            os.killpg(family.pid, signal.SIGSTOP)
            BenchmarkTimer(family.pid, theirs).work()
            with measuring(family.pid, runs):
                pass
        finally:
            os.killpg(family.pid, signal.SIGCONT)

    [ours] = [run.figures for run in runs]
    assert ours["max_rss"] > 100 > ours["max_pss"] > 60 > ours["max_uss"] > 20
    for name in ("max_rss", "max_vms", "max_uss", "max_pss"):  # others share Python's own pages
        assert ours[name] == pytest.approx(getattr(theirs, name), abs=8), name
    for name in ("io_in", "io_out", "cpu_time"):
        assert ours[name] == pytest.approx(getattr(theirs, name), abs=0.05), name


def test_memory_that_is_taken_after_the_start_counts(monkeypatch):
    grows = "input(); held = b'a' * (150 << 20); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    samples, runs, add = [], [], Tally.add
    monkeypatch.setattr(Tally, "add", lambda *args: samples.append(add(*args)))

    with subprocess.Popen([sys.executable, "-c", grows], **pipes) as tool:
        with measuring(tool.pid, runs):
            tool.stdin.write(b"\n")
            tool.stdout.readline()
            before = len(samples)
            wait_until(lambda: len(samples) >= before + 2)
        tool.stdin.write(b"\n")

    assert 150 < runs[0].figures["max_rss"] < 200


def test_memory_is_the_peak_and_cpu_time_includes_processes_that_have_ended():
    def usage(pid, cpu_s, mb):
        return Usage(pid, "tool", cpu_s, {"max_rss": mb << 20, "io_out": mb << 20})

    tally = Tally()
    tally.add([usage(1, 0, 1)])
    tally.add([usage(1, 1, 10), usage(2, 1, 20)])
    tally.add([usage(1, 2, 10), usage(2, 3, 30)])
    tally.add([usage(1, 3, 5)])
    tally.add([])

    assert tally.figures == {"max_rss": 40, "io_out": 5, "cpu_time": 6, "cpu_usage": 400}


def test_a_command_that_ends_before_the_first_sample_has_only_a_time():
    layout = Benchmark("b.tsv", ["s", "h:m:s", "max_rss", "mean_load"], {}, [], False)

    assert layout.text([Run(0.012, {})]) == "s\th:m:s\tmax_rss\tmean_load\n0.01\t0:00:00\tNA\tNA\n"
