"""The files through which the executor and a job talk."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snakemake_executor_plugin_oomaware.jobstep import companion, supervisor
from snakemake_executor_plugin_oomaware.jobstep.spool import (
    FORMAT,
    MAX_FILE_MB,
    Pulse,
    Spool,
    Ticket,
    Verdict,
    add_note,
    read_notes,
)

DATA = Path(__file__).parents[2] / "data"
TICKET = Ticket(["true"], "/data", {}, mem_mb=400)


@pytest.fixture
def spool(tmp_path):
    spool = Spool(str(tmp_path))
    spool.create()
    spool.issue("a", TICKET)
    return spool


def test_a_withdrawn_ticket_cannot_be_claimed(spool):
    assert spool.withdraw("a")
    assert spool.claim("a", "7") is None


def test_a_claim_shuts_out_all_but_the_same_job_until_it_is_released(spool):
    assert spool.claim("a", "7").mem_mb == 400
    assert not spool.withdraw("a")
    assert spool.claim("a", "8") is None
    assert spool.claim("a", "7") is not None

    spool.release("a", "7")
    assert spool.claim("a", "7") is None


def test_files_are_private_and_discarded_together(spool, tmp_path):
    def files():
        return [path for path in tmp_path.rglob("*") if path.is_file()]

    spool.claim("a", "7")
    spool.write_pulse("a", Pulse("7"))
    add_note(spool.notes_path("a"), pid=1)
    spool.add_to_pack("a", ["b"])
    for restart in (0, 1):
        spool.write_verdict("a", Verdict(Pulse("7", restart=restart), exit_code=restart))

    assert spool.verdicts() == {("a", 0), ("a", 1)}
    assert [spool.verdict("a", restart).clean for restart in (0, 1)] == [True, False]
    assert {path.stat().st_mode & 0o777 for path in files() if path.suffix != ".pulse"} == {0o600}
    spool.discard("a", "7", restarts=1)
    assert files() == []


@pytest.mark.parametrize(
    "text", ["", '{"pulse": {"slurm_id": "7"}, "exit_c', "[]", '{"exit_code": 0}', "\0\0\0"]
)
def test_a_damaged_verdict_is_none(spool, tmp_path, text):
    (tmp_path / "verdicts/a.0").write_text(text)
    assert spool.verdict("a", 0) is None


def test_drafts_and_fields_of_a_later_release_are_passed_over(spool, tmp_path):
    later = {"pulse": {"slurm_id": "7", "new": 1}, "exit_code": 0, "new": 1}
    for name in ("a.0", "b.0.99.tmp"):
        (tmp_path / "verdicts" / name).write_text(json.dumps(later))

    assert spool.verdicts() == {("a", 0)}
    assert spool.verdict("a", 0) == Verdict(Pulse("7"), 0)


def test_a_torn_note_costs_no_other(tmp_path):
    path = tmp_path / "notes"
    path.write_text('{"pid": 1}\n{"pid": {"pid": 2}\n{"pid": 3}\n{"pid": "4"}\n{"pid": 5')

    assert read_notes(str(path)).pid == (1, 3)


@pytest.mark.parametrize(("ends_with_verdict", "seconds"), [(True, 40), (False, 53)])
def test_a_requeued_job_waits_while_its_earlier_run_is_alive(
    spool, monkeypatch, ends_with_verdict, seconds
):
    clock = SimpleNamespace(now=0, time=lambda: clock.now)

    def sleep(pause):
        clock.now += pause
        pulse = Pulse("7", started=clock.now, heard=clock.now)
        if clock.now <= 40:
            spool.write_pulse("a", pulse)
        if clock.now == 40 and ends_with_verdict:
            spool.write_verdict("a", Verdict(pulse, 0))

    clock.sleep = sleep
    monkeypatch.setattr(companion, "time", clock)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    spool.write_pulse("a", Pulse("7"))

    companion._wait_for_earlier_run(spool, "a")

    assert clock.now == seconds


@pytest.mark.parametrize("version", [1, FORMAT])
def test_the_files_of_every_format_are_read(version):
    stored = Spool(str(DATA / f"spool-v{version}"), warn=pytest.fail)
    ticket, verdict = stored.ticket("1"), stored.verdict("2", 0)

    assert (ticket.mem_mb, ticket.outputs, ticket.pack) == (400, ("/data/project/out",), False)
    assert verdict.pulse == stored.pulse("2") and verdict.pulse.peak_mb == 398.2
    assert (verdict.rule_exit_codes, verdict.curve[-1]) == ((137,), (4.1, 398.2))
    if version > 1:
        assert stored.pack_members("3") == ["1", "2"]


def test_a_ticket_of_a_newer_format_fails_its_job_with_the_reason(spool, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (tmp_path / "tickets/a").write_text(json.dumps({"format": FORMAT + 1}))

    assert supervisor.claim(spool, "a") is None
    assert "a newer release of oomaware wrote it" in spool.verdict("a", 0).start_error


def test_only_a_file_that_is_there_but_of_no_use_gives_a_warning(spool, tmp_path):
    warnings = []
    watched = Spool(spool.folder, warnings.append)
    (tmp_path / "running/typed.pulse").write_text('{"slurm_id": "7", "peak_mb": "much"}')
    (tmp_path / "running/deep.pulse").write_text("[" * 100_000)
    os.mkfifo(tmp_path / "running/pipe.pulse")
    with open(tmp_path / "running/huge.pulse", "w") as file:
        file.truncate(1 << 40)

    assert {watched.pulse(name) for name in ("missing", "typed", "huge", "deep", "pipe")} == {None}
    assert len(warnings) == 4
    assert "peak_mb" in warnings[0] and f"larger than {MAX_FILE_MB} MB" in warnings[1]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)
READERS = {
    "tickets/1": lambda spool: spool.ticket("1"),
    "running/2.pulse": lambda spool: spool.pulse("2"),
    "verdicts/2.0": lambda spool: spool.verdict("2", 0),
}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(name=st.sampled_from(sorted(READERS)), value=JSON, data=st.data())
def test_any_value_in_any_field_gives_a_well_typed_result_or_a_warning(
    tmp_path_factory, name, value, data
):
    warnings = []
    spool = Spool(str(tmp_path_factory.getbasetemp() / "damaged"), warnings.append)
    spool.create()
    fields = json.loads((DATA / f"spool-v{FORMAT}" / name).read_text())
    fields[data.draw(st.sampled_from(sorted(fields)))] = value
    Path(spool.folder, name).write_text(json.dumps(fields))

    message = READERS[name](spool)

    assert (message is None) == bool(warnings)
    if message:
        assert msgspec.convert(json.loads(json.dumps(message)), type(message))


def test_a_deleted_spool_is_made_again(spool):
    shutil.rmtree(spool.folder)
    spool.issue("b", TICKET)
    assert spool.unclaimed() == {"b"}

    shutil.rmtree(spool.folder)
    spool.write_verdict("b", Verdict(Pulse("7"), 0))
    assert spool.verdict("b", 0).clean


def test_a_packs_list_is_read_in_pieces_and_a_torn_write_names_nobody(spool, tmp_path):
    spool.add_to_pack("p", ["1", "2"])
    with open(tmp_path / "running/p.members", "a") as file:
        file.write('\n"3')
    first, offset = spool.pack_members_after("p", 0)
    spool.add_to_pack("p", ["4"])

    assert (first, spool.pack_members_after("p", offset)[0]) == (["1", "2"], ["4"])
