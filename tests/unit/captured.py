"""What real SLURM said; see tests/data/status/README.md."""

from pathlib import Path

import pytest

each_version = pytest.mark.parametrize("version", ["22.05", "24.11", "26.05"])


def captured(version, name):
    return (Path(__file__).parents[1] / f"data/status/slurm-{version}/{name}.txt").read_text()
