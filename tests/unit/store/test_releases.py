"""All that a release keeps in a project opens whole. tests/data/capture_project.py took samples."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.adapter.launch import read_launch
from snakemake_executor_plugin_oomaware.commands import main
from snakemake_executor_plugin_oomaware.jobstep.direct import read_direct_launch
from snakemake_executor_plugin_oomaware.store import chains, history, runs
from snakemake_executor_plugin_oomaware.store.packs import read_packs
from snakemake_executor_plugin_oomaware.store.starts import starts
from tests.unit.store.stored import lost

DATA = Path(__file__).parents[2] / "data"
since_0_3_0 = pytest.mark.parametrize("project", ["0.3.0"], indirect=True)


@pytest.fixture(params=["0.2.0", "0.3.0"])
def project(request, tmp_path):
    """The folder in which the run was started. It works in `work`."""
    for name, folder in (("started", tmp_path), ("work", tmp_path / "work")):
        sample = DATA / f"project-{request.param}" / name
        for path in filter(Path.is_file, sample.rglob("*")):
            copy = runs.state_dir(folder) / path.relative_to(sample)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(path.read_text().replace("/data/project", str(tmp_path)))
    return tmp_path


@pytest.fixture
def state(project):
    return runs.state_dir(project / "work")


def stored(folder, pattern):
    """The JSON lines of the one file that matches."""
    [path] = folder.glob(pattern)
    return [json.loads(line) for line in path.read_text().splitlines() if line]


def test_the_run_and_its_progress(state):
    [run] = runs.runs(state, pytest.fail)
    progress = runs.progress(state, run.run_id, pytest.fail)

    assert lost([run], stored(state, "runs/*/run.json")) == ["/0/format"]
    assert lost([progress], stored(state, "runs/*/progress.json")) == []


def test_the_history(state):
    records = [asdict(each) for each in history.read_records(state / "history")]
    flat = [{"v": 1, **each.pop("job"), **each} for each in records]

    assert sorted(each["outcome"] for each in flat) == ["failed", "success"]
    assert lost(flat, stored(state, "history/*.jsonl")) == []


def test_the_jobs_that_are_out(state):
    [journal] = runs.journals(state, pytest.fail)
    lines = stored(state, "runs/*/spool/journal.jsonl")
    opened = {line["open"]["token"]: line["open"] for line in lines if "open" in line}
    for token, slurm_id, _ in (line["id"] for line in lines if "id" in line):
        opened[token]["slurm_id"] = slurm_id
    for request in (each["request"] for each in opened.values() if "mem_mb" in each["request"]):
        request["node_mem_mb"] = request.pop("mem_mb")

    entries = journal.open_entries()

    assert sorted(each.job.wildcards["name"] for each in entries) == ["held", "running"]
    assert lost(entries, [opened[each.token] for each in entries]) == []


def test_the_ticket_of_the_held_job(state):
    [journal] = runs.journals(state)
    [token] = [each.token for each in journal.open_entries() if "held" in str(each.job)]
    [kept] = stored(state, f"runs/*/spool/tickets/{token}")
    ticket = journal.spool.ticket(token)

    assert lost(ticket, kept) == ["/format"]
    assert lost(read_launch(ticket.launch), kept["launch"]) == ["/direct"]
    assert lost(read_direct_launch(ticket.launch["direct"]), kept["launch"]["direct"]) == []


def test_the_controllers(project):
    [chain] = chains.started_in(project)

    assert lost([chain.order], stored(chain.folder, "order.json")) == []
    assert lost([chain.controller(1)], stored(chain.folder, "1.json")) == []
    assert (chain.workdir, list(chain.ledger().made)) == (project / "work", ["quick"])


def test_the_commands_show_the_run_from_where_it_was_started(project, capsys):
    def said(*command):
        main([*command, "-d", str(project)])
        return "".join(capsys.readouterr())

    assert all(name in said("status") for name in ("name=held", "name=running", "1 failed"))
    assert "its command exited with 3" in said("explain", "--failed")
    assert json.loads(said("report", "--json"))["total"]["attempts"] == 2


@since_0_3_0
def test_packs_blocked_jobs_and_the_signpost(project, state):
    [run], [chain] = runs.runs(state), chains.started_in(project)
    packs, blocked = list(read_packs(state / "history")), runs.blocked(state, [run.run_id])
    *_, setback = (each for each in stored(chain.folder, "finished") if each != "quick")

    assert lost(packs, stored(state, "history/*.packs")) == []
    assert lost([blocked], stored(state, "runs/*/blocked.json")) == []
    assert lost(chain.ledger().failures["broken"], setback) == []
    assert (run.started, run.run_id, project / "work") in starts(project)


@since_0_3_0
def test_a_colleague_sees_the_same_run_in_the_shared_copies(state, monkeypatch):
    def seen():
        return [run.pid for run in runs.runs(state)], [str(e.job) for e in runs.live_jobs(state)]

    owners = seen()
    for private in (*state.glob("runs/*/run.json"), *state.glob("runs/*/spool/journal.jsonl")):
        private.write_text("")
    monkeypatch.setattr("os.access", lambda path, mode: bool(Path(path).stat().st_size))
    monkeypatch.setattr(runs, "other_owner", lambda _: "owner")

    assert seen() == owners and len(owners[1]) == 2
