"""Each feature checks the names that it needs of Snakemake, and fails alone if one is gone."""

import ast
import importlib
import pkgutil
from functools import partial
from pathlib import Path

import pytest
import snakemake
import snakemake_interface_executor_plugins as interface

from snakemake_executor_plugin_oomaware import adapter
from snakemake_executor_plugin_oomaware.adapter import private
from snakemake_executor_plugin_oomaware.adapter.controlled import check_options
from snakemake_executor_plugin_oomaware.adapter.loading import inspect_workflow
from snakemake_executor_plugin_oomaware.adapter.private import Feature, patch
from snakemake_executor_plugin_oomaware.adapter.workflow import WorkflowView
from snakemake_executor_plugin_oomaware.errors import UsageError
from tests.unit.adapter.stand_in import pretend

FOLDER = Path(adapter.__file__).parent
MODULES = [
    importlib.import_module(f"{adapter.__name__}.{each.name}")
    for each in pkgutil.iter_modules([FOLDER])
]
FEATURES = {x for each in MODULES for x in vars(each).values() if isinstance(x, Feature)}
ONE_RULE = 'rule work:\n output: "out"\n shell: "touch out"'


@pytest.fixture
def drop(monkeypatch):
    def drop(gone):
        has = private._has
        monkeypatch.setattr(private, "_has", lambda path, name: name != gone and has(path, name))

    return drop


def nodes(folder):
    for path in folder.rglob("*.py"):
        if "template" not in str(path):
            yield from ast.walk(ast.parse(path.read_text()))


def defined_in(folder):
    names = set()
    for node in nodes(folder):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                names.add(name)
            case ast.AnnAssign(target=ast.Name(id=name)):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return names


def test_the_installed_snakemake_has_all():
    assert {feature.missing() for feature in FEATURES} == {""}


def test_every_name_of_snakemakes_that_the_adapter_uses_is_checked():
    listed = " ".join(names for feature in FEATURES for names in feature.names.values())
    modules = {name for each in MODULES for name, x in vars(each).items() if type(x) is type(ast)}
    used = {
        node.attr
        for node in nodes(FOLDER)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).split(".")[0] not in modules
    }
    harmless = defined_in(FOLDER.parent) | defined_in(Path(interface.__file__).parent)
    harmless |= {name for kind in (str, list, dict, set, Path, partial, map) for name in dir(kind)}

    unchecked = used & defined_in(Path(snakemake.__file__).parent) - harmless

    # These belong to the database of --persistence-backend, which early releases lack.
    of_the_database = {"_filter_incomplete_keys", "_get_key"}
    assert unchecked - {*listed.replace("|", " ").split()} == of_the_database


def test_a_name_that_could_change_a_result_stops_a_run_in_one_line(drop):
    drop("expand_resources")

    with pytest.raises(UsageError, match=r"^Snakemake .* no `expand_resources` in Rule, [^\n]*$"):
        WorkflowView(None)


def test_a_name_that_only_plan_or_submit_needs_stops_only_that(play, drop):
    drop("sanitize_local_storage_copies")
    drop("omitforce")

    assert play(ONE_RULE, act=pretend).succeeded
    with pytest.raises(UsageError, match="sanitize_local_storage_copies"):
        inspect_workflow([], repr)
    with pytest.raises(UsageError, match="omitforce"):
        check_options(["--jobs=1"])


def test_without_the_names_for_software_no_job_is_adopted_or_direct(play, drop, capfd):
    drop("conda_env")
    direct = []

    def act(_, view):
        direct.append(WorkflowView(view.job.dag.workflow, direct=True).direct)

    first, second = (play(ONE_RULE, act=act).views[0].spec for _ in range(2))

    assert first.definitions != second.definitions and direct == [None, None]
    assert capfd.readouterr().err.count("for --oomaware-direct. The run goes on without") == 2


def test_a_name_that_is_gone_is_not_patched_silently():
    with pytest.raises(UsageError, match="no `gone`"):
        patch(snakemake, gone=1)


def test_an_old_snakemake_is_refused_in_one_line(monkeypatch):
    monkeypatch.setattr(snakemake, "__version__", "8.29.3")

    with pytest.raises(UsageError, match=r"needs Snakemake 8\.30 or newer, but this is 8\.29\.3"):
        WorkflowView(None)
