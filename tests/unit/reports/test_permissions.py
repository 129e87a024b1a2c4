"""Which files a log's text may be copied to."""

import os
import struct
import subprocess
import sys

import pytest

from snakemake_executor_plugin_oomaware.reports.failures import ANYWHERE, may_copy


@pytest.fixture
def make(tmp_path):
    def make(folder, folder_mode=0o755, mode=0o644):
        path = tmp_path / folder / "file"
        path.parent.mkdir()
        path.touch()
        path.chmod(mode)
        path.parent.chmod(folder_mode)
        return path

    return make


@pytest.mark.parametrize(
    ("log", "target", "safe"),
    [
        ((0o755, 0o644), (0o755, 0o644), True),
        ((0o755, 0o644), (0o750, 0o640), True),
        ((0o750, 0o640), (0o755, 0o640), True),
        ((0o750, 0o640), (0o755, 0o600), True),
        ((0o755, 0o600), (0o700, 0o644), True),
        ((0o755, 0o600), (0o755, 0o644), False),
        ((0o755, 0o600), (0o750, 0o640), False),
        ((0o755, 0o640), (0o755, 0o644), False),
        ((0o755, 0o604), (0o755, 0o644), False),
        ((0o700, 0o644), (0o755, 0o644), False),
        ((0o744, 0o644), (0o755, 0o644), False),
        ((0o750, 0o644), (0o711, 0o644), False),
    ],
)
def test_the_modes_of_files_and_folders(make, log, target, safe):
    assert may_copy(make("logs", *log), [make("out", *target)]) == safe


def test_every_target_counts_and_a_missing_file_is_a_doubt(make, tmp_path):
    log, closed = make("logs", mode=0o600), make("closed", mode=0o600)
    assert may_copy(log, [closed])
    assert not may_copy(log, [closed, make("open")])
    assert not may_copy(log, [tmp_path / "gone"])
    assert not may_copy(tmp_path / "gone", [closed])


def test_a_link_is_as_private_as_what_it_points_to(make, tmp_path):
    (tmp_path / "link").symlink_to(make("logs", 0o700))
    assert not may_copy(tmp_path / "link", [make("out")])


def test_a_private_folder_above_both_protects_only_what_stays_in_it(make, tmp_path):
    tmp_path.chmod(0o700)
    log, target = make("logs"), make("out")
    assert may_copy(log, [target])
    assert not may_copy(log, [ANYWHERE])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file to any group")
def test_another_group_is_other_people(make):
    log, target = make("logs", mode=0o640), make("out", mode=0o640)
    os.chown(log, -1, log.stat().st_gid + 1)
    assert not may_copy(log, [target])


def deny(path, uid):
    """What `setfacl -m u:UID:---` does to a file of mode 644 or a folder of mode 755."""
    owner, rest = (7, 5) if path.is_dir() else (6, 4)
    entries = [(1, owner, -1), (2, 0, uid), (4, rest, -1), (16, rest, -1), (32, rest, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("needs a file system with ACLs")


@pytest.mark.parametrize("part", ["file", "."])
def test_an_acl_must_be_the_same_on_the_target(make, part):
    log, target = make("logs"), make("out")
    deny(log.parent / part, 1234)
    assert not may_copy(log, [target])
    deny(target.parent / part, 1235)
    assert not may_copy(log, [target])
    deny(target.parent / part, 1234)
    assert may_copy(log, [target])


def test_the_outputs_are_the_files_open_for_writing_and_a_pipe(tmp_path):
    script = (
        "from snakemake_executor_plugin_oomaware.reports.failures import open_outputs\n"
        "held = open('own.log', 'a'), open(__import__('os').__file__)\n"
        "print(*open_outputs())"
    )
    with open(tmp_path / "nohup.out", "w") as stderr:
        said = subprocess.check_output(
            [sys.executable, "-c", script], cwd=tmp_path, stderr=stderr, text=True
        )
    assert set(said.split()) == {str(ANYWHERE), f"{tmp_path}/nohup.out", f"{tmp_path}/own.log"}
