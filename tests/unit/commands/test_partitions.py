"""The file that `oomaware partitions -o` writes. test_survey.py covers its content."""

from snakemake_executor_plugin_oomaware.commands.partitions import write_partition_file


def test_only_a_file_that_differs_is_backed_up(tmp_path):
    for data in (b"edited", b"new", b"new"):
        write_partition_file(tmp_path / "p.yaml", data)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert files == {"p.yaml": b"new", "old.p.yaml.bak": b"edited"}
