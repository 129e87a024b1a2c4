"""The emulated cluster itself, shown with plain SLURM commands."""

from tests.lab import Project

JOB_CGROUP = "/sys/fs/cgroup$(sed 's/^0:://; s|/step_.*||' /proc/self/cgroup)"


def test_cgroup_v2_really_kills_a_step_over_its_limit(project: Project) -> None:
    project.write(
        "job.sh",
        f"""
        #!/bin/sh
        srun python -I -S -c 'x = b"a" * (300 << 20)'
        cat {JOB_CGROUP}/memory.events
        """,
    )

    project.run("sbatch", "--wait", "--mem=100", "--output=log", "job.sh")

    assert "task 0: Out Of Memory" in project.read("log")
    assert "oom_kill 1" in project.read("log").splitlines()


def test_the_site_changes_without_a_reboot(project: Project) -> None:
    project.cluster.reconfigure(
        slurm_conf=("TaskPluginParam=OOMKillStep",), cgroup_conf=("AllowedRAMSpace=150",)
    )

    show = f"cd {JOB_CGROUP}; cat memory.high memory.max step_0/user/memory.oom.group"
    result = project.run("srun", "--mem=200", "sh", "-c", show)

    assert list(map(int, result.stdout.split())) == [200 << 20, 300 << 20, 1]
