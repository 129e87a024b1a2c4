"""Which tests run on which set-up, in which order, and which of them in one process."""

import pytest

from tests.lab.site import Site

LAYERS = ("vm", "cluster", "browser", "unit")  # the longest first, so that workers end together
# With --matrix, core tests also run on each of these sites with this Snakemake.
MATRIX = (("bookworm", "oldest"), ("overmemorykill", "9.6.1"))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("lab").addoption(
        "--matrix", action="store_true", help="also run core tests on older SLURM and Snakemake"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.config.getoption("--matrix") and "clusters" in metafunc.fixturenames:
        ids = ["default", *map("-".join, MATRIX)]
        metafunc.parametrize("clusters", [None, *MATRIX], ids=ids, indirect=True)


def pytest_itemcollected(item: pytest.Function) -> None:
    if _layer(item) in ("cluster", "vm"):
        item.add_marker(_layer(item))
    if _shares_a_fixture(item) or _shares_a_site(item):  # each worker would set it up again
        item.add_marker(pytest.mark.xdist_group("-".join([item.path.stem, *_setup(item)])))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    items[:] = [item for item in items if not _setup(item) or item.get_closest_marker("core")]
    items.sort(key=lambda item: (LAYERS.index(_layer(item)), _setup(item), not _slow(item)))


def _layer(item: pytest.Function) -> str:
    return item.path.parent.name if item.path.parent.name in LAYERS else "unit"


def _setup(item: pytest.Function) -> tuple[str, ...]:
    """Its entry of MATRIX, or () for the default set-up."""
    return (hasattr(item, "callspec") and item.callspec.params.get("clusters")) or ()


def _slow(item: pytest.Function) -> bool:
    """Not if it shares a fixture with its neighbours, which it must stay beside."""
    return bool(item.get_closest_marker("slow")) and not _shares_a_fixture(item)


def _shares_a_fixture(item: pytest.Function) -> bool:
    return any(found[-1].scope == "module" for found in item._fixtureinfo.name2fixturedefs.values())


def _shares_a_site(item: pytest.Function) -> bool:
    """Whether its whole module asks for a site that needs a cluster of its own."""
    module = item.getparent(pytest.Module)
    marker = module.get_closest_marker("site") if module else None
    return bool(marker and marker.args and marker.args[0].bare != Site())
