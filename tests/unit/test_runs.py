"""Run records, above all the stored sample of format 1 that every release must open."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.store import runs

SAMPLE = Path(__file__).parents[1] / "data/runs-v1"


@pytest.fixture
def state(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "state")


def holds(read, stored):
    """Whether nothing stored was lost. A later release may add fields."""
    if isinstance(stored, dict):
        return all(name in read and holds(read[name], stored[name]) for name in stored)
    return read == (tuple(stored) if isinstance(stored, list) else stored)


def test_format_1_is_read_whole(state):
    [folder] = state.glob("runs/*")
    stored_run = json.loads((folder / "run.json").read_text())
    events = map(json.loads, (folder / "spool/journal.jsonl").read_text().strip().splitlines())
    _, running, held = (event["open"] for event in events if "open" in event)

    [run], [journal] = runs.runs(state), runs.journals(state)
    first, second = map(asdict, journal.open_entries())

    assert holds({"format": 1, **asdict(run)}, stored_run)
    assert holds(first, {**running, "slurm_id": "1_1"})
    assert holds(second, {**held, "slurm_id": "2"})
    assert runs.history_dir(state) == state / "history"
    assert [(str(job.job), job.node, job.mem_mb) for job in runs.live_jobs(state)] == [
        ("work (name=running)", "n1", 300),
        ("work (name=held)", "", 300),
    ]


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

    runs.Journal(tmp_path, warnings.append).closed("1")

    assert ["No space left on device" in warning for warning in warnings] == [True]
