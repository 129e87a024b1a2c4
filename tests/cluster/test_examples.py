"""The examples in the docs do what their comments say, from their own profiles."""

import pytest

from tests.lab.host import CHECKOUT

EXAMPLES = CHECKOUT / "docs/examples"


@pytest.mark.parametrize(
    ("example", "outputs"),
    [
        ("grow", {"constant.txt": 800, "rising.txt": 750}),
        ("own-limit", {"limit.txt": (800 - 150) * 1024}),
    ],
)
def test_an_example_runs(project, example, outputs):
    project.copy(EXAMPLES / example)

    project.snakemake(executor=None)

    assert {name: int(project.read(name)) for name in outputs} == outputs
