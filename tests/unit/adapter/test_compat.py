"""Snakemake's private names are used in one place, and checked before the first job."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest
import snakemake

from snakemake_executor_plugin_oomaware.adapter import compat
from snakemake_executor_plugin_oomaware.adapter.workflow import WorkflowView
from snakemake_executor_plugin_oomaware.errors import UsageError


@pytest.mark.parametrize(
    ("path", "name"),
    [(path, name) for path, names in compat.NAMES.items() for name in names.split()],
)
def test_a_name_that_snakemake_has_dropped_is_refused_in_one_line(monkeypatch, path, name):
    owner = pkgutil.resolve_name(path)
    if inspect.isfunction(owner):
        names = tuple(f"{each}2" if each == name else each for each in owner.__code__.co_names)
        monkeypatch.setattr(owner, "__code__", owner.__code__.replace(co_names=names))
    else:
        for holder in getattr(owner, "__mro__", [owner]):
            if name in vars(holder):
                monkeypatch.delattr(holder, name)

    with pytest.raises(UsageError, match=f"^Snakemake .* has no `{name}` in [^\n]*$"):
        WorkflowView(None)


def test_only_compat_reaches_into_snakemake():
    package, found = Path(compat.__file__).parents[1], set()
    for path in set(package.rglob("*.py")) - {Path(compat.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.ImportFrom(module=str(name)) | ast.alias(name=name):
                    found |= {name} if name.startswith(("snakemake.", "unittest")) else set()
                case ast.Attribute(value=owner, attr=name) if path.parent.name == "adapter":
                    is_private = name.startswith("_") and not name.endswith("__")
                    found |= {name} if is_private and ast.unparse(owner) != "self" else set()

    pythons_own = {"_asdict", "_exit", "_replace", "_run_exitfuncs"}
    assert found - pythons_own == {"snakemake.cli", "snakemake.io"}


def test_an_old_snakemake_is_refused_in_one_line(monkeypatch):
    monkeypatch.setattr(snakemake, "__version__", "8.29.3")

    with pytest.raises(UsageError, match=r"needs Snakemake 8\.30 or newer, but this is 8\.29\.3"):
        WorkflowView(None)
