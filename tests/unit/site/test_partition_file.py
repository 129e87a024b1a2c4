import pytest

from snakemake_executor_plugin_oomaware.errors import UsageError
from snakemake_executor_plugin_oomaware.site.partition_file import PartitionSpec, read_partitions


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "parts.yaml").write_bytes(text.encode(encoding))
        return read_partitions(tmp_path / "parts.yaml").entries

    return read


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("max_runtime: 90", 90),
        ("max_runtime: 12:00:00", 720),
        ("max_runtime: 1:30", 90),
        ("max_runtime: 1-12", 2160),
        ("max_runtime: 2d12h30m", 3630),
        ("max_runtime: 90s", 2),
        ("max_runtime: UNLIMITED", None),
        ("max_mem_mb: '64000'", 64000),
        ("max_mem_mb: 64_000", 64000),
        ("max_mem_mb: 1.5 GiB", 1536),
        ("max_mem_mb: 1e6", 1_000_000),
        ("max_mem_mb:\N{NO-BREAK SPACE}64G", 64000),
        ("max_mem_mb: .inf", None),
        ("max_mem_mb:", None),
        ("max_threads: 016", 16),
        ("max_threads: 16.0", 16),
        ("supports_mpi: 'No'", False),
        ("available_gpu_models: [a100, 2080]", ("a100", "2080")),
        ("available_constraints: avx2, ssd", ("avx2", "ssd")),
    ],
)
def test_values_as_people_type_them(read, line, value):
    (entry,) = read(f"partitions:\n  p:\n    {line}\n")
    assert entry == PartitionSpec("p", **{line.partition(":")[0]: value})


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_files_as_editors_save_them(read, encoding, newline):
    text = "# Größe\npartitions:\n  p:\n    max_gpu: 2\n".replace("\n", newline)
    assert read(text, encoding) == (PartitionSpec("p", max_gpu=2),)


def test_another_encoding_is_refused_with_the_remedy(read):
    with pytest.raises(UsageError, match="save it as plain text in UTF-8"):
        read("# Größe\npartitions: {p: }", "cp1252")


def test_anchors_aliases_and_names_that_look_like_numbers(read):
    text = """
base: &base {max_nodes: 2, max_gpu: 1}
partitions:
  007:
  on: &on {<<: *base, max_gpu: 4, slurm_cluster: north}
  twin: {<<: *on}
"""
    assert read(text) == (
        PartitionSpec("007"),
        PartitionSpec("on", "north", max_nodes=2, max_gpu=4),
        PartitionSpec("twin", "north", max_nodes=2, max_gpu=4),
    )


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (
            "  p:\n    max_mem: 4",
            "partitions.p.max_mem: unknown key; did you mean max_mem_mb",
        ),
        ("  p:\n    max_mem_mb: lots", "partitions.p.max_mem_mb: can't read 'lots'; write a size"),
        ("  p:\n    max_mem_mb: 64.000", "max_mem_mb: can't read '64.000'"),
        ("  p:\n    max_mem_mb: 64,000", "max_mem_mb: can't read '64,000'"),
        ("  p:\n    max_nodes: -1", "max_nodes: can't read '-1'"),
        ("  p:\n    max_runtime: [1]", "max_runtime: write a single value"),
        ("  p:\n    supports_mpi: maybe", "write true or false"),
        ("  p:\n  p:", "p is given twice"),
        ("  p:\n  max_gpu: 2", "partitions.max_gpu: indent it"),
        ("  - p", "partitions: expected keys"),
        ("\tp:", "use spaces, not tabs"),
        ("\0", "not valid YAML"),
        ("", "no entries under the key `partitions`"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(read, body, complaint):
    with pytest.raises(UsageError, match=r"parts\.yaml") as error:
        read(f"partitions:\n{body}\n")
    assert complaint in str(error.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.yaml: No such file"):
        read_partitions(tmp_path / "gone.yaml")
