"""Run records, above all the stored sample of format 1 that every release must open."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snakemake_executor_plugin_oomaware.commands import main
from snakemake_executor_plugin_oomaware.engine.adoption import Adoption
from snakemake_executor_plugin_oomaware.store import runs
from snakemake_executor_plugin_oomaware.store.chains import Ledger
from snakemake_executor_plugin_oomaware.store.journal import LONGEST_TEXT, Journal
from tests.unit.store.stored import lost

SAMPLE = Path(__file__).parents[2] / "data/runs-v1"


@pytest.fixture
def state(tmp_path):
    return shutil.copytree(SAMPLE, runs.state_dir(tmp_path / "a"))


def test_format_1_is_read_whole(state):
    [folder] = state.glob("runs/*")
    stored_run = json.loads((folder / "run.json").read_text())
    events = map(json.loads, (folder / "spool/journal.jsonl").read_text().strip().splitlines())
    _, running, held = (event["open"] for event in events if "open" in event)

    [run], [journal] = runs.runs(state), runs.journals(state)
    first, second = journal.open_entries()
    for entry in running, held:
        entry["request"]["node_mem_mb"] = entry["request"].pop("mem_mb")

    assert lost(run, stored_run) == ["/format"]
    assert lost(first, {**running, "slurm_id": "1_1"}) == []
    assert lost(second, {**held, "slurm_id": "2"}) == []
    assert runs.history_dir(state) == state / "history"
    assert [(str(job.job), job.node, job.mem_mb) for job in runs.live_jobs(state)] == [
        ("work (name=running)", "n1", 300),
        ("work (name=held)", "", 300),
    ]


@pytest.mark.parametrize(
    ("stored", "total"),
    [
        ({"mem_mb": 300, "mem_per": "node", "cpus_per_task": 4}, 300),
        ({"mem_mb": 300, "mem_per": "cpu", "cpus_per_task": 4}, 1200),
        ({"mem_mb": 300, "mem_per": "cpu", "cpus_per_task": 3, "nodes": 2, "tasks": 4}, 1800),
        ({"mem_mb": 300, "mem_per": "cpu", "granted_cpus": 8}, 2400),
        ({"mem_mb": 300, "mem_per": "cpu", "granted_cpus": 3, "mem_as": "cpus"}, 900),
        ({"mem_mb": 300, "mem_per": "gpu", "gpus": 2}, 600),
        ({"mem_mb": None, "mem_per": "cpu", "cpus_per_task": 4}, None),
    ],
)
def test_memory_that_was_stored_per_cpu_or_gpu_is_read_as_a_total(tmp_path, stored, total):
    old = {"token": "1", "job": {"rule": "work"}, "attempt": 1, "request": stored}
    journal, ledger = Journal(tmp_path), tmp_path / "ledger"
    journal.create()
    journal.path.write_text(json.dumps({"open": old}))
    ledger.write_text(json.dumps({"keys": ["out"], "attempt": 1, "entry": old}))

    [entry] = journal.open_entries()

    assert (entry.request.node_mem_mb, entry.request.unit_mem_mb) == (total, stored["mem_mb"])
    assert Ledger(ledger).failures["out"].entry == entry
    journal.opened([entry])
    assert journal.open_entries() == [entry]


def test_torn_lines_and_a_later_releases_additions_cost_nothing_else(state):
    [path], [journal] = state.glob("runs/*/spool/journal.jsonl"), runs.journals(state)
    before = journal.open_entries()
    later = path.read_bytes().replace(b'"attempt": 1', b'"attempt": 1, "novel": [1]')
    path.write_bytes(later + b'\n{"novel": 1}\n[]\n\xff\0\n{"close": "2')

    assert journal.open_entries() == before
    journal.closed("3")
    assert journal.open_entries() == before[:1]


def test_a_journal_on_a_full_disk_warns_and_lets_the_run_go_on(tmp_path):
    warnings = []
    (tmp_path / "spool").mkdir()
    (tmp_path / "spool/journal.jsonl").symlink_to("/dev/full")

    Journal(tmp_path, warnings.append).closed("1")

    assert ["No space left on device" in warning for warning in warnings] == [True]


def places(value):
    """Each container in a JSON value, with each of its keys."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


ODD_VALUES = [
    None,
    True,
    -1,
    1.5,
    1e300,
    10**400,
    "",
    "x",
    "../\0",
    "\udc80",
    [],
    [1],
    {},
    {"a": []},
]


@given(st.sampled_from(["run.json", "journal.jsonl", "2.pulse"]), st.randoms(use_true_random=True))
def test_no_value_of_any_type_gives_a_traceback(name, random):
    with tempfile.TemporaryDirectory() as folder:
        state = shutil.copytree(SAMPLE, runs.state_dir(Path(folder)))
        [path] = state.rglob(name)
        lines = [json.loads(line) for line in path.read_text().strip().splitlines()]
        for container, key in random.sample(list(places(lines)), 3):
            container[key] = random.choice(ODD_VALUES)
        path.write_text("\n".join(map(json.dumps, lines)))

        Adoption(runs.journals(state), {run.run_id for run in runs.runs(state)})
        codes = [main([*command, "-d", folder]) for command in (["status"], ["explain", "work"])]

    assert set(codes) <= {0, 1}


def test_a_wrongly_typed_value_gives_a_warning_and_loses_no_job(state):
    [run], [path] = state.glob("runs/*/run.json"), state.glob("runs/*/spool/journal.jsonl")
    run.write_text(json.dumps(json.loads(run.read_text()) | {"pid": "one"}))
    path.write_text(path.read_text().replace('"asked_mb": 300', '"asked_mb": []'))
    Path(runs.journals(state)[0].spool.claim_path("2", "1_1")).touch()
    warnings = []

    [journal] = runs.journals(state, warnings.append)

    assert [entry.slurm_id for entry in journal.open_entries()] == ["1_1"]
    assert ["$.pid" in warnings[0], "$.open.asked_mb" in warnings[1]] == [True, True]


def test_an_oversized_file_is_refused_at_its_limit(state):
    [path] = state.glob("runs/*/run.json")
    path.write_text(" " * LONGEST_TEXT + "{}")
    warnings = []

    runs.runs(state, warnings.append)

    assert "larger than 16 MB" in warnings[0]


def test_a_claim_that_a_ruined_journal_has_lost_keeps_its_spool(state):
    [path], [journal] = state.glob("runs/*/spool/journal.jsonl"), runs.journals(state)
    path.write_text("ruined")
    Path(journal.spool.claim_path("2", "1_1")).touch()

    journal.remove_if_done()

    assert [(entry.token, entry.slurm_id) for entry in journal.open_entries()] == [("2", "1_1")]


@pytest.mark.parametrize(
    ("reach", "ours"),
    [
        pytest.param(lambda a, b: b.symlink_to(a), True, id="by a symlink"),
        pytest.param(lambda a, b: a.rename(b), True, id="moved"),
        pytest.param(lambda a, b: (a.rename(b), a.mkdir()), True, id="moved and replaced"),
        pytest.param(shutil.copytree, False, id="copied"),
        pytest.param(lambda a, b: (shutil.copytree(a, b), a.rename(f"{a}2")), False, id="both"),
        pytest.param(
            lambda a, b: (b.mkdir(), (b / ".snakemake").symlink_to(a / ".snakemake")),
            False,
            id="copied with a link to .snakemake",
        ),
    ],
)
def test_a_run_belongs_to_its_folder_by_any_path_and_to_no_copy(tmp_path, reach, ours):
    first, second = tmp_path / "a", tmp_path / "b"
    runs.begin(runs.state_dir(first), "1", first / "history")

    reach(first, second)

    assert len(runs.journals(runs.state_dir(second))) == ours
    assert len(runs.journals(runs.state_dir(second), copied=True)) == (not ours)


def test_ctrl_c_before_the_executor_has_started_names_the_earlier_jobs(state):
    folder = state.parent.parent
    (folder / "Snakefile").write_text("import signal\nsignal.default_int_handler(2, None)\n")

    command = [sys.executable, "-m", "snakemake", "--executor=oomaware", "--jobs=1"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)

    assert "SLURM job 1_1, 2 may still be running" in result.stderr
