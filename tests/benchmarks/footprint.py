"""What the executor and its companion cost in memory, CPU and calls while nothing happens."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from snakemake_executor_plugin_oomaware.units import counted
from tests.lab import Project, wait_until

WINDOW_S = 60
HELD = """
    rule all:
        input: expand("{n}.txt", n=range(%d))
    rule work:
        output: "{n}.txt"
        resources: mem_mb=1000, runtime=5, slurm_extra="--hold"
        shell: "touch {output}"
"""
# Snakemake imports these itself, whichever plugins there are.
LOADING = """
import json, time, psutil, configargparse
import snakemake_interface_executor_plugins.executors.real
from snakemake_interface_executor_plugins.registry.plugin import Plugin
import argparse_dataclass
memory, began = psutil.Process().memory_info().rss, time.perf_counter()
import snakemake_executor_plugin_oomaware as ours
plugin = Plugin(ours.Executor, ours.common_settings, ours.ExecutorSettings, "oomaware")
plugin.register_cli_args(configargparse.ArgumentParser(), "executor")
print(json.dumps([time.perf_counter() - began, psutil.Process().memory_info().rss - memory]))
"""
PEAK_OF = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def while_waiting(cluster, _):
    """Held jobs. All of the idle process's CPU counts as ours, and all memory above a dry run's."""
    if not shutil.which("strace"):
        raise SystemExit("strace is missing: apt-get install strace")
    for count in (10, 1000, 10_000):
        with closing(Project(cluster)) as project:
            project.snakefile(HELD % count)
            flags = [f"-j{count}", "--scheduler=greedy", f"--max-jobs-per-timespan={count}/1s"]
            dry_mb = peak_mb(project, "snakemake", "--executor=oomaware", "--dry-run", *flags)
            project.log_calls()
            run = project.start(*flags)
            run.wait_for_output("has been submitted", timeout=1800, count=count)
            pid = find(project, f"-j{count}")
            at_first = file_calls_per_second(pid)
            calls, cpu_s = len(project.calls()), cpu_seconds(pid)
            time.sleep(WINDOW_S)
            calls, cpu_s = len(project.calls()) - calls, cpu_seconds(pid) - cpu_s
            later, memory = file_calls_per_second(pid), resident_mb(pid) - dry_mb
            run.interrupt()
            run.wait(timeout=600)
        yield (
            f"Waiting for {count:,} jobs",
            f"{calls * 60 / WINDOW_S:.0f} queries a minute, {cpu_s / WINDOW_S:.2%} of a core, "
            f"{memory:.0f} MB, {at_first:.0f} file calls a second and later {later:.0f}",
        )


def companion(cluster, _):
    with closing(Project(cluster)) as project:
        project.snakefile('rule work:\n  output: "out"\n  shell: "touch started; sleep 600"')
        project.start()
        wait_until(lambda: project.exists("started"))
        pid = find(project, "companion")
        before = cpu_seconds(pid)
        time.sleep(WINDOW_S)
        share = (cpu_seconds(pid) - before) / WINDOW_S
        yield "The companion", f"{resident_mb(pid):.1f} MB, {share:.2%} of a core"


def loading(cluster, repeats):
    runs = [json.loads(cluster.run("python", "-c", LOADING).stdout) for _ in range(3 * repeats)]
    seconds, memory = (median(column) for column in zip(*runs, strict=True))
    yield "Loading the plugin", f"{seconds * 1000:.0f} ms, {memory / 1e6:.1f} MB"


def start_inside_a_job(cluster, repeats):
    """What `oomaware report` records for a job whose command does next to nothing."""
    for rules, flags in ((1, []), (200, []), (200, ["--oomaware-direct"])):
        with closing(Project(cluster)) as project:
            rule = (
                'rule r{0}:\n  output: "{0}/{{n}}"\n  params: p={0}\n  shell: "touch {{output}}"\n'
            )
            project.snakefile("".join(rule.format(number) for number in range(rules)))
            project.snakemake("-j1", *flags, *(f"0/{n}" for n in range(repeats)))
            attempts = json.loads(project.run("oomaware", "report", "--json").stdout)["attempts"]
            wall, cpu, peak = (
                median(each[key] for each in attempts) for key in ("wall_s", "cpu_s", "peak_mb")
            )
            yield (
                f"An empty {'direct ' * len(flags)}job among {counted(rules, 'rule')}",
                f"{wall:.2f} s, {cpu:.2f} CPU-s, {peak:.0f} MB",
            )


def peak_mb(project, *command):
    return float(project.run("python", "-c", PEAK_OF, *command, timeout=900).stdout)


def find(project, argument):
    """The host's id of the project's Python process that has this argument."""
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            argv = (folder / "cmdline").read_text().split("\0")
            ours = f"HOME={project.home}" in (folder / "environ").read_text().split("\0")
        except (OSError, UnicodeError):
            continue
        if ours and "python" in argv[0] and argument in argv:
            return int(folder.name)
    raise LookupError(argument)


def cpu_seconds(pid):
    """With its threads, and the children that it has waited for."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def resident_mb(pid):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def file_calls_per_second(pid, seconds=5):
    """Calls that name a file or list a folder, by its threads but not by SLURM's programs."""
    threads = ",".join(os.listdir(f"/proc/{pid}/task"))
    strace = ["strace", "-qq", "-e", "trace=%file,getdents64", "-e", "signal=none", "-p", threads]
    traced = subprocess.run(["timeout", str(seconds), *strace], capture_output=True, text=True)
    return len(traced.stderr.splitlines()) / seconds
