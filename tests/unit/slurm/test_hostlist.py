import pytest

from snakemake_executor_plugin_oomaware.slurm.answers import expand_hosts


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n1\n", "n1"),
        ("n[01-03,7],m1", "n01 n02 n03 n7 m1"),
        ("n[8-11]", "n8 n9 n10 n11"),
        ("n[099-100]", "n099 n100"),
        ("r[1-2]-n[3,5].ib", "r1-n3.ib r1-n5.ib r2-n3.ib r2-n5.ib"),
        ("a, b c,", "a b c"),
        ("", ""),
        ("(null)", ""),
        ("None assigned", ""),
    ],
)
def test_expand(text, names):
    assert expand_hosts(text) == names.split()
