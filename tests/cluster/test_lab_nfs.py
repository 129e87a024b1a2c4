"""The lab's cached file system, against what two real NFS 4.2 clients were seen to do."""

import pytest

from tests.lab import Project

# Each case has a folder with the file `old`, which holds "1". One side looks at `old` and at the
# missing `new`. The other side makes a change. Then the first side runs a command.
SIZE = "stat -c %s"
CASES = [
    ("echo 2 >unasked", f"{SIZE} unasked", "2"),
    ("echo 2 >new", f"{SIZE} new", "ENOENT"),
    ("echo 2 >new", "cat new", "ENOENT"),
    ("echo 2 >new", "unlink new", "ENOENT"),
    ("echo 2 >new", "mv new other", "ENOENT"),
    ("echo 2 >new", f": <.; {SIZE} new", "2"),
    ("echo 2 >new", f": >other; {SIZE} new", "2"),
    ("echo 2 >new", f"test -e other; {SIZE} new", "ENOENT"),
    ("mkdir new", f"ls new; {SIZE} new", "ENOENT"),
    ("mkdir new", "mkdir -p new/sub; ls new", "sub"),
    ("echo 2 >>old", f"{SIZE} old", "2"),
    ("echo 2 >>old", f"paste -s old; {SIZE} old", "1 2 4"),
    ("echo 22 >draft; mv draft old", f"{SIZE} old", "2"),
    ("echo 22 >draft; mv draft old", "cat old", "22"),
    ("rm old", f"{SIZE} old", "2"),
    ("rm old", "cat old", "ENOENT"),
    ("mv old away", "cat old", "1"),
]
LOOK = "test -e old -a ! -e new"
SIDES = {"submit host": ("bash",), "node": ("srun", "bash")}


def in_each_folder(project: Project, side: str, commands: list[str]) -> list[str]:
    script = "\n".join(f"echo $(cd {n}; exec 2>&1; {it})" for n, it in enumerate(commands))
    lines = project.run(*SIDES[side], "-c", script).stdout.splitlines()
    return ["ENOENT" if "No such file" in line else line for line in lines]


@pytest.mark.cached_fs(3000)
@pytest.mark.parametrize(("looker", "changer"), [(*SIDES,), (*reversed(SIDES),)])
def test_each_side_sees_what_an_nfs_client_would(
    project: Project, looker: str, changer: str
) -> None:
    for number in range(len(CASES)):
        project.write(f"{number}/old", "1\n")
    changes, commands, _ = map(list, zip(*CASES, strict=True))

    in_each_folder(project, looker, [LOOK] * len(CASES))
    assert not any(in_each_folder(project, changer, changes))
    seen = in_each_folder(project, looker, commands)

    assert list(zip(changes, commands, seen, strict=True)) == CASES


@pytest.mark.cached_fs(5)
def test_the_caches_expire(project: Project) -> None:
    project.write("sub/old", "1\n")
    watcher = project.popen(
        "bash",
        "-c",
        f"""
        cd sub; start=$(date +%s%3N); : <.; {LOOK}
        srun sh -c 'echo 2 >>old; touch new'
        until [ $({SIZE} old) = 4 ]; do sleep 0.05; done
        until [ -e new ]; do sleep 0.05; done; echo $(($(date +%s%3N) - start))
        """,
    )

    assert int(watcher.wait(ok=True).stdout) >= 5000


@pytest.mark.cached_fs(3000)
def test_the_tests_own_changes_show_at_once_and_reveal_no_others(project: Project) -> None:
    project.run("srun", "sh", "-c", "echo 1 | tee grown >removed")
    look = "for name in made grown removed hidden; do stat -c %s $name || echo none; done"
    assert project.run("sh", "-c", look).stdout.split() == ["none", "2", "2", "none"]

    project.run("srun", "touch", "hidden")
    project.write("made", "1")
    project.write("grown", "123")
    (project.path / "removed").unlink()

    assert project.run("sh", "-c", look).stdout.split() == ["1", "3", "none", "none"]
    assert project.exists("hidden")


@pytest.mark.core
@pytest.mark.cached_fs
def test_ordinary_file_work_succeeds_also_after_a_node_restarts(project: Project) -> None:
    project.cluster.stop("n1")
    project.cluster.start("n1")
    script = """
        mkdir -p a/b; seq 100000 >a/b/long; touch a/b/{1..300}; mkfifo a/pipe
        ln a/b/long a/hard; ln -s b/long a/soft; touch -hd @5 a/soft
        cp -a a copy; rm -r a; truncate -s 4 copy/hard
        printf '#!/bin/sh\\necho ran' >tool; chmod 500 tool; test ! -w tool; ./tool
        cat copy/soft; ls copy/b | wc -l; stat -c '%Y %U' copy/soft
        findmnt -no FSTYPE -T . | tail -1
    """

    result = project.run("srun", "--nodelist=n1", "bash", "-ec", script)

    assert result.stdout.split() == ["ran", "1", "2", "301", "5", "labuser", "fuse"]
