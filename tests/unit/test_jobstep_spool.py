"""The files through which the executor and a job talk."""

import json
from types import SimpleNamespace

import pytest

from snakemake_executor_plugin_oomaware.jobstep import companion
from snakemake_executor_plugin_oomaware.jobstep.spool import (
    Pulse,
    Spool,
    Ticket,
    Verdict,
    add_note,
    read_notes,
)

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
    for restart in (0, 1):
        spool.write_verdict("a", Verdict(Pulse("7", restart=restart), exit_code=restart))

    assert spool.verdicts() == {("a", 0), ("a", 1)}
    assert [spool.verdict("a", restart).clean for restart in (0, 1)] == [True, False]
    assert {path.stat().st_mode & 0o777 for path in files()} == {0o600}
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
