"""Finding and reading the job's cgroup, in layouts that no cluster of the lab has too."""

import mmap

import pytest

from snakemake_executor_plugin_oomaware.jobstep.cgroup import (
    MB,
    JobCgroup,
    MemoryHigh,
    job_directory,
)

V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "35 26 0:31 / /sys/fs/cgroup/memory rw shared:15 - cgroup cgroup rw,memory\n"
HYBRID = V2.replace("fs/cgroup", "fs/cgroup/unified") + V1
SCOPE = "/system.slice/slurmstepd.scope"
V1_JOB = "/slurm/uid_1000/job_7"


@pytest.mark.parametrize(
    ("job", "below"),
    [
        # Captured from SLURM 24.11.5.
        ("/system.slice/n1_slurmstepd.scope/job_1", "step_batch/user/task_0"),
        # Captured from SLURM 26.05.5, which names a job by its SLUID.
        ("/system.slice/n1_slurmstepd.scope/sAE5MAQ3W1V200", "step_batch/user/task_0"),
        # Read from SLURM's source (cgroup_v2.c), not captured.
        (f"{SCOPE}/job_7", "step_0/user/task_special"),
    ],
)
def test_v2_layouts(job, below):
    assert job_directory(f"0::{job}/{below}\n", V2, "") == f"/sys/fs/cgroup{job}"


def test_a_mount_may_show_only_a_subtree():
    mounts = V1.replace(" / ", " /docker/abc ")
    inside, beside = (f"4:memory:/docker/{name}{V1_JOB}/step_0\n" for name in ("abc", "abcd"))

    assert job_directory(inside, mounts, "memory") == f"/sys/fs/cgroup/memory{V1_JOB}"
    assert job_directory(beside, mounts, "memory") is None


@pytest.mark.parametrize("memberships", ["", "0::/\n", "0::/system.slice/slurmd.service\n"])
def test_a_cgroup_that_is_not_a_jobs_is_never_taken_for_one(memberships):
    assert job_directory(memberships, V2, "") is None


def find(root, memberships, mounts, job, files):
    texts = {"/proc/self/cgroup": memberships, "/proc/self/mountinfo": mounts}
    for name, text in (texts | {f"{job}/{name}": text for name, text in files.items()}).items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}")
    return JobCgroup.find(str(root))


def stat(**sizes):
    return "".join(f"{name} {mb * MB}\n" for name, mb in sizes.items())


def test_v2_without_memory_peak_as_before_linux_5_19(tmp_path):
    files = {
        "memory.stat": stat(anon_thp=2, anon=80, file=50, shmem=20, file_mapped=25),
        "memory.events": "low 0\nhigh 9\nmax 4\noom 3\noom_kill 2\noom_group_kill 1\n",
        "memory.high": 100 * MB,
        "memory.max": 150 * MB,
        "memory.pressure": "some avg10=91.50 avg60=3.00\nfull avg10=80.00 avg60=2.00\n",
        "step_0/user/task_0/cgroup.procs": "11\n0\n",
        "step_extern/user/task_0/cgroup.procs": "12\n",
    }
    job = f"{SCOPE}/sEKNKTV3WPV500"
    cgroup = find(tmp_path, f"0::{job}/step_0/user/task_0\n", V2, f"/sys/fs/cgroup{job}", files)

    assert cgroup.sample() == (100, 30, 5, None, 0, None)
    assert (cgroup.oom_kills(), cgroup.limit_mb()) == (2, 150)
    assert cgroup.memory_high() == MemoryHigh(limit=100, events=9, stalled=91.5)
    assert cgroup.pids() == {11}


@pytest.mark.parametrize(("total", "needed"), [(260, 150), (103, 3), (40, 0)])
@pytest.mark.parametrize("version", [1, 2])
def test_memory_that_only_a_lagging_stat_shows_does_not_count(tmp_path, version, total, needed):
    """Or a packed job would inherit the peak of the one before."""
    if version == 1:
        member, mounts, job = f"4:memory:{V1_JOB}", V1, f"/memory{V1_JOB}"
        files = {"memory.stat": stat(total_rss=150, total_cache=100)}
        files["memory.usage_in_bytes"] = total * MB
    else:
        member, mounts, job = f"0::{SCOPE}/job_7", V2, f"{SCOPE}/job_7"
        files = {"memory.stat": stat(anon=150, file=100), "memory.events": ""}
        files["memory.current"] = total * MB

    cgroup = find(tmp_path, f"{member}/step_0\n", mounts, f"/sys/fs/cgroup{job}", files)

    assert cgroup.sample().needed == needed


def test_v1_beside_an_empty_v2_sums_the_kills_of_its_tasks(tmp_path):
    control = "oom_kill_disable 0\nunder_oom 0\noom_kill {}\n".format
    files = {
        "memory.stat": stat(rss=1, total_rss=80, total_cache=50, total_shmem=20),
        "memory.limit_in_bytes": 9223372036854771712,
        "memory.max_usage_in_bytes": 140 * MB,
        "memory.oom_control": control(0),
        "step_0/task_0/memory.oom_control": control(1),
        "step_1/task_3/memory.oom_control": control(2),
    }
    memberships = f"4:memory:{V1_JOB}/step_batch/task_0\n0::/system.slice/slurmd.service\n"
    cgroup = find(tmp_path, memberships, HYBRID, f"/sys/fs/cgroup/memory{V1_JOB}", files)

    assert cgroup.sample() == (100, 30, 0, 140, 0, None)
    assert (cgroup.oom_kills(), cgroup.limit_mb(), cgroup.memory_high()) == (3, None, None)


@pytest.mark.parametrize(
    ("version", "counters", "refaulted_pages"),
    [
        (2, "workingset_refault_anon 9\nworkingset_refault_file 512\npgmajfault 7\n", 512),
        (2, "workingset_refault 512\npgmajfault 7\n", 512),
        (1, "pgmajfault 1\ntotal_workingset_refault_file 512\ntotal_pgmajfault 7\n", 512),
        (1, "pgmajfault 1\ntotal_pgmajfault 7\n", None),
    ],
)
def test_faults_under_each_of_their_names(tmp_path, version, counters, refaulted_pages):
    (tmp_path / "memory.stat").write_text(stat(anon=1, total_rss=1) + counters)
    if version == 2:
        (tmp_path / "memory.events").touch()

    sample = JobCgroup(str(tmp_path)).sample()

    assert sample.major_faults == 7
    assert sample.refaulted == (refaulted_pages and refaulted_pages * mmap.PAGESIZE / MB)


def test_v2_without_the_memory_controller_is_no_cgroup(tmp_path):
    job, files = f"{SCOPE}/job_7", {"cgroup.procs": ""}
    assert find(tmp_path, f"0::{job}/step_0\n", V2, f"/sys/fs/cgroup{job}", files) is None
